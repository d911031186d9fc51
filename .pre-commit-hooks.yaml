- id: hf-codenet
  name: hf-codenet check
  description: Report tokens in C files that are probably wrong.
  entry: hf-codenet check
  language: python
  files: (?i)\.[ch]$
  require_serial: true  # the command already uses every core

- id: hf-codenet
  name: hf-codenet check
  description: Report tokens in C files that are probably wrong, missing or extra.
  entry: hf-codenet check
  language: python
  additional_dependencies: ["--config-settings=light=true"]  # pre-commit passes these to `pip install .`
  files: (?i)\.[ch]$
  require_serial: true  # the command already uses every core
- id: hf-codenet-staged
  name: hf-codenet check --staged
  description: The same, on staged lines only.
  entry: hf-codenet check --staged
  language: python
  additional_dependencies: ["--config-settings=light=true"]
  files: (?i)\.[ch]$
  require_serial: true
  stages: [pre-commit]

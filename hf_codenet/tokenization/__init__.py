"""C source to class tokens or lexemes, and those to token ids."""

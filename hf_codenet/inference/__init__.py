"""Use a model on C source: fill masks and score tokens."""

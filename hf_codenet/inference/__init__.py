"""Use a model on C source: fill masks, score tokens and check for wrong ones."""

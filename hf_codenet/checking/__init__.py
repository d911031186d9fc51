"""Find tokens that are probably wrong, missing or extra."""

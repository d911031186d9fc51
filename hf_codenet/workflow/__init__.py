"""A complete run, in three stages: resolving its settings, training, and finishing its model directory."""

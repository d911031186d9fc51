"""The notebook's evaluation, batched and seeded, and metrics for `Trainer`."""

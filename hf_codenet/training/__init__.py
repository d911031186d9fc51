"""The parts of training: collator, batches, optimizer, trainer and callbacks."""

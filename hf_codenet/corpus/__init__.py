"""Any data source to train, validation and test splits in memory-mapped Arrow."""

"""Search the model's edits for a program that compiles and passes its tests."""

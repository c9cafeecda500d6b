"""Reading and adding at indices that are data."""

"""The operators that only a backward pass calls."""

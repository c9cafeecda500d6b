"""Operators that order elements, or assign them at indices."""

"""Operators that order or choose elements, or assign them at indices."""

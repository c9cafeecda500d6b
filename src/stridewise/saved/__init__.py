"""Saved models. `model`, `format` and `cores` load one, and import only NumPy; `embedded/` makes what runs inside."""

"""Products of float32 in scaled 16-bit integers, for `float32_precision="high"`."""

"""Our own CPU kernels, one folder per family, and what they all share."""

"""The GPU kernels that we generate."""

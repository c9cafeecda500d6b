"""The pooling kernels. Windows are worked out as they are needed, so no table grows with the input."""

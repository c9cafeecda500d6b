"""Forward and transposed convolution, and the linear layer."""

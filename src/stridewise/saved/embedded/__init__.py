"""The machine code that a saved model carries besides its kernels. Python and C both run a model through it."""

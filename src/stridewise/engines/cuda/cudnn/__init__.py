"""cuDNN's execution plans."""

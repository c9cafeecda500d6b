"""PyTorch as a front end: the compile backend, `explain`, and the capture of a model for `export`."""

"""A PyTorch model as the graph that `export` saves."""

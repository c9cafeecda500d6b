"""`export`: a source to graphs, and graphs to a file."""

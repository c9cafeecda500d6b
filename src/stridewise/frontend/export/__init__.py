"""`export`: a model to graphs (`sources`, `capture`, `lowering`), and graphs to a file (`saving` and the rest)."""

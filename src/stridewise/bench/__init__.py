"""Times stridewise beside its peers, for `stridewise bench` and for the scripts in benchmarks/.

`timing` has the loop that all use. A `session` drives one `worker` process for each of the `contenders`, on one of the
`models` or on one of the `files`. `results`, `tables` and `plot` deal with the figures.
"""

"""`stridewise bench`: stridewise timed beside its peers.

`command` reads the command line, `session` drives one `worker` process for each of the `contenders`, and `results`,
`baseline`, `tables` and `plot` deal with the figures. Only the workers import torch or a peer: eager's writes the
`state` and makes the `conversions`, and each runs one of the runners.
"""

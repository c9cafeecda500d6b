"""A whole model as a graph: what every reader gives to `export`. It needs no torch."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from stridewise.ir.graph import Graph, Value


class Traced(NamedTuple):
    """A model for one set of input shapes, which may be open, before any pass has run.

    The graph's inputs that are not constant are the caller's, in the order of `inputs`. Those and the outputs are
    row-major. `weights` has an array for each constant input, with the strides of its layout; bfloat16 may be any
    type of two bytes. Equal arrays are stored once, whichever graphs they belong to.

    After the `outputs`, the graph has a bool one for each of the `assertions`. A call fails with that message unless
    all its elements are true.
    """

    graph: Graph
    weights: Mapping[Value, np.ndarray]
    inputs: Sequence[str]
    outputs: Sequence[str]
    assertions: Sequence[str] = ()
    metadata: Mapping[str, str] = {}  # what the source says about itself

"""The numbers in a graph's values, worked out in NumPy by each operator's `evaluate`.

A builder is thus written once, and adds the same nodes whether its inputs are constants or not.
"""

from collections.abc import Callable

import numpy as np

from stridewise.errors import UnsupportedError
from stridewise.ir.arrays import FROM_NUMPY, NUMPY, Arrays
from stridewise.ir.graph import Graph, Node, Value
from stridewise.ir.ops import Op
from stridewise.ir.types import TensorType


class NeverComputed(UnsupportedError):
    """A value follows from an input whose numbers are not known."""


def evaluated(op: Op, *inputs: np.ndarray) -> Arrays:
    """An operator's results. One may be a view of an input."""
    types = op.infer(*(TensorType(x.shape, FROM_NUMPY[x.dtype]) for x in inputs))
    with np.errstate(all="ignore"):
        results = zip(op.evaluate(*inputs), types, strict=True)
        return [np.asarray(result).astype(NUMPY[dtype], copy=False) for result, (_, dtype) in results]


def array_of(
    g: Graph, value: Value, known: dict[Value, np.ndarray], before: Callable[[Node], None] = lambda node: None
) -> np.ndarray:
    """The numbers in `value`, from those `known`, which gains all on the way. `before` may refuse a node."""
    pending = [value]
    while pending:
        last = pending[-1]
        if last in known:
            pending.pop()
        elif last in g.literals:
            known[last] = np.array(g.literals[last], NUMPY[last.dtype])
        elif (node := last.node) is None:
            raise NeverComputed
        elif missing := [x for x in node.inputs if x not in known]:
            pending += missing
        else:
            before(node)
            known.update(zip(node.outputs, evaluated(node.op, *(known[x] for x in node.inputs)), strict=True))
    return known[value]

"""Cumulative sums."""

from stridewise.ir.builders.axes import wrap
from stridewise.ir.graph import Graph, Value
from stridewise.ir.ops.gather import RunningSum


def cumsum(g: Graph, x: Value, dim: int) -> Value:
    return g.reshape(g.apply(RunningSum(wrap(dim, x.ndim)), g.reshape(x, x.shape or (1,))), x.shape)

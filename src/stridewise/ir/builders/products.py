"""Matrix products."""

from stridewise.errors import ShapeError, UnsupportedError
from stridewise.ir.graph import Graph, Value
from stridewise.ir.ops import Linear


def matmul(g: Graph, a: Value, b: Value, bias: Value | None = None) -> Value:
    """[..., m, k] times [k, n], plus a bias of [n]."""
    if b.ndim != 2:
        raise UnsupportedError(f"matmul: the second operand must be one matrix, but is {list(b.shape)}")
    if a.shape[-1:] != b.shape[:1]:
        raise ShapeError(f"matmul: {list(a.shape)} and {list(b.shape)} cannot be multiplied")
    return g.apply(Linear(), a, g.permute(b, (1, 0)), bias)

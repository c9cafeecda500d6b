"""Products of vectors, matrices and batches of them."""

import math

from stridewise.errors import ShapeError
from stridewise.ir.graph import Graph, Value
from stridewise.ir.ops import Linear, MatMul, Reshape
from stridewise.ir.ops.matmul import batch_shape
from stridewise.ir.types import Shape
from stridewise.layout.symbolic import known, must, same, space_of


def transposed(g: Graph, x: Value) -> Value:
    """With the last two dimensions swapped."""
    return g.permute(x, (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


def with_rank(g: Graph, x: Value, ndim: int) -> Value:
    """With leading dimensions of size 1 added."""
    return g.reshape(x, (*[1] * (ndim - x.ndim), *x.shape))


def only_regroups(a: Shape, b: Shape, kept: int) -> bool:
    """Whether a reshape from a to b is known to keep the last dimensions, and as many of them even if empty."""
    return same(a[-kept:], b[-kept:]) and known(math.prod(a[:-kept]) == math.prod(b[:-kept]))


def _unflattened_batch(x: Value) -> tuple[int, ...]:
    """The batch dimensions that x had, if it is a reshape of only those."""
    if x.node is not None and isinstance(x.node.op, Reshape) and only_regroups(x.node.inputs[0].shape, x.shape, 2):
        return x.node.inputs[0].shape[:-2]
    return x.shape[:-2]


def matmul(g: Graph, a: Value, b: Value, bias: Value | None = None) -> Value:
    """As `numpy.matmul`: the leading dimensions broadcast, and a vector is a row on the left, or a column.

    Where b is one matrix, a `bias` may be given for its columns.
    """
    assert bias is None or b.ndim == 2
    if min(a.ndim, b.ndim) < 1 or not must(a.shape[-1] == b.shape[max(b.ndim - 2, 0)]):
        raise ShapeError(f"matmul: {list(a.shape)} and {list(b.shape)} cannot be multiplied")
    if b.ndim == 1:
        return g.reshape(matmul(g, a, g.reshape(b, (*b.shape, 1))), a.shape[:-1])
    if b.ndim == 2 and space_of(b.shape) is None:  # a linear layer's kernels fix its weight's sizes
        return g.apply(Linear(), a, transposed(g, b), bias)
    if a.ndim == 1:
        return g.reshape(matmul(g, with_rank(g, a, 2), b, bias), (*b.shape[:-2], b.shape[-1]))
    shape = (*batch_shape("matmul", a.type, b.type), a.shape[-2], b.shape[-1])
    if b.ndim > 2 and all(known(size == 1) for size in b.shape[:-2]):
        return g.reshape(matmul(g, a, g.reshape(b, b.shape[-2:])), shape)
    if same(a.shape[:-2], b.shape[:-2]):  # flattening the heads of a projection would copy them
        batch = max(map(_unflattened_batch, (a, b)), key=len)
        a, b = (g.reshape(x, (*batch, *x.shape[-2:])) for x in (a, b))
    y = g.reshape(g.apply(MatMul(), a, b), shape)
    return y if bias is None else g.map(lambda product, shift: product + shift, y, bias)

"""Reading and writing at indices."""

import functools
import math

import numpy as np

from stridewise.errors import DimensionError, ShapeError
from stridewise.ir.builders import indexing
from stridewise.ir.builders.resample import constant_pad
from stridewise.ir.builders.scatter import put, scatter
from stridewise.ir.formula import Expr
from stridewise.ir.graph import Value
from stridewise.ir.ops.scans import cumsum
from stridewise.ir.types import FLOATS, DType
from stridewise.layout.symbolic import Size, is_open, must, must_equal
from stridewise.onnx.reading import Reading
from stridewise.onnx.table import dim_of, rule
from stridewise.onnx.tensors import dtype_of

_REDUCTIONS = {"none": "replace", "add": "sum", "mul": "prod", "max": "max", "min": "min", "mean": "mean"}


def _check_indices(positions: np.ndarray, size: Size) -> None:
    if positions.size and not (must(positions.min().item() >= -size) and must(positions.max().item() < size)):
        raise DimensionError(f"an index is out of range for size {size}")


def _as_slice(g: Reading, indices: Value, size: Size) -> tuple[Size, int, int] | None:
    """The start, count and step of stored or single indices that rise evenly, which a view can serve."""
    if g.is_known(indices) and not indices.constant and indices.numel == 1:
        first = g.array(indices).item()
        if not (must(first >= -size) and must(first < size)):
            raise DimensionError(f"the index {first} is out of range for size {size}")
        return first + size * (first < 0), 1, 1
    if not isinstance(g.number(indices), Value) or (indices in g.arrays and indices.numel):
        _check_indices(positions := g.array(indices).ravel().astype(np.int64), size)
        if not is_open(size):
            positions = positions % size
        steps, first = np.diff(positions), positions[0].item()
        if not steps.size or (steps.min() == steps.max() > 0 and (first < 0) == (positions[-1] < 0)):
            return first + size * (first < 0), positions.size, steps[0].item() if steps.size else 1
    return None


@rule("Gather")
def _gather(g: Reading, x: Value, indices: Value, *, axis: int = 0) -> Value:
    dim = dim_of(axis, x.ndim)
    if found := _as_slice(g, indices, x.shape[dim]):
        return g.reshape(g.slice(x, dim, *found), (*x.shape[:dim], *indices.shape, *x.shape[dim + 1 :]))
    return indexing.take(g, x, dim, indices, wraps=True)


@rule("GatherElements")
def _gather_elements(g: Reading, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return indexing.gather(g, x, dim_of(axis, x.ndim), indices, wraps=True)


@rule("GatherND")
def _gather_nd(g: Reading, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    outer, count = indices.shape[:-1], indices.shape[-1]
    if not 0 <= batch_dims <= len(outer) or not must_equal(outer[:batch_dims], x.shape[:batch_dims]):
        raise ShapeError(f"the first {batch_dims} sizes of the data and the indices must agree")
    columns = [g.reshape(g.slice(indices, len(outer), i, 1), outer) for i in range(min(count, x.ndim + 1))]
    return indexing.index(g, x, [*(indexing.counting(g, outer, dim) for dim in range(batch_dims)), *columns])


@rule("ScatterND", choices={"reduction": tuple(_REDUCTIONS)})
def _scatter_nd(g: Reading, x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    """An assignment to a slice arrives so."""
    outer, count = indices.shape[:-1], indices.shape[-1]
    if count > x.ndim or not must_equal(updates.shape, (*outer, *x.shape[count:])):
        raise ShapeError(f"indices of shape {list(indices.shape)} do not fit the data and the updates")
    for dim in range(count) if indices in g.arrays else ():
        _check_indices(g.array(indices)[..., dim], x.shape[dim])
    columns = [g.reshape(g.slice(indices, len(outer), i, 1), outer) for i in range(count)]
    table = x if count else g.reshape(x, (1, *x.shape))
    y = put(g, table, columns or [g.full(outer, 0, DType.int64)], updates, _REDUCTIONS[reduction])
    return g.reshape(y, x.shape)


@rule("Scatter", "ScatterElements", choices={"reduction": tuple(_REDUCTIONS)})
def _scatter_elements(
    g: Reading, x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    if not must_equal(indices.shape, updates.shape):
        raise ShapeError(f"indices of shape {list(indices.shape)} do not fit the updates")
    dim = dim_of(axis, x.ndim)
    if indices in g.arrays:
        _check_indices(g.array(indices), x.shape[dim])
    return scatter(g, x, dim, indices, updates, _REDUCTIONS[reduction], wraps=True)


@rule("OneHot", sizes="depth")
def _one_hot(g: Reading, indices: Value, depth: np.ndarray, values: Value, *, axis: int = -1) -> Value:
    dim, count = dim_of(axis, indices.ndim + 1), math.trunc(depth.item())
    if not must(count >= 1) or not must_equal(values.shape, (2,)):
        raise ShapeError(f"expected a positive depth and two values, but got {count} and {list(values.shape)}")
    shape = (*indices.shape[:dim], count, *indices.shape[dim:])
    chosen = g.reshape(g.cast(indices, DType.int64), (*shape[:dim], 1, *shape[dim + 1 :]))
    wraps = g.opset >= 11
    is_hot = g.map(
        lambda i, j, n: i.eq(j) | ((i + n).eq(j) & wraps),
        chosen,
        indexing.counting(g, shape, dim),
        count,
        dtype=DType.bool,
        compute=DType.int64,
    )
    return g.elementwise(functools.partial(Expr, "where"), is_hot, *(g.slice(values, 0, i, 1) for i in (1, 0)))


@rule("EyeLike")
def _eye(g: Reading, x: Value, *, dtype: int = 0, k: int = 0) -> Value:
    if x.ndim != 2:
        raise ShapeError("the input must be a matrix")
    rows, columns = (indexing.counting(g, x.shape, dim) for dim in (0, 1))
    return g.elementwise(lambda i, j: Expr("eq", i + k, j), rows, columns, dtype=dtype_of(dtype) if dtype else x.dtype)


@rule("Trilu", sizes="k=0")
def _trilu(g: Reading, x: Value, k: np.ndarray | None = None, *, upper: int = 1) -> Value:
    return indexing.triangle(g, x, 0 if k is None else k.item(), bool(upper))


@rule("CumSum", known="axis")
def _cumsum(g: Reading, x: Value, axis: np.ndarray, *, exclusive: int = 0, reverse: int = 0) -> Value:
    dim = dim_of(axis.item(), x.ndim)
    y = g.cast(x, x.dtype if x.dtype in FLOATS else DType.int64)
    y = cumsum(g, indexing.flip(g, y, [dim]) if reverse else y, dim)
    if exclusive:
        y = g.slice(constant_pad(g, y, [(int(d == dim), 0) for d in range(x.ndim)]), dim, 0, x.shape[dim])
    return g.cast(indexing.flip(g, y, [dim]) if reverse else y, x.dtype)

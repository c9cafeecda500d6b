"""Reading and writing at indices."""

import math
from typing import Any

import numpy as np

from stridewise.errors import DimensionError, ShapeError, UnsupportedError
from stridewise.ir.builders import indexing
from stridewise.ir.builders.resample import constant_pad
from stridewise.ir.formula import Expr
from stridewise.ir.graph import Value
from stridewise.ir.ops.scans import cumsum
from stridewise.ir.types import FLOATS, DType
from stridewise.onnx.reading import Reading
from stridewise.onnx.rules.shapes import concat, taken
from stridewise.onnx.table import dim_of, rule
from stridewise.onnx.tensors import dtype_of

_MAX_REPEATS = 16  # each takes a pass
_REDUCTIONS = {"add": "add", "mul": "mul", "max": "maximum", "min": "minimum", "mean": "add"}
_SCATTERS: dict[str, Any] = {
    "choices": {"reduction": ("none", *_REDUCTIONS)},
    "limits": f"up to {_MAX_REPEATS} updates reduced at one index",
}


def _wrapped(positions: np.ndarray, sizes: Any) -> np.ndarray:
    if ((positions < -np.asarray(sizes)) | (positions >= sizes)).any():
        raise DimensionError(f"an index is out of range for size {sizes}")
    return np.where(positions < 0, positions + np.asarray(sizes), positions)


def _as_range(g: Reading, indices: Value, size: int) -> range | None:
    """Stored or single indices that rise in even steps, which a view can serve."""
    if not isinstance(g.number(indices), Value) or (indices.numel and indices in g.arrays):
        positions = _wrapped(g.array(indices), size).ravel()
        steps = np.diff(positions)
        if not steps.size or steps.min() == steps.max() > 0:
            return range(positions[0], positions[-1] + 1, steps[0] if steps.size else 1)
    return None


@rule("Gather")
def _gather(g: Reading, x: Value, indices: Value, *, axis: int = 0) -> Value:
    dim = dim_of(axis, x.ndim)
    if positions := _as_range(g, indices, x.shape[dim]):
        return g.reshape(taken(g, x, dim, positions), (*x.shape[:dim], *indices.shape, *x.shape[dim + 1 :]))
    return indexing.take(g, x, dim, indices, wraps=True)


@rule("GatherElements")
def _gather_elements(g: Reading, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return indexing.gather(g, x, dim_of(axis, x.ndim), indices, wraps=True)


def _counting(g: Reading, shape: tuple[int, ...], dim: int) -> Value:
    """Each element's position along one dimension, to broadcast over `shape`."""
    return g.reshape(indexing.arange(g, shape[dim]), [size if d == dim else 1 for d, size in enumerate(shape)])


@rule("GatherND")
def _gather_nd(g: Reading, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    outer, count = indices.shape[:-1], indices.shape[-1]
    if not 0 <= batch_dims <= len(outer) or outer[:batch_dims] != x.shape[:batch_dims]:
        raise ShapeError(f"the first {batch_dims} sizes of the data and the indices must agree")
    columns = [g.reshape(g.slice(indices, len(outer), i, 1), outer) for i in range(min(count, x.ndim + 1))]
    return indexing.index(g, x, [*(_counting(g, outer, dim) for dim in range(batch_dims)), *columns])


def _scattered(g: Reading, old: Value, places: np.ndarray, new: Value, reduction: str) -> Value:
    """Rows of `old` replaced by those of `new`, or combined with them. Each row of the result is looked up."""
    g.reserve(old.shape[0] + places.size)
    counts = np.bincount(places, minlength=old.shape[0])
    if reduction == "none":
        sources = np.arange(old.shape[0])
        sources[places] = old.shape[0] + np.arange(places.size)
        return indexing.take(g, concat(g, old, new, axis=0), 0, g.constant(sources))
    if old.dtype is DType.bool or counts.max(initial=0) > _MAX_REPEATS:
        raise UnsupportedError(f"it reduces truth values, or more than {_MAX_REPEATS} updates at one index")
    order, firsts = np.argsort(places, kind="stable"), counts.cumsum() - counts
    y, tally = old, g.constant(counts.reshape(-1, *[1] * (old.ndim - 1)))
    for turn in range(counts.max(initial=0)):
        g.reserve(old.shape[0])
        rows = indexing.take(g, new, 0, g.constant(order[np.minimum(firsts + turn, places.size - 1)]))
        y = g.map(lambda a, b, n, i: (n > i).where(Expr(_REDUCTIONS[reduction], a, b), a), y, rows, tally, turn)
    if reduction != "mean":
        return y
    if y.dtype in FLOATS:
        return g.map(lambda total, n: total / (n + 1), y, tally)
    return g.map(lambda total, n: (total - (total < 0) * n) / (n + 1), y, tally, compute=DType.int64)  # rounded down


@rule("ScatterND", known="indices", **_SCATTERS)
def _scatter_nd(g: Reading, x: Value, indices: np.ndarray, updates: Value, *, reduction: str = "none") -> Value:
    """An assignment to a slice arrives so."""
    sizes, rest = x.shape[: indices.shape[-1]], x.shape[indices.shape[-1] :]
    if len(sizes) != indices.shape[-1] or updates.shape != (*indices.shape[:-1], *rest):
        raise ShapeError(f"indices of shape {list(indices.shape)} do not fit the data and the updates")
    steps = np.array([math.prod(sizes[dim + 1 :]) for dim in range(len(sizes))], np.int64)
    places = (_wrapped(indices, np.array(sizes, np.int64)) * steps).sum(-1).ravel()
    old, new = g.reshape(x, (math.prod(sizes), *rest)), g.reshape(updates, (places.size, *rest))
    return g.reshape(_scattered(g, old, places, new, reduction), x.shape)


@rule("Scatter", "ScatterElements", known="indices", **_SCATTERS)
def _scatter_elements(
    g: Reading, x: Value, indices: np.ndarray, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    if indices.shape != updates.shape:
        raise ShapeError(f"indices of shape {list(indices.shape)} do not fit the updates")
    dim = dim_of(axis, x.ndim)
    coordinates: list[np.ndarray] = list(np.indices(indices.shape, sparse=True))
    coordinates[dim] = _wrapped(indices, x.shape[dim])
    places = np.ravel_multi_index(coordinates, x.shape).ravel()
    return g.reshape(
        _scattered(g, g.reshape(x, (x.numel,)), places, g.reshape(updates, places.shape), reduction), x.shape
    )


@rule("NonZero", known="x")
def _non_zero(g: Reading, x: np.ndarray) -> Value:
    """Opset 9 has no Range, and exporters count with this."""
    g.reserve(x.size * x.ndim)
    return g.constant(np.argwhere(x).T.astype(np.int64))


@rule("OneHot", known="depth")
def _one_hot(g: Reading, indices: Value, depth: np.ndarray, values: Value, *, axis: int = -1) -> Value:
    dim, count = dim_of(axis, indices.ndim + 1), int(depth.item())
    if count < 1 or values.shape != (2,):
        raise ShapeError(f"expected a positive depth and two values, but got {count} and {list(values.shape)}")
    shape = (*indices.shape[:dim], count, *indices.shape[dim:])
    chosen = g.reshape(g.cast(indices, DType.int64), (*shape[:dim], 1, *shape[dim + 1 :]))
    wraps = g.opset >= 11
    is_hot = g.map(
        lambda i, j: i.eq(j) | ((i + count).eq(j) & wraps),
        chosen,
        _counting(g, shape, dim),
        dtype=DType.bool,
        compute=DType.int64,
    )
    return g.elementwise(lambda hot, on, off: hot.where(on, off), is_hot, *(g.slice(values, 0, i, 1) for i in (1, 0)))


@rule("EyeLike")
def _eye(g: Reading, x: Value, *, dtype: int = 0, k: int = 0) -> Value:
    if x.ndim != 2:
        raise ShapeError("the input must be a matrix")
    rows, columns = (_counting(g, x.shape, dim) for dim in (0, 1))
    return g.elementwise(lambda i, j: Expr("eq", i + k, j), rows, columns, dtype=dtype_of(dtype) if dtype else x.dtype)


@rule("Trilu", known="k")
def _trilu(g: Reading, x: Value, k: np.ndarray | None = None, *, upper: int = 1) -> Value:
    return indexing.triangle(g, x, 0 if k is None else k.item(), bool(upper))


@rule("CumSum", known="axis")
def _cumsum(g: Reading, x: Value, axis: np.ndarray, *, exclusive: int = 0, reverse: int = 0) -> Value:
    dim = dim_of(axis.item(), x.ndim)
    y = g.cast(x, x.dtype if x.dtype in FLOATS else DType.int64)
    y = cumsum(g, indexing.flip(g, y, [dim]) if reverse else y, dim)
    if exclusive and x.numel:
        y = constant_pad(g, y, [(1, -1) if d == dim else (0, 0) for d in range(x.ndim)])
    return g.cast(indexing.flip(g, y, [dim]) if reverse else y, x.dtype)

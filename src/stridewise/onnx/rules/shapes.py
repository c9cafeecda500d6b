"""Constants, shapes, views and joins."""

import itertools
import math
from typing import Any

import numpy as np

from stridewise import layout
from stridewise.errors import DimensionError, ShapeError
from stridewise.ir.arrays import NUMPY
from stridewise.ir.builders.indexing import arange, flip
from stridewise.ir.builders.matmul import transposed
from stridewise.ir.graph import Value
from stridewise.ir.ops import Cat, Permute, Regroup
from stridewise.ir.types import FLOATS, DType
from stridewise.onnx.file import Body
from stridewise.onnx.reading import Reading
from stridewise.onnx.table import Ints, dim_of, dims_of, ints, rule
from stridewise.onnx.tensors import Stored, dtype_of

_ORDERS = {"mode": ("DCR", "CRD")}


def _sizes(shape: Ints) -> list[int]:
    sizes = ints(shape)
    if min(sizes, default=0) < 0:
        raise ShapeError(f"the sizes {sizes} must not be negative")
    return sizes


@rule("Constant", limits="not sparse, and not text")
def _constant(
    g: Reading,
    *,
    value: Stored | None = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
) -> Value:
    spelled = {np.float32: (value_float, value_floats), np.int64: (value_int, value_ints)}
    (given,) = (
        [value] if value else [np.array(x, kind) for kind, pair in spelled.items() for x in pair if x is not None]
    )
    return g.constant(given)


@rule("ConstantOfShape", known="shape")
def _constant_of_shape(g: Reading, shape: Ints, *, value: Stored | None = None) -> Value:
    if value is None:
        return g.full(_sizes(shape), 0, DType.float32)
    return g.full(_sizes(shape), value.array.item(), dtype_of(value.code))


@rule("Range", known="start limit delta")
def _range(g: Reading, start: np.ndarray, limit: np.ndarray, delta: np.ndarray, *, stash_type: int = 1) -> Value:
    dtype = next(dtype for dtype, kind in NUMPY.items() if kind == start.dtype)
    first, stop, step = (x.item() for x in (start, limit, delta))
    count = math.ceil((stop - first) / step) if dtype in FLOATS else -((first - stop) // step)
    wide = DType.float64 if dtype in FLOATS else DType.int64
    bounds = g.literal(first, wide), g.literal(step, wide)
    return g.map(lambda i, a, d: i * d + a, arange(g, max(count, 0)), *bounds, dtype=dtype, compute=wide)


@rule("Shape")
def _shape(g: Reading, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return g.constant(np.array(x.shape[start:end], np.int64))


rule("Size")(lambda g, x: g.literal(x.numel, DType.int64))
rule("Identity")(lambda g, x: x)


@rule("If", known="condition")
def _if(g: Reading, condition: np.ndarray, *, then_branch: Body, else_branch: Body) -> Body:
    return then_branch if condition.item() else else_branch


@rule("Reshape", known="shape")
def _reshape(g: Reading, x: Value, shape: Ints, *, allowzero: int = 0) -> Value:
    sizes = [x.shape[dim] if size == 0 and not allowzero else size for dim, size in enumerate(ints(shape))]
    resolved = layout.view(layout.contiguous(x.shape), sizes).shape
    if x.node and x.node.op == Permute((0, 2, 1)) and len(resolved) > 3 and resolved[-2:] == x.shape[1:]:
        # An exporter flattens the heads of attention's keys only to transpose them, and that would copy them.
        (flat,) = x.node.inputs
        return transposed(g, g.reshape(flat, (*resolved[:-2], *flat.shape[1:])))
    return g.reshape(x, resolved)


@rule("Flatten")
def _flatten(g: Reading, x: Value, *, axis: int = 1) -> Value:
    if not -x.ndim <= axis <= x.ndim:
        raise DimensionError(f"axis {axis} is out of range")
    return g.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@rule("Squeeze", known="axes")
def _squeeze(g: Reading, x: Value, axes: Ints | None = None) -> Value:
    dims = [dim for dim, size in enumerate(x.shape) if size == 1] if axes is None else dims_of(axes, x.ndim)
    if any(x.shape[dim] != 1 for dim in dims):
        raise ShapeError(f"the dimensions {dims} must have size 1")
    return g.reshape(x, [size for dim, size in enumerate(x.shape) if dim not in dims])


@rule("Unsqueeze", known="axes")
def _unsqueeze(g: Reading, x: Value, axes: Ints) -> Value:
    ndim, sizes = x.ndim + np.size(axes), iter(x.shape)
    added = set(dims_of(axes, ndim))
    return g.reshape(x, [1 if dim in added else next(sizes) for dim in range(ndim)])


@rule("Transpose")
def _transpose(g: Reading, x: Value, *, perm: Ints | None = None) -> Value:
    dims = list(reversed(range(x.ndim))) if perm is None else dims_of(perm, x.ndim)
    if len(dims) != x.ndim:
        raise ShapeError(f"perm {dims} must name every dimension")
    return g.permute(x, dims)


@rule("Expand", known="shape")
def _expand(g: Reading, x: Value, shape: Ints) -> Value:
    return g.expand(x, layout.broadcast_shapes(x.shape, tuple(_sizes(shape))))


@rule("Tile", known="repeats")
def _tile(g: Reading, x: Value, repeats: Ints) -> Value:
    pairs = list(zip(_sizes(repeats), x.shape, strict=True))
    shape = list(map(math.prod, pairs))
    if 0 in shape:
        return g.full(shape, 0, x.dtype)
    steps = [step for count, size in pairs for step in ((1, count), (size, size)) if step[1] > 1]
    return g.reshape(g.expand(g.reshape(x, [own for own, _ in steps]), [whole for _, whole in steps]), shape)


def _positions(size: int, start: int, end: int, step: int) -> range:
    """Unlike Python, ONNX takes a backward slice that starts before the first element to start at it."""
    start, end = (bound + size if bound < 0 else bound for bound in (start, end))
    if step > 0:
        return range(min(max(start, 0), size), min(max(end, 0), size), step)
    return range(min(max(start, 0), size - 1), min(max(end, -1), size - 1), step)


def taken(g: Reading, x: Value, dim: int, positions: range) -> Value:
    step = abs(positions.step) if len(positions) > 1 else 1
    y = g.slice(x, dim, min(positions[0], positions[-1]) if positions else 0, len(positions), step)
    return y if positions.step > 0 else flip(g, y, [dim])


@rule("Slice", known="starts ends axes steps")
def _slice(
    g: Reading, x: Value, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Value:
    dims = dims_of(range(np.size(starts)) if axes is None else axes, x.ndim)
    strides = [1] * len(dims) if steps is None else ints(steps)
    for dim, *bounds in zip(dims, ints(starts), ints(ends), strides, strict=True):
        x = taken(g, x, dim, _positions(x.shape[dim], *bounds))
    return x


@rule("Split", known="split")
def _split(g: Reading, x: Value, split: Ints | None = None, *, axis: int = 0, num_outputs: int = 0) -> list[Value]:
    dim, count = dim_of(axis, x.ndim), len(g.results)
    part = -(-x.shape[dim] // count)
    sizes = [max(min(part, x.shape[dim] - i * part), 0) for i in range(count)] if split is None else _sizes(split)
    if sum(sizes) != x.shape[dim] or len(sizes) != count or num_outputs not in (0, count):
        raise ShapeError(f"the sizes {sizes} do not split dimension {dim} into {num_outputs or count} parts")
    return [g.slice(x, dim, stop - size, size) for size, stop in zip(sizes, itertools.accumulate(sizes), strict=True)]


@rule("Concat")
def concat(g: Reading, *parts: Value, axis: int) -> Value:
    dim = dim_of(axis, parts[0].ndim)
    if any(part.ndim != parts[0].ndim for part in parts):
        raise ShapeError("the inputs must have one rank")
    filled = [part for part in parts if part.shape[dim]] or parts[:1]
    return filled[0] if len(filled) == 1 else g.apply(Cat(dim), *filled)


@rule("DepthToSpace", choices=_ORDERS)
def _depth_to_space(g: Reading, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    n, c, h, w = x.shape
    (block,) = _sizes([blocksize])
    if mode == "CRD":
        return g.apply(Regroup(((n,), (c // block**2, block, block), (h,), (w,)), ((0,), (1,), (4, 2), (5, 3))), x)
    return g.apply(Regroup(((n,), (block, block, c // block**2), (h,), (w,)), ((0,), (3,), (4, 1), (5, 2))), x)


@rule("SpaceToDepth", choices=_ORDERS)
def _space_to_depth(g: Reading, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    n, c, h, w = x.shape
    (block,) = _sizes([blocksize])
    channels = (1, 3, 5) if mode == "CRD" else (3, 5, 1)
    return g.apply(Regroup(((n,), (c,), (h // block, block), (w // block, block)), ((0,), channels, (2,), (4,))), x)

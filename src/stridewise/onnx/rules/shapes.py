"""Constants, shapes, views and joins."""

import itertools
import math
from typing import Any

import numpy as np

from stridewise import layout
from stridewise.errors import DimensionError, ShapeError, UnsupportedError
from stridewise.ir.builders.control import size_from
from stridewise.ir.builders.indexing import arange, take
from stridewise.ir.builders.matmul import transposed
from stridewise.ir.graph import Value
from stridewise.ir.open_folding import objects
from stridewise.ir.ops import Cat, Count, Permute, Regroup
from stridewise.ir.ops.integers import floor_quotient, nonzero
from stridewise.ir.types import FLOATS, DType
from stridewise.layout.space import LARGEST
from stridewise.layout.symbolic import Size, holds, is_open, known, maximum, minimum, must, reads_of, same, select
from stridewise.onnx.reading import Reading
from stridewise.onnx.table import Ints, dim_of, dims_of, ints, rule
from stridewise.onnx.tensors import Stored, dtype_of

_ENDLESS = 1 << 56  # no dimension is as long
_ORDERS = {"mode": ("DCR", "CRD")}


def _sizes(shape: Ints) -> list[Size]:
    sizes = ints(shape)
    if not all(must(size >= 0) for size in sizes):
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


@rule("ConstantOfShape", sizes="shape")
def _constant_of_shape(g: Reading, shape: Ints, *, value: Stored | None = None) -> Value:
    if value is None:
        return g.full(_sizes(shape), 0, DType.float32)
    return g.full(_sizes(shape), value.array.item(), dtype_of(value.code))


def _length(g: Reading, *bounds: Value) -> Size:
    """Of a range. It is the one number to read, if the bounds come from data."""
    is_real = bounds[0].dtype in FLOATS
    if all(map(g.is_known, bounds)):
        first, stop, step = (g.array(x).item() for x in bounds)
        if not is_open(step):
            return maximum(math.ceil((stop - first) / step) if is_real else _steps(first, stop, step), 0)
    if is_real:
        count = g.map(lambda a, b, d: ((b - a) / d).ceil(), *bounds, dtype=DType.float64)
        count = g.map(lambda n: (n <= LARGEST).where(n.maximum(0), -1), count, dtype=DType.int64, compute=count.dtype)
    else:
        start, limit, delta = bounds
        count = g.map(
            lambda a, b, d: (-floor_quotient(a - b, d)).maximum(0), start, limit, nonzero(g, delta), dtype=DType.int64
        )
    return g.array(count).item() if g.is_known(count) else size_from(g, count, f"the length of {g.key}", 16)


def _steps(first: Size, stop: Size, step: int) -> Size:
    """How many it takes to reach `stop`; none or fewer, if they lead away from it."""
    return ((stop - first) * (1 if step > 0 else -1) + abs(step) - 1) // abs(step)


@rule("Range")
def _range(g: Reading, start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    start, limit, delta = (g.reshape(x, ()) for x in (start, limit, delta))
    wide = DType.float64 if start.dtype in FLOATS else DType.int64
    count = _length(g, start, limit, delta)
    if start.dtype is DType.int64 and g.number(delta) == 1:
        return g.apply(Count(count), start)
    return g.map(lambda i, a, d: i * d + a, arange(g, count), start, delta, dtype=start.dtype, compute=wide)


@rule("Shape")
def _shape(g: Reading, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return g.of_sizes(objects(sizes := x.shape[start:end], (len(sizes),)))


rule("Size")(lambda g, x: g.literal(x.numel, DType.int64))
rule("Identity")(lambda g, x: x)


def _or_own(size: Size, own: Size | None) -> Size:
    """A 0 stands for the input's own size in that place."""
    if not is_open(size):
        if size == 0 and own is None:
            raise ShapeError("a 0 in the shape stands for a dimension that the input lacks")
        return size or own
    if own is not None and reads_of(size) and not known(size >= 0):
        return maximum(select(size == 0, own, size), -1)
    # An empty dimension could move only by this slip, which is an error in all but tensors that are empty twice over.
    if not (own is not None and known(size == own)) and not must((size != 0) | (own is not None and own == 0)):
        raise ShapeError("an empty dimension cannot move, for a 0 in the shape stands for the input's own size")
    return size


def _without_wildcard(sizes: list[Size], numel: Size) -> list[Size]:
    """Where the -1 is, if there is any, may show only in the call. Each `maximum` keeps the polynomials short."""
    if not any(reads_of(size) and not known(size >= 0) for size in sizes):
        return sizes
    if not must(sum(size < 0 for size in sizes) <= 1) or not all(must(size >= -1) for size in sizes):
        raise ShapeError(f"the shape {sizes} may hold one -1 and no other negative size")
    rest = numel // math.prod(map(abs, sizes))
    return [maximum(select(size < 0, rest, size), 0) for size in sizes]


@rule("Reshape", sizes="shape")
def _reshape(g: Reading, x: Value, shape: Ints, *, allowzero: int = 0) -> Value:
    sizes = ints(shape)
    sizes = sizes if allowzero else list(map(_or_own, sizes, itertools.chain(x.shape, itertools.repeat(None))))
    resolved = layout.view(layout.contiguous(x.shape), _without_wildcard(sizes, x.numel)).shape
    if x.node and x.node.op == Permute((0, 2, 1)) and len(resolved) > 3 and same(resolved[-2:], x.shape[1:]):
        # An exporter flattens the heads of attention's keys only to transpose them, and that would copy them.
        (flat,) = x.node.inputs
        return transposed(g, g.reshape(flat, (*resolved[:-2], *flat.shape[1:])))
    return g.reshape(x, resolved)


@rule("Flatten")
def _flatten(g: Reading, x: Value, *, axis: int = 1) -> Value:
    if not -x.ndim <= axis <= x.ndim:
        raise DimensionError(f"axis {axis} is out of range")
    return g.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def _is_one(size: Size) -> bool:
    if reads_of(size == 1):
        raise UnsupportedError(f"with no axes, its rank depends on {size!r}, which comes from data")
    return holds(size == 1)


@rule("Squeeze", known="axes")
def _squeeze(g: Reading, x: Value, axes: Ints | None = None) -> Value:
    dims = [dim for dim, size in enumerate(x.shape) if _is_one(size)] if axes is None else dims_of(axes, x.ndim)
    if not all(must(x.shape[dim] == 1) for dim in dims):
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


def _broadcast(own: Size, size: Size) -> Size:
    if reads_of((own, size)) and not known(own == size):  # which of them is 1 shows only in the call
        return own if not is_open(own) and own != 1 else maximum(select(size == 1, own, size), 0)
    return layout.broadcast_shapes((own,), (size,))[0]


@rule("Expand", sizes="shape")
def _expand(g: Reading, x: Value, shape: Ints) -> Value:
    sizes = _sizes(shape)
    pairs = list(itertools.zip_longest(x.shape[::-1], sizes[::-1], fillvalue=1))[::-1]
    if not all(must((own == size) | (own == 1) | (size == 1)) for own, size in pairs):
        raise ShapeError(f"shapes {list(x.shape)} and {sizes} do not broadcast")
    return g.expand(x, [size if known(own == 1) else _broadcast(own, size) for own, size in pairs])


@rule("Tile", sizes="repeats=2")
def _tile(g: Reading, x: Value, repeats: Ints) -> Value:
    pairs = list(zip(_sizes(repeats), x.shape, strict=True))
    shape = list(map(math.prod, pairs))
    if any(known(size == 0) for size in shape):
        return g.full(shape, 0, x.dtype)
    steps = [step for count, size in pairs for step in ((1, count), (size, size)) if not known(step[1] == 1)]
    return g.reshape(g.expand(g.reshape(x, [own for own, _ in steps]), [whole for _, whole in steps]), shape)


def _within(bound: Size, size: Size, least: int, most: Size) -> Size:
    """A negative bound counts from the end."""
    if not is_open(bound) and abs(bound) >= _ENDLESS:
        return most if bound > 0 else minimum(least, most)
    return minimum(maximum(bound + size * (bound < 0), least), most)


def _sliced(g: Reading, x: Value, dim: int, start: Size, end: Size, step: Size) -> Value:
    """Unlike Python, ONNX takes a backward slice that starts before the first element to start at it."""
    size = x.shape[dim]
    if not must(step != 0):
        raise ShapeError("a step must not be 0")
    is_back = step < 0
    first, stop = _within(start, size, 0, size - is_back), _within(end, size, -is_back, size - is_back)
    stride = minimum(abs(step), maximum(size, 1) if is_open(step) or not is_open(size) else _ENDLESS)
    count = maximum((select(is_back, first - stop, stop - first) + stride - 1) // stride, 0)
    if known(count <= 1) or known(step > 0):
        return g.slice(x, dim, maximum(first, 0), count, 1 if known(count <= 1) else stride)
    positions = g.map(
        lambda i, a, d: i * d + a,
        arange(g, count),
        *(g.literal(n, DType.int64) for n in (first, select(is_back, -stride, stride))),
    )
    return take(g, x, dim, positions)


@rule("Slice", known="axes", sizes="starts=0 ends steps=1")
def _slice(
    g: Reading, x: Value, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Value:
    dims = dims_of(range(np.size(starts)) if axes is None else axes, x.ndim)
    strides = [1] * len(dims) if steps is None else ints(steps)
    for dim, *bounds in zip(dims, ints(starts), ints(ends), strides, strict=True):
        x = _sliced(g, x, dim, *bounds)
    return x


@rule("Split", sizes="split")
def _split(g: Reading, x: Value, split: Ints | None = None, *, axis: int = 0, num_outputs: int = 0) -> list[Value]:
    dim, count = dim_of(axis, x.ndim), len(g.results)
    whole = x.shape[dim]
    part = (whole + count - 1) // count
    if split is not None:
        sizes = _sizes(split)
    elif is_open(whole) and g.opset < 18:  # which has no uneven parts
        sizes = [whole // count] * count
    else:
        sizes = [maximum(minimum(part, whole - i * part), 0) for i in range(count)]
    if len(sizes) != count or num_outputs not in (0, count) or not must(sum(sizes) == whole):
        raise ShapeError(f"the sizes {sizes} do not split dimension {dim} into {num_outputs or count} parts")
    return [g.slice(x, dim, stop - size, size) for size, stop in zip(sizes, itertools.accumulate(sizes), strict=True)]


@rule("Concat")
def concat(g: Reading, *parts: Value, axis: int) -> Value:
    dim = dim_of(axis, parts[0].ndim)
    if any(part.ndim != parts[0].ndim for part in parts):
        raise ShapeError("the inputs must have one rank")
    filled = [part for part in parts if not known(part.shape[dim] == 0)] or parts[:1]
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

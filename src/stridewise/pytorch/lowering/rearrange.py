"""Operators that are views and a copy: shuffles, repeats and rolls. And the gated linear unit, which splits."""

import math
from collections.abc import Sequence

from stridewise.errors import ShapeError
from stridewise.ir.builders.axes import wrap
from stridewise.ir.builders.indexing import arange, reordered
from stridewise.ir.graph import Value
from stridewise.ir.ops import Cat, Regroup
from stridewise.layout import Layout, cat, contiguous, elementwise, is_empty, slice
from stridewise.layout.symbolic import known, must
from stridewise.pytorch.eager_layout.common import follow_first
from stridewise.pytorch.eager_layout.table import Call, rule
from stridewise.pytorch.lowering.table import Lowering, lowers, not_floating


@lowers("channel_shuffle")
def _channel_shuffle(g: Lowering, x: Value, groups: int) -> Value:
    if x.ndim < 3 or groups < 1 or not must(x.shape[1] % groups == 0):
        raise ShapeError(
            f"channel_shuffle: cannot split input {list(x.shape)}, of 3 or more dimensions, into {groups} groups"
        )
    parts = ((x.shape[0],), (groups, x.shape[1] // groups), *((size,) for size in x.shape[2:]))
    return g.apply(Regroup(parts, ((0,), (2, 1), *((dim + 1,) for dim in range(2, x.ndim)))), x)


def _check_pixels(name: str, x: Value, factor: int, sizes: Sequence[int], divisor: int) -> None:
    if x.ndim < 3 or factor < 1 or not all(must(size % divisor == 0) for size in sizes):
        raise ShapeError(f"{name}: a factor of {factor} does not fit input {list(x.shape)}, read as [..., C, H, W]")


@lowers("pixel_shuffle")
def _pixel_shuffle(g: Lowering, x: Value, factor: int) -> Value:
    _check_pixels("pixel_shuffle", x, factor, x.shape[-3:-2], factor**2)
    *outer, channels, height, width = x.shape
    parts = ((math.prod(outer),), (channels // factor**2, factor, factor), (height,), (width,))
    y = g.apply(Regroup(parts, ((0,), (1,), (4, 2), (5, 3))), g.reshape(x, list(map(math.prod, parts))))
    return g.reshape(y, (*outer, *y.shape[1:]))


rule("pixel_shuffle")(follow_first)


@lowers("pixel_unshuffle")
def _pixel_unshuffle(g: Lowering, x: Value, factor: int) -> Value:
    _check_pixels("pixel_unshuffle", x, factor, x.shape[-2:], factor)
    if x.numel == 0:  # eager keeps even the shape
        return x
    *outer, channels, height, width = x.shape
    parts = ((math.prod(outer),), (channels,), (height // factor, factor), (width // factor, factor))
    y = g.apply(Regroup(parts, ((0,), (1, 3, 5), (2,), (4,))), g.reshape(x, list(map(math.prod, parts))))
    return g.reshape(y, (*outer, *y.shape[1:]))


@rule("channel_shuffle pixel_unshuffle")
def _shuffle_strides(call: Call) -> Layout | list[Layout]:
    return call[0].layout if is_empty(call[0].layout) else follow_first(call)


@lowers("repeat")
def _repeat(g: Lowering, x: Value, repeats: Sequence[int]) -> Value:
    pairs = list(zip(repeats, (1,) * (len(repeats) - x.ndim) + x.shape, strict=True))
    spaced = g.reshape(x, [n for _, size in pairs for n in (1, size)])
    return g.reshape(g.expand(spaced, [n for pair in pairs for n in pair]), list(map(math.prod, pairs)))


@lowers("roll")
def _roll(g: Lowering, x: Value, shifts: Sequence[int], dims: Sequence[int] = ()) -> Value:
    named_dims = [wrap(dim, x.ndim) for dim in dims]
    if g.device == "cpu" and x.numel and len(set(named_dims)) == len(dims) == len(shifts) > 1:
        # One pass for all dimensions, which takes what follows as its epilogue. Negative positions count from the end.
        return reordered(
            g, x, {d: arange(g, x.shape[d], -(n % x.shape[d])) for d, n in zip(named_dims, shifts, strict=True)}
        )
    y = x if dims else g.reshape(x, (x.numel,))
    for shift, named in zip(shifts, dims or (0,), strict=True):
        dim = wrap(named, y.ndim)
        if not known((cut := y.numel and -shift % y.shape[dim]) == 0):
            y = g.apply(Cat(dim), g.slice(y, dim, cut, y.shape[dim] - cut), g.slice(y, dim, 0, cut))
    return g.reshape(y, x.shape)


@rule("roll")
def _roll_strides(call: Call) -> Layout:
    layout = call[0].layout
    if is_empty(layout):
        return layout
    for shift, dim in zip(call["shifts"], call["dims"] or (), strict=False):
        cut = -shift % layout.shape[dim]
        layout = cat([slice(layout, dim, cut), slice(layout, dim, 0, cut)], dim)
    return layout if call["dims"] else contiguous(call.shape)


@lowers("glu", unless=not_floating)
def _glu(g: Lowering, x: Value, dim: int = -1) -> Value:
    if x.ndim == 0 or not must(x.shape[wrap(dim, x.ndim)] % 2 == 0):
        raise ShapeError(f"glu: dimension {dim} of input {list(x.shape)} must have an even size")
    dim = wrap(dim, x.ndim)
    half = x.shape[dim] // 2
    return g.map(lambda a, gate: a * gate.sigmoid(), g.slice(x, dim, 0, half), g.slice(x, dim, half, half))


@rule("glu")
def _glu_strides(call: Call) -> Layout:
    return elementwise(Layout(call.shape, call[0].layout.strides))

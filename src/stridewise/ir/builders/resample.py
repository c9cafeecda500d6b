"""Interpolation and padding. Padding is (before, after) for each of the last dimensions; a negative amount crops."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from stridewise.errors import ShapeError
from stridewise.ir.builders.axes import add_batched
from stridewise.ir.formula import Expr
from stridewise.ir.graph import Graph, Value
from stridewise.ir.ops import EdgePad, Pad, Upsample
from stridewise.ir.ops.resample import Blend
from stridewise.layout.symbolic import Size, is_open, known, maximum, minimum, must, typical

Pairs = Sequence[tuple[int, int]]
_MOST_TAPS = 16  # of one pass; a wider filter is cheaper one dimension at a time


def upsample(
    g: Graph,
    x: Value,
    mode: Any,
    size: Sequence[int],
    align_corners: bool = False,
    scales: Sequence[float | None] | None = None,
    **rounding: Any,
) -> Value:
    """The arguments are the attributes of `Upsample`. Without scales, the sizes place the samples."""
    return g.apply(Upsample(mode, tuple(size), align_corners, tuple(scales or [None] * len(size)), **rounding), x)


def cubic_near(distance: Any, a: float) -> Any:
    """Keys's cubic filter with the coefficient `a`, up to a distance of 1."""
    return (distance * (a + 2) - (a + 3)) * distance * distance + 1


def cubic_far(distance: Any, a: float) -> Any:
    """The same from 1 to 2."""
    return (((distance - 5) * distance + 8) * distance - 4) * a


def filter_width(cubic: float | None, stretch: Any) -> Size:
    return 2 * math.ceil((1 if cubic is None else 2) * stretch)


def stretch_of(step: Any) -> Any:
    """Antialiasing stretches a filter as much as the image shrinks: by the step between samples, if that is over 1."""
    return step * (step > 1) + (step <= 1) if is_open(step) else max(step, 1)


def filtered(
    extent: Size, size: Size, centre: Callable[[Expr], Expr], cubic: float | None, stretch: Any, exclude_outside: bool
) -> Blend:
    """A linear filter around each output's centre, or a cubic one with that coefficient.

    Beyond the image it reads the edge, or nothing.
    """
    width, reach = filter_width(cubic, stretch), 1 if cubic is None else 2

    def rule(output: Expr, tap: Expr) -> tuple[Expr, Expr, Expr]:
        position = (middle := centre(output)).floor() + (tap + (1 - width // 2))
        offset = (position - middle) / stretch
        distance, is_read = offset.abs(), (offset > -reach) & (offset <= reach)
        if exclude_outside:
            is_read &= (position >= 0) & (position < extent)
        if cubic is None:
            return position, 1 - distance, is_read
        return position, (distance <= 1).where(cubic_near(distance, cubic), cubic_far(distance, cubic)), is_read

    return Blend.of(size, width, rule, normalised=True)


def edge_blend(mode: str, extent: Size, before: Size, after: Size) -> Blend:
    """Padding of any width along one dimension, with a mode of `EdgePad`."""

    def wrapped(place: Expr, period: Size) -> Expr:
        return place - (place / maximum(period, 1)).floor() * maximum(period, 1)

    def position(output: Expr) -> Expr:
        place, first = output - before, maximum(-before, 0)
        if mode == "reflect":
            return extent - 1 - (extent - 1 - wrapped(place, 2 * extent - 2)).abs()
        # It wraps round what cropping leaves.
        return place if mode == "replicate" else wrapped(place - first, extent - first + minimum(after, 0)) + first

    return Blend.picking(extent + before + after, position)


def blended(g: Graph, x: Value, blends: Mapping[int, Blend]) -> Value:
    """x with each of these dimensions resampled by its table. One pass takes two others that stay as they are."""
    shape = [blends[dim].size if dim in blends else size for dim, size in enumerate(x.shape)]
    if not blends or any(known(n == 0) for n in (*shape, *x.shape)):
        return g.full(shape, 0, x.dtype) if blends else x
    widths = [typical(blend.width) for blend in blends.values()]
    if math.prod(widths) > _MOST_TAPS and len(blends) > 1:
        y = g.cast(x, x.dtype.accumulator)
        for dim in sorted(blends):
            y = blended(g, y, {dim: blends[dim]})
        return g.cast(y, x.dtype)
    outer = [dim for dim in range(x.ndim) if dim not in blends][:2]
    if len(outer) < 2 or x.ndim > 5:
        for dim, blend in blends.items():
            lines = g.reshape(x, (math.prod(x.shape[:dim]), x.shape[dim], math.prod(x.shape[dim + 1 :])))
            x = g.reshape(blended(g, lines, {1: blend}), (*x.shape[:dim], shape[dim], *x.shape[dim + 1 :]))
        return x
    spatial = [dim for dim in range(x.ndim) if dim not in outer]
    tables = tuple(blends.get(dim) or Blend.picking(x.shape[dim], lambda output: output) for dim in spatial)
    y = upsample(g, g.permute(x, outer + spatial), "tabulated", [shape[dim] for dim in spatial], blends=tables)
    return g.permute(y, [(outer + spatial).index(dim) for dim in range(x.ndim)])


def edge_pad(g: Graph, x: Value, mode: Any, padding: Pairs) -> Value:
    """`mode` is "reflect", "replicate" or "circular", for every spatial dimension. x may lack the batch dimension."""
    return add_batched(g, EdgePad(mode, tuple(padding)), len(padding), x)[0]


def constant_pad(g: Graph, x: Value, padding: Pairs, value: float = 0) -> Value:
    if len(padding) > x.ndim:
        raise ShapeError(f"pad: {list(padding)} has more pairs than {list(x.shape)} has dimensions")
    pairs = [*[(0, 0)] * (x.ndim - len(padding)), *padding]
    for dim, (before, after) in enumerate(pairs):
        count = x.shape[dim] + minimum(before, 0) + minimum(after, 0)
        if not must(count >= 0):
            raise ShapeError(f"pad: {list(padding)} crops more than the whole of {list(x.shape)}")
        x = g.slice(x, dim, -minimum(before, 0), count)
    border = tuple((maximum(before, 0), maximum(after, 0)) for before, after in pairs)
    return x if all(known(sum(pair) == 0) for pair in border) else g.apply(Pad(border, float(value)), x)

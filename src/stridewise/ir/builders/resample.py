"""Interpolation and padding. Padding is (before, after) for each of the last dimensions; a negative amount crops."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stridewise.errors import ShapeError
from stridewise.ir.builders.axes import add_batched
from stridewise.ir.graph import Graph, Value
from stridewise.ir.ops import EdgePad, Pad, Upsample
from stridewise.ir.ops.resample import Blend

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


def filter_width(cubic: float | None, stretch: float) -> int:
    return 2 * math.ceil((1 if cubic is None else 2) * stretch)


def filtered(extent: int, centres: np.ndarray, cubic: float | None, stretch: float, exclude_outside: bool) -> Blend:
    """A linear filter around each centre, or a cubic one with that coefficient.

    Antialiasing stretches it as much as the image shrinks. Beyond the image it reads the edge, or nothing.
    """
    half = filter_width(cubic, stretch) // 2
    positions = np.floor(centres)[:, None] + np.arange(1 - half, 1 + half)
    offsets = (positions - centres[:, None]) / stretch
    distance, reach = abs(offsets), 1 if cubic is None else 2
    if cubic is None:
        weights = 1 - distance
    else:
        weights = np.where(distance <= 1, cubic_near(distance, cubic), cubic_far(distance, cubic))
    is_read = (-reach < offsets) & (offsets <= reach)
    if exclude_outside:
        is_read &= (positions >= 0) & (positions < extent)
    totals = (weights := weights * is_read).sum(1, keepdims=True)
    return Blend.of(np.where(is_read, positions.clip(0, extent - 1), -1), weights / np.where(totals == 0, 1, totals))


def blended(g: Graph, x: Value, blends: Mapping[int, Blend]) -> Value:
    """x with each of these dimensions resampled by its table. One pass takes two others that stay as they are."""
    shape = [len(blends[dim].positions) if dim in blends else size for dim, size in enumerate(x.shape)]
    if not blends or 0 in (*shape, *x.shape):
        return g.full(shape, 0, x.dtype) if blends else x
    widths = [blend.width for blend in blends.values()]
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
    tables = tuple(blends.get(dim) or Blend.picking(np.arange(x.shape[dim])) for dim in spatial)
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
        count = x.shape[dim] + min(before, 0) + min(after, 0)
        if count < 0:
            raise ShapeError(f"pad: {list(padding)} crops more than the whole of {list(x.shape)}")
        x = g.slice(x, dim, -min(before, 0), count)
    border = tuple((max(before, 0), max(after, 0)) for before, after in pairs)
    return g.apply(Pad(border, float(value)), x) if any(map(any, border)) else x

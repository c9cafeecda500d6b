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


def blended(g: Graph, x: Value, blends: Mapping[int, Blend]) -> Value:
    """x with each of these dimensions resampled by its table, in one pass if at least two others stay as they are."""
    shape = [len(blends[dim].positions) if dim in blends else size for dim, size in enumerate(x.shape)]
    if not blends or 0 in (*shape, *x.shape):
        return g.full(shape, 0, x.dtype) if blends else x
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

"""Interpolation and padding. Padding is (before, after) for each of the last dimensions; a negative amount crops."""

from collections.abc import Sequence
from typing import Any

from stridewise.errors import ShapeError
from stridewise.ir.build.axes import add_batched
from stridewise.ir.graph import Graph, Value
from stridewise.ir.ops import EdgePad, Pad, Upsample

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

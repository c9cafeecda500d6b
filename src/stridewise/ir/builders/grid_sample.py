"""Sampling an image at computed positions, as deformable attention and warping do: a lookup for each neighbour."""

import functools
import itertools
import operator
from dataclasses import dataclass
from typing import Any

from stridewise.errors import ShapeError
from stridewise.ir.builders.resample import cubic_far, cubic_near
from stridewise.ir.formula import Formula
from stridewise.ir.graph import Graph, Value
from stridewise.ir.ops import Gather, Pointwise
from stridewise.ir.types import DType
from stridewise.layout.symbolic import must, must_equal

_OFFSETS = {"nearest": (0,), "linear": (0, 1), "cubic": (-1, 0, 1, 2)}
_CUBIC = -0.75


@dataclass(frozen=True)
class Sampling:
    """A point outside the image is brought in by `padding`: each neighbour for itself, or first the centre."""

    mode: str  # "nearest", "linear" or "cubic"
    padding: str  # "zeros", "border" or "reflection"
    align_corners: bool
    moves_centre: bool = False
    absorbs_nan: bool = False  # a position that is NaN lies beyond the far edge, and gives no NaN

    def _moved(self, i: Any, size: Any) -> Any:
        if self.padding == "reflection":
            edge, span = (0, size - 1) if self.align_corners else (-0.5, size)
            rest = (i - edge).abs().fmod(span * 2)
            i = rest.minimum(span * 2 - rest) + edge
        if self.padding == "zeros":
            return i
        return (i < size - 1).where(i.maximum(0), size - 1) if self.absorbs_nan else _clipped(i, size)

    def neighbours(self, u: Any, size: Any) -> list[Any]:
        """Along one dimension, for each in turn: its position, its weight, and whether it lies in the image."""
        centre = (u + 1) / 2 * (size - 1) if self.align_corners else ((u + 1) * size - 1) / 2
        centre = self._moved(centre, size) if self.moves_centre else centre
        first, found = centre.round() if self.mode == "nearest" else centre.floor(), []
        for offset in _OFFSETS[self.mode]:
            distance = centre - first - offset if offset < 1 else offset - (centre - first)
            cubic = cubic_near if offset in (0, 1) else cubic_far
            weight = {"nearest": 1, "linear": 1 - distance, "cubic": cubic(distance, _CUBIC)}[self.mode]
            i = first + offset if self.moves_centre else self._moved(first + offset, size)
            found += [_clipped(i, size), weight, (i >= 0) & (i < size)]
        return found


def _clipped(i: Any, size: Any) -> Any:
    return (i > 0).where(i.minimum(size - 1), 0)  # even NaN


def grid_sample(g: Graph, x: Value, grid: Value, sampling: Sampling) -> Value:
    """x [N, C, ...] at grid [N, ..., rank], whose positions run from -1 to 1 and have the last dimension first."""
    rank, wide = x.ndim - 2, x.dtype.accumulator
    if not 1 <= rank <= 3 or grid.ndim != x.ndim or not must_equal((grid.shape[0], grid.shape[-1]), (x.shape[0], rank)):
        raise ShapeError(
            f"grid_sample: grid {list(grid.shape)} must have a position in 1 to 3 spatial dimensions of input "
            f"{list(x.shape)} for each output"
        )
    if not all(must(size >= 1) for size in x.shape[2:]):
        raise ShapeError(f"grid_sample: input {list(x.shape)} has an empty spatial dimension")
    count, exact = len(_OFFSETS[sampling.mode]), grid.dtype.accumulator
    locate = Pointwise(Formula.trace(sampling.neighbours, 2), (DType.int64, wide, DType.bool) * count, exact)
    axes = []
    for dim, size in enumerate(x.shape[2:]):
        along = g.slice(grid, rank + 1, rank - 1 - dim, 1)
        found = g.add(locate, along, g.literal(size, exact))
        axes.append([found[i : i + 3] for i in range(0, len(found), 3)])

    def added(total: Any, pixel: Any, *others: Any) -> Any:
        weight, inside = functools.reduce(operator.mul, others[:rank]), functools.reduce(operator.and_, others[rank:])
        term = inside.where(pixel * weight, 0) if sampling.absorbs_nan else inside.where(pixel, 0) * weight
        return term + total

    # Channels come last, so that one lookup serves a vector of them.
    table = g.reshape(g.permute(x, (*range(2, x.ndim), 0, 1)), (*x.shape[2:], x.shape[0], *[1] * rank, x.shape[1]))
    y: Any = 0
    for neighbour in itertools.product(*axes):
        positions, weights, inside = zip(*neighbour, strict=True)
        y = g.map(added, y, g.apply(Gather(), table, *positions), *weights, *inside, dtype=wide)
    return g.permute(g.cast(y, x.dtype), (0, rank + 1, *range(1, rank + 1)))

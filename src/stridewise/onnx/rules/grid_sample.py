"""Sampling an image at computed positions, as deformable attention and warping do: a lookup for each neighbour."""

import functools
import itertools
import operator
from typing import Any

from stridewise.errors import ShapeError
from stridewise.ir.builders import indexing
from stridewise.ir.graph import Value
from stridewise.ir.types import DType
from stridewise.onnx.reading import Reading
from stridewise.onnx.table import require_floats, rule

_OFFSETS = {"nearest": (0,), "linear": (0, 1), "cubic": (-1, 0, 1, 2)}
_CUBIC = -0.75


def _weight(mode: str, offset: int, distance: Any) -> Any:
    if mode != "cubic":
        return 1 - distance if mode == "linear" else 1
    if offset in (0, 1):
        return (distance * (_CUBIC + 2) - (_CUBIC + 3)) * distance * distance + 1
    return (((distance - 5) * distance + 8) * distance - 4) * _CUBIC


def _neighbour(g: Reading, grid: Value, size: int, offset: int, mode: str, padding: str, corners: int) -> list[Value]:
    """Along one dimension: its position in the image, and its weight, which is 0 if it lies in zero padding."""

    def located(u: Any) -> tuple[Any, Any]:
        centre = (u + 1) / 2 * (size - 1) if corners else ((u + 1) * size - 1) / 2
        return centre, (centre.round() if mode == "nearest" else centre.floor()) + offset

    def position(u: Any) -> Any:
        _, i = located(u)
        if padding == "reflection" and size > 1:
            edge, span = (0, size - 1) if corners else (-0.5, size)
            i = span - ((i - edge).abs().fmod(2 * span) - span).abs() + edge
        return (i > 0).where(i.minimum(size - 1), 0)  # even for NaN

    def weight(u: Any) -> Any:
        centre, i = located(u)
        inside = _weight(mode, offset, (i - centre).abs())
        return ((i < 0) | (i > size - 1)).where(0, inside) if padding == "zeros" else inside

    wide = grid.dtype.accumulator
    return [g.map(position, grid, dtype=DType.int64, compute=wide), g.map(weight, grid, dtype=wide)]


@rule(
    "GridSample",
    choices={"mode": (*_OFFSETS, "bilinear", "bicubic"), "padding_mode": ("zeros", "border", "reflection")},
    limits="floating point only, in up to 3 spatial dimensions",
)
def _grid_sample(
    g: Reading, x: Value, grid: Value, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Value:
    require_floats(x)
    rank, mode = x.ndim - 2, mode.removeprefix("bi")
    if not 1 <= rank <= 3 or (grid.ndim, grid.shape[0], grid.shape[-1]) != (x.ndim, x.shape[0], rank):
        raise ShapeError("the grid must have a position in 1 to 3 spatial dimensions for each output")
    axes = []
    for dim, size in enumerate(x.shape[2:]):  # the grid has the last dimension first
        along = g.reshape(g.slice(grid, rank + 1, rank - 1 - dim, 1), grid.shape[:-1])
        axes.append([_neighbour(g, along, size, i, mode, padding_mode, align_corners) for i in _OFFSETS[mode]])

    def added(total: Any, pixel: Any, *weights: Any) -> Any:
        weight = functools.reduce(operator.mul, weights)
        return weight.eq(0).where(0, pixel * weight) + total

    samples = g.reshape(indexing.arange(g, x.shape[0]), (x.shape[0], *[1] * rank))
    y: Any = 0
    for neighbour in itertools.product(*axes):
        pixels = indexing.index(g, x, [samples, None, *(position for position, _ in neighbour)])
        weights = [g.reshape(weight, (*weight.shape, 1)) for _, weight in neighbour]
        y = g.map(added, y, pixels, *weights, dtype=x.dtype.accumulator)
    return g.permute(g.cast(y, x.dtype), (0, rank + 1, *range(1, rank + 1)))

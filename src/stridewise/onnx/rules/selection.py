"""Sorting, choosing by masks, and boxes."""

from collections.abc import Sequence

import numpy as np

from stridewise.errors import ArgumentError, ShapeError
from stridewise.ir.builders import indexing
from stridewise.ir.graph import Value
from stridewise.ir.ops import Cat, Expand, Reshape
from stridewise.ir.ops.selection import masks
from stridewise.ir.ops.selection.boxes import MOST_SAMPLES, RoiAlign, RoiPool, pool_numbered, suppress
from stridewise.ir.ops.selection.sorting import sort, unique
from stridewise.ir.types import DType
from stridewise.layout.symbolic import minimum, must
from stridewise.onnx.reading import Reading
from stridewise.onnx.table import Ints, dim_of, ints, rule


@rule("TopK", sizes="k=100")
def _top_k(g: Reading, x: Value, k: Ints, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> Sequence[Value]:
    (count,) = ints(k)
    return sort(g, x, dim_of(axis, x.ndim), bool(largest), count)


def _is_all_ones(g: Reading, x: Value) -> bool:
    while x.node and isinstance(x.node.op, Expand | Reshape):
        x = x.node.inputs[0]
    return g.is_filled(x, 1)


@rule("NonZero")
def _non_zero(g: Reading, x: Value) -> Value:
    """Opset 9 has no Range, and exporters count with this."""
    if x.constant:
        g.reserve(x.numel * x.ndim)
        return g.constant(np.argwhere(g.array(x)).T.astype(np.int64))
    if x.ndim == 1 and _is_all_ones(g, x):
        return indexing.counting(g, (1, x.numel), 1)
    return masks.nonzero(g, x, f"the count of {g.key}", dim=0)


@rule("Compress")
def _compress(g: Reading, x: Value, condition: Value, *, axis: int | None = None) -> Value:
    x, dim = (g.reshape(x, (x.numel,)), 0) if axis is None else (x, dim_of(axis, x.ndim))
    if condition.ndim != 1:
        raise ShapeError("the condition must be a vector")
    found = _non_zero(g, g.slice(condition, 0, 0, minimum(condition.numel, x.shape[dim])))
    return indexing.take(g, x, dim, g.reshape(found, found.shape[1:]))


@rule("Unique")
def _unique(g: Reading, x: Value, *, axis: int | None = None, sorted: int = 1) -> Sequence[Value]:
    dim = None if axis is None else dim_of(axis, x.ndim)
    return unique(g, x, dim, f"the count of {g.key}", "value" if sorted else "appearance")


def _corners(g: Reading, boxes: Value, centred: bool) -> Value:
    """From a centre and two sizes, or from any two opposite corners."""
    if boxes.ndim != 3 or not must(boxes.shape[2] == 4):
        raise ShapeError(f"expected boxes of shape [batch, count, 4], but got {list(boxes.shape)}")
    halves = g.slice(boxes, 2, 0, 2), g.slice(boxes, 2, 2, 2)
    low = g.map(lambda a, b: a - b * 0.5 if centred else a.minimum(b), *halves)
    return g.apply(Cat(2), low, g.map(lambda a, b: a + b * 0.5 if centred else a.maximum(b), *halves))


@rule("NonMaxSuppression", choices={"center_point_box": (0, 1)})
def _suppression(
    g: Reading,
    boxes: Value,
    scores: Value,
    most: Value | None = None,
    overlap: Value | None = None,
    least: Value | None = None,
    *,
    center_point_box: int = 0,
) -> Value:
    overlap = overlap or g.literal(0, DType.float32)
    if isinstance(number := g.number(overlap), float) and not 0 <= number <= 1:
        raise ArgumentError(f"iou_threshold must be from 0 to 1, not {number}")
    corners, limit = _corners(g, boxes, bool(center_point_box)), g.number(most) if most else 0
    return suppress(g, corners, scores, limit, overlap, least, f"the count of {g.key}")


@rule(
    "RoiAlign", choices={"mode": ("avg", "max"), "coordinate_transformation_mode": ("half_pixel", "output_half_pixel")}
)
def _roi_align(
    g: Reading,
    x: Value,
    boxes: Value,
    images: Value,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    if not 0 <= sampling_ratio <= MOST_SAMPLES:
        raise ArgumentError(f"sampling_ratio must be from 0 to {MOST_SAMPLES}, not {sampling_ratio}")
    aligned = g.opset >= 16 and coordinate_transformation_mode == "half_pixel"
    op = RoiAlign(
        (output_height, output_width), spatial_scale, sampling_ratio, aligned, "max" if mode == "max" else "mean"
    )
    return g.apply(op, x, boxes, images)


@rule("MaxRoiPool")
def _roi_pool(g: Reading, x: Value, boxes: Value, *, pooled_shape: Ints, spatial_scale: float = 1.0) -> Value:
    return pool_numbered(g, RoiPool(tuple(ints(pooled_shape)), spatial_scale), x, boxes)

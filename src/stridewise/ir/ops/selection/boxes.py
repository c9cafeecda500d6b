"""Suppressing boxes that overlap, and pooling a map within boxes. A box is its least corner, then its greatest."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from stridewise import layout
from stridewise.errors import DTypeError, IndexRangeError, ShapeError
from stridewise.ir.arrays import FROM_NUMPY, NUMPY, Arrays
from stridewise.ir.graph import Graph, Value
from stridewise.ir.ops.base import Op
from stridewise.ir.ops.selection.masks import COUNT, counted, padded
from stridewise.ir.ops.selection.sorting import ranks
from stridewise.ir.types import FLOATS, DType, Shape, TensorType
from stridewise.layout import Layout
from stridewise.layout.symbolic import Size, has_elements, maximum, minimum, must, must_equal

MOST_SAMPLES = 1 << 24  # along one side of a bin


@dataclass(frozen=True)
class Suppress(Op):
    """(boxes[image, box, 4], scores[image, class, box], most, overlap[, least]) → rows of (image, class, box), a count.

    For each image and class, boxes that score above `least` are taken from the best down, until there are `most`, or
    `limit`. One is dropped if its intersection over union with one already taken is above `overlap`.
    """

    kind = "suppress"
    limit: int

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        boxes, scores = inputs[0].shape, inputs[1].shape
        if len(scores) != 3 or not must_equal(boxes, (scores[0], scores[2], 4)):
            raise ShapeError(f"nms: boxes {list(boxes)} must have four numbers for each of the scores {list(scores)}")
        return TensorType((scores[0] * scores[1] * self.limit, 3), DType.int64), COUNT

    def evaluate(self, *inputs: np.ndarray) -> Arrays:
        boxes, scores, most, overlap, *least = inputs
        rows = []
        for image, kind in np.ndindex(scores.shape[:2]):
            low, high = boxes[image, :, :2], boxes[image, :, 2:]
            areas, left = (high - low).prod(1), np.argsort(-ranks(scores[image, kind]), kind="stable")
            left = left[scores[image, kind, left] > least[0]] if least else left
            for _ in range(min(int(most), self.limit)):
                if not left.size:
                    break
                best, left = left[0], left[1:]
                rows.append((image, kind, best))
                shared = (np.minimum(high[best], high[left]) - np.maximum(low[best], low[left])).clip(0).prod(1)
                left = left[~(shared / (areas[best] + areas[left] - shared) > overlap)]
        found = np.array(rows, np.int64).reshape(-1, 3)
        return [padded(found, math.prod(scores.shape[:2]) * self.limit), np.array(len(found))]


def suppress(
    g: Graph, boxes: Value, scores: Value, most: Value | Size, overlap: Value, least: Value | None, key: str
) -> Value:
    """The rows that `Suppress` finds. `key` is that of `size_from`."""
    limit, wide = scores.shape[-1] if scores.ndim else 0, boxes.dtype.accumulator
    if not isinstance(most, Value):
        limit = minimum(maximum(most, 0), limit)
        most = g.literal(limit, DType.int64)
    settings = [g.reshape(x, ()) for x in (most, g.cast(overlap, wide), least) if x is not None]
    found, count = g.add(Suppress(limit), g.cast(boxes, wide), scores, *settings)
    return counted(g, found, count, key)


@dataclass(frozen=True)
class Regions(Op):
    """(x[image, channel, row, column], boxes[box, 4], images[box]) → y[box, channel, *size].

    A box has x before y. It is multiplied by `scale`, and cut into `size` bins.
    """

    size: Shape
    scale: float

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        x, boxes, images = inputs
        if x.dtype not in FLOATS or boxes.dtype not in FLOATS:
            raise DTypeError(f"{self.kind}: expected floating-point numbers, but got {x.dtype} and {boxes.dtype}")
        if len(x.shape) != 4 or len(images.shape) != 1 or not must_equal(boxes.shape, (*images.shape, 4)):
            raise ShapeError(f"{self.kind}: expected a 4-D map, and boxes with an image each, but got {list(inputs)}")
        shape = (boxes.shape[0], x.shape[1], *self.size)
        if len(self.size) != 2 or min(self.size) < 1 or not must(has_elements(x.shape) >= has_elements(shape)):
            raise ShapeError(f"{self.kind}: a map of {list(x.shape)} cannot be pooled to {list(shape)}")
        return (TensorType(shape, x.dtype),)

    def preferred_layout(self, inputs: Sequence[Layout], shape: Shape) -> Layout:
        return layout.channels_last(shape)

    def evaluate(self, *inputs: np.ndarray) -> Arrays:
        x, boxes, images = inputs
        if ((images < 0) | (images >= len(x))).any():
            raise IndexRangeError(f"{self.kind}: index out of range: a box is not in one of the {len(x)} images")
        real = NUMPY[FROM_NUMPY[x.dtype].accumulator]
        y = np.zeros((len(boxes), x.shape[1], *self.size), real)
        for number, box in enumerate(boxes.astype(real) * real.type(self.scale)):
            y[number] = self.pooled(x[images[number]].astype(real), box)
        return [y]

    def pooled(self, x: np.ndarray, box: np.ndarray) -> np.ndarray:
        raise NotImplementedError


@dataclass(frozen=True)
class RoiAlign(Regions):
    """A bin has `samples` bilinear samples each way, or with 0 about one for each pixel. Those off the map are 0.

    If `aligned`, pixels' centres lie at halves; otherwise at whole numbers, and a box spans at least one pixel.
    "max" is ONNX's: the greatest of the four weighted terms of any sample.
    """

    kind = "roi_align"
    samples: int = 0
    aligned: bool = False
    how: Literal["mean", "max"] = "mean"

    def flops(self, inputs: Sequence[TensorType], result: TensorType) -> int:
        return 8 * (self.samples or 2) ** 2 * result.numel

    def pooled(self, x: np.ndarray, box: np.ndarray) -> np.ndarray:
        def taps(start: np.ndarray, end: np.ndarray, bins: int, extent: int) -> tuple[np.ndarray, np.ndarray]:
            """Pixels and their weights, as [bin, sample, 2]."""
            start, end = start - self.aligned / 2, end - self.aligned / 2
            width = (end - start if self.aligned else np.maximum(end - start, 1)) / bins
            count = self.samples or (int(min(np.ceil(width), MOST_SAMPLES)) if width > 0 else 0)
            steps = (np.arange(count, dtype=x.dtype) + 0.5) * width / count
            at = start + np.arange(bins, dtype=x.dtype)[:, None] * width + steps
            inside = (at >= -1) & (at <= extent)
            at = np.where(inside, at, 0).clip(0, extent - 1)
            low, part = at.astype(np.int64), at - np.floor(at)
            weights = np.where(inside[..., None], np.stack([1 - part, part], -1), np.nan)
            return np.stack([low, np.minimum(low + 1, extent - 1)], -1), weights

        rows, down = (a[..., None, None, None] for a in taps(box[1], box[3], self.size[0], x.shape[1]))
        columns, across = taps(box[0], box[2], self.size[1], x.shape[2])
        terms = np.where(np.isnan(down * across), 0, x[:, rows, columns] * (down * across))
        if self.how == "max" and terms.size:
            return terms.max((2, 3, 5, 6))
        return terms.sum((2, 3, 5, 6)) / max(rows.shape[1] * columns.shape[1], 1)


@dataclass(frozen=True)
class RoiPool(Regions):
    """The greatest pixel that each bin touches, or 0. A box is rounded to whole pixels, and includes its last."""

    kind = "roi_pool"

    def pooled(self, x: np.ndarray, box: np.ndarray) -> np.ndarray:
        box = np.nan_to_num(box, nan=-MOST_SAMPLES).clip(-MOST_SAMPLES, MOST_SAMPLES)
        box = np.trunc(box.astype(np.float64) + np.copysign(0.5, box)).astype(x.dtype)

        def spans(start: np.ndarray, end: np.ndarray, bins: int) -> list[slice]:
            edges = np.arange(bins + 1, dtype=x.dtype) * (np.maximum(end - start + 1, 1) / bins)
            lows, highs = np.floor(edges[:-1]) + start, np.ceil(edges[1:]) + start
            return [slice(max(int(low), 0), max(int(high), 0)) for low, high in zip(lows, highs, strict=True)]

        def greatest(part: np.ndarray) -> np.ndarray:
            return np.fmax.reduce(part, (1, 2), initial=np.finfo(x.dtype).min if part.size else 0)

        rows, columns = spans(box[1], box[3], self.size[0]), spans(box[0], box[2], self.size[1])
        return np.array([[greatest(x[:, row, column]) for column in columns] for row in rows]).transpose(2, 0, 1)


def pool_numbered(g: Graph, op: Regions, x: Value, boxes: Value) -> Value:
    """For boxes of five numbers, whose first is the image."""
    if boxes.ndim != 2 or not must(boxes.shape[1] == 5):
        raise ShapeError(f"{op.kind}: expected boxes of shape [K, 5], but got {list(boxes.shape)}")
    numbers = g.reshape(g.slice(boxes, 1, 0, 1), boxes.shape[:1])
    images = g.map(lambda a: ((a > -1) & (a < 2**31)).where(a, -1), numbers)  # others have no integer
    return g.apply(op, x, g.slice(boxes, 1, 1, 4), g.cast(images, DType.int64))

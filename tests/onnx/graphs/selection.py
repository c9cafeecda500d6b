"""Sorting, choosing by masks, and boxes."""

import numpy as np

from tests.onnx.graphs.draft import FLOAT32, INT64, Unfit, least
from tests.onnx.graphs.table import recipe

_SOME = range(1, 5)


@recipe("TopK")
def _top_k(d):
    x = d.tensor(_SOME, exact=True)
    axis = d.axis(x.ndim)
    if not least(x.shape[axis]) or any(np.isnan(array.astype(float)).any() for array in x.arrays):
        raise Unfit  # the judges have no one order for NaN
    k = d.randint(1, least(x.shape[axis]))
    d.node(
        x, k=k, K=d.new((1,), INT64, 1, k, stored=0.7), axis=axis, largest=d.maybe(0), outputs=(True, True), exact=True
    )


recipe("NonZero")(lambda d: d.node(d.new(d.shape(d.randint(1, 3)), d.dtype(), -1, 1)))


@recipe("Compress")
def _compress(d):
    x = d.tensor(_SOME)
    axis = d.maybe(d.axis(x.ndim))
    size = min(array.size for array in x.arrays) if axis is None else x.shape[axis]
    d.node(x, d.new((d.choice([size, d.randint(0, least(size))]),), bool), axis=axis, exact=True)


@recipe("Unique")
def _unique(d):
    x = d.new(d.shape(d.randint(1, 3)), d.dtype(), 0, 1)
    if not all(array.size for array in x.arrays):
        raise Unfit
    d.node(x, axis=d.maybe(d.axis(x.ndim)), sorted=d.maybe(0), outputs=[True] * d.randint(1, 4), exact=True)


@recipe("NonMaxSuppression")
def _suppression(d):
    images, count, _ = d.shape(3)
    most, overlap = d.new((1,), INT64, 0, 9), d.constant(np.float32([d.choice([0, 0.27, 0.51])]))
    operands = d.new((images, count, 4), FLOAT32, 0, 3), d.new((images, d.randint(1, 3), count), FLOAT32, -1, 3)
    d.node(*operands, most, overlap, d.maybe(d.new((1,), FLOAT32, 0, 1)), center_point_box=d.maybe(1))


def _map(d):
    x = d.new(d.shape(4), FLOAT32, -3, 3)
    if not all(array.size for array in x.arrays):
        raise Unfit
    return x


@recipe("RoiAlign")
def _roi_align(d):
    """Bins are halves and quarters, so that no rounding moves a sample off the map."""
    x, (count,) = _map(d), d.shape(1)
    sizes = d.new((count, 4), FLOAT32, 0, 2)
    boxes = d.node(sizes, d.constant(np.float32([-1, -1, 2, 3])), op="Add", exact=True)
    d.node(
        *(x, boxes, d.new((count,), INT64, 0, least(x.shape[0]) - 1)),
        coordinate_transformation_mode=d.maybe("half_pixel", "output_half_pixel") if d.opset >= 16 else None,
        mode=d.maybe("max"),
        output_height=d.maybe(2, 4),
        output_width=d.maybe(2),
        sampling_ratio=d.maybe(1, 2),
        spatial_scale=d.maybe(0.5, 2.0),
    )


@recipe("MaxRoiPool")
def _roi_pool(d):
    x, boxes = _map(d), d.numbers.integers(-8, 40, (d.randint(1, 5), 5)).astype(FLOAT32) / 4
    boxes[:, 0] = d.numbers.integers(0, least(x.shape[0]), len(boxes))
    d.node(x, d.constant(boxes), pooled_shape=[d.randint(1, 3), 2], spatial_scale=d.maybe(0.5, 2.0), exact=True)

"""Recipes for constants, views, joins, indexing and resampling."""

import numpy as np
from onnx import helper, numpy_helper

from tests.onnx.graphs.draft import FLOAT32, INT64, TYPES, Open, Unfit, is_float, least
from tests.onnx.graphs.table import recipe

_SOME = range(1, 5)
_ALL = range(6)


def _any_type(d):
    return d.choice(list(TYPES.values()))


def _shape_of(d, shape):
    """As a constant, or as exporters write it."""
    if any(isinstance(size, Open) for size in shape) or d.chance(0.3):
        return d.node(d.new(shape, FLOAT32), op="Shape")
    return d.sizes(np.array(shape, INT64))


def _replaced(shape, dim, size):
    return tuple(size if i == dim % len(shape) else n for i, n in enumerate(shape))


def _indices(d, shape, size, dtype=None):
    if not (count := least(size)):
        raise Unfit
    return d.new(shape, dtype or d.dtype(1), -count * (d.opset >= 11), count - 1, stored=0.6)


@recipe("Constant")
def _constant(d):
    value = numpy_helper.from_array(d.new(d.shape(d.randint(0, 3), _ALL), _any_type(d), stored=1).arrays[0])
    spellings = [{"value_int": 3}, {"value_floats": [0.5, -2.0]}, {"value_ints": [1]}, {"value_float": 0.25}]
    d.node(**d.choice([{"value": value}, d.choice(spellings)]), exact=True)


@recipe("ConstantOfShape")
def _filled(d):
    value = numpy_helper.from_array(d.new((1,), _any_type(d), stored=1).arrays[0])
    d.node(_shape_of(d, d.shape(d.randint(0, 4))), value=d.maybe(value, value), exact=True)


@recipe("Range")
def _range(d):
    if d.chance(0.3):
        return d.node(d.constant(np.int64(0)), d.node(d.tensor([1], dtype=FLOAT32), op="Size"), d.constant(np.int64(1)))
    dtype = d.dtype()
    return d.node(*(d.new((), dtype, *ends, stored=0.7) for ends in ((), (), d.choice([(1, 3), (-3, -1)]))), exact=True)


recipe("Shape Size")(lambda d: d.node(d.tensor(), start=d.maybe(-9, -1, 0, 1), end=d.maybe(-1, 0, 2, 9)))


@recipe("Reshape")
def _reshape(d):
    x = d.tensor()
    kept = d.randint(0, x.ndim)
    if d.chance():
        return d.node(x, shape=[0] * kept + d.sample([-1, 1, d.choice([1, 2])], d.randint(1, 3)), exact=True)
    return d.node(x, _shape_of(d, (*d.sample(x.shape, x.ndim), *[1] * d.randint(0, 1))), allowzero=1, exact=True)


@recipe("Flatten")
def _flatten(d):
    x = d.tensor()
    d.node(x, axis=d.choice([x.ndim, d.axis(x.ndim)]), exact=True)


@recipe("Squeeze")
def _squeeze(d):
    x = d.tensor(_SOME)
    ones = [dim - x.ndim * (d.opset >= 11 and d.chance()) for dim, size in enumerate(x.shape) if size == 1]
    d.node(x, axes=ones[: d.randint(0, 2)] or None, exact=True)


@recipe("Unsqueeze")
def _unsqueeze(d):
    x, count = d.tensor(range(4)), d.randint(1, 2)
    d.node(x, axes=[dim - (x.ndim + count) * (d.opset >= 11) for dim in d.sample(range(x.ndim + count), count)])


@recipe("Transpose")
def _transpose(d):
    x = d.tensor(range(1, 6))
    d.node(x, perm=d.maybe(*[d.sample(range(x.ndim), x.ndim)] * 3), exact=True)


@recipe("Expand")
def _expand(d):
    x = d.tensor()
    shape = d.broadcasting([d.size() if size == 1 else size for size in (1, *x.shape)])
    d.node(x, _shape_of(d, shape), exact=True)


@recipe("Tile")
def _tile(d):
    x = d.tensor(_SOME)
    d.node(x, repeats=[min(d.size(), d.randint(1, 3)) for _ in x.shape], exact=True)


@recipe("Slice")
def _slice(d):
    x = d.tensor(_SOME)
    axes = d.axes(x.ndim)
    starts, ends = ([d.choice([d.randint(-6, 6), d.randint(-6, 6), end]) for _ in axes] for end in (0, 2**63 - 1))
    steps = [d.choice([1, 1, 2, 3, -1, -2]) for _ in axes]
    if d.opset >= 10:
        ends = [-(2**63) if step < 0 and end > 6 else end for end, step in zip(ends, steps, strict=True)]
    d.node(x, starts=starts, ends=ends, axes=d.maybe(axes, axes), steps=d.maybe(steps, steps), exact=True)


@recipe("Split")
def _split(d):
    x, count = d.tensor(_SOME), d.randint(1, 3)
    axis = d.axis(x.ndim)
    if isinstance(size := x.shape[axis], Open) or d.chance(0.4):
        return d.node(x, axis=axis, num_outputs=count, outputs=[True] * count, exact=True)
    cuts = sorted(d.randint(0, size) for _ in range(count - 1))
    return d.node(x, axis=axis, split=np.diff([0, *cuts, size]).tolist(), outputs=[True] * count, exact=True)


@recipe("Concat")
def _concat(d):
    x = d.tensor(_SOME)
    axis = d.axis(x.ndim)
    parts = [x, *(d.choice([x, d.new(_replaced(x.shape, axis, d.size()), x.dtype)]) for _ in range(d.randint(0, 3)))]
    d.node(*d.sample(parts, len(parts)), axis=axis, exact=True)


@recipe("DepthToSpace SpaceToDepth")
def _blocks(d):
    block, x = d.randint(1, 3), d.tensor([4])
    repeats = [1, block**2, 1, 1] if d.op == "DepthToSpace" else [1, 1, block, block]
    shape = [Open(i * r for i in n) if isinstance(n, Open) else n * r for n, r in zip(x.shape, repeats, strict=True)]
    d.node(d.new(shape, x.dtype), blocksize=block, mode=d.maybe("DCR", "CRD"), exact=True)


@recipe("Gather")
def _gather(d):
    x = d.tensor(_SOME)
    axis = d.axis(x.ndim)
    d.node(x, _indices(d, d.shape(d.randint(0, 2)), x.shape[axis]), axis=axis, exact=True)


@recipe("GatherElements")
def _gather_elements(d):
    x = d.tensor(_SOME)
    axis = d.axis(x.ndim)
    d.node(x, _indices(d, _replaced(x.shape, axis, d.size()), x.shape[axis]), axis=axis, exact=True)


@recipe("GatherND")
def _gather_nd(d):
    x = d.tensor(_SOME)
    batch = d.randrange(x.ndim) * (d.opset >= 12)
    count = d.randint(1, x.ndim - batch)
    shape = (*x.shape[:batch], *d.shape(d.randint(0, 1)), count)
    d.node(x, _indices(d, shape, min(map(least, x.shape[batch:][:count])), INT64), batch_dims=batch, exact=True)


def _scatter_reduction(d):
    return d.maybe(*["add", "mul"] * (d.opset >= 16), *["max", "min"] * (d.opset >= 18))


@recipe("Scatter ScatterElements")
def _scatter_elements(d):
    """Without a reduction, no place is written twice."""
    x, reduction = d.tensor(_SOME, _ALL), _scatter_reduction(d)
    axis = d.axis(x.ndim)
    shape = [d.randint(min(size, 1), size) for size in x.shape]
    places = d.numbers.random(_replaced(shape, axis, x.shape[axis])).argsort(axis).take(range(shape[axis]), axis)
    indices = places // (2 if reduction else 1) - x.shape[axis] * (d.opset >= 11 and d.chance())
    d.node(x, d.constant(indices), d.new(shape, x.dtype), axis=axis, reduction=reduction)


@recipe("ScatterND")
def _scatter_nd(d):
    x, reduction = d.tensor(_SOME, _ALL), _scatter_reduction(d)
    count = d.randint(1, x.ndim)
    places = d.numbers.permutation(np.prod(x.shape[:count]))[: d.size()] // (2 if reduction else 1)
    if not places.size:
        raise Unfit
    indices = np.stack(np.unravel_index(places, x.shape[:count]), -1)
    d.node(x, d.constant(indices), d.new((places.size, *x.shape[count:]), x.dtype), reduction=reduction)


@recipe("OneHot")
def _one_hot(d):
    depth, rank = d.randint(1, 5), d.randint(0, 3)
    indices = d.new(d.shape(rank), d.choice([INT64, np.int32]), -depth * (d.opset >= 11), depth - 1)
    d.node(indices, d.constant(np.int64(depth)), d.new((2,), d.dtype(2)), axis=d.axis(rank + 1), exact=True)


@recipe("EyeLike")
def _eye(d):
    d.node(d.tensor([2]), k=d.maybe(-2, 1, 30), dtype=d.maybe(helper.np_dtype_to_tensor_dtype(d.dtype())), exact=True)


recipe("Trilu")(lambda d: d.node(d.tensor([2, 3]), k=d.maybe(*np.int64([-2, 1, 30])), upper=d.maybe(0), exact=True))


@recipe("Pad")
def _pad(d):
    x, mode = d.tensor(_SOME), d.maybe("constant", "reflect", "edge", *["wrap"] * (d.opset >= 19))
    axes = d.maybe(d.axes(x.ndim)) if d.opset >= 18 else None
    sizes = [least(x.shape[axis]) for axis in axes or range(x.ndim)]
    is_constant = mode in (None, "constant")
    pads = [d.randint(-(n > 1), 3) if is_constant else d.randint(0, max(min(n - 1, 3), 0)) for n in sizes * 2]
    value = d.maybe(d.new((), x.dtype, stored=1))
    d.node(x, pads=pads, axes=axes, mode=mode, value=d.maybe(1.5), constant_value=value, exact=True)


_PLACINGS = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_crop_and_resize")


@recipe("Resize Upsample")
def _resize(d):
    x = d.tensor([2, 4, 4, 4], dtype=FLOAT32 if d.chance(0.7) else None)
    mode = d.maybe("nearest", *["linear", "cubic" if d.opset >= 11 else "linear"] * is_float(x.dtype))
    axes = d.maybe([x.ndim - 2, x.ndim - 1]) if d.opset >= 18 else None
    outer = [] if axes else x.shape[:-2]
    factors = [1, 1.5, 2, 3, *[0.5, 0.75, 0.6] * (d.op == "Resize")]
    target = {"scales": np.float32([1] * len(outer) + d.choices(factors, k=2))}
    if d.opset >= 13 and d.chance():
        target = {"sizes": _shape_of(d, (*outer, d.randint(1, 19), d.randint(1, 19)))}
        target["keep_aspect_ratio_policy"] = d.maybe("not_larger", "not_smaller") if axes else None
    placing = d.maybe(*_PLACINGS, *["half_pixel_symmetric"] * (d.opset >= 19))
    roi = [0] * len(outer) + [0.25, -0.25] + [1] * len(outer) + [0.75, 1.125]
    d.node(
        x,
        roi=np.float32(roi) if placing == "tf_crop_and_resize" else np.float32([]) if d.opset < 13 else None,
        mode=mode,
        axes=axes,
        coordinate_transformation_mode=placing,
        nearest_mode=d.maybe("round_prefer_ceil", "floor", "ceil"),
        antialias=d.maybe(0, 1) if mode in ("linear", "cubic") else None,
        cubic_coeff_a=d.maybe(-0.5),
        exclude_outside=d.maybe(1) if mode == "cubic" else None,
        extrapolation_value=d.maybe(2.0),
        **target,
    )


@recipe("GridSample")
def _grid_sample(d):
    x = d.tensor([4, 4, 5] if d.opset >= 20 else [4], dtype=FLOAT32 if d.chance(0.8) else None)
    grid = d.new((x.shape[0], *d.shape(x.ndim)[2:], x.ndim - 2), FLOAT32, -2, 2)
    modes = ("linear", "cubic") if d.opset >= 20 else ("bilinear", "bicubic")
    if grid.arrays[0].size > 300 or x.arrays[0].shape[1] > 4:  # the reference takes each pixel in Python
        raise Unfit
    settings = {"mode": d.maybe("nearest", *modes[: 6 - x.ndim]), "align_corners": d.maybe(0, 1)}
    d.node(x, grid, padding_mode=d.maybe("border", "reflection"), **settings)

"""Resizing and padding. Each of ONNX's many rules for placing samples becomes a table, which one kernel runs."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from stridewise.errors import ShapeError
from stridewise.ir.builders.indexing import reordered
from stridewise.ir.builders.resample import blended, constant_pad, filter_width, filtered
from stridewise.ir.graph import Value
from stridewise.ir.ops.resample import Blend
from stridewise.ir.types import FLOATS
from stridewise.onnx.reading import Reading
from stridewise.onnx.table import Ints, dims_of, ints, require_floats, rule


class _Axis(NamedTuple):
    extent: int
    size: int
    scale: float
    roi: tuple[float, float] = (0, 1)


def _corners(x: np.ndarray, a: _Axis) -> np.ndarray:
    return x * (a.extent - 1) / max(a.size - 1, 1)


def _half_pixel(x: np.ndarray, a: _Axis) -> np.ndarray:
    return (x + 0.5) / a.scale - 0.5


def _symmetric(x: np.ndarray, a: _Axis) -> np.ndarray:
    real = x.dtype.type
    offset = real(a.extent) / 2 * (1 - real(a.size) / (real(a.scale) * real(a.extent)))
    return (float(offset) + (x.astype(np.float64) + 0.5) / float(real(a.scale)) - 0.5).astype(real)


def _cropped(x: np.ndarray, a: _Axis) -> np.ndarray:
    start, end = map(x.dtype.type, a.roi)
    if a.size == 1:
        return x + (start + end) / 2 * (a.extent - 1)
    return start * (a.extent - 1) + x * (end - start) * (a.extent - 1) / (a.size - 1)


# Where in the input each output lies.
_CENTRES: dict[str, Callable[[np.ndarray, _Axis], np.ndarray]] = {
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": _symmetric,
    "pytorch_half_pixel": lambda x, a: _half_pixel(x, a) if a.size > 1 else x,
    "align_corners": _corners,
    "asymmetric": lambda x, a: x / a.scale,
    "tf_half_pixel_for_nn": lambda x, a: (x + 0.5) / a.scale,
    "tf_crop_and_resize": _cropped,
}
_TIE = 1e-6  # a position this near to a half is one that float32 has missed
_NEAREST: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5 - _TIE),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5 + _TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}
_POLICIES = {"stretch": None, "not_larger": min, "not_smaller": max}


def _picked(g: Reading, x: Value, sources: Mapping[int, np.ndarray]) -> Value:
    if x.dtype in FLOATS and not x.constant:
        return blended(g, x, {dim: Blend.picking(positions) for dim, positions in sources.items()})
    indices = {dim: g.constant(positions.astype(np.int64)) for dim, positions in sources.items()}
    return reordered(g, x, indices) if indices else x


def _blend(g: Reading, axis: _Axis, centres: np.ndarray, cubic: float | None, antialias: int, exclude: int) -> Blend:
    stretch = max(1 / axis.scale, 1) if antialias else 1
    g.reserve(axis.size * filter_width(cubic, stretch))
    return filtered(axis.extent, centres, cubic, stretch, bool(exclude))


def _resized_axes(x: Value, dims: list[int], scales: Any, sizes: Any, policy: str) -> list[_Axis]:
    extents = [x.shape[dim] for dim in dims]
    if sizes is not None and sizes.size:
        counts = ints(sizes)
        factors = [size / extent for size, extent in zip(counts, extents, strict=True)]
        if choose := _POLICIES[policy]:
            factors = [choose(factors)] * len(dims)
            counts = [int(extent * factors[0] + 0.5) for extent in extents]
    else:
        factors = np.ravel(scales).tolist()
        # In float32, like the scale: ten elements times 0.7 are to give seven.
        counts = [int(np.float32(extent * scale)) for extent, scale in zip(extents, factors, strict=True)]
    if min(factors, default=1) <= 0:
        raise ShapeError(f"the scales {factors} must be positive")
    return list(map(_Axis, extents, counts, factors))


@rule(
    "Resize",
    known="roi scales sizes",
    choices={
        "mode": ("nearest", "linear", "cubic"),
        "coordinate_transformation_mode": tuple(_CENTRES),
        "nearest_mode": tuple(_NEAREST),
        "keep_aspect_ratio_policy": tuple(_POLICIES),
    },
    limits="integers only in the nearest mode",
)
def _resize(
    g: Reading,
    x: Value,
    roi: np.ndarray | None = None,
    scales: Any = None,
    sizes: np.ndarray | None = None,
    *,
    antialias: int = 0,
    axes: Ints | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    placing, is_old = coordinate_transformation_mode, g.opset < 11
    if is_old:  # the scales came second, and there was one rule
        scales, placing = scales if roi is None else roi, "asymmetric"
    dims, crops = dims_of(range(x.ndim) if axes is None else axes, x.ndim), placing == "tf_crop_and_resize"
    found = _resized_axes(x, dims, scales, sizes, keep_aspect_ratio_policy)
    if crops and roi is not None and roi.size:
        if not np.isfinite(roi).all():
            raise ShapeError("the region of interest must be finite")
        found = [a._replace(roi=tuple(ends)) for a, ends in zip(found, roi.reshape(2, -1).T.tolist(), strict=True)]
    changed = {dim: axis for dim, axis in zip(dims, found, strict=True) if (axis.scale, axis.roi) != (1, (0, 1))}
    g.reserve(sum(axis.size for axis in changed.values()))
    # Which input is nearest turns on the last digit, so that is computed as ONNX Runtime does, in float32.
    real = np.float32 if mode == "nearest" else np.float64
    centres = {dim: _CENTRES[placing](np.arange(axis.size, dtype=real), axis) for dim, axis in changed.items()}

    def nearest(dim: int, axis: _Axis) -> np.ndarray:
        rounding = ("ceil" if axis.scale < 1 else "floor") if is_old else nearest_mode
        return _NEAREST[rounding](centres[dim].astype(np.float64)).clip(0, axis.extent - 1)

    if mode == "nearest":
        y = _picked(g, x, {dim: nearest(dim, axis) for dim, axis in changed.items()})
    else:
        require_floats(x)
        settings = cubic_coeff_a if mode == "cubic" else None, antialias, exclude_outside
        y = blended(g, x, {dim: _blend(g, axis, centres[dim], *settings) for dim, axis in changed.items()})
    for dim, axis in changed.items() if crops else ():
        outside = ((centres[dim] < 0) | (centres[dim] > axis.extent - 1)).reshape(-1, *[1] * (x.ndim - dim - 1))
        y = g.map(lambda a, beyond: beyond.where(extrapolation_value, a), y, g.constant(outside))
    return y


@rule("Upsample", known="scales", choices={"mode": ("nearest", "linear", "bilinear")})
def _upsample(g: Reading, x: Value, scales: Any, *, mode: str = "nearest") -> Value:
    return _resize(g, x, None, scales, mode=mode.removeprefix("bi"))


@rule("Pad", known="pads value axes", choices={"mode": ("constant", "reflect", "edge", "wrap")})
def _pad(
    g: Reading, x: Value, pads: Ints, value: Any = None, axes: Ints | None = None, *, mode: Any = "constant"
) -> Value:
    dims, amounts = dims_of(range(x.ndim) if axes is None else axes, x.ndim), ints(pads)
    if len(amounts) != 2 * len(dims):
        raise ShapeError(f"pads {amounts} must have two entries for each of {len(dims)} dimensions")
    named = dict(zip(dims, zip(amounts[: len(dims)], amounts[len(dims) :], strict=True), strict=True))
    pairs = [named.get(dim, (0, 0)) for dim in range(x.ndim)]
    crops, borders = ([(limit(before, 0), limit(after, 0)) for before, after in pairs] for limit in (min, max))
    if mode == "constant":
        number = np.asarray(value).item() if value is not None and np.size(value) else 0
        y = constant_pad(g, x, borders, number)
        if x.dtype not in FLOATS and float(number) != number:  # no float holds this integer
            inside = constant_pad(g, g.full(x.shape, 1, x.dtype), borders)
            y = g.map(lambda a, kept: kept.where(a, number), constant_pad(g, x, borders), inside)
        return constant_pad(g, y, crops)
    x = constant_pad(g, x, crops)
    widened = [dim for dim in dims if any(borders[dim])]
    g.reserve(sum(x.shape[dim] + sum(borders[dim]) for dim in widened))
    return _picked(g, x, {dim: np.pad(np.arange(x.shape[dim]), borders[dim], mode) for dim in widened})

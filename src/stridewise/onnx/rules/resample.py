"""Resizing and padding. Each of ONNX's many rules for placing samples becomes a table, which one kernel runs."""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from stridewise.errors import ShapeError
from stridewise.ir.builders.indexing import arange, reordered
from stridewise.ir.builders.resample import blended, constant_pad, edge_blend, filter_width, filtered, stretch_of
from stridewise.ir.formula import Expr
from stridewise.ir.graph import Value
from stridewise.ir.ops.resample import Blend
from stridewise.ir.types import FLOATS, DType
from stridewise.layout.symbolic import Size, is_open, known, maximum, minimum, must, typical
from stridewise.onnx.reading import Reading
from stridewise.onnx.table import Ints, dims_of, ints, require_floats, rule


class _Axis(NamedTuple):
    extent: Size
    size: Size
    scale: Any
    roi: tuple[float, float] = (0, 1)

    @property
    def stays(self) -> Any:
        return self.roi == (0, 1) and self.scale == 1


Rounding = Callable[[Any], Expr]  # to the precision in which positions are worked out


def _corners(x: Expr, a: _Axis, r: Rounding) -> Expr:
    return r(r(x * r(a.extent - 1)) / r(maximum(a.size - 1, 1)))


def _half_pixel(x: Expr, a: _Axis, r: Rounding) -> Expr:
    return r(r(r(x + 0.5) / r(a.scale)) - 0.5)


def _symmetric(x: Expr, a: _Axis, r: Rounding) -> Expr:
    offset = r(r(a.extent) / 2 * r(1 - r(r(a.size) / r(r(a.scale) * r(a.extent)))))
    return r(offset + (x + 0.5) / r(a.scale) - 0.5)


def _cropped(x: Expr, a: _Axis, r: Rounding) -> Expr:
    (start, end), last = map(r, a.roi), r(a.extent - 1)
    several = r(r(start * last) + r(r(r(x * r(end - start)) * last) / r(a.size - 1)))
    return (r(a.size) > 1).where(several, r(r(start + end) / 2 * last))


# Where in the input each output lies.
_CENTRES: dict[str, Callable[[Expr, _Axis, Rounding], Expr]] = {
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": _symmetric,
    "pytorch_half_pixel": lambda x, a, r: (r(a.size) > 1).where(_half_pixel(x, a, r), x),
    "align_corners": _corners,
    "asymmetric": lambda x, a, r: r(x / r(a.scale)),
    "tf_half_pixel_for_nn": lambda x, a, r: r(r(x + 0.5) / r(a.scale)),
    "tf_crop_and_resize": _cropped,
}
_TIE = 1e-6  # a position this near to a half is one that float32 has missed
_NEAREST: dict[str, Callable[[Expr], Expr]] = {
    "round_prefer_floor": lambda x: (x - 0.5 - _TIE).ceil(),
    "round_prefer_ceil": lambda x: (x + 0.5 + _TIE).floor(),
    "floor": lambda x: x.floor(),
    "ceil": lambda x: x.ceil(),
}
_POLICIES = {"stretch": None, "not_larger": operator.lt, "not_smaller": operator.gt}


def _at_outputs(g: Reading, blend: Blend, dtype: DType, then: Callable[..., Expr], *operands: Any) -> Value:
    """A vector of `then(position, *operands)`, for a blend that picks."""

    def function(output: Expr, *numbers: Any) -> Expr:
        count = len(blend.numbers)
        return then(Expr("to_float64", *blend.rule(output, 0, *numbers[:count])), *numbers[count:])

    return g.map(function, arange(g, blend.size), *blend.numbers, *operands, dtype=dtype, compute=DType.float64)


def _picked(g: Reading, x: Value, blends: Mapping[int, Blend]) -> Value:
    if x.dtype in FLOATS and not x.constant:
        return blended(g, x, blends)
    indices = {
        dim: _at_outputs(g, blend, DType.int64, lambda at, last: at.clamp(0, last), x.shape[dim] - 1)
        for dim, blend in blends.items()
    }
    return reordered(g, x, indices) if indices else x


def _scaled(extent: Size, scale: Any) -> Size:
    """In float32, like the scale: ten elements times 0.7 are to give seven."""
    if not is_open(product := extent * scale):
        return int(np.float32(product))
    return math.trunc(product if product.exact else product.single())


def _resized_axes(x: Value, dims: list[int], scales: Any, sizes: Any, policy: str) -> list[_Axis]:
    extents = [x.shape[dim] for dim in dims]
    if sizes is not None and sizes.size:
        counts = ints(sizes)
        pairs = list(zip(counts, extents, strict=True))
        if not all(known(size == extent) or (must(size >= 1) and must(extent >= 1)) for size, extent in pairs):
            raise ShapeError(f"the sizes {extents} and {counts} must be positive")
        factors = [1.0 if known(size == extent) else size / extent for size, extent in pairs]
        if wins := _POLICIES[policy]:
            factors = [functools.reduce(lambda a, b: a * wins(a, b) + b * (1 - wins(a, b)), factors)] * len(dims)
            counts = [math.trunc(extent * factors[0] + 0.5) for extent in extents]
    else:
        factors = np.ravel(scales).tolist()
        counts = [_scaled(extent, scale) for extent, scale in zip(extents, factors, strict=True)]
        if not all(must(factor > 0) for factor in factors):
            raise ShapeError(f"the scales {factors} must be positive")
    return list(map(_Axis, extents, counts, factors))


@rule(
    "Resize",
    known="roi",
    sizes="scales=2 sizes=64",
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
    changed = {dim: axis for dim, axis in zip(dims, found, strict=True) if not known(axis.stays)}
    if mode != "nearest":
        require_floats(x)
    # Which input is nearest turns on the last digit, so that is computed as ONNX Runtime does, in float32.
    rounded = functools.partial(Expr, "to_float32" if mode == "nearest" else "to_float64")

    def centre(axis: _Axis, output: Expr) -> Expr:
        return _CENTRES[placing](rounded(output), axis, rounded)

    def nearest(axis: _Axis, output: Expr) -> Expr:
        at = centre(axis, output)
        return Expr("lt", axis.scale, 1).where(at.ceil(), at.floor()) if is_old else _NEAREST[nearest_mode](at)

    def blend(axis: _Axis) -> Blend:
        cubic, stretch = cubic_coeff_a if mode == "cubic" else None, stretch_of(1 / axis.scale) if antialias else 1
        g.reserve(typical(axis.size * (1 if mode == "nearest" else filter_width(cubic, stretch))))
        if mode == "nearest":
            return Blend.picking(axis.size, functools.partial(nearest, axis))
        return filtered(*axis[:2], functools.partial(centre, axis), cubic, stretch, bool(exclude_outside))

    blends = {dim: blend(axis).unless(axis.stays) for dim, axis in changed.items()}
    y = (_picked if mode == "nearest" else blended)(g, x, blends)
    for dim, axis in changed.items() if crops else ():
        centres = Blend.picking(axis.size, functools.partial(centre, axis))
        outside = _at_outputs(g, centres, DType.bool, lambda at, last: (at < 0) | (at > last), axis.extent - 1)
        outside = g.reshape(outside, (axis.size, *[1] * (x.ndim - dim - 1)))
        y = g.map(lambda a, beyond: beyond.where(extrapolation_value, a), y, outside)
    return y


@rule("Upsample", sizes="scales=2", choices={"mode": ("nearest", "linear", "bilinear")})
def _upsample(g: Reading, x: Value, scales: Any, *, mode: str = "nearest") -> Value:
    return _resize(g, x, None, scales, mode=mode.removeprefix("bi"))


@rule("Pad", known="axes", sizes="pads=1", choices={"mode": ("constant", "reflect", "edge", "wrap")})
def _pad(
    g: Reading, x: Value, pads: Ints, value: Any = None, axes: Ints | None = None, *, mode: Any = "constant"
) -> Value:
    dims, amounts = dims_of(range(x.ndim) if axes is None else axes, x.ndim), ints(pads)
    if len(amounts) != 2 * len(dims):
        raise ShapeError(f"pads {amounts} must have two entries for each of {len(dims)} dimensions")
    named = dict(zip(dims, zip(amounts[: len(dims)], amounts[len(dims) :], strict=True), strict=True))
    pairs = [named.get(dim, (0, 0)) for dim in range(x.ndim)]
    crops, borders = ([(end(before, 0), end(after, 0)) for before, after in pairs] for end in (minimum, maximum))
    if mode == "constant":
        if isinstance(value, Value):
            value = None if value.is_empty else g.number(g.reshape(value, ()))
        if isinstance(value, Value) or (
            x.dtype not in FLOATS and value and float(value) != value
        ):  # or no float holds it
            inside = constant_pad(g, g.full(x.shape, 1, x.dtype), borders)
            y = g.map(lambda a, kept, border: kept.where(a, border), constant_pad(g, x, borders), inside, value)
        else:
            y = constant_pad(g, x, borders, 0 if value is None else value)
        return constant_pad(g, y, crops)
    x = constant_pad(g, x, crops)
    widened = [dim for dim in dims if not known(sum(borders[dim]) == 0)]
    if not all(must(x.shape[dim] >= 1) for dim in widened):
        raise ShapeError(f"an empty dimension of {list(x.shape)} has no edge to pad with")
    g.reserve(typical(sum(x.shape[dim] + sum(borders[dim]) for dim in widened)))
    edge = {"reflect": "reflect", "edge": "replicate", "wrap": "circular"}[mode]
    return _picked(g, x, {dim: edge_blend(edge, x.shape[dim], *borders[dim]) for dim in widened})

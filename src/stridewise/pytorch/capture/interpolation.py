"""The arguments of `torch.nn.functional.interpolate`, read as torch reads them. Sizes may be symbols."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from stridewise.errors import ArgumentError, ArgumentTypeError, UnsupportedError

# The modes of `Upsample`, and the spatial ranks that each of torch's names is for.
_MODES = {
    **{mode: (mode, (1, 2, 3)) for mode in ("nearest", "nearest-exact", "area")},
    **{name: ("linear", (rank,)) for rank, name in enumerate(("linear", "bilinear", "trilinear"), 1)},
    "bicubic": ("cubic", (2,)),
}


class Interpolation(NamedTuple):
    mode: str  # one of `Upsample`'s, or "area"
    size: tuple[int, ...]
    align_corners: bool
    scales: tuple[float | None, ...]


def _per_axis(argument: str, given: Any, shape: Sequence[int]) -> Sequence[Any]:
    if not isinstance(given, list | tuple):
        return [given] * (len(shape) - 2)
    if len(given) != len(shape) - 2:
        raise ArgumentError(
            f"interpolate: {argument} {list(given)} does not fit input {list(shape)}, read as [N, C, ...]"
        )
    return given


def _count(size: Any) -> Any:
    if isinstance(size, torch.SymInt):
        return size
    if isinstance(size, bool) or not hasattr(size, "__index__"):
        raise ArgumentTypeError(f"interpolate: size must be made of integers, but got {size!r}")
    return operator.index(size)


def scaled(sizes: Sequence[int], factors: Sequence[float]) -> list[int]:
    pairs = zip(sizes, map(float, factors), strict=True)
    return [n * int(factor) if factor.is_integer() else torch.sym_int(n * factor) for n, factor in pairs]


def interpolation(
    shape: Sequence[int], size: Any, scale_factor: Any, mode: str, align_corners: bool | None, recompute: bool | None
) -> Interpolation:
    if align_corners is not None and mode in ("nearest", "nearest-exact", "area"):
        raise ArgumentError(f"interpolate: mode {mode!r} takes no align_corners")
    if (size is None) == (scale_factor is None):
        raise ArgumentError("interpolate: give either size or scale_factor")
    if size is not None and recompute:
        raise ArgumentError("interpolate: recompute_scale_factor needs a scale_factor, and not a size")
    scales: Sequence[Any] = [None] * (len(shape) - 2)
    if size is None:
        factors = list(map(float, _per_axis("scale_factor", scale_factor, shape)))
        size = scaled(shape[2:], factors)
        scales = scales if recompute else factors
    size = tuple(map(_count, _per_axis("size", size, shape)))
    ours, ranks = _MODES.get(mode, (mode, ()))
    if len(shape) - 2 not in ranks:
        fitting = [name for name, (_, ranks) in _MODES.items() if len(shape) - 2 in ranks]
        hint = f"expected one of {', '.join(fitting)}" if fitting else "expected 3 to 5 dimensions"
        raise UnsupportedError(f"interpolate: mode {mode!r} does not take input {list(shape)}; {hint}")
    return Interpolation(ours, size, bool(align_corners), tuple(scales))

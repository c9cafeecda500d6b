"""Padding, interpolation, gates and shuffles."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from stridewise.engines.aten.resample import upsampling_name
from stridewise.errors import ArgumentTypeError, DTypeError, ShapeError, UnsupportedError
from stridewise.functional import pools
from stridewise.functional.arguments import allow_fallback, autocast, is_torchs
from stridewise.functional.autograd import call
from stridewise.pytorch.arguments import integer, real
from stridewise.pytorch.capture.interpolation import interpolation
from stridewise.pytorch.capture.whole_ops import CIRCULAR_PAD

aten = torch.ops.aten
Tensor = torch.Tensor
_EDGE_PADS = {"reflect": "reflection_pad", "replicate": "replication_pad", "circular": "circular_pad"}


def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """`torch.nn.functional.pad`."""
    if is_torchs("pad", input):
        return F.pad(input, pad, mode, value)
    if not isinstance(pad, tuple | list):
        raise ArgumentTypeError(f"pad: pad must be a tuple of integers, but got {pad!r}")
    amounts = tuple([integer("pad", "pad", amount) for amount in pad])
    value, rank = 0.0 if value is None else real("pad", "value", value), len(amounts) // 2
    if len(amounts) % 2 or rank > input.ndim:
        raise ShapeError(f"pad: {list(amounts)} is not one pair each for the last dimensions of {list(input.shape)}")
    if mode == "constant":
        return call(aten.constant_pad_nd.default, input, amounts, value)[0]
    if mode not in _EDGE_PADS:
        raise UnsupportedError(f"pad: unknown mode {mode!r}; expected constant, {', '.join(_EDGE_PADS)}")
    if value != 0:
        raise ShapeError(f"pad: mode {mode!r} takes no value, but got {value}")
    if not 1 <= rank <= 3 or input.ndim - rank not in (1, 2):
        raise UnsupportedError(
            f"pad: mode {mode!r} pads 1 to 3 dimensions after 1 or 2 others, not {rank} of input {list(input.shape)}"
        )
    if mode == "circular":
        return call(CIRCULAR_PAD, input, amounts)[0]
    name = f"{_EDGE_PADS[mode]}{rank}d"
    return call(getattr(aten, name).default, *autocast(name, input), amounts)[0]


def interpolate(
    input: Tensor,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """`torch.nn.functional.interpolate`. Antialiasing is left to ATen."""
    args: Any = (size, scale_factor, mode, align_corners, recompute_scale_factor, antialias)
    if is_torchs("interpolate", input):
        return F.interpolate(input, *args)
    if antialias or mode == "lanczos":
        allow_fallback("interpolate", "stridewise has no antialiasing kernel")
        return F.interpolate(input, *args)
    mode, size, align_corners, scales = interpolation(input.shape, *args[:-1])
    if mode == "area":
        return getattr(pools, f"adaptive_avg_pool{len(size)}d")(input, size)
    name = upsampling_name(mode, len(size))
    settings = scales if mode.startswith("nearest") else (align_corners, *scales)
    return call(getattr(aten, name).default, *autocast(name, input), size, *settings)[0]


def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """`torch.nn.functional.prelu`."""
    if is_torchs("prelu", input, weight, required=1):
        return F.prelu(input, weight)
    input, weight = autocast("prelu", input, weight, lower=True)
    if input.dtype != weight.dtype:
        raise DTypeError(f"prelu: input is {input.dtype} but weight is {weight.dtype}; they must be the same")
    channels = input.shape[1] if input.ndim > 1 else 1
    if weight.ndim > 1 or weight.numel() not in (1, channels):
        raise ShapeError(f"prelu: input {list(input.shape)} takes 1 weight or {channels}, not {list(weight.shape)}")
    shape = [weight.numel() if dim == 1 else 1 for dim in range(input.ndim)]
    return call(aten._prelu_kernel.default, input, weight.reshape(shape))[0]


def glu(input: Tensor, dim: int = -1) -> Tensor:
    """`torch.nn.functional.glu`."""
    if is_torchs("glu", input):
        return F.glu(input, dim)
    return call(aten.glu.default, input, integer("glu", "dim", dim))[0]


def channel_shuffle(input: Tensor, groups: int) -> Tensor:
    """`torch.nn.functional.channel_shuffle`."""
    if is_torchs("channel_shuffle", input):
        return F.channel_shuffle(input, groups)
    return call(aten.channel_shuffle.default, input, integer("channel_shuffle", "groups", groups))[0]


def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    """`torch.nn.functional.pixel_shuffle`."""
    if is_torchs("pixel_shuffle", input):
        return F.pixel_shuffle(input, upscale_factor)
    return call(aten.pixel_shuffle.default, input, integer("pixel_shuffle", "upscale_factor", upscale_factor))[0]


def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    """`torch.nn.functional.pixel_unshuffle`."""
    if is_torchs("pixel_unshuffle", input):
        return F.pixel_unshuffle(input, downscale_factor)
    factor = integer("pixel_unshuffle", "downscale_factor", downscale_factor)
    return call(aten.pixel_unshuffle.default, input, factor)[0]

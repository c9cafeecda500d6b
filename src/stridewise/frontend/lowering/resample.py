"""Upsampling, and padding by reflection or replication."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from stridewise import layout
from stridewise.engines.aten.resample import upsampling_name
from stridewise.errors import ShapeError
from stridewise.frontend.lowering.table import Lowering, lowers, not_floating
from stridewise.ir.graph import Value
from stridewise.ir.ops import EdgePad, Upsample
from stridewise.ir.types import DType
from stridewise.layout import Layout


def _steps_in_float32(source: Layout, size: Sequence[int]) -> bool:
    """Whether eager takes its channels-last CPU kernel, which finds the nearest input in its own way."""
    if len(size) == 1:
        return False
    return (layout.is_channels_last(source) and source.shape[1] > 3) or (len(size) == 2 and sum(size) <= 128)


@lowers("stridewise::upsample", unless=not_floating)
def upsample(
    g: Lowering, x: Value, mode: Any, size: Sequence[int], align_corners: bool, scales: Sequence[float | None]
) -> Value:
    """A scale that is None or not positive follows from the sizes."""
    scales = [scale if scale is not None and scale > 0 else None for scale in scales]
    single = torch.device(g.device).type != "cpu" or _steps_in_float32(g.arguments[0].eager, size)
    if mode == "nearest" and single:
        scales = [None if new in (old, 2 * old) else s for s, old, new in zip(scales, x.shape[2:], size, strict=True)]
    exact_step = mode.startswith("nearest") and x.dtype is DType.float64 and not single
    centred = mode == "nearest-exact" and not (exact_step or single)
    return g.apply(Upsample(mode, tuple(size), align_corners, tuple(scales), exact_step, centred), x)


def _aten_upsample(mode: str, g: Lowering, x: Value, size: Sequence[int], *rest: Any) -> Value:
    align_corners, *scales = (False, *rest) if mode.startswith("nearest") else rest
    return upsample(g, x, mode, size, align_corners, scales + [None] * (len(size) - len(scales)))


def edge_pad(mode: Any, g: Lowering, x: Value, pad: Sequence[int]) -> Value:
    """`pad` starts at the last dimension, and the input may lack a batch dimension."""
    padding = tuple(zip(pad[-2::-2], pad[::-2], strict=True))
    batched = x.ndim != len(padding) + 1
    y = g.apply(EdgePad(mode, padding), x if batched else g.reshape(x, (1, *x.shape)))
    if mode != "circular" and (y.shape[1] == 0 or 0 in y.shape[2:]):
        raise ShapeError(f"pad: {mode} padding of {list(pad)} on input {list(x.shape)} leaves nothing")
    return y if batched else g.reshape(y, y.shape[1:])


for _rank in (1, 2, 3):
    lowers(f"reflection_pad{_rank}d", unless=not_floating)(functools.partial(edge_pad, "reflect"))
    lowers(f"replication_pad{_rank}d", unless=not_floating)(functools.partial(edge_pad, "replicate"))
    for _mode in ("nearest", "nearest-exact", "linear", *["cubic"] * (_rank == 2)):
        lowers(upsampling_name(_mode, _rank), unless=not_floating)(functools.partial(_aten_upsample, _mode))
lowers("stridewise::circular_pad", unless=not_floating)(functools.partial(edge_pad, "circular"))

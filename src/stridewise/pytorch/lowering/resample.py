"""Resizing, sampling on a grid, and padding."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from stridewise import layout
from stridewise.engines.aten.resample import upsampling_name
from stridewise.errors import DTypeError, ShapeError
from stridewise.ir.builders import resample
from stridewise.ir.builders.grid_sample import Sampling, grid_sample
from stridewise.ir.graph import Value
from stridewise.ir.types import DType
from stridewise.layout import (
    Layout,
    preserve,
    suggested_format,
)
from stridewise.layout.symbolic import known, maximum, must
from stridewise.pytorch.eager_layout.common import (
    follow_first,
)
from stridewise.pytorch.eager_layout.table import (
    Call,
    rule,
)
from stridewise.pytorch.lowering.checks.speed import slower
from stridewise.pytorch.lowering.table import Lowering, fake, lowers, not_floating


def _steps_in_float32(source: Layout, size: Sequence[int]) -> bool:
    """Whether eager takes its channels-last CPU kernel, which finds the nearest input in its own way."""
    if len(size) == 1:
        return False
    return (layout.is_channels_last(source) and source.shape[1] > 3) or (len(size) == 2 and sum(size) <= 128)


def used_scales(
    scales: Sequence[float | None], old: Sequence[int], new: Sequence[int], simple_ratios: bool
) -> tuple[float | None, ...]:
    """ATen ignores a scale that is not positive, and with `simple_ratios` any where the size stays or doubles."""
    padded = [*scales, *[None] * (len(new) - len(scales))]
    return tuple(
        scale if scale and scale > 0 and not (simple_ratios and after in (before, 2 * before)) else None
        for scale, before, after in zip(padded, old, new, strict=False)
    )


@lowers("stridewise::upsample", unless=not_floating)
def upsample(
    g: Lowering, x: Value, mode: Any, size: Sequence[int], align_corners: bool, scales: Sequence[float | None]
) -> Value:
    single = torch.device(g.device).type != "cpu" or _steps_in_float32(g.arguments[0].eager, size)
    scales = used_scales(scales, x.shape[2:], size, mode == "nearest" and single)
    exact_step = mode.startswith("nearest") and x.dtype is DType.float64 and not single
    centred = mode == "nearest-exact" and not (exact_step or single)
    return resample.upsample(g, x, mode, size, align_corners, scales, exact_step=exact_step, centred=centred)


def _aten_upsample(mode: str, g: Lowering, x: Value, size: Sequence[int], *rest: Any) -> Value:
    align_corners, *scales = (False, *rest) if mode.startswith("nearest") else rest
    return upsample(g, x, mode, size, align_corners, scales)


rule(
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d "
    "_upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d "
    "_upsample_bilinear2d_aa _upsample_bicubic2d_aa _upsample_bilinear2d_aa_backward _upsample_bicubic2d_aa_backward"
)(follow_first)


def _not_floats_on_cpu(node: Node) -> str | None:
    return not_floating(node) if fake(node).is_cpu else "stridewise has no GPU kernel for this operator"


def _cannot_antialias(node: Node) -> str | None:
    is_half = fake(node).is_cpu and fake(node).dtype in (torch.float16, torch.bfloat16)
    return f"eager refuses {fake(node).dtype}" if is_half else _not_floats_on_cpu(node)


def _antialiased(cubic: float | None, g: Lowering, x: Value, size: Sequence[int], corners: bool, *scales: Any) -> Value:
    """`corners` changes the step between samples, but not that the first lies half a step in."""
    blends = {}
    for dim, count, scale in zip((2, 3), size, (*scales, None, None), strict=False):
        if not known((extent := x.shape[dim]) == count):
            aligned = (extent - 1) * (count > 1) / maximum(count - 1, 1)
            step = aligned if corners else 1 / scale if scale and scale > 0 else extent / count
            centre = functools.partial(lambda step, output: (output + 0.5) * step - 0.5, step)
            blend = resample.filtered(extent, count, centre, cubic, resample.stretch_of(step), True)
            blends[dim] = blend.unless(extent == count)
    return resample.blended(g, x, blends)


lowers("_upsample_bilinear2d_aa", unless=_cannot_antialias)(functools.partial(_antialiased, None))
lowers("_upsample_bicubic2d_aa", unless=_cannot_antialias)(functools.partial(_antialiased, -0.5))


@lowers("grid_sampler_2d", "grid_sampler_3d", unless=_not_floats_on_cpu)
def _grid_sample(g: Lowering, x: Value, grid: Value, mode: int, padding: int, align_corners: bool) -> Value:
    if grid.dtype is not x.dtype:
        raise DTypeError(f"grid_sample: the input is {x.dtype} but the grid is {grid.dtype}; they must be the same")
    names = ("linear", "nearest", "cubic")[mode], ("zeros", "border", "reflection")[padding]
    sampling = Sampling(*names, align_corners, moves_centre=names[0] != "cubic", absorbs_nan=x.ndim == 5)
    return grid_sample(g, x, grid, sampling)


slower("grid_sampler_2d", "grid_sampler_3d")


def pairs(pad: Sequence[int]) -> tuple[tuple[int, int], ...]:
    """ATen's `pad` is flat, and starts at the last dimension."""
    if len(pad) % 2:
        raise ShapeError(f"pad: {list(pad)} is not one pair for each dimension")
    return tuple(zip(pad[-2::-2], pad[::-2], strict=True))


def edge_pad(mode: Any, g: Lowering, x: Value, pad: Sequence[int]) -> Value:
    y = resample.edge_pad(g, x, mode, pairs(pad))
    if mode != "circular" and not all(must(n >= 1) for n in y.shape[-len(pad) // 2 - 1 :]):
        raise ShapeError(f"pad: {mode} padding of {list(pad)} on input {list(x.shape)} leaves nothing")
    return y


rule("reflection_pad2d reflection_pad3d replication_pad2d replication_pad3d")(follow_first)


def _cannot_pad(node: Node) -> str | None:
    """The operator holds its value as a float."""
    value = node.args[2] if len(node.args) > 2 else 0
    is_exact = isinstance(value, int | float) and abs(value) < 1 << 24 and value == int(value)
    return None if is_exact and fake(node).is_cpu else not_floating(node)


@lowers("constant_pad_nd", unless=_cannot_pad)
def _constant_pad(g: Lowering, x: Value, pad: Sequence[int], value: float = 0) -> Value:
    return resample.constant_pad(g, x, pairs(pad), value)


@rule("constant_pad_nd")
def _constant_pad_strides(call: Call) -> Layout:
    input = call[0].layout
    if all(amount <= 0 for amount in call[1]):  # a copy of a slice
        return preserve(Layout(call.shape, input.strides))
    return suggested_format(input)(call.shape)


for _rank in (1, 2, 3):
    lowers(f"reflection_pad{_rank}d", unless=not_floating)(functools.partial(edge_pad, "reflect"))
    lowers(f"replication_pad{_rank}d", unless=not_floating)(functools.partial(edge_pad, "replicate"))
    for _mode in ("nearest", "nearest-exact", "linear", *["cubic"] * (_rank == 2)):
        lowers(upsampling_name(_mode, _rank), unless=not_floating)(functools.partial(_aten_upsample, _mode))
lowers("stridewise::circular_pad", unless=not_floating)(functools.partial(edge_pad, "circular"))

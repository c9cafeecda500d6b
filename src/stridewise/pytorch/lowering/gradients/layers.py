"""The gradients of convolutions, pools, resampling and slicing."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from stridewise.compat.training import is_backward
from stridewise.engines.aten.resample import upsampling_name
from stridewise.ir.builders.axes import Ints, add_batched, per_axis, wrap
from stridewise.ir.builders.conv import geometry
from stridewise.ir.builders.pools import windows
from stridewise.ir.builders.reductions import reduce
from stridewise.ir.builders.resample import constant_pad
from stridewise.ir.graph import Value
from stridewise.ir.ops import (
    Adaptive,
    AsStrided,
    AvgPool,
    AvgPoolGrad,
    Cat,
    Conv,
    ConvDgrad,
    ConvWgrad,
    EdgePad,
    MaxPool,
    MaxPoolGrad,
    ResampleGrad,
    SpatialGrad,
    Upsample,
)
from stridewise.layout import Layout, convolution_gradients, pooling
from stridewise.layout.symbolic import known
from stridewise.pytorch.eager_layout.common import follow_first, follow_second
from stridewise.pytorch.eager_layout.table import Call, rule
from stridewise.pytorch.lowering.products import backend_of
from stridewise.pytorch.lowering.resample import pairs, used_scales
from stridewise.pytorch.lowering.table import Lowering, fake, lowers, not_floating, pins_memory
from stridewise.pytorch.lowering.views import extent, position


@lowers("convolution_backward", unless=not_floating)
def _convolution_backward(
    g: Lowering,
    dy: Value,
    x: Value,
    w: Value,
    bias_sizes: Any,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    wanted: Sequence[bool],
) -> list[Value | None]:
    name = "convolution_backward"
    form = geometry(name, x, w, stride=stride, padding=padding, dilation=dilation, groups=groups)
    sides, whole = list(form.padding), dy
    for axis, extra in enumerate(per_axis(name, "output_padding", output_padding, form.rank) if transposed else ()):
        if extra >= form.stride[axis]:  # there is room for a window that the forward pass never had
            pad = sides[axis][0]
            sides[axis] = pad, max(pad - extra, 0)
            dy = g.slice(dy, axis + 2, 0, dy.shape[axis + 2] - max(extra - pad, 0))
    settings = (form.stride, tuple(sides), form.dilation, groups)
    dx = dw = dbias = None
    if wanted[2]:
        (total,) = reduce(g, "sum", (0, *range(2, dy.ndim)), lambda a: a, whole, dtype=dy.dtype)
        dbias = g.reshape(total, dy.shape[1:2]) if dy.shape[1] else g.full(bias_sizes, 0, dy.dtype)
    if wanted[0]:
        op = Conv(*settings) if transposed else ConvDgrad(*settings, x.shape[2:])
        dx = g.apply(op, dy, w) if dy.numel and x.numel else g.full(x.shape, 0, x.dtype)
    if wanted[1]:
        operands = (dy, x) if transposed else (x, dy)
        dw = g.apply(ConvWgrad(*settings, w.shape[2:]), *operands) if dy.numel else g.full(w.shape, 0, w.dtype)
    return [dx, dw, dbias]


@rule("convolution_backward")
def _convolution_backward_strides(call: Call) -> list[Layout]:
    operands = call["input"].layout, call["weight"].layout, call["dilation"], call["groups"]
    return [*convolution_gradients(*operands, transposed=call["transposed"], backend=backend_of(call))]


def _spatial(g: Lowering, op: SpatialGrad, *operands: Value) -> Value:
    return add_batched(g, op, len(op.size), *operands)[0]


def _avg_pool(rank: int, g: Lowering, dy: Value, x: Value, taps: Ints, stride: Ints, pad: Ints, *rest: Any) -> Value:
    ceil_mode, *counting = rest
    pool = AvgPool(windows(rank, taps, stride, pad, 1, ceil_mode), *counting)
    return _spatial(g, AvgPoolGrad(pool, x.shape[-rank:]), dy)


def _max_pool(rank: int, g: Lowering, dy: Value, x: Value, *rest: Any) -> Value:
    *settings, indices = rest
    return _spatial(g, MaxPoolGrad(MaxPool(windows(rank, *settings)), x.shape[-rank:]), dy, indices)


def _adaptive_pool(rank: int, g: Lowering, dy: Value, x: Value, indices: Value | None = None) -> Value:
    axes = tuple(map(Adaptive, dy.shape[-rank:]))
    if dy.numel == 0:
        return g.full(x.shape, 0, x.dtype)
    if indices is None:
        return _spatial(g, AvgPoolGrad(AvgPool(axes), x.shape[-rank:]), dy)
    return _spatial(g, MaxPoolGrad(MaxPool(axes), x.shape[-rank:]), dy, indices)


@rule("max_pool3d_with_indices_backward")
def _max_pool3d_backward_strides(call: Call) -> Layout | list[Layout]:
    return follow_second(call) if len(call.shape) == 5 else pooling(call[0].layout, call.shape[-3:], "max")


rule("max_pool2d_with_indices_backward avg_pool2d_backward adaptive_max_pool2d_backward _adaptive_avg_pool2d_backward")(
    follow_second
)


def _upsample(mode: Any, g: Lowering, dy: Value, size: Sequence[int], shape: Sequence[int], *rest: Any) -> Value:
    nearest = mode.startswith("nearest")
    align_corners, *given = (False, *rest) if nearest else rest
    forward = Upsample(mode, tuple(size), align_corners, used_scales(given, shape[2:], size, mode == "nearest"))
    return g.apply(ResampleGrad(forward, tuple(shape[2:])), dy)


rule(
    "upsample_nearest2d_backward _upsample_nearest_exact2d_backward upsample_bilinear2d_backward "
    "upsample_trilinear3d_backward"
)(follow_first)


def edge_pad_backward(mode: Any, g: Lowering, dy: Value, x: Any, pad: Sequence[int]) -> Value:
    """Of x only the shape is read."""
    padding = pairs(pad)
    return _spatial(g, ResampleGrad(EdgePad(mode, padding), x.shape[-len(padding) :]), dy)


rule("reflection_pad2d_backward reflection_pad3d_backward replication_pad2d_backward replication_pad3d_backward")(
    follow_second
)


def _register(name: str, lower: Any, first: Any) -> None:
    lowers(f"{name}_backward", unless=not_floating)(functools.partial(lower, first))


for _rank in (2, 3):
    _register(f"avg_pool{_rank}d", _avg_pool, _rank)
    _register(f"max_pool{_rank}d_with_indices", _max_pool, _rank)
    _register(f"_adaptive_avg_pool{_rank}d", _adaptive_pool, _rank)
    _register(f"adaptive_max_pool{_rank}d", _adaptive_pool, _rank)
for _rank in (1, 2, 3):
    _register(f"reflection_pad{_rank}d", edge_pad_backward, "reflect")
    _register(f"replication_pad{_rank}d", edge_pad_backward, "replicate")
    for _mode in ("nearest", "nearest-exact", "linear", *["cubic"] * (_rank == 2)):
        _register(upsampling_name(_mode, _rank), _upsample, _mode)


def _zero_padded(g: Lowering, x: Value, dim: int, before: int, after: int) -> Value:
    return constant_pad(g, x, [(before, after) if d == dim else (0, 0) for d in range(x.ndim)])


@lowers("slice_backward", unless=not_floating)
def _slice_backward(g: Lowering, dy: Value, shape: Sequence[int], dim: int, start: int, end: int, step: int) -> Value:
    dim = wrap(dim, dy.ndim)
    (first, count), outer, inner = extent(shape[dim], start, end, step), dy.shape[:dim], dy.shape[dim + 1 :]
    if dy.numel == 0:
        return g.full(shape, 0, dy.dtype)
    reach = (count - 1) * step + 1
    if step > 1 and not known(count == 1):  # zeros after every element
        spaced = _zero_padded(g, g.reshape(dy, (*outer, count, 1, *inner)), dim + 1, 0, step - 1)
        dy = g.slice(g.reshape(spaced, (*outer, count * step, *inner)), dim, 0, reach)
    return _zero_padded(g, dy, dim, first, shape[dim] - first - reach)


@lowers("select_backward", unless=not_floating)
def _select_backward(g: Lowering, dy: Value, shape: Sequence[int], dim: int, index: int) -> Value:
    dim = wrap(dim, len(shape))
    index = position("select_backward", shape, dim, index)
    return _zero_padded(g, g.reshape(dy, (*shape[:dim], 1, *shape[dim + 1 :])), dim, index, shape[dim] - index - 1)


def _is_stepped(node: Node) -> str | None:
    step = node.args[5] if len(node.args) > 5 else node.kwargs.get("step", 1)
    return None if step == 1 else "stridewise has no kernel for writing to a slice with a step"


@lowers("slice_scatter", unless=_is_stepped)
def _slice_scatter(
    g: Lowering, x: Value, part: Value, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Value:
    dim = wrap(dim, x.ndim)
    first, count = extent(x.shape[dim], start, end)
    if known(count == 0):
        return x
    sides = g.slice(x, dim, 0, first), g.slice(x, dim, first + count, x.shape[dim] - first - count)
    parts = [piece for piece in (sides[0], g.cast(part, x.dtype), sides[1]) if not known(piece.shape[dim] == 0)]
    return g.apply(Cat(dim), *parts) if len(parts) > 1 else parts[0]


@lowers("select_scatter")
def _select_scatter(g: Lowering, x: Value, part: Value, dim: int, index: int) -> Value:
    dim = wrap(dim, x.ndim)
    index = position("select_scatter", x.shape, dim, index)
    return _slice_scatter(g, x, g.reshape(part, (*x.shape[:dim], 1, *x.shape[dim + 1 :])), dim, index, index + 1)


def _leaves_gaps(node: Node) -> str | None:
    """The gradient of `as_strided` is written over fresh zeros, and usually over all of them."""
    zeros, source = node.args[:2]
    is_fresh = isinstance(zeros, Node) and zeros.target is torch.ops.aten.new_zeros.default
    if is_fresh and is_backward(node) and statically_known_true(fake(zeros).numel() == fake(source).numel()):
        return None
    return "stridewise has no kernel for writing to a part of a storage"


@lowers("as_strided_scatter", unless=_leaves_gaps)
def _as_strided_scatter(g: Lowering, zeros: Value, x: Value, shape: Any, strides: Any, offset: Any = None) -> Value:
    return g.apply(AsStrided(Layout(shape, strides), g.arguments[0].eager, 0), x)


lowers("new_full", unless=pins_memory)(lambda g, x, shape, number, **_: g.full(shape, number, g.dtype))
lowers("new_zeros", unless=pins_memory)(lambda g, x, shape, **_: g.full(shape, 0, g.dtype))
lowers("new_ones", unless=pins_memory)(lambda g, x, shape, **_: g.full(shape, 1, g.dtype))

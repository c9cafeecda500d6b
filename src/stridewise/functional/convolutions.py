"""Convolutions: plain, transposed and fused."""

from typing import Any

import torch
import torch.nn.functional as F

from stridewise.errors import ArgumentError, DTypeError
from stridewise.functional import fused
from stridewise.functional.arguments import FLOATS, autocast, is_batched, is_torchs
from stridewise.functional.autograd import call, needs_grad
from stridewise.functional.execute import execute, lower_call
from stridewise.ir.builders.axes import Ints, spatial_rank
from stridewise.ir.builders.conv import named_padding
from stridewise.ir.formula import ACTIVATIONS
from stridewise.pytorch.arguments import integer, integers, real
from stridewise.pytorch.lowering import Lowered, Lowering

aten = torch.ops.aten
Tensor = torch.Tensor
_CONVOLUTION, _CONSTANT_PAD = aten.convolution.default, aten.constant_pad_nd.default
_FUSED_DTYPES = FLOATS | {torch.int8}


def _padding(
    name: str, padding: Ints | str, weight: Tensor, stride: tuple[int, ...], dilation: tuple[int, ...]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The padding of both sides, and what "same" needs beyond it at the far side, as an argument for `pad`."""
    if not isinstance(padding, str):
        return integers(name, "padding", padding, len(stride)), ()
    pairs = named_padding(name, padding, weight.shape, stride, dilation)
    extra = tuple([amount for before, after in reversed(pairs) for amount in (0, after - before)])
    return tuple([before for before, _ in pairs]), extra if any(extra) else ()


def _padded_convolution(g: Lowering, x: Lowered, extra: tuple[int, ...], *args: Any) -> Lowered:
    return lower_call(g, _CONVOLUTION, lower_call(g, _CONSTANT_PAD, x, extra, 0.0), *args)


def _conv(
    rank: int, x: Tensor, w: Tensor, bias: Tensor | None, stride: Ints, padding: Ints | str, dilation: Ints, groups: int
) -> Tensor:
    name = f"conv{rank}d"
    stride, dilation = integers(name, "stride", stride, rank), integers(name, "dilation", dilation, rank)
    batched = is_batched(name, x, rank)
    padding, extra = _padding(name, padding, w, stride, dilation)
    x, w, bias = autocast(name, x if batched else x.unsqueeze(0), w, bias, lower=True)
    args = (w, bias, stride, padding, dilation, False, (0,) * rank, integer(name, "groups", groups))
    if not extra:
        (y,) = call(_CONVOLUTION, x, *args)
    elif needs_grad(x, w, bias):
        (y,) = call(_CONVOLUTION, *call(_CONSTANT_PAD, x, extra, 0.0), *args)
    else:
        (y,) = execute(_padded_convolution, x, extra, *args)
    return y if batched else y.squeeze(0)


def _conv_transpose(
    rank: int,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    output_padding: Ints,
    groups: int,
    dilation: Ints,
) -> Tensor:
    name = f"conv_transpose{rank}d"
    settings = (
        integers(name, "stride", stride, rank),
        integers(name, "padding", padding, rank),
        integers(name, "dilation", dilation, rank),
        True,
        integers(name, "output_padding", output_padding, rank),
        integer(name, "groups", groups),
    )
    batched = is_batched(name, x, rank)
    tensors = autocast(name if rank == 1 else f"{name}.input", x if batched else x.unsqueeze(0), w, bias, lower=True)
    (y,) = call(_CONVOLUTION, *tensors, *settings)
    return y if batched else y.squeeze(0)


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor:
    """`torch.nn.functional.conv1d`."""
    args: Any = (input, weight, bias, stride, padding, dilation, groups)
    return F.conv1d(*args) if is_torchs("conv1d", input, weight, bias, required=1) else _conv(1, *args)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor:
    """`torch.nn.functional.conv2d`."""
    args: Any = (input, weight, bias, stride, padding, dilation, groups)
    return F.conv2d(*args) if is_torchs("conv2d", input, weight, bias, required=1) else _conv(2, *args)


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor:
    """`torch.nn.functional.conv3d`."""
    args: Any = (input, weight, bias, stride, padding, dilation, groups)
    return F.conv3d(*args) if is_torchs("conv3d", input, weight, bias, required=1) else _conv(3, *args)


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Tensor:
    """`torch.nn.functional.conv_transpose1d`."""
    args = (input, weight, bias, stride, padding, output_padding, groups, dilation)
    return (
        F.conv_transpose1d(*args)
        if is_torchs("conv_transpose1d", input, weight, bias, required=1)
        else _conv_transpose(1, *args)
    )


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Tensor:
    """`torch.nn.functional.conv_transpose2d`."""
    args = (input, weight, bias, stride, padding, output_padding, groups, dilation)
    return (
        F.conv_transpose2d(*args)
        if is_torchs("conv_transpose2d", input, weight, bias, required=1)
        else _conv_transpose(2, *args)
    )


def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Tensor:
    """`torch.nn.functional.conv_transpose3d`."""
    args = (input, weight, bias, stride, padding, output_padding, groups, dilation)
    return (
        F.conv_transpose3d(*args)
        if is_torchs("conv_transpose3d", input, weight, bias, required=1)
        else _conv_transpose(3, *args)
    )


def fused_conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    side_input: Tensor | None = None,
    conv_scale: Tensor | float = 1.0,
    side_scale: Tensor | float = 1.0,
    activation: str | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`activation(conv_scale * conv(x, w) + side_scale * side_input + bias)` in one kernel, in 1 to 3 dimensions.

    `conv_scale` may hold one value for each output channel. `side_input` has the result's shape and dtype, and is not
    read if `side_scale` is 0. int8 operands are summed in int32 and take a float32 bias; their result is int8, rounded
    half to even and saturated, unless `out_dtype` is float32.
    """
    name = "fused_conv"
    scales = [scale if isinstance(scale, Tensor) else None for scale in (conv_scale, side_scale)]
    on_torch = is_torchs(name, x, w, bias, side_input, *scales, required=1, dtypes=_FUSED_DTYPES)
    rank = spatial_rank(name, w.shape)
    if activation is not None and activation not in ACTIVATIONS:
        raise ArgumentError(f"{name}: unknown activation {activation!r}; expected one of {', '.join(ACTIVATIONS)}")
    if not torch.compiler.is_compiling():  # where sizes and numbers may be symbols
        conv_scale = conv_scale if isinstance(conv_scale, Tensor) else real(name, "conv_scale", conv_scale)
        side_scale = side_scale if isinstance(side_scale, Tensor) else real(name, "side_scale", side_scale)
    if not isinstance(side_scale, Tensor) and side_scale == 0:
        side_input = None
    batched = is_batched(name, x, rank)
    if not batched:
        x, side_input = x.unsqueeze(0), None if side_input is None else side_input.unsqueeze(0)
    if x.dtype != torch.int8:
        x, w, side_input = autocast("conv2d", x, w, side_input, lower=True)
    allowed = (torch.int8, torch.float32) if x.dtype == torch.int8 else (x.dtype,)
    if out_dtype is not None and out_dtype not in allowed:
        expected = " or ".join([str(dtype) for dtype in allowed])
        raise DTypeError(f"{name}: input is {x.dtype}, so out_dtype must be {expected}, not {out_dtype}")
    stride, dilation = integers(name, "stride", stride, rank), integers(name, "dilation", dilation, rank)
    padding, extra = _padding(name, padding, w, stride, dilation)
    if extra:
        x = F.pad(x, extra) if on_torch else call(_CONSTANT_PAD, x, extra, 0.0)[0]
    operands = (x, w, bias, side_input, conv_scale, side_scale)
    dtype = allowed[0] if out_dtype is None else out_dtype
    recorded = not on_torch and dtype != torch.int8 and needs_grad(*operands)
    keep = recorded and activation is not None
    options = fused.Options(stride, padding, dilation, integer(name, "groups", groups), activation, dtype, keep)
    y = (
        fused.plain(*operands, options)
        if on_torch
        else (call if recorded else execute)(fused.lower, *operands, options)[0]
    )
    return y if batched else y.squeeze(0)

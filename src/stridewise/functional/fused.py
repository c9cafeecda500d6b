"""activation(conv_scale · conv(x, w) + side_scale · side + bias), as a graph and in torch's own operators."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from stridewise.engines.dtypes import FROM_TORCH, TO_TORCH
from stridewise.errors import DTypeError, ShapeError
from stridewise.ir.builders.conv import conv
from stridewise.ir.formula import Expr, Formula
from stridewise.ir.graph import Value
from stridewise.ir.ops import Pointwise
from stridewise.ir.types import FLOATS, DType
from stridewise.pytorch.eager_layout import TensorMeta, result_layouts
from stridewise.pytorch.lowering import Lowered, Lowering

Tensor = torch.Tensor


class Options(NamedTuple):
    """Everything about a call but its tensors and scales."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    activation: str | None
    dtype: torch.dtype  # of the result
    keep_argument: bool  # also give the activation's argument, which its gradient needs

    @property
    def convolution(self) -> tuple[Any, ...]:
        """The arguments of `aten.convolution` after the bias."""
        return self.stride, self.padding, self.dilation, False, (0,) * len(self.stride), self.groups


def _operand(g: Lowering, name: str, given: Any, y: Value, shapes: tuple[tuple[int, ...], ...], x: Value) -> Any:
    """A scale or the bias, ready to broadcast against y."""
    if not isinstance(given, Lowered):
        return given if given in (None, 1) else g.literal(given, y.dtype.accumulator)
    value = given.value
    if value.shape not in shapes:
        expected = " or ".join(dict.fromkeys(str(list(shape)) for shape in shapes))
        raise ShapeError(f"fused_conv: {name} must have shape {expected}, but got {list(value.shape)}")
    allowed = dict.fromkeys((y.dtype, y.dtype.accumulator))
    if value.dtype not in (allowed if name == "bias" else FLOATS):
        raise DTypeError(f"fused_conv: input is {x.dtype}, so {name} must be {' or '.join(allowed)}, not {value.dtype}")
    return g.per_channel(value, y.ndim)


def lower(
    g: Lowering,
    x: Lowered,
    w: Lowered,
    bias: Lowered | None,
    side: Lowered | None,
    conv_scale: Lowered | float,
    side_scale: Lowered | float,
    options: Options,
) -> list[Lowered]:
    """The result has the strides that eager gives the convolution alone."""
    g.label, dtype = "fused_conv", FROM_TORCH[options.dtype]
    stride, padding, dilation, groups = options[:4]
    y = conv(g, "fused_conv", x.value, w.value, stride=stride, padding=padding, dilation=dilation, groups=groups)
    if side is not None and side.value.shape != y.shape:
        raise ShapeError(f"fused_conv: the result is {list(y.shape)}, but side_input is {list(side.value.shape)}")
    if side is not None and side.value.dtype is not dtype:
        raise DTypeError(f"fused_conv: the result is {dtype}, but side_input is {side.value.dtype}")
    channels = y.shape[1:2]
    operands = [
        y,
        _operand(g, "conv_scale", conv_scale, y, ((), (1,), channels), x.value),
        side and side.value,
        _operand(g, "side_scale", side_scale, y, ((), (1,)), x.value),
        _operand(g, "bias", bias, y, (channels,), x.value),
    ]
    tensors = [operand for operand in operands if isinstance(operand, Value)]

    def epilogue(*terms: Expr) -> list[Expr]:
        remaining = iter(terms)
        z, scale, extra, extra_scale, shift = (next(remaining) if isinstance(o, Value) else None for o in operands)
        assert z is not None
        z = z if scale is None else z * scale
        if extra is not None and extra_scale is not None:
            # A scale of zero in a tensor must hide a NaN in the side input, as a plain zero does.
            z = z + (extra_scale.ne(0).where(extra, 0) if isinstance(side_scale, Lowered) else extra) * extra_scale
        elif extra is not None:
            z = z + extra
        z = z if shift is None else z + shift
        result = Expr(options.activation, z) if options.activation else z
        if dtype is DType.int8:
            result = result.round().clamp(-128, 127)
        return [result, z] if options.keep_argument else [result]

    formula = Formula.trace(epilogue, len(tensors))
    results = g.add(Pointwise(formula, (dtype,) * len(formula.results), y.dtype.accumulator), *tensors)
    metas = [TensorMeta(operand.eager, TO_TORCH[y.dtype], torch.device(g.device)) for operand in (x, w)]
    arguments = (*metas, None, *options.convolution)
    (eager,) = result_layouts(torch.ops.aten.convolution.default, arguments, {}, [(y.shape, TO_TORCH[y.dtype])])
    return [Lowered(result, eager) for result in results]


def plain(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    side: Tensor | None,
    conv_scale: Tensor | float,
    side_scale: Tensor | float,
    options: Options,
) -> Tensor:
    """The same for tracing, and for higher derivatives."""
    per_channel, wide = (-1, *[1] * (x.ndim - 2)), torch.float64 if x.dtype == torch.float64 else torch.float32
    if x.dtype == torch.int8:  # float64 holds every int32 sum exactly
        x, w = x.double(), w.double()
    z = torch.convolution(x, w, None, *options.convolution).to(wide)
    if isinstance(conv_scale, Tensor):
        z = z * conv_scale.to(wide).reshape(per_channel)
    elif conv_scale != 1:
        z = z * conv_scale
    if side is not None and isinstance(side_scale, Tensor):
        z = z + torch.where(side_scale != 0, side.to(wide), 0) * side_scale.to(wide)
    elif side is not None:
        z = z + side.to(wide) * side_scale
    if bias is not None:
        z = z + bias.reshape(per_channel)
    if options.activation:
        z = getattr(F, options.activation)(z)
    return (z.round().clamp(-128, 127) if options.dtype == torch.int8 else z).to(options.dtype)

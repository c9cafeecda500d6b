"""Convolutions, their gradients, and the linear layer.

A product with `zero_point` set is quantised. It takes (x, w, zero) and no bias: x is uint8 or int8, w is int8, and zero
is a 0-D tensor of x's dtype. It sums (x - zero) * w exactly in int32, and gives that as float32, or if `wide` as
float64, which keeps every digit. So x is padded with `zero`. Scales and bias belong to the epilogue.
`narrow` promises that no weight is larger than `NARROW` in magnitude. `low_zero` says that zero is near the bottom of
its range, as after a ReLU, so that most pixels are small. It is a hint, which changes no result.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from stridewise import layout
from stridewise.errors import DTypeError, ShapeError
from stridewise.ir.formula import BYTE_RANGES
from stridewise.ir.ops.base import Op
from stridewise.ir.types import FLOATS, DType, Shape, TensorType
from stridewise.layout import Layout
from stridewise.layout.symbolic import must, must_equal

NARROW = 64  # two such weights times any two bytes add up within 16 bits


def _product_type(
    name: str, x: TensorType, w: TensorType, bias: Sequence[TensorType], shape: Shape, channels: int
) -> tuple[TensorType]:
    """Check the dtypes and the bias. int8 operands accumulate in int32 and give float32."""
    if x.dtype != w.dtype:
        raise DTypeError(f"{name}: input is {x.dtype} but weight is {w.dtype}; they must be the same")
    if x.dtype not in FLOATS and x.dtype is not DType.int8:
        raise DTypeError(f"{name}: expected floating-point or int8 tensors, but got {x.dtype}")
    dtype = DType.float32 if x.dtype is DType.int8 else x.dtype
    for b in bias:
        if b.dtype not in (dtype, dtype.accumulator):
            raise DTypeError(f"{name}: input is {x.dtype} but bias is {b.dtype}; expected {dtype}")
        if b.shape != (channels,):
            raise ShapeError(
                f"{name}: weight {list(w.shape)} expects a bias of shape [{channels}], not {list(b.shape)}"
            )
    return (TensorType(shape, dtype),)


def _quantized_type(name: str, inputs: Sequence[TensorType], shape: Shape, wide: bool) -> tuple[TensorType]:
    x, w, zero = inputs
    if x.dtype not in BYTE_RANGES or w.dtype is not DType.int8 or zero != TensorType((), x.dtype):
        raise DTypeError(
            f"{name}: expected an 8-bit input, an int8 weight and one zero point of the input's type, "
            f"but got {x.dtype}, {w.dtype} and {zero.dtype}{list(zero.shape)}"
        )
    return (TensorType(shape, DType.float64 if wide else DType.float32),)


@dataclass(frozen=True)
class Convolution(Op):
    """The attributes that a convolution shares with its gradients, one entry per spatial dimension.

    Tensors are [batch, channels, *space], weights [outputs, channels / groups, *taps], and padding (before, after).
    `ir.builders.conv.geometry` checks the attributes themselves.
    """

    takes_epilogue = True
    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]
    groups: int

    @property
    def rank(self) -> int:
        return len(self.stride)

    def output_size(self, size: Shape, taps: Shape) -> Shape:
        return tuple(
            (extent + sum(pad) - dilation * (tap - 1) - 1) // stride + 1
            for extent, tap, stride, pad, dilation in zip(
                size, taps, self.stride, self.padding, self.dilation, strict=True
            )
        )

    def _check(self, name: str, x: Shape, w: Shape) -> None:
        if len(x) != self.rank + 2 or len(w) != self.rank + 2:
            raise ShapeError(f"{name}: expected {self.rank + 2}-D tensors, but got {list(x)} and {list(w)}")
        if w[0] % self.groups or min(w[2:]) < 1:
            raise ShapeError(
                f"{name}: weight {list(w)} must split into {self.groups} groups of filters that are not empty"
            )

    def preferred_layout(self, inputs: Sequence[Layout], shape: Shape) -> Layout:
        return layout.channels_last(shape)


@dataclass(frozen=True)
class Conv(Convolution):
    """(x, w[, bias]) → y."""

    kind = "conv_fprop"
    zero_point: bool = field(default=False, kw_only=True)
    wide: bool = field(default=False, kw_only=True)
    narrow: bool = field(default=False, kw_only=True)
    low_zero: bool = field(default=False, kw_only=True, metadata={"hint": True})

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        x, w, *bias = inputs
        name = f"conv{self.rank}d"
        self._check(name, x.shape, w.shape)
        if not must(x.shape[1] == w.shape[1] * self.groups):
            raise ShapeError(
                f"{name}: weight {list(w.shape)} expects {w.shape[1] * self.groups} input channels, "
                f"but input {list(x.shape)} has {x.shape[1]}"
            )
        size = self.output_size(x.shape[2:], w.shape[2:])
        if not all(must(extent >= 1) for extent in size):
            raise ShapeError(f"{name}: weight {list(w.shape)} is larger than input {list(x.shape)} with its padding")
        shape = (x.shape[0], w.shape[0], *size)
        if self.zero_point:
            return _quantized_type(name, inputs, shape, self.wide)
        return _product_type(name, x, w, bias, shape, w.shape[0])

    def flops(self, inputs: Sequence[TensorType], result: TensorType) -> int:
        return 2 * result.numel * math.prod(inputs[1].shape[1:])


@dataclass(frozen=True)
class ConvDgrad(Convolution):
    """(dy, w[, bias]) → dx, of spatial extent `size`. This is also the transposed convolution."""

    kind = "conv_dgrad"
    size: Shape

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        dy, w, *bias = inputs
        name = f"conv_transpose{self.rank}d"
        self._check(name, dy.shape, w.shape)
        if not must(dy.shape[1] == w.shape[0]):
            raise ShapeError(
                f"{name}: weight {list(w.shape)} expects {w.shape[0]} input channels, "
                f"but input {list(dy.shape)} has {dy.shape[1]}"
            )
        if len(self.size) != self.rank or not all(must(extent >= 0) for extent in self.size):
            raise ShapeError(f"{name}: input {list(dy.shape)} gives an output of size {list(self.size)}")
        channels = w.shape[1] * self.groups
        return _product_type(name, dy, w, bias, (dy.shape[0], channels, *self.size), channels)

    def flops(self, inputs: Sequence[TensorType], result: TensorType) -> int:
        return 2 * inputs[0].numel * math.prod(inputs[1].shape[1:])


@dataclass(frozen=True)
class ConvWgrad(Convolution):
    """(x, dy) → dw, of spatial extent `taps`."""

    kind = "conv_wgrad"
    takes_epilogue = False
    taps: Shape

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        x, dy = inputs
        if len(x.shape) != self.rank + 2 or len(dy.shape) != self.rank + 2:
            raise ShapeError(
                f"conv_wgrad: expected {self.rank + 2}-D tensors, but got {list(x.shape)} and {list(dy.shape)}"
            )
        shape = (dy.shape[1], x.shape[1] // self.groups, *self.taps)
        self._check("conv_wgrad", x.shape, shape)
        if x.shape[1] % self.groups or not must(x.shape[0] == dy.shape[0]):
            raise ShapeError(
                f"conv_wgrad: input {list(x.shape)} does not fit gradient {list(dy.shape)} in {self.groups} groups"
            )
        return _product_type("conv_wgrad", x, dy, (), shape, 0)

    def flops(self, inputs: Sequence[TensorType], result: TensorType) -> int:
        return 2 * inputs[1].numel * math.prod(result.shape[1:])


@dataclass(frozen=True)
class Linear(Op):
    """(x [..., inputs], w [outputs, inputs][, bias]) → [..., outputs]."""

    kind = "linear"
    takes_epilogue = True
    zero_point: bool = field(default=False, kw_only=True)
    wide: bool = field(default=False, kw_only=True)
    narrow: bool = field(default=False, kw_only=True)
    low_zero: bool = field(default=False, kw_only=True, metadata={"hint": True})

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        x, w, *bias = inputs
        if len(w.shape) != 2 or not must_equal(x.shape[-1:], w.shape[1:]):
            raise ShapeError(f"linear: input {list(x.shape)} and weight {list(w.shape)} cannot be multiplied")
        shape = (*x.shape[:-1], w.shape[0])
        if self.zero_point:
            return _quantized_type("linear", inputs, shape, self.wide)
        return _product_type("linear", x, w, bias, shape, w.shape[0])

    def flops(self, inputs: Sequence[TensorType], result: TensorType) -> int:
        return 2 * result.numel * inputs[1].shape[1]

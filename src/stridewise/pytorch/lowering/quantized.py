"""The conversions that PT2E quantisation puts around each operator."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from stridewise.compat.schemas import Operator, operator_name
from stridewise.engines.dtypes import FROM_TORCH
from stridewise.ir.builders.quantized import Factor, covering, dequantize, limits, quantize
from stridewise.ir.graph import Value
from stridewise.ir.types import DType
from stridewise.layout import Layout, contiguous, elementwise, permute, preserve
from stridewise.pytorch.eager_layout.table import SCALAR, Call, converted, rule
from stridewise.pytorch.lowering.table import Lowering, fake, lowers


def _names(*overloads: str) -> list[str]:
    return [f"quantized_decomposed::{name if '.' in name else f'{name}.default'}" for name in overloads]


_QUANTIZE = _names("quantize_per_tensor", "quantize_per_tensor.tensor", "quantize_per_channel")
_DEQUANTIZE = _names("dequantize_per_tensor", "dequantize_per_tensor.tensor", "dequantize_per_channel")
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32)


def is_zero_point(weight: Node) -> bool:
    """Whether a plan gains by knowing this weight's `common_value`. Symmetric weights come with a vector of zeros."""
    return not fake(weight).is_floating_point() and any(
        isinstance(user.target, Operator)
        and operator_name(user.target) in (*_QUANTIZE, *_DEQUANTIZE)
        and user.args[2] is weight
        for user in weight.users
    )


def common_value(tensor: torch.Tensor) -> int | None:
    """The integer that fills a tensor, if one does."""
    numbers = tensor.numpy()
    return int(numbers.flat[0]) if numbers.size and numbers.min() == numbers.max() else None


def _invalid_range(low: Any, high: Any, dtype: torch.dtype) -> str | None:
    """Eager has its own errors and results for these."""
    least, most = limits(FROM_TORCH[dtype])
    if type(low) is int and type(high) is int and least <= low < high <= most:
        return None
    return f"the range of steps is not a fixed part of {dtype}"


def _unusual_quantize(node: Node) -> str | None:
    x, scale, *_, low, high, dtype = map(fake, node.args)
    if x.dtype not in (torch.float32, torch.float16, torch.bfloat16) or dtype not in _INTEGERS[:3]:
        return f"stridewise has no kernel to quantise {x.dtype} to {dtype}"
    return "the scale is zero" if isinstance(scale, int | float) and scale == 0 else _invalid_range(low, high, dtype)


def _unusual_dequantize(node: Node) -> str | None:
    q, _, zero, *axis, low, high, dtype = map(fake, node.args)
    result = fake(node).dtype
    if q.dtype is not dtype or dtype not in _INTEGERS or not result.is_floating_point or result is torch.float64:
        return f"stridewise has no kernel to dequantise {q.dtype}, given as {dtype}, to {result}"
    if axis and zero is not None and not zero.is_floating_point() and zero.dtype.itemsize < 4:
        return "eager lets the subtraction of so narrow a zero point wrap"
    return _invalid_range(low, high, dtype) if axis else None


@lowers(*_QUANTIZE, unless=_unusual_quantize)
def _quantize(g: Lowering, x: Value, scale: Factor, zero: Factor, *settings: Any) -> Value:
    *axis, low, high, _ = settings
    g.label = "quantize"
    return quantize(g, x, scale, zero, g.dtype, (low, high), *axis)


@lowers(*_DEQUANTIZE, unless=_unusual_dequantize)
def _dequantize(g: Lowering, q: Value, scale: Factor, zero: Factor | None, *settings: Any, **_: Any) -> Value:
    g.label = "dequantize"
    return dequantize(g, q, scale, zero or 0, g.dtype, *settings[:-3])


def _rounded(scaled: Layout, zero: Layout) -> Layout:
    """clamp(round(scaled) + zero)."""
    return elementwise(elementwise(elementwise(scaled), zero))


def _axis_first(call: Call, source: Layout) -> tuple[list[int], Layout, Layout]:
    """The swap that brings the axis to the front, the source after it, and the scales shaped to match."""
    order = list(range(source.ndim))
    order[call["axis"]], order[0] = 0, call["axis"] % source.ndim
    return order, permute(source, order), contiguous((call[1].layout.numel, *[1] * (source.ndim - 1)))


@rule("quantized_decomposed::quantize_per_tensor")
def _quantize_strides(call: Call) -> Layout:
    return preserve(_rounded(elementwise(converted(call[0], torch.float32), SCALAR), SCALAR))


@rule("quantized_decomposed::dequantize_per_tensor")
def _dequantize_strides(call: Call) -> Layout:
    return elementwise(elementwise(converted(call[0], call.dtype), SCALAR), SCALAR)


@rule("quantized_decomposed::quantize_per_channel")
def _quantize_channels_strides(call: Call) -> Layout:
    order, x, vector = _axis_first(call, converted(call[0], torch.float32))
    x = preserve(x) if call[1].dtype is torch.float64 and call[0].device.type == "cpu" else x
    return preserve(permute(_rounded(elementwise(x, vector), vector), order))


@rule("quantized_decomposed::dequantize_per_channel")
def _dequantize_channels_strides(call: Call) -> Layout:
    order, q, vector = _axis_first(call, call[0].layout)
    q = preserve(q) if call[0].device.type == "cpu" else q
    return permute(elementwise(q if call[2] is None else elementwise(q, vector), vector), order)


def _unusual_choice(node: Node) -> str | None:
    x, low, high, _, dtype = map(fake, node.args)
    if x.dtype is not torch.float32 or dtype not in _INTEGERS[:3]:
        return f"stridewise has no kernel to choose steps of {dtype} for {x.dtype}"
    return _invalid_range(low, high, dtype) or (None if low <= 0 <= high else "the range of steps leaves out 0")


def _chosen(g: Lowering, *arguments: Any) -> Sequence[Value]:
    g.label = "choose_qparams"
    scale, zero = covering(g, *arguments)
    whole = g.literal(int(g.literals[zero]), DType.int64) if zero in g.literals else g.cast(zero, DType.int64)
    return [g.reshape(g.cast(scale, DType.float64), (1,)), g.reshape(whole, (1,))]


@lowers(*_names("choose_qparams.tensor"), unless=_unusual_choice)
def _choose(g: Lowering, x: Value, low: int, high: int, eps: float, dtype: torch.dtype) -> Sequence[Value]:
    return _chosen(g, x, low, high, eps)


@lowers(*_names("choose_qparams_symmetric.tensor"), unless=_unusual_choice)
def _choose_symmetric(g: Lowering, x: Value, low: int, high: int, eps: float, dtype: torch.dtype) -> Sequence[Value]:
    return _chosen(g, x, low, high, eps, 128 if dtype is torch.uint8 else 0)

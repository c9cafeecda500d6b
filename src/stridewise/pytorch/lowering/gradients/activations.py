"""Dropout, and the gradients of activations, dropout and softmax."""

import math
from collections.abc import Sequence
from typing import Any

from stridewise.ir.builders.axes import wrap
from stridewise.ir.builders.reductions import reduce
from stridewise.ir.formula import Expr
from stridewise.ir.graph import Value
from stridewise.ir.ops import Cat
from stridewise.layout import Layout, elementwise, is_empty, preserve
from stridewise.layout.symbolic import when_large
from stridewise.pytorch.eager_layout.common import iterate, over
from stridewise.pytorch.eager_layout.table import SCALAR, Call, rule
from stridewise.pytorch.lowering.pointwise import formula
from stridewise.pytorch.lowering.table import Lowering, lowers, not_floating

formula("threshold_backward")(lambda dy, x, threshold: (x <= threshold).where(0, dy))
formula("hardtanh_backward")(lambda dy, x, low, high: ((x > low) & (x < high)).where(dy, 0))
formula("leaky_relu_backward")(lambda dy, x, slope, is_result: (x > 0).where(dy, dy * slope))
formula("sigmoid_backward")(lambda dy, y: dy * (1 - y) * y)
formula("tanh_backward")(lambda dy, y: dy * (1 - y * y))
_SIXTH = 0.1666666716337204  # eager rounds this slope to float32, even for float64
formula("hardsigmoid_backward")(lambda dy, x: ((x > -3) & (x < 3)).where(dy * _SIXTH, 0))
formula("hardswish_backward")(lambda dy, x: x.not_le(-3).where(x.not_ge(3).where(dy * x.fma(1 / 3, 0.5), dy), 0))
formula("silu_backward")(lambda dy, x: dy * x.sigmoid() * x.fma(1 - x.sigmoid(), 1))
formula("softplus_backward")(lambda dy, x, beta, limit: (x * beta > limit).where(dy, dy * (x * beta).sigmoid()))
formula("native_dropout_backward")(lambda dy, mask, scale: dy * mask * scale)


@formula("elu_backward")
def _elu(dy: Expr, alpha: Any, scale: Any, input_scale: Any, is_result: bool, x: Expr) -> Expr:
    slope = x + alpha * scale if is_result else (x * input_scale).exp() * (alpha * scale)
    return dy * x.not_gt(0).where(slope * input_scale, scale)


@formula("gelu_backward")
def _gelu(dy: Expr, x: Expr, approximate: str = "none") -> Expr:
    if approximate != "tanh":
        return dy * (x * (1 / math.sqrt(2 * math.pi))).fma((x * x * -0.5).exp(), x.normal_cdf())
    gain = 2 * math.sqrt(2 / math.pi)
    gate = (x * (x * x).fma(0.044715, 1) * gain).sigmoid()
    return dy * (x * gate * (1 - gate)).fma((x * x).fma(3 * 0.044715 * gain, gain), gate)


@formula("mish_backward")
def _mish(dy: Expr, x: Expr) -> Expr:
    gate = x.exp().log1p().tanh()
    return dy * (x * x.sigmoid()).fma(1 - gate * gate, gate)


@lowers("_prelu_kernel_backward", unless=not_floating)
def _prelu(g: Lowering, dy: Value, x: Value, weight: Value) -> list[Value]:
    """The weight's gradient is still to be summed."""
    dx = g.map(lambda d, a, w: (a > 0).where(d, d * w), dy, x, weight)
    return [dx, g.map(lambda d, a: (a > 0).where(0, a * d), dy, x)]


rule("_prelu_kernel_backward")(over(1, 2, 0))
rule("threshold_backward leaky_relu_backward")(over(1, 0))


@lowers("stridewise::dropout")
def _dropout(g: Lowering, x: Value, drawn: Value, gain: float) -> list[Value]:
    """The mask was drawn in the order in which eager's lies in memory."""
    eager = preserve(g.arguments[0].eager)
    order = sorted(range(x.ndim), key=lambda dim: -when_large(eager.strides[dim]))
    mask = g.permute(g.reshape(drawn, [x.shape[dim] for dim in order]), [order.index(dim) for dim in range(x.ndim)])
    g.label = "dropout"
    return [g.map(lambda a, kept: a * kept * gain, x, mask), mask]


@rule("native_dropout stridewise::dropout")
def _dropout_strides(call: Call) -> list[Layout]:
    input = call[0].layout
    mask = preserve(input)
    return [input if is_empty(input) else elementwise(input, mask), mask]


@rule("native_dropout_backward")
def _dropout_backward_strides(call: Call) -> Layout:
    return elementwise(iterate([call[0], call[1]], call.dtype), SCALAR)


@lowers("glu_backward", unless=not_floating)
def _glu(g: Lowering, dy: Value, x: Value, dim: int) -> Value:
    dim = wrap(dim, x.ndim)
    value, gate = (g.slice(x, dim, start, dy.shape[dim]) for start in (0, dy.shape[dim]))
    second = g.map(lambda d, a, b: (1 - b.sigmoid()) * b.sigmoid() * a * d, dy, value, gate)
    return g.apply(Cat(dim), g.map(lambda d, b: d * b.sigmoid(), dy, gate), second)


def _along(y: Value, dim: int) -> Sequence[int]:
    return [wrap(dim, y.ndim)] if y.ndim else []


@lowers("_softmax_backward_data", unless=not_floating)
def _softmax(g: Lowering, dy: Value, y: Value, dim: int, input_dtype: Any) -> Value:
    (total,) = reduce(g, "sum", _along(y, dim), lambda d, p: d * p, dy, y, dtype=y.dtype.accumulator)
    return g.map(lambda d, p, s: (d - s) * p, dy, y, total, dtype=g.dtype)


@lowers("_log_softmax_backward_data", unless=not_floating)
def _log_softmax(g: Lowering, dy: Value, y: Value, dim: int, input_dtype: Any) -> Value:
    (total,) = reduce(g, "sum", _along(y, dim), lambda d: d, dy, dtype=y.dtype.accumulator)
    return g.map(lambda d, p, s: d - p.exp() * s, dy, y, total, dtype=g.dtype)

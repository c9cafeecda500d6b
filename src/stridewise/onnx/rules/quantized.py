"""Quantised operators. Each is built as dequantise, compute, quantise, which `ir.passes.quantized` turns to bytes."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

from stridewise.errors import ShapeError, UnsupportedError
from stridewise.ir.builders import quantized
from stridewise.ir.builders.axes import broadcasts_to
from stridewise.ir.builders.matmul import matmul
from stridewise.ir.builders.quantized import F32, Factor
from stridewise.ir.builders.reductions import reduce, softmax
from stridewise.ir.graph import Value
from stridewise.ir.types import FLOATS, DType
from stridewise.layout.symbolic import known
from stridewise.onnx.reading import Reading
from stridewise.onnx.rules import pointwise, pools, products
from stridewise.onnx.rules.shapes import concat
from stridewise.onnx.table import MICROSOFT, RULES, dim_of, require_floats, rule
from stridewise.onnx.tensors import dtype_of


def _factor(g: Reading, x: Value | None) -> Factor:
    """A number if it is one throughout, as the zero points of symmetric weights are."""
    if x is None:
        return 0
    first = g.number(g.slice(g.reshape(x, (x.numel,)), 0, 0, 1)) if x.constant and x.numel else x
    return first if not isinstance(first, Value) and g.is_filled(x, first) else x


def _along(g: Reading, x: Value, factor: Value | None, axis: int, block_size: int) -> Factor:
    """A scale or a zero point that broadcasts over x."""
    found = _factor(g, factor)
    if not isinstance(found, Value) or known(found.numel == 1):
        return g.reshape(found, ()) if isinstance(found, Value) else found
    dim = dim_of(axis, x.ndim)
    if block_size > 0:
        outer, blocks, inner = found.shape[:dim], found.shape[dim], found.shape[dim + 1 :]
        spread = g.expand(g.reshape(found, (*outer, blocks, 1, *inner)), (*outer, blocks, block_size, *inner))
        found = g.slice(g.reshape(spread, (*outer, blocks * block_size, *inner)), dim, 0, x.shape[dim])
    elif found.ndim == 1:
        found = g.reshape(found, (found.numel, *[1] * (x.ndim - dim - 1)))
    if not broadcasts_to(found.shape, x.shape):
        raise ShapeError(f"scales or zero points {list(found.shape)} do not fit axis {axis} of {list(x.shape)}")
    return found


def _quantized(g: Reading, x: Value, scale: Factor, zero: Factor, dtype: DType) -> Value:
    """Only one fixed scale can merge with those before it. Any other is divided by, so that ties fall as specified."""
    if dtype not in (DType.uint8, DType.int8, DType.int16):
        raise UnsupportedError(f"stridewise has no kernel to quantise to {dtype}")
    if not isinstance(scale, Value):
        return quantized.quantize_broadcast(g, x, scale, zero, dtype)
    factors = (quantized.operand(g, factor) for factor in (scale, zero))
    return g.map(lambda a, s, z: (a / s).quantize(z, *quantized.limits(dtype)), x, *factors, dtype=dtype, compute=F32)


@rule("QuantizeLinear", limits="to uint8, int8 or int16")
@rule("QuantizeLinear", domain=MICROSOFT, limits="to uint8, int8 or int16")
def _quantize(
    g: Reading,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    dtype = zero.dtype if zero else dtype_of(output_dtype) if output_dtype else DType.uint8
    require_floats(x)
    if (dtype_of(precision) if precision else F32) is not F32:
        raise UnsupportedError("it divides in another precision than float32")
    scales, zeros = (_along(g, x, factor, axis, block_size) for factor in (scale, zero))
    return _quantized(g, x, scales, zeros, dtype)


@rule("DequantizeLinear", widens=True)
@rule("DequantizeLinear", domain=MICROSOFT, widens=True)
def _dequantize(
    g: Reading,
    q: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    scales, zeros = (_along(g, q, factor, axis, block_size) for factor in (scale, zero))
    dtype = dtype_of(output_dtype) if output_dtype else scale.dtype
    if q.dtype in FLOATS:  # widened from 8 bits or fewer
        return g.map(lambda a, s, z: (a - z) * s, q, scales, zeros, dtype=dtype)
    return quantized.dequantize_broadcast(g, q, scales, zeros, dtype)


@rule("DynamicQuantizeLinear")
def _quantize_dynamically(g: Reading, x: Value) -> list[Value]:
    if x.is_empty:
        return [g.full(x.shape, 0, DType.uint8), g.literal(1, F32), g.literal(0, DType.uint8)]
    extremes = reduce(g, "max", range(x.ndim), lambda a: (a.maximum(0), (-a).maximum(0)), x, dtype=F32)
    above, below = (g.reshape(extreme, ()) for extreme in extremes)  # of no elements, minus infinity
    scale = g.map(lambda a, b: (a + b <= 0).where(1, (a + b) / 255), above, below)
    zero = g.map(lambda b, s: (b / s).quantize(0, 0, 255), below, scale, dtype=DType.uint8)
    return [_quantized(g, x, scale, zero, DType.uint8), scale, zero]


def _real(g: Reading, q: Value, scale: Value | None, zero: Value | None, axis: int = 0) -> Value:
    """In float32, whatever the type of the scale. Without one, the steps themselves."""
    scales = _along(g, q, scale, axis, 0) if scale else 1
    return quantized.dequantize_broadcast(g, q, scales, _along(g, q, zero, axis, 0), F32)


def _steps(g: Reading, y: Value, scale: Value, zero: Value | None, like: Value) -> Value:
    scales, zeros = (_along(g, y, factor, 1, 0) for factor in (scale, zero))
    return _quantized(g, y, scales, zeros, (zero or like).dtype)


def _real_bias(g: Reading, bias: Value, *scales: Value) -> Value:
    return g.map(lambda b, s, t: b * (s * t), bias, *(g.reshape(s, (s.numel,)) for s in scales), dtype=F32, compute=F32)


def _padded(inputs: tuple[Any, ...], count: int) -> list[Any]:
    """With None for the optional inputs that a node leaves off its end."""
    return [*inputs, *[None] * (count - len(inputs))]


def with_attributes_of(source: Callable[..., Any]) -> Callable[[Any], Any]:
    """For a rule that hands its attributes on: the table reads their names from its signature."""

    def sign(build: Any) -> Any:
        own = [p for p in inspect.signature(build).parameters.values() if p.kind is not p.VAR_KEYWORD]
        theirs = [p for p in inspect.signature(source).parameters.values() if p.kind is p.KEYWORD_ONLY]
        build.__signature__ = inspect.Signature(own + theirs)
        return build

    return sign


@rule("QLinearConv", choices=pools.AUTO_PAD)
@with_attributes_of(products.convolution)
def _qlinear_conv(g: Reading, *inputs: Any, **attributes: Any) -> Value:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, bias = _padded(inputs, 9)
    operands = _real(g, x, x_scale, x_zero), _real(g, w, w_scale, w_zero)
    y = products.convolution(g, *operands, bias and _real_bias(g, bias, x_scale, w_scale), **attributes)
    return _steps(g, y, scale, zero, x)


@rule("QLinearMatMul")
def _qlinear_matmul(g: Reading, *inputs: Any) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    return _steps(g, matmul(g, _real(g, a, a_scale, a_zero, -2), _real(g, b, b_scale, b_zero, -1)), scale, zero, a)


def _integer_product(g: Reading, multiply: Callable[..., Value], a: Value, b: Value, is_quick: bool) -> Value:
    """float64 keeps every digit. Files cast the sums to float32, which `is_quick` says can be had as exactly."""
    sums = multiply(g, g.cast(a, DType.float64), g.cast(b, DType.float64))
    exact = g.cast(g.map(lambda s: s.round(), sums, dtype=DType.int64, compute=DType.float64), DType.int32)
    if is_quick:
        g.as_float32[exact] = multiply(g, a, b)
    return exact


def _suits_byte_kernels(g: Reading, depth: int, input_zero: Value | None) -> bool:
    zero = _factor(g, input_zero)
    return known(depth * 255 * 128 < 1 << 31) and (not isinstance(zero, Value) or known(zero.numel == 1))


_SUMS = "on the 8-bit kernels if the result is cast to float32"


@rule("MatMulInteger", limits=_SUMS)
def _matmul_integer(g: Reading, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None) -> Value:
    depth = math.prod(a.shape[-1:])
    is_layer = b.ndim == 2 and (b_zero is None or b_zero.ndim < 2) and _suits_byte_kernels(g, depth, a_zero)
    operands = _real(g, a, None, a_zero, -2), _real(g, b, None, b_zero, -1)
    return _integer_product(g, matmul, *operands, is_layer or known(depth * 255 * 255 <= 1 << 24))


@rule("ConvInteger", choices=pools.AUTO_PAD, limits=_SUMS)
@with_attributes_of(products.convolution)
def _conv_integer(
    g: Reading, x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None, **attributes: Any
) -> Value:
    multiply = functools.partial(products.convolution, **attributes)
    is_layer = _suits_byte_kernels(g, math.prod(w.shape[1:]), x_zero)
    return _integer_product(g, multiply, _real(g, x, None, x_zero), _real(g, w, None, w_zero), is_layer)


# What ONNX Runtime's quantiser writes beside those. Each tensor comes with its scale and zero point.


@rule("QGemm", domain=MICROSOFT)
def _qgemm(g: Reading, *inputs: Any, alpha: float = 1.0, transA: int = 0, transB: int = 0) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero, bias, scale, zero = _padded(inputs, 9)
    operands = _real(g, a, a_scale, a_zero), _real(g, b, b_scale, b_zero, 0 if transB else 1)
    real_bias = bias and _real_bias(g, bias, a_scale, b_scale)
    y = products.gemm(g, *operands, real_bias, alpha=alpha, beta=alpha, transA=transA, transB=transB)
    return _steps(g, y, scale, zero, a) if scale else y


def _qlinear(name: str, build: Callable[..., Value], arity: int, **settings: Any) -> None:
    @rule(f"QLinear{name}", domain=MICROSOFT, **settings)
    @with_attributes_of(build)
    def qlinear(g: Reading, *inputs: Any, channels_last: int = 0, **attributes: Any) -> Value:
        *triples, scale, zero = _padded(inputs, 3 * arity + 2)
        operands = [_real(g, *triples[start : start + 3]) for start in range(0, 3 * arity, 3)]
        ndim = operands[0].ndim
        if channels_last:
            y = build(g, g.permute(operands[0], (0, ndim - 1, *range(1, ndim - 1))), **attributes)
            return _steps(g, g.permute(y, (0, *range(2, ndim), 1)), scale, zero, inputs[0])
        return _steps(g, build(g, *operands, **attributes), scale, zero, inputs[0])


def _softmax(g: Reading, x: Value, *, opset: int, axis: int = -1) -> Value:
    dim = dim_of(axis, x.ndim)
    return softmax(g, x, dim if opset >= 13 else range(dim, x.ndim))


for _name, _arity in (("Add", 2), ("Mul", 2), ("Sigmoid", 1), ("GlobalAveragePool", 1)):
    _qlinear(_name, RULES["", _name].build, _arity)
_qlinear("LeakyRelu", pointwise.leaky_relu, 1)
_qlinear("AveragePool", pools.average_pool, 1, choices=pools.AUTO_PAD)
_qlinear("Softmax", _softmax, 1)


@rule("QLinearConcat", domain=MICROSOFT)
def _qlinear_concat(g: Reading, scale: Value, zero: Value, *triples: Any, axis: int) -> Value:
    parts = [_real(g, *triples[start : start + 3]) for start in range(0, len(triples), 3)]
    return _steps(g, concat(g, *parts, axis=axis), scale, zero, triples[0])

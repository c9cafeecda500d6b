"""Conversions between real numbers and whole steps of a scale: real = (step - zero) * scale.

A scale or a zero point is a number, a tensor of one element, or a vector along `axis`. Each becomes an operand of the
conversion, so that layers share their kernels. `ir.passes.quantized` finds the conversions again by their formulas.
"""

import math

from stridewise.errors import DTypeError, ShapeError
from stridewise.ir.builders.axes import wrap
from stridewise.ir.builders.reductions import reduce
from stridewise.ir.formula import Formula
from stridewise.ir.graph import Graph, Value
from stridewise.ir.ops import Pointwise, View
from stridewise.ir.types import FLOATS, DType
from stridewise.layout.symbolic import must

Factor = float | Value
F32 = DType.float32
DEQUANTIZE = Formula.trace(lambda q, scale, zero: q.dequantize(scale, zero), 3)


def quantize_formula(low: int, high: int) -> Formula:
    return Formula.trace(lambda x, inverse, zero: (x * inverse).quantize(zero, low, high), 3)


def limits(dtype: DType) -> tuple[int, int]:
    """The least and the greatest value of an integer type."""
    count = 1 << 8 * dtype.size
    return (0, count - 1) if dtype is DType.uint8 else (-count // 2, count // 2 - 1)


def known(g: Graph, factor: Factor) -> Factor:
    """The number in place of a tensor that is filled with a literal."""
    source = factor
    while isinstance(source, Value) and source.node is not None and isinstance(source.node.op, View):
        source = source.node.inputs[0]
    return g.literals.get(source, factor) if isinstance(source, Value) else factor


def operand(g: Graph, factor: Factor) -> Value:
    return g.cast(factor, F32) if isinstance(factor, Value) else g.literal(float(factor), F32)


def _along(g: Graph, name: str, x: Value, factor: Factor, axis: int | None) -> Factor:
    """A scale or a zero point, shaped to broadcast over x."""
    if not isinstance(factor, Value):
        return factor
    shape: tuple[int, ...] = ()
    if factor.numel != 1:
        if axis is None:
            raise ShapeError(f"{name}: expected one scale and one zero point, but got {list(factor.shape)}")
        axis = wrap(axis, x.ndim)
        if not must(factor.numel == x.shape[axis]):
            raise ShapeError(
                f"{name}: input {list(x.shape)} expects {x.shape[axis]} scales and zero points along axis {axis}, "
                f"but got {list(factor.shape)}"
            )
        shape = (factor.numel, *[1] * (x.ndim - axis - 1))
    return known(g, g.reshape(factor, shape))


def quantize(
    g: Graph,
    x: Value,
    scale: Factor,
    zero: Factor,
    dtype: DType,
    bounds: tuple[int, int] | None = None,
    axis: int | None = None,
) -> Value:
    """round(x / scale) + zero with ties to even, held within `bounds`, which by default are the dtype's."""
    scale, zero = (_along(g, "quantize", x, factor, axis) for factor in (scale, zero))
    return quantize_broadcast(g, x, scale, zero, dtype, bounds)


def quantize_broadcast(
    g: Graph, x: Value, scale: Factor, zero: Factor, dtype: DType, bounds: tuple[int, int] | None = None
) -> Value:
    """`quantize`, with a scale and a zero point that broadcast over x as they are."""
    least, most = limits(dtype)
    low, high = bounds or (least, most)
    if x.dtype not in FLOATS or dtype not in (DType.uint8, DType.int8, DType.int16):
        raise DTypeError(f"quantize: expected floating point to 8 or 16 bits, but got {x.dtype} to {dtype}")
    if not least <= low <= high <= most:
        raise ShapeError(f"quantize: the range {low} to {high} does not fit {dtype}")
    if isinstance(scale, Value):
        inverse: Factor = g.map(lambda s: 1 / s, scale, dtype=F32, compute=scale.dtype.accumulator)
    else:
        inverse = 1 / scale if scale else math.inf
    return g.apply(Pointwise(quantize_formula(low, high), (dtype,), F32), x, operand(g, inverse), operand(g, zero))


def dequantize(g: Graph, q: Value, scale: Factor, zero: Factor, dtype: DType = F32, axis: int | None = None) -> Value:
    """(q - zero) * scale."""
    scale, zero = (_along(g, "dequantize", q, factor, axis) for factor in (scale, zero))
    return dequantize_broadcast(g, q, scale, zero, dtype)


def dequantize_broadcast(g: Graph, q: Value, scale: Factor, zero: Factor, dtype: DType = F32) -> Value:
    """`dequantize`, with a scale and a zero point that broadcast over q as they are."""
    if q.dtype in FLOATS or dtype not in FLOATS or dtype is DType.float64:
        raise DTypeError(f"dequantize: expected integers to floats of 16 or 32 bits, but got {q.dtype} to {dtype}")
    return g.apply(Pointwise(DEQUANTIZE, (dtype,), F32), q, operand(g, scale), operand(g, zero))


def covering(g: Graph, x: Value, low: int, high: int, least_scale: float, zero: int | None = None) -> list[Value]:
    """The scale and the zero point whose steps from `low` to `high` just cover x and 0, as 0-D float32 tensors.

    Given a `zero`, the range is symmetric about it.
    """
    if not must(x.numel > 0) or low >= high:
        raise ShapeError(f"choose_qparams: cannot cover input {list(x.shape)} with the range {low} to {high}")
    extremes = reduce(g, "max", range(x.ndim), lambda a: (a.maximum(0), (-a).maximum(0)), x, dtype=F32)
    above, below = (g.reshape(extreme, ()) for extreme in extremes)
    if zero is not None:
        scale = g.map(lambda a, b: (a.maximum(b) / ((high - low) / 2)).maximum(least_scale), above, below)
        return [scale, g.literal(zero, F32)]
    scale = g.map(lambda a, b: ((a + b) / (high - low)).maximum(least_scale), above, below)
    return [scale, g.map(lambda b, s: (b / s).quantize(low, low, high), below, scale)]

"""Vector maths. float32 functions are polynomials, good to a few ulp; float64 ones call the C library by lane.

The coefficients are minimax fits (Lawson's iteration) over the interval that each function names.
"""

import math
from collections.abc import Sequence
from typing import Any

from stridewise.codegen.values import F32, F64, I32, Value

_ROUNDER = 1.5 * 2**23  # adding it leaves round(x) in the low bits of a float32
_LN2_HIGH, _LN2_LOW = 0.693359375, math.log(2) - 0.693359375


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total: Any = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = x.k.fma(total, x, coefficient)
    return total


def library(name: str, *operands: Value) -> Value:
    """A C library function, lane by lane."""
    k = operands[0].k
    values = k.unify(*operands)
    element, lanes = values[0].type, values[0].lanes
    symbol = name if element is F64 else f"{name}f"
    return k.vector([k.call(symbol, element, *(value[lane] for value in values)) for lane in range(lanes)])


def maximum(a: Value, b: Value) -> Value:
    """The larger, or NaN if either is."""
    return a.k.select(b.is_nan(), b, a.k.max(a, b))


def minimum(a: Value, b: Value) -> Value:
    """The smaller, or NaN if either is."""
    return a.k.select(b.is_nan(), b, a.k.min(a, b))


def _exp2_parts(x: Value, rate: Any) -> tuple[Value, Value]:
    """(p, s) with 2**(x * rate) = p * s, for exponents in [-127, 128]. s is exactly 0 and infinity at the two ends."""
    shifted = x.k.fma(x, rate, _ROUNDER + 127)
    fraction = x.k.fma(x, rate, (_ROUNDER + 127) - shifted)  # in [-0.5, 0.5]
    power = _polynomial(fraction, (1, 0.693146977, 0.24022242, 0.0555073399, 0.00967151899, 0.00132646515))
    return power, (shifted.bitcast(I32) << 23).bitcast(F32)


def _small_expm1(r: Value) -> Value:
    """For r in [-0.35, 0.35]."""
    return r.k.fma(r * r, _polynomial(r, (0.500000007, 0.16666538, 0.0416662666, 0.00836724359, 0.00139475949)), r)


def _exp_parts(x: Value) -> tuple[Value, Value, Value]:
    """(m, s, t) with e**x = (m + 1) * s * t. Two scales reach the subnormal and the infinite results."""
    k = x.k
    x = k.min(k.max(x, -104.0), 89.0)
    shifted = k.fma(x, 1 / math.log(2), _ROUNDER)
    n = shifted - _ROUNDER
    r = k.fma(n, -_LN2_LOW, k.fma(n, -_LN2_HIGH, x))  # in [-0.35, 0.35]
    biased = shifted.bitcast(I32) - (0x4B400000 - 254)
    half = biased >> 1
    return _small_expm1(r), (half << 23).bitcast(F32), (biased - half << 23).bitcast(F32)


def exp(x: Value) -> Value:
    if x.type is F64:
        return library("exp", x)
    m, s, t = _exp_parts(x)
    return x.k.fma(m, s, s) * t


def decay(x: Value) -> Value:
    """e**x for x <= 0, as a softmax needs it: cheaper than `exp`, and 0 where that is subnormal."""
    if x.type is F64:
        return library("exp", x)
    power, scale = _exp2_parts(x.k.max(x, -127 * math.log(2)), 1 / math.log(2))
    return power * scale


def expm1(x: Value) -> Value:
    if x.type is F64:
        return library("expm1", x)
    k, (m, s, t) = x.k, _exp_parts(x)
    return k.intrinsic("copysign", k.select(abs(x) < 0.34, m, k.fma(k.fma(m, s, s), t, -1.0)), x)


def _one_plus_exp_minus(x: Value) -> Value:
    if x.type is F64:
        return exp(-x) + 1.0
    k = x.k
    return k.fma(*_exp2_parts(k.min(k.max(x, -128 * math.log(2)), 127 * math.log(2)), -1 / math.log(2)), 1.0)


def sigmoid(x: Value) -> Value:
    return 1.0 / _one_plus_exp_minus(x)


def silu(x: Value) -> Value:
    return x / _one_plus_exp_minus(x)


def tanh(x: Value) -> Value:
    if x.type is F64:
        return library("tanh", x)
    k = x.k
    y = k.max(abs(x) * -2.0, -40.0)  # so one scale and one ln 2 are enough
    shifted = k.fma(y, 1 / math.log(2), _ROUNDER + 127)
    scale = (shifted.bitcast(I32) << 23).bitcast(F32)
    m = k.fma(_small_expm1(k.fma(shifted - (_ROUNDER + 127), -math.log(2), y)), scale, scale - 1.0)  # e**y - 1
    return k.intrinsic("copysign", m / (m + 2.0), x)


def _normal_tail(t: Value) -> Value:
    """P(Z > t) for t >= 0, as (1 + 2z)**4 / 2 with z a polynomial. That passes -1/2 at 5.67, and stays below it.

    (1 + 2z)² = 1 + 4(z + z²), so the 1 joins late and costs fewer digits.
    """
    k, terms = t.k, (-0.0997351035, -0.0298482198, 0.00276489533, 0.0022578116, -2.22262333e-5, -1.82094562e-4)
    z = k.max(_polynomial(t, (*terms, 3.45623303e-5, -2.00612294e-6)) * t, -0.5)
    root = k.fma(k.fma(z, z, z), 4 * math.sqrt(0.5), math.sqrt(0.5))
    return root * root


def normal_cdf(x: Value) -> Value:
    """(1 + erf(x / sqrt 2)) / 2."""
    if x.type is F64:
        return library("erfc", x * -math.sqrt(0.5)) * 0.5
    tail = _normal_tail(abs(x))
    return x.k.select(x.bitcast(I32) < 0, tail, 1.0 - tail)


def erf(x: Value) -> Value:
    if x.type is F64:
        return library("erf", x)
    k = x.k
    small = x * _polynomial(x * x, (1.12837917, -0.376126199, 0.112833929, -0.0268354278, 0.0051159662, -6.7609723e-4))
    large = k.fma(_normal_tail(abs(x) * math.sqrt(2)), -2.0, 1.0)
    return k.select(abs(x) < 0.75, small, k.intrinsic("copysign", large, x))


def log(x: Value) -> Value:
    if x.type is F64:
        return library("log", x)
    k = x.k
    subnormal = x < 2.0**-126
    bits = k.select(subnormal, x * 2.0**23, x).bitcast(I32) + (0x3F800000 - 0x3F3504F3)
    n = (bits >> 23).to(F32) - k.select(subnormal, k.constant(150, F32), 127)
    f = ((bits & 0x7FFFFF) + 0x3F3504F3).bitcast(F32) - 1.0  # x = 2**n * (1 + f), with 1 + f in [√½, √2]
    terms = (-0.499999831, 0.333339336, -0.25002585, 0.199634632, -0.165517442, 0.148838053, -0.144272839, 0.0897966562)
    result = k.fma(n, math.log(2), k.fma(f * f, _polynomial(f, terms), f))
    special = k.select(x.eq(0), -math.inf, k.select(x < 0, math.nan, x))
    return k.select((x > 0) & (x < math.inf), result, special)


def log1p(x: Value) -> Value:
    if x.type is F64:
        return library("log1p", x)
    u = x + 1.0  # the ratio x / (u - 1) undoes the rounding of this sum
    return x.k.select(u.eq(1) | u.eq(math.inf), x, log(u) * (x / (u - 1.0)))


def _sine(x: Value, name: str, phase: float) -> Value:
    """sin(x + phase * π). The argument is reduced in float64, which is enough below 2**30."""
    if x.type is F64:
        return library(name, x)
    k, wide = x.k, x.to(F64)
    n = k.intrinsic("rint", k.fma(wide, 1 / math.pi, phase))
    r = k.fma(n - phase, -math.sin(math.pi), k.fma(n - phase, -math.pi, wide)).to(F32)  # in [-π/2, π/2]
    sine = k.fma(r * r * r, _polynomial(r * r, (-0.166666595, 0.00833306619, -1.98095982e-4, 2.60576919e-6)), r)
    odd = (n * 0.5).ne(k.intrinsic("floor", n * 0.5))
    result = k.var(k.select(odd, -sine, sine))
    with k.when((abs(x) > 2.0**30).any()):
        result.value = library(name, x)
    return result.value


def sin(x: Value) -> Value:
    return _sine(x, "sin", 0.0)


def cos(x: Value) -> Value:
    return _sine(x, "cos", 0.5)

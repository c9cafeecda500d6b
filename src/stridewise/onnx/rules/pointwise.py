"""Elementwise operators. An operand of a formula may be a number, so `Expr(name, ...)` stands in for methods."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from stridewise import layout
from stridewise.errors import ShapeError, UnsupportedError
from stridewise.ir.formula import Expr
from stridewise.ir.graph import Value
from stridewise.ir.open_folding import objects
from stridewise.ir.ops.integers import floored, quotient, rest, shifted_left, shifted_right
from stridewise.ir.passes.patterns import is_rounding_of
from stridewise.ir.types import FLOATS, DType
from stridewise.layout.symbolic import must
from stridewise.onnx.reading import Reading
from stridewise.onnx.table import require_floats, rule
from stridewise.onnx.tensors import dtype_of

_APPROXIMATE = {"approximate": ("none", "tanh")}


def _formula(name: str, function: Callable[..., Any] | str, floats: bool = False, **settings: Any) -> None:
    """An operator without attributes. A string names a primitive."""
    traced = functools.partial(Expr, function) if isinstance(function, str) else function

    def build(g: Reading, *operands: Value) -> Value:
        if floats:
            require_floats(operands[0])
        return g.elementwise(traced, *operands, **settings)

    rule(name)(build)


def _softplus(x: Expr) -> Expr:
    return (x > 37).where(x, x.exp().log1p())  # from there on they are equal even in float64


def _product(a: Any, b: Any) -> Expr:
    """With a number second, which is where `ir.passes.attention` looks for a scale."""
    return a * b if isinstance(a, Expr) else b * a


for _name in ("Exp", "Expm1", "Log", "Log1p", "Sqrt", "Sin", "Cos", "Tanh", "Sigmoid", "Erf", "HardSwish"):
    _formula(_name, _name.lower(), floats=True)
for _name in ("Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh"):
    _formula(_name, _name.lower(), floats=True)
for _name in ("Abs", "Neg", "Relu", "Add", "Sub", "Where"):
    _formula(_name, _name.lower())
for _name in ("Floor", "Ceil", "Round"):
    _formula(_name, _name.lower(), jumps=True)
for _name in ("And", "Or", "Not"):
    _formula(_name, f"logical_{_name.lower()}")
_COMPARISONS = {"Less": "lt", "LessOrEqual": "le", "Greater": "gt", "GreaterOrEqual": "ge", "Equal": "eq", "Xor": "ne"}
for _name, _primitive in _COMPARISONS.items():
    _formula(_name, _primitive, dtype=DType.bool, jumps=True)
for _name in ("And", "Or", "Xor"):
    _formula(f"Bitwise{_name}", f"bitwise_{_name.lower()}")
_formula("BitwiseNot", lambda x: x.bitwise_xor(-1))
_formula("Mul", _product)
_formula("Reciprocal", lambda x: 1 / x)
_formula("Tan", lambda x: x.sin() / x.cos())
_formula("Sign", lambda x: (x > 0).where(1, (x < 0).where(-1, x)), jumps=True)
_formula("IsNaN", lambda x: x.ne(x), dtype=DType.bool)
_formula("Softplus", _softplus)
_formula("Softsign", lambda x: x / (x.abs() + 1))
_formula("Mish", lambda x: x * x.exp().log1p().tanh())
_formula("Sum", lambda *terms: functools.reduce(functools.partial(Expr, "add"), terms))
_formula("Mean", lambda *terms: functools.reduce(functools.partial(Expr, "add"), terms) / len(terms))
_formula("Max", lambda *terms: functools.reduce(functools.partial(Expr, "maximum"), terms))
_formula("Min", lambda *terms: functools.reduce(functools.partial(Expr, "minimum"), terms))


def _check_divisor(g: Reading, b: Value) -> None:
    """A quotient of sizes is a polynomial only if 0 is ruled out."""
    if b.dtype not in FLOATS and g.is_known(b) and not b.constant and not all(must(n != 0) for n in g.array(b).flat):
        raise ShapeError("it divides by a size of 0")


@rule("Div", limits="an integer divided by 0 gives 0, unless the 0 is an open size, which is an error")
def _div(g: Reading, a: Value, b: Value) -> Value:
    _check_divisor(g, b)
    return g.elementwise(functools.partial(Expr, "div") if a.dtype in FLOATS else quotient, a, b)


@rule("Mod")
def _mod(g: Reading, a: Value, b: Value, *, fmod: int = 0) -> Value:
    def remainder(x: Any, y: Any) -> Expr:
        left = Expr("fmod", x, y) if a.dtype in FLOATS else rest(x, y)
        if fmod:
            return left
        return floored(left, y).copysign(y) if a.dtype in FLOATS else floored(left, y)

    _check_divisor(g, b)
    is_of_sizes = a.dtype is DType.int64 and not fmod and g.is_known(a) and not a.constant
    if is_of_sizes and not isinstance(divisor := g.number(b), Value) and divisor > 0:  # its range is then known
        rests = g.of_sizes(objects([size % divisor for size in g.array(a).flat], a.shape))
        return g.reshape(rests, layout.broadcast_shapes(a.shape, b.shape))
    return g.elementwise(remainder, a, b, jumps=True)


@rule("BitShift", choices={"direction": ("LEFT", "RIGHT")})
def _bit_shift(g: Reading, x: Value, bits: Value, *, direction: str) -> Value:
    return g.elementwise(shifted_left if direction == "LEFT" else shifted_right, x, bits)


def power(x: Any, exponent: Any) -> Expr:
    """The usual exponents take a few instructions, in place of a call for each element."""
    if isinstance(exponent, Expr) or not isinstance(x, Expr) or abs(exponent) not in (0.5, 0.75, 1, 2, 3, 4):
        return Expr("pow", x, exponent)
    if abs(exponent) < 1:
        y = x.sqrt() if abs(exponent) == 0.5 else x.sqrt() * x.sqrt().sqrt()
    else:
        y = functools.reduce(_product, [x] * int(abs(exponent)))
    return y if exponent > 0 else 1 / y


@rule("Pow", limits="integers are raised in float64, unless the exponent is a constant from 1 to 4")
def _pow(g: Reading, x: Value, exponent: Value) -> Value:
    number = g.number(exponent)
    if not isinstance(number, Value) and (x.dtype in FLOATS or number in (1, 2, 3, 4)):
        y = g.elementwise(lambda a: power(a, number), x)
        return g.reshape(y, layout.broadcast_shapes(x.shape, exponent.shape))
    wide = x.dtype if exponent.dtype is x.dtype and x.dtype in FLOATS else DType.float64
    return g.cast(g.elementwise(power, g.cast(x, wide), g.cast(exponent, wide)), x.dtype)


@rule("Clip")
def _clip(g: Reading, x: Value, min: Value | float | None = None, max: Value | float | None = None) -> Value:
    if g.opset < 11:  # the attributes' defaults are finite
        limit = float(np.finfo(np.float32).max)
        min, max = -limit if min is None else min, limit if max is None else max
    low, high = (g.number(g.reshape(bound, ())) if isinstance(bound, Value) else bound for bound in (min, max))

    def clipped(a: Expr, least: Any, most: Any) -> Expr:
        if (least, most) == (0, 6):
            return a.relu6()
        a = a if least is None else a.relu() if least == 0 else a.maximum(least)
        return a if most is None else a.minimum(most)

    return x if low is None and high is None else g.map(clipped, x, low, high)


@rule("IsInf")
def _is_inf(g: Reading, x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    def is_infinite(a: Expr) -> Expr:
        return (a.eq(-math.inf) & detect_negative) | (a.eq(math.inf) & detect_positive)

    return g.elementwise(is_infinite, x, dtype=DType.bool, jumps=True)


@rule("LeakyRelu")
def leaky_relu(g: Reading, x: Value, *, alpha: float = 0.01) -> Value:
    return g.map(lambda a: a.leaky_relu(alpha), x)


@rule("PRelu")
def _prelu(g: Reading, x: Value, slope: Value) -> Value:
    y = g.map(lambda a, s: a.leaky_relu(s), x, g.number(slope))
    return g.reshape(y, layout.broadcast_shapes(x.shape, slope.shape))


@rule("Elu")
def _elu(g: Reading, x: Value, *, alpha: float = 1.0) -> Value:
    return g.map(lambda a: a.elu(alpha), x)


@rule("Selu")
def _selu(g: Reading, x: Value, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Value:
    return g.map(lambda a: a.elu(alpha) * gamma, x)


@rule("Celu")
def _celu(g: Reading, x: Value, *, alpha: float = 1.0) -> Value:
    return g.map(lambda a: (a > 0).where(a, (a / alpha).expm1() * alpha), x)


@rule("ThresholdedRelu")
def _thresholded_relu(g: Reading, x: Value, *, alpha: float = 1.0) -> Value:
    return g.elementwise(lambda a: (a > alpha).where(a, 0), x, jumps=True)


@rule("HardSigmoid")
def _hard_sigmoid(g: Reading, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    if beta == 0.5 and is_rounding_of(alpha, 1 / 6, x.dtype.accumulator):
        return g.map(lambda a: a.hardsigmoid(), x)
    return g.map(lambda a: a.fma(alpha, beta).clamp(0, 1), x)


@rule("Gelu", choices=_APPROXIMATE)
def _gelu(g: Reading, x: Value, *, approximate: str = "none") -> Value:
    return g.map(lambda a: a.gelu_tanh() if approximate == "tanh" else a.gelu(), x)


@rule("Shrink")
def _shrink(g: Reading, x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    require_floats(x)
    return g.elementwise(lambda a: (a > lambd).where(a - bias, (a < -lambd).where(a + bias, 0)), x, jumps=True)


@rule("Swish")
def _swish(g: Reading, x: Value, *, alpha: float = 1.0) -> Value:
    return g.map(lambda a: a.silu() if alpha == 1 else a * (a * alpha).sigmoid(), x)


@rule("GeGLU", choices=_APPROXIMATE)
def _geglu(g: Reading, gate: Value, x: Value, *, approximate: str = "none") -> Value:
    return g.elementwise(_product, _gelu(g, gate, approximate=approximate), x)


@rule("SwiGLU")
def _swiglu(g: Reading, gate: Value, x: Value, *, alpha: float = 1.0) -> Value:
    return g.elementwise(_product, _swish(g, gate, alpha=alpha), x)


def _converted(g: Reading, x: Value, dtype: DType) -> Value:
    if dtype is DType.float32 and x in g.as_float32:
        return g.as_float32[x]
    if x in g.widened and x.dtype is dtype:  # the result is of our own type, and needs a value of its own to say so
        return g.constant(g.array(x))
    return g.cast(x, dtype)


# `saturate` and `round_mode` concern only results of 8 bits or fewer in floating point, which are refused.
@rule("Cast", widens=True)
def _cast(g: Reading, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return _converted(g, x, dtype_of(to))


@rule("CastLike", widens=True)
def _cast_like(g: Reading, x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    if like in g.widened:
        raise UnsupportedError(f"stridewise has no kernels for the type {g.widened[like]}")
    return _converted(g, x, like.dtype)


@rule("Dropout", known="ratio training_mode", limits="not in training")
def _dropout(g: Reading, x: Value, ratio: Any = None, training_mode: Any = None, *, seed: int = 0) -> list[Value]:
    if training_mode and (ratio is None or ratio != 0):
        raise UnsupportedError("it drops at random in training mode")
    return [x, g.full(x.shape, 1, DType.bool if g.opset >= 10 else x.dtype)]

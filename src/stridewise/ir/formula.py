"""Elementwise arithmetic as data: written once with Python's operators, evaluated by any engine."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from stridewise.ir.types import DType

BYTE_RANGES = {DType.uint8: (0, 255), DType.int8: (-128, 127)}

# What every evaluator provides, with torch's meaning. Comparisons and logic give truth values, which count as 0 and 1
# in arithmetic. `fma(a, b, c)` is a * b + c, and `to_<dtype>` rounds to that dtype. On integers `div` truncates, and
# must be kept from a divisor of 0 or -1, which may trap.
PRIMITIVES = (
    *("add", "sub", "mul", "div", "fma", "neg", "abs", "maximum", "minimum", "copysign", "fmod", "pow", "sqrt"),
    *("exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "sigmoid", "erf", "normal_cdf"),
    *("floor", "ceil", "trunc", "round", "lt", "le", "gt", "ge", "eq", "ne"),
    *("logical_and", "logical_or", "logical_not", "where"),
    *(f"to_{dtype}" for dtype in DType),
)
# In int64 only. A shift is by 0 to 63 bits, and one to the right keeps the sign.
BITWISE = ("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_left_shift", "bitwise_right_shift")


def _operator(name: str, swap: bool = False) -> Callable[[Expr, Any], Expr]:
    return lambda a, b: Expr(name, b, a) if swap else Expr(name, a, b)


class Expr:
    """A term while a formula is traced. Any primitive or composite is a method: `x.exp()`, `(x > 0).where(x, 0)`."""

    __slots__ = ("name", "operands")

    def __init__(self, name: str, *operands: Any) -> None:
        self.name, self.operands = name, operands

    __add__, __sub__, __mul__, __truediv__ = map(_operator, ("add", "sub", "mul", "div"))
    __radd__, __rsub__, __rmul__, __rtruediv__ = (_operator(name, True) for name in ("add", "sub", "mul", "div"))
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("lt", "le", "gt", "ge"))
    __and__, __or__ = map(_operator, ("logical_and", "logical_or"))

    def __neg__(self) -> Expr:
        return Expr("neg", self)

    def __invert__(self) -> Expr:
        return Expr("logical_not", self)

    def __getattr__(self, name: str) -> Callable[..., Expr]:
        if name not in (*PRIMITIVES, *BITWISE, *COMPOSITES):
            raise AttributeError(name)
        return lambda *operands: Expr(name, self, *operands)

    def to(self, dtype: DType) -> Expr:
        if self.name == "quantize" and dtype in BYTE_RANGES:
            (least, most), bounds = BYTE_RANGES[dtype], self.operands[2:]
            if all(isinstance(bound, int) and least <= bound <= most for bound in bounds):
                return self
        return Expr(f"to_{dtype}", self)


def _hard_gate(x: Expr) -> Expr:
    return (x + 3).clamp(0, 6) * (1 / 6)


def _gelu_tanh(x: Expr) -> Expr:
    return x * (x * (x * x).fma(0.044715, 1) * (2 * math.sqrt(2 / math.pi))).sigmoid()  # (1 + tanh u) / 2 = sigmoid 2u


def _atan(x: Expr) -> Expr:
    """A rough angle, and then a series in the tangent of what is left, which is under 0.005."""
    size = x.abs()
    ratio = (size > 1).where(1 / size, size)
    rough = ratio / (ratio * ratio).fma(0.28, 1)
    left = (ratio * rough.cos() - rough.sin()) / (rough.cos() + ratio * rough.sin())
    angle = rough + left * (left * left).fma((left * left).fma(1 / 5, -1 / 3), 1)
    return (size > 1).where(math.pi / 2 - angle, angle).copysign(x)


def _sinh(x: Expr) -> Expr:
    less_one, root = x.abs().expm1(), (x.abs() * 0.5).exp()
    return (x.abs() > 20).where(root * 0.5 * root, (less_one + less_one / (less_one + 1)) * 0.5).copysign(x)


def _cosh(x: Expr) -> Expr:
    root = (x.abs() * 0.5).exp()  # its square may overflow where the result does not
    return root * 0.5 * root + 0.5 / root / root


def _log_of_twice(x: Expr, otherwise: Expr) -> Expr:
    return (x > 2.0**28).where(x.log() + math.log(2), otherwise)


def _quantize(steps: Expr, zero: Any, low: Any, high: Any) -> Expr:
    """`steps` is a real value over its scale. Ties go to the even step, and NaN gives no particular one."""
    whole = steps.round()
    return (whole + zero if isinstance(zero, Expr) or zero else whole).clamp(low, high)


# These keep their names in a formula, so that an engine with its own version can use it. For others they expand.
COMPOSITES: dict[str, Callable[..., Expr]] = {
    "clamp": lambda x, low, high: x.maximum(low).minimum(high),
    "relu": lambda x: x.maximum(0),
    "relu6": lambda x: x.clamp(0, 6),
    "leaky_relu": lambda x, slope=0.01: (x > 0).where(x, x * slope),
    "elu": lambda x, alpha=1.0: (x > 0).where(x, x.expm1() * alpha),
    "gelu": lambda x: x * x.normal_cdf(),
    "gelu_tanh": _gelu_tanh,
    "silu": lambda x: x * x.sigmoid(),
    "hardsigmoid": _hard_gate,
    "hardswish": lambda x: x * _hard_gate(x),
    "atan": _atan,
    "asin": lambda x: (x / ((1 - x) * (1 + x)).sqrt()).atan(),
    "acos": lambda x: ((1 - x) / (1 + x)).sqrt().atan() * 2,
    "sinh": _sinh,
    "cosh": _cosh,
    "asinh": lambda x: _log_of_twice(x.abs(), (x.abs() + x * x / ((x * x + 1).sqrt() + 1)).log1p()).copysign(x),
    "acosh": lambda x: (x < 1).where(math.nan, _log_of_twice(x, (x - 1 + ((x - 1) * (x + 1)).sqrt()).log1p())),
    "atanh": lambda x: ((x.abs() * 2 / (1 - x.abs())).log1p() * 0.5).copysign(x),
    # Unlike x > y and its kin, these hold for NaN.
    "not_le": lambda x, y: ~(x <= y),
    "not_ge": lambda x, y: ~(x >= y),
    "not_gt": lambda x, y: ~(x > y),
    "quantize": _quantize,
    "dequantize": lambda q, scale, zero: (q - zero if isinstance(zero, Expr) or zero else q) * scale,
}
ACTIVATIONS = ("relu", "relu6", "leaky_relu", "elu", "sigmoid", "tanh", "gelu", "silu", "hardswish", "hardsigmoid")


class Term(NamedTuple):
    """One operation. An int operand indexes the arguments followed by the terms; a string is a number's `repr`."""

    name: str
    operands: tuple[int | str, ...]


def _number(text: str) -> float:
    return int(text) if text.lstrip("-").isdecimal() else float(text)


@dataclass(frozen=True)
class Formula:
    """A straight-line program from `arity` arguments to one or more results."""

    is_closed = True  # it holds no open size
    arity: int
    terms: tuple[Term, ...]
    results: tuple[int | str, ...]

    @staticmethod
    def trace(function: Callable[..., Any], arity: int) -> Formula:
        """Record what `function` does to `arity` expressions. It returns one, or a sequence of them."""
        arguments = [Expr("argument") for _ in range(arity)]
        returned = function(*arguments)
        numbered = {id(argument): index for index, argument in enumerate(arguments)}
        terms: dict[Term, int] = {}

        def number(expr: Any) -> int | str:
            if not isinstance(expr, Expr):
                return repr(float(expr) if isinstance(expr, float) else int(expr))
            if id(expr) not in numbered:
                term = Term(expr.name, tuple(map(number, expr.operands)))
                numbered[id(expr)] = terms.setdefault(term, arity + len(terms))
            return numbered[id(expr)]

        results = tuple(map(number, returned if isinstance(returned, Sequence) else [returned]))
        return Formula(arity, tuple(terms), results)

    def evaluate(self, apply: Callable[..., Any], arguments: Sequence[Any]) -> list[Any]:
        """Run the formula with `apply(name, *operands)` for each term. Constants arrive as Python numbers."""
        values = list(arguments)

        def fetch(operand: int | str) -> Any:
            return values[operand] if isinstance(operand, int) else _number(operand)

        for name, operands in self.terms:
            values.append(apply(name, *map(fetch, operands)))
        return list(map(fetch, self.results))

    def __call__(self, *arguments: Any) -> list[Any]:
        """The results as expressions, for use in another formula."""
        return self.evaluate(Expr, arguments)

    def expanded(self, keep: Sequence[str] = ()) -> Formula:
        """The same in primitives, and in the composites named in `keep`."""

        def expand(name: str, *operands: Any) -> Any:
            return COMPOSITES[name](*operands) if name in COMPOSITES and name not in keep else Expr(name, *operands)

        if all(name not in COMPOSITES or name in keep for name, _ in self.terms):
            return self
        return Formula.trace(lambda *arguments: self.evaluate(expand, arguments), self.arity).expanded(keep)

    def __repr__(self) -> str:
        names = [f"x{index}" for index in range(self.arity)] + [f"t{index}" for index in range(len(self.terms))]

        def spell(operands: Sequence[int | str]) -> str:
            return ", ".join(names[operand] if isinstance(operand, int) else operand for operand in operands)

        lines = [f"t{index} = {name}({spell(operands)})" for index, (name, operands) in enumerate(self.terms)]
        return "{" + "; ".join([*lines, spell(self.results)]) + "}"


IDENTITY = Formula(1, (), (0,))

"""Conversions and formulas in a Triton kernel.

All but `fmod` is built from Triton's own operations and not from libdevice, which the interpreter lacks. So the code
that is tested without a card is the code that runs on one.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from stridewise.engines.cuda.triton.language import Kernel, Var
from stridewise.engines.protocol import Declined
from stridewise.ir.formula import Formula
from stridewise.ir.types import FLOATS, DType


def widened(stored: Var, dtype: DType, compute: DType) -> Var:
    """A value of `dtype`, as it lies in memory, in the type of the arithmetic."""
    if dtype is DType.bfloat16:
        stored = (stored.to("int32") << 16).bits("float32")
    return stored if dtype is compute else stored.to(compute)


def narrowed(value: Var, compute: DType, dtype: DType) -> Var:
    """The reverse, rounding as torch does."""
    if dtype is compute:
        return value
    if dtype is DType.bool:
        return value.ne(0).to("uint8")
    if dtype is DType.bfloat16:
        value = value.to("float32")
        bits = value.bits("int32")
        return value.ne(value).where(0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to("int16")
    if dtype is DType.float16:
        return value.to("float32").to(dtype)
    return value.to("int32").to(dtype) if dtype.size < 4 else value.to(dtype)  # small integers wrap


class Maths:
    """The primitives of a formula that are not Python's operators, in one of float32, float64 and int64."""

    def __init__(self, k: Kernel, compute: DType) -> None:
        self.k, self.compute, self._single = k, compute, compute is DType.float32

    def number(self, operand: Any) -> Var:
        if isinstance(operand, Var):
            return operand
        return self.k.full(float(operand) if self.compute in FLOATS else int(operand), self.compute)

    def div(self, a: Var, b: Var) -> Var:
        return self.k.call("div_rn", a, b) if self._single else a / b  # `/` is up to 2 ulp off, which `floor` shows

    def sqrt(self, x: Var) -> Var:
        return self.k.call("sqrt_rn" if self._single else "sqrt", x)

    def fma(self, a: Var, b: Var, c: Var) -> Var:
        return a * b + c  # Triton contracts it

    def maximum(self, a: Var, b: Var) -> Var:
        return ((a > b) | a.ne(a)).where(a, b)

    def minimum(self, a: Var, b: Var) -> Var:
        return ((a < b) | a.ne(a)).where(a, b)

    def where(self, condition: Var, a: Var, b: Var) -> Var:
        return condition.ne(0).where(a, b)

    def copysign(self, magnitude: Var, sign: Var) -> Var:
        magnitude = self.k.call("abs", magnitude)
        return (sign.bits("int32" if self._single else "int64") < 0).where(-magnitude, magnitude)

    def trunc(self, x: Var) -> Var:
        return (x < 0).where(self.k.call("ceil", x), self.k.call("floor", x))

    def round(self, x: Var) -> Var:
        """Half to even: a sum as large as `whole` has no digits after the point."""
        whole, size = 2.0 ** (23 if self._single else 52), self.k.call("abs", x)
        return (size < whole).where(self.copysign(size + whole - whole, x), x)

    def expm1(self, x: Var) -> Var:
        """Taylor's series where exp(x) - 1 would cancel."""
        series = self.number(1)
        for n in range(7 if self._single else 13, 1, -1):
            series = series * x * (1 / n) + 1.0
        return (self.k.call("abs", x) < 0.25).where(series * x, self.k.call("exp", x) - 1.0)

    def log1p(self, x: Var) -> Var:
        """log(u) x / (u - 1) for u = 1 + x, in which the rounding of u cancels."""
        u = x + 1.0
        return (u.eq(1.0) | u.eq(math.inf)).where(x, self.k.call("log", u) * self.div(x, u - 1.0))

    def tanh(self, x: Var) -> Var:
        e = self.expm1(self.k.call("abs", x) * -2.0)
        return self.copysign(e / (e + 2.0), x)

    def sigmoid(self, x: Var) -> Var:
        return 1.0 / (self.k.call("exp", -x) + 1.0)

    def normal_cdf(self, x: Var) -> Var:
        return self.k.call("erf", x * math.sqrt(0.5)) * 0.5 + 0.5

    def fmod(self, a: Var, b: Var) -> Var:
        return a.fmod(b)

    def pow(self, x: Var, y: Var) -> Var:
        """exp(y log |x|) in float64, which has the digits that the product needs, with C's special cases."""
        k, size = self.k, self.k.call("abs", x)
        power = k.call("exp", y.to("float64") * k.call("log", size.to("float64"))).to(self.compute)
        power = (size.eq(1.0) & y.eq(y)).where(1.0, power)
        whole = k.call("floor", y).eq(y)
        power = (whole & k.call("floor", y * 0.5).ne(y * 0.5)).where(self.copysign(power, x), power)
        power = ((x < 0) & (size < math.inf) & whole.eq(False)).where(math.nan, power)
        return (y.eq(0.0) | x.eq(1.0)).where(1.0, power)

    def apply(self, name: str, *operands: Any) -> Var:
        values = list(map(self.number, operands))
        if name in _TRUTHS:
            return _TRUTHS[name](*values).to(self.compute)
        if name.startswith("to_"):
            dtype = DType(name[3:])
            return widened(narrowed(values[0], self.compute, dtype), dtype, self.compute)
        if name in _OPERATORS:
            return getattr(operator, name)(*values)
        if self.compute not in FLOATS and name not in _ON_INTEGERS:
            raise Declined(f"there is no Triton kernel for {name} in {self.compute}")
        return self.k.call(name, *values) if name in _BUILT_IN else getattr(self, name)(*values)


_OPERATORS = ("add", "sub", "mul", "neg")
_BUILT_IN = ("abs", "exp", "log", "sin", "cos", "erf", "floor", "ceil")
_ON_INTEGERS = ("abs", "fma", "maximum", "minimum", "where")
_TRUTHS: dict[str, Callable[..., Var]] = {
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
    "eq": Var.eq,
    "ne": Var.ne,
    "logical_and": lambda a, b: a.ne(0) & b.ne(0),
    "logical_or": lambda a, b: a.ne(0) | b.ne(0),
    "logical_not": lambda a: a.eq(0),
}


def evaluate(k: Kernel, formula: Formula, compute: DType, arguments: Sequence[Var]) -> list[Var]:
    """The formula's results. They and the arguments are of type `compute`."""
    maths = Maths(k, compute)
    return list(map(maths.number, formula.expanded().evaluate(maths.apply, arguments)))

"""Division, remainders and shifts: formulas that no operand can make trap, and the check of a divisor.

Integers of every type are computed in int64, and wrap when they are stored. An operand may be a number.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from stridewise.errors import DivisionError
from stridewise.ir.arrays import Arrays
from stridewise.ir.formula import Expr
from stridewise.ir.graph import Graph, Value
from stridewise.ir.ops.base import Op
from stridewise.ir.types import TensorType

_BY_ZERO = "ZeroDivisionError: an integer is divided by zero"


@dataclass(frozen=True)
class Divisor(Op):
    """Integers as they are. A zero among them is an error."""

    kind = "divisor"

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return inputs

    def evaluate(self, *inputs: np.ndarray) -> Arrays:
        if not inputs[0].all():
            raise DivisionError(_BY_ZERO)
        return inputs


def nonzero(g: Graph, divisor: Value | int) -> Value | int:
    """The divisor, such that a call which divides by a zero in it raises."""
    if isinstance(divisor, Value):
        return g.apply(Divisor(), divisor)
    if divisor == 0:
        raise DivisionError(_BY_ZERO)
    return divisor


def quotient(a: Any, b: Any) -> Expr:
    """Truncated. A divisor of 0 gives 0: the instruction would trap, as it may on -1."""
    if not isinstance(b, Expr):
        return Expr("mul" if b in (0, -1) else "div", a, b)
    is_special = b.eq(0) | b.eq(-1)
    return is_special.where(a * b, a / is_special.where(1, b))


def rest(a: Any, b: Any) -> Expr:
    """What `quotient` leaves, which has the sign of a. A divisor of 0 gives 0."""
    return Expr("eq", b, 0).where(0, a - quotient(a, b) * b)


def overshoots(left: Expr, b: Any) -> Expr:
    """Whether a truncated quotient, which has `left` over, lies above the true one. It holds for floats too."""
    return left.ne(0) & (left < 0).ne(Expr("lt", b, 0))


def floor_quotient(a: Any, b: Any) -> Expr:
    return quotient(a, b) - overshoots(rest(a, b), b)


def floored(left: Expr, b: Any) -> Expr:
    """The remainder with the sign of b, from the one with the sign of a. It holds for floats too."""
    return overshoots(left, b).where(left + b, left)


def _is_a_shift(bits: Any) -> Expr:
    return Expr("ge", bits, 0) & Expr("lt", bits, 64)


def shifted_left(x: Any, bits: Any) -> Expr:
    """A negative count, like too large a one, shifts every bit out."""
    return _is_a_shift(bits).where(Expr("bitwise_left_shift", x, Expr("bitwise_and", bits, 63)), 0)


def shifted_right(x: Any, bits: Any) -> Expr:
    """A negative count, like too large a one, leaves only the sign."""
    return Expr("bitwise_right_shift", x, _is_a_shift(bits).where(bits, 63))

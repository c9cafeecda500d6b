"""Floats that follow from open sizes, such as a scale or the divisor of a mean. They compute as Python's floats do."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from stridewise.layout.sizes import HUGE, Open, bits_of, real_of

_EXACT = 1 << 10  # a size times a fraction of smaller terms, over a power of two, is a float64 without rounding


class Real:
    """`bits` is the float64 as a word. `exact` is the same number as an open size over a power of two, if it is one."""

    __slots__ = ("bits", "exact", "positive")

    def __init__(self, bits: Open, positive: bool, exact: tuple[Any, int] | None = None) -> None:
        """`positive` says that it is never negative."""
        self.bits, self.positive, self.exact = bits, positive, exact

    @property
    def example(self) -> float:
        return real_of(self.bits.example)

    @property
    def typical(self) -> float:
        return real_of(self.bits.typical)

    def _apply(self, function: str, *operands: Any, exact: tuple[Any, int] | None = None) -> Any:
        reals = [x.real if isinstance(x, Open) else x for x in operands]
        if not all(isinstance(x, Real | numbers.Real) for x in reals):
            return NotImplemented
        word = self.bits.space.apply(function, *(x.bits if isinstance(x, Real) else bits_of(x) for x in reals))
        if function == "less":
            return word
        positive = all(x.positive if isinstance(x, Real) else x >= 0 for x in reals)
        return Real(word, positive, exact) if isinstance(word, Open) else real_of(word)

    def _exactly(self, other: Any, combine: Callable[[Any, int, Fraction], tuple[Any, int]]) -> tuple[Any, int] | None:
        if self.exact is None or not isinstance(other, numbers.Real) or not 0 < abs(float(other)) < _EXACT:
            return None
        size, divisor = combine(*self.exact, Fraction(float(other)))
        return (size, divisor) if 0 < divisor <= _EXACT and divisor.bit_count() == 1 else None

    def __add__(self, other: Any) -> Any:
        exact = self._exactly(other, lambda n, d, f: (n * f.denominator + f.numerator * d, d * f.denominator))
        return self._apply("plus", self, other, exact=exact)

    def __mul__(self, other: Any) -> Any:
        exact = self._exactly(other, lambda n, d, f: (n * f.numerator, d * f.denominator))
        return self._apply("times", self, other, exact=exact)

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, other: Any) -> Any:
        exact = self._exactly(other, lambda n, d, f: (n * f.denominator, d * f.numerator))
        return self._apply("over", self, other, exact=exact)

    def __rtruediv__(self, other: Any) -> Any:
        return self._apply("over", other, self)

    def __floordiv__(self, other: Any) -> Any:
        return math.floor(self / other) * 1.0

    def __neg__(self) -> Any:
        return self * -1.0

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __pow__(self, power: Any) -> Any:
        if power in (0.5, -0.5):
            return self._apply("sqrt", self) if power > 0 else 1.0 / self._apply("sqrt", self)
        return math.prod([self] * int(power)) if power in (1, 2) else float(self) ** power

    def single(self) -> Any:
        """Rounded to float32."""
        fits = self.exact is not None and max(map(abs, self.bits.space.range_of(self.exact[0]))) <= 1 << 24
        return self if fits else self._apply("single", self)

    def __floor__(self) -> Any:
        if self.exact is not None:
            return self.exact[0] // self.exact[1]
        whole = self.bits.space.apply("floor", self.bits)
        if self.positive and isinstance(whole, Open):
            self.bits.space.note(whole, (0, HUGE))
        return whole

    def __ceil__(self) -> Any:
        if self.exact is not None:
            return (self.exact[0] + self.exact[1] - 1) // self.exact[1]
        whole = math.floor(self)
        return whole + (self > whole)

    def __trunc__(self) -> Any:
        whole = math.floor(self)
        return whole if self.positive else whole + (self < 0) * (self > whole)

    def __round__(self) -> Any:
        """Half to even."""
        whole = math.floor(self)
        return whole + (self - whole > 0.5) + (self - whole == 0.5) * (whole % 2)

    def __lt__(self, other: Any) -> Any:
        return self._apply("less", self, other)

    def __gt__(self, other: Any) -> Any:
        return self._apply("less", other, self)

    def __le__(self, other: Any) -> Any:
        return 1 - (self > other)

    def __ge__(self, other: Any) -> Any:
        return 1 - (self < other)

    def __eq__(self, other: Any) -> Any:
        if isinstance(other, Real) and (other.bits is self.bits or other.bits.space is not self.bits.space):
            return other.bits is self.bits
        return (self <= other) * (self >= other) if isinstance(other, Real | Open | numbers.Real) else NotImplemented

    def __ne__(self, other: Any) -> Any:
        return 1 - equal if (equal := self.__eq__(other)) is not NotImplemented else equal

    def __hash__(self) -> int:
        return hash(self.bits)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __float__(self) -> float:
        return real_of(int(self.bits))

    def __int__(self) -> int:
        return operator.index(math.trunc(self))

    def __repr__(self) -> str:
        return repr(self.bits)

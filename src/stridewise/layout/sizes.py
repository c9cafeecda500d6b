"""Open sizes: integers that are known only at the call, with which the planner computes as it does with ints.

An `Open` is a polynomial in *atoms*, which are the sizes that a call gives and the results of `FUNCTIONS`. Equal
polynomials are one object, and one that is constant is an int. A comparison that ranges do not decide is an `Open`
too, of 0 or 1. Code meets them in five ways:

| It writes | And gets |
|---|---|
| arithmetic, `minimum`, `maximum`, `select` | an expression, which a call evaluates |
| `typical(size)` | an int for a heuristic, on which no result may depend |
| `known(condition)` | True only if it always holds; the other path must suit both answers |
| `if condition:` | the answer at the example, and a guard; or within `Space.cases`, each answer in turn |
| `int(size)`, `range(size)` | its value at the example, and a guard that *pins* it there |

So a branch that nobody thought about makes a program refuse a shape, and never miscompute it.
"""

from __future__ import annotations

import itertools
import math
import numbers
import operator
import struct
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from stridewise.layout import polynomials
from stridewise.layout.polynomials import Terms

if TYPE_CHECKING:
    from stridewise.layout.space import Space

_DOUBLE, _WORD = struct.Struct("d"), struct.Struct("q")
HUGE = 1 << 62  # no size reaches this: the call that would is refused


def bits_of(number: float) -> int:
    return int(_WORD.unpack(_DOUBLE.pack(number))[0])


def real_of(bits: int) -> float:
    return float(_DOUBLE.unpack(_WORD.pack(bits))[0])


def _on_reals(function: Callable[..., float]) -> Callable[..., int]:
    return lambda *words: bits_of(function(*map(real_of, words)))


def _single(number: float) -> float:
    return float(struct.unpack("f", struct.pack("f", number))[0]) if abs(number) < 3.4e38 else number * math.inf


# What `native.sizing` computes besides sums and products. None may fail, for the launches that a call skips have their
# arguments worked out too. Those from "real" on take or give the bits of a float64.
FUNCTIONS: dict[str, Callable[..., int]] = {
    "div": lambda a, b: a // b if b > 0 else 0,
    "min": min,
    "max": max,
    "ge": lambda a: int(a >= 0),
    "eq": lambda a: int(a == 0),
    "ne": lambda a: int(a != 0),
    "isqrt": lambda a: int(math.sqrt(max(a, 0))),
    "real": lambda a: bits_of(float(a)),
    "floor": lambda a: math.floor(real_of(a)) if abs(real_of(a)) < HUGE else 0,
    "less": lambda a, b: int(real_of(a) < real_of(b)),
    "single": _on_reals(_single),
    "sqrt": _on_reals(lambda a: math.sqrt(a) if a >= 0 else math.nan),
    "plus": _on_reals(operator.add),
    "times": _on_reals(operator.mul),
    "over": _on_reals(lambda a, b: a / b if b else a * math.copysign(math.inf, b)),
}
TESTS = ("ge", "eq", "ne")


class Atom(NamedTuple):
    function: str  # of `FUNCTIONS`, or "given", or "read" from data during the call
    arguments: tuple[Any, ...]  # ints and `Open`s; for a size that is given or read, its place among a call's
    example: int
    typical: int
    reads: frozenset[int] = frozenset()  # the places of the read sizes that it follows from


def _terms_of(size: Open | int) -> Terms:
    return size.terms if isinstance(size, Open) else {(): size} if size else {}


def _operator(name: str, combine: Callable[[Space, Any, Any], Any], swap: bool = False) -> Callable[[Open, Any], Any]:
    """A method that remembers its results. With a float it is the method of that name of a `Real`."""

    def method(self: Open, other: Any) -> Any:
        if type(other) is not int and type(other) is not Open:
            if not isinstance(other, numbers.Real):
                return NotImplemented
            if not isinstance(other, numbers.Integral):
                return getattr(self.real, name)(other)
            other = int(other)
        key = name, self.number, (other.number,) if type(other) is Open else other
        memo = self.space.memo
        if (result := memo.get(key)) is None:
            result = memo[key] = combine(self.space, *((other, self) if swap else (self, other)))
        return result

    return method


def _sum(space: Space, a: Any, b: Any, sign: int = 1) -> Any:
    signed = ((monomial, sign * factor) for monomial, factor in _terms_of(b).items())
    return space.size(polynomials.summed(itertools.chain(_terms_of(a).items(), signed)))


def _difference(space: Space, a: Any, b: Any) -> Any:
    return _sum(space, a, b, -1)


def _product(space: Space, a: Any, b: Any) -> Any:
    return space.size(polynomials.product(_terms_of(a), _terms_of(b)))


def _divided(space: Space, a: Any, b: Any) -> Any:
    """Rounded down. An open divisor is taken to be positive, and one of zero gives any number."""
    if isinstance(b, Open):
        exact = polynomials.quotient(_terms_of(a), b.terms)
        return space.apply("div", a, b) if exact is None else space.size(exact)
    if b <= 0:
        return -a // -b if b else 0 // b
    whole = space.size({m: f // b for m, f in a.terms.items() if f // b and (f % b == 0 or not m)})
    rest = a - whole * b
    if not isinstance(rest, Open):
        return whole
    common = math.gcd(b, *(factor for monomial, factor in rest.terms.items() if monomial))
    rest, b = space.size({m: f // common for m, f in rest.terms.items() if f // common}), b // common
    factor, atom, constant = rest.linear()
    if factor == 1 and atom and atom.function == "div" and type(inner := atom.arguments[1]) is int:
        return whole + (atom.arguments[0] + constant * inner) // (inner * b)
    return whole + space.apply("div", rest, b)


def _remainder(space: Space, a: Any, b: Any) -> Any:
    rest = a - a // b * b
    if type(b) is int and b > 0 and isinstance(rest, Open):
        space.note(rest, (0, b - 1))
    return rest


def _extreme(function: str) -> Callable[[Space, Any, Any], Any]:
    def combine(space: Space, a: Any, b: Any) -> Any:
        low, high = space.range_of(a - b)
        if low >= 0 or high <= 0:
            return a if (low >= 0) == (function == "max") else b
        return space.apply(function, *sorted((a, b), key=lambda x: x.number if isinstance(x, Open) else math.inf))

    return combine


def _comparison(name: str, test: str, sign: int, shift: int) -> Callable[[Open, Any], Any]:
    def method(self: Open, other: Any) -> Any:
        if self is other:
            return bool(FUNCTIONS[test](shift))
        if isinstance(other, Open) and other.space is not self.space:  # as two keys of a cache may be
            return NotImplemented
        if isinstance(other, Open | numbers.Integral):
            return self.space.test(test, (self - other) * sign + shift)
        return getattr(self.real, name)(other) if isinstance(other, numbers.Real) else NotImplemented

    return method


class Open:
    """A size that depends on the call. `Space.size` makes them."""

    __slots__ = ("example", "number", "reads", "space", "terms", "typical")

    def __init__(self, space: Space, terms: Terms, number: int) -> None:
        self.space, self.terms, self.number = space, terms, number
        self.example = polynomials.evaluated(terms, lambda atom: space.atoms[atom].example)
        self.typical = polynomials.evaluated(terms, lambda atom: space.atoms[atom].typical)
        self.reads = frozenset[int]().union(*(space.atoms[atom].reads for monomial in terms for atom in monomial))

    def linear(self) -> tuple[int, Atom | None, int]:
        """As factor · atom + constant, if it has that form."""
        (monomial, factor), *others = ((m, f) for m, f in self.terms.items() if m)
        atom = None if others or len(monomial) > 1 else self.space.atoms[monomial[0]]
        return factor, atom, self.terms.get((), 0)

    @property
    def real(self) -> Any:
        return self.space.real(self)

    __add__ = __radd__ = _operator("__add__", _sum)
    __sub__, __rsub__ = _operator("__sub__", _difference), _operator("__rsub__", _difference, swap=True)
    __mul__ = __rmul__ = _operator("__mul__", _product)
    __floordiv__, __rfloordiv__ = _operator("__floordiv__", _divided), _operator("__rfloordiv__", _divided, swap=True)
    __mod__, __rmod__ = _operator("__mod__", _remainder), _operator("__rmod__", _remainder, swap=True)
    __sym_min__, __sym_max__ = _operator("__sym_min__", _extreme("min")), _operator("__sym_max__", _extreme("max"))
    __ge__, __gt__ = _comparison("__ge__", "ge", 1, 0), _comparison("__gt__", "ge", 1, -1)
    __le__, __lt__ = _comparison("__le__", "ge", -1, 0), _comparison("__lt__", "ge", -1, -1)
    __eq__, __ne__ = _comparison("__eq__", "eq", 1, 0), _comparison("__ne__", "ne", 1, 0)  # type: ignore[assignment]
    __hash__ = object.__hash__

    def __truediv__(self, other: Any) -> Any:
        return self.real / other

    def __rtruediv__(self, other: Any) -> Any:
        return other / self.real

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return self.__sym_max__(-self)

    def __pow__(self, power: Any) -> Any:
        return math.prod([self] * power) if type(power) is int and power >= 0 else self.real**power

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __and__(self, other: Any) -> Any:
        """Of two conditions. Other bits are not followed."""
        return self * other if self.space.are_conditions(self, other) else int(self) & other

    def __or__(self, other: Any) -> Any:
        return self.__sym_max__(other) if self.space.are_conditions(self, other) else int(self) | other

    __rand__, __ror__ = __and__, __or__

    def __floor__(self) -> Open:
        return self

    __ceil__ = __trunc__ = __round__ = __pos__ = __floor__

    def __bool__(self) -> bool:
        return self.space.decide(self)

    def __index__(self) -> int:
        return self.space.pin(self)

    def __copy__(self, *_: Any) -> Open:
        return self

    __deepcopy__ = __copy__

    def __repr__(self) -> str:
        return self.space.spelled(self)

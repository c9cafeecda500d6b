"""Questions about sizes that may be symbolic, asked without importing the library that made them.

A backed `torch.SymInt` is decided by its example value, with a guard. An unbacked one, or a SymPy expression, is
decided only by what is already known about it, and so is an open size of our own: see `layout.sizes`.
"""

import dataclasses
import functools
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

from stridewise.layout import polynomials
from stridewise.layout.reals import Real
from stridewise.layout.sizes import Open
from stridewise.layout.space import Space

Size: TypeAlias = Any  # int, Open, torch.SymInt or a SymPy expression
Sizes: TypeAlias = tuple[Size, ...]


def known(condition: Any) -> bool:
    """The condition's value, or False if it cannot be decided."""
    if condition is True or condition is False:
        return condition
    if type(condition) is Open:
        return False
    if type(condition).__name__ == "SymBool":  # whoever made one has loaded this module
        return sys.modules["torch.fx.experimental.symbolic_shapes"].guard_or_false(condition)
    try:
        return bool(condition)
    except TypeError:  # SymPy's way to say "undecided"
        return False


def holds(condition: Any) -> bool:
    """As `known`, where each answer has a result of its own. For an open size, the program's guards gain it."""
    return bool(condition) if type(condition) is Open else known(condition)


def must(condition: Any) -> bool:
    """For a check: False if the condition is known to fail. For an open size, every call will check it."""
    if condition is True or condition is False:
        return condition
    if type(condition) is Open:
        return condition.space.require(condition)
    if type(condition).__name__ == "SymBool":
        return not known(condition.__sym_not__())
    return known(condition) or not known(~condition)


def maximum(a: Size, b: Size, *others: Size) -> Size:
    if others:
        return functools.reduce(maximum, others, maximum(a, b))
    if known(a >= b):
        return a
    if known(a <= b):
        return b
    if hasattr(a, "__sym_max__"):
        return a.__sym_max__(b)
    if hasattr(b, "__sym_max__"):
        return b.__sym_max__(a)
    return (a + b + abs(a - b)) / 2


def minimum(a: Size, b: Size, *others: Size) -> Size:
    if others:
        return functools.reduce(minimum, others, minimum(a, b))
    if type(a) is Open or type(b) is Open:
        return a.__sym_min__(b) if type(a) is Open else b.__sym_min__(a)
    if known(a <= b):
        return a
    return b if known(a >= b) else a + b - maximum(a, b)


def at_least_one(size: Size) -> Size:
    """For strides. Where an open size is 0, no element is ever addressed."""
    return (size or 1) if type(size) is int else size if type(size) is Open else maximum(size, 1)


def select(condition: Any, a: Size, b: Size) -> Size:
    """a where the condition holds, else b, with no guard."""
    return b + condition * (a - b) if type(condition) is Open else a if condition else b


def same(a: Sizes, b: Sizes) -> bool:
    """Whether two shapes, or two tuples of strides, are known to be equal."""
    return len(a) == len(b) and all(known(x == y) for x, y in zip(a, b, strict=True))


def must_equal(a: Sizes, b: Sizes) -> bool:
    return len(a) == len(b) and all(must(x == y) for x, y in zip(a, b, strict=True))


def has_elements(shape: Iterable[Size]) -> Any:
    """As a condition, which leaves no guard."""
    return math.prod(dict.fromkeys(size >= 1 for size in shape), start=1)


def when_large(size: Size) -> int:
    """A number to order strides by."""
    if isinstance(size, int):
        return size
    if isinstance(size, Open):
        return polynomials.evaluated(size.terms, lambda atom: max(size.space.atoms[atom].typical, 2))
    expression = size._sympy_() if hasattr(size, "_sympy_") else size  # SymPy's conversion protocol
    return int(expression.subs(dict.fromkeys(expression.free_symbols, 1 << 20)))


def compare_strides(a: Size, b: Size) -> int:
    """-1, 0 or 1 as a is smaller than, equal to or larger than b. Unknown sizes count as large."""
    if type(a) is not int or type(b) is not int:
        if known(a == b):
            return 0
        if known(a < b):
            return -1
        if known(a > b):
            return 1
        a, b = when_large(a), when_large(b)
    return (a > b) - (a < b)


def is_open(size: Any) -> bool:
    return type(size) is Open or type(size) is Real


def greatest(size: Size) -> int:
    """A bound on an int or an open size."""
    return size.space.range_of(size)[1] if type(size) is Open else size


def open_parts(thing: Any) -> Iterator[Open | Real]:
    """The open sizes within tuples and frozen dataclasses, such as a layout or an operator."""
    if is_open(thing):
        yield thing
    elif isinstance(thing, tuple | list):
        for part in thing:
            if type(part) is not int:
                yield from open_parts(part)
    elif dataclasses.is_dataclass(thing) and not getattr(thing, "is_closed", False):
        yield from open_parts([getattr(thing, field.name) for field in dataclasses.fields(thing)])


def space_of(thing: Any) -> Space | None:
    """None if it has no open size."""
    found = next(open_parts(thing), None)
    return None if found is None else (found.bits if isinstance(found, Real) else found).space


def reads_of(thing: Any) -> frozenset[int]:
    """Which sizes from data its `open_parts` follow from."""
    return frozenset[int]().union(*((x.bits if isinstance(x, Real) else x).reads for x in open_parts(thing)))


def substituted(thing: Any, value_of: Callable[[Any], Any]) -> Any:
    """A copy with a number for each of its `open_parts`."""
    if is_open(thing):
        return value_of(thing)
    if space_of(thing) is None:
        return thing
    if isinstance(thing, tuple | list):
        parts = [substituted(part, value_of) for part in thing]
        return tuple.__new__(type(thing), parts) if isinstance(thing, tuple) else parts
    fields = (field.name for field in dataclasses.fields(thing) if field.init)
    return dataclasses.replace(thing, **{name: substituted(getattr(thing, name), value_of) for name in fields})


def typical(thing: Any) -> Any:
    """A size, or anything with `open_parts`, at the shape that the plan is to be fastest for."""
    if type(thing) is int or (space := space_of(thing)) is None:
        return thing

    def usual(size: Any) -> Any:
        value = size.typical if space.takes_typical else size.example
        # What is usual for a size from data is only a guess, by which no step may seem to be empty.
        return max(value, 1) if type(size) is Open and size.reads else value

    return substituted(thing, usual)


def pinned(thing: Any) -> Any:
    """At the example, and with guards that keep it there."""
    return substituted(thing, lambda size: float(size) if type(size) is Real else int(size))

"""Reads a caller's plain arguments as torch would."""

import numbers
import operator
from typing import Any

from stridewise.errors import ArgumentTypeError
from stridewise.ir.builders.axes import per_axis


def integer(name: str, argument: str, value: Any) -> int:
    if type(value) is int:
        return value
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise ArgumentTypeError(f"{name}: {argument} must be made of integers, but got {value!r}")
    return operator.index(value)


def integers(name: str, argument: str, value: Any, rank: int) -> tuple[int, ...]:
    """One integer for each of `rank` dimensions, where one may stand for all."""
    if not isinstance(value, tuple | list):
        return (integer(name, argument, value),) * rank
    return per_axis(name, argument, [integer(name, argument, item) for item in value], rank)


def flag(name: str, argument: str, value: Any) -> bool:
    if type(value) is not bool:
        raise ArgumentTypeError(f"{name}: {argument} must be True or False, but got {value!r}")
    return value


def real(name: str, argument: str, value: Any) -> float:
    if not isinstance(value, float | numbers.Real):
        raise ArgumentTypeError(f"{name}: {argument} must be a number, but got {value!r}")
    return float(value)

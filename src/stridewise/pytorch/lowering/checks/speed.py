"""Calls that our kernels can run, but that a compiled model leaves to ATen.

A saved model has no ATen, and uses our kernels for them all. So does `fallback=False`, except where a size comes from
data, which only a saved model can follow.
"""

from collections.abc import Callable
from typing import NamedTuple

from torch.fx import Node

from stridewise.compat.schemas import Operator, operator_name

When = Callable[[Node], bool]


class _Left(NamedTuple):
    when: When
    reason: str
    is_optional: bool


_LEFT: dict[str, list[_Left]] = {}


def _leave(names: tuple[str, ...], entry: _Left) -> None:
    for name in names:
        _LEFT.setdefault(name if "." in name else f"{name}.default", []).append(entry)


def slower(*names: str, when: When = lambda node: True, reason: str = "ATen's kernel is faster") -> None:
    """The names are as for `lowers`."""
    _leave(names, _Left(when, reason, True))


def saved_only(*names: str, when: When = lambda node: True) -> None:
    _leave(names, _Left(when, "a size depends on the values of a tensor", False))


def left_to_aten(node: Node, fallback: bool = True) -> str | None:
    entries = _LEFT.get(operator_name(node.target), []) if isinstance(node.target, Operator) else []
    return next((entry.reason for entry in entries if (fallback or not entry.is_optional) and entry.when(node)), None)

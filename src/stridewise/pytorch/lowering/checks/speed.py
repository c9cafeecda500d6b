"""Calls that our kernels can run, but that a compiled model leaves to ATen, which is faster at them.

A saved model has no ATen, and `fallback=False` forbids it, so those use our kernels.
"""

from collections.abc import Callable

from torch.fx import Node

from stridewise.compat.schemas import Operator, operator_name

_SLOWER: dict[str, Callable[[Node], bool]] = {}


def slower(*names: str, when: Callable[[Node], bool] = lambda node: True) -> None:
    """The names are as for `lowers`."""
    _SLOWER.update({name if "." in name else f"{name}.default": when for name in names})


def faster_on_aten(node: Node) -> str | None:
    when = _SLOWER.get(operator_name(node.target)) if isinstance(node.target, Operator) else None
    return "ATen's kernel is faster" if when and when(node) else None

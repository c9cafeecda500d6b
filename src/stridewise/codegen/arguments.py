"""A kernel's arguments: a named tuple, whose fields may be tuples in turn.

The same class describes them at the launch and inside the kernel, so kernels that share a part share its arguments.

| At the launch | In the kernel |
|---|---|
| an int | an int64 `Value`, loaded wherever the field is read |
| a float | a float64 `Value`, likewise |
| a pointer | a `Pointer` to bytes, likewise |
| an open size, or a float that follows from one | as an int, or a float |
| `Fixed(x)` | x; but if that is open, it arrives at run time all the same |
| a bool, or None | the same |
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from stridewise.layout import reals
from stridewise.layout.symbolic import is_open

# What a field holds. Each has one type at the launch and another in the kernel.
Int: TypeAlias = Any
Real: TypeAlias = Any
Address: TypeAlias = Any
Signature = tuple[Any, ...]  # the arguments with a `Slot` for each that arrives at run time


class Fixed(NamedTuple):
    """An argument that is compiled into the kernel. Each new value costs a compile."""

    value: Any


@dataclass(frozen=True, slots=True)
class Slot:
    """An argument that arrives as 64-bit word number `index`. `kind` is int, float, or None for a pointer."""

    index: int
    kind: type | None


def separate(arguments: tuple[Any, ...], pointer: type) -> tuple[Signature, tuple[Any, ...]]:
    """What the code depends on, and the words to pass at run time. Instances of `pointer` are pointers."""
    words: list[Any] = []

    def visit(item: Any) -> Any:
        item = item.value if type(item) is Fixed and is_open(item.value) else item
        kind = type(item)
        if item is None or kind is bool or kind is Fixed:
            return item
        if kind is not pointer and isinstance(item, tuple):
            return tuple.__new__(kind, map(visit, item))
        words.append(item)
        return Slot(len(words) - 1, None if kind is pointer else float if isinstance(item, float | reals.Real) else int)

    return visit(arguments), tuple(words)


class Reader:
    """A tuple of arguments inside a kernel. A field is loaded at each use, and so holds no register in between."""

    def __init__(self, signature: Signature, load: Callable[[Slot], Any]) -> None:
        self._signature, self._load = signature, load

    def _read(self, item: Any) -> Any:
        if isinstance(item, Slot):
            return self._load(item)
        if isinstance(item, Fixed):
            return item.value
        return Reader(item, self._load) if isinstance(item, tuple) else item

    def __getattr__(self, name: str) -> Any:
        return self._read(getattr(self._signature, name))

    def __getitem__(self, index: Any) -> Any:
        return self._read(self._signature[index])

    def __iter__(self) -> Iterator[Any]:
        return map(self._read, self._signature)

    def __len__(self) -> int:
        return len(self._signature)

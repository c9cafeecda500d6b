"""torch's symbols as our open sizes."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import sympy
import torch

from stridewise.compat import symbols
from stridewise.ir.types import Shape
from stridewise.layout import Layout
from stridewise.layout.symbolic import Size


class Symbols:
    """What each symbol stands for: an int, or an open size."""

    def __init__(self) -> None:
        self._values: dict[sympy.Symbol, Size] = {}

    def __call__(self, size: Any) -> Any:
        """The value of a symbolic number or an expression."""
        return size if type(size) is int else symbols.evaluated(symbols.expression_of(size), self._values)

    def layout(self, fake: torch.Tensor) -> Layout:
        return Layout(tuple(map(self, fake.shape)), tuple(map(self, fake.stride())))

    def bind(self, theirs: Iterable[Any], ours: Iterable[Size]) -> None:
        """Learn the symbols that are new. Each stands alone, or as a multiple plus a constant."""
        pairs = [(symbols.expression_of(a), b) for a, b in zip(theirs, ours, strict=True) if type(a) is not int]
        for expression, size in sorted(pairs, key=lambda pair: not pair[0].is_Symbol):
            if len(unknown := expression.free_symbols - self._values.keys()) == 1:
                (symbol,) = unknown
                first, second = (self(expression.subs(symbol, n)) for n in (0, 1))
                self._values[symbol] = (size - first) // (second - first)

    def equalities(self, theirs: Sequence[Sequence[Any]], ours: Sequence[Shape]) -> Iterator[Any]:
        """The conditions under which tensors of our shapes have theirs. None stands for any size."""
        pairs = [p for a, b in zip(theirs, ours, strict=True) for p in zip(a, b, strict=True) if p[0] is not None]
        self.bind([a for a, _ in pairs], [b for _, b in pairs])
        return (self(a) == b for a, b in pairs)

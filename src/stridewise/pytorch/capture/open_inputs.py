"""The sizes, strides and integers that a region is called with, as expressions of a few given sizes.

They follow capture's symbols, as far as one call bears those out: capture's strides are not always eager's. A program
works out what it expects for a call's given sizes, and takes only a call that has just that.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch.fx import Node

from stridewise.compat.symbols import bounds_of, evaluated, expression_of
from stridewise.layout import Layout
from stridewise.layout.space import LARGEST, Given
from stridewise.layout.symbolic import Size, holds
from stridewise.pytorch.eager_layout.common import rescaled
from stridewise.pytorch.eager_layout.deciding import ExactSpace
from stridewise.pytorch.lowering.table import fake


def flattened(tensors: Sequence[torch.Tensor], numbers: Sequence[Any]) -> list[Any]:
    """Each tensor's sizes and strides, and then the integers."""
    flat: list[Any] = []
    for x in tensors:
        flat += x.shape
        flat += x.stride()
    return flat + [number for number in numbers if type(number) is int]


class OpenInputs:
    """For the call whose `flattened` inputs are `example`. `nodes` are its tensors' and its integers'."""

    def __init__(self, nodes: Sequence[Node], example: Sequence[int]) -> None:
        tensors = [fake(node) for node in nodes if isinstance(fake(node), torch.Tensor)]
        captured = [*flattened(tensors, ()), *map(fake, nodes[len(tensors) :])]
        self._example = example
        self._expressions: list[Any] = [x if type(x) is int else expression_of(x) for x in captured]
        ends = itertools.accumulate(2 * x.ndim for x in tensors)
        self._tensors = [(end - 2 * x.ndim, end - x.ndim, end) for x, end in zip(tensors, ends, strict=True)]
        self.places: list[int] = []  # of the given sizes, among the flattened inputs
        given: list[Given] = []

        def note(place: int) -> int:
            size, expression = example[place], self._expressions[place]
            least, most = (2, LARGEST) if size > 0 else (-LARGEST, -1)
            low, high = (None, None) if type(expression) is int else bounds_of(captured[place])
            low, high = least if low is None else max(low, least), most if high is None else min(high, most)
            name = str(expression) if getattr(expression, "is_Symbol", False) else f"n{len(given)}"
            given.append(Given(name, size, *((low, high) if low <= size <= high else (least, most))))
            self.places.append(place)
            return size

        self._spelled(note)
        self.space = ExactSpace(given, [example[place] for place in self.places])

    def spelled(self, sizes: Sequence[Size]) -> list[Size]:
        """The flattened inputs, for these given sizes."""
        return self._spelled(dict(zip(self.places, sizes, strict=True)).__getitem__)

    def _spelled(self, give: Callable[[int], Size]) -> list[Size]:
        flat, values = list(self._example), dict[Any, Size]()

        def stated(place: int) -> Size:
            """0 and 1 are never open, since eager's strides and broadcasting turn on them."""
            actual, expression = self._example[place], self._expressions[place]
            size: Size = expression if type(expression) is int else values.get(expression)
            if size is None and cast(Any, expression).free_symbols <= values.keys():
                size = evaluated(expression, values)
            if actual in (0, 1) or getattr(size, "example", size) != actual:
                size = actual if actual in (0, 1) else give(place)
                if type(expression) is not int:
                    values.setdefault(expression, size)
            holds(size >= 2)
            return size

        strides = {place for _, middle, end in self._tensors for place in range(middle, end)}
        others = [place for place in range(len(flat)) if place not in strides]
        for place in sorted(others, key=lambda place: len(getattr(self._expressions[place], "args", ()))):
            flat[place] = stated(place)
        for start, middle, end in self._tensors:
            if any(type(expression) is not int for expression in self._expressions[start:end]):
                actual = Layout(self._example[start:middle], self._example[middle:end])
                flat[middle:end] = rescaled(actual, flat[start:middle], lambda dim: stated(middle + dim)).strides  # noqa: B023 (called at once)
        return flat

"""Operators that only move data."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np

from stridewise.errors import ShapeError
from stridewise.ir.arrays import Arrays
from stridewise.ir.ops.base import Op, is_channels_inner, ordered_like
from stridewise.ir.ops.views import Slice
from stridewise.ir.types import Shape, TensorType
from stridewise.layout import Layout
from stridewise.layout.symbolic import (
    must_equal,
    typical,
)


class _Shaped(Protocol):
    shape: Shape


Part = TypeVar("Part", bound=_Shaped)


@dataclass(frozen=True)
class Cat(Op):
    """Inputs of one dtype, joined along `dim`."""

    kind = "cat"
    dim: int

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        shapes = [tensor.shape for tensor in inputs]
        first, *others = (shape[: self.dim] + shape[self.dim + 1 :] for shape in shapes)
        if not all(must_equal(first, other) for other in others):
            raise ShapeError(f"cat: shapes {[list(shape) for shape in shapes]} may differ only in dimension {self.dim}")
        shape = (*shapes[0][: self.dim], sum(shape[self.dim] for shape in shapes), *shapes[0][self.dim + 1 :])
        return (TensorType(shape, inputs[0].dtype),)

    def preferred_layout(self, inputs: Sequence[Layout], shape: Shape) -> Layout:
        return ordered_like(next(filter(is_channels_inner, inputs), max(inputs, key=lambda x: typical(x.numel))), shape)

    def pieces(self, parts: Sequence[Part]) -> Iterator[tuple[Part, Slice]]:
        """Each input, with the slice of the result that it fills."""
        start = 0
        for part in parts:
            yield part, Slice(self.dim, start, part.shape[self.dim])
            start += part.shape[self.dim]

    def evaluate(self, *inputs: np.ndarray) -> Arrays:
        return [np.concatenate(inputs, self.dim)]


@dataclass(frozen=True)
class Pad(Op):
    """A border of `value`: (before, after) elements, none negative, in every dimension."""

    kind = "pad"
    padding: tuple[tuple[int, int], ...]
    value: float = 0.0

    def __eq__(self, other: object) -> bool:
        """As numbers, -0.0 would equal 0.0, and NaN not itself."""
        return isinstance(other, Pad) and (self.padding, repr(self.value)) == (other.padding, repr(other.value))

    def __hash__(self) -> int:
        return hash((self.padding, repr(self.value)))

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        (x,) = inputs
        return (TensorType(tuple(size + sum(pad) for size, pad in zip(x.shape, self.padding, strict=True)), x.dtype),)

    def preferred_layout(self, inputs: Sequence[Layout], shape: Shape) -> Layout:
        return ordered_like(inputs[0], shape)

    def evaluate(self, *inputs: np.ndarray) -> Arrays:
        return [np.pad(inputs[0], self.padding, constant_values=self.value)]

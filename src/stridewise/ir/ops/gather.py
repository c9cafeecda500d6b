"""Reading a table at indices that are data, and the gradient of that.

A table is [*sizes, *rest], with one tensor of indices for each of `sizes`. The indices and `rest` have one rank, and
broadcast together. With `wraps`, a negative index counts from the end. Any other outside the table is an error.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from stridewise import layout
from stridewise.errors import DTypeError, IndexRangeError
from stridewise.ir.arrays import FROM_NUMPY, NUMPY, Arrays
from stridewise.ir.ops.base import Op
from stridewise.ir.ops.reduce import neutral
from stridewise.ir.types import DType, Shape, TensorType
from stridewise.layout.symbolic import (
    has_elements,
    must,
)


def _positions(name: str, table: Shape, indices: Sequence[TensorType], *others: Shape) -> Shape:
    for index in indices:
        if index.dtype not in (DType.int64, DType.int32):
            raise DTypeError(f"{name}: expected int64 or int32 indices, but got {index.dtype}")
        assert len(index.shape) == len(table) - len(indices)
    shape = tuple(layout.broadcast_shapes(table[len(indices) :], *(index.shape for index in indices), *others))
    if not must(has_elements(table[: len(indices)]) >= has_elements(shape)):
        raise IndexRangeError(f"{name}: index out of range in self: the table is empty")
    return shape


def _places(name: str, table: Shape, indices: Arrays, wraps: bool) -> tuple[np.ndarray, ...]:
    """An array of indices for each dimension of the table."""
    for index, size in zip(indices, table, strict=False):
        if index.size and not -size * wraps <= int(index.min()) <= int(index.max()) < size:
            raise IndexRangeError(f"{name}: index out of range in self: an index is out of bounds for {size} entries")
    return (*indices, *np.indices(table[len(indices) :], sparse=True))


@dataclass(frozen=True)
class Gather(Op):
    """(table, *indices) → y, where y[p] = table[i[p], j[p], ..., p]."""

    kind = "gather"
    takes_epilogue = True
    wraps: bool = False

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        table, *indices = inputs
        return (TensorType(_positions("gather", table.shape, indices), table.dtype),)

    def evaluate(self, *inputs: np.ndarray) -> Arrays:
        table, *indices = inputs
        return [table[_places("gather", table.shape, indices, self.wraps)]]


@dataclass(frozen=True)
class Scatter(Op):
    """(y, *indices) → a table of `shape`: the reduction of each y[p] that is sent to [i[p], j[p], ..., p].

    An entry that gets none holds 0, 1, or the least or the greatest number. y is floating-point or int64.
    """

    kind = "scatter"
    shape: Shape
    wraps: bool = False
    how: Literal["sum", "prod", "max", "min"] = "sum"

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        y, *indices = inputs
        assert _positions("scatter", self.shape, indices, y.shape) == y.shape
        return (TensorType(self.shape, y.dtype),)

    def evaluate(self, *inputs: np.ndarray) -> Arrays:
        y, *indices = inputs
        dtype = FROM_NUMPY[y.dtype].accumulator
        table = np.full(self.shape, neutral(self.how, dtype), NUMPY[dtype])
        combine = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}[self.how]
        *places, terms = np.broadcast_arrays(*_places("scatter", self.shape, indices, self.wraps), y)
        combine.at(table, tuple(places), terms.astype(table.dtype))
        return [table]

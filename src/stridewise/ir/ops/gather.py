"""Reading a table at indices that are data, and the gradient of that.

A table is [*sizes, *rest], with one tensor of indices for each of `sizes`. The indices and `rest` have one rank, and
broadcast together. With `wraps`, a negative index counts from the end. Any other outside the table is an error.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from stridewise import layout
from stridewise.errors import DTypeError, IndexRangeError
from stridewise.ir.ops.base import Op
from stridewise.ir.types import DType, Shape, TensorType


def _positions(name: str, table: Shape, indices: Sequence[TensorType], *others: Shape) -> Shape:
    for index in indices:
        if index.dtype not in (DType.int64, DType.int32):
            raise DTypeError(f"{name}: expected int64 or int32 indices, but got {index.dtype}")
        assert len(index.shape) == len(table) - len(indices)
    shape = tuple(layout.broadcast_shapes(table[len(indices) :], *(index.shape for index in indices), *others))
    if 0 in table[: len(indices)] and 0 not in shape:
        raise IndexRangeError(f"{name}: index out of range in self: the table is empty")
    return shape


@dataclass(frozen=True)
class Gather(Op):
    """(table, *indices) → y, where y[p] = table[i[p], j[p], ..., p]."""

    kind = "gather"
    takes_epilogue = True
    wraps: bool = False

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        table, *indices = inputs
        return (TensorType(_positions("gather", table.shape, indices), table.dtype),)


@dataclass(frozen=True)
class Scatter(Op):
    """(y, *indices) → a table of `shape`: zeros, with each y[p] added at [i[p], j[p], ..., p]."""

    kind = "scatter"
    shape: Shape
    wraps: bool = False

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        y, *indices = inputs
        assert _positions("scatter", self.shape, indices, y.shape) == y.shape
        return (TensorType(self.shape, y.dtype),)


@dataclass(frozen=True)
class RunningSum(Op):
    """Each element plus those before it along `dim`. Models count positions with it."""

    kind = "running_sum"
    dim: int

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return inputs

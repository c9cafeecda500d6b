"""Sorting, the first few in order, and distinct values. NaN is the greatest number, and equal ones keep their order."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stridewise.errors import ShapeError
from stridewise.ir.arrays import Arrays
from stridewise.ir.builders import indexing
from stridewise.ir.builders.axes import wrap
from stridewise.ir.graph import Graph, Value
from stridewise.ir.ops.base import Op
from stridewise.ir.ops.selection.masks import COUNT, counted, padded
from stridewise.ir.types import DType, TensorType
from stridewise.layout.symbolic import Size, must


def ranks(x: np.ndarray) -> np.ndarray:
    """Integers in the order of the numbers."""
    return np.unique(x if x.dtype.kind in "biu" else x.astype(np.float64), return_inverse=True)[1].reshape(x.shape)


@dataclass(frozen=True)
class Sort(Op):
    """x → the first `count` of each line along `dim` once it is sorted, and where they were."""

    kind = "sort"
    dim: int
    count: int
    descending: bool = False

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        (x,) = inputs
        if not must((self.count >= 0) & (self.count <= x.shape[self.dim])):
            raise ShapeError(f"topk: k = {self.count} is out of range for dimension {self.dim} of {list(x.shape)}")
        shape = (*x.shape[: self.dim], self.count, *x.shape[self.dim + 1 :])
        return TensorType(shape, x.dtype), TensorType(shape, DType.int64)

    def evaluate(self, *inputs: np.ndarray) -> Arrays:
        (x,) = inputs
        order = np.argsort(-ranks(x) if self.descending else ranks(x), self.dim, kind="stable")
        order = order[(slice(None),) * self.dim + (slice(self.count),)]
        return [np.take_along_axis(x, order, self.dim), order]


@dataclass(frozen=True)
class Distinct(Op):
    """A matrix → for its groups of equal rows: the first row of each, each row's group, their sizes, and their count.

    Groups are in the order of their rows. Without `sorts`, only neighbours form a group.
    """

    kind = "distinct"
    sorts: bool = True
    joins_nan: bool = True

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return (*[TensorType(inputs[0].shape[:1], DType.int64)] * 3, COUNT)

    def evaluate(self, *inputs: np.ndarray) -> Arrays:
        (x,) = inputs
        keys, rows = ranks(x), len(x)
        order = np.lexsort(keys.T[::-1]) if self.sorts and x.size else np.arange(rows)
        seen = (keys if self.joins_nan else x)[order]
        opens = np.append(True, (seen[1:] != seen[:-1]).any(1))[:rows]
        groups = (opens.cumsum() - 1)[np.argsort(order)]
        return [padded(order[opens], rows), groups, padded(np.bincount(groups), rows), opens.sum()]


def sort(g: Graph, x: Value, dim: int, descending: bool = False, count: Size | None = None) -> tuple[Value, Value]:
    """The values and their positions: all of them, or the first `count`."""
    dim, lines = wrap(dim, x.ndim), g.reshape(x, x.shape or (1,))
    values, positions = g.add(Sort(dim, lines.shape[dim] if count is None else count, descending), lines)
    if x.ndim == 0 and values.numel:
        return g.reshape(values, ()), g.reshape(positions, ())
    return values, positions


class Unique(NamedTuple):
    values: Value
    firsts: Value  # where each first appears
    inverse: Value  # a vector that says which of them each element or slice is
    counts: Value


def unique(g: Graph, x: Value, dim: int | None, key: str, order: str = "value", joins_nan: bool = True) -> Unique:
    """The distinct elements, or slices along `dim`. `key` is that of `size_from`.

    They are ordered by "value" or by "appearance". With "runs", only equal neighbours are joined.
    """
    x, dim = (g.reshape(x, (x.numel,)), 0) if dim is None or not x.ndim else (x, wrap(dim, x.ndim))
    rows = g.permute(x, [dim, *(d for d in range(x.ndim) if d != dim)])
    rows = g.reshape(rows, (rows.shape[0], math.prod(rows.shape[1:])))
    firsts, inverse, counts, count = g.add(Distinct(order != "runs", joins_nan), rows)
    firsts = counted(g, firsts, count, key)
    counts = g.slice(counts, 0, 0, firsts.shape[0])
    if order == "appearance":
        firsts, groups = sort(g, firsts, 0)
        inverse, counts = indexing.take(g, sort(g, groups, 0)[1], 0, inverse), indexing.take(g, counts, 0, groups)
    return Unique(indexing.take(g, x, dim, firsts), firsts, inverse, counts)

"""Choosing by a mask. Each builder's `key` is that of `size_from`."""

import math
from dataclasses import dataclass

import numpy as np

from stridewise.errors import DimensionError
from stridewise.ir.arrays import Arrays
from stridewise.ir.builders import indexing
from stridewise.ir.builders.control import size_from
from stridewise.ir.graph import Graph, Value
from stridewise.ir.ops import Cat
from stridewise.ir.ops.base import Op
from stridewise.ir.ops.integers import quotient, rest
from stridewise.ir.types import DType, TensorType
from stridewise.layout.space import LARGEST
from stridewise.layout.symbolic import minimum, must_equal, typical

COUNT = TensorType((), DType.int64)  # how many rows of an operator's results hold anything


def padded(found: np.ndarray, rows: int) -> np.ndarray:
    """What lies past the count is never read, and kernels leave it unwritten."""
    return np.concatenate([found, np.zeros((rows - len(found), *found.shape[1:]), found.dtype)])


def counted(g: Graph, found: Value, count: Value, key: str) -> Value:
    """The first `count` rows."""
    most = found.shape[0]
    if found.is_empty:
        return found
    return g.slice(found, 0, 0, size_from(g, count, key, max(typical(most) // 2, 2), 0, minimum(most, LARGEST)))


@dataclass(frozen=True)
class NonZero(Op):
    """A vector → the positions of what is not zero, and their count."""

    kind = "nonzero"

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return TensorType(inputs[0].shape, DType.int64), COUNT

    def evaluate(self, *inputs: np.ndarray) -> Arrays:
        found = np.flatnonzero(inputs[0])
        return [padded(found, inputs[0].size), np.array(found.size)]


def flat_positions(g: Graph, x: Value, key: str) -> Value:
    """Of the elements that are not zero, counted row by row."""
    found, count = g.add(NonZero(), g.reshape(x, (x.numel,)))
    return counted(g, found, count, key)


def coordinates(g: Graph, x: Value, key: str) -> list[Value]:
    """Of the elements that are not zero: a vector for each dimension."""
    flat = flat_positions(g, x, key)

    def along(dim: int) -> Value:
        outer = g.map(quotient, flat, math.prod(x.shape[dim + 1 :])) if dim < x.ndim - 1 else flat
        return g.map(rest, outer, x.shape[dim]) if dim else outer

    return list(map(along, range(x.ndim))) or [flat]


def nonzero(g: Graph, x: Value, key: str, dim: int = 1) -> Value:
    """The `coordinates`, stacked along `dim` of a matrix."""
    vectors = coordinates(g, x, key)
    parts = [g.reshape(vector, (*vector.shape, 1) if dim else (1, *vector.shape)) for vector in vectors]
    return g.apply(Cat(dim), *parts) if x.ndim > 1 else g.slice(parts[0], dim, 0, x.ndim)


def check_mask(x: Value, dim: int, mask: Value) -> None:
    if not must_equal(mask.shape, x.shape[dim : dim + mask.ndim]):
        raise DimensionError(f"index: mask {list(mask.shape)} does not match input {list(x.shape)} at dimension {dim}")


def masked(g: Graph, x: Value, mask: Value, key: str, dim: int = 0) -> Value:
    """x[mask], where the mask starts at `dim`."""
    check_mask(x, dim, mask)
    flat = g.reshape(x, (*x.shape[:dim], mask.numel, *x.shape[dim + mask.ndim :]))
    return indexing.take(g, flat, dim, flat_positions(g, mask, key))

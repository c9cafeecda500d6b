"""Assigning at indices that are data. `ir/builders/scatter.py` has its builders."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stridewise.errors import DTypeError, IndexRangeError
from stridewise.ir.arrays import Arrays
from stridewise.ir.ops.base import Op, ordered_like
from stridewise.ir.types import DType, Shape, TensorType
from stridewise.layout import Layout
from stridewise.layout.symbolic import has_elements, must


@dataclass(frozen=True)
class Put(Op):
    """(x, updates, *indices) → a copy of x that has taken the updates, row by row. Indices have the updates' shape.

    Each tensor of indices gives the position along one of `dims`. `along` has, for each dimension of the updates, the
    dimension of x that it runs along, or None. `how` is "replace", "sum", "prod", "max", "min" or "mean", which rounds
    integers down. An element that gets an update counts among the terms only with `include_self`.
    """

    kind = "put"
    dims: tuple[int, ...]
    along: tuple[int | None, ...]
    wraps: bool = False
    how: str = "replace"
    include_self: bool = True

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        x, updates, *indices = inputs
        if updates.dtype is not x.dtype:
            raise DTypeError(
                f"scatter: the input is {x.dtype} but the source is {updates.dtype}; they must be the same"
            )
        if other := next((index.dtype for index in indices if index.dtype not in (DType.int64, DType.int32)), None):
            raise DTypeError(f"scatter: expected int64 or int32 indices, but got {other}")
        if not must(has_elements(x.shape[dim] for dim in self.dims) >= has_elements(updates.shape)):
            raise IndexRangeError("scatter: index out of range in self: the table is empty")
        return (x,)

    def preferred_layout(self, inputs: Sequence[Layout], shape: Shape) -> Layout:
        return ordered_like(inputs[0], shape)

    def evaluate(self, *inputs: np.ndarray) -> Arrays:
        x, updates, *indices = inputs
        if not updates.size:
            return [x]
        for index, size in zip(indices, (x.shape[dim] for dim in self.dims), strict=True):
            if not -size * self.wraps <= int(index.min()) <= int(index.max()) < size:
                raise IndexRangeError(f"scatter: index out of range in self: one is out of bounds for {size} entries")
        places = dict(zip((*self.along, *self.dims), (*np.indices(updates.shape), *indices), strict=True))
        at = np.ravel_multi_index([places[dim] for dim in range(x.ndim)], x.shape, "wrap").ravel()
        is_real = x.dtype.kind not in "biu"
        y, terms = (a.astype(np.float64 if is_real else np.int64).ravel() for a in (x, updates))
        counts = np.bincount(at, minlength=y.size) + self.include_self
        if self.how == "replace" or not self.include_self:
            lasts = at.size - 1 - np.unique(at[::-1], return_index=True)[1]
            y[at[lasts]] = terms[lasts]
            at, terms = np.delete(at, lasts), np.delete(terms, lasts)
        if self.how != "replace":
            {"prod": np.multiply, "max": np.maximum, "min": np.minimum}.get(self.how, np.add).at(y, at, terms)
        if self.how == "mean":
            y = y / counts.clip(1) if is_real else y // counts.clip(1)
        return [y.reshape(x.shape)]

"""Operators that move no data."""

import math
from dataclasses import dataclass

import numpy as np

from stridewise import layout
from stridewise.errors import ShapeError
from stridewise.ir.arrays import Arrays
from stridewise.ir.ops.base import Op
from stridewise.ir.types import Shape, TensorType
from stridewise.layout import Layout
from stridewise.layout.symbolic import must


@dataclass(frozen=True)
class View(Op):
    def view(self, source: Layout) -> tuple[Layout, int] | None:
        """The result's layout and its offset in elements, or None if the source must be copied first."""
        raise NotImplementedError

    def source_layout(self, shape: Shape) -> Layout:
        """A layout of the source for which `view` succeeds."""
        return layout.contiguous(shape)

    def inverse(self, shape: Shape) -> "View | None":
        """The view that leads back to a source of this shape, if each element appears exactly once."""
        return None

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        viewed = self.view(self.source_layout(inputs[0].shape))
        assert viewed is not None
        return (TensorType(viewed[0].shape, inputs[0].dtype),)


@dataclass(frozen=True)
class Permute(View):
    kind = "permute"
    dims: tuple[int, ...]

    def view(self, source: Layout) -> tuple[Layout, int]:
        return layout.permute(source, self.dims), 0

    def inverse(self, shape: Shape) -> View:
        return Permute(tuple(self.dims.index(dim) for dim in range(len(shape))))

    def evaluate(self, *inputs: np.ndarray) -> Arrays:
        return [inputs[0].transpose(self.dims)]


@dataclass(frozen=True)
class Reshape(View):
    kind = "reshape"
    shape: Shape

    def view(self, source: Layout) -> tuple[Layout, int] | None:
        viewed = layout.try_view(source, self.shape)
        return None if viewed is None else (viewed, 0)

    def inverse(self, shape: Shape) -> View:
        return Reshape(shape)

    def evaluate(self, *inputs: np.ndarray) -> Arrays:
        return [inputs[0].reshape(self.shape)]


@dataclass(frozen=True)
class Expand(View):
    kind = "expand"
    shape: Shape

    def view(self, source: Layout) -> tuple[Layout, int]:
        return layout.expand(source, self.shape), 0

    def evaluate(self, *inputs: np.ndarray) -> Arrays:
        return [np.broadcast_to(inputs[0], self.shape)]


@dataclass(frozen=True)
class Slice(View):
    """`count` elements along `dim`, from `start`, `step` apart."""

    kind = "slice"
    dim: int
    start: int
    count: int
    step: int = 1

    def view(self, source: Layout) -> tuple[Layout, int]:
        shape, strides = list(source.shape), list(source.strides)
        last = self.start + (self.count - 1) * self.step
        if not must((self.count == 0) | (self.start >= 0) & (self.start <= last) & (last < shape[self.dim])):
            raise ShapeError(f"slice: {self} lies outside shape {shape}")
        offset = self.start * strides[self.dim]
        shape[self.dim], strides[self.dim] = self.count, strides[self.dim] * self.step
        return Layout(tuple(shape), tuple(strides)), offset

    def evaluate(self, *inputs: np.ndarray) -> Arrays:
        taken = slice(self.start, self.start + self.count * self.step, self.step)
        return [inputs[0][(slice(None),) * self.dim + (taken,)]]


@dataclass(frozen=True)
class AsStrided(View):
    """`result` and `offset` address the memory that the source has in the dense layout `source`."""

    kind = "as_strided"
    source: Layout
    result: Layout
    offset: int

    def source_layout(self, shape: Shape) -> Layout:
        return self.source

    def view(self, source: Layout) -> tuple[Layout, int] | None:
        reach = sum((size - 1) * stride for size, stride in zip(self.result.shape, self.result.strides, strict=True))
        if self.result.numel and not 0 <= self.offset <= self.offset + reach < math.prod(source.shape):
            raise ShapeError(f"as_strided: {self.result} at offset {self.offset} lies outside {self.source}")
        return (self.result, self.offset) if layout.canonical(source).is_same(layout.canonical(self.source)) else None

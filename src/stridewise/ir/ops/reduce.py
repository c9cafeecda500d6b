"""Reductions and normalisation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from stridewise.ir.arrays import Arrays
from stridewise.ir.ops.base import Op, Pointwise, ordered_like
from stridewise.ir.types import FLOATS, DType, Shape, TensorType
from stridewise.layout import Layout
from stridewise.layout.symbolic import typical


def neutral(how: str, dtype: DType) -> float:
    """The reduction of no terms, in a floating-point type or in int64."""
    least, greatest = (-math.inf, math.inf) if dtype in FLOATS else (-(1 << 63), (1 << 63) - 1)
    return {"sum": 0, "prod": 1, "max": least, "min": greatest}[how]


@dataclass(frozen=True)
class Reduce(Op):
    """Each result of a pointwise `prologue`, reduced over `dims`, which stay as dimensions of size 1."""

    kind = "reduce"
    how: Literal["sum", "mean", "prod", "max", "min"]
    dims: tuple[int, ...]
    prologue: Pointwise

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return tuple(
            TensorType(tuple(1 if dim in self.dims else size for dim, size in enumerate(shape)), dtype)
            for shape, dtype in self.prologue.infer(*inputs)
        )

    def preferred_layout(self, inputs: Sequence[Layout], shape: Shape) -> Layout:
        largest = max(inputs, key=lambda source: (source.ndim, typical(source.numel)))
        return ordered_like(largest, shape)

    def evaluate(self, *inputs: np.ndarray) -> Arrays:
        return [getattr(np, self.how)(terms, self.dims, keepdims=True) for terms in self.prologue.evaluate(*inputs)]


@dataclass(frozen=True)
class Normalize(Op):
    """(x - mean) / sqrt(variance + eps) over the last dimension; with `statistics`, the mean and that factor too."""

    kind = "layer_norm"
    takes_epilogue = True
    eps: float
    statistics: bool = False

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        (x,) = inputs
        statistic = TensorType((*x.shape[:-1], 1), x.dtype.accumulator)
        return (x, statistic, statistic) if self.statistics else (x,)

    def first_only(self) -> Op:
        return replace(self, statistics=False)


@dataclass(frozen=True)
class Softmax(Op):
    """Of float32, over the last dimension. The builders write it in parts, which `ir/passes/softmax.py` joins."""

    kind = "softmax"
    takes_epilogue = True

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return inputs

    def evaluate(self, *inputs: np.ndarray) -> Arrays:
        powers = np.exp(inputs[0] - inputs[0].max(-1, keepdims=True, initial=-np.inf))
        return [powers / powers.sum(-1, keepdims=True)]

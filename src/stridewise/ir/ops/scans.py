"""Cumulative sums."""

from dataclasses import dataclass

import numpy as np

from stridewise.ir.arrays import Arrays
from stridewise.ir.builders.axes import wrap
from stridewise.ir.graph import Graph, Value
from stridewise.ir.ops.base import Op
from stridewise.ir.types import TensorType


@dataclass(frozen=True)
class RunningSum(Op):
    """Each element plus those before it along `dim`. Models count positions with it."""

    kind = "running_sum"
    dim: int

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return inputs

    def evaluate(self, *inputs: np.ndarray) -> Arrays:
        (x,) = inputs
        return [x.cumsum(self.dim, np.int64 if x.dtype.kind in "biu" else np.float64)]


def cumsum(g: Graph, x: Value, dim: int) -> Value:
    return g.reshape(g.apply(RunningSum(wrap(dim, x.ndim)), g.reshape(x, x.shape or (1,))), x.shape)

"""Numbers that follow from sizes alone."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from stridewise.ir.arrays import Arrays
from stridewise.ir.ops.base import Op
from stridewise.ir.types import DType, TensorType
from stridewise.layout.symbolic import pinned


@dataclass(frozen=True)
class Count(Op):
    """A 0-D start → [start, start + 1, ...], `size` long."""

    kind = "count"
    size: int

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return (TensorType((self.size,), inputs[0].dtype),)

    def evaluate(self, *inputs: np.ndarray) -> Arrays:
        return [inputs[0] + np.arange(self.size)]


@dataclass(frozen=True)
class Number(Op):
    """Nothing → an open size, or a float that follows from one, as a 0-D tensor. `Graph.literal` makes it."""

    kind = "number"
    value: Any
    dtype: DType

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return (TensorType((), self.dtype),)

    def evaluate(self, *inputs: np.ndarray) -> Arrays:
        return [np.array(pinned(self.value))]

"""Consecutive numbers."""

from dataclasses import dataclass

import numpy as np

from stridewise.ir.arrays import Arrays
from stridewise.ir.ops.base import Op
from stridewise.ir.types import TensorType


@dataclass(frozen=True)
class Count(Op):
    """A 0-D start → [start, start + 1, ...], `size` long."""

    kind = "count"
    size: int

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return (TensorType((self.size,), inputs[0].dtype),)

    def evaluate(self, *inputs: np.ndarray) -> Arrays:
        return [inputs[0] + np.arange(self.size)]

"""Dtypes and tensor types, without torch."""

import enum
import math
from typing import NamedTuple


class DType(enum.StrEnum):
    """Named as in torch."""

    float64 = "float64"
    float32 = "float32"
    float16 = "float16"
    bfloat16 = "bfloat16"
    int64 = "int64"
    int32 = "int32"
    int16 = "int16"
    int8 = "int8"
    uint8 = "uint8"
    bool = "bool"

    def __repr__(self) -> str:
        return self.value

    @property
    def size(self) -> int:
        return _SIZES[self]

    @property
    def accumulator(self) -> "DType":
        """The type that arithmetic on this one is done in."""
        if self in (DType.int64, DType.int32):
            return DType.int64
        return self if self is DType.float64 else DType.float32


FLOATS = frozenset({DType.float64, DType.float32, DType.float16, DType.bfloat16})
HALVES = frozenset({DType.float16, DType.bfloat16})
_SIZES = dict(zip(DType, (8, 4, 2, 2, 8, 4, 2, 1, 1, 1), strict=True))
Shape = tuple[int, ...]


class TensorType(NamedTuple):
    shape: Shape
    dtype: DType

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

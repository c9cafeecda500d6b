"""The one copy of the weights that all of a file's programs read."""

import itertools
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from stridewise.ir.types import DType
from stridewise.saved.embedded import reading
from stridewise.saved.format import Tensor

_SPELLINGS = dict(zip(DType, "F64 F32 F16 BF16 I64 I32 I16 I8 U8 BOOL".split(), strict=True))  # noqa: SIM905


@dataclass(eq=False)
class Weight:
    dtype: DType
    shape: tuple[int, ...]  # in the order of its strides
    data: np.ndarray  # bytes
    sums: np.ndarray
    offset: int = 0  # from the start of the file's tensors


class Weights:
    def __init__(self) -> None:
        self._by_content: dict[Hashable, Weight] = {}

    def add(self, array: np.ndarray, dtype: DType) -> Weight:
        """`array` is dense, in any order of dimensions."""
        assert array.itemsize == dtype.size, (array.dtype, dtype)
        in_memory = array.transpose(sorted(range(array.ndim), key=lambda dim: -array.strides[dim]))
        data = in_memory.reshape(-1).view(np.uint8)
        sums = reading.checksums(data)
        return self._by_content.setdefault(
            (dtype, len(data), sums.tobytes()), Weight(dtype, in_memory.shape, data, sums)
        )

    def lay_out(self) -> dict[str, Tensor]:
        """Give each its offset. The container allows no gaps, so the widest types go first, which aligns them all."""
        weights = sorted(self._by_content.values(), key=lambda weight: -weight.dtype.size)
        starts = itertools.accumulate((len(weight.data) for weight in weights), initial=0)
        for weight, start in zip(weights, starts, strict=False):
            weight.offset = start
        return {f"weight.{n}": Tensor(_SPELLINGS[w.dtype], w.shape, w.data) for n, w in enumerate(weights)}

"""Buffers with lifetimes, packed into one block of memory."""

import math
import mmap
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from stridewise.errors import AllocationError
from stridewise.ir.types import DType

ALIGNMENT = 64
_WORTH_TRYING = 4 << 30  # bytes


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def check_allocatable(shape: tuple[int, ...], dtype: DType) -> None:
    """Refuse a CPU tensor that could never exist, before planning for it takes time and memory of its own."""
    if (size := math.prod(shape) * dtype.size) >= _WORTH_TRYING:
        try:
            mmap.mmap(-1, size, access=mmap.ACCESS_COPY).close()  # no page is touched
        except (OSError, OverflowError):
            raise AllocationError(
                f"cannot allocate a {dtype} tensor of shape {list(shape)}, which takes {size:,} bytes"
            ) from None


class Lifetime(NamedTuple):
    size: int
    first: int
    last: int


def pack(buffers: Mapping[Hashable, Lifetime]) -> tuple[dict[Hashable, int], int]:
    """Offsets such that buffers alive at the same time don't overlap, and the total size. Largest first, first fit."""
    offsets: dict[Hashable, int] = {}
    taken: list[tuple[int, int, int, int]] = []
    for key, (size, first, last) in sorted(buffers.items(), key=lambda item: -item[1].size):
        offset = 0
        for start, stop in sorted((start, stop) for start, stop, born, dies in taken if born <= last and first <= dies):
            if offset + size <= start:
                break
            offset = max(offset, stop)
        offsets[key] = offset
        taken.append((offset, offset + aligned(size), first, last))
    return offsets, max((stop for _, stop, _, _ in taken), default=0)

"""Buffers with lifetimes, packed into one block of memory."""

import math
import mmap
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from stridewise.errors import AllocationError
from stridewise.ir.types import DType
from stridewise.layout.symbolic import is_open, maximum, typical

ALIGNMENT = 64
_WORTH_TRYING = 4 << 30  # bytes


def aligned(size: int) -> int:
    return (size + (ALIGNMENT - 1)) // ALIGNMENT * ALIGNMENT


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
    if any(is_open(life.size) for life in buffers.values()):
        return _packed_in_order(buffers)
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


def _packed_in_order(buffers: Mapping[Hashable, Lifetime]) -> tuple[dict[Hashable, int], int]:
    """For open sizes. Buffers keep their order at the typical ones, each just above those alive with it."""
    usual, _ = pack({key: life._replace(size=max(typical(life.size), 0)) for key, life in buffers.items()})
    offsets: dict[Hashable, int] = {}
    stacked: list[tuple[int, int, int, int]] = []  # first and last step, end, and a bit for each buffer below
    covered = 0
    for key in sorted(buffers, key=lambda key: (usual[key], typical(buffers[key].size) > 0)):
        (size, first, last), below, ends = buffers[key], 0, []
        for index in reversed(range(len(stacked))):
            born, dies, end, under = stacked[index]
            if born <= last and first <= dies and not below >> index & 1:
                ends.append(end)
                below |= under | 1 << index
        offsets[key] = offset = maximum(0, 0, *dict.fromkeys(ends))
        stacked.append((first, last, offset + aligned(maximum(size, 0)), below))
        covered |= below
    tops = (end for index, (_, _, end, _) in enumerate(stacked) if not covered >> index & 1)
    return offsets, maximum(0, 0, *dict.fromkeys(tops))

"""Buffers with lifetimes, packed into one block of memory."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

ALIGNMENT = 64


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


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

"""The kernels that bring weights and literals into memory.

Weights are read, not mapped: a file that is cut while it is mapped kills the process. Each block is checked while it is
still in the cache, and its place is reused once the weight has been packed.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from stridewise.codegen import I64, Address, Int, Kernel
from stridewise.native.arena import ALIGNMENT
from stridewise.saved.format import Status

BLOCK, HUGE_PAGE, _PAGE = 128 << 10, 2 << 20, 4 << 10  # bytes
DESCRIPTOR, START, STATUS = range(3)  # the words of a source: a file, where its tensors start, and what went wrong
_LANES = ALIGNMENT // I64.size
_GAMMA, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


def _mixed(word: Any, key: Any) -> Any:
    """SplitMix64's output function, on a word and a key for its place. It is one-to-one, so one changed word shows."""
    x = word + key
    x = (x ^ x >> 30) * _FIRST
    x = (x ^ x >> 27) * _SECOND
    return x ^ x >> 31


def checksums(data: np.ndarray) -> np.ndarray:
    """For each block of these bytes, the sum of its mixed 64-bit words. The last line is filled up with zeros."""
    keys = np.arange(1, 1 + BLOCK // I64.size, dtype=np.uint64) * _GAMMA
    blocks = (data[start : start + BLOCK].tobytes() for start in range(0, len(data), BLOCK))
    words = (np.frombuffer(block + bytes(-len(block) % ALIGNMENT), np.uint64) for block in blocks)
    return np.array([_mixed(block, keys[: len(block)]).sum() for block in words], np.uint64)


class ReadArguments(NamedTuple):
    source: Address
    destination: Address  # with room up to a whole line
    sums: Address
    offset: Int
    size: Int


@dataclass(frozen=True)
class Read:
    """An item is a block of one weight."""

    def emit(self, k: Kernel) -> None:
        a = k.read(ReadArguments)
        source, first = a.source.cast(I64), k.item * BLOCK
        block, size = a.destination + first, k.min(a.size - first, BLOCK)
        words, count = block.cast(I64), (size + (ALIGNMENT - 1)) // ALIGNMENT * _LANES
        (words + (count - _LANES)).store(k.constant(0, I64, _LANES))
        done, got = k.var(0), k.var(1)
        with k.forever() as leave_if:
            leave_if((done.value >= size) | (got.value <= 0))
            offset = (source + START).load() + a.offset + first + done.value
            place = (block + done.value).address
            got.value = k.call("pread", I64, (source + DESCRIPTOR).load(), place, size - done.value, offset)
            done.value += got.value
        total, keys = k.var(k.constant(0, I64, _LANES)), k.var((k.iota(I64, _LANES) + 1) * _GAMMA)
        with k.loop(0, count, _LANES) as index:
            total.value += _mixed((words + index).load(_LANES), keys.value)
            keys.value += _LANES * _GAMMA
        with k.when((got.value <= 0) | total.value.sum().ne((a.sums.cast(I64) + k.item).load())):
            (source + STATUS).store(k.select(got.value < 0, int(Status.UNREADABLE), int(Status.DAMAGED)))


class TouchArguments(NamedTuple):
    destination: Address
    size: Int


@dataclass(frozen=True)
class Touch:
    """An item faults in one huge page. Threads that met the same one while packing would each clear a copy of it."""

    def emit(self, k: Kernel) -> None:
        a, first = k.read(TouchArguments), k.item * HUGE_PAGE
        with k.loop(first, k.min(first + HUGE_PAGE, a.size), _PAGE) as place:
            (a.destination + place).store(0)


class LiteralArguments(NamedTuple):
    destination: Address  # with room for a whole word
    bits: Int


@dataclass(frozen=True)
class Literal:
    def emit(self, k: Kernel) -> None:
        a = k.read(LiteralArguments)
        a.destination.cast(I64).store(a.bits)

"""Two native ways to tell that memory has not changed: a list of words, and checksums of whole ranges."""

import ctypes
import functools
import itertools
import os
from array import array
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from stridewise.codegen import I32, I64, U8, Function, Kernel, Pointer, Value, compile_kernel, host_target
from stridewise.codegen.compiler import Generator
from stridewise.codegen.loader import caller
from stridewise.runtime.openmp import OpenMP
from stridewise.runtime.page_writes import PAGE, Range, Tracker

_PIECE, _BLOCK = 16 << 10, 64  # bytes
_BYTES_PER_THREAD = 128 << 10  # fewer would not pay for waking it
_AHEAD = 96  # words
_FIRST_LINES = 8  # of a piece, fetched ahead: the processor would take that long to see a stream
_PIECES_AHEAD = 4
_CLAIM = 8  # pieces that a thread takes at once
_LEAST_TRACKED = 32 << 10  # bytes; fewer are read sooner than asked about
_PATIENCE = 64  # the most full reads between two attempts at tracking
_KEYS = np.frombuffer(os.urandom(_PIECE + _BLOCK), np.int64)
_KEYS_ADDRESS = _KEYS.ctypes.data
_NEXT, _STOP, _PIECES, _KEY, _STORE, _DIFFERS = range(6)  # the words of one call of `_Sum`


def _compiled(kernel: Generator) -> Function:
    target = host_target()
    assert target is not None
    return compile_kernel(kernel, (), target)


@dataclass(frozen=True)
class _Compare:
    """Sets the scratch's first word if every word is as expected. Reads nothing past the first that is not.

    The arguments are two counts, then a pair for each word: where it is, and its value. The places of the first lot
    are offsets from `item`, and the others are addresses.
    """

    def emit(self, k: Kernel) -> None:
        relative, total, pairs = k.arguments.load(), (k.arguments + 1).load(), k.arguments + 2
        done = k.var(0)
        with k.forever() as leave_if:
            leave_if(done.value >= total)
            pair = pairs + 2 * done.value
            (pair + 2 * _AHEAD).load_pointer(U8).prefetch()  # a model has run since, so nearly every word is cold
            word = pair.load_pointer(U8) + k.select(done.value < relative, k.item, 0)
            leave_if(word.cast(I64).load().ne((pair + 1).load()))
            done.value += 1
        k.scratch(I64).store(done.value.eq(total))


class Words:
    """Words of memory, each with the value that it should hold. `offsets` count from the start of an object."""

    def __init__(self, offsets: Mapping[int, int], addresses: Mapping[int, int]) -> None:
        self._table = array("q", [len(offsets), len(offsets) + len(addresses)])
        self._table.extend(itertools.chain(*offsets.items(), *addresses.items()))
        self._table.extend([0] * 2 * _AHEAD)
        self._address, self._code = self._table.buffer_info()[0], _compiled(_Compare())
        self._compare = caller(self._code.address, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p, holds_gil=True)

    def agree(self, base: object = None) -> bool:
        same = array("q", [0])
        self._compare(self._address, base, same.buffer_info()[0])
        return same[0] == 1


def _checksum(k: Kernel, start: Pointer, size: Value, keys: Pointer) -> Value:
    """UMAC's NH: the sum of (a + key) * (b + key) over pairs of 32-bit words, with other keys at each position.

    Any one change, be it a swap or a flip of signs, goes unseen for one choice of keys in 2^32.
    """
    lanes = _BLOCK // I32.size

    def products(offset: Any, key: Any) -> Value:
        keyed = ((start + offset).cast(I32).load(lanes) + (keys + key).cast(I32).load(lanes)).bitcast(I64)
        return (keyed & 0xFFFFFFFF) * (keyed >> 32)

    total = k.var(0)
    with k.when(size >= _BLOCK):
        sums = k.var(products(size - _BLOCK, _PIECE))  # the last block, which may overlap the one before
        with k.loop(0, size - _BLOCK, _BLOCK) as offset:
            sums.value += products(offset, offset)
        total.value = sums.value.sum()
    with k.when(size < _BLOCK), k.loop(size) as offset:
        total.value += (start + offset).load().to(I64) * (keys.cast(I64) + offset).load()
    return total.value


@dataclass(frozen=True)
class _Sum:
    """Stores or compares the sums of pieces `_NEXT` to `_STOP`, on any number of threads.

    A piece is three words: its address, its size and its sum.
    """

    def emit(self, k: Kernel) -> None:
        call = k.arguments
        stop, pieces, keys = (call + _STOP).load(), (call + _PIECES).load_pointer(I64), (call + _KEY).load_pointer(U8)
        with k.forever() as leave_if:
            first = (call + _NEXT).atomic_add(_CLAIM)
            leave_if((first >= stop) | (call + _DIFFERS).atomic_load().ne(0))
            with k.loop(first, k.min(first + _CLAIM, stop)) as index:
                piece = pieces + 3 * index
                following = (pieces + 3 * k.min(index + _PIECES_AHEAD, stop - 1)).load_pointer(U8)
                for line in range(_FIRST_LINES):
                    (following + line * _BLOCK).prefetch(2)
                found = _checksum(k, piece.load_pointer(U8), (piece + 1).load(), keys)
                with k.when((call + _STORE).load().ne(0)):
                    (piece + 2).store(found)
                with k.when((piece + 2).load().ne(found)):
                    (call + _DIFFERS).store(1)


@functools.cache
def _summer() -> Function:
    return _compiled(_Sum())


class _Pieces:
    """Rows for `_Sum`. NumPy is asked about them only once, since its code is cold after a model has run."""

    def __init__(self, rows: np.ndarray) -> None:
        self.rows, self._size = rows, int(rows[:, 1].sum())
        self._call = 0, len(rows), rows.ctypes.data, _KEYS_ADDRESS

    def agree(self, store: bool = False) -> bool:
        """Whether they still have their sums."""
        if not self._size:
            return True
        call = array("q", (*self._call, store, 0))
        threads = max(1, min(self._size // _BYTES_PER_THREAD, torch.get_num_threads()))
        OpenMP().run_on_threads(_summer().address, call.buffer_info()[0], threads)
        return not call[_DIFFERS]


def _whole_pages(start: int, size: int) -> Range | None:
    """A page that a range shares with its neighbours would show their writes too."""
    first, end = -(-start // PAGE) * PAGE, (start + size) // PAGE * PAGE
    return (first, end) if end - first >= _LEAST_TRACKED else None


def _cut(start: int, size: int) -> np.ndarray:
    """Pieces, each of which lies within the range's `_whole_pages` or outside them."""
    bounds = [start, *(_whole_pages(start, size) or ()), start + size]
    cuts = np.concatenate([*(np.arange(*part, _PIECE) for part in itertools.pairwise(bounds)), bounds[-1:]])
    return np.stack([cuts[:-1], np.diff(cuts), np.zeros_like(cuts[1:])], axis=1)


class Checksums:
    """Ranges of memory, each an address and a size, as they are now. It takes 24 bytes for each 16 KiB.

    `trackable(index)` says whether the system may be asked about a range, in place of reading it.
    """

    def __init__(self, ranges: Sequence[tuple[int, int]], trackable: Callable[[int], bool] = lambda _: True) -> None:
        parts = [_cut(*each) for each in ranges]
        self._ranges, self._trackable = ranges, trackable
        self._all = _Pieces(np.concatenate(parts))
        self._parts = np.split(self._all.rows, list(itertools.accumulate(map(len, parts[:-1]))))
        self._all.agree(store=True)
        self.digests = [part[:, 2].tobytes() for part in self._parts]
        self._pages = [_whole_pages(*each) for each in ranges]
        self._tracker = Tracker([pages for index, pages in enumerate(self._pages) if pages and trackable(index)])
        self._rest, self._reads = self._all, 0

    def agree(self) -> bool:
        rest = self._rest
        if self._tracker.is_clean() and rest is self._rest:
            return rest.agree()
        if not self._all.agree():
            return False
        # A write to a tracked page costs a fault. So memory is tracked once it has stood still, and ever more seldom
        # if it is written all the same.
        self._reads += 1
        if self._reads.bit_count() == 1 or self._reads % _PATIENCE == 0:
            return self._tracker.start(self._confirm)
        return True

    def _confirm(self, tracked: Collection[Range]) -> bool:
        """All is read once more, for what was written before the tracking began."""
        parts = [
            part[(part[:, 0] < pages[0]) | (part[:, 0] >= pages[1])]
            if pages and pages in tracked and self._trackable(index)
            else part
            for index, (part, pages) in enumerate(zip(self._parts, self._pages, strict=True))
        ]
        self._rest = _Pieces(np.concatenate(parts))
        return not tracked or self._all.agree()

    def copy_agrees(self, index: int, address: int) -> bool:
        """Whether the copy of a range that lies at `address` holds what the range held."""
        return _Pieces(self._parts[index] + (address - self._ranges[index][0], 0, 0)).agree()

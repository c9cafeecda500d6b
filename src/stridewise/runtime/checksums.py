"""Two native ways to tell that memory has not changed: a list of words, and checksums of whole ranges."""

import ctypes
import hashlib
import itertools
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from stridewise.codegen import I32, I64, U8, Function, Kernel, Pointer, Value, compile_kernel, host_target
from stridewise.codegen.compiler import Generator
from stridewise.runtime.openmp import OpenMP

TURNS = 100  # calls of `Checksums.next_slice_agrees` that cover everything
_PIECE, _BLOCK = 16 << 10, 64  # bytes
_BYTES_PER_THREAD = 512 << 10  # fewer would not pay for waking it
_AHEAD = 96  # words
_FIRST_LINES = 8  # of a piece, fetched ahead: the processor would take that long to see a stream
_PIECES_AHEAD = 4
_CLAIM = 8  # pieces that a thread takes at once
_KEYS = np.frombuffer(hashlib.shake_128(b"stridewise").digest(_PIECE + _BLOCK), np.int64)
_NEXT, _STOP, _PIECES, _KEY, _STORE, _DIFFERS = range(6)  # the words of one call of `_Sum`
_CompareCall = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)  # keeps the GIL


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
    """Words of memory, and what they hold now. `offsets` count from the start of the object `base`."""

    def __init__(self, base: object, offsets: Sequence[int], addresses: Sequence[int]) -> None:
        read = ctypes.c_int64.from_address
        self._table = array("q", [len(offsets), len(offsets) + len(addresses)])
        for start, places in ((id(base), offsets), (0, addresses)):
            self._table.extend([word for place in places for word in (place, read(start + place).value)])
        self._table.extend([0] * 2 * _AHEAD)
        self._address, self._code = self._table.buffer_info()[0], _compiled(_Compare())
        self._compare = _CompareCall(self._code.address)

    def agree(self, base: object) -> bool:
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
            leave_if(first >= stop)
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


class Checksums:
    """Ranges of memory, each an address and a size, as they are now. It takes 24 bytes for each 16 KiB.

    The first `always` ranges are compared together. The others are compared in `TURNS` slices.
    """

    def __init__(self, ranges: Sequence[tuple[int, int]], always: int) -> None:
        pieces = array("q")
        ends = [0]
        for start, size in ranges:
            for offset in range(0, size, _PIECE):
                pieces.extend((start + offset, min(_PIECE, size - offset), 0))
            ends.append(len(pieces) // 3)
        self._pieces, self._code, self._pool = pieces, _compiled(_Sum()), OpenMP()
        self._addresses = pieces.buffer_info()[0], _KEYS.ctypes.data
        cuts = [ends[always] + (ends[-1] - ends[always]) * turn // TURNS for turn in range(TURNS + 1)]
        self._slices = itertools.cycle([self._part(*cut) for cut in itertools.pairwise(cuts)])
        self._all, self._first = self._part(0, ends[-1]), self._part(0, ends[always])
        self._agree(*self._all, store=True)
        self.digests = [pieces[3 * first + 2 : 3 * stop : 3].tobytes() for first, stop in itertools.pairwise(ends)]

    def _part(self, first: int, stop: int) -> tuple[int, int, int]:
        """Some pieces, and the most threads that they pay for."""
        return first, stop, sum(self._pieces[3 * first + 1 : 3 * stop : 3]) // _BYTES_PER_THREAD

    def _agree(self, first: int, stop: int, most: int, store: bool = False) -> bool:
        if first == stop:
            return True
        call = array("q", (first, stop, *self._addresses, store, 0))
        threads = min(most, torch.get_num_threads()) if most > 1 else 1
        self._pool.run_on_threads(self._code.address, call.buffer_info()[0], threads)
        return not call[_DIFFERS]

    def all_agree(self) -> bool:
        return self._agree(*self._all)

    def first_agree(self) -> bool:
        return self._agree(*self._first)

    def next_slice_agrees(self) -> bool:
        return self._agree(*next(self._slices))

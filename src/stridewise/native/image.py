"""A linked program as data, and the runner that gives it code, threads and memory."""

from __future__ import annotations

import ctypes
import itertools
import struct
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stridewise.errors import ArgumentError, DivisionError, FormatError, IndexRangeError
from stridewise.native import driver
from stridewise.native.arena import ALIGNMENT, aligned
from stridewise.native.pool import Pool

WORD = 8  # bytes
_VERSION = 1  # of `Image.to_bytes`, and of the table that the driver reads
_HEAD = struct.Struct("<3q")


class Faults(NamedTuple):
    """What kernels met in one call. Each field is a word of the table, so a new kind goes at the end."""

    non_finite: int = 0  # an infinity or a NaN that the algorithm would misplace
    bad_index: int = 0  # an index out of range, which the kernel has clamped
    zero_divisor: int = 0  # in a division of integers
    assertion: int = 0  # the number, from 1, of a saved model's first assertion that has failed

    def raise_errors(self) -> None:
        """Raise for the faults that are the caller's mistake, and that no other plan would avoid."""
        if self.bad_index:
            raise IndexRangeError(
                "index out of range in self: an index of embedding, index_select, gather or x[...] "
                "lies outside its table"
            )
        if self.zero_divisor:
            raise DivisionError("ZeroDivisionError: an integer is divided by zero")


NO_FAULTS = Faults()
_FAULTS_END = driver.FAULTS + len(NO_FAULTS)
assert _FAULTS_END <= driver.HEADER


@dataclass(frozen=True)
class Image:
    """Launches with no address, tensor or thread count in them.

    A word that is a pointer holds an offset, and a relocation names the slot whose address is added to it. The slots
    are the kernels, the tables, the driver's table itself, and then the bases that each call is given.
    """

    kernels: tuple[str, ...]  # symbols, the driver's first
    tables: tuple[bytes, ...]  # read-only data
    words: bytes  # the driver's table, up to its counters
    relocations: tuple[tuple[int, int], ...]  # (word, slot)
    scratch: int  # bytes for each thread, outside the arena

    def bind(self, functions: Sequence[int], pool: Pool, threads: int, owner: object = None) -> Bound:
        """`functions` are the addresses of `kernels`. The result keeps `owner` alive, which may hold their code."""
        return Bound(self, functions, pool, threads, owner)

    def to_bytes(self) -> bytes:
        """Little-endian int64s: the version, `scratch`, the number of parts and the size of each. Then the parts."""
        pairs = array("q", itertools.chain.from_iterable(self.relocations))
        parts = [" ".join(self.kernels).encode(), self.words, pairs.tobytes(), *self.tables]
        return b"".join([_HEAD.pack(_VERSION, self.scratch, len(parts)), array("q", map(len, parts)), *parts])

    @staticmethod
    def from_bytes(data: bytes) -> Image:
        """Only the framing is checked. An image says what code to run on what memory, so trust it as code."""
        try:
            version, scratch, count = _HEAD.unpack_from(data)
            if version != _VERSION:
                raise FormatError(f"the program has format version {version}, and this release reads {_VERSION}")
            sizes = struct.unpack_from(f"<{count}q", data, _HEAD.size)
            ends = list(itertools.accumulate(sizes, initial=_HEAD.size + WORD * count))
            if count < 3 or min(sizes) < 0 or ends[-1] != len(data):
                raise FormatError(f"the program is damaged: its parts do not add up to its {len(data)} bytes")
            symbols, words, pairs, *tables = (bytes(data[start:stop]) for start, stop in itertools.pairwise(ends))
            relocations = tuple(struct.iter_unpack("<2q", pairs))
            return Image(tuple(symbols.decode().split()), tuple(tables), words, relocations, scratch)
        except (struct.error, UnicodeDecodeError) as error:
            raise FormatError(f"the program is damaged: {error}") from None


def _aligned_copy(data: bytes, size: int) -> tuple[memoryview, int]:
    """`size` bytes at the start of a cache line, `data` and then zeros; and their address."""
    memory = array("B", bytes(size + ALIGNMENT))
    address = memory.buffer_info()[0]
    view = memoryview(memory)[aligned(address) - address :][:size]
    view[: len(data)] = data
    return view, aligned(address)


class Bound:
    """An image, ready to run. Each call borrows a table for the driver, so calls may overlap.

    Nothing here uses NumPy: after a model has run, each of its calls takes tens of microseconds to fetch its code.
    """

    def __init__(self, image: Image, functions: Sequence[int], pool: Pool, threads: int, owner: object) -> None:
        if len(functions) != len(image.kernels) or threads < 1:
            raise ArgumentError(
                f"an image of {len(image.kernels)} kernels cannot be bound to {len(functions)} on {threads} threads"
            )
        self._driver, self._pool, self._owner = functions[0], pool, owner
        self._prepare = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(self._driver)  # too short to give up the GIL for
        self._words = words = array("q", image.words)
        self._lines = range(driver.HEADER, driver.HEADER + words[driver.LAUNCHES] * driver.LINE, driver.LINE)
        shares = (min(words[line + driver.ITEMS], words[line + driver.MOST_THREADS] or threads) for line in self._lines)
        self.threads = max(1, min(threads, max(shares, default=1)))
        self.scratch_size = self.threads * image.scratch

        self._tables = [_aligned_copy(table, len(table)) for table in image.tables]
        fixed = [*functions, *(address for _, address in self._tables)]
        self._inward: list[int] = []  # the words that point into the driver's table
        moving: list[int] = []
        for word, slot in image.relocations:
            if slot < len(fixed):
                words[word] += fixed[slot]
            elif slot == len(fixed):
                self._inward.append(word)
            else:
                moving += word, slot - len(fixed) - 1, words[word]
        self._relocations = array("q", [len(moving) // 3, *moving])
        self._bases = max(moving[1::3], default=-1) + 1

        words[driver.THREADS], words[driver.SCRATCH_SIZE] = self.threads, image.scratch
        words[driver.RELOCATIONS] = self._relocations.buffer_info()[0]
        words[driver.COUNTERS] = aligned(WORD * len(words)) // WORD
        words[driver.COUNTER_STRIDE] = aligned(WORD * len(self._lines)) // WORD
        self._idle: list[tuple[memoryview, int]] = []

    def _new_table(self) -> tuple[memoryview, int]:
        size = self._words[driver.COUNTERS] + self.threads * self._words[driver.COUNTER_STRIDE]
        memory, address = _aligned_copy(self._words.tobytes(), WORD * size)
        table = memory.cast("q")
        for word in self._inward:
            table[word] += address
        return table, address

    def run(self, bases: array[int], scratch: int, seconds: list[float] | None = None) -> Faults:
        """Run every launch, and add their times to `seconds`. Returns `NO_FAULTS` itself if all went well.

        `bases` are int64 addresses. `scratch` is the address of `scratch_size` bytes, at the start of a cache line.
        """
        start, count = bases.buffer_info()
        if count < self._bases:
            raise ArgumentError(f"the image takes {self._bases} base addresses, and was given {count}")
        try:
            table, address = idle = self._idle.pop()
        except IndexError:
            table, address = idle = self._new_table()
        table[driver.TICKET], table[driver.BASES] = driver.PREPARE, start
        table[driver.SCRATCH], table[driver.TIMED] = scratch, seconds is not None
        self._prepare(address)
        self._pool.run_on_threads(self._driver, address, self.threads)
        if seconds is not None:  # a launch of no items has no new stamp
            stamps = [table[driver.STARTED], *(table[line + driver.FINISHED] for line in self._lines)]
            seconds += [(stop - begin) / 1e9 for begin, stop in itertools.pairwise(itertools.accumulate(stamps, max))]
        found = table[driver.FAULTS : _FAULTS_END]
        faults = Faults(*found) if any(found) else NO_FAULTS
        self._idle.append(idle)
        return faults

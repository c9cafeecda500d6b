"""A linked program as data, and the runner that gives it code, threads and memory."""

from __future__ import annotations

import ctypes
import itertools
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stridewise.codegen.loader import caller
from stridewise.errors import ArgumentError, DivisionError, IndexRangeError
from stridewise.native import driver, sizing
from stridewise.native.arena import ALIGNMENT, aligned
from stridewise.native.pool import Pool

WORD = 8  # bytes


class Faults(NamedTuple):
    """What kernels met in one call. Each field is a word of the table, so a new kind goes at the end."""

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
    """Launches with no address, tensor or thread count in them: the driver's table, and what it refers to."""

    kernels: tuple[str, ...]  # symbols, the driver's first
    tables: tuple[bytes, ...]  # read-only data
    words: bytes  # up to the counters
    offsets: tuple[tuple[int, int], ...]  # each word that is an offset into a kernel or a table, and into which
    bases: int  # how many a call must give

    def placed(self, places: Sequence[int]) -> array[int]:
        """The words, once the kernels and then the tables lie at these distances from the driver's `ORIGIN`."""
        words = array("q", self.words)
        for word, which in self.offsets:
            words[word] += places[which]
        return words


def _aligned_copy(data: bytes, size: int) -> tuple[memoryview, int]:
    """`size` bytes at the start of a cache line, `data` and then zeros; and their address."""
    memory = array("B", bytes(size + ALIGNMENT))
    address = memory.buffer_info()[0]
    view = memoryview(memory)[aligned(address) - address :][:size]
    view[: len(data)] = data
    return view, aligned(address)


Table = tuple[memoryview, int]  # a copy of an image's words with room for its counters, and its address


class Sized(NamedTuple):
    table: Table
    arena_size: int
    scratch_size: int
    results: list[int]  # the sizes that `link` was asked to report


class Bound:
    """An image with its code and threads. Each call borrows a table for the driver, so calls may overlap.

    Nothing here uses NumPy: after a model has run, each of its calls takes tens of microseconds to fetch its code.
    """

    def __init__(self, image: Image, functions: Sequence[int], pool: Pool, threads: int, owner: object = None) -> None:
        """`functions` are the addresses of the image's kernels. It keeps `owner` alive, which may hold their code."""
        if len(functions) != len(image.kernels) or threads < 1:
            raise ArgumentError(
                f"an image of {len(image.kernels)} kernels cannot be bound to {len(functions)} on {threads} threads"
            )
        self._driver, self._pool, self._threads, self._owner, self._bases = (
            functions[0],
            pool,
            threads,
            owner,
            image.bases,
        )
        self._alone = caller(self._driver, ctypes.c_void_p, holds_gil=True)  # too short to give up the GIL for
        self._tables = [_aligned_copy(table, len(table)) for table in image.tables]
        self._words = words = image.placed([*functions, *(address for _, address in self._tables)])
        self._lines = range(driver.HEADER, driver.HEADER + words[driver.LAUNCHES] * driver.LINE, driver.LINE)
        self.threads = min(threads, words[driver.USEFUL_THREADS])
        self.scratch_size = self.threads * words[driver.SCRATCH_SIZE]
        self._idle: list[Table] = []

    def _borrow(self) -> Table:
        try:
            return self._idle.pop()
        except IndexError:
            size = self._words[driver.COUNTERS] + self._threads * self._words[driver.COUNTER_STRIDE]
            memory, address = _aligned_copy(self._words.tobytes(), WORD * size)
            return memory.cast("q"), address

    def sized(self, given: array[int]) -> Sized | None:
        """A table for a call of these open sizes, which `run` takes back. None if a guard refuses them."""
        table, address = borrowed = self._borrow()
        start, count = given.buffer_info()
        if count != table[table[driver.GIVEN]]:
            raise ArgumentError(f"the image takes {table[table[driver.GIVEN]]} sizes, and was given {count}")
        table[driver.TICKET], table[driver.BASES] = driver.RESIZE, start
        self._alone(address)
        if table[driver.VERDICT] != sizing.HOLDS:
            self._idle.append(borrowed)
            return None
        first = table[driver.RESULTS] + 1
        scratch = min(self._threads, table[driver.USEFUL_THREADS]) * table[driver.SCRATCH_SIZE]
        return Sized(borrowed, table[driver.ARENA_SIZE], scratch, table[first : first + table[first - 1]].tolist())

    def give_back(self, sized: Sized) -> None:
        """For a table that will not run."""
        self._idle.append(sized.table)

    def run(
        self, bases: array[int], scratch: int, seconds: list[float] | None = None, sized: Sized | None = None
    ) -> Faults:
        """Run every launch, and add their times to `seconds`. Returns `NO_FAULTS` itself if all went well.

        `bases` are int64 addresses. `scratch` is the address of `scratch_size` bytes, at the start of a cache line.
        An image with open sizes must be `sized`.
        """
        start, count = bases.buffer_info()
        if count < self._bases:
            raise ArgumentError(f"the image takes {self._bases} base addresses, and was given {count}")
        table, address = borrowed = sized.table if sized else self._borrow()
        table[driver.TICKET], table[driver.BASES] = driver.PREPARE, start
        table[driver.SCRATCH], table[driver.TIMED] = scratch, seconds is not None
        table[driver.THREADS] = threads = min(self._threads, table[driver.USEFUL_THREADS])
        self._alone(address)
        self._pool.run_on_threads(self._driver, address, threads)
        if seconds is not None:  # a launch of no items has no new stamp
            stamps = [table[driver.STARTED], *(table[line + driver.FINISHED] for line in self._lines)]
            seconds += [(stop - begin) / 1e9 for begin, stop in itertools.pairwise(itertools.accumulate(stamps, max))]
        found = table[driver.FAULTS : _FAULTS_END]
        faults = Faults(*found) if any(found) else NO_FAULTS
        self._idle.append(borrowed)
        return faults

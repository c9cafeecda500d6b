"""The native loop that every thread runs over a table of launches.

The table is int64 words: a header, one line per launch, then arguments and counters. Each thread first takes the
items of its own share, so that it meets the rows it wrote in the launch before, and then helps the others. A launch
is over when all its items are done, not when all threads have come by, so any number of threads will do.

The first thread to arrive adds the call's base addresses to the table, and lets the others start by clearing `BASES`.
"""

from collections.abc import Callable
from dataclasses import dataclass

from stridewise.codegen import I32, I64, U8, Kernel, Pointer, Value
from stridewise.codegen.kernel import VOID

LINE = 8  # words in a cache line
LAUNCHES, SHARES, TICKET, TIMED, STATUS, STARTED, BASES, RELOCATIONS = range(LINE)  # the header
FUNCTION, ARGUMENTS, ITEMS, COUNTERS, SCRATCH, SCRATCH_SIZE, DONE, FINISHED = range(LINE)  # a launch's line
_SPINS = 2000  # before giving the core away, which matters when there are more threads than cores
_CLOCK_MONOTONIC = 1


def _stamp(k: Kernel, table: Pointer, word: Pointer) -> None:
    with k.when((table + TIMED).load().ne(0)):
        now = k.stack(I64, 2)
        k.call("clock_gettime", I32, k.constant(_CLOCK_MONOTONIC, I32), now.address)
        word.store(now.load() * 10**9 + (now + 1).load())


def _relocate(k: Kernel, table: Pointer) -> None:
    """The relocations are a count, then pairs of a word of the table and the base to add to it."""
    bases, relocations = (table + BASES).load_pointer(I64), (table + RELOCATIONS).load_pointer(I64)
    with k.loop(relocations.load()) as index:
        pair = relocations + 2 * index + 1
        word = table + pair.load()
        word.store(word.load() + (bases + (pair + 1).load()).load())
    (table + BASES).atomic_add(0 - (table + BASES).load())


def _wait(k: Kernel, is_over: Callable[[], Value]) -> None:
    spins = k.var(0)
    with k.forever() as leave_if:
        leave_if(is_over())
        k.pause()
        spins.value += 1
        with k.when(spins.value > _SPINS):
            k.call("sched_yield", I32)


@dataclass(frozen=True)
class Driver:
    def emit(self, k: Kernel) -> None:
        table = k.arguments
        me, shares = (table + TICKET).atomic_add(1), (table + SHARES).load()
        with k.when(me.eq(0)):
            _stamp(k, table, table + STARTED)
            _relocate(k, table)
        _wait(k, lambda: (table + BASES).atomic_load().eq(0))
        with k.loop((table + LAUNCHES).load()) as index:
            line = table + (index + 1) * LINE
            items = (line + ITEMS).load()
            function, arguments = (line + FUNCTION).load_pointer(U8), table + (line + ARGUMENTS).load()
            scratch = (line + SCRATCH).load_pointer(U8) + me * (line + SCRATCH_SIZE).load()
            counters = table + (line + COUNTERS).load()
            mine = k.var(0)
            with k.loop(shares) as turn:
                share = (me + turn) % shares
                first, stop = items * share // shares, items * (share + 1) // shares
                with k.forever() as leave_if:
                    item = first + (counters + share * LINE).atomic_add(1)
                    leave_if(item >= stop)
                    k.call(function, VOID, arguments.address, item, scratch.address)
                    mine.value += 1
            with k.when(mine.value > 0):
                with k.when(((line + DONE).atomic_add(mine.value) + mine.value).eq(items)):
                    _stamp(k, table, line + FINISHED)
            _wait(k, lambda: (line + DONE).atomic_load() >= items)

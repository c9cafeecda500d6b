"""The native loop that every thread runs over a table of launches.

The table is int64 words: the header, a line for each launch, what those refer to, then the counters. It serves one call
at a time, in up to three passes:

1. With `TICKET` at `RESIZE`, the caller alone works out all that follows from the sizes at `BASES`, unless they are
   those of the call before, and leaves a `VERDICT`. A program with no open size needs no such pass.
2. With `TICKET` at `PREPARE`, the caller alone clears what the last call left, points the arguments at this call's
   memory, and notes its floating-point mode.
3. The threads run the launches, each in that mode, so that a result does not depend on which of them flush subnormals.

A launch is cut into a share for each thread, but into no more than its `ITEMS` or its `MOST_THREADS`. A thread first
takes the items of its own share, so that it meets the rows it wrote in the launch before, and then helps the others. A
launch is over when all its items are done, not when all threads have come by, so any number up to `THREADS` will do.
"""

from collections.abc import Callable
from dataclasses import dataclass

from stridewise.codegen import I32, I64, U8, Kernel, Pointer, Value
from stridewise.codegen.kernel import VOID
from stridewise.native import sizing

LINE = 8  # words in a cache line
# The header has four lines. The caller writes the first: BASES points at the base addresses, SCRATCH at SCRATCH_SIZE
# bytes for each of THREADS, and ORIGIN at the code.
TICKET, BASES, SCRATCH, TIMED, THREADS, ORIGIN, STARTED, FLOAT_MODE = range(LINE)
PREPARE, RESIZE = -1, -2
# RELOCATIONS is the word of a count, and then triples: a word of the table, a base, and an offset from it.
# Share s counts the items of launch n at word COUNTERS + s * COUNTER_STRIDE + n, in cache lines of its own.
LAUNCHES, RELOCATIONS, COUNTERS, COUNTER_STRIDE, SCRATCH_SIZE, ARENA_SIZE, USEFUL_THREADS = range(LINE, LINE + 7)
CODE_BASE, TABLE_BASE = -1, -2  # two bases that the driver knows itself
# SIZING is the first word of the instructions. GIVEN and RESULTS are each the word of a count, and then so many sizes.
SIZING, GIVEN, RESULTS, VERDICT, ENTROPY = range(2 * LINE, 2 * LINE + 5)
FAULTS = 3 * LINE  # a word for each kind, which kernels set
HEADER = 4 * LINE
FUNCTION, ARGUMENTS, ITEMS, DONE, FINISHED, MOST_THREADS = range(6)  # a launch's line; MOST_THREADS is 0 for any

_SPINS = 2000  # before giving the core away, which matters when there are more threads than cores
_CLOCK_MONOTONIC = 1


def _line(table: Pointer, launch: Value) -> Pointer:
    return table + HEADER + launch * LINE


def _counter(table: Pointer, share: Value, launch: Value) -> Pointer:
    return table + (table + COUNTERS).load() + share * (table + COUNTER_STRIDE).load() + launch


def _stamp(k: Kernel, table: Pointer, word: Pointer) -> None:
    with k.when((table + TIMED).load().ne(0)):
        now = k.stack(I64, 2)
        k.call("clock_gettime", I32, k.constant(_CLOCK_MONOTONIC, I32), now.address)
        word.store(now.load() * 10**9 + (now + 1).load())


def _prepare(k: Kernel, table: Pointer) -> None:
    blank = k.constant(0, I64, LINE)
    (table + FAULTS).store(blank)
    with k.loop((table + LAUNCHES).load()) as launch:
        (_line(table, launch) + DONE).store(0)
    counters = table + (table + COUNTERS).load()
    with k.loop(0, (table + THREADS).load() * (table + COUNTER_STRIDE).load(), LINE) as word:
        (counters + word).store(blank)
    bases, relocations = (table + BASES).load_pointer(I64), table + (table + RELOCATIONS).load()
    origin, itself = (table + ORIGIN).load(), table.address.convert("ptrtoint", I64)
    with k.loop(relocations.load()) as index:
        word, base, offset = ((relocations + 3 * index + field).load() for field in (1, 2, 3))
        own = k.select(base.eq(CODE_BASE), origin, itself)
        (table + word).store(k.select(base < 0, own, (bases + k.max(base, 0)).load()) + offset)


def _resize(k: Kernel, table: Pointer) -> None:
    sizes, given, differences = (table + BASES).load_pointer(I64), table + (table + GIVEN).load(), k.var(0)
    with k.loop(given.load()) as index:
        size = (sizes + index).load()
        differences.value |= size ^ (given + 1 + index).load()
        (given + 1 + index).store(size)
    with k.when(differences.value.ne(0)):
        (table + VERDICT).store(sizing.run(k, table, (table + SIZING).load()))


def _float_mode(k: Kernel) -> Value:
    if not k.target.machine.is_x86:
        return k.call("llvm.aarch64.get.fpcr", I64)
    word = k.stack(I32, 1)
    k.call("llvm.x86.sse.stmxcsr", VOID, word.address)
    return word.load().to(I64)


def _set_float_mode(k: Kernel, mode: Value) -> None:
    if not k.target.machine.is_x86:
        k.call("llvm.aarch64.set.fpcr", VOID, mode)
        return
    word = k.stack(I32, 1)
    word.store(mode)
    k.call("llvm.x86.sse.ldmxcsr", VOID, word.address)


def _wait(k: Kernel, is_over: Callable[[], Value], patient: bool = True) -> None:
    """Spin, and then yield the core until it is over; or if not `patient`, give up instead of yielding."""
    spins = k.var(0)
    with k.forever() as leave_if:
        leave_if(is_over())
        k.pause()
        spins.value += 1
        if patient:
            with k.when(spins.value > _SPINS):
                k.call("sched_yield", I32)
        else:
            leave_if(spins.value > _SPINS)


def _launch(k: Kernel, table: Pointer, launch: Value, me: Value, scratch: Pointer) -> None:
    line = _line(table, launch)
    function, arguments = (line + FUNCTION).load_pointer(U8), table + (line + ARGUMENTS).load()
    items, most = (line + ITEMS).load(), (line + MOST_THREADS).load()
    shares = k.min(k.min((table + THREADS).load(), items), k.select(most > 0, most, items))

    def is_over() -> Value:
        return (line + DONE).atomic_load() >= items

    with k.when(me >= shares):  # without a share, it would only race the owners, unless one of them has stalled
        _wait(k, is_over, patient=False)
    turn = k.var(0)
    with k.forever() as leave_launch_if:
        leave_launch_if((turn.value >= shares) | is_over())
        share = (me + turn.value) % shares
        first, stop = items * share // shares, items * (share + 1) // shares
        counter, mine = _counter(table, share, launch), k.var(0)
        with k.forever() as leave_if:
            leave_if(first + counter.atomic_load() >= stop)  # a read leaves the line in every core's cache
            item = first + counter.atomic_add(1)
            leave_if(item >= stop)
            k.call(function, VOID, arguments.address, item, scratch.address)
            mine.value += 1
        with k.when(mine.value > 0):
            with k.when(((line + DONE).atomic_add(mine.value) + mine.value).eq(items)):
                _stamp(k, table, line + FINISHED)
        turn.value += 1
    _wait(k, is_over)


@dataclass(frozen=True)
class Driver:
    def emit(self, k: Kernel) -> None:
        table = k.arguments
        me = (table + TICKET).atomic_add(1)
        own_mode = _float_mode(k)
        with k.when(me.eq(PREPARE)):
            _stamp(k, table, table + STARTED)
            _prepare(k, table)
            (table + FLOAT_MODE).store(own_mode)
        with k.when(me.eq(RESIZE)):
            _resize(k, table)
        with k.when(me >= 0):
            _set_float_mode(k, (table + FLOAT_MODE).load())
            scratch = (table + SCRATCH).load_pointer(U8) + me * (table + SCRATCH_SIZE).load()
            with k.loop((table + LAUNCHES).load()) as launch:
                _launch(k, table, launch, me, scratch)
            _set_float_mode(k, own_mode)

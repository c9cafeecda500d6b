"""Creates, runs and destroys a model. docs/reference/saved-format.md fixes the entry points; all else may change.

It follows the records that `library` lays out, in which a pointer is an offset from `ORIGIN`. It takes no lock that a
fork could leave held: idle workspaces and the spare weights are each handed over by one atomic exchange.
"""

from stridewise.codegen import I32, I64, Value
from stridewise.codegen.routine import Routine, Words
from stridewise.native import driver, pool
from stridewise.native.arena import ALIGNMENT
from stridewise.native.image import Faults
from stridewise.saved.embedded import processor, reading
from stridewise.saved.embedded.reading import HUGE_PAGE
from stridewise.saved.format import MAX_PORTS, STATUS_BITS, Status

ORIGIN, ROOT = "origin", "root"  # symbols
SEAL = "seal"  # in a C object, `format.seal_of` the file that was written with it


class Base:
    """The addresses that an image's pointers start from. The inputs and then the outputs follow these."""

    CODE, TABLE, ARENA, KEPT, SPARE, SOURCE, PORTS = range(7)


# The records. A list is a count and then its items. ROOM is bytes of workspace, and each thread adds ROOM_EACH.
class Root:
    TARGETS, INPUTS, OUTPUTS, BATCHED = range(4)


class Build:
    """What one target runs. A pack is an image that fills so many bytes with constants; the spare one may be 0."""

    ROOM, ROOM_EACH, FEATURES, PROGRAMS, PACK, KEPT_SIZE, SPARE_PACK, SPARE_SIZE = range(8)


class Program:
    """One set of shapes: its pieces, the largest first, and the bytes of one sample of each input and output."""

    PIECES, SAMPLE_SIZES = range(2)


class Piece:
    """The spare image does without Winograd, and repeats a call that has met an infinity or a NaN."""

    BATCH, IMAGE, SPARE_IMAGE = range(3)


class Table:
    """An image, as its driver's table. A workspace holds a line that names it, a copy, counters, scratch, the arena."""

    ROOM, ROOM_EACH, DRIVER, WORDS, WORDS_SIZE, RELOCATIONS, MOST_THREADS = range(7)


_BUILD, _THREADS, _DESCRIPTOR, _START, _KEPT, _SPARE = range(6)  # a model
_IDLE, _MOST_IDLE = 8, 64
_POOL = _IDLE + _MOST_IDLE
_MODEL_SIZE = I64.size * (_POOL + pool.SIZE)

_LARGEST_PAGE = 64 << 10
_READ_WRITE, _PRIVATE_ANONYMOUS, _MADV_HUGEPAGE, _O_CLOEXEC = 3, 0x22, 14, 0x80000
_FAULT = {name: driver.FAULTS + index for index, name in enumerate(Faults._fields)}
OK, ARGUMENT, UNREADABLE, DAMAGED, NO_TARGET, NO_MEMORY, BAD_INDEX, ZERO_DIVISOR, ASSERTION = map(int, Status)


def _follow(k: Routine, offset: Value) -> Words:
    return Words(k.address_of(ORIGIN) + offset)


def _root(k: Routine) -> Words:
    return Words(k.address_of(ROOT))


def _rounded(size: Value, unit: int) -> Value:
    return (size + (unit - 1)) & -unit


def _allocate(k: Routine, size: Value) -> None:
    """Returns zeroed memory, or 0. On huge pages it is faulted in several times sooner, and spares the TLB."""
    size = _rounded(size + 1, _LARGEST_PAGE)
    mapped = k.c_long("mmap", 0, size + HUGE_PAGE, _READ_WRITE, _PRIVATE_ANONYMOUS, -1, 0)
    k.give(0, when=mapped.eq(-1))
    start = _rounded(mapped + 1, HUGE_PAGE)
    k.c_int("munmap", mapped, start - mapped)
    with k.when(start < mapped + HUGE_PAGE):
        k.c_int("munmap", start + size, mapped + HUGE_PAGE - start)
    k.c_int("madvise", start, size, _MADV_HUGEPAGE)
    k.give(start)


def _release(k: Routine, address: Value, size: Value) -> None:
    with k.when(address.ne(0)):
        k.c_int("munmap", address, _rounded(size + 1, _LARGEST_PAGE))


def _room(model: Words, record: Words) -> Value:
    return record[Build.ROOM] + model[_THREADS] * record[Build.ROOM_EACH]


def _status_of(k: Routine, table: Words) -> Value:
    """Of an image that has run. An assertion comes first, since it may be there to guard an index or a divisor."""
    status = k.select(table[_FAULT["zero_divisor"]].ne(0), ZERO_DIVISOR, OK)
    status = k.select(table[_FAULT["bad_index"]].ne(0), BAD_INDEX, status)
    failed = table[_FAULT["assertion"]]
    return k.select(failed.ne(0), (failed - 1) << STATUS_BITS | ASSERTION, status)


def _launch(k: Routine, handle: Value, offset: Value, addresses: Value, workspace: Value, timed: Value) -> None:
    """Run an image, and return its table."""
    model, image, bases = Words(handle), _follow(k, offset), Words(addresses)
    table, threads = Words(workspace + ALIGNMENT), k.min(model[_THREADS], image[Table.MOST_THREADS])
    with k.when(Words(workspace)[0].ne(offset)):
        Words(workspace)[0] = offset
        k.c_long("memcpy", table, _follow(k, image[Table.WORDS]), image[Table.WORDS_SIZE])
        table[driver.THREADS], table[driver.RELOCATIONS] = threads, _follow(k, image[Table.RELOCATIONS]).address
    scratch = (table + table[driver.COUNTERS] + threads * table[driver.COUNTER_STRIDE]).address
    bases[Base.CODE], bases[Base.TABLE] = k.address_of(ORIGIN), table.address
    bases[Base.ARENA] = scratch + threads * table[driver.SCRATCH_SIZE]
    table[driver.TICKET], table[driver.BASES] = driver.PREPARE, addresses
    table[driver.SCRATCH], table[driver.TIMED] = scratch, timed
    function = _follow(k, image[Table.DRIVER]).address
    k.invoke(function, table)
    k.invoke(pool.run_on_threads, model + _POOL, function, table, threads)
    k.give(table.address)


def _pack(k: Routine, handle: Value, spare: Value) -> None:
    """Read the weights, and make the main or the spare constants of them. Returns a status."""
    model, bases, source = Words(handle), k.local(Base.PORTS), k.local(3)
    build = Words(model[_BUILD]) + spare * (Build.SPARE_PACK - Build.PACK)
    size, room = build[Build.KEPT_SIZE], _room(model, _follow(k, build[Build.PACK]))
    kept, workspace = k.invoke(_allocate, size), k.invoke(_allocate, room)
    source[reading.DESCRIPTOR], source[reading.START] = model[_DESCRIPTOR], model[_START]
    source[reading.STATUS] = NO_MEMORY
    with k.when(kept.ne(0) & workspace.ne(0)):
        source[reading.STATUS] = OK
        bases[Base.KEPT], bases[Base.SOURCE] = model[_KEPT], source.address
        bases[Base.KEPT + spare] = kept
        table = Words(k.invoke(_launch, model, build[Build.PACK], bases, workspace, 0))
        with k.when(source[reading.STATUS].eq(OK)):
            source[reading.STATUS] = _status_of(k, table)
    k.invoke(_release, workspace, room)
    with k.when(source[reading.STATUS].eq(OK)):
        k.give(OK, when=model.replace(_KEPT + spare, 0, kept))  # or another call has been quicker
    k.invoke(_release, kept, size)
    k.give(source[reading.STATUS])


def usable(k: Routine) -> None:
    """Returns a bit for each target that this processor can run."""
    targets, present, found = _follow(k, _root(k)[Root.TARGETS]), k.invoke(processor.features), k.var(0)
    with k.loop(targets[0]) as index:
        missing = _follow(k, targets[1 + index])[Build.FEATURES] & ~present
        found.value |= missing.eq(0).to(I64) << index
    k.give(found.value)


def start(k: Routine, descriptor: Value, offset: Value, target: Value, threads: Value, result: Value) -> None:
    """Make a model of a usable target, from the tensors at `offset` in a file. The descriptor is the model's now."""
    model = Words(k.invoke(_allocate, _MODEL_SIZE))
    with k.when(model.address.eq(0)):
        k.c_int("close", descriptor)
        k.give(NO_MEMORY)
    build = _follow(k, _follow(k, _root(k)[Root.TARGETS])[1 + target])
    model[_BUILD], model[_THREADS] = build.address, k.min(threads, pool.MAX_THREADS)
    model[_DESCRIPTOR], model[_START] = descriptor, offset
    status = k.invoke(_pack, model, 0)
    with k.when(status.ne(OK)):
        k.invoke(destroy, model)
        k.give(status)
    with k.when(build[Build.SPARE_PACK].eq(0)):
        k.c_int("close", descriptor)
        model[_DESCRIPTOR] = -1
    Words(result)[0] = model.address


def create(k: Routine, path: Value, threads: Value, result: Value) -> None:
    """`start` for C: on the best target, and with 0 threads standing for all that may be used."""
    k.give(ARGUMENT, when=result.eq(0))
    Words(result)[0] = 0
    k.give(ARGUMENT, when=path.eq(0) | (threads < 0))
    targets, best = k.invoke(usable), k.var(-1)
    with k.loop(_follow(k, _root(k)[Root.TARGETS])[0]) as index:
        best.value = k.select((targets >> index & 1).ne(0), index, best.value)
    k.give(NO_TARGET, when=best.value < 0)
    descriptor, header = k.c_int("open", path, _O_CLOEXEC), k.local(1)
    k.give(UNREADABLE, when=descriptor < 0)
    got = k.c_long("pread", descriptor, header, I64.size, 0)
    seal, found = Words(k.address_of(SEAL)), k.local(1)
    found[0] = 0
    rest = k.c_long("pread", descriptor, found, I64.size, seal[0])
    with k.when((got < I64.size) | ~header[0].within(1 << 32) | rest.ne(I32.size) | found[0].ne(seal[1])):
        k.c_int("close", descriptor)
        k.give(k.select(got < 0, UNREADABLE, DAMAGED))
    chosen = k.var(threads)
    with k.when(threads.eq(0)):
        chosen.value = k.invoke(processor.cpus)
    k.give(k.invoke(start, descriptor, I64.size + header[0], best.value, chosen.value, result))


def destroy(k: Routine, handle: Value) -> None:
    k.give(OK, when=handle.eq(0))
    model = Words(handle)
    build = Words(model[_BUILD])
    k.invoke(pool.stop, model + _POOL)
    with k.loop(_MOST_IDLE) as index:
        k.invoke(_release, model[_IDLE + index], _room(model, build))
    k.invoke(_release, model[_KEPT], build[Build.KEPT_SIZE])
    k.invoke(_release, model[_SPARE], build[Build.SPARE_SIZE])
    with k.when(model[_DESCRIPTOR] >= 0):
        k.c_int("close", model[_DESCRIPTOR])
    k.invoke(_release, model, _MODEL_SIZE)


def _run_piece(k: Routine, handle: Value, record: Value, addresses: Value, workspace: Value, stamps: Value) -> None:
    model, piece, bases = Words(handle), Words(record), Words(addresses)
    bases[Base.KEPT] = model[_KEPT]
    table = Words(k.invoke(_launch, model, piece[Piece.IMAGE], bases, workspace, stamps))
    with k.when(stamps.ne(0)):
        Words(stamps)[0] = table[driver.STARTED]
        with k.loop(table[driver.LAUNCHES]) as launch:
            Words(stamps)[1 + launch] = table[driver.HEADER + launch * driver.LINE + driver.FINISHED]
    with k.when(table[_FAULT["non_finite"]].ne(0) & piece[Piece.SPARE_IMAGE].ne(0)):
        with k.when(model.peek(_SPARE).eq(0)):
            status = k.invoke(_pack, model, 1)
            k.give(status, when=status.ne(OK))
        bases[Base.SPARE] = model.peek(_SPARE)
        k.invoke(_launch, model, piece[Piece.SPARE_IMAGE], bases, workspace, 0)
    k.give(_status_of(k, table))


def _run_padded(
    k: Routine, handle: Value, record: Value, addresses: Value, workspace: Value, sample_sizes: Value, batch: Value
) -> None:
    """Run fewer samples than a piece takes. The last is repeated, as zeros might not be valid input."""
    root, given, bases = _root(k), Words(addresses) + Base.PORTS, k.local(Base.PORTS + MAX_PORTS)
    sizes, staged, whole = Words(sample_sizes), bases + Base.PORTS, Words(record)[Piece.BATCH]
    inputs, ports, total = root[Root.INPUTS], root[Root.INPUTS] + root[Root.OUTPUTS], k.var(ALIGNMENT)
    with k.loop(ports) as port:
        staged[port] = total.value
        total.value += _rounded(whole * sizes[port], ALIGNMENT)
    memory = k.c_long("aligned_alloc", ALIGNMENT, total.value)
    k.give(NO_MEMORY, when=memory.eq(0))
    with k.loop(ports) as port:
        staged[port] += memory
    with k.loop(inputs) as port, k.loop(whole) as sample:
        size = sizes[port]
        k.c_long("memcpy", staged[port] + sample * size, given[port] + k.min(sample, batch - 1) * size, size)
    status = k.invoke(_run_piece, handle, record, bases, workspace, 0)
    with k.loop(inputs, ports) as port:
        k.c_long("memcpy", given[port], staged[port], batch * sizes[port])
    k.c_long("free", memory)
    k.give(status)


def _borrow(k: Routine, handle: Value) -> None:
    model = Words(handle)
    with k.loop(_MOST_IDLE) as index:
        workspace = model.swap(_IDLE + index, 0)
        k.give(workspace, when=workspace.ne(0))
    k.give(k.invoke(_allocate, _room(model, Words(model[_BUILD]))))


def _give_back(k: Routine, handle: Value, workspace: Value) -> None:
    model = Words(handle)
    with k.loop(_MOST_IDLE) as index:
        k.give(OK, when=model.replace(_IDLE + index, 0, workspace))
    k.invoke(_release, workspace, _room(model, Words(model[_BUILD])))


def run_timed(
    k: Routine, handle: Value, index: Value, batch: Value, inputs: Value, outputs: Value, stamps: Value
) -> None:
    """`run`. Unless `stamps` is 0, it gets the clock at the last whole piece's start, and at the end of each launch."""
    root, model = _root(k), Words(handle)
    k.give(ARGUMENT, when=handle.eq(0) | (batch < 0) | (root[Root.BATCHED].eq(0) & batch.ne(1)))
    programs = _follow(k, Words(model[_BUILD])[Build.PROGRAMS])
    k.give(ARGUMENT, when=~index.within(programs[0]))
    program = _follow(k, programs[1 + index])
    pieces, sizes = _follow(k, program[Program.PIECES]), _follow(k, program[Program.SAMPLE_SIZES])
    bases, count = k.local(Base.PORTS + MAX_PORTS), root[Root.INPUTS] + root[Root.OUTPUTS]
    ports = bases + Base.PORTS
    with k.loop(count) as port:
        is_input = port < root[Root.INPUTS]
        given = Words(k.select(is_input, inputs, outputs))
        k.give(ARGUMENT, when=given.address.eq(0))
        ports[port] = address = given[k.select(is_input, port, port - root[Root.INPUTS])]
        k.give(ARGUMENT, when=address.eq(0) & (batch * sizes[port]).ne(0))

    workspace = k.invoke(_borrow, model)
    k.give(NO_MEMORY, when=workspace.eq(0))
    left, status, turn = k.var(batch), k.var(OK), k.var(1)
    with k.forever() as leave_if:
        leave_if((left.value <= 0) | status.value.ne(OK))
        piece = _follow(k, pieces[turn.value])
        size = piece[Piece.BATCH]
        fits = size <= left.value
        with k.when(fits):
            status.value = k.invoke(_run_piece, model, piece, bases, workspace, stamps)
            left.value -= size
            with k.loop(count) as port:
                ports[port] += size * sizes[port]
        with k.when(~fits):
            with k.when(turn.value.eq(pieces[0])):
                status.value = k.invoke(_run_padded, model, piece, bases, workspace, sizes, left.value)
                left.value = 0
            turn.value += 1
    k.invoke(_give_back, model, workspace)
    k.give(status.value)


def run(k: Routine, handle: Value, index: Value, batch: Value, inputs: Value, outputs: Value) -> None:
    """Run program number `index`. `inputs` and `outputs` are arrays of pointers to dense row-major tensors."""
    k.give(k.invoke(run_timed, handle, index, batch, inputs, outputs, 0) & (1 << STATUS_BITS) - 1)


ENTRIES = (usable, start, run_timed, destroy)  # what `saved.model` calls
C_ENTRIES = (create, run, destroy)
ROUTINES = (
    *(*ENTRIES, create, run, _allocate, _release, _launch, _pack, _run_piece, _run_padded, _borrow, _give_back),
    *(*processor.ROUTINES, *pool.ROUTINES),
)

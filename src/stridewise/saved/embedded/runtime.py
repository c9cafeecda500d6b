"""Creates, runs and destroys a model. docs/reference/saved-format.md fixes the entry points; all else may change.

It follows the records that `library` lays out, in which a pointer is an offset from `ORIGIN`. It takes no lock that a
fork could leave held: an idle workspace is handed over by one atomic exchange.
"""

from stridewise.codegen import I32, I64, Value
from stridewise.codegen.routine import Routine, Words
from stridewise.native import driver, pool, sizing
from stridewise.native.arena import ALIGNMENT
from stridewise.native.image import Faults
from stridewise.saved.embedded import processor, reading
from stridewise.saved.embedded.reading import HUGE_PAGE
from stridewise.saved.format import MAX_PORTS, STATUS_BITS, Status

ORIGIN, ROOT = "origin", "root"  # symbols
SEAL = "seal"  # in a C object, `format.seal_of` the file that was written with it


class Base:
    """The addresses that an image's pointers start from. The inputs and then the outputs follow these."""

    ARENA, KEPT, SOURCE, PORTS = range(4)


# The records. A list is a count and then its items.
class Root:
    TARGETS, INPUTS, OUTPUTS, BATCHED = range(4)


class Build:
    """What one target runs. The pack is an image that fills so many bytes with constants."""

    FEATURES, PROGRAMS, IMAGES, PACK, KEPT_SIZE = range(5)


class Program:
    """Its pieces, the largest first, and for each guard its text and whether it is a rule of the model's.

    The results of a piece's image are the bytes of one sample of each port, and then each output's rank and sizes.
    """

    PIECES, GUARDS = range(2)


class Piece:
    BATCH, IMAGE = range(2)


class Image:
    """`NUMBER` says which table of a workspace is the copy of its words."""

    NUMBER, DRIVER, WORDS, WORDS_SIZE = range(4)


_BUILD, _THREADS, _KEPT = range(3)  # a model
_IDLE, _MOST_IDLE = 8, 64
_POOL = _IDLE + _MOST_IDLE
_MODEL_SIZE = I64.size * (_POOL + pool.SIZE)
# A workspace serves one call at a time. Its memory is the threads' scratch, and then the arena.
_MEMORY, _CAPACITY, _SMALL_CALLS, _TABLES = range(4)
_WORTH_RETURNING, _PATIENCE = 32 << 20, 64  # memory goes back after so many calls in a row have needed little of it

_LARGEST_PAGE = 64 << 10
_READ_WRITE, _PRIVATE_ANONYMOUS, _MADV_HUGEPAGE, _O_CLOEXEC = 3, 0x22, 14, 0x80000
_FAULT = {name: driver.FAULTS + index for index, name in enumerate(Faults._fields)}
OK, ARGUMENT, UNREADABLE, DAMAGED, NO_TARGET, NO_MEMORY, BAD_INDEX, ZERO_DIVISOR, ASSERTION, SHAPE = map(int, Status)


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


def _status_of(k: Routine, table: Words) -> Value:
    """Of an image that has run. An assertion comes first, since it may be there to guard an index or a divisor."""
    status = k.select(table[_FAULT["zero_divisor"]].ne(0), ZERO_DIVISOR, OK)
    status = k.select(table[_FAULT["bad_index"]].ne(0), BAD_INDEX, status)
    failed = table[_FAULT["assertion"]]
    return k.select(failed.ne(0), (failed - 1) << STATUS_BITS | ASSERTION, status)


def _borrow(k: Routine, handle: Value) -> None:
    """Returns a workspace, or 0."""
    model = Words(handle)
    with k.loop(_MOST_IDLE) as index:
        workspace = model.swap(_IDLE + index, 0)
        k.give(workspace, when=workspace.ne(0))
    k.give(k.c_long("calloc", _TABLES + Words(model[_BUILD])[Build.IMAGES], I64.size))


def _discard(k: Routine, handle: Value, address: Value) -> None:
    k.give(OK, when=address.eq(0))
    workspace = Words(address)
    k.invoke(_release, workspace[_MEMORY], workspace[_CAPACITY])
    with k.loop(Words(Words(handle)[_BUILD])[Build.IMAGES]) as number:
        k.c_long("free", workspace[_TABLES + number])
    k.c_long("free", workspace)


def _give_back(k: Routine, handle: Value, workspace: Value) -> None:
    with k.loop(_MOST_IDLE) as index:
        k.give(OK, when=Words(handle).replace(_IDLE + index, 0, workspace))
    k.invoke(_discard, handle, workspace)


def _reserve(k: Routine, address: Value, size: Value) -> None:
    """Returns a workspace's memory with at least this size, or 0. Only what a call touches takes any room."""
    workspace = Words(address)
    is_small = (workspace[_CAPACITY] > _WORTH_RETURNING) & (size < workspace[_CAPACITY] >> 4)
    workspace[_SMALL_CALLS] = k.select(is_small, workspace[_SMALL_CALLS] + 1, 0)
    with k.when((size >= workspace[_CAPACITY]) | (workspace[_SMALL_CALLS] > _PATIENCE)):
        k.invoke(_release, workspace[_MEMORY], workspace[_CAPACITY])
        workspace[_MEMORY], workspace[_CAPACITY] = 0, 0
        for wanted in (size + k.min(size, 1 << 30) + 1, size + 1):  # with room to grow, if there is any
            with k.when(workspace[_MEMORY].eq(0)):
                workspace[_MEMORY] = k.invoke(_allocate, wanted)
                workspace[_CAPACITY] = k.select(workspace[_MEMORY].eq(0), 0, wanted)
    k.give(workspace[_MEMORY])


def _sized(k: Routine, handle: Value, address: Value, offset: Value, sizes: Value) -> None:
    """Returns a workspace's table for an image, or 0. It is set for `sizes`, or with 0 for the image's own."""
    image, tables = _follow(k, offset), Words(address) + _TABLES
    words, number = _follow(k, image[Image.WORDS]), image[Image.NUMBER]
    with k.when(tables[number].eq(0)):
        size = I64.size * (words[driver.COUNTERS] + Words(handle)[_THREADS] * words[driver.COUNTER_STRIDE])
        tables[number] = k.c_long("aligned_alloc", ALIGNMENT, size)
        k.give(0, when=tables[number].eq(0))
        k.c_long("memcpy", tables[number], words, image[Image.WORDS_SIZE])
        Words(tables[number])[driver.ORIGIN] = k.address_of(ORIGIN)
    table = Words(tables[number])
    table[driver.TICKET] = driver.RESIZE
    table[driver.BASES] = k.select(sizes.eq(0), (words + words[driver.GIVEN] + 1).address, sizes)
    k.invoke(_follow(k, image[Image.DRIVER]).address, table)
    k.give(table.address)


def _launch(k: Routine, handle: Value, workspace: Value, offset: Value, addresses: Value, stamps: Value) -> None:
    """Run an image that has been `_sized`, and return a status."""
    model, image, bases = Words(handle), _follow(k, offset), Words(addresses)
    table = Words(Words(workspace)[_TABLES + image[Image.NUMBER]])
    threads = k.min(model[_THREADS], table[driver.USEFUL_THREADS])
    k.give(NO_MEMORY, when=table[driver.SCRATCH_SIZE] > 1 << 48)
    scratch = threads * table[driver.SCRATCH_SIZE]
    memory = k.invoke(_reserve, workspace, scratch + table[driver.ARENA_SIZE])
    k.give(NO_MEMORY, when=memory.eq(0))
    bases[Base.ARENA], bases[Base.KEPT] = memory + scratch, model[_KEPT]
    table[driver.TICKET], table[driver.BASES] = driver.PREPARE, addresses
    table[driver.SCRATCH], table[driver.TIMED], table[driver.THREADS] = memory, stamps, threads
    function = _follow(k, image[Image.DRIVER]).address
    k.invoke(function, table)
    k.invoke(pool.run_on_threads, model + _POOL, function, table, threads)
    with k.when(stamps.ne(0)):
        Words(stamps)[0] = table[driver.STARTED]
        with k.loop(table[driver.LAUNCHES]) as launch:
            Words(stamps)[1 + launch] = table[driver.HEADER + launch * driver.LINE + driver.FINISHED]
    k.give(_status_of(k, table))


def _pack(k: Routine, handle: Value, descriptor: Value, offset: Value) -> None:
    """Read the weights, and make the constants of them. Returns a status."""
    model, bases, source = Words(handle), k.local(Base.PORTS), k.local(3)
    build, workspace = Words(model[_BUILD]), k.invoke(_borrow, model)
    model[_KEPT], bases[Base.SOURCE] = k.invoke(_allocate, build[Build.KEPT_SIZE]), source.address
    source[reading.DESCRIPTOR], source[reading.START], source[reading.STATUS] = descriptor, offset, NO_MEMORY
    with k.when(model[_KEPT].ne(0) & workspace.ne(0)):
        with k.when(k.invoke(_sized, model, workspace, build[Build.PACK], 0).ne(0)):
            source[reading.STATUS] = OK
            status = k.invoke(_launch, model, workspace, build[Build.PACK], bases, 0)
            source[reading.STATUS] = k.select(source[reading.STATUS].eq(OK), status, source[reading.STATUS])
    k.invoke(_discard, model, workspace)
    k.give(source[reading.STATUS])


def usable(k: Routine) -> None:
    """Returns a bit for each target that this processor can run."""
    targets, present, found = _follow(k, _root(k)[Root.TARGETS]), k.invoke(processor.features), k.var(0)
    with k.loop(targets[0]) as index:
        missing = _follow(k, targets[1 + index])[Build.FEATURES] & ~present
        found.value |= missing.eq(0).to(I64) << index
    k.give(found.value)


def start(k: Routine, descriptor: Value, offset: Value, target: Value, threads: Value, result: Value) -> None:
    """Make a model of a usable target, from the tensors at `offset` in a file. It closes the descriptor."""
    model = Words(k.invoke(_allocate, _MODEL_SIZE))
    with k.when(model.address.eq(0)):
        k.c_int("close", descriptor)
        k.give(NO_MEMORY)
    build = _follow(k, _follow(k, _root(k)[Root.TARGETS])[1 + target])
    model[_BUILD], model[_THREADS] = build.address, k.min(threads, pool.MAX_THREADS)
    status = k.invoke(_pack, model, descriptor, offset)
    k.c_int("close", descriptor)
    with k.when(status.ne(OK)):
        k.invoke(destroy, model)
        k.give(status)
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
        k.invoke(_discard, model, model[_IDLE + index])
    k.invoke(_release, model[_KEPT], build[Build.KEPT_SIZE])
    k.invoke(_release, model, _MODEL_SIZE)


def _results(table: Words) -> Words:
    return table + table[driver.RESULTS] + 1


def _point_at_ports(k: Routine, addresses: Value, inputs: Value, outputs: Value, sizes: Value, batch: Value) -> None:
    """Returns a status: only a tensor of no bytes may be null."""
    root, ports = _root(k), Words(addresses) + Base.PORTS
    with k.loop(root[Root.INPUTS] + root[Root.OUTPUTS]) as port:
        is_input = port < root[Root.INPUTS]
        given = Words(k.select(is_input, inputs, outputs))
        k.give(ARGUMENT, when=given.address.eq(0))
        ports[port] = address = given[k.select(is_input, port, port - root[Root.INPUTS])]
        k.give(ARGUMENT, when=address.eq(0) & batch.ne(0) & Words(sizes)[port].ne(0))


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
    status = k.invoke(_launch, handle, workspace, Words(record)[Piece.IMAGE], bases, 0)
    with k.loop(inputs, ports) as port:
        k.c_long("memcpy", given[port], staged[port], batch * sizes[port])
    k.c_long("free", memory)
    k.give(status)


def _run_pieces(
    k: Routine,
    handle: Value,
    workspace: Value,
    offset: Value,
    batch: Value,
    inputs: Value,
    outputs: Value,
    stamps: Value,
) -> None:
    root, pieces, bases = _root(k), _follow(k, offset), k.local(Base.PORTS + MAX_PORTS)
    left, ports = k.var(batch), bases + Base.PORTS
    with k.loop(pieces[0]) as turn:
        piece = _follow(k, pieces[1 + turn])
        table, size = Words(k.invoke(_sized, handle, workspace, piece[Piece.IMAGE], 0)), piece[Piece.BATCH]
        k.give(NO_MEMORY, when=table.address.eq(0))
        sizes = _results(table)
        with k.when(turn.eq(0)):
            k.give(ARGUMENT, when=k.invoke(_point_at_ports, bases, inputs, outputs, sizes, batch).ne(OK))
        with k.forever() as leave_if:
            leave_if(left.value < size)
            status = k.invoke(_launch, handle, workspace, piece[Piece.IMAGE], bases, stamps)
            k.give(status, when=status.ne(OK))
            left.value -= size
            with k.loop(root[Root.INPUTS] + root[Root.OUTPUTS]) as port:
                ports[port] += size * sizes[port]
        k.give(OK, when=left.value.eq(0))
        with k.when((turn + 1).eq(pieces[0])):
            k.give(k.invoke(_run_padded, handle, piece, bases, workspace, sizes, left.value))


def run_timed(
    k: Routine, handle: Value, index: Value, batch: Value, inputs: Value, outputs: Value, stamps: Value
) -> None:
    """`run`. Unless `stamps` is 0, it gets the clock at the last whole piece's start, and at the end of each launch."""
    k.give(ARGUMENT, when=handle.eq(0) | (batch < 0) | (_root(k)[Root.BATCHED].eq(0) & batch.ne(1)))
    programs = _follow(k, Words(Words(handle)[_BUILD])[Build.PROGRAMS])
    k.give(ARGUMENT, when=~index.within(programs[0]))
    workspace, pieces = k.invoke(_borrow, handle), _follow(k, programs[1 + index])[Program.PIECES]
    k.give(NO_MEMORY, when=workspace.eq(0))
    status = k.invoke(_run_pieces, handle, workspace, pieces, batch, inputs, outputs, stamps)
    k.invoke(_give_back, handle, workspace)
    k.give(status)


def run(k: Routine, handle: Value, index: Value, batch: Value, inputs: Value, outputs: Value) -> None:
    """Run program number `index`. `inputs` and `outputs` are arrays of pointers to dense row-major tensors."""
    k.give(k.invoke(run_timed, handle, index, batch, inputs, outputs, 0) & (1 << STATUS_BITS) - 1)


_PROGRAM, _IMAGE, _TABLE, _RULE, _FOUND = range(5)  # what `_choose` finds


def _choose(k: Routine, handle: Value, workspace: Value, sizes: Value, result: Value) -> None:
    """Find the first program whose guards hold; or else the text of a rule that fails, or failing that a choice."""
    programs, found = _follow(k, Words(Words(handle)[_BUILD])[Build.PROGRAMS]), Words(result)
    k.give(NO_MEMORY, when=workspace.eq(0))
    is_rule = k.var(-1)
    with k.loop(programs[0]) as index:
        program = _follow(k, programs[1 + index])
        image = _follow(k, _follow(k, program[Program.PIECES])[1])[Piece.IMAGE]
        table = Words(k.invoke(_sized, handle, workspace, image, sizes))
        k.give(NO_MEMORY, when=table.address.eq(0))
        found[_PROGRAM], found[_IMAGE], found[_TABLE] = index, image, table.address
        k.give(OK, when=table[driver.VERDICT].eq(sizing.HOLDS))
        guard = _follow(k, program[Program.GUARDS]) + 2 * k.max(table[driver.VERDICT], 0)  # the first is for overflow
        with k.when(guard[1] > is_rule.value):
            found[_RULE], is_rule.value = _follow(k, guard[0]).address, guard[1]
    k.give(SHAPE)


def shapes(k: Routine, handle: Value, sizes: Value, result: Value) -> None:
    """`sizes` are those of all inputs in turn. `result` gets the program's number, then each output's rank and sizes.

    If the status is `SHAPE`, it gets the address of the text of the rule that the sizes break.
    """
    root, found = _root(k), k.local(_FOUND)
    k.give(ARGUMENT, when=handle.eq(0) | sizes.eq(0) | result.eq(0) | root[Root.BATCHED].ne(0))
    workspace = k.invoke(_borrow, handle)
    status = k.invoke(_choose, handle, workspace, sizes, found)
    Words(result)[0] = k.select(status.eq(OK), found[_PROGRAM], found[_RULE])
    with k.when(status.eq(OK)):
        table, ports = Words(found[_TABLE]), root[Root.INPUTS] + root[Root.OUTPUTS]
        k.c_long("memcpy", result + I64.size, _results(table) + ports, I64.size * (_results(table)[-1] - ports))
    k.invoke(_give_back, handle, workspace)
    k.give(status)


def run_sized(k: Routine, handle: Value, sizes: Value, inputs: Value, outputs: Value, stamps: Value) -> None:
    """`run_timed` for inputs of these sizes, and outputs of those that `shapes` gives."""
    found, bases = k.local(_FOUND), k.local(Base.PORTS + MAX_PORTS)
    k.give(ARGUMENT, when=handle.eq(0) | sizes.eq(0) | _root(k)[Root.BATCHED].ne(0))
    workspace = k.invoke(_borrow, handle)
    status = k.var(k.invoke(_choose, handle, workspace, sizes, found))
    with k.when(status.value.eq(OK)):
        status.value = k.invoke(_point_at_ports, bases, inputs, outputs, _results(Words(found[_TABLE])), 1)
    with k.when(status.value.eq(OK)):
        status.value = k.invoke(_launch, handle, workspace, found[_IMAGE], bases, stamps)
    k.invoke(_give_back, handle, workspace)
    k.give(status.value)


ENTRIES = (usable, start, run_timed, shapes, run_sized, destroy)  # what `saved.model` calls
C_ENTRIES = (create, run, shapes, run_sized, destroy)
ROUTINES = (
    *(*ENTRIES, create, run, _allocate, _release, _borrow, _discard, _give_back, _reserve, _sized, _launch, _pack),
    *(_point_at_ports, _run_padded, _run_pieces, _choose, *processor.ROUTINES, *pool.ROUTINES),
)

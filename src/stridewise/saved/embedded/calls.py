"""Runs a model. docs/reference/saved-format.md fixes the entry points."""

from stridewise.codegen import I64, Value
from stridewise.codegen.routine import Routine, Words
from stridewise.native import driver, sizing
from stridewise.native.arena import ALIGNMENT
from stridewise.native.image import Faults
from stridewise.saved.embedded.records import (
    AGAIN,
    ARGUMENT,
    ASSERTION,
    BAD_INDEX,
    BUILD,
    DRAWS,
    NO_MEMORY,
    OK,
    POOL,
    RUNNER,
    SHAPE,
    THREADS,
    ZERO_DIVISOR,
    Base,
    Build,
    Image,
    Piece,
    Plan,
    Program,
    Root,
    follow,
    root,
)
from stridewise.saved.embedded.workspace import BASES, NEXT, PIECE, SIZES, borrow, give_back, reserve, rounded, table_of
from stridewise.saved.format import MAX_PORTS, STATUS_BITS

_FAULT = {name: driver.FAULTS + index for index, name in enumerate(Faults._fields)}


def _status_of(k: Routine, table: Words) -> Value:
    """Of an image that has run. An assertion comes first, since it may be there to guard an index or a divisor."""
    status = k.select(table[_FAULT["zero_divisor"]].ne(0), ZERO_DIVISOR, OK)
    status = k.select(table[_FAULT["bad_index"]].ne(0), BAD_INDEX, status)
    failed = table[_FAULT["assertion"]]
    return k.select(failed.ne(0), (failed - 1) << STATUS_BITS | ASSERTION, status)


def launch(k: Routine, handle: Value, workspace: Value, offset: Value, address: Value, times: Value) -> None:
    """Run an image from its table, and return a status. Unless `times` is 0, it gains each launch's nanoseconds."""
    model, image, table, bases = Words(handle), follow(k, offset), Words(address), Words(Words(workspace)[BASES])
    threads = k.min(model[THREADS], table[driver.USEFUL_THREADS])
    k.give(OK, when=table[driver.LAUNCHES].eq(0))
    k.give(NO_MEMORY, when=table[driver.SCRATCH_SIZE] > 1 << 48)
    scratch = threads * table[driver.SCRATCH_SIZE]
    memory = k.invoke(reserve, workspace, 0, scratch + table[driver.ARENA_SIZE])
    k.give(NO_MEMORY, when=memory.eq(0))
    bases[Base.ARENA], table[driver.ENTROPY] = memory + scratch, model.add(DRAWS, 1)
    table[driver.TICKET], table[driver.BASES] = driver.PREPARE, bases.address
    table[driver.SCRATCH], table[driver.TIMED], table[driver.THREADS] = memory, times, threads
    function = follow(k, image[Image.DRIVER]).address
    k.invoke(function, table)
    k.invoke(model[RUNNER], model[POOL], function, table, threads)
    with k.when(times.ne(0)):
        spent, clock = Words(times) + image[Image.FIRST_LAUNCH], k.var(table[driver.STARTED])
        with k.loop(table[driver.LAUNCHES]) as index:  # a launch of no items has no new stamp
            finished = k.max(clock.value, table[driver.HEADER + index * driver.LINE + driver.FINISHED])
            spent[index], clock.value = spent[index] + finished - clock.value, finished
    k.give(_status_of(k, table))


def _results(table: Words) -> Words:
    return table + table[driver.RESULTS] + 1


def _port_sizes(table: Words) -> Words:
    return _results(table) + 2 + 2 * _results(table)[1]


def _ports(k: Routine) -> Value:
    return root(k)[Root.INPUTS] + root(k)[Root.OUTPUTS]


def _broken_guard(k: Routine, offset: Value, table: Words) -> Words:
    """The first is for a size that is too large."""
    return follow(k, follow(k, offset)[Image.GUARDS]) + 2 * k.max(table[driver.VERDICT], 0)


def _report(k: Routine, address: Value, result: Value) -> None:
    """Copy what an image says about the outputs."""
    table = Words(address)
    first = _port_sizes(table) + _ports(k)
    k.c_long("memcpy", result, first, (_results(table) + _results(table)[-1]).address - first.address)


def _advance(k: Routine, handle: Value, address: Value, result: Value, times: Value) -> None:
    """Run the workspace's piece from its next image on. A jump backwards gives `AGAIN`, so a caller can give up."""
    workspace = Words(address)
    piece, bases = Words(workspace[PIECE]), Words(workspace[BASES]) + Base.PORTS + _ports(k)
    with k.forever():
        place = workspace[NEXT]
        image = piece[Piece.IMAGES + place]
        table = Words(k.invoke(table_of, handle, workspace, image))
        k.give(NO_MEMORY, when=table.address.eq(0))
        with k.when(table[driver.VERDICT].ne(sizing.HOLDS)):
            with k.when(result.ne(0)):
                Words(result)[0] = follow(k, _broken_guard(k, image, table)[0]).address
            k.give(SHAPE)
        results = _results(table)
        with k.loop(results[1]) as index:
            number = results[2 + 2 * index]
            bases[number] = k.invoke(reserve, workspace, 1 + number, results[3 + 2 * index])
            k.give(NO_MEMORY, when=bases[number].eq(0))
        status = k.invoke(launch, handle, workspace, image, table, times)
        k.give(status, when=status.ne(OK))
        workspace[NEXT] = following = results[0]
        with k.when((following < 0) & result.ne(0)):
            Words(result)[0] = bases.address
            k.invoke(_report, table, result + I64.size)
        k.give(k.select(following < 0, OK, AGAIN), when=following <= place)


def _run_piece(k: Routine, handle: Value, workspace: Value, piece: Value, times: Value) -> None:
    Words(workspace)[PIECE], Words(workspace)[NEXT] = piece, 0
    with k.forever():
        status = k.invoke(_advance, handle, workspace, 0, times)
        k.give(status, when=status.ne(AGAIN))


def _point_at_ports(k: Routine, workspace: Value, inputs: Value, outputs: Value, table: Value, batch: Value) -> None:
    """Returns a status. Only an empty tensor may be null; with a `batch` of -1, also one whose size is not known."""
    ports, sizes = Words(Words(workspace)[BASES]) + Base.PORTS, _port_sizes(Words(table))
    with k.loop(_ports(k)) as port:
        is_input = port < root(k)[Root.INPUTS]
        given = Words(k.select(is_input, inputs, outputs))
        k.give(ARGUMENT, when=given.address.eq(0) | (sizes[port] < 0) & (batch >= 0))
        ports[port] = address = given[k.select(is_input, port, port - root(k)[Root.INPUTS])]
        k.give(ARGUMENT, when=address.eq(0) & batch.ne(0) & (sizes[port] > 0))


def _run_padded(k: Routine, handle: Value, workspace: Value, piece: Value, sample_sizes: Value, batch: Value) -> None:
    """Run fewer samples than a piece takes. The last is repeated, as zeros might not be valid input."""
    given, staged = k.local(MAX_PORTS), Words(Words(workspace)[BASES]) + Base.PORTS
    sizes, whole = Words(sample_sizes), Words(piece)[Piece.BATCH]
    inputs, ports, total = root(k)[Root.INPUTS], _ports(k), k.var(ALIGNMENT)
    with k.loop(ports) as port:
        given[port], staged[port] = staged[port], total.value
        total.value += rounded(whole * sizes[port], ALIGNMENT)
    memory = k.c_long("aligned_alloc", ALIGNMENT, total.value)
    k.give(NO_MEMORY, when=memory.eq(0))
    with k.loop(ports) as port:
        staged[port] += memory
    with k.loop(inputs) as port, k.loop(whole) as sample:
        size = sizes[port]
        k.c_long("memcpy", staged[port] + sample * size, given[port] + k.min(sample, batch - 1) * size, size)
    status = k.invoke(_run_piece, handle, workspace, piece, 0)
    with k.loop(inputs, ports) as port:
        k.c_long("memcpy", given[port], staged[port], batch * sizes[port])
    k.c_long("free", memory)
    k.give(status)


def _set_sizes(k: Routine, handle: Value, workspace: Value, sizes: Value, count: Value) -> None:
    k.c_long("memset", Words(workspace)[SIZES], 0, I64.size * Words(Words(handle)[BUILD])[Build.SIZES])
    k.c_long("memcpy", Words(workspace)[SIZES], sizes, I64.size * count)


def _run_pieces(
    k: Routine,
    handle: Value,
    workspace: Value,
    offset: Value,
    batch: Value,
    inputs: Value,
    outputs: Value,
    times: Value,
) -> None:
    pieces, example = (follow(k, follow(k, offset)[field]) for field in (Program.PIECES, Program.EXAMPLE))
    left, ports = k.var(batch), Words(Words(workspace)[BASES]) + Base.PORTS
    k.invoke(_set_sizes, handle, workspace, example + 1, example[0])
    with k.loop(pieces[0]) as turn:
        piece = follow(k, pieces[1 + turn])
        table, size = k.invoke(table_of, handle, workspace, piece[Piece.IMAGES]), piece[Piece.BATCH]
        k.give(NO_MEMORY, when=table.eq(0))
        sizes = _port_sizes(Words(table))
        with k.when(turn.eq(0)):
            k.give(ARGUMENT, when=k.invoke(_point_at_ports, workspace, inputs, outputs, table, batch).ne(OK))
        with k.forever() as leave_if:
            leave_if(left.value < size)
            status = k.invoke(_run_piece, handle, workspace, piece, times)
            k.give(status, when=status.ne(OK))
            left.value -= size
            with k.loop(_ports(k)) as port:
                ports[port] += size * sizes[port]
        k.give(OK, when=left.value.eq(0))
        with k.when((turn + 1).eq(pieces[0])):
            k.give(k.invoke(_run_padded, handle, workspace, piece, sizes, left.value))


def run_timed(
    k: Routine, handle: Value, index: Value, batch: Value, inputs: Value, outputs: Value, times: Value
) -> None:
    """`run`. Unless `times` is 0, it gains the nanoseconds of each launch."""
    k.give(ARGUMENT, when=handle.eq(0) | (batch < 0) | (root(k)[Root.BATCHED].eq(0) & batch.ne(1)))
    programs = follow(k, Words(Words(handle)[BUILD])[Build.PROGRAMS])
    k.give(ARGUMENT, when=~index.within(programs[0]))
    workspace = k.invoke(borrow, handle)
    k.give(NO_MEMORY, when=workspace.eq(0))
    status = k.invoke(_run_pieces, handle, workspace, programs[1 + index], batch, inputs, outputs, times)
    k.invoke(give_back, handle, workspace)
    k.give(status)


def run(k: Routine, handle: Value, index: Value, batch: Value, inputs: Value, outputs: Value) -> None:
    """Run program number `index`. `inputs` and `outputs` are arrays of pointers to dense row-major tensors."""
    k.give(k.invoke(run_timed, handle, index, batch, inputs, outputs, 0) & (1 << STATUS_BITS) - 1)


_WORKSPACE, _PROGRAM, _TABLE, _RULE, _IS_RULE, _FOUND = range(6)  # what `_choose` finds
_ANY = -1


def _choose(k: Routine, handle: Value, program: Value, sizes: Value, result: Value) -> None:
    """Borrow a workspace, and set it for a program whose guards hold: the one named, or the first.

    If none does, find the text of a rule that fails, or failing that of a choice.
    """
    found = Words(result)
    found[_WORKSPACE], found[_IS_RULE] = 0, -1
    k.give(ARGUMENT, when=handle.eq(0) | sizes.eq(0) | root(k)[Root.BATCHED].ne(0))
    programs, workspace = follow(k, Words(Words(handle)[BUILD])[Build.PROGRAMS]), k.invoke(borrow, handle)
    k.give(NO_MEMORY, when=workspace.eq(0))
    found[_WORKSPACE] = workspace
    with k.loop(k.max(program, 0), k.select(program.eq(_ANY), programs[0], k.min(program + 1, programs[0]))) as index:
        k.invoke(_set_sizes, handle, workspace, sizes, follow(k, follow(k, programs[1 + index])[Program.EXAMPLE])[0])
        piece = follow(k, follow(k, follow(k, programs[1 + index])[Program.PIECES])[1])
        table = Words(k.invoke(table_of, handle, workspace, piece[Piece.IMAGES]))
        k.give(NO_MEMORY, when=table.address.eq(0))
        found[_PROGRAM], found[_TABLE] = index, table.address
        Words(workspace)[PIECE], Words(workspace)[NEXT] = piece.address, 0
        k.give(OK, when=table[driver.VERDICT].eq(sizing.HOLDS))
        guard = _broken_guard(k, piece[Piece.IMAGES], table)
        with k.when(guard[1] > found[_IS_RULE]):
            found[_RULE], found[_IS_RULE] = follow(k, guard[0]).address, guard[1]
    k.give(SHAPE)


def end(k: Routine, handle: Value, call: Value) -> None:
    """Give up a call, whether it is over or not. Its held outputs go with it."""
    with k.when(call.ne(0)):
        k.invoke(give_back, handle, call)


def _shapes_for(k: Routine, handle: Value, program: Value, sizes: Value, result: Value) -> None:
    """Above the status is a bit that says whether a refusal is for a rule."""
    found = k.local(_FOUND)
    k.give(ARGUMENT, when=result.eq(0))
    status = k.invoke(_choose, handle, program, sizes, found)
    Words(result)[0] = k.select(status.eq(OK), found[_PROGRAM], found[_RULE])
    with k.when(status.eq(OK)):
        k.invoke(_report, found[_TABLE], result + I64.size)
    k.invoke(end, handle, found[_WORKSPACE])
    k.give(k.select(status.eq(SHAPE), found[_IS_RULE] << STATUS_BITS | SHAPE, status))


def shapes(k: Routine, handle: Value, sizes: Value, result: Value) -> None:
    """`sizes` are those of all inputs in turn. `result` gets the program's number, and then the outputs' shapes.

    If the status is `SHAPE`, it gets the address of the text of the rule that the sizes break.
    """
    k.give(k.invoke(_shapes_for, handle, _ANY, sizes, result) & (1 << STATUS_BITS) - 1)


def _set_up(
    k: Routine, handle: Value, program: Value, sizes: Value, inputs: Value, outputs: Value, call: Value, batch: Value
) -> None:
    found = k.local(_FOUND)
    status = k.invoke(_choose, handle, program, sizes, found)
    Words(call)[0] = found[_WORKSPACE]
    k.give(status, when=status.ne(OK))
    k.give(k.invoke(_point_at_ports, found[_WORKSPACE], inputs, outputs, found[_TABLE], batch))


def begin(k: Routine, handle: Value, sizes: Value, inputs: Value, outputs: Value, call: Value) -> None:
    """Start a call, which must come to `end`. An output whose shape is not known yet may be null."""
    k.give(k.invoke(_set_up, handle, _ANY, sizes, inputs, outputs, call, -1))


def proceed(k: Routine, handle: Value, call: Value, result: Value, times: Value) -> None:
    """Run on, while it gives `AGAIN`. `result` is as for `shapes`, but starts with the address of the held buffers'."""
    k.give(k.invoke(_advance, handle, call, result, times))


def run_sized(k: Routine, handle: Value, sizes: Value, inputs: Value, outputs: Value, result: Value) -> None:
    """A whole call, if `shapes` knows all of the outputs'. `result` is 0, or as for `proceed`."""
    call = k.local(1)
    status = k.var(k.invoke(_set_up, handle, _ANY, sizes, inputs, outputs, call, 1))
    with k.when(status.value.eq(OK)), k.forever() as leave_if:
        status.value = k.invoke(_advance, handle, call[0], result, 0)
        leave_if(status.value.ne(AGAIN))
    k.invoke(end, handle, call[0])
    k.give(status.value)


def fit(k: Routine, address: Value, result: Value) -> None:
    """`_shapes_for` for a `Plan`."""
    plan = Words(address)
    k.give(k.invoke(_shapes_for, plan[Plan.HANDLE], plan[Plan.PROGRAM], plan + Plan.SIZES, result))


def call(k: Routine, address: Value, arrays: Value, found: Value, times: Value) -> None:
    """Run a `Plan` on NumPy's own objects, inputs and then outputs: Python takes a microsecond for each address.

    A model of several sections needs `found`. It gets a call that is `begin` and one `proceed` on, and then the result.
    """
    plan, inputs, own = Words(address), k.local(MAX_PORTS), k.local(1)
    handle, program, outputs = plan[Plan.HANDLE], plan[Plan.PROGRAM], inputs + root(k)[Root.INPUTS]
    with k.loop(_ports(k)) as port:
        inputs[port] = Words(Words(arrays)[port] + plan[Plan.DATA])[0]
    with k.when(root(k)[Root.BATCHED].ne(0)):
        k.give(k.invoke(run_timed, handle, program, plan[Plan.BATCH], inputs, outputs, times))
    begun = Words(k.select(found.ne(0), found, own.address))
    status = k.var(k.invoke(_set_up, handle, program, plan + Plan.SIZES, inputs, outputs, begun, -1))
    with k.when(status.value.eq(OK)):
        status.value = k.invoke(_advance, handle, begun[0], k.select(found.ne(0), found + I64.size, 0), times)
    with k.when(found.eq(0)):
        k.invoke(end, handle, own[0])
    k.give(status.value)


ENTRIES = (shapes, run_sized, begin, proceed, end)
ROUTINES = (
    *(*ENTRIES, run, run_timed, launch, _report, _advance, _run_piece, _point_at_ports, _run_padded, _set_sizes),
    *(_run_pieces, _choose, _shapes_for, _set_up, fit, call),
)

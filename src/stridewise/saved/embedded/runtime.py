"""Creates and destroys a model. docs/reference/saved-format.md fixes the entry points; all else may change."""

from stridewise.codegen import I32, I64, Value
from stridewise.codegen.routine import Routine, Words
from stridewise.native import pool
from stridewise.saved.embedded import calls, processor, reading, workspace
from stridewise.saved.embedded.records import (
    ARGUMENT,
    BUILD,
    DAMAGED,
    DRAWS,
    IDLE,
    KEPT,
    MODEL_SIZE,
    MOST_IDLE,
    NO_MEMORY,
    NO_TARGET,
    OK,
    OWN_POOL,
    POOL,
    RUNNER,
    SEAL,
    THREADS,
    UNREADABLE,
    Base,
    Build,
    Root,
    follow,
    root,
)
from stridewise.saved.embedded.workspace import allocate, borrow, discard, release, table_of

_SPREAD = 0x9E3779B97F4A7C15


def _pack(k: Routine, handle: Value, descriptor: Value, offset: Value) -> None:
    """Read the weights, and make the constants of them. Returns a status."""
    model, source = Words(handle), k.local(3)
    build = Words(model[BUILD])
    model[KEPT] = k.invoke(allocate, build[Build.KEPT_SIZE])
    room = k.invoke(borrow, model)
    source[reading.DESCRIPTOR], source[reading.START], source[reading.STATUS] = descriptor, offset, NO_MEMORY
    with k.when(model[KEPT].ne(0) & room.ne(0)):
        table = k.invoke(table_of, model, room, build[Build.PACK])
        with k.when(table.ne(0)):
            source[reading.STATUS], Words(Words(room)[workspace.BASES])[Base.SOURCE] = OK, source.address
            status = k.invoke(calls.launch, model, room, build[Build.PACK], table, 0)
            source[reading.STATUS] = k.select(source[reading.STATUS].eq(OK), status, source[reading.STATUS])
    k.invoke(discard, model, room)
    k.give(source[reading.STATUS])


def usable(k: Routine) -> None:
    """Returns a bit for each target that this processor can run."""
    targets, present, found = follow(k, root(k)[Root.TARGETS]), k.invoke(processor.features), k.var(0)
    with k.loop(targets[0]) as index:
        missing = follow(k, targets[1 + index])[Build.FEATURES] & ~present
        found.value |= missing.eq(0).to(I64) << index
    k.give(found.value)


def best(k: Routine) -> None:
    """Returns the number of the last usable target, or -1.

    Intel's bfloat16 dot product is slower than its FMA, so there a target with it gives way to another with VNNI.
    """
    targets, allowed = follow(k, root(k)[Root.TARGETS]), k.invoke(usable)
    is_intel = (k.invoke(processor.features) & processor.mask_of([processor.INTEL])).ne(0)
    found, has_vnni = k.var(-1), k.var(0)
    with k.loop(targets[0]) as index, k.when((allowed >> index & 1).ne(0)):
        needs = follow(k, targets[1 + index])[Build.FEATURES]
        gives_way = is_intel & has_vnni.value.ne(0) & (needs & processor.mask_of(["avx512bf16"])).ne(0)
        found.value = k.select(gives_way, found.value, index)
        has_vnni.value |= needs & processor.mask_of(["avx512vnni"])
    k.give(found.value)


def start(k: Routine, descriptor: Value, offset: Value, target: Value, threads: Value, result: Value) -> None:
    """Make a model of a usable target, from the tensors at `offset` in a file. It closes the descriptor.

    The two words after `result` are a pool's `run_on_threads` and that pool, which must outlast the model.
    """
    model = Words(k.invoke(allocate, MODEL_SIZE))
    with k.when(model.address.eq(0)):
        k.c_int("close", descriptor)
        k.give(NO_MEMORY)
    build = follow(k, follow(k, root(k)[Root.TARGETS])[1 + target])
    model[BUILD], model[THREADS] = build.address, k.min(threads, pool.MAX_THREADS)
    model[RUNNER], model[POOL] = Words(result)[1], Words(result)[2]
    k.invoke(seed, model, k.c_long("time", 0) * 0x10001 + model.address)
    status = k.invoke(_pack, model, descriptor, offset)
    k.c_int("close", descriptor)
    with k.when(status.ne(OK)):
        k.invoke(destroy, model)
        k.give(status)
    Words(result)[0] = model.address


def create(k: Routine, path: Value, threads: Value, result: Value) -> None:
    """`start` for C: on the best target and a pool of its own. 0 threads stand for all that may be used."""
    k.give(ARGUMENT, when=result.eq(0))
    Words(result)[0] = 0
    k.give(ARGUMENT, when=path.eq(0) | (threads < 0))
    target = k.invoke(best)
    k.give(NO_TARGET, when=target < 0)
    descriptor, header = k.c_long("open_to_read", path), k.local(1)
    k.give(UNREADABLE, when=descriptor < 0)
    got = k.c_long("pread", descriptor, header, I64.size, 0)
    seal, found = Words(k.address_of(SEAL)), k.local(1)
    found[0] = 0
    rest = k.c_long("pread", descriptor, found, I64.size, seal[0])
    with k.when((got < I64.size) | ~header[0].within(1 << 32) | rest.ne(I32.size) | found[0].ne(seal[1])):
        k.c_int("close", descriptor)
        k.give(k.select(got < 0, UNREADABLE, DAMAGED))
    chosen, made = k.var(threads), k.local(3)
    with k.when(threads.eq(0)):
        chosen.value = k.c_long("count_cores")
    made[1], made[2] = k.address_of(pool.run_on_threads), k.invoke(pool.open_pool, chosen.value)
    with k.when(made[2].eq(0)):
        k.c_int("close", descriptor)
        k.give(NO_MEMORY)
    status = k.invoke(start, descriptor, I64.size + header[0], target, chosen.value, made)
    with k.when(status.ne(OK)):
        k.invoke(pool.close_pool, made[2])
        k.give(status)
    Words(result)[0], Words(made[0])[OWN_POOL] = made[0], made[2]


def destroy(k: Routine, handle: Value) -> None:
    k.give(OK, when=handle.eq(0))
    model = Words(handle)
    build = Words(model[BUILD])
    with k.when(model[OWN_POOL].ne(0)):
        k.invoke(pool.close_pool, model[OWN_POOL])
    with k.loop(MOST_IDLE) as index:
        k.invoke(discard, model, model[IDLE + index])
    k.invoke(release, model[KEPT], build[Build.KEPT_SIZE])
    k.invoke(release, model, MODEL_SIZE)


def seed(k: Routine, handle: Value, number: Value) -> None:
    """Make the random numbers of the calls that follow depend on this alone. Returns one that would undo that."""
    k.give(OK, when=handle.eq(0))
    k.give(Words(handle).swap(DRAWS, number * _SPREAD) * pow(_SPREAD, -1, 1 << 64))


ENTRIES = (  # what `saved.code` calls
    *(usable, best, start, seed, destroy, calls.run_timed, calls.fit, calls.call, *calls.ENTRIES),
    *(pool.open_pool, pool.close_pool, pool.run_on_threads),
)
C_ENTRIES = (create, seed, destroy, calls.run, *calls.ENTRIES)
ROUTINES = (
    *(usable, best, start, create, seed, destroy, _pack),
    *(*calls.ROUTINES, *workspace.ROUTINES, *processor.ROUTINES, *pool.ROUTINES),
)

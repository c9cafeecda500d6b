"""The memory of one call at a time: its sizes and addresses, a table for each image, the arena and the held buffers.

No lock is taken that a fork could leave held: an idle workspace is handed over by one atomic exchange.
"""

from stridewise.codegen import I64, Value
from stridewise.codegen.routine import Routine, Words
from stridewise.native import driver
from stridewise.native.arena import ALIGNMENT
from stridewise.saved.embedded.records import (
    BUILD,
    IDLE,
    KEPT,
    MOST_IDLE,
    OK,
    ORIGIN,
    THREADS,
    Base,
    Build,
    Image,
    Root,
    follow,
    root,
)

# A buffer is its address, its capacity, and how many calls in a row have needed little of it.
_ADDRESS, _CAPACITY, _SMALL_CALLS, _BUFFER = range(4)
# A workspace. After its piece and the place of its next image come the addresses of its arrays, and then those.
PIECE, NEXT, TABLES, BASES, SIZES, _BUFFERS, _HEADER = range(7)
_WORTH_RETURNING, _PATIENCE = 32 << 20, 64


def rounded(size: Value, unit: int) -> Value:
    return (size + (unit - 1)) & -unit


def allocate(k: Routine, size: Value) -> None:
    """Returns zeroed memory, or 0."""
    k.give(k.c_long("allocate_pages", size))


def release(k: Routine, address: Value, size: Value) -> None:
    with k.when(address.ne(0)):
        k.c_long("release_pages", address, size)


def borrow(k: Routine, handle: Value) -> None:
    """Returns a workspace, or 0."""
    model = Words(handle)
    with k.loop(MOST_IDLE) as index:
        idle = model.swap(IDLE + index, 0)
        k.give(idle, when=idle.ne(0))
    build, ports = Words(model[BUILD]), root(k)[Root.INPUTS] + root(k)[Root.OUTPUTS]
    counts = {
        TABLES: build[Build.IMAGES],
        BASES: Base.PORTS + ports + build[Build.HELD],
        SIZES: build[Build.SIZES],
        _BUFFERS: _BUFFER * (1 + build[Build.HELD]),  # the first is the threads' scratch, and then the arena
    }
    start = k.constant(_HEADER, I64)
    workspace = Words(k.c_long("calloc", sum(counts.values(), start), I64.size))
    k.give(0, when=workspace.address.eq(0))
    for field, count in counts.items():
        workspace[field], start = (workspace + start).address, start + count
    bases = Words(workspace[BASES])
    bases[Base.KEPT], bases[Base.SIZES] = model[KEPT], workspace[SIZES]
    k.give(workspace.address)


def discard(k: Routine, handle: Value, address: Value) -> None:
    k.give(OK, when=address.eq(0))
    workspace, build = Words(address), Words(Words(handle)[BUILD])
    with k.loop(1 + build[Build.HELD]) as number:
        buffer = Words(workspace[_BUFFERS]) + _BUFFER * number
        k.invoke(release, buffer[_ADDRESS], buffer[_CAPACITY])
    with k.loop(build[Build.IMAGES]) as number:
        k.c_long("free", Words(workspace[TABLES])[number])
    k.c_long("free", workspace)


def give_back(k: Routine, handle: Value, workspace: Value) -> None:
    with k.loop(MOST_IDLE) as index:
        k.give(OK, when=Words(handle).replace(IDLE + index, 0, workspace))
    k.invoke(discard, handle, workspace)


def reserve(k: Routine, workspace: Value, number: Value, size: Value) -> None:
    """Returns the address of a buffer with at least this size, or 0. Any but the first keeps what it holds.

    There is room to grow, which costs nothing until it is touched. What one huge call has grown is given back later.
    """
    buffer = Words(Words(workspace)[_BUFFERS]) + _BUFFER * number
    old, capacity = buffer[_ADDRESS], buffer[_CAPACITY]
    is_small = (capacity > _WORTH_RETURNING) & (size < capacity >> 4)
    buffer[_SMALL_CALLS] = k.select(is_small, buffer[_SMALL_CALLS] + 1, 0)
    k.give(old, when=(size < capacity) & (buffer[_SMALL_CALLS] <= _PATIENCE))
    for wanted in (size + k.min(size, 1 << 30) + 1, size + 1):
        new = k.invoke(allocate, wanted)
        with k.when(new.ne(0)):
            k.c_long("memcpy", new, old, k.select(number > 0, k.min(size, capacity), 0))
            k.invoke(release, old, capacity)
            buffer[_ADDRESS], buffer[_CAPACITY] = new, wanted
            k.give(new)


def table_of(k: Routine, handle: Value, address: Value, offset: Value) -> None:
    """Returns the table of an image, set for the workspace's sizes; or 0."""
    image, workspace = follow(k, offset), Words(address)
    words, place = follow(k, image[Image.WORDS]), Words(workspace[TABLES]) + image[Image.NUMBER]
    with k.when(place[0].eq(0)):
        size = I64.size * (words[driver.COUNTERS] + Words(handle)[THREADS] * words[driver.COUNTER_STRIDE])
        place[0] = k.c_long("aligned_alloc", ALIGNMENT, size)
        k.give(0, when=place[0].eq(0))
        k.c_long("memcpy", place[0], words, image[Image.WORDS_SIZE])
        Words(place[0])[driver.ORIGIN] = k.address_of(ORIGIN)
    table = Words(place[0])
    table[driver.TICKET], table[driver.BASES] = driver.RESIZE, workspace[SIZES]
    k.invoke(follow(k, image[Image.DRIVER]).address, table)
    k.give(table.address)


ROUTINES = (allocate, release, borrow, discard, give_back, reserve, table_of)

"""The records that `library` lays out and the runtime follows. A pointer in them is an offset from `ORIGIN`."""

from stridewise.codegen import I64, Value
from stridewise.codegen.routine import Routine, Words
from stridewise.saved.format import Status

ORIGIN, ROOT = "origin", "root"  # symbols
SEAL = "seal"  # in a C object, `format.seal_of` the file that was written with it


class Base:
    """The addresses that an image's pointers start from. The inputs, the outputs and the held buffers follow these."""

    ARENA, KEPT, SOURCE, SIZES, PORTS = range(5)


# The records. A list is a count and then its items.
class Root:
    TARGETS, INPUTS, OUTPUTS, BATCHED = range(4)


class Build:
    """What one target runs. The pack is an image that fills so many bytes with constants. The rest are counts."""

    FEATURES, PROGRAMS, PACK, KEPT_SIZE, IMAGES, HELD, SIZES = range(7)


class Program:
    """Lists of its pieces, the largest first, and of the sizes of its example."""

    PIECES, EXAMPLE = range(2)


class Piece:
    """Its images follow. A call starts with the first, and ends with the last."""

    BATCH, IMAGES = range(2)


class Image:
    """`NUMBER` says which table of a workspace is the copy of its words. A guard has a text, and may be a rule.

    Its results are the next image's place in the piece, or a negative number; and a list of held buffers, each with
    the bytes that it needs. The first and the last image go on with the bytes of one sample of each port; and for
    each output its held buffer or -1, its rank and its sizes. What is not known yet is -1.
    """

    NUMBER, DRIVER, WORDS, WORDS_SIZE, GUARDS, FIRST_LAUNCH = range(6)


class Plan:
    """Python's calls at one set of shapes. An array has the address of its numbers at byte `DATA`."""

    HANDLE, PROGRAM, BATCH, DATA, SIZES = range(5)


BUILD, THREADS, KEPT, DRAWS, RUNNER, POOL, OWN_POOL = range(7)  # a model. RUNNER is its pool's `run_on_threads`
IDLE, MOST_IDLE = 8, 64
MODEL_SIZE = I64.size * (IDLE + MOST_IDLE)

OK, ARGUMENT, UNREADABLE, DAMAGED, NO_TARGET, NO_MEMORY, BAD_INDEX, ZERO_DIVISOR, ASSERTION, SHAPE, AGAIN = map(
    int, Status
)


def follow(k: Routine, offset: Value) -> Words:
    return Words(k.address_of(ORIGIN) + offset)


def root(k: Routine) -> Words:
    return Words(k.address_of(ROOT))

"""Neighbouring launches linked into an image, which runs in one native call."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar

from stridewise.codegen import Function
from stridewise.codegen.arguments import Signature
from stridewise.codegen.compiler import Generator, Source
from stridewise.engines.procedure import ENTROPY, Launch, Ref, Status, Table
from stridewise.layout.space import Guard, Space
from stridewise.layout.symbolic import Size, known, maximum, minimum, pinned
from stridewise.linking.words import Words
from stridewise.native import driver, sizing
from stridewise.native.arena import aligned
from stridewise.native.image import WORD, Faults, Image
from stridewise.native.pool import MAX_THREADS

Location = tuple[int, int]  # an index into the call's base addresses, and an offset in bytes
Code = TypeVar("Code", bound=Source | Function)


class Located(NamedTuple):
    launch: Launch
    locate: Callable[[Ref], Location]  # where a pointer leads, unless to a table or a status


class Sizes(NamedTuple):
    """What an image says about a call besides its launches. All of it may be open."""

    space: Space | None = None
    arena: Size = 0  # bytes
    results: Sequence[Size] = ()  # such as the outputs' shapes
    guards: Sequence[Guard] | None = None  # that the image checks; by default the space's own


NO_SIZES = Sizes()


def link(
    launches: Sequence[Located], build: Callable[[Generator, Signature], Code], sizes: Sizes = NO_SIZES
) -> tuple[Image, list[Code]]:
    """The image, and the code of each of its kernels.

    `build` is `compile_kernel` for the host's target, or `generate` for any target, which loads nothing.
    """
    code = [build(driver.Driver(), ())]
    kernels = {code[0].symbol: 0}
    built: dict[Hashable, Code] = {}
    tables: dict[bytes, int] = {}
    words = Words()
    words.add([0] * (driver.HEADER + driver.LINE * len(launches)))
    relocations: list[Size] = []
    into_kernels: list[tuple[int, int]] = []  # the place of an offset among the relocations, and which kernel or table
    into_tables: list[tuple[int, int]] = []

    def point(ref: Ref, locate: Callable[[Ref], Location]) -> Location:
        if isinstance(ref.buffer, Table):
            into_tables.append((len(relocations) + 2, tables.setdefault(ref.buffer.array.tobytes("A"), len(tables))))
            return driver.CODE_BASE, pinned(ref.offset)
        if ref.buffer is ENTROPY.buffer:
            return driver.TABLE_BASE, WORD * driver.ENTROPY
        if isinstance(ref.buffer, Status):
            return driver.TABLE_BASE, WORD * (driver.FAULTS + Faults._fields.index(ref.buffer.fault))
        return locate(ref)

    for index, (launch, locate) in enumerate(launches):
        key = launch.kernel, launch.signature
        kernel = built.get(key) or built.setdefault(key, build(*key))
        if kernels.setdefault(kernel.symbol, len(code)) == len(code):
            code.append(kernel)
        line = driver.HEADER + index * driver.LINE
        into_kernels.append((len(relocations) + 2, kernels[kernel.symbol]))
        relocations += line + driver.FUNCTION, driver.CODE_BASE, 0
        first = words.add(0 if isinstance(value, Ref) else value for value in launch.words)
        words[line + driver.ITEMS], words[line + driver.ARGUMENTS] = launch.items, first
        words[line + driver.MOST_THREADS] = launch.threads
        for word, value in enumerate(launch.words, first):
            if isinstance(value, Ref):
                relocations.extend((word, *point(value, locate)))

    shares = (minimum(x.items, MAX_THREADS if known(x.threads == 0) else x.threads) for x, _ in launches)
    words[driver.LAUNCHES], words[driver.USEFUL_THREADS] = len(launches), maximum(1, 1, *dict.fromkeys(shares))
    words[driver.SCRATCH_SIZE] = aligned(maximum(0, 0, *dict.fromkeys(launch.scratch for launch, _ in launches)))
    words[driver.ARENA_SIZE] = sizes.arena
    space, example = sizes.space, list(sizes.space.example if sizes.space else ())
    if space and len(space.names) > len(example):  # sizes from data have no example, so the words hold for no call yet
        example, words[driver.VERDICT] = [-1] * len(space.names), sizing.TOO_LARGE
    words[driver.RELOCATIONS] = start = words.add([len(relocations) // 3, *relocations])
    words[driver.RESULTS] = words.add([len(sizes.results), *sizes.results])
    words[driver.GIVEN] = given = words.add([len(example), *example])
    words[driver.SIZING] = words.finish(
        space, space.guards if space and sizes.guards is None else sizes.guards or (), given + 1
    )
    words[driver.COUNTERS] = aligned(WORD * len(words.values)) // WORD
    words[driver.COUNTER_STRIDE] = aligned(WORD * len(launches)) // WORD

    offsets = [*into_kernels, *((place, len(code) + which) for place, which in into_tables)]
    placed = tuple((start + 1 + place, which) for place, which in offsets)
    return Image(tuple(kernels), tuple(tables), words.values.tobytes(), placed, max([0, *relocations[1::3]]) + 1), code

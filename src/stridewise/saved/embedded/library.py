"""Puts one architecture's kernels, images and runtime into a module."""

import functools
from array import array
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from stridewise.codegen import TARGETS, Target
from stridewise.codegen.arguments import Signature
from stridewise.codegen.compiler import Generator, Source, generate, object_code
from stridewise.codegen.loader import C_FUNCTIONS, undefined_symbols
from stridewise.codegen.module import Module
from stridewise.codegen.routine import source_of
from stridewise.errors import CodegenError
from stridewise.native import driver, pool
from stridewise.native.arena import ALIGNMENT, aligned
from stridewise.native.image import WORD, Image
from stridewise.saved.embedded import assertions, processor, reading, runtime
from stridewise.saved.embedded.runtime import Base


class Linked(NamedTuple):
    """An image whose bases are numbered as `runtime.Base`, and the bytes of its arena."""

    image: Image
    arena: int


class Pack(NamedTuple):
    linked: Linked
    size: int  # of the constants that it makes


class Piece(NamedTuple):
    batch: int
    linked: Linked
    spare: Linked | None


class Program(NamedTuple):
    pieces: Sequence[Piece]
    sample_sizes: Sequence[int]


class Build(NamedTuple):
    """All that one target runs."""

    target: Target
    programs: Sequence[Program]
    pack: Pack
    spare_pack: Pack | None


def architecture_of(target: Target) -> str:
    return target.machine.triple.partition("-")[0]


def _portable(target: Target) -> Target:
    """A processor's name would let LLVM use instructions that the target does not list, and that nobody checks for."""
    machine = TARGETS[target.name].machine
    cpu = "x86-64" if machine.is_x86 else "generic"
    return replace(target, machine=replace(machine, cpu=cpu, tuning=machine.cpu))


@functools.cache
def _baseline(architecture: str) -> Target:
    """For code that runs before the processor is known, or that gains nothing from knowing it."""
    first = _portable(next(target for target in TARGETS.values() if architecture_of(target) == architecture))
    return replace(first, machine=replace(first.machine, features=frozenset(), tuning=""))


@functools.cache
def _runtime(architecture: str) -> list[bytes]:
    return [object_code(source_of(routine, _baseline(architecture))) for routine in runtime.ROUTINES]


class Library:
    """Give it the targets from the least capable on, and each takes over what it can of the code before it."""

    def __init__(self, architecture: str) -> None:
        self._module = Module(architecture)
        origin = self._module.add_data(bytes(WORD))  # so that no record lies at 0
        self._module.symbols |= {runtime.ORIGIN: origin, runtime.SEAL: origin}
        self._generated: dict[tuple[Generator, Signature, str], Source] = {}
        self._variants: dict[tuple[str, int], list[Source]] = {}
        self._sources: dict[str, Source] = {}

    def kernel(self, target: Target, generator: Generator, signature: Signature) -> Source:
        """For `link`. Nothing is compiled yet."""
        is_plain = isinstance(generator, driver.Driver | reading.Touch | reading.Literal | assertions.Check)
        target = _baseline(self._module.architecture) if is_plain else _portable(target)
        key = generator, signature, "" if is_plain else target.name
        if key not in self._generated:
            source = generate(generator, signature, target)
            text = source.text.replace(source.symbol, "")
            variants = self._variants.setdefault((text, target.vector_bytes), [])
            variants.append(source)
            source = next(other for other in variants if other.machine.features <= target.machine.features)
            self._generated[key] = self._sources[source.symbol] = source
        return self._generated[key]

    def _words(self, words: Sequence[int]) -> int:
        return self._module.add_data(array("q", words).tobytes(), WORD)

    def _list(self, items: Sequence[int]) -> int:
        return self._words([len(items), *items])

    def _table(self, linked: Linked | None) -> int:
        """Every pointer becomes one that the driver sets at each call, so a copy of the words is ready to run."""
        if linked is None:
            return 0
        image, module = linked.image, self._module
        fixed = [*(module.symbols[symbol] for symbol in image.kernels), *map(module.add_data, image.tables)]
        words, relocations = array("q", image.words), [len(image.relocations)]
        for word, slot in image.relocations:
            if slot < len(fixed):
                relocations += word, Base.CODE, words[word] + fixed[slot]
            else:
                relocations += word, Base.TABLE if slot == len(fixed) else slot - len(fixed) - 1, words[word]
            words[word] = 0
        lines = range(driver.HEADER, driver.HEADER + words[driver.LAUNCHES] * driver.LINE, driver.LINE)
        shares = [min(words[n + driver.ITEMS], words[n + driver.MOST_THREADS] or pool.MAX_THREADS) for n in lines]
        words[driver.SCRATCH_SIZE] = image.scratch
        words[driver.COUNTERS] = aligned(len(image.words)) // WORD
        words[driver.COUNTER_STRIDE] = aligned(WORD * len(lines)) // WORD
        places = fixed[0], self._words(words), len(image.words), self._words(relocations)
        return self._words([*_room(linked), *places, max([1, *shares])])

    def _program(self, program: Program) -> int:
        pieces = sorted(program.pieces, key=lambda piece: -piece.batch)
        records = [self._words([piece.batch, self._table(piece.linked), self._table(piece.spare)]) for piece in pieces]
        return self._words([self._list(records), self._words(program.sample_sizes)])

    def _build(self, build: Build) -> int:
        pieces = [piece for program in build.programs for piece in program.pieces]
        rooms = [_room(linked) for piece in pieces for linked in (piece.linked, piece.spare) if linked]
        features = processor.mask_of(TARGETS[build.target.name].machine.features)
        record = [*map(max, zip(*rooms, strict=True)), features, self._list(list(map(self._program, build.programs)))]
        for pack in (build.pack, build.spare_pack):
            record += (self._table(pack.linked), pack.size) if pack else (0, 0)
        return self._words(record)

    def finish(self, builds: Sequence[Build], inputs: int, outputs: int, batched: bool) -> Module:
        """Compile what the cache lacks, and lay out the records that `runtime` describes."""
        module = self._module
        for code in _runtime(module.architecture):
            module.add_object(code)
        if module.architecture == "x86_64":
            module.symbols |= {name: module.add_data(code) for name, code in processor.X86_CODE.items()}
        for source in self._sources.values():
            code = object_code(source)
            if unknown := undefined_symbols(code) - C_FUNCTIONS - {"pread"}:
                raise CodegenError(f"kernel {source.symbol} refers to unknown symbols: {', '.join(sorted(unknown))}")
            module.add_object(code)
        targets = self._list(list(map(self._build, builds)))
        module.symbols[runtime.ROOT] = self._words([targets, inputs, outputs, batched])
        return module


def _room(linked: Linked) -> tuple[int, int]:
    image = linked.image
    counters = aligned(WORD * array("q", image.words)[driver.LAUNCHES])
    return ALIGNMENT + aligned(len(image.words)) + linked.arena, counters + image.scratch

"""Puts one architecture's kernels, images and runtime into a module."""

import functools
import itertools
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from stridewise.codegen import TARGETS, Target
from stridewise.codegen.arguments import Signature
from stridewise.codegen.compiler import Generator, Source, generate, object_code
from stridewise.codegen.loader import check_imports
from stridewise.codegen.module import Module
from stridewise.codegen.routine import source_of, symbol_of
from stridewise.codegen.system import layer
from stridewise.codegen.target import baseline
from stridewise.layout.space import Guard, Kind
from stridewise.native import driver
from stridewise.native.image import WORD, Image
from stridewise.saved.embedded import assertions, processor, reading, records, runtime
from stridewise.system import PORTS

_TOO_LARGE = "tensors of fewer than 2**62 bytes"


class Pack(NamedTuple):
    image: Image  # whose bases are numbered as `records.Base`, as are those of the pieces
    size: int  # of the constants that it makes


class Stage(NamedTuple):
    image: Image
    guards: Sequence[Guard]  # that it checks


class Piece(NamedTuple):
    batch: int
    stages: Sequence[Stage]
    held: int  # how many buffers pass between them


class Program(NamedTuple):
    pieces: Sequence[Piece]
    example: Sequence[int]  # the sizes of its inputs, where a call gives none


class Build(NamedTuple):
    """All that one target runs."""

    target: Target
    programs: Sequence[Program]
    pack: Pack


def architecture_of(target: Target) -> str:
    return target.machine.triple.partition("-")[0]


def _portable(target: Target) -> Target:
    """A processor's name would let LLVM use instructions that the target does not list, and that nobody checks for."""
    machine = TARGETS[target.name].machine
    cpu = "x86-64" if machine.is_x86 else "generic"
    return replace(target, machine=replace(machine, cpu=cpu, tuning=machine.cpu))


@functools.cache
def _runtime(architecture: str) -> list[bytes]:
    return [object_code(source_of(routine, baseline(architecture))) for routine in runtime.ROUTINES]


class Library:
    """Give it the targets from the least capable on, and each takes over what it can of the code before it."""

    def __init__(self, architecture: str) -> None:
        self._module = Module(architecture)
        origin = self._module.add_data(bytes(WORD))  # so that no record lies at 0
        self._module.symbols |= {records.ORIGIN: origin, records.SEAL: origin}
        self._generated: dict[tuple[Generator, Signature, str], Source] = {}
        self._variants: dict[tuple[str, int], list[Source]] = {}
        self._sources: dict[str, Source] = {}

    def kernel(self, target: Target, generator: Generator, signature: Signature) -> Source:
        """For `link`. Nothing is compiled yet."""
        is_plain = isinstance(generator, driver.Driver | reading.Touch | reading.Literal | assertions.Check)
        target = baseline(self._module.architecture) if is_plain else _portable(target)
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

    def _image(self, stage: Stage, number: int, first_launch: int = 0) -> int:
        (image, guards), module = stage, self._module
        places = [*(module.symbols[symbol] for symbol in image.kernels), *map(module.add_data, image.tables)]
        texts = [(_TOO_LARGE, True), *((str(guard), guard.kind is Kind.RULE) for guard in guards)]
        listed = [word for text, is_rule in texts for word in (module.add_data(f"{text}\0".encode(), 1), is_rule)]
        words = self._words(image.placed(places))
        return self._words([number, places[0], words, len(image.words), self._words(listed), first_launch])

    def _piece(self, piece: Piece, numbers: Iterator[int]) -> int:
        firsts = itertools.accumulate((_word(stage.image, driver.LAUNCHES) for stage in piece.stages), initial=0)
        images = [self._image(stage, next(numbers), first) for stage, first in zip(piece.stages, firsts, strict=False)]
        return self._words([piece.batch, *images])

    def _program(self, program: Program, numbers: Iterator[int]) -> int:
        pieces = sorted(program.pieces, key=lambda piece: -piece.batch)
        return self._words([self._list([self._piece(x, numbers) for x in pieces]), self._list(program.example)])

    def _build(self, build: Build) -> int:
        numbers, features = itertools.count(), processor.mask_of(TARGETS[build.target.name].machine.features)
        programs = self._list([self._program(program, numbers) for program in build.programs])
        pack = self._image(Stage(build.pack.image, ()), next(numbers))
        pieces = [piece for program in build.programs for piece in program.pieces]
        sizes = max(_word(image, _word(image, driver.GIVEN)) for image in (x.stages[0].image for x in pieces))
        return self._words(
            [features, programs, pack, build.pack.size, next(numbers), max(x.held for x in pieces), sizes]
        )

    def finish(self, builds: Sequence[Build], inputs: int, outputs: int, batched: bool) -> Module:
        """Compile what the cache lacks, and lay out the `records`."""
        module = self._module
        for source in self._sources.values():
            module.add_object(object_code(source))
        check_imports("of a saved model", module.imports())
        for code in _runtime(module.architecture):
            module.add_object(code)
        if module.architecture == "x86_64":
            module.symbols |= {name: module.add_data(code) for name, code in processor.X86_CODE.items()}
        module.layers = {system: layer(module.architecture, system) for system in PORTS[module.architecture]}
        targets = self._list(list(map(self._build, builds)))
        module.symbols[records.ROOT] = self._words([targets, inputs, outputs, batched])
        return module


def stored(module: Module) -> tuple[dict[str, bytes], dict[str, Any]]:
    """A finished library as a file holds it: its parts, and what their description says."""
    code, imports = module.flat()
    entries = {entry.__name__: module.symbols[symbol_of(entry)] for entry in runtime.ENTRIES}
    parts, systems = {f"code.{module.architecture}": code}, {}
    for system, own in module.layers.items():
        parts[f"code.{module.architecture}.{system}"], needed = own.flat()
        systems[system] = {"entries": own.served(), "imports": needed}
    return parts, {"entries": entries, "imports": imports, "systems": systems}


def _word(image: Image, index: int) -> int:
    return memoryview(image.words).cast("q")[index]

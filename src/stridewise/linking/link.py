"""Neighbouring launches linked into an image, which runs in one native call."""

import struct
from array import array
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar

from stridewise.codegen import Function
from stridewise.codegen.arguments import Signature
from stridewise.codegen.compiler import Generator, Source
from stridewise.engines.procedure import Launch, Ref, Status, Table
from stridewise.native import driver
from stridewise.native.arena import aligned
from stridewise.native.image import WORD, Faults, Image

Location = tuple[int, int]  # an index into the call's base addresses, and an offset in bytes
Code = TypeVar("Code", Source, Function)
_KERNEL, _TABLE, _DRIVER, _BASE = range(4)  # the kinds of slot, in an image's order


class Located(NamedTuple):
    launch: Launch
    locate: Callable[[Ref], Location]  # where a pointer leads, unless to a table or a status


def link(launches: Sequence[Located], build: Callable[[Generator, Signature], Code]) -> tuple[Image, list[Code]]:
    """The image, and the code of each of its kernels.

    `build` is `compile_kernel` for the host's target, or `generate` for any target, which loads nothing.
    """
    code = [build(driver.Driver(), ())]
    kernels = {code[0].symbol: 0}
    built: dict[Hashable, Code] = {}
    tables: dict[bytes, int] = {}
    words = [0] * (driver.HEADER + driver.LINE * len(launches))
    words[driver.LAUNCHES] = len(launches)
    pointers: list[tuple[int, int, int]] = []  # a word, the kind of its slot, and which of that kind

    def point(ref: Ref, locate: Callable[[Ref], Location]) -> tuple[int, int, int]:
        if isinstance(ref.buffer, Table):
            return _TABLE, tables.setdefault(ref.buffer.array.tobytes("A"), len(tables)), ref.offset
        if isinstance(ref.buffer, Status):
            return _DRIVER, 0, WORD * (driver.FAULTS + Faults._fields.index(ref.buffer.fault))
        return _BASE, *locate(ref)

    for index, (launch, locate) in enumerate(launches):
        key = launch.kernel, launch.signature
        kernel = built.get(key) or built.setdefault(key, build(*key))
        if kernels.setdefault(kernel.symbol, len(code)) == len(code):
            code.append(kernel)
        line = driver.HEADER + index * driver.LINE
        pointers.append((line + driver.FUNCTION, _KERNEL, kernels[kernel.symbol]))
        words[line + driver.ITEMS], words[line + driver.ARGUMENTS] = launch.items, len(words)
        words[line + driver.MOST_THREADS] = launch.threads
        for value in launch.words:
            if isinstance(value, Ref):
                kind, which, offset = point(value, locate)
                pointers.append((len(words), kind, which))
                words.append(offset)
            else:
                words.append(struct.unpack("q", struct.pack("d", value))[0] if isinstance(value, float) else value)

    first = (0, len(code), len(code) + len(tables), len(code) + len(tables) + 1)
    relocations = tuple((word, first[kind] + which) for word, kind, which in pointers)
    scratch = aligned(max((launch.scratch for launch, _ in launches), default=0))
    return Image(tuple(kernels), tuple(tables), array("q", words).tobytes(), relocations, scratch), code

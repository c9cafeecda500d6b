"""The object file and the header through which C runs a saved model. The weights stay in the saved file."""

import importlib.resources
import math
import os
import re
import string
import struct
from collections.abc import Collection, Mapping
from typing import Any, BinaryIO

import numpy as np

from stridewise.codegen.compiler import object_code
from stridewise.codegen.module import COFF_START, Module
from stridewise.codegen.routine import symbol_of
from stridewise.codegen.system import windows
from stridewise.codegen.target import baseline
from stridewise.errors import ArgumentError
from stridewise.saved.embedded import records, runtime
from stridewise.saved.format import MAX_RANK, STATUS_BITS, Status, check_writable

_FIRST_LINE = "/* Written by stridewise export. */\n"
_SECTION_NAMES = (
    b"\0.text\0.rela.text\0.symtab\0.strtab\0.note.GNU-stack\0"  # no compiler lists just these, in this order
)
_MEANINGS = {
    Status.OK: "no error",
    Status.ARGUMENT: "a null pointer, or a program, batch or thread count that the model does not take",
    Status.UNREADABLE: "the saved file cannot be opened or read",
    Status.DAMAGED: "the saved file is damaged, or is not the one that was written with this object",
    Status.NO_TARGET: "the object has no target for this processor",
    Status.NO_MEMORY: "out of memory",
    Status.BAD_INDEX: "an index of an embedding or a gather is outside its table",
    Status.ZERO_DIVISOR: "an integer is divided by zero",
    Status.ASSERTION: "an assertion of the model does not hold for these inputs",
    Status.SHAPE: "the model does not take inputs of these shapes, or a size that it computes from them",
}


def name_for(path: str) -> str:
    """A C name like the file's."""
    name = "_".join(re.findall("[A-Za-z0-9]+", os.path.splitext(os.path.basename(path))[0]))
    return name if name[:1].isalpha() else f"model_{name}".rstrip("_")


def header_path(path: str) -> str:
    return f"{os.path.splitext(path)[0]}.h"


def object_paths(path: str, architectures: Collection[str]) -> dict[str, str]:
    """Linux's by architecture, and that of Windows."""
    stem = os.path.splitext(path)[0]
    paths = {name: f"{stem}.{name}.o" if len(architectures) > 1 else f"{stem}.o" for name in architectures}
    return paths | ({"windows": f"{stem}.windows.o"} if "x86_64" in architectures else {})


def _is_our_header(file: BinaryIO) -> bool:
    return file.read(len(_FIRST_LINE)) == _FIRST_LINE.encode()


def _is_our_object(file: BinaryIO) -> bool:
    if (start := file.read(len(COFF_START))) == COFF_START:  # a compiler writes more sections than one
        return b"\0allocate_pages\0" in file.read()
    return start.startswith(b"\x7fELF") and _SECTION_NAMES in file.read()


def check(path: str, name: Any, architectures: Collection[str]) -> None:
    """Refuse a name that C cannot take, and to overwrite a header or an object that somebody else made."""
    if not (isinstance(name, str) and re.fullmatch("[A-Za-z][A-Za-z0-9_]*", name)):
        raise ArgumentError(f"export: the C name must be a letter and then letters, digits or _, but is {name!r}")
    if path.endswith((".h", ".o")):
        raise ArgumentError(
            f"export: {path} is the name of a C file; give the saved model another, such as net.stridewise"
        )
    check_writable(header_path(path), _is_our_header)
    for place in object_paths(path, architectures).values():
        check_writable(place, _is_our_object)


def _literal(text: str) -> str:
    """Only letters and digits stand for themselves, so no text can end the string, or form a trigraph or a comment."""
    data = text.encode(errors="backslashreplace")
    return '"' + re.sub(rb"[^\w.]", lambda match: b"\\%03o" % match[0][0], data).decode() + '"'


def _header(name: str, description: Mapping[str, Any]) -> str:
    sizes: list[int] = []
    rows = []
    for program in description["programs"]:
        for port, shape in zip(
            description["inputs"] + description["outputs"], program["inputs"] + program["outputs"], strict=True
        ):
            size = -1 if -1 in shape else np.dtype(port["dtype"]).itemsize * math.prod(shape)
            fields = _literal(port["name"]), _literal(port["dtype"]), size, len(shape), f"sizes + {len(sizes)}"
            rows.append(f"        {{{', '.join(map(str, fields))}}},")
            sizes += shape
    ranks = {tuple(map(len, program["inputs"])) for program in description["programs"]}
    template = importlib.resources.files(__package__).joinpath("header.h.in").read_text(encoding="utf-8")
    return string.Template(_FIRST_LINE + template).substitute(
        name=name,
        rank=MAX_RANK,
        given=max(sum(map(len, description["programs"][0]["inputs"])), 1),
        results=1 + max(sum(2 + len(shape) for shape in program["outputs"]) for program in description["programs"]),
        takes_shapes=int(len(ranks) == 1 and not description["batch_sizes"]),
        open=int(bool(description["open"] or description["staged"])),
        shape=Status.SHAPE.value,
        refused=_MEANINGS[Status.SHAPE],
        again=Status.AGAIN.value,
        widths=", ".join(str(np.dtype(port["dtype"]).itemsize) for port in description["outputs"]),
        mask=(1 << STATUS_BITS) - 1,
        statuses=",\n".join(f"    STRIDEWISE_{status.name} = {status.value}" for status in _MEANINGS),
        meanings="\n".join(
            f'    case STRIDEWISE_{status.name}: return "{text}";' for status, text in _MEANINGS.items()
        ),
        programs=len(description["programs"]),
        inputs=len(description["inputs"]),
        outputs=len(description["outputs"]),
        batched=int(bool(description["batch_sizes"])),
        sizes=", ".join(map(str, sizes or [0])),
        ports="\n".join(rows),
    )


def contents(
    path: str, name: str, description: Mapping[str, Any], modules: Mapping[str, Module], seal: tuple[int, int]
) -> dict[str, list[Any]]:
    """The files that go beside the saved model at `path`: the header, and an object for each platform."""
    for module in modules.values():
        module.symbols[records.SEAL] = module.add_data(struct.pack("<2q", *seal))
    entries = {f"{name}_{entry.__name__}": entry for entry in runtime.C_ENTRIES}
    exports, paths = {public: symbol_of(entry) for public, entry in entries.items()}, object_paths(path, modules)
    files = {paths[key]: [module.relocatable(exports)] for key, module in modules.items()}
    if "windows" in paths:
        gates = windows.gates({f"gate_{symbol_of(entry)}": entry for entry in entries.values()}, baseline("x86_64"))
        gated = {public: f"gate_{symbol}" for public, symbol in exports.items()}
        files[paths["windows"]] = [modules["x86_64"].coff(gated, [object_code(gates)], windows.IMPORTED)]
    return {**files, header_path(path): [_header(name, description).encode()]}

"""The object file and the header through which C runs a saved model. The weights stay in the saved file."""

import math
import os
import re
import string
import struct
from collections.abc import Collection, Mapping
from typing import Any, BinaryIO

import numpy as np

from stridewise.codegen.module import Module
from stridewise.codegen.routine import symbol_of
from stridewise.errors import ArgumentError
from stridewise.saved.embedded import runtime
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
    Status.SHAPE: "the model does not take inputs of these shapes",
}
_HEADER = string.Template(
    _FIRST_LINE
    + """\
#ifndef STRIDEWISE_MODEL_${name}_H
#define STRIDEWISE_MODEL_${name}_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#ifndef STRIDEWISE_TYPES_1
#define STRIDEWISE_TYPES_1

typedef enum {
$statuses
} stridewise_status;

static inline const char *stridewise_status_text(stridewise_status status) {
    switch (status) {
$meanings
    }
    return "an unknown status";
}

/* An input or an output: dense and row-major. In a batched model the shape and the bytes are those of one sample. */
typedef struct {
    const char *name;  /* UTF-8 */
    const char *dtype; /* as NumPy spells it */
    int64_t bytes;
    int64_t rank;
    const int64_t *shape;
} stridewise_port;

#endif

#ifndef STRIDEWISE_TYPES_2
#define STRIDEWISE_TYPES_2

typedef struct {
    int64_t rank;
    int64_t sizes[$rank];
} stridewise_shape;

#endif

/* There is a program for each set of shapes. A batched model takes any number of samples. Where sizes
   are open, the ports have one of the shapes that each program takes. */
enum { ${name}_PROGRAMS = $programs, ${name}_INPUTS = $inputs, ${name}_OUTPUTS = $outputs, ${name}_BATCHED = $batched };

/* A program's inputs, and then its outputs. */
static inline const stridewise_port *${name}_ports(int64_t program) {
    static const int64_t sizes[] = {$sizes};
    static const stridewise_port ports[] = {
$ports
    };
    return program >= 0 && program < ${name}_PROGRAMS ? ports + program * (${name}_INPUTS + ${name}_OUTPUTS) : 0;
}

typedef struct ${name}_model ${name}_model;

/* Read and pack the weights of the saved file that was written with this header. With 0 threads, the model uses the
   cores that the affinity mask and the container's quota allow. */
stridewise_status ${name}_create(const char *path, int64_t threads, ${name}_model **model);

/* Fill the outputs, which must overlap neither each other nor the inputs. `batch` is 1 unless the model is batched.
   Several threads may run one model at once. */
stridewise_status ${name}_run(
    ${name}_model *model, int64_t program, int64_t batch, const void *const *inputs, void *const *outputs);

/* Only for the two functions below. */
int64_t ${name}_shapes(${name}_model *model, const int64_t *sizes, int64_t *result);
int64_t ${name}_run_sized(
    ${name}_model *model, const int64_t *sizes, const void *const *inputs, void *const *outputs, int64_t *stamps);
static inline int ${name}_list_sizes(const stridewise_shape *shapes, int64_t *sizes) {
    for (int i = 0; i < ${name}_INPUTS; i++) {
        if (shapes[i].rank != ${name}_ports(0)[i].rank) return 0;
        for (int dim = 0; dim < shapes[i].rank; dim++) *sizes++ = shapes[i].sizes[dim];
    }
    return 1;
}

/* The shapes of the outputs, for inputs of these shapes. If the model does not take them, `*rule` names the rule that
   they break, unless `rule` is null. A batched model has neither this function nor the next. */
static inline stridewise_status ${name}_output_shapes(
    ${name}_model *model, const stridewise_shape *inputs, stridewise_shape *outputs, const char **rule) {
    int64_t sizes[$given], result[1 + ${name}_OUTPUTS * (1 + $rank)], *next = result + 1;
    if (!inputs || !outputs) return STRIDEWISE_ARGUMENT;
    if (rule) *rule = "inputs of the ranks that their ports have";
    if (!${name}_list_sizes(inputs, sizes)) return (stridewise_status)$shape;
    int64_t status = ${name}_shapes(model, sizes, result);
    if (rule) *rule = status == $shape ? (const char *)(intptr_t)result[0] : "";
    for (int i = 0; !status && i < ${name}_OUTPUTS; i++) {
        outputs[i].rank = *next++;
        for (int dim = 0; dim < outputs[i].rank; dim++) outputs[i].sizes[dim] = *next++;
    }
    return (stridewise_status)status;
}

/* As `${name}_run`, for inputs of these shapes and outputs of those that `${name}_output_shapes` gives. */
static inline stridewise_status ${name}_run_shapes(
    ${name}_model *model, const stridewise_shape *shapes, const void *const *inputs, void *const *outputs) {
    int64_t sizes[$given];
    if (!shapes) return STRIDEWISE_ARGUMENT;
    if (!${name}_list_sizes(shapes, sizes)) return (stridewise_status)$shape;
    return (stridewise_status)(${name}_run_sized(model, sizes, inputs, outputs, 0) & $mask);
}

/* Free the memory and end the threads. No call may be running. A null pointer is ignored. */
void ${name}_destroy(${name}_model *model);

#ifdef __cplusplus
}
#endif

#endif
"""
)


def name_for(path: str) -> str:
    """A C name like the file's."""
    name = "_".join(re.findall("[A-Za-z0-9]+", os.path.splitext(os.path.basename(path))[0]))
    return name if name[:1].isalpha() else f"model_{name}".rstrip("_")


def header_path(path: str) -> str:
    return f"{os.path.splitext(path)[0]}.h"


def object_paths(path: str, architectures: Collection[str]) -> dict[str, str]:
    stem = os.path.splitext(path)[0]
    return {name: f"{stem}.{name}.o" if len(architectures) > 1 else f"{stem}.o" for name in architectures}


def _is_our_header(file: BinaryIO) -> bool:
    return file.read(len(_FIRST_LINE)) == _FIRST_LINE.encode()


def _is_our_object(file: BinaryIO) -> bool:
    return file.read(4) == b"\x7fELF" and _SECTION_NAMES in file.read()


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
            size = np.dtype(port["dtype"]).itemsize * math.prod(shape)
            fields = _literal(port["name"]), _literal(port["dtype"]), size, len(shape), f"sizes + {len(sizes)}"
            rows.append(f"        {{{', '.join(map(str, fields))}}},")
            sizes += shape
    return _HEADER.substitute(
        name=name,
        rank=MAX_RANK,
        given=max(sum(map(len, description["programs"][0]["inputs"])), 1),
        shape=Status.SHAPE.value,
        mask=(1 << STATUS_BITS) - 1,
        statuses=",\n".join(f"    STRIDEWISE_{status.name} = {status.value}" for status in Status),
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
    """The files that go beside the saved model at `path`: the header, and an object for each architecture."""
    for module in modules.values():
        module.symbols[runtime.SEAL] = module.add_data(struct.pack("<2q", *seal))
    exports = {f"{name}_{entry.__name__}": symbol_of(entry) for entry in runtime.C_ENTRIES}
    files = {place: [modules[key].relocatable(exports)] for key, place in object_paths(path, modules).items()}
    return {**files, header_path(path): [_header(name, description).encode()]}

"""torch's sources for `export`: a module or a function, an `ExportedProgram`, and a .pt2 file."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram

import stridewise.compat.quantized  # noqa: F401 (a .pt2 file may name its operators)
from stridewise.compat import tracing
from stridewise.compat.capture import uncompiled
from stridewise.engines.dtypes import TO_TORCH
from stridewise.errors import FileError, FormatError
from stridewise.ir.traced import Traced
from stridewise.native.arena import check_allocatable
from stridewise.pytorch.export.capture import captured, declared_inputs, program_of, reported
from stridewise.pytorch.export.lowering import dtype_of, lowered
from stridewise.saved.export.examples import Example, Given, is_tensor, type_of
from stridewise.saved.export.sources import Declared, Source, Stored


def _stand_ins(example: Example) -> list[torch.Tensor]:
    """torch traces with fakes of these, so their pages are never touched."""
    for x in example.types:
        check_allocatable(*x)
    return [torch.empty(x.shape, dtype=TO_TORCH[x.dtype], device="cpu") for x in example.types]


class _Callable:
    def __init__(self, model: Callable[..., Any]) -> None:
        self._model = uncompiled(model)

    def read(self, given: Given) -> Example:
        leaves, structure = tracing.flattened(given)
        others = {n: x.item() if isinstance(x, np.generic) else x for n, x in enumerate(leaves) if not is_tensor(x)}
        return Example(tuple(map(type_of, filter(is_tensor, leaves))), (structure, others))

    @torch.inference_mode(False)
    def trace(self, example: Example) -> Traced:
        (structure, others), tensors = example.settings, _stand_ins(example)
        rest = iter(tensors)
        given = structure.unflatten([others[n] if n in others else next(rest) for n in range(structure.num_leaves)])
        program = program_of(self._model, *((), given) if isinstance(given, dict) else (given, {}))
        return lowered(captured(program, tensors))


class _Program(Stored):
    def __init__(self, program: ExportedProgram) -> None:
        self._program, inputs = program, []
        for name, x in declared_inputs(program).items():
            shape = tuple(size if isinstance(size, int) else str(size) for size in x.shape)
            inputs.append(Declared(name, dtype_of(f"input {name!r}", x.dtype), shape))
        super().__init__(inputs)

    @torch.inference_mode(False)
    def trace(self, example: Example) -> Traced:
        return lowered(captured(self._program, _stand_ins(example)))


@torch.inference_mode(False)
def from_file(path: str) -> Stored:
    try:
        file = open(path, "rb")  # noqa: SIM115
    except OSError as error:
        raise FileError.of(error, "read", path) from None
    with file, reported(f"torch cannot load {path}", FormatError):
        program = torch.export.load(file)
    return _Program(program)


def source_of(source: Any) -> Source:
    return _Program(source) if isinstance(source, ExportedProgram) else _Callable(source)

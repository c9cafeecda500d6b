"""The things that can be exported. Each gives a graph for an example."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch.export import ExportedProgram

import stridewise.compat.quantized  # noqa: F401 (a .pt2 file may name its operators)
from stridewise.compat.capture import uncompiled
from stridewise.compat.shadow import tree_leaves, tree_map_only
from stridewise.engines.dtypes import TO_TORCH
from stridewise.errors import ArgumentError, ArgumentTypeError, DTypeError, FileError, FormatError, ShapeError
from stridewise.ir.traced import Traced
from stridewise.pytorch.export.capture import captured, declared_inputs, program_of, reported
from stridewise.pytorch.export.lowering import lowered

Example = tuple[Any, ...] | dict[str, Any]


class Declared(NamedTuple):
    """An input of a stored model. A size that is left open is a name, or None."""

    name: str
    dtype: torch.dtype
    shape: tuple[int | str | None, ...] | None


class Source(Protocol):
    def trace(self, example: Example) -> Traced: ...


def _tensor(array: np.ndarray) -> torch.Tensor:
    if array.dtype.name == "bfloat16":
        return _tensor(array.astype(np.float32)).bfloat16()
    try:
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
    except TypeError:
        raise DTypeError(f"export: an example input is an array of {array.dtype}, which is no tensor's type") from None


def resized(example: Example, batch: int | None) -> Example:
    """With tensors in place of arrays: each new, row-major and on the CPU, and of `batch` samples if that is given."""

    def fresh(x: torch.Tensor) -> torch.Tensor:
        if batch is not None and x.ndim == 0:
            raise ShapeError("export: batch_sizes needs a dimension 0 in every input, but one has no dimensions")
        return torch.empty(x.shape if batch is None else (batch, *x.shape[1:]), dtype=x.dtype, device="cpu")

    return tree_map_only(torch.Tensor, fresh, tree_map_only(np.ndarray, _tensor, example))


def tensors_of(example: Example) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(example) if isinstance(leaf, torch.Tensor)]


class _Callable:
    def __init__(self, model: Callable[..., Any]) -> None:
        self._model = uncompiled(model)

    def trace(self, example: Example) -> Traced:
        program = program_of(self._model, *((), example) if isinstance(example, dict) else (example, {}))
        return lowered(captured(program, tensors_of(example)))


class Stored:
    """A model that declares its inputs."""

    def __init__(self, inputs: Sequence[Declared], trace: Callable[[list[torch.Tensor]], Traced]) -> None:
        self.inputs, self._trace = inputs, trace

    def _takes(self) -> str:
        def spelled(name: str, dtype: torch.dtype, shape: Any) -> str:
            sizes = "..." if shape is None else ", ".join("?" if size is None else str(size) for size in shape)
            return f"{name!r} {str(dtype).removeprefix('torch.')}[{sizes}]"

        return ", ".join(spelled(*declared) for declared in self.inputs)

    def example(self, sizes: Mapping[str, int], batch: int | None) -> Example:
        """From the declared shapes. An open size is looked up by its name, or as `INPUT:DIMENSION`."""
        unused, tensors = set(sizes), []
        for name, dtype, declared in self.inputs:
            if declared is None:
                raise ArgumentError(f"export: the model does not state the rank of {name!r}, so give example inputs")
            shape = []
            for dim, size in enumerate(declared):
                keys = [] if isinstance(size, int) else [key for key in (f"{name}:{dim}", size) if key in sizes]
                unused.difference_update(keys)
                shape.append(sizes[str(keys[0])] if keys else batch if batch and dim == 0 else size)
                if not isinstance(shape[-1], int):
                    raise ArgumentError(
                        f"export: the model takes {self._takes()}, and leaves dimension {dim} of {name!r} open; "
                        f"give example inputs, or on the command line --dim {size or f'{name}:{dim}'}=SIZE"
                    )
            tensors.append(torch.empty(shape, dtype=dtype, device="cpu"))  # type: ignore[arg-type]
        if unused:
            raise ArgumentError(f"export: the model has no open dimension {min(unused)!r}; it takes {self._takes()}")
        return tuple(tensors)

    def trace(self, example: Example) -> Traced:
        names = [declared.name for declared in self.inputs]
        if isinstance(example, dict) and set(example) != set(names):
            raise ArgumentTypeError(f"export: the example names {list(example)}, but the model takes {self._takes()}")
        tensors = tensors_of(tuple(map(example.get, names)) if isinstance(example, dict) else example)
        if len(tensors) != len(names):
            raise ArgumentTypeError(f"export: the example has {len(tensors)} inputs; the model takes {self._takes()}")
        for tensor, (name, dtype, _) in zip(tensors, self.inputs, strict=True):
            if tensor.dtype is not dtype:
                raise DTypeError(f"export: the example of {name!r} is {tensor.dtype}; the model takes {self._takes()}")
        return self._trace(tensors)


def _from_program(program: ExportedProgram) -> Stored:
    inputs = [
        Declared(name, x.dtype, tuple(size if isinstance(size, int) else str(size) for size in x.shape))
        for name, x in declared_inputs(program).items()
    ]
    return Stored(inputs, lambda tensors: lowered(captured(program, tensors)))


def _from_onnx(path: str) -> Stored:
    from stridewise.onnx import OnnxModel  # it needs an optional package

    model = OnnxModel(path)
    inputs = [Declared(name, TO_TORCH[dtype], shape) for name, dtype, shape in model.inputs]
    return Stored(inputs, lambda tensors: model.trace([tuple(x.shape) for x in tensors]))


def from_file(path: str) -> Stored:
    if path.lower().endswith(".onnx"):
        return _from_onnx(path)
    if not path.lower().endswith(".pt2"):
        raise ArgumentError(f"export: expected the path of a .pt2 or an .onnx file, but got {path!r}")
    try:
        file = open(path, "rb")  # noqa: SIM115
    except OSError as error:
        raise FileError.of(error, "read", path) from None
    with file, reported(f"torch cannot load {path}", FormatError):
        program = torch.export.load(file)
    return _from_program(program)


def source_of(source: Any) -> Source:
    if isinstance(source, Stored):
        return source
    if isinstance(source, ExportedProgram):
        return _from_program(source)
    if isinstance(source, str | os.PathLike):
        return from_file(os.fsdecode(source))
    if not callable(source):
        raise ArgumentTypeError(
            "export: expected a module, a function, an ExportedProgram or the path of a .pt2 or an .onnx file, "
            f"but got {type(source).__name__}"
        )
    return _Callable(source)

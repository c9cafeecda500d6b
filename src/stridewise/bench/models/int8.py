"""Quantises a model with torchao, as a user who is after speed would."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from stridewise.bench.kept import Shelf
from stridewise.bench.terminal import one_line
from stridewise.compat.shadow import tree_leaves
from stridewise.errors import UnsupportedError
from stridewise.optional import require

Batches = Sequence[tuple[Any, ...]]
_FILE = "model.pt2"


def _torchao(module: str) -> Any:
    return require(f"torchao.quantization.pt2e.{module}", "--dtype int8", extra="int8")


def x86_quantizer() -> Any:
    """Importing this module of torchao also teaches Inductor its int8 patterns."""
    return _torchao("quantizer.x86_inductor_quantizer")


@torch.no_grad()
def quantize(model: nn.Module, batches: Batches, any_size: bool = False) -> nn.Module:
    """Static quantisation, calibrated on `batches`: uint8 activations, and int8 weights scaled for each channel.

    With `any_size` the result takes the other shapes that the model does.
    """
    open_sizes = torch.export.ShapesCollection()
    for x in tree_leaves(batches[0]):
        if isinstance(x, torch.Tensor):
            open_sizes[x] = [torch.export.Dim.AUTO] * x.ndim
    x86, flow = x86_quantizer(), _torchao("quantize_pt2e")
    quantizer = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config())
    try:
        program = torch.export.export(model, batches[0], dynamic_shapes=open_sizes if any_size else None)
        observed = flow.prepare_pt2e(program.module(), quantizer)
        for batch in batches:
            observed(*batch)
        return flow.convert_pt2e(observed)
    except Exception as error:  # export runs the user's code, and its errors have no common base
        raise UnsupportedError(f"--dtype int8: torchao could not quantise the model: {one_line(error)}") from error


def quantize_onto(shelf: Shelf, load: Callable[[], tuple[nn.Module, Batches]]) -> Path:
    """The folder of the quantised model. `load` is called only if the shelf lacks it."""

    def write(folder: Path) -> None:
        model, batches = load()
        torch.export.save(torch.export.export(quantize(model, batches), batches[0]), folder / _FILE)

    return shelf.get("torchao", write, ("torch", "torchao"))


@functools.lru_cache(maxsize=1)
def _program(folder: Path) -> torch.export.ExportedProgram:
    _torchao("quantize_pt2e")  # defines the operators that the file names
    return torch.export.load(folder / _FILE)


def read_quantized(folder: Path) -> nn.Module:
    return _program(folder).module()

"""Tells a MODEL that is a file from one that is built, and opens it."""

import contextlib
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import typer

import stridewise as sw
from stridewise.errors import ArgumentError
from stridewise.saved.model import Model

_SOURCES = (".pt2", ".onnx")
_FOR_BUILT_MODELS = (
    *("size", "shape", "sequence_length", "dtype", "autocast", "device", "channels_last", "pretrained", "image"),
    *("train", "freeze_norm", "keep", "against", "jobs", "allocator", "plot", "baseline"),
)


def is_source(name: str) -> bool:
    return name.lower().endswith(_SOURCES) and not os.path.isdir(name)


def is_onnx(name: str) -> bool:
    return name.lower().endswith(".onnx")


def is_file(name: str) -> bool:
    """A file that happens to be called `resnet50` does not hide timm's model."""
    return is_source(name) or name.endswith(".stridewise") or (os.path.isfile(name) and not name.isidentifier())


def check_options(context: typer.Context, name: str) -> None:
    """Refuse the options that mean nothing for this kind of MODEL, which would otherwise be ignored in silence."""
    idle: tuple[str, ...]
    if is_source(name):
        idle, kind = (*_FOR_BUILT_MODELS, "program"), "a file that states its own inputs and weights"
        idle = tuple(option for option in idle if option != "against" or not is_onnx(name))
    elif is_file(name):
        idle, kind = (*_FOR_BUILT_MODELS, "dim", "tune"), "a saved model, whose plans are fixed"
    else:
        idle, kind = ("dim", "program"), "a model that is built, and not read from a file"
    for parameter in context.command.params:
        source = context.get_parameter_source(parameter.name) if parameter.name in idle else None
        if source is not None and source.name == "COMMANDLINE":
            raise ArgumentError(f"{parameter.opts[0]} does not apply to {name}, which is {kind}")


def named_sizes(dims: Sequence[str] | None) -> dict[str, int]:
    for text in dims or ():
        if not re.fullmatch(r".+=[0-9]+", text):
            raise ArgumentError(f"--dim expects NAME=SIZE, such as sequence=128, but got {text!r}")
    return {name: int(size) for name, _, size in (text.rpartition("=") for text in dims or ())}


def export_source(name: str, path: str, dims: Sequence[str] | None, batches: Sequence[int] | None, **rest: Any) -> None:
    """`sw.export` of a .pt2 or an .onnx file."""
    sizes = named_sizes(dims)

    from stridewise.saved.export.sources import from_file

    with contextlib.redirect_stdout(sys.stderr):
        source = from_file(name)
        example = source.example(sizes, batches[0] if batches else None)
        sw.export(source, example, path, batch_sizes=batches or None, **rest)


@contextlib.contextmanager
def as_saved(
    name: str, dims: Sequence[str] | None, batches: Sequence[int] | None, threads: int | None, **policy: Any
) -> Iterator[str]:
    """The path of a saved model: the file itself, or a temporary one that is made from it for this processor."""
    if not is_source(name):
        yield name
        return

    import torch

    from stridewise.codegen import host_target

    if (target := host_target()) is None:
        raise ArgumentError(f"{name} cannot be run here, for stridewise has no kernels for this platform")
    if threads:
        torch.set_num_threads(threads)
    with tempfile.TemporaryDirectory(prefix="stridewise-") as folder:
        path = os.path.join(folder, "model.stridewise")
        export_source(name, path, dims, batches, targets=target.name, policy=sw.Policy(**policy))
        yield path


def draw_inputs(model: Model, program: int, batch: int | None) -> list[np.ndarray]:
    """Seeded noise. Wide integers may be indices, and are zero, which every table has."""
    count = len(model.batch_sizes or [None])
    generator, inputs = np.random.default_rng(0), []
    for _, dtype, shapes in model.inputs:
        shape = shapes[program * count]
        if batch and model.batch_sizes:
            shape = (batch, *shape[1:])
        elif batch and shape[:1] != (batch,):
            raise ArgumentError(f"--batch {batch}: the model was exported without batch sizes, for {list(shape)} only")
        noise = generator.standard_normal(shape) if dtype.kind == "f" else np.full(shape, dtype.itemsize == 1)
        inputs.append(np.asarray(noise, dtype))
    return inputs

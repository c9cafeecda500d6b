"""Tells a MODEL that is a file from one that is built, and opens it."""

import contextlib
import itertools
import os
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import typer

import stridewise as sw
from stridewise.errors import ArgumentError
from stridewise.explaining import exported_here, is_source
from stridewise.saved.model import Model

_FOR_BUILT_MODELS = (
    *("size", "shape", "sequence_length", "dtype", "autocast", "device", "channels_last", "pretrained", "image"),
    *("train", "freeze_norm", "keep", "against", "jobs", "allocator", "plot", "baseline"),
)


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


def open_source(name: str, dims: Sequence[str] | None, batches: Sequence[int] | None) -> tuple[Any, list[Any]]:
    """What `sw.export` takes for a .pt2 or an .onnx file, and an example for each combination of the `dims`."""
    sizes: dict[str, list[int]] = {}
    for text in dims or ():
        if not (found := re.fullmatch(r"(.+)=([0-9]+)", text)):
            raise ArgumentError(f"--dim expects NAME=SIZE, such as sequence=128, but got {text!r}")
        sizes.setdefault(found[1], []).append(int(found[2]))

    from stridewise.saved.export.sources import from_file

    source = from_file(name)
    combinations = [dict(zip(sizes, each, strict=True)) for each in itertools.product(*sizes.values())]
    return source, [source.example(each, batches[0] if batches else None) for each in combinations]


@contextlib.contextmanager
def loaded(
    name: str, dims: Sequence[str] | None, batches: Sequence[int] | None, threads: int | None, **policy: Any
) -> Iterator[Model]:
    """The file itself if it is a saved model, or else one that is made from it for this processor."""
    if not is_source(name):
        yield sw.load(name, threads)
        return
    with contextlib.ExitStack() as stack:
        with contextlib.redirect_stdout(sys.stderr):  # what torch prints is not part of the report
            source, examples = open_source(name, dims, batches)
            if len(examples) > 1:
                raise ArgumentError("--dim gives one dimension several sizes, which only export takes")
            settings = {"batch_sizes": batches or None, "policy": sw.Policy(**policy)}
            model = stack.enter_context(exported_here(source, examples, threads, **settings))
        yield model

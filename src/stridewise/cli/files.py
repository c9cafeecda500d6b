"""Tells a MODEL that is a file from one that is built, and opens it."""

import contextlib
import itertools
import os
import re
import statistics
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import typer

import stridewise as sw
from stridewise.errors import ArgumentError
from stridewise.explaining import exported_here, is_onnx, is_source, open_sizes_of
from stridewise.saved.model import Model

_FOR_BUILT_MODELS = (
    *("size", "shape", "sequence_length", "dtype", "autocast", "device", "channels_last", "pretrained", "image"),
    *("train", "freeze_norm", "dropout", "keep", "against", "jobs", "allocator", "plot", "baseline"),
)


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
        idle, kind = (*_FOR_BUILT_MODELS, "tune", "precision"), "a saved model, whose plans are fixed"
    else:
        idle, kind = ("dim", "program", "stream"), "a model that is built, and not read from a file"
        idle = idle[context.command.name == "export" :]
    for parameter in context.command.params:
        source = context.get_parameter_source(parameter.name) if parameter.name in idle else None
        if source is not None and source.name == "COMMANDLINE":
            raise ArgumentError(f"{parameter.opts[0]} does not apply to {name}, which is {kind}")


class Dims(NamedTuple):
    """What `--dim` gives, by name. An end of a range may be missing."""

    sizes: dict[str, list[int]]
    ranges: dict[str, tuple[int | None, int | None]]

    @staticmethod
    def of(texts: Sequence[str] | None) -> "Dims":
        dims = Dims({}, {})
        for text in texts or ():
            if not (found := re.fullmatch(r"(.+)=(?:([0-9]{1,18})|([0-9]{0,18}):([0-9]{0,18}))", text)):
                raise ArgumentError(f"--dim expects NAME=SIZE or NAME=LOW:HIGH, such as length=1:512, but got {text!r}")
            name, size, low, high = found.groups()
            if size:
                dims.sizes.setdefault(name, []).append(int(size))
            elif name in dims.ranges or (low and high and int(low) > int(high)):
                raise ArgumentError(f"--dim takes one range for a name, from low to high, but got {text!r}")
            else:
                dims.ranges[name] = int(low) if low else None, int(high) if high else None
        return dims

    def single(self) -> dict[str, int]:
        if any(len(sizes) > 1 for sizes in self.sizes.values()):
            raise ArgumentError("--dim gives one dimension several sizes, which only export takes")
        return {name: size for name, (size,) in self.sizes.items()}

    def dynamic_shapes(self) -> dict[str, tuple[int | None, ...]]:
        """Sizes beside a range say what is typical. Without one they span it."""
        spans = {name: (min(sizes), max(sizes)) for name, sizes in self.sizes.items()} | self.ranges
        usual = {name: statistics.median_low(sizes) for name, sizes in self.sizes.items()}
        return {name: (*span, usual.get(name)) for name, span in spans.items()}


def open_source(name: str, dims: Dims, batches: Sequence[int] | None, *, to_run: bool = False) -> dict[str, Any]:
    """The arguments of `sw.export` for a .pt2 or an .onnx file. If no size stays open, each combination is an example.

    `to_run` lets `batches` be typical values of an open batch.
    """
    from stridewise.saved.export.sources import from_file

    source, batch = from_file(name), batches[0] if batches else None
    if not dims.ranges and (source.is_fixed_by(dims.sizes, bool(batch)) or (batch and not to_run)):
        combinations = [dict(zip(dims.sizes, each, strict=True)) for each in itertools.product(*dims.sizes.values())]
        examples = [source.example(each, batch) for each in combinations]
        return {"source": source, "example_inputs": examples, "batch_sizes": batches or None}
    if batch and not to_run:
        raise ArgumentError("--batch is for fixed shapes; beside a range, leave the batch open, or fix it with --dim")
    shapes = dims.dynamic_shapes()
    for port, _, shape in source.inputs if batch else ():
        if shape and not isinstance(shape[0], int) and shape[0] not in shapes:
            shapes.setdefault(f"{port}:0", (None, None, batch))
    return {"source": source, "example_inputs": None, "dynamic_shapes": shapes}


@contextlib.contextmanager
def loaded(
    name: str, dims: Dims, batches: Sequence[int] | None, threads: int | None, **policy: Any
) -> Iterator[tuple[Model, dict[str, int]]]:
    """The file itself if `sw.load` can do what is asked, or else an export of it for this processor.

    With it come the sizes to run it at, of those that are open in it.
    """
    sizes = dims.single()
    if not is_source(name) or (is_onnx(name) and not (any(dims) or batches or policy["tune"])):
        precision = policy.get("float32_precision")
        yield sw.load(name, threads, sw.Policy(float32_precision=precision) if precision else None), sizes
        return
    with contextlib.ExitStack() as stack:
        with contextlib.redirect_stdout(sys.stderr):  # what torch prints is not part of the report
            arguments = open_source(name, dims, batches, to_run=True)
            model = stack.enter_context(exported_here(**arguments, threads=threads, policy=sw.Policy(**policy)))
        yield model, {key: size for key, size in sizes.items() if key in dims.ranges and open_sizes_of(model)}

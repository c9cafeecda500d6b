"""`stridewise export`: a model as a file that runs without torch, and as an object and a header for C."""

import contextlib
import dataclasses
import itertools
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

import stridewise as sw
from stridewise.bench.models.spec import ModelSpec
from stridewise.cli import files, info, options
from stridewise.errors import ArgumentError
from stridewise.optional import require

_PLACES = {  # by an input's rank
    1: {"batch": 0},
    2: {"batch": 0, "length": 1},
    3: {"batch": 0, "length": -1},
    4: {"batch": 0, "height": -2, "width": -1},
}

Output = Annotated[
    Path | None, typer.Option("--output", "-o", help="The file to write.", show_default="MODEL's name.stridewise")
]
Batches = Annotated[
    list[int] | None,
    typer.Option(
        "--batch",
        "-b",
        min=1,
        help="Serve any batch, in pieces of this size; repeat for several. `--dim batch=1:` needs no pieces.",
        show_default="fixed",
    ),
]
Sizes = Annotated[list[str] | None, typer.Option(metavar="N|HxW", help="Image size; repeat for several.")]
Shapes = Annotated[list[str] | None, typer.Option(metavar="CxHxW", help="Shape of one sample; repeat for several.")]
Lengths = Annotated[
    list[int] | None,
    typer.Option("--sequence-length", "--seq-len", min=1, help="For a Hugging Face encoder; repeat for several."),
]
Targets = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME",
        help="A target such as avx2 or neon, or x86_64 or aarch64 for all of theirs; repeat for several.",
        show_default="this architecture",
    ),
]
WithC = Annotated[bool, typer.Option("--c/--no-c", help="Also write an object file and a header.")]
CName = Annotated[
    str | None, typer.Option(metavar="NAME", help="What the C functions start with.", show_default="the file's")
]


def export(
    context: typer.Context,
    model: options.Model,
    output: Output = None,
    batch: Batches = None,
    size: Sizes = None,
    shape: Shapes = None,
    sequence_length: Lengths = None,
    dim: options.Dims = None,
    dtype: options.DType = "float32",
    autocast: options.Autocast = False,
    pretrained: options.Pretrained = False,
    image: options.Image = None,
    target: Targets = None,
    threads: options.Threads = None,
    precision: options.Precision = None,
    tune: options.Tune = False,
    with_c: WithC = True,
    c_name: CName = None,
) -> None:
    """Save a model as a file that runs without torch, with an object file and a header for C."""
    if files.is_file(model) and not files.is_source(model):
        raise ArgumentError(f"export reads .pt2 and .onnx files, and {model} is neither")
    files.check_options(context, model)
    if c_name and not with_c:
        raise ArgumentError("give either --c-name or --no-c, not both")
    dims = files.Dims.of(dim)
    samples = [options.sample_shape(*pair) for pair in itertools.product(size or [None], shape or [None])]  # type: ignore[list-item]

    from stridewise.saved import c_files, format

    stem = Path(model).stem if files.is_source(model) else model.replace(":", "/").rstrip("/").rpartition("/")[2]
    path = str(output or f"{stem}.stridewise")
    format.check_writable(path)
    name = c_name or c_files.name_for(path) if with_c else None
    policy = sw.Policy(tune=tune, float32_precision=precision)
    settings: dict[str, Any] = {"targets": target or None, "policy": policy, "c_name": name}
    with contextlib.redirect_stdout(sys.stderr):  # what the model prints is not part of the report
        if files.is_source(model):
            sw.export(**files.open_source(model, dims, batch), path=path, threads=threads, **settings)
        else:
            first = ModelSpec(model, None, None, dtype, "cpu", False, pretrained, image, None, autocast, as_built=True)
            specs = [
                dataclasses.replace(first, shape=sample, sequence_length=length)
                for sample, length in itertools.product(samples, sequence_length or [None])  # type: ignore[list-item]
            ]
            _export_built(specs, path, batch or None, dims, settings | {"threads": threads})

    facts = info.gather_saved(path)
    print(info.describe_saved(facts))
    if name:
        written = [*c_files.object_paths(path, facts["targets"]).values(), c_files.header_path(path)]
        run = "run_allocating" if facts["open"] else "run"
        print(f"{'for C':<10} {', '.join(written)}: {name}_create, {name}_{run}, {name}_destroy")


def _export_built(
    specs: list[ModelSpec], path: str, batches: list[int] | None, dims: files.Dims, settings: dict[str, Any]
) -> None:
    require("torch", f"the model {specs[0].name!r}", "torch")

    from stridewise.bench.models import int8, loading
    from stridewise.bench.models.encoders import Encoder

    spec = specs[0]
    if dims.sizes:
        raise ArgumentError(
            f"--dim takes only ranges for {spec.name}; --size, --shape and --seq-len say what is typical"
        )
    if spec.quantized and (
        batches or dims.ranges
    ):  # the quantised graph must leave the batch open, and torch takes 1 for a constant
        spec = dataclasses.replace(spec, batch=2)
    module, inputs, calibration = loading.load_float_model(spec)
    examples: list[Any] = [inputs, *(loading.load_float_model(other)[1] for other in specs[1:])]
    if not (spec.pretrained or loading.is_factory(spec.name)):
        print(f"warning: {spec.name} has random weights; --pretrained gives it trained ones", file=sys.stderr)
    source: Any = module
    if spec.quantized:
        if spec.image is None and not loading.is_factory(spec.name):
            print("warning: --dtype int8 calibrates on noise; quantise on your own data for accuracy", file=sys.stderr)
        loading.try_model(spec.name, module, inputs)
        source = int8.quantize(module, calibration, any_size=bool(batches or specs[1:] or dims.ranges))
    if isinstance(module, Encoder):
        source = _by_name(source, list(loading.try_model(spec.name, module.named_outputs, inputs)))
        examples = [dict(zip(module.input_names, example, strict=True)) for example in examples]
    if dims.ranges:
        settings["dynamic_shapes"] = _dynamic_shapes([*loading.tensors_in(inputs)], dims)
    with loading.autocast(spec):
        sw.export(source, examples, path, batch_sizes=batches, **settings)


def _dynamic_shapes(inputs: Sequence[Any], dims: files.Dims) -> Any:
    """A built model's open dimensions go by where they usually are."""
    import torch

    shapes = torch.export.ShapesCollection()
    for name, (low, high) in dims.ranges.items():
        places = [(x, place) for x in inputs if (place := _PLACES.get(min(x.ndim, 4), {}).get(name)) is not None]
        if not places:
            names = dict.fromkeys(name for x in inputs for name in _PLACES.get(min(x.ndim, 4), {}))
            raise ArgumentError(f"--dim: the model's inputs have no {name!r}, but only {', '.join(names)}")
        if (low or 0) == high:
            raise ArgumentError(f"--dim: the range of {name} has one size; leave it out, and it stays as it is")
        dim = torch.export.Dim(name, min=low, max=high)
        for x, place in places:
            shapes[x][place % x.ndim] = dim
    return shapes


def _by_name(encoder: Callable[..., Any], outputs: list[str]) -> Callable[..., Any]:
    """The file should have transformers' names for the inputs and outputs."""
    return lambda **inputs: dict(zip(outputs, encoder(*inputs.values()), strict=True))

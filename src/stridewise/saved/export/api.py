"""`export`, and the checks of its arguments."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from stridewise import system
from stridewise.codegen import TARGETS
from stridewise.errors import ArgumentError, ArgumentTypeError, Error, NoPlanError, ShapeError
from stridewise.ir.traced import Traced
from stridewise.planning.policy import Policy
from stridewise.planning.switches import of_cpu
from stridewise.saved import c_files, format
from stridewise.saved.embedded.library import architecture_of
from stridewise.saved.export.examples import Example, in_order_of, is_tensor
from stridewise.saved.export.open_sizes import Inputs, refuse_pins, with_shapes
from stridewise.saved.export.samples import check_independent
from stridewise.saved.export.sources import Source, Stored, source_of
from stridewise.saved.export.writing import Program, Writer, check_batched
from stridewise.saved.model import thread_count


def _several(given: Any) -> list[Any]:
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def _batch_sizes(given: Any) -> list[int] | None:
    if given is None:
        return None
    sizes = _several(given)
    if any(isinstance(size, bool) or not isinstance(size, int | np.integer) for size in sizes):
        raise ArgumentTypeError(f"export: batch_sizes must be integers, such as (1, 8), not {given!r}")
    if not 0 < len(sizes) <= format.MAX_BATCH_SIZES or min(sizes) < 1:
        raise ArgumentError(f"export: batch_sizes must be 1 to {format.MAX_BATCH_SIZES} positive sizes, not {given!r}")
    return sorted(set(map(int, sizes)))


def _targets(given: Any) -> list[str]:
    """An architecture's name stands for all of its targets."""
    groups = {name: [name] for name in TARGETS}
    for name, target in TARGETS.items():
        groups.setdefault(architecture_of(target), []).append(name)
    names = _several(system.require("export") if given is None else given)
    if not names or not all(isinstance(name, str) and name in groups for name in names):
        raise ArgumentError(f"export: targets must be among {', '.join(groups)}, but are {names}")
    return [member for name in names for member in groups[name]]


def _examples(given: Any, source: Source, batch_sizes: list[int] | None) -> list[Example]:
    """One for each set of shapes."""
    if is_tensor(given):
        given = (given,)
    listed = given if isinstance(given, list) else [given]
    if not listed or not all(isinstance(example, tuple | Mapping) for example in listed):
        raise ArgumentTypeError(
            "export: example_inputs must be a tuple of tensors or arrays, such as (x,), a dictionary of them, "
            f"or a list of either; but got {type(given).__name__}"
        )
    if len(listed) > format.MAX_PROGRAMS:
        raise ArgumentError(f"export: there are {len(listed)} examples, and the limit is {format.MAX_PROGRAMS}")
    found: dict[Any, Example] = {}
    for call in listed:
        example = source.read(in_order_of(listed[0], call if isinstance(call, tuple) else dict(call)))
        shapes = [x.shape for x in example.types]
        if batch_sizes and len({shape[:1] for shape in shapes}) != 1:
            raise ShapeError(f"export: batch_sizes needs inputs that agree in dimension 0, but they are {shapes}")
        key = tuple(shape[1:] if batch_sizes else shape for shape in shapes)
        if repr(_settings(found.setdefault(key, example))) != repr(_settings(example)):
            raise ArgumentError(f"export: two examples have the shapes {shapes}, by which a call could not choose")
    return list(found.values())


def _settings(example: Example) -> Any:
    """All but the sizes."""
    return [x.dtype for x in example.types], example.settings


def _pieces(source: Source, example: Example, batch_sizes: list[int]) -> dict[int, Traced]:
    """One program's graphs. Two batches of several samples are needed to see that the samples are independent."""
    pieces = {batch: source.trace(example.resized(batch)) for batch in batch_sizes}
    for batch in (2, 3):
        if batch not in pieces and sum(size > 1 for size in pieces) < 2:
            try:
                pieces[batch] = source.trace(example.resized(batch))
            except NoPlanError:
                raise
            except Error:  # the model takes no such batch, so it has no answer for one that pieces could differ from
                pass
    check_batched(pieces)
    check_independent(pieces)
    return {batch: pieces[batch] for batch in batch_sizes}


def _programs(writer: Writer, source: Source, inputs: Inputs, like: Example, examples: list[Example]) -> list[Program]:
    """All that it takes to serve `inputs`. `like` gives the dtypes and the settings."""
    if any(repr(_settings(example)) != repr(_settings(like)) for example in examples):
        raise ArgumentError("export: with open sizes, the examples may differ only in their shapes")
    sizes = list(map(inputs.sizes_of, examples))
    coverage = inputs.coverage(sizes, lambda shapes: source.trace(with_shapes(like, shapes)), writer.program)
    refuse_pins(coverage.programs[0][0])
    coverage.complete()
    return [program for _, program in coverage.programs]


def _fixed(writer: Writer, source: Source, example: Example) -> Program:
    space = Inputs([f"input {n}" for n in range(len(example.types))], [x.shape for x in example.types]).fixed()
    return writer.program(space.traced(lambda _: source.trace(example)), space)


def export(
    source: Any,
    example_inputs: Any,
    path: str | os.PathLike[str],
    *,
    dynamic_shapes: Any = None,
    batch_sizes: Iterable[int] | None = None,
    targets: str | Iterable[str] | None = None,
    policy: Policy | None = None,
    threads: int | None = None,
    c_name: str | None = None,
) -> None:
    """Save a model's plans, kernels and weights as one file, which `load` runs without torch.

    Args:
        source: A module, a function, an `ExportedProgram`, or the path of a .pt2 or an .onnx file.
        example_inputs: A tuple of tensors or arrays, or a dictionary by name; only shapes and dtypes matter. A list of
            these gives a program for each. With None, the sizes that a stored source leaves open stay so.
        dynamic_shapes: Which sizes stay open; the examples then say which shapes are typical. For a torch source it is
            what `torch.export` takes. For an ONNX file it has ranges by name, such as {"length": (1, 512)}.
            A third number there is the typical size, in place of an example.
        batch_sizes: For fixed shapes: declares that dimension 0 of every input and output counts independent samples,
            which is checked. The loaded model then serves any batch, in pieces of these sizes.
        targets: Names as in `STRIDEWISE_TARGET`, or "x86_64" or "aarch64" for all of theirs. By default, all of this
            processor's architecture.
        policy: Which plans may be used. Stored choices are used, and `tune` measures for this processor's target.
        threads: How many threads to plan for; by default as many as `load` would use here. The file runs on any number.
        c_name: Also write an object file and a header beside `path`, whose C functions start with this name.
    """
    system.require("export")
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"export: path must name the file to write, but is a {type(path).__name__}")
    if not isinstance(policy, Policy | None):
        raise ArgumentTypeError(f"export: policy must be a Policy, but got {type(policy).__name__}")
    path, sizes, names = os.fsdecode(path), _batch_sizes(batch_sizes), _targets(targets)
    threads = system.default_threads() if threads is None else thread_count("export", threads)
    if path.lower().endswith((".onnx", ".pt2")):
        raise ArgumentError(f"export: {path} is the name of a source; give the result another, such as net.stridewise")
    format.check_writable(path)
    if c_name is not None:
        c_files.check(path, c_name, {architecture_of(TARGETS[name]) for name in names})
    model = source_of(source)
    writer = Writer(names, policy or Policy(), threads, of_cpu())
    if sizes and dynamic_shapes is not None:
        raise ArgumentError("export: batch_sizes is for fixed shapes; with dynamic_shapes, open the batch instead")
    if example_inputs is None and isinstance(model, Stored) and not sizes:
        examples, like = [], model.read(model.unsized())
    else:
        if example_inputs is None and isinstance(model, Stored) and sizes:
            example_inputs = model.example({}, sizes[0])
        like, *_ = examples = _examples(example_inputs, model, sizes)
    if examples and dynamic_shapes is None:
        fixed = [writer.batched(_pieces(model, x, sizes)) if sizes else _fixed(writer, model, x) for x in examples]
        writer.write(fixed, path, c_name)
    else:
        inputs = model.opened(like, dynamic_shapes)
        writer.write(_programs(writer, model, inputs, like, examples), path, c_name, inputs.declared())

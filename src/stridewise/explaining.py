"""`explain`. A file is explained here, without torch, from the steps that its saved form lists."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import stridewise as sw
from stridewise.errors import ArgumentError, FormatError, UnsupportedError
from stridewise.optional import require
from stridewise.pytorch.reporting.report import Report, StepReport
from stridewise.saved.format import SavedFile
from stridewise.saved.model import Model

_RUNS = 7


def explain(model: Any, *inputs: Any, policy: "sw.Policy | None" = None, train: bool = False, **named: Any) -> Report:
    """Run the model, and report each step's operators, engine and time. Inputs go by position or by name.

    A module or a function is called once, in the current grad mode. With `train`, gradients are on and a backward pass
    follows. One that is compiled already keeps its own policy, unless another is given.

    A saved model, loaded or as a path, and the path of an .onnx or a .pt2 file take arrays. They need none if the file
    states every shape.
    """
    if not isinstance(model, str | os.PathLike | Model):
        in_torch = require("stridewise.pytorch.explain", "explain: a model that is not a file", "torch")
        return in_torch.explain(model, *inputs, policy=policy, train=train, **named)
    if train:
        raise ArgumentError("explain: train=True needs a module or a function; a file is for inference")
    if not isinstance(model, Model) and is_source(os.fsdecode(model)):
        with exported_here(model, named or inputs or None, policy=policy) as loaded:
            return explain(loaded, *inputs, **named)
    if policy is not None:
        raise ArgumentError("explain: a saved model's plans are fixed, so it takes no policy")
    loaded = model if isinstance(model, Model) else sw.load(model)
    return _report_on(loaded, loaded._in_order(inputs, named) if inputs or named else draw_inputs(loaded, 0, None))


def is_source(name: str) -> bool:
    """Whether a path names a file that can be exported."""
    return name.lower().endswith((".pt2", ".onnx")) and not os.path.isdir(name)


@contextlib.contextmanager
def exported_here(source: Any, example: Any, threads: int | None = None, **settings: Any) -> Iterator[Model]:
    """`sw.export` for this processor, into a temporary file, and `sw.load`."""
    from stridewise.codegen import host_target

    if (target := host_target()) is None:
        raise UnsupportedError("a file cannot be run here, for stridewise has no kernels for this platform")
    with tempfile.TemporaryDirectory(prefix="stridewise-") as folder:
        path = os.path.join(folder, "model.stridewise")
        sw.export(source, example, path, targets=target.name, threads=threads, **settings)
        yield sw.load(path, threads)


def plans_of(model: Model) -> list[list[dict[str, Any]]]:
    """By program and batch size."""
    with SavedFile(model.path) as file:
        if file.seal != model._seal:
            raise FormatError(f"{model.path} has been replaced since the model was loaded, so its steps are not known")
        return json.loads(file.part("steps"))[model.target]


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


def _report_on(model: Model, inputs: Sequence[Any]) -> Report:
    model(*inputs)  # which checks them
    shapes, plans = [tuple(x.shape) for x in inputs], [plan for program in plans_of(model) for plan in program]
    plan = next((p for i, p in enumerate(plans) if [port.shapes[i] for port in model.inputs] == shapes), None)
    if plan is None:
        sizes = ", ".join(map(str, model.batch_sizes or ()))
        raise ArgumentError(f"explain: the model has plans for batches of {sizes}, and serves {shapes[0][0]} in pieces")
    counts = [step.pop("launches") for step in plan["steps"]]
    runs = np.array([model.launch_seconds(inputs, sum(counts)) for _ in range(_RUNS)])
    spent = [part.sum(axis=1) for part in np.split(runs, np.cumsum(counts), axis=1)]
    steps = [
        StepReport(**step, milliseconds=1e3 * float(np.median(seconds)))
        for step, seconds in zip(plan["steps"], spent, strict=False)
    ]
    return Report(steps, regions=1, arena_bytes=plan["arena"])

"""`explain`. A file is explained here, without torch, from the steps that its saved form lists."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import stridewise as sw
from stridewise.errors import AllocationError, ArgumentError, ShapeError, UnsupportedError
from stridewise.layout.space import LARGEST
from stridewise.optional import require
from stridewise.pytorch.reporting.report import Report, StepReport
from stridewise.saved.model import Model, Shape

_RUNS = 7
_MOST_REFUSALS = 4096  # for each shape of a stream: a net may take one height and one width in 32
OpenSizes = Mapping[str, Mapping[str, int]]  # by name: `low`, `high` and `typical`


def spelled_sizes(sizes: OpenSizes) -> Iterator[str]:
    for name, each in sizes.items():
        high = "up" if each["high"] == LARGEST else f"to {each['high']}"
        yield f"{name}: from {each['low']} {high}, planned for {each['typical']}"


@dataclass
class FileReport(Report):
    ranges: OpenSizes = field(default_factory=dict)

    def __str__(self) -> str:
        return "\n".join([super().__str__(), *(f"Open size {line}" for line in spelled_sizes(self.ranges))])


def explain(model: Any, *inputs: Any, policy: "sw.Policy | None" = None, train: bool = False, **named: Any) -> Report:
    """Run the model, and report each step's operators, engine and time. Inputs go by position or by name.

    A module or a function is called once, in the current grad mode. With `train`, gradients are on and a backward pass
    follows. One that is compiled already keeps its own policy, unless another is given.

    A saved model, loaded or as a path, and the path of an .onnx or a .pt2 file take arrays. With none, it runs on
    noise, and open sizes are at their typical values.
    """
    if not isinstance(model, str | os.PathLike | Model):
        in_torch = require("stridewise.pytorch.explain", "explain: a model that is not a file", "torch")
        return in_torch.explain(model, *inputs, policy=policy, train=train, **named)
    if train:
        raise ArgumentError("explain: train=True needs a module or a function; a file is for inference")
    if not isinstance(model, Model) and is_source(os.fsdecode(model)):
        if is_onnx(os.fsdecode(model)) and not (inputs or named):
            return explain(sw.load(model, policy=policy))
        with exported_here(model, named or inputs or None, policy=policy) as loaded:
            return explain(loaded, *inputs, **named)
    if policy is not None:
        raise ArgumentError("explain: a saved model's plans are fixed, so it takes no policy")
    loaded = model if isinstance(model, Model) else sw.load(model)
    return _report_on(loaded, loaded._in_order(inputs, named) if inputs or named else draw_inputs(loaded))


def is_onnx(name: str) -> bool:
    return name.lower().endswith(".onnx")


def is_source(name: str) -> bool:
    """Whether a path names a file that can be exported."""
    return name.lower().endswith((".pt2", ".onnx")) and not os.path.isdir(name)


@contextlib.contextmanager
def exported_here(source: Any, example_inputs: Any, threads: int | None = None, **settings: Any) -> Iterator[Model]:
    """`sw.export` for this processor, into a temporary file, and `sw.load`."""
    from stridewise.codegen import host_target

    if (target := host_target()) is None:
        raise UnsupportedError("a file cannot be run here, for stridewise has no kernels for this platform")
    with tempfile.TemporaryDirectory(prefix="stridewise-") as folder:
        path = os.path.join(folder, "model.stridewise")
        sw.export(source, example_inputs, path, targets=target.name, threads=threads, **settings)
        yield sw.load(path, threads)


def open_sizes_of(model: Model) -> OpenSizes:
    return (model._description.get("open") or {}).get("sizes", {})


def _array(make: Callable[..., np.ndarray], shape: Shape, *more: Any) -> np.ndarray:
    try:
        return make(shape, *more)
    except (MemoryError, ValueError):
        raise AllocationError(f"cannot allocate an input of shape {list(shape)}") from None


def _takes(model: Model, shapes: Sequence[Shape]) -> bool:
    try:
        model.program_number([_array(np.empty, x, port.dtype) for x, port in zip(shapes, model.inputs, strict=True)])
    except ShapeError:
        return False
    return True


def _open_shapes(model: Model, program: int, batch: int | None, sizes: Mapping[str, int]) -> list[Shape]:
    """What is not given is typical; or as in the program's example, if the model would refuse that or pick another."""
    known, examples = open_sizes_of(model), model._description["programs"][program]["inputs"]
    names = {f"{port.name}:{dim}": size for port in model.inputs for dim, size in enumerate(port.shape)}
    given = {port.shape[0]: batch for port in model.inputs if batch and port.shape and port.shape[0] in known}
    for key, size in sorted(sizes.items(), key=lambda item: item[0] in names):
        if (name := names.get(key, key)) not in known:
            raise ArgumentError(f"the model has no open size {key!r}; it has {', '.join(known) or 'none'}")
        given[name] = size
    pairs = [list(zip(port.shape, example, strict=True)) for port, example in zip(model.inputs, examples, strict=True)]
    typical: dict[int | str, int] = {name: each["typical"] for name, each in known.items()}
    usual, other = ([tuple(chosen.get(name, n) for name, n in x) for x in pairs] for chosen in (typical | given, given))
    return other if program or (not _takes(model, usual) and _takes(model, other)) else usual


def draw_shapes(model: Model, program: int, batch: int | None, sizes: Mapping[str, int]) -> list[Shape]:
    """`sizes` gives some open ones, by name or as `INPUT:DIMENSION`."""
    if "programs" not in model._description or any(port.shape is None for port in model.inputs):
        raise ArgumentError("the model needs inputs, for only a call shows their ranks, their sizes or its settings")
    if model._description.get("open"):
        shapes = _open_shapes(model, program, batch, sizes)
        if any(port.shape and isinstance(port.shape[0], str) for port in model.inputs):
            return shapes
    elif sizes:
        raise ArgumentError("--dim does not apply to a saved model that has no open size")
    else:
        shapes = [port.shapes[program * len(model.batch_sizes or [None])] for port in model.inputs]
    if batch and model.batch_sizes:
        return [(batch, *shape[1:]) for shape in shapes]
    if wrong := [list(shape) for shape in shapes if batch and shape[:1] != (batch,)]:
        raise ArgumentError(f"--batch {batch}: the model was exported without batch sizes, for {wrong[0]} only")
    return shapes


def draw_stream(
    model: Model, batch: int | None, sizes: Mapping[str, int], ranges: Mapping[str, tuple[int, int]], count: int
) -> list[list[Shape]]:
    """For each of `count` calls its shapes, drawn evenly from those within the ranges that the model takes."""
    generator, stream = np.random.default_rng(0), list[list[Shape]]()
    for _ in range(_MOST_REFUSALS * count):
        drawn = {name: int(generator.integers(low, high + 1)) for name, (low, high) in ranges.items()}
        if _takes(model, shapes := draw_shapes(model, 0, batch, {**sizes, **drawn})):
            stream.append(shapes)
        if len(stream) == count:
            return stream
    raise ArgumentError(f"the model takes hardly any shape within these ranges, such as {list(map(list, shapes))}")


def draw_inputs(model: Model, shapes: Sequence[Shape] | None = None) -> list[np.ndarray]:
    """Seeded noise. Wide integers may be indices, and are zero, which every table has."""
    generator, inputs = np.random.default_rng(0), []
    for (_, dtype, _), shape in zip(model.inputs, shapes or draw_shapes(model, 0, None, {}), strict=True):
        make = generator.standard_normal if dtype.kind == "f" else np.ones if dtype.itemsize == 1 else np.zeros
        noise = _array(make, shape)
        inputs.append(np.asarray(noise, dtype))
    return inputs


def _plan_for(model: Model, inputs: Sequence[Any]) -> dict[str, Any]:
    number = model.program_number(inputs)
    pieces = model.steps()[number]
    if not model.batch_sizes:
        return pieces[0]
    if (batch := inputs[0].shape[0]) not in model.batch_sizes:
        sizes = ", ".join(map(str, model.batch_sizes))
        raise ArgumentError(f"explain: the model has plans for batches of {sizes}, and serves {batch} in pieces")
    return pieces[model.batch_sizes.index(batch)]


def _report_on(model: Model, inputs: Sequence[Any]) -> Report:
    model(*inputs)  # which checks them
    plan, pairs = _plan_for(model, inputs), zip(model.inputs, inputs, strict=True)
    given = {name: int(size) for port, x in pairs for name, size in zip(port.shape or (), x.shape, strict=False)}
    ranges = open_sizes_of(model)
    sizes = {name: given[name] for name in ranges}
    # The file has each step's work only for the sizes that it was planned for.
    unknown = {"flops": 0, "bytes": 0} if any(sizes[name] != ranges[name]["typical"] for name in ranges) else {}
    counts = [step.pop("launches") for step in plan["steps"]]
    runs = np.array([model.launch_seconds(inputs, sum(counts)) for _ in range(_RUNS)])
    spent = [part.sum(axis=1) for part in np.split(runs, np.cumsum(counts), axis=1)]
    steps = [
        StepReport(**step | unknown, milliseconds=1e3 * float(np.median(seconds)))
        for step, seconds in zip(plan["steps"], spent, strict=False)
    ]
    return FileReport(steps, regions=1, arena_bytes=plan["arena"], open_sizes=sizes, ranges=ranges)

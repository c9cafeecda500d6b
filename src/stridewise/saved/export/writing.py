"""Writes traced graphs to a file. Every reader ends here."""

import copy
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from stridewise import __version__, layout
from stridewise.codegen import TARGETS, Target, host_target
from stridewise.codegen.module import Module
from stridewise.errors import ShapeError, UnsupportedError
from stridewise.ir.graph import Graph, Node, Value
from stridewise.ir.passes.pipeline import optimized
from stridewise.ir.passes.simplify import live
from stridewise.ir.traced import Traced
from stridewise.ir.types import DType
from stridewise.layout.space import Space
from stridewise.layout.symbolic import (
    reads_of,
    substituted,
)
from stridewise.planning.filters import Settings
from stridewise.planning.policy import Policy
from stridewise.planning.switches import Switches
from stridewise.saved import c_files, format
from stridewise.saved.embedded.library import Library, architecture_of, stored
from stridewise.saved.export import plans
from stridewise.saved.export.narrow_weights import mark_narrow
from stridewise.saved.export.plans import Plans
from stridewise.saved.export.subnormal_weights import avoid_subnormals
from stridewise.saved.export.weights import Weight, Weights


def _ports(traced: Traced) -> dict[str, list[tuple[str, Value]]]:
    inputs = [value for value in traced.graph.inputs if not value.constant]
    outputs = [value for value, _ in traced.graph.outputs[: len(traced.outputs)]]
    if not outputs or len(inputs) + len(outputs) > format.MAX_PORTS:
        raise UnsupportedError(
            f"export: the model has {len(inputs)} tensors as inputs and {len(outputs)} as outputs; "
            f"it needs an output, and may have {format.MAX_PORTS} in all"
        )
    if (rank := max(x.ndim for x in inputs + outputs)) > format.MAX_RANK:
        raise UnsupportedError(f"export: an input or output has {rank} dimensions; the limit is {format.MAX_RANK}")
    return {
        "inputs": list(zip(traced.inputs, inputs, strict=True)),
        "outputs": list(zip(traced.outputs, outputs, strict=True)),
    }


def port_of(name: str, dtype: DType) -> dict[str, Any]:
    if dtype is DType.bfloat16:
        return {"name": name, "dtype": "float32", "bfloat16": True}
    return {"name": name, "dtype": str(dtype)}


def check_batched(pieces: Mapping[int, Traced]) -> None:
    """Of one program's graphs, by the size of their batch."""
    first = _ports(next(iter(pieces.values())))
    for batch, traced in pieces.items():
        for side, ports in _ports(traced).items():
            if len(ports) != len(first[side]):
                raise ShapeError(f"export: with batch_sizes, the number of {side} may not follow the batch")
            for (name, value), (_, other) in zip(ports, first[side], strict=True):
                if value.shape != (batch, *other.shape[1:]):
                    raise ShapeError(
                        f"export: batch_sizes says that only dimension 0 follows the batch, in every input and output, "
                        f"but for a batch of {batch}, {side[:-1]} {name!r} is {list(value.shape)}"
                    )


def _at_example(size: Any) -> int:
    """-1 for a size that comes from data."""
    return -1 if reads_of(size) else size.example


def _shapes(traced: Traced, batched: bool) -> dict[str, list[tuple[int, ...]]]:
    """Of the inputs and outputs; in a batched model, of one sample."""
    return {
        side: [substituted(value.shape[batched:], _at_example) for _, value in ports]
        for side, ports in _ports(traced).items()
    }


def _interface(programs: Sequence[Sequence[Traced]], batch_sizes: Sequence[int] | None) -> dict[str, Any]:
    first, *others = (
        {side: [port_of(name, x.dtype) for name, x in ports] for side, ports in _ports(traced).items()}
        for pieces in programs
        for traced in pieces
    )
    for other in others:
        if other != first:
            a, b = (
                "; ".join(f"{p['name']!r} {p['dtype']}" for side in d.values() for p in side) for d in (first, other)
            )
            raise ShapeError(f"export: the examples may differ only in shapes, but one gives {a} and another {b}")
    shapes = [_shapes(pieces[0], bool(batch_sizes)) for pieces in programs]
    return {**first, "batch_sizes": batch_sizes and list(batch_sizes), "programs": shapes}


def _open_sizes(traced: Traced, space: Space, declared: Sequence[Any]) -> dict[str, Any]:
    """The shapes, of which the outputs' are as the first program has them, and the ranges of the open sizes."""
    sizes = {given.name: given for given in space.given if given.low < given.high}
    shapes = {side: [substituted(x.shape, repr) for _, x in ports] for side, ports in _ports(traced).items()}
    named = dict.fromkeys(size for shape in declared for size in shape if size in sizes)
    ranges = {name: {field: getattr(sizes[name], field) for field in ("low", "high", "typical")} for name in named}
    return {"inputs": declared, "outputs": shapes["outputs"], "sizes": ranges}


def _without_bfloat16_ports(graph: Graph) -> Graph:
    """NumPy and C have no bfloat16, so it comes and goes as float32."""
    result = copy.copy(graph)
    result.inputs, result.nodes, result.label = {}, [], "cast"
    for value, source in graph.inputs.items():
        if value.constant or value.dtype is not DType.bfloat16:
            result.inputs[value] = source
            continue
        result.cast(result.input(source, DType.float32), value.dtype)
        cast = result.nodes.pop()
        result.nodes.append(Node(cast.op, cast.inputs, (value,), cast.labels))
    result.nodes += graph.nodes
    result.outputs = [
        (result.cast(y, DType.float32) if y.dtype is DType.bfloat16 else y, layout.contiguous(y.shape))
        for y, _ in graph.outputs
    ]
    return result


def _planned_for(name: str) -> Target:
    """Only this process's own target can be tuned."""
    here = host_target()
    return here if here is not None and here.name == name else TARGETS[name]


class Program(NamedTuple):
    """A graph for one example, or for each of `batch_sizes`."""

    pieces: Sequence[Traced]
    plans: Sequence[Plans]


class Linked(NamedTuple):
    """All that goes into a file, and each architecture's code."""

    description: dict[str, Any]
    tensors: dict[str, format.Tensor]
    modules: dict[str, Module]


class Writer:
    """Plans programs, and writes those that it is given. The arguments are `export`'s, checked."""

    def __init__(self, targets: Sequence[str], policy: Policy, threads: int, switches: Switches) -> None:
        self._targets = [_planned_for(name) for name in TARGETS if name in targets]
        self._policy, self._settings = policy, Settings(threads, cpu_switches=switches)
        self._weights, self._messages = Weights(), dict[str, int]()
        self._kept: dict[tuple[int, int, DType], tuple[np.ndarray, Weight]] = {}

    def keep(self, arrays: Sequence[tuple[np.ndarray, DType]]) -> list[Weight]:
        """Store these, whether a program reads them or not. They must not change."""
        for x, dtype in arrays:
            self._kept[x.ctypes.data, x.nbytes, dtype] = x, self._weights.add(x, dtype)
        return [self._weight(*pair) for pair in arrays]

    def _weight(self, x: np.ndarray, dtype: DType) -> Weight:
        kept = self._kept.get((x.ctypes.data, x.nbytes, dtype))
        return kept[1] if kept else self._weights.add(x, dtype)

    def _plans(self, traced: Traced, space: Space | None, batch: int) -> Plans:
        avoid_subnormals(traced.graph, traced.weights)
        graph = optimized(_without_bfloat16_ports(traced.graph))
        mark_narrow(graph, traced.weights)
        schedules = {t.name: plans.schedule_of(graph, self._policy, self._settings, t) for t in self._targets}
        _, needed = live(graph)
        constants = [value for value in graph.inputs if value.constant]
        stored = [self._weight(traced.weights[v], v.dtype) if v in needed else None for v in constants]
        numbers = [self._messages.setdefault(text, len(self._messages)) for text in traced.assertions]
        return Plans(graph, space, schedules, stored, batch, numbers)

    def program(self, traced: Traced, space: Space) -> Program:
        """Its guards are complete once this returns."""
        return Program([traced], [self._plans(traced, space, 1)])

    def batched(self, pieces: Mapping[int, Traced]) -> Program:
        return Program([*pieces.values()], [self._plans(traced, None, batch) for batch, traced in pieces.items()])

    def linked(self, programs: Sequence[Program], declared: Sequence[Any] | None = None) -> Linked:
        """`declared` has the inputs' shapes, with a name for each open size, if there is any."""
        (first, *_), space = programs[0].pieces, programs[0].plans[0].space
        batch_sizes = None if space else [piece.batch for piece in programs[0].plans]
        description = {
            "stridewise": __version__,
            **_interface([program.pieces for program in programs], batch_sizes),
            "open": _open_sizes(first, space, declared) if space and declared else None,
            "staged": any(len(s.flow.sections) > 1 for x in programs for p in x.plans for s in p.schedules.values()),
            "metadata": dict(first.metadata),
            "threads": self._settings.threads,
        }
        tensors, messages = self._weights.lay_out(), list(self._messages)
        policy, settings, planned = self._policy, self._settings, [program.plans for program in programs]
        by_architecture: dict[str, list[Target]] = {}
        for target in self._targets:
            by_architecture.setdefault(architecture_of(target), []).append(target)
        modules, steps, parts, entries = {}, {}, dict[str, bytes](), {}
        for architecture, members in by_architecture.items():
            library, builds = Library(architecture), []
            for target in members:
                built, steps[target.name] = plans.build(planned, target, library, policy, settings)
                builds.append(built)
            counts = len(first.inputs), len(first.outputs)
            modules[architecture] = module = library.finish(builds, *counts, batched=bool(batch_sizes))
            code, entry = stored(module)
            parts |= code
            entries[architecture] = {"targets": [target.name for target in members], **entry}
        parts["steps"] = json.dumps(steps, separators=(",", ":")).encode()

        checks = {}
        for name, part in parts.items():
            tensors[name], checks[name] = format.compressed(part)
        description |= {"architectures": entries, "parts": checks, "assertions": messages}
        return Linked(description, tensors, modules)

    def write(
        self, programs: Sequence[Program], path: str, c_name: str | None = None, declared: Sequence[Any] | None = None
    ) -> None:
        description, tensors, modules = self.linked(programs, declared)
        files = {path: format.serialized(description, tensors)}
        format.check_writable(path)  # again, for compiling may have taken minutes
        if c_name is not None:
            c_files.check(path, c_name, modules)
            files |= c_files.contents(path, c_name, description, modules, format.seal_of(files[path]))
        format.write_atomically(files)

"""Writes traced graphs to a file. Every reader ends here."""

import copy
import json
from collections.abc import Mapping, Sequence
from typing import Any

from stridewise import __version__, layout
from stridewise.codegen import TARGETS, Target, host_target
from stridewise.codegen.routine import symbol_of
from stridewise.errors import ShapeError, UnsupportedError
from stridewise.ir.graph import Graph, Node, Value
from stridewise.ir.passes.pipeline import optimized
from stridewise.ir.passes.simplify import live
from stridewise.ir.traced import Traced
from stridewise.ir.types import DType
from stridewise.planning.policy import Policy
from stridewise.saved import c_files, format
from stridewise.saved.embedded import runtime
from stridewise.saved.embedded.library import Library, architecture_of
from stridewise.saved.export import plans
from stridewise.saved.export.weights import Weights


def _ports(traced: Traced) -> dict[str, list[tuple[str, Value]]]:
    inputs = [value for value in traced.graph.inputs if not value.constant]
    outputs = [value for value, _ in traced.graph.outputs[: len(traced.outputs)]]
    if not outputs or len(inputs) + len(outputs) > format.MAX_PORTS:
        raise UnsupportedError(
            f"export: the model has {len(inputs)} tensors as inputs and {len(outputs)} as outputs; "
            f"it needs an output, and may have {format.MAX_PORTS} in all"
        )
    return {
        "inputs": list(zip(traced.inputs, inputs, strict=True)),
        "outputs": list(zip(traced.outputs, outputs, strict=True)),
    }


def _port(name: str, value: Value) -> dict[str, Any]:
    if value.dtype is DType.bfloat16:
        return {"name": name, "dtype": "float32", "bfloat16": True}
    return {"name": name, "dtype": str(value.dtype)}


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


def _shapes(traced: Traced, batched: bool) -> dict[str, list[tuple[int, ...]]]:
    """Of the inputs and outputs; in a batched model, of one sample."""
    return {side: [value.shape[batched:] for _, value in ports] for side, ports in _ports(traced).items()}


def _interface(programs: Sequence[Sequence[Traced]], batch_sizes: Sequence[int] | None) -> dict[str, Any]:
    first, *others = (
        {side: [_port(*port) for port in ports] for side, ports in _ports(traced).items()}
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


def _fused(traced: Traced, batch: int, weights: Weights, messages: Sequence[str]) -> plans.Fused:
    graph = optimized(_without_bfloat16_ports(traced.graph))
    _, needed = live(graph)
    constants = [value for value in graph.inputs if value.constant]
    stored = [weights.add(traced.weights[v], v.dtype) if v in needed else None for v in constants]
    return plans.Fused(graph, stored, batch, list(map(messages.index, traced.assertions)))


def _planned_for(name: str) -> Target:
    """Only this process's own target can be tuned."""
    here = host_target()
    return here if here is not None and here.name == name else TARGETS[name]


def save(
    programs: Sequence[Sequence[Traced]],
    path: str,
    targets: Sequence[str],
    batch_sizes: Sequence[int] | None,
    policy: Policy,
    threads: int,
    c_name: str | None,
) -> None:
    """Each program has a graph for each of `batch_sizes`, or just one. The arguments are `export`'s, checked."""
    description = {"stridewise": __version__, **_interface(programs, batch_sizes), "threads": threads}
    weights = Weights()
    messages = list(dict.fromkeys(text for pieces in programs for traced in pieces for text in traced.assertions))
    fused = [
        [_fused(traced, batch, weights, messages) for traced, batch in zip(pieces, batch_sizes or (1,), strict=True)]
        for pieces in programs
    ]
    tensors = weights.lay_out()

    by_architecture: dict[str, list[Target]] = {}
    for name in filter(targets.__contains__, TARGETS):
        by_architecture.setdefault(architecture_of(TARGETS[name]), []).append(_planned_for(name))
    modules, steps, parts, entries = {}, {}, {}, {}
    for architecture, members in by_architecture.items():
        library, builds = Library(architecture), []
        for target in members:
            built, steps[target.name] = plans.build(fused, target, library, policy, threads)
            builds.append(built)
        counts = len(programs[0][0].inputs), len(programs[0][0].outputs)
        modules[architecture] = module = library.finish(builds, *counts, batched=bool(batch_sizes))
        parts[f"code.{architecture}"], imports = module.flat()
        entries[architecture] = {
            "targets": [target.name for target in members],
            "entries": {entry.__name__: module.symbols[symbol_of(entry)] for entry in runtime.ENTRIES},
            "imports": imports,
        }
    parts["steps"] = json.dumps(steps, separators=(",", ":")).encode()

    checks = {}
    for name, part in parts.items():
        tensors[name], checks[name] = format.compressed(part)
    description |= {"architectures": entries, "parts": checks, "assertions": messages}
    files = {path: format.serialized(description, tensors)}
    format.check_writable(path)  # again, for compiling may have taken minutes
    if c_name is not None:
        c_files.check(path, c_name, modules)
        files |= c_files.contents(path, c_name, description, modules, format.seal_of(files[path]))
    format.write_atomically(files)

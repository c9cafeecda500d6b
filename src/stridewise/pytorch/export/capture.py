"""A model as one functional graph of ATen calls: `torch.export` captures it, and it is then traced as for a backend."""

import contextlib
import copy
import inspect
import io
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.export.graph_signature import InputKind, OutputKind

from stridewise.compat import symbols, tracing
from stridewise.compat.schemas import operator_name
from stridewise.compat.shadow import has_fakes, hints
from stridewise.compat.tensors import is_plain, version_of
from stridewise.errors import Error, ShapeError, UnsupportedError
from stridewise.pytorch.capture.recurrent import whole_recurrences
from stridewise.pytorch.capture.whole_ops import keep_whole
from stridewise.pytorch.export import assertions
from stridewise.pytorch.lowering.table import RULES, fake


class Captured(NamedTuple):
    graph: fx.Graph
    inputs: Mapping[fx.Node, str]
    outputs: Sequence[tuple[fx.Node, str]]
    constants: Mapping[fx.Node, Any]  # tensors, and the bodies of branches and loops
    assumptions: Sequence[Any]  # SymPy's conditions on the symbols in the inputs' shapes

    @property
    def shapes(self) -> list[Sequence[Any]]:
        return [fake(node).shape for node in self.inputs]


def printable(text: object) -> str:
    """A model's own words, with no control character left for a terminal to obey."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in str(text))


@contextlib.contextmanager
def reported(problem: str, kind: type[Error] = UnsupportedError) -> Iterator[None]:
    """Tracing runs the user's code, and torch's errors have no common base."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        lines = [line for line in str(error).splitlines() if line.strip()]
        cause = printable(" ".join(lines[:2])[:500])
        raise kind(f"export: {problem}: {type(error).__name__}: {cause}") from error


class _Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = lambda *inputs, **named: function(*inputs, **named)
        with contextlib.suppress(ValueError):  # torch's built-in functions have no signature to name the inputs by
            self.forward.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]


def as_module(model: Callable[..., Any]) -> torch.nn.Module:
    return model if isinstance(model, torch.nn.Module) else _Function(model)


def program_of(
    model: Callable[..., Any], args: Any, kwargs: Any, open_dims: Mapping[torch.Tensor, Sequence[int]] = {}
) -> ExportedProgram:
    """Those dimensions are symbolic, as far as the model lets them be."""
    module, shapes = as_module(model), ShapesCollection()
    for x, dims in open_dims.items():
        shapes[x] = dict.fromkeys(dims, Dim.AUTO)
    made_for_inference = any(weight.is_inference() for weight in module.parameters())  # torch needs that mode again
    with torch.inference_mode(made_for_inference), torch.no_grad(), reported("torch.export cannot capture the model"):
        # On a failure torch prints all that it has traced. What the model prints is passed on only after a success.
        with contextlib.redirect_stderr(io.StringIO()) as printed, whole_recurrences(), tracing.any_count():
            program = torch.export.export(module, args, kwargs, dynamic_shapes=shapes or None, strict=False)
    sys.stderr.write(printed.getvalue())
    return program


def _arguments(program: ExportedProgram) -> list[fx.Node]:
    """The placeholders of the caller's arguments, whether tensors or not."""
    pairs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    return [node for node, spec in pairs if spec.kind is InputKind.USER_INPUT]


def declared_inputs(program: ExportedProgram) -> dict[str, torch.Tensor]:
    """Fake tensors, by name. Other arguments are built into the program."""
    nodes = _arguments(program)
    names = tracing.argument_names(program)
    names = names if len(names) == len(nodes) else [node.name for node in nodes]
    return {name: fake(node) for name, node in zip(names, nodes, strict=True) if isinstance(fake(node), torch.Tensor)}


def _state(program: ExportedProgram) -> dict[str, Any]:
    """By the name of its placeholder."""
    stored = {**program.state_dict, **program.constants}
    state = {}
    for spec in program.graph_signature.input_specs:
        if spec.kind is not InputKind.USER_INPUT:
            name, tensor = printable(spec.target), stored.get(spec.target or "")
            if not (isinstance(tensor, torch.Tensor) and is_plain(tensor) and tracing.is_ordinary(tensor)):
                raise UnsupportedError(f"export: {name} is a {type(tensor).__name__}, and not a dense tensor")
            if not tensor.is_cpu:
                raise UnsupportedError(f"export: {name} is on {tensor.device}; move the model to the CPU")
            state[spec.arg.name] = tensor.detach()
    return state


def _refuse_writes(targets: Sequence[str | None]) -> None:
    if targets:
        raise UnsupportedError(
            f"export: the model writes to {', '.join(map(printable, targets[:3]))}{', ...' * (len(targets) > 3)}, "
            "but a saved model keeps no state; is it in eval() mode?"
        )


def _output_names(program: ExportedProgram, count: int) -> list[str]:
    """The keys of a dictionary or the fields of a named tuple, where the model returns one."""
    names = ["_".join(path) for path in tracing.output_paths(program, count)]
    names = [f"output_{name}".rstrip("_") if not name or name[0].isdigit() else name for name in names]
    return names if len(set(names)) == count else [f"output_{index}" for index in range(count)]


def arguments_of(program: ExportedProgram, tensors: Sequence[torch.Tensor]) -> dict[str, Any]:
    """By the name of its placeholder. `tensors` are those of `declared_inputs`, and the rest are built in."""
    given = iter(tensors)
    return {n.name: next(given) if isinstance(fake(n), torch.Tensor) else fake(n) for n in _arguments(program)}


def constants_of(module: fx.GraphModule) -> dict[fx.Node, Any]:
    return {node: operator.attrgetter(node.target)(module) for node in module.graph.nodes if node.op == "get_attr"}


def _guard_squeezes(graph: fx.Graph) -> None:
    """With no guard, torch takes it that `squeeze` leaves a symbolic size where it is."""
    for node in graph.nodes:
        if node.target in (torch.ops.aten.squeeze.dim, torch.ops.aten.squeeze.dims):
            shape, dims = fake(node.args[0]).shape, node.args[1]
            sizes = [shape[dim] for dim in (dims if isinstance(dims, Sequence) else [dims]) if shape]
            if sum(hints([size]) != (None,) and bool(size == 1) for size in sizes) > len(shape) - fake(node).ndim:
                raise ShapeError(f"export: torch cannot follow a squeeze of {list(shape)} where an open size is 1")


def captured(program: ExportedProgram, tensors: Sequence[torch.Tensor]) -> Captured:
    """For inputs like `tensors`. They may be fakes with symbolic sizes."""
    signature, arguments = program.graph_signature, arguments_of(program, tensors)
    _refuse_writes([*signature.buffers_to_mutate.values()])
    state, module = _state(program), copy.deepcopy(program.graph_module)
    keep_whole(module)
    assertions.on_tensors(module)
    live = {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}
    names = [*live, *state]

    def run(*traced: torch.Tensor) -> list[Any]:
        values, versions = arguments | dict(zip(names, traced, strict=True)), list(map(version_of, traced))
        with whole_recurrences():
            results = tracing.interpret(module, [values[spec.arg.name] for spec in signature.input_specs])
        written = {name for name, x, old in zip(names, traced, versions, strict=True) if version_of(x) != old}
        _refuse_writes([spec.target for spec in signature.input_specs if spec.arg.name in written - live.keys()])
        return [
            y for y, spec in zip(results, signature.output_specs, strict=True) if spec.kind is OutputKind.USER_OUTPUT
        ]

    # Unlike a weight that was made under `inference_mode`, a stand-in counts the writes to it.
    stand_ins = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cpu") for x in state.values()]
    if is_symbolic := has_fakes(tensors):
        stand_ins = [tensors[0].fake_mode.from_tensor(x, static_shapes=True) for x in stand_ins]  # type: ignore[attr-defined]
    parts = {op: rule for op, rule in tracing.decompositions().items() if operator_name(op) not in RULES}
    with reported("the captured model cannot be traced"):
        traced = tracing.trace_in_parts(run, [*live.values(), *stand_ins], parts | assertions.REWRITES)
    graph = traced.graph
    for part in traced.modules():
        if isinstance(part, fx.GraphModule):
            assertions.mark_checked(part.graph)
            _guard_squeezes(part.graph)
    placeholders, results = graph.find_nodes(op="placeholder"), graph.output_node().args[0]
    assert isinstance(results, Sequence)
    outputs = [
        (y, name) for y, name in zip(results, _output_names(program, len(results)), strict=True) if y is not None
    ]
    for y, name in outputs:
        if not isinstance(fake(y), torch.Tensor):
            raise UnsupportedError(f"export: output {name!r} is not a tensor, and a saved model returns only arrays")
    constants = dict(zip(placeholders[len(live) :], state.values(), strict=True)) | constants_of(traced)
    inputs = dict(zip(placeholders, declared_inputs(program), strict=False))
    return Captured(graph, inputs, outputs, constants, symbols.assumptions(tensors[0]) if is_symbolic else [])  # type: ignore[arg-type]

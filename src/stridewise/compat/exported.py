"""What `export` needs of torch's private parts: the insides of an `ExportedProgram`, and tracing one."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._decomp import _core_aten_decompositions_post_autograd
from torch._dispatch.python import enable_python_dispatcher
from torch._export.utils import _check_input_constraints_for_graph
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.export import ExportedProgram
from torch.export._trace import _ignore_backend_decomps
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.traceback import preserve_node_meta
from torch.utils import _pytree as pytree

from stridewise.compat.schemas import Operator, is_mutable


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Not a subclass that has operators of its own."""
    return type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def argument_names(program: ExportedProgram) -> list[str]:
    """Those of `forward`, if the program has kept them. Its placeholders' names are in lower case."""
    return list(getattr(program.module_call_graph[0].signature, "forward_arg_names", None) or ())


def output_paths(program: ExportedProgram, count: int) -> list[list[str]]:
    """For each output, the keys, fields or positions that lead to it in the model's result."""
    result = pytree.tree_unflatten([torch.empty(0) for _ in range(count)], program.call_spec.out_spec)
    paths: list[Any] = [path for path, _ in pytree.tree_flatten_with_path(result)[0]]
    return [
        [str(entry.key) if isinstance(entry, pytree.MappingKey) else str(entry).strip(".[]") for entry in path]
        for path in paths
    ]


def check_inputs(program: ExportedProgram, placeholders: list[fx.Node], values: Sequence[Any]) -> None:
    """Raise unless the shapes are ones that the program holds for."""
    paths = [(pytree.SequenceKey(0), pytree.SequenceKey(index)) for index in range(len(values))]
    _check_input_constraints_for_graph(placeholders, list(zip(paths, values, strict=True)), program.range_constraints)


def interpret(module: fx.GraphModule, arguments: Sequence[Any]) -> Any:
    """Run a graph so that what is traced from it keeps each call's place in the model."""
    interpreter = fx.Interpreter(module)
    interpreter.extra_traceback = False
    with preserve_node_meta():
        return interpreter.run(*arguments)


def decompositions() -> dict[Operator, Callable[..., Any]]:
    """torch's ways to compute an operator from its core ones."""
    known = _core_aten_decompositions_post_autograd().items()
    return {op: parts for op, parts in known if isinstance(op, Operator) and not is_mutable(op)}


def trace(function: Callable[..., Any], tensors: Sequence[torch.Tensor], table: Mapping[Any, Any]) -> fx.GraphModule:
    """The functional graph for inference, with the operators in `table` broken up, and none that is oneDNN's own."""
    functional = dispatch_functionalize(function, FunctionalTensorMode())
    with enable_python_dispatcher(), torch.no_grad(), _ignore_backend_decomps():
        return make_fx(lambda *inputs: functional(*inputs), table, "fake", _allow_non_fake_inputs=True)(*tensors)

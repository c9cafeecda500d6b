"""Tracing to ATen's operators without Dynamo, fake tensors, and the insides of an `ExportedProgram`."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._decomp import _core_aten_decompositions_post_autograd
from torch._dispatch.python import enable_python_dispatcher
from torch._library.fake_impl import FakeImplCtx
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.export import ExportedProgram
from torch.export._trace import _ignore_backend_decomps
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.traceback import preserve_node_meta
from torch.utils import _pytree as pytree

from stridewise.compat.schemas import Operator, is_mutable


def fake_mode() -> AbstractContextManager[Any]:
    """Inside the block, new tensors have a device and strides but no data."""
    return FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)


@contextmanager
def quiet_fakes() -> Iterator[None]:
    """Fake tensors log a traceback for every bad call, besides raising."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    before, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = before


def any_count() -> AbstractContextManager[Any]:
    """torchvision's `nms` says how many boxes it keeps through an old call, which would assert that there are two."""
    return mock.patch.object(FakeImplCtx, "create_unbacked_symint", FakeImplCtx.new_dynamic_size, create=True)


def _functional(function: Callable[..., Any], tensors: Sequence[torch.Tensor], **options: Any) -> fx.GraphModule:
    functional = dispatch_functionalize(function, FunctionalTensorMode())
    with enable_python_dispatcher(), torch.no_grad():
        return make_fx(lambda *inputs: functional(*inputs), tracing_mode="fake", **options)(*tensors)


def trace(function: Callable[..., Any], tensors: Sequence[torch.Tensor]) -> fx.GraphModule:
    """The functional graph that AOTAutograd would hand to a backend for inference."""
    module = _functional(function, tensors)
    module.graph.eliminate_dead_code()
    return module


def trace_in_parts(
    function: Callable[..., Any], tensors: Sequence[torch.Tensor], table: Mapping[Any, Any]
) -> fx.GraphModule:
    """The same, with the operators in `table` broken up, and none that is oneDNN's own."""
    with _ignore_backend_decomps(), any_count():
        return _functional(function, tensors, decomposition_table=table, _allow_non_fake_inputs=True)


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Not a subclass that has operators of its own."""
    return type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def flattened(arguments: Any) -> tuple[list[Any], Any]:
    """The leaves, in torch.export's order, and the structure, whose `unflatten` puts them back."""
    return pytree.tree_flatten(arguments)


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

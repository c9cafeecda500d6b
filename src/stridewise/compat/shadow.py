"""Tensors without data: the example values on Dynamo's graph, and running code on such tensors."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import sympy
import torch
from torch._dispatch.python import no_python_dispatcher
from torch._subclasses import fake_tensor
from torch.fx import Graph, Node
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils._sympy.printers import PythonPrinter

from stridewise.compat.schemas import Operator
from stridewise.layout import Layout, span

__all__ = [
    "NEEDS_DATA",
    "can_shadow",
    "example_tensors",
    "has_fakes",
    "hints",
    "is_plain_fake",
    "shadow_run",
    "size_evaluator",
    "tree_leaves",
    "tree_map_only",
]

# What an operator raises when its result cannot be described without reading its operands.
NEEDS_DATA = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.UnsupportedOperatorException,
)
_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
# Called after each operator with its arguments and results; returns the results to go on with.
Correction = Callable[[Operator, Sequence[Any], dict[str, Any], Any], Any]


def example_tensors(node: Node) -> list[torch.Tensor]:
    return [value for value in tree_leaves(node.meta.get("example_value")) if isinstance(value, torch.Tensor)]


def has_fakes(values: Sequence[Any]) -> bool:
    return any(isinstance(value, fake_tensor.FakeTensor) for value in values)


def hints(sizes: Sequence[Any]) -> tuple[Any, ...]:
    """The values that sizes had at capture, read without a guard; None for one that depends on data."""
    return tuple(size.node.hint if isinstance(size, _SYMBOLS) else size for size in sizes)


def size_evaluator(graph: Graph) -> Callable[[Sequence[Any]], list[Any]]:
    """A function from the graph's inputs to its tensors' symbolic sizes; None for one that they do not give."""
    inputs = [node.meta.get("example_value") for node in graph.find_nodes(op="placeholder")]
    symbols = {value.node.expr: i for i, value in enumerate(inputs) if isinstance(value, torch.SymInt)}
    sizes: Iterator[Any] = (size for node in graph.nodes for tensor in example_tensors(node) for size in tensor.shape)
    expressions = list({size.node.expr for size in sizes if isinstance(size, torch.SymInt)})
    names = {symbol: sympy.Symbol(f"inputs[{i}]", integer=True) for symbol, i in symbols.items() if symbol.is_Symbol}
    texts = (
        PythonPrinter().doprint(x.xreplace(names)) if x.free_symbols <= names.keys() else "None" for x in expressions
    )
    return eval(f"lambda inputs: [{', '.join(texts)}]", {"math": math, "torch": torch})  # as Dynamo's guards are made


def is_plain_fake(x: torch.Tensor) -> bool:
    """Whether an example value stands for a strided tensor that no subclass or `torch.func` transform wraps."""
    wrapped = torch._C._functorch.is_functorch_wrapped_tensor(x)
    return type(x) is fake_tensor.FakeTensor and x.layout == torch.strided and not wrapped


def can_shadow(node: Node) -> bool:
    """Whether a node is a first-order operator on plain CPU or CUDA tensors, whose sizes need no data."""
    return not isinstance(node.target, torch._ops.HigherOrderOperator) and all(
        is_plain_fake(x) and x.device.type in ("cpu", "cuda") and None not in hints((*x.shape, *x.stride()))
        for x in example_tensors(node)
    )


class _Corrected(TorchDispatchMode):
    def __init__(self, correct: Correction) -> None:
        super().__init__()
        self.correct = correct

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        return self.correct(op, args, kwargs, op(*args, **kwargs))


def _stand_in(mode: fake_tensor.FakeTensorMode, value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    if isinstance(value, fake_tensor.FakeTensor):  # of Dynamo's mode, and perhaps with symbols for sizes
        layout = Layout(hints(value.shape), hints(value.stride()))
        with mode:  # a copy is no leaf, and so may be written to in place
            flat = torch.empty(span(layout), dtype=value.dtype, device=value.device, requires_grad=value.requires_grad)
            return flat.clone().as_strided(layout.shape, layout.strides)
    if value.ndim or value.dtype != torch.float64 or value.requires_grad or not value.is_cpu:
        return mode.from_tensor(value)
    # Dynamo passes a Python float that may change as such a tensor, and the graph reads it back.
    number = value.item()
    with mode:
        return torch.tensor(number, dtype=value.dtype, device=value.device)


@contextmanager
def shadow_run(inputs: Sequence[Any], correct: Correction) -> Iterator[list[Any]]:
    """Yield stand-ins for `inputs`. Inside the block operators decompose as in eager, but compute nothing."""
    with _disable_current_modes(), no_python_dispatcher(), torch.set_grad_enabled(torch.is_grad_enabled()):
        mode = fake_tensor.FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        mode.cache_enabled = False  # its cache is global and unbounded, and we come here once per shape
        stand_ins = [_stand_in(mode, x) for x in inputs]
        # The caller's hooks, such as those of activation checkpointing, must not see what this run saves.
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach(), lambda x: x), mode, _Corrected(correct):
            yield stand_ins

"""Rewrites of a captured graph that leave to the host only what no kernel can do: raise, and draw random numbers."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.fx import Node, map_arg

from stridewise.compat.symbols import expression_of
from stridewise.errors import DimensionError, ShapeError
from stridewise.pytorch.lowering.losses import CHECKED
from stridewise.pytorch.lowering.table import fake, fake_tensors
from stridewise.pytorch.reporting.bookkeeping import draws_random_numbers

aten = torch.ops.aten
_EXACT_CLASSES = 1 << 24  # class numbers are compared as float32


def check_classes(target: torch.Tensor, classes: int, ignored: int) -> None:
    numbers = target.numpy()
    wrong = numbers[((numbers < 0) | (numbers >= classes)) & (numbers != ignored)]
    if wrong.size:
        raise DimensionError(f"nll_loss: Target {wrong[0]} is out of bounds for {classes} classes")


def check_probabilities(tensor: torch.Tensor, name: str) -> None:
    numbers = tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32)).numpy()
    if not np.all((numbers >= 0) & (numbers <= 1)):
        raise ShapeError(f"binary_cross_entropy: all elements of {name} should be between 0 and 1")


def _likelihood(graph: fx.Graph, node: Node) -> None:
    x, target, _, _, ignored = node.args
    dim = min(fake(x).ndim - 1, 1)
    classes = fake(x).shape[dim]
    if isinstance(classes, torch.SymInt):
        size = graph.call_function(aten.sym_size.int, (x, dim))
        size.meta["val"], classes = classes, size
    elif classes > _EXACT_CLASSES:
        return
    graph.call_function(check_classes, (target, classes, ignored))
    node.meta[CHECKED] = True


def _cross_entropy(graph: fx.Graph, node: Node) -> None:
    for operand, name in zip(node.args, ("input", "target"), strict=False):
        graph.call_function(check_probabilities, (operand, name))
    node.meta[CHECKED] = True


def _new_empty(graph: fx.Graph, node: Node) -> None:
    """Stochastic depth draws into `x.new_empty(...)`, for which x need not leave its region."""
    result = fake(node)
    node.target, node.args = aten.empty.memory_format, node.args[1:]
    node.kwargs = {**node.kwargs, "dtype": result.dtype, "device": result.device}


def _size_draws_by_inputs(graph: fx.Graph) -> None:
    """A draw that asked a tensor for its size would end the region that makes that tensor."""
    inputs = (fake(node) for node in graph.find_nodes(op="placeholder"))
    given = {expression_of(size) for size in inputs if isinstance(size, torch.SymInt)}
    for node in [node for node in graph.nodes if draws_random_numbers(node.target)]:
        for size in node.all_input_nodes:
            if isinstance(fake(size), torch.SymInt) and expression_of(fake(size)).free_symbols <= given:
                with graph.inserting_before(node):
                    again = graph.materialize_symint(fake(size))
                node.args = map_arg(node.args, lambda source: again if source is size else source)  # noqa: B023


_REWRITES: dict[Any, Callable[[fx.Graph, Node], None]] = {
    aten.nll_loss_forward.default: _likelihood,
    aten.nll_loss2d_forward.default: _likelihood,
    aten.binary_cross_entropy.default: _cross_entropy,
    aten.new_empty.default: _new_empty,
}


def prepare(graph: fx.Graph) -> None:
    for node in [node for node in graph.nodes if node.op == "call_function" and node.target in _REWRITES]:
        if all(tensor.is_cpu for tensor in fake_tensors(node)):
            with graph.inserting_before(node):
                _REWRITES[node.target](graph, node)
    _size_draws_by_inputs(graph)

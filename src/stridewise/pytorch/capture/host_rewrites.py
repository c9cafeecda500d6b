"""Rewrites of a captured graph that leave to the host only what no kernel can do: raise, and draw random numbers."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.fx import Node

from stridewise.errors import DimensionError, ShapeError
from stridewise.pytorch.capture.region import is_symbolic
from stridewise.pytorch.lowering.losses import CHECKED
from stridewise.pytorch.lowering.table import fake, fake_tensors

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


def _dropout(graph: fx.Graph, node: Node) -> None:
    """ATen draws the same mask as in eager, before the region starts, and a kernel applies it."""
    x, p, training = node.args
    result, mask = fake(node)
    if training is False or not isinstance(p, float) or not 0 < p < 1 or is_symbolic(mask):
        return
    empty = graph.call_function(
        aten.empty_strided.default, (tuple(mask.shape), mask.stride()), {"dtype": torch.bool, "device": mask.device}
    )
    drawn = graph.call_function(aten.bernoulli_.float, (empty, 1 - p))
    applied = graph.call_function(aten.native_dropout_backward.default, (x, drawn, 1 / (1 - p)))
    empty.meta["val"], drawn.meta["val"], applied.meta["val"] = mask, mask, result
    for user in list(node.users):
        user.replace_all_uses_with(drawn if user.args[1] else applied)
        graph.erase_node(user)
    graph.erase_node(node)


def _new_empty(graph: fx.Graph, node: Node) -> None:
    """Stochastic depth draws into `x.new_empty(...)`, for which x need not leave its region."""
    result = fake(node)
    node.target, node.args = aten.empty.memory_format, node.args[1:]
    node.kwargs = {**node.kwargs, "dtype": result.dtype, "device": result.device}


_REWRITES: dict[Any, Callable[[fx.Graph, Node], None]] = {
    aten.nll_loss_forward.default: _likelihood,
    aten.nll_loss2d_forward.default: _likelihood,
    aten.binary_cross_entropy.default: _cross_entropy,
    aten.native_dropout.default: _dropout,
    aten.new_empty.default: _new_empty,
}


def prepare(graph: fx.Graph) -> None:
    for node in [node for node in graph.nodes if node.op == "call_function" and node.target in _REWRITES]:
        if all(tensor.is_cpu for tensor in fake_tensors(node)):
            with graph.inserting_before(node):
                _REWRITES[node.target](graph, node)

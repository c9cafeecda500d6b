"""Every check on values as one kind of call, `_assert_async`, whose condition kernels can compute."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from stridewise.compat.schemas import Operator
from stridewise.pytorch.lowering.losses import CHECKED
from stridewise.pytorch.lowering.table import fake

aten = torch.ops.aten
_ITEMS = (aten.item.default, aten._local_scalar_dense.default)
_EXACT_CLASSES = 1 << 24  # class numbers are compared as float32


def _wide(x: Any) -> Tensor:
    """A number or a tensor of one, with the range that it has in Python."""
    if not isinstance(x, Tensor):
        return torch.full((), x, dtype=torch.float64 if isinstance(x, float) else None)
    return x.reshape(()).to(
        torch.float64 if x.is_floating_point() else x.dtype if x.dtype is torch.bool else torch.int64
    )


# Where a function of numbers does not take tensors as it is.
_ON_TENSORS: dict[Any, Callable[..., Tensor]] = {
    torch.sym_ite: torch.where,
    torch.sym_not: torch.logical_not,
    torch.sym_max: torch.maximum,
    torch.sym_min: torch.minimum,
    torch.sym_float: Tensor.double,
    torch.sym_int: Tensor.long,
    math.trunc: Tensor.long,
    math.floor: lambda x: x.floor().long(),
    math.ceil: lambda x: x.ceil().long(),
    operator.truediv: lambda a, b: a.double() / b,
}


def _applied(function: Any) -> Callable[..., Tensor]:
    return lambda *numbers: _ON_TENSORS.get(function, function)(*map(_wide, numbers))


def _giving(op: Operator, dtype: torch.dtype) -> Callable[..., Tensor]:
    """The overload that takes tensors in place of numbers."""
    return lambda *args, **kwargs: op.overloadpacket(*args, **kwargs).to(dtype)


def _on_tensors(graph: fx.Graph) -> None:
    @functools.cache
    def twin(node: fx.Node) -> fx.Node:
        """The node itself, unless it is a number that follows from a tensor's values."""
        if node.target in _ITEMS:
            return graph.call_function(_wide, node.args)
        if node.op != "call_function" or not isinstance(fake(node), torch.SymInt | torch.SymFloat | torch.SymBool):
            return node
        args = fx.map_arg(node.args, twin)
        return node if args == node.args else graph.call_function(_applied(node.target), args)

    for node in graph.find_nodes(op="call_function", target=aten._assert_scalar.default):
        condition, message = node.args
        with graph.inserting_before(node):
            if isinstance(condition, fx.Node) and twin(condition) is not condition:
                graph.call_function(torch._check, (condition,))  # what follows may be traceable only with this fact
                node.target, node.args = aten._assert_async.msg, (twin(condition), message)
    for node in list(graph.nodes):
        if isinstance(node.target, Operator) and torch.Tag.pointwise in node.target.tags:
            with graph.inserting_before(node):
                args = fx.map_arg(node.args, lambda x: twin(x) if isinstance(fake(x), torch.SymFloat) else x)
            if args != node.args:
                node.target, node.args = _giving(node.target, fake(node).dtype), args


def on_tensors(module: fx.GraphModule) -> None:
    """Redo, on 0-D tensors, the arithmetic on `item()`s that `torch._check` asserts, or that gives a float."""
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            _on_tensors(part.graph)


def _classes(x: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int) -> Any:
    known = (target >= 0) & (target < x.shape[min(x.ndim - 1, 1)])
    aten._assert_async.msg((known | (target == ignored)).all(), "nll_loss: a target is out of bounds")
    return NotImplemented


def _probabilities(x: Tensor, target: Tensor, *_: Any) -> Any:
    for p, name in ((x, "input"), (target, "target")):
        message = f"binary_cross_entropy: all elements of {name} should be between 0 and 1"
        aten._assert_async.msg(((p >= 0) & (p <= 1)).all(), message)
    return NotImplemented


# With `NotImplemented`, the call itself is traced after its assertions.
_LOSSES = {
    aten.nll_loss_forward.default: _classes,
    aten.nll_loss2d_forward.default: _classes,
    aten.binary_cross_entropy.default: _probabilities,
}
REWRITES = {**_LOSSES, aten._is_all_true.default: torch.all, aten._is_any_true.default: torch.any}


def mark_checked(graph: fx.Graph) -> None:
    """Of a graph that was traced with `REWRITES`."""
    for node in graph.nodes:
        if rewrite := _LOSSES.get(node.target):
            shape = fake(node.args[0]).shape
            node.meta[CHECKED] = rewrite is _probabilities or shape[min(len(shape) - 1, 1)] <= _EXACT_CLASSES


def conditions(graph: fx.Graph) -> dict[fx.Node, str]:
    """The tensors that must not be zero, each with its message."""
    found: dict[fx.Node, str] = {}
    for node in graph.nodes:
        if node.target in (aten._assert_async.default, aten._assert_async.msg):
            message = node.args[1] if node.args[1:] else "expected a tensor with a single nonzero value, but got zero"
            found.setdefault(node.args[0], message)
    return found


def messages(*bodies: fx.GraphModule) -> list[str]:
    """Of all assertions within them."""
    parts = (part for body in bodies for part in body.modules() if isinstance(part, fx.GraphModule))
    return list(dict.fromkeys(message for part in parts for message in conditions(part.graph).values()))

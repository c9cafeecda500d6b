"""The table from ATen operators to the functions that add them to a graph."""

import functools
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from stridewise.compat.schemas import Operator, operator_name
from stridewise.compat.tensors import is_plain
from stridewise.engines.dtypes import FROM_TORCH, TO_TORCH
from stridewise.ir.graph import Graph, Value
from stridewise.ir.types import DType
from stridewise.layout import Layout
from stridewise.layout.symbolic import known
from stridewise.pytorch.eager_layout import TensorMeta, result_layouts
from stridewise.pytorch.eager_layout.deciding import deciding
from stridewise.pytorch.lowering.checks.refusals import check_with_aten

Objection = Callable[[Node], str | None]


class Lowered(NamedTuple):
    """A value, and the layout that it has in eager. Two that differ only in layout may share the value."""

    value: Value
    eager: Layout


class Lowering(Graph):
    """A graph that grows by ATen calls. A rule reads the call it is lowering from `dtypes` and `arguments`."""

    dtypes: Sequence[DType | None]  # of the call's results
    arguments: Sequence[Any]  # the positional ones, with tensors as `Lowered`
    key = ""  # tells the call from all others of an export, for `ir.builders.control`

    @property
    def dtype(self) -> DType:
        assert self.dtypes[0] is not None
        return self.dtypes[0]

    def call(self, op: Operator, args: Sequence[Any], kwargs: Mapping[str, Any], dtypes: Sequence[DType | None]) -> Any:
        """Add `op`, whose tensor arguments are `Lowered`. Gives one `Lowered`, or a list of them."""
        self.label, self.dtypes, self.arguments = _label(op), dtypes, args
        operands, named = _replaced(args, _value), _replaced(kwargs, _value)
        returned = RULES[operator_name(op)].lower(self, *operands, **named)
        check_with_aten(op, operands, named, dtypes, self.device)  # second, since our own messages say more
        values = [returned] if isinstance(returned, Value) else list(returned)
        device = torch.device(self.device)

        def meta(lowered: Lowered) -> TensorMeta:
            return TensorMeta(lowered.eager, TO_TORCH[lowered.value.dtype], device)

        with deciding():
            results = [None if value is None else (_shape(value), TO_TORCH[value.dtype]) for value in values]
            layouts = result_layouts(op, _replaced(args, meta), _replaced(kwargs, meta), results)
        lowered = [value and Lowered(value, eager) for value, eager in zip(values, layouts, strict=True)]
        return lowered[0] if isinstance(returned, Value) else lowered


@functools.cache
def _label(op: Operator) -> str:
    """The operator as a user knows it: `_native_batch_norm_legit_no_training` is batch_norm."""
    return re.sub(r"^_?(native_)?|_legit.*|_with_indices|_kernel|\..*", "", operator_name(op))


def _shape(value: Value) -> tuple[int, ...]:
    """Strides count an empty dimension as 1, and an open one as it is."""
    return tuple(0 if known(size <= 0) else size for size in value.shape)


def _value(lowered: Lowered) -> Value:
    return lowered.value


def _replaced(item: Any, replace: Callable[[Lowered], Any]) -> Any:
    if isinstance(item, Lowered):
        return replace(item)
    if isinstance(item, list | tuple):
        return [_replaced(part, replace) for part in item]
    if isinstance(item, dict):
        return {name: _replaced(part, replace) for name, part in item.items()}
    return item


class Rule(NamedTuple):
    lower: Callable[..., Any]
    unless: Objection | None
    is_view: bool


RULES: dict[str, Rule] = {}


def lowers(*names: str, unless: Objection | None = None, view: bool = False) -> Callable[[Any], Any]:
    """Register `function(graph, *arguments)` for overloads such as "add.Tensor"; a bare name means its default.

    `unless(node)` gives a reason to leave a captured call to ATen. It sees fake tensors, and must add no guard.
    The results are contiguous, unless a `rule` beside the lowering gives eager's strides.
    """

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        for name in names:
            RULES[name if "." in name else f"{name}.default"] = Rule(function, unless, view)
        return function

    return register


def rule_of(node: Node) -> Rule | None:
    return RULES.get(operator_name(node.target)) if isinstance(node.target, Operator) else None


def fake(argument: Any) -> Any:
    """What capture knows of an argument."""
    return argument.meta.get("val") if isinstance(argument, Node) else argument


def _is_unread(node: Node, position: int) -> bool:
    return all(user.target is operator.getitem and not (user.args[1] == position and user.users) for user in node.users)


def fake_results(node: Node) -> list[Any]:
    """Some operators also return state, such as a length or a random generator's. Unless it is read, it is None."""
    result = fake(node)
    if not isinstance(result, list | tuple):
        return [result]
    results = list(result)
    for position, item in enumerate(results[1:], 1):
        is_ours = isinstance(item, torch.Tensor) and item.dtype in FROM_TORCH
        if not (is_ours and item.device == getattr(results[0], "device", item.device)) and _is_unread(node, position):
            results[position] = None
    return results


def fake_tensors(node: Node) -> list[torch.Tensor]:
    """The call's results, then its inputs."""
    return [item for item in (*fake_results(node), *map(fake, node.all_input_nodes)) if isinstance(item, torch.Tensor)]


def objection(node: Node) -> str | None:
    """Why a captured call cannot be lowered, if it cannot."""
    rule, tensors = rule_of(node), fake_tensors(node)
    if rule is None or not tensors or fake(node) is None:
        return "stridewise has no kernel for this operator"
    for tensor in tensors:
        if tensor.dtype not in FROM_TORCH:
            return f"stridewise has no kernels for {tensor.dtype}"
        if not is_plain(tensor):
            return "a tensor is sparse, nested or lazily negated"
        if tensor.device != tensors[0].device:
            return "its tensors are on different devices"
    if any(isinstance(argument, complex) for argument in (*node.args, *node.kwargs.values())):
        return "stridewise has no kernels for complex numbers"
    return rule.unless(node) if rule.unless else None


def not_floating(node: Node) -> str | None:
    """For `unless`: the first argument and the first result must be floating-point."""
    for tensor in (fake(node.args[0]), fake_results(node)[0]):
        if tensor is not None and not tensor.is_floating_point():
            return f"stridewise has no {tensor.dtype} kernel for this operator"
    return None


def pins_memory(node: Node) -> str | None:
    """For `unless`, on an operator that makes a tensor."""
    return "it pins memory" if node.kwargs.get("pin_memory") else None

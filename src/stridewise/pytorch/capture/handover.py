"""Tensors that pass from one region to another, and that nobody else sees, keep the layout that suits our kernels.

The region that makes such a tensor notes the layout it would have in eager, from which the gradients' strides follow.
"""

import operator
from collections.abc import Callable

import torch
from torch.fx import Node

from stridewise import layout
from stridewise.ir.graph import Graph, Value
from stridewise.ir.ops import View
from stridewise.ir.ops.base import ordered_like
from stridewise.layout import Layout
from stridewise.layout.symbolic import typical
from stridewise.pytorch.capture import walk
from stridewise.pytorch.eager_layout.common import rescaled
from stridewise.pytorch.lowering import objection, rule_of
from stridewise.pytorch.lowering.checks.speed import left_to_aten
from stridewise.pytorch.lowering.table import fake

_KEY = "stridewise_handover"  # in the meta of the node that makes it, and of the placeholder that it arrives as


def _kind(source: Layout) -> tuple[int, ...]:
    return tuple(2 if size >= 2 else 1 if size >= 1 else 0 for size in source.shape)


class EagerLayouts:
    """An example for each set of dimensions that can be 0 or 1. Other sizes do not change their order."""

    def __init__(self) -> None:
        self._examples: dict[tuple[int, ...], Layout] = {}

    def note(self, eager: Layout) -> None:
        self._examples[_kind(eager)] = typical(eager)

    def of(self, actual: Layout) -> Layout:
        example = self._examples.get(_kind(actual))
        return actual if example is None else rescaled(example, actual.shape)


def as_in_eager(noted: EagerLayouts) -> Callable[[torch.Tensor], torch.Tensor]:
    def restrided(x: torch.Tensor) -> torch.Tensor:
        strides = noted.of(Layout(x.shape, x.stride())).strides
        return x if strides == x.stride() else x.new_empty_strided(x.shape, strides).copy_(x)

    return restrided


def eager_layouts(node: Node) -> EagerLayouts | None:
    """What has been noted, for a tensor that is handed over."""
    return node.meta.get(_KEY)


def hand_over(*nodes: Node) -> None:
    """The nodes stand for the same tensor."""
    shared = EagerLayouts()
    for node in nodes:
        node.meta[_KEY] = shared


def stays_inside(node: Node, ignored: Node | None = None) -> bool:
    """Whether it is a CPU tensor that only regions read, apart from `ignored`."""

    def passes_on(user: Node) -> bool:
        rule = rule_of(user)
        return user.target is operator.getitem or (rule is not None and rule.is_view)

    def is_ours(user: Node) -> bool:
        is_query = user.target in (operator.getitem, torch.ops.aten.sym_size.int)
        return is_query or not (objection(user) or left_to_aten(user))

    value = fake(node)
    if not isinstance(value, torch.Tensor) or not value.is_cpu:
        return False
    for user in node.users:
        reached = [user, *(walk.readers(user, through=passes_on) if passes_on(user) else ())]
        if user is not ignored and not all(map(is_ours, reached)):
            return False
    return True


def use_preferred_layouts(graph: Graph, free: list[bool]) -> None:
    """Give the outputs of a fused graph that are `free` the layouts they would have had inside it."""
    layouts: dict[Value, Layout] = {**graph.inputs, **dict.fromkeys(graph.literals, Layout((), ()))}
    for (value, fixed), is_free in zip(graph.outputs, free, strict=True):
        if not is_free:
            layouts.setdefault(value, fixed)
    for node in graph.nodes:
        sources = [layouts[value] for value in node.inputs]
        for value in node.outputs:
            if isinstance(node.op, View):
                viewed = node.op.view(sources[0])
                layouts[value] = viewed[0] if viewed else layout.contiguous(value.shape)
            elif value not in layouts:
                layouts[value] = node.op.preferred_layout(sources, value.shape)
    graph.outputs = [
        (value, ordered_like(layouts[value], value.shape) if is_free else fixed)
        for (value, fixed), is_free in zip(graph.outputs, free, strict=True)
    ]

"""What a forward pass saves for its backward pass.

A batch norm's result and an activation's follow from tensors that are saved anyway. Working them out again, inside a
kernel that reads those tensors as it is, costs less than writing them to memory and reading them back.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.fx import Node

from stridewise.compat.training import (
    default_partition,
    describe_replays,
    is_backward,
    is_checkpointed,
    mark_backward,
    must_recompute,
    must_save,
    overwritten_inputs,
)
from stridewise.pytorch.capture import walk
from stridewise.pytorch.capture.devices import unserved
from stridewise.pytorch.capture.handover import hand_over, stays_inside
from stridewise.pytorch.capture.whole_ops import restore_gradients
from stridewise.pytorch.lowering import objection, rule_of
from stridewise.pytorch.lowering.table import fake

aten = torch.ops.aten
RECOMPUTED = "stridewise_recomputed"  # in the meta of a copy, which stands just before its first reader
_ACTIVATIONS = {
    getattr(aten, name).default
    for name in ("relu", "hardtanh", "leaky_relu", "elu", "gelu", "silu", "hardswish", "hardsigmoid")
}
_COMPARISONS = {getattr(aten, name).Tensor for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_BATCH_NORM = aten._native_batch_norm_legit_functional.default
_FROZEN_NORM = aten._native_batch_norm_legit_no_training.default


def _source(node: Node) -> Node:
    return node.all_input_nodes[0]


def _result(node: Node, index: int) -> Node | None:
    return next((user for user in node.users if user.target is operator.getitem and user.args[1] == index), None)


def _is_view(node: Node) -> bool:
    rule = rule_of(node)
    return rule is not None and rule.is_view and node.target is not aten.as_strided.default


class _Recomputation:
    """Copies cheap operators of the joint graph's forward part into its backward part."""

    def __init__(self, graph: fx.Graph) -> None:
        self._graph = graph
        self._copies: dict[Node, Node] = {}
        backward = [node for node in graph.nodes if is_backward(node) and node.op == "call_function"]
        self._read = {source for node in backward for source in node.all_input_nodes if not is_backward(source)}
        for node in list(self._read):
            while _is_view(node):
                self._read.add(node := _source(node))
        self._cheap: dict[Node, int] = {}  # with their places in the graph
        for place, node in enumerate(graph.nodes):
            if self._is_cheap(node):
                self._cheap[node] = place
        for node in backward:
            with graph.inserting_before(node):
                for source in node.all_input_nodes:
                    node.replace_input_with(source, self._again(source))

    def _is_cheap(self, node: Node) -> bool:
        value = fake(node)
        if node.op != "call_function" or is_backward(node) or is_checkpointed(node):
            return False
        if not isinstance(value, torch.Tensor) or not value.is_cpu:
            return False
        if _is_view(node):
            return objection(node) is None
        if any(user.op == "output" for user in node.users):
            return False
        if node.target is aten.clone.default:  # capture keeps one of what an activation in place overwrites
            return _source(node).target is operator.getitem and _source(node) in self._cheap
        if node.target in _ACTIVATIONS:
            source = _source(node)
            return objection(node) is None and (
                source in self._read or (not _is_view(source) and source in self._cheap)
            )
        return node.target is operator.getitem and bool(node.args[1] == 0) and self._is_cheap_norm(_source(node))

    def _is_cheap_norm(self, norm: Node) -> bool:
        if norm.target not in (_BATCH_NORM, _FROZEN_NORM) or objection(norm) or _source(norm) not in self._read:
            return False
        if norm.target is _FROZEN_NORM:
            return True
        # Statistics in half precision have lost digits; and an instance norm arrives as a batch norm of a view.
        statistics = _result(norm, 1), _result(norm, 2)
        return (
            bool(norm.args[5])
            and all(s and fake(s).element_size() > 2 for s in statistics)
            and not _is_view(_source(norm))
        )

    def _again(self, node: Node) -> Node:
        """The node itself, which is then saved, or a copy."""
        if node in self._cheap and node not in self._copies:
            earlier = [source for source in walk.sources(node, through=self._leads_on) if self._is_missing(source)]
            for missing in (*sorted(earlier, key=self._cheap.__getitem__), node):
                if missing not in self._copies:
                    self._copies[missing] = self._copy(missing)
        return self._copies.get(node, node)

    def _leads_on(self, node: Node) -> bool:
        return self._is_missing(node) or (node.target in (_BATCH_NORM, _FROZEN_NORM) and self._is_cheap_norm(node))

    def _is_missing(self, node: Node) -> bool:
        return node in self._cheap and node not in self._copies

    def _copy(self, node: Node) -> Node:
        if node.target is not operator.getitem:
            copy = self._graph.node_copy(node, self._again)
        elif (norm := _source(node)).target is _FROZEN_NORM:
            mark_backward(whole := self._graph.node_copy(norm, self._again))
            whole.meta[RECOMPUTED] = True
            copy = self._graph.node_copy(node, lambda _: whole)
        else:
            arguments = (self._again(_source(norm)), *norm.args[1:3], _result(norm, 1), _result(norm, 2), norm.args[7])
            copy = self._graph.call_function(aten.batch_norm_elemt.default, arguments)
            copy.meta = dict(node.meta)
        mark_backward(copy)
        copy.meta[RECOMPUTED] = True
        return copy


def _save_compared(graph: fx.Graph) -> None:
    """A maximum's gradient looks for the result among the inputs. Worked out again, none of them might equal it."""

    def made(node: Node) -> Node:
        while node.op == "call_function" and (
            _is_alias(node) or (is_backward(node) and len(node.all_input_nodes) == 1)
        ):
            node = _source(node)
        return node

    for node in graph.nodes:
        if node.target in _COMPARISONS and is_backward(node):
            operands = [x for x in map(made, node.all_input_nodes) if x.op == "call_function" and not is_backward(x)]
            if len(operands) == 2 and not all(map(must_recompute, operands)):
                for operand in operands:
                    must_save(operand)


def _copy_overwritten(forward: fx.Graph, overwritten: set[str], visible: int) -> None:
    """Save a copy of an input that the forward pass then changes, such as a checkpointed batch norm's statistics."""
    output = forward.output_node()
    returned: list[Node] = list(output.args[0])  # type: ignore[arg-type]
    for position, node in enumerate(returned[visible:], visible):
        base = node
        while _is_alias(base):
            base = _source(base)
        if base.op == "placeholder" and base.name in overwritten and isinstance(fake(node), torch.Tensor):
            with forward.inserting_before(output):
                returned[position] = forward.call_function(aten.clone.default, (node,))
            returned[position].meta["val"] = fake(node)
    output.args = (tuple(returned),)


def _is_alias(node: Node) -> bool:
    maker = _source(node) if node.target is operator.getitem else node
    return getattr(maker.target, "is_view", False) or maker.target is aten._unsafe_view.default


def _hand_over_saved(forward: fx.Graph, backward: fx.Graph, visible: int) -> None:
    output = forward.output_node()
    returned: Any = output.args[0]
    arrivals = {node.name: node for node in backward.find_nodes(op="placeholder")}
    for node in returned[visible:]:
        maker = _source(node) if node.target is operator.getitem else node
        arrival, rule = arrivals.get(node.name), rule_of(maker)
        if arrival is None or rule is None or rule.is_view or objection(maker) or node in returned[:visible]:
            continue
        if stays_inside(node, output) and stays_inside(arrival):
            hand_over(node, arrival)


def divide(joint: fx.GraphModule, inputs: Sequence[Any], **settings: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
    """AOTAutograd's `partition_fn`: the forward and the backward graph."""
    restore_gradients(joint.graph)
    _save_compared(joint.graph)
    overwritten = overwritten_inputs(joint.graph)
    if not unserved(torch.device("cpu")):  # ATen would pay for each copy, and has no `batch_norm_elemt` on a CPU
        _Recomputation(joint.graph)
    joint.recompile()
    forward, backward = default_partition(joint, inputs, **settings)
    describe_replays(forward.graph)
    describe_replays(backward.graph)
    _hand_over_saved(forward.graph, backward.graph, settings["num_fwd_outputs"])
    _copy_overwritten(forward.graph, overwritten, settings["num_fwd_outputs"])
    forward.recompile()
    return forward, backward

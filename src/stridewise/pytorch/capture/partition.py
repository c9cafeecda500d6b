"""Splits a captured graph into regions of ours and calls left to ATen."""

import operator
from collections.abc import Collection
from typing import Any

import torch
from torch import fx
from torch.fx import Node

from stridewise.ir.passes.pipeline import Stage
from stridewise.planning.policy import Policy
from stridewise.pytorch.capture import walk
from stridewise.pytorch.capture.devices import unserved
from stridewise.pytorch.capture.handover import eager_layouts, hand_over, stays_inside
from stridewise.pytorch.capture.region import Region
from stridewise.pytorch.capture.training.backward_cuts import backward_cuts
from stridewise.pytorch.capture.unplanned import VIEWS
from stridewise.pytorch.lowering import objection, rule_of
from stridewise.pytorch.lowering.checks.speed import left_to_aten
from stridewise.pytorch.lowering.nodes import LAYOUT_QUERIES
from stridewise.pytorch.lowering.table import fake, fake_tensors

REASON = "stridewise_reason"  # in the meta of a node left to ATen
_NUMBERS = (int, float, bool, torch.SymInt, torch.SymFloat, torch.SymBool)


class _Partition:
    """Views and arithmetic on sizes float: they are repeated wherever they are needed. So they never end a region,
    and a region's outputs are never views. Any other call of ATen's ends the open region only if it reads from it.
    """

    def __init__(self, module: fx.GraphModule, weights: Collection[Node], policy: Policy, stage: Stage) -> None:
        self._weights, self._policy, self._stage = weights, policy, stage
        self._order = {node: index for index, node in enumerate(module.graph.nodes)}
        self.graph = fx.Graph()
        self.regions: dict[str, Region] = {}
        self._outside: dict[Node, Node] = {}
        self._floating: set[Node] = set()
        self._members: dict[Node, None] = {}
        self._from_members: set[Node] = set()
        self._device = torch.device("cpu")
        # A backward pass takes its inputs out of their list, so that each is freed after its last use.
        self._box = self.graph.placeholder("inputs") if stage == "backward" else None
        cuts = backward_cuts(module.graph) if stage == "backward" else set()
        for node in module.graph.nodes:
            if node in cuts:
                self._close()
            self._visit(node)

    def _visit(self, node: Node) -> None:
        if node in self._members or node in self._outside:
            return
        reads_members = any(source in self._members or source in self._from_members for source in node.all_input_nodes)
        reason = None
        if node.op == "call_function":
            reason = objection(node) or unserved(fake_tensors(node)[0].device)
            reason = reason or left_to_aten(node, self._policy.fallback)
            if self._floats(node, reason):
                self._floating.add(node)
                self._from_members.update([node] * reads_members)
                return
            if reason is None:
                self._join(node)
                return
        if reads_members or node.op == "output":
            self._close()
        self._emit(node).meta[REASON] = reason

    def _floats(self, node: Node, reason: str | None) -> bool:
        if node.target is operator.getitem:
            return node.args[0] in self._floating
        if node.target in LAYOUT_QUERIES:
            return node.args[0].op != "placeholder" and isinstance(fake(node), _NUMBERS)  # type: ignore[union-attr]
        if (rule := rule_of(node)) is not None:
            return rule.is_view and reason is None
        operands = [fake(node), *map(fake, node.all_input_nodes)]
        return all(isinstance(value, _NUMBERS) for value in operands) and not hasattr(node.target, "overloadpacket")

    def _join(self, node: Node) -> None:
        device = fake_tensors(node)[0].device
        if device != self._device:
            self._close()
        self._device = device
        self._members[node] = None
        self._members.update(dict.fromkeys(user for user in node.users if user.target is operator.getitem))

    def _emit(self, node: Node) -> Node:
        """Its copy outside all regions, after those of the floating nodes that it needs."""
        if node not in self._outside:
            needed = [node, *walk.sources(node, through=lambda source: source not in self._outside)]
            for missing in sorted((n for n in needed if n not in self._outside), key=self._order.__getitem__):
                self._outside[missing] = self._copy(missing)
        return self._outside[node]

    def _copy(self, node: Node) -> Node:
        if self._box is not None and node.op == "placeholder":
            return self.graph.call_method("pop", (self._box, 0))
        copy = self.graph.node_copy(node, self._outside.__getitem__)
        copy.target = VIEWS.get(copy.target, copy.target)
        return copy

    def _escapes(self, node: Node) -> bool:
        users = walk.readers(node, through=self._floating.__contains__)
        return any(user not in self._floating and user not in self._members for user in users)

    def _close(self) -> None:
        members = self._members
        outputs = [node for node in members if self._escapes(node)]
        for absent in (node for node in outputs if fake(node) is None):
            self._outside[absent] = None  # type: ignore[assignment]
        outputs = [node for node in outputs if fake(node) is not None]
        nodes, pending = set(members), list(members)
        inputs: dict[Node, None] = {}
        while pending:
            for source in pending.pop().all_input_nodes:
                if source not in members and source not in self._floating:
                    inputs[source] = None
                elif source not in nodes:
                    nodes.add(source)
                    pending.append(source)
        if outputs:
            ordered, arguments = (sorted(group, key=self._order.__getitem__) for group in (nodes, inputs))
            name = f"region_{len(self.regions)}"
            for node in filter(stays_inside, () if self._stage == "inference" else outputs):
                if eager_layouts(node) is None:
                    hand_over(node)
            region = Region(ordered, arguments, outputs, self._weights, self._device, self._policy, self._stage)
            self.regions[name] = region
            call = self.graph.call_module(name, tuple(map(self._emit, region.inputs)))
            for index, node in enumerate(outputs):
                self._outside[node] = self.graph.call_function(operator.getitem, (call, index))
        self._members, self._from_members = {}, set()


def partition(
    module: fx.GraphModule, weights: Collection[Node], policy: Policy, stage: Stage = "inference"
) -> fx.GraphModule:
    """The same computation, with a `Region` submodule for each run of operators that we lower.

    A backward pass takes one argument, the list of its inputs, and empties it.
    """
    parts = _Partition(module, weights, policy, stage)
    attributes: dict[str, Any] = {
        node.target: operator.attrgetter(node.target)(module) for node in parts.graph.nodes if node.op == "get_attr"
    }
    return fx.GraphModule(attributes | parts.regions, parts.graph)

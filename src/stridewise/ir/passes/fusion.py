"""Merges pointwise operators with each other, into epilogues, and into the prologues of reductions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from stridewise.ir.formula import IDENTITY, Formula
from stridewise.ir.graph import Graph, Node, Value
from stridewise.ir.ops import Fused, Pointwise, Reduce
from stridewise.ir.passes.cats import with_late_cats
from stridewise.ir.passes.simplify import simplify
from stridewise.ir.types import FLOATS, HALVES, DType
from stridewise.layout.symbolic import same

_MAX_OPERATORS = 24  # keeps a kernel's operands in registers, and its compile time short


@dataclass(eq=False)
class _Group:
    """Nodes that become one, and run where the last of them stood."""

    anchor: Node | None
    chain: list[Node]
    compute: DType | None

    @property
    def nodes(self) -> list[Node]:
        return [self.anchor, *self.chain] if self.anchor else self.chain


def fuse(graph: Graph) -> Graph:
    """A new graph in which every chain that can run as one kernel is one node."""
    graph = with_late_cats(simplify(graph))
    readers = graph.readers()
    position: dict[Node | None, int] = {node: index for index, node in enumerate(graph.nodes)}
    position[None] = len(graph.nodes)
    group_of: dict[Node, _Group] = {}

    def can_wait(group: _Group, until: Node) -> bool:
        """Whether nothing outside the group needs its results before `until` runs."""
        users = (reader for node in group.nodes for value in node.outputs for reader in readers.get(value, ()))
        return all(position[user] >= position[until] or user in group.chain for user in users)

    for node in graph.nodes:
        if not isinstance(node.op, Pointwise):
            group_of[node] = _Group(node, [], None)
            continue
        group = _Group(None, [node], node.op.compute)
        for value in node.inputs:
            if value.node and value.node not in group.nodes:
                producer = group_of[value.node]
                if _compatible(producer, value, group) and can_wait(producer, node):
                    chain = sorted(producer.chain + group.chain, key=position.__getitem__)
                    group = _Group(producer.anchor or group.anchor, chain, group.compute)
        group_of.update(dict.fromkeys(group.nodes, group))

    groups = [group_of[node] for node in graph.nodes if group_of[node].nodes[-1] is node]
    graph.nodes = [_merge(group, readers) for group in groups]
    _fuse_prologues(graph)
    return graph


def _compatible(producer: _Group, value: Value, consumer: _Group) -> bool:
    result, anchor = consumer.chain[-1].outputs[0], producer.anchor
    if not same(value.shape, result.shape) or value.constant != result.constant:
        return False
    if len(producer.chain) + len(consumer.chain) > _MAX_OPERATORS or producer.compute not in (None, consumer.compute):
        return False
    if anchor is None:
        return True
    if consumer.anchor or not anchor.op.takes_epilogue or anchor.outputs[0].dtype.accumulator is not consumer.compute:
        return False
    return not any(value in anchor.outputs[1:] for node in consumer.chain for value in node.inputs)


def _compose(chain: Sequence[Node], inputs: Sequence[Value], results: Sequence[Value]) -> Formula:
    def composed(*arguments: Any) -> list[Any]:
        terms = dict(zip(inputs, arguments, strict=True))
        for node in chain:
            assert isinstance(node.op, Pointwise)
            operands = [terms[value] for value in node.inputs]
            if node.op.formula == IDENTITY and (source := node.inputs[0]) in results and source.dtype in HALVES:
                operands = [operands[0].to(source.dtype)]  # a wider copy of what is stored must equal it
            for value, term in zip(node.outputs, node.op.formula(*operands), strict=True):
                # Half-precision intermediates keep their extra digits; integers must wrap as they would in memory.
                terms[value] = term if value.dtype in FLOATS or value.dtype is node.op.compute else term.to(value.dtype)
        return [terms[value] for value in results]

    return Formula.trace(composed, len(inputs))


def _merge(group: _Group, readers: dict[Value, list[Node | None]]) -> Node:
    nodes, anchor = group.nodes, group.anchor
    if len(nodes) == 1:
        return nodes[0]
    assert group.compute is not None
    first = [anchor.outputs[0]] if anchor else []
    made = first + [value for node in group.chain for value in node.outputs]
    operands = list(dict.fromkeys(value for node in group.chain for value in node.inputs if value not in made))
    results = [value for value in made if any(reader not in nodes for reader in readers.get(value, ()))]
    op = Pointwise(_compose(group.chain, first + operands, results), tuple(v.dtype for v in results), group.compute)
    labels = tuple(dict.fromkeys(label for node in nodes for label in node.labels))
    if anchor is None:
        return Node(op, tuple(operands), tuple(results), labels)
    fused = Fused(anchor.op, len(anchor.inputs), op)
    return Node(fused, (*anchor.inputs, *operands), (*results, *anchor.outputs[1:]), labels)


def _fuse_prologues(graph: Graph) -> None:
    """A pointwise node that only one reduction reads is never stored."""
    readers = graph.readers()
    absorbed = set()
    for node in graph.nodes:
        if not isinstance(node.op, Reduce):
            continue
        for producer in dict.fromkeys(value.node for value in node.inputs):
            if (
                producer is not None
                and isinstance(producer.op, Pointwise)
                and producer.op.compute is node.op.prologue.compute
                and producer.outputs[0].constant == node.outputs[0].constant
                and all(reader is node for value in producer.outputs for reader in readers.get(value, ()))
            ):
                prologue = Node.of(node.op.prologue, node.inputs, ())
                inputs = tuple(dict.fromkeys(v for v in (*producer.inputs, *node.inputs) if v not in producer.outputs))
                formula = _compose([producer, prologue], inputs, prologue.outputs)
                node.op = replace(node.op, prologue=replace(node.op.prologue, formula=formula))
                node.inputs, node.labels = inputs, producer.labels + node.labels
                absorbed.add(producer)
    graph.nodes = [node for node in graph.nodes if node not in absorbed]

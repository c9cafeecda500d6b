"""Rotary embedding as one pointwise step. It runs after `fuse`.

x * cos + rotated(x) * sin joins two slices of x, one of them negated, as halves or in alternation. With the last
dimension split in two, that join is a choice between the slices, which the formula can make as it reads them.
"""

from dataclasses import replace
from typing import Any, NamedTuple

from stridewise.ir.builders.indexing import arange
from stridewise.ir.formula import IDENTITY, Formula
from stridewise.ir.graph import Graph, Node, Value
from stridewise.ir.ops import Cat, Pointwise, Reshape, Slice
from stridewise.ir.passes.simplify import live
from stridewise.ir.types import FLOATS, DType
from stridewise.layout.symbolic import known, same

_NEGATION = Formula.trace(lambda x: -x, 1)


class _Part(NamedTuple):
    source: Value  # a slice
    formula: Formula


def with_fused_rotations(graph: Graph) -> Graph:
    """The same graph, changed in place."""
    if graph.device != "cpu" or not any(isinstance(node.op, Cat) for node in graph.nodes):
        return graph
    readers, nodes, graph.nodes = graph.readers(), graph.nodes, []
    for node in nodes:
        joined = [x for x in node.inputs if _is_read_whole(x, node) and readers[x] == [node] and _parts(x)]
        if joined:
            _rewrite(graph, node, joined[0])
        else:
            graph.nodes.append(node)
    graph.nodes = live(graph)[0]
    return graph


def _is_read_whole(x: Value, node: Node) -> bool:
    is_live = isinstance(node.op, Pointwise) and not x.constant and x.dtype in FLOATS
    return is_live and x.ndim > 0 and not x.is_empty and same(x.shape, node.outputs[0].shape)


def _unshaped(x: Value) -> Value:
    return x.node.inputs[0] if x.node is not None and isinstance(x.node.op, Reshape) else x


def _parts(x: Value) -> list[_Part] | None:
    """If x joins two slices of one tensor along its last dimension."""
    join, half = _unshaped(x).node, (*x.shape[:-1], x.shape[-1] // 2)
    if join is None or join.op != Cat(join.outputs[0].ndim - 1) or len(join.inputs) != 2:
        return None
    if not any(all(same(part.shape, shape) for part in join.inputs) for shape in (half, (*half, 1))):
        return None
    parts = []
    for part in map(_unshaped, join.inputs):
        made = part.node
        if made is not None and made.op == Pointwise(_NEGATION, (x.dtype,), x.dtype.accumulator):
            parts.append(_Part(_unshaped(made.inputs[0]), _NEGATION))
        else:
            parts.append(_Part(part, IDENTITY))
    slices = [node for part in parts if (node := part.source.node) and isinstance(node.op, Slice)]
    is_rotation = len(slices) == 2 and slices[0].inputs == slices[1].inputs
    return parts if is_rotation and all(same(y.shape, half) and y.dtype is x.dtype for y, _ in parts) else None


def _rewrite(g: Graph, node: Node, x: Value) -> None:
    op, parts, place = node.op, _parts(x), node.inputs.index(x)
    assert isinstance(op, Pointwise) and parts
    half, alternates = x.shape[-1] // 2, _unshaped(x).ndim > x.ndim
    split, one = ((half, 2), (half, 1)) if alternates else ((2, half), (1, half))

    def in_two(z: Value) -> Value:
        return g.reshape(z, (*z.shape[:-1], *((1, 1) if known(z.shape[-1] == 1) else split))) if z.ndim else z

    def formula(*arguments: Any) -> Any:
        *others, first, second, is_first = arguments
        chosen = is_first.where(*parts[0].formula(first), *parts[1].formula(second))
        return op.formula(*others[:place], chosen, *others[place:])

    g.label = node.labels[0]
    is_first = g.map(lambda i: i.eq(0), arange(g, 2), dtype=DType.bool, compute=DType.int64)
    inputs = [
        *(in_two(z) for z in node.inputs if z is not x),
        *(g.reshape(part.source, (*x.shape[:-1], *one)) for part in parts),
        g.reshape(is_first, (2,) if alternates else (2, 1)),
    ]
    fused = Node.of(replace(op, formula=Formula.trace(formula, len(inputs))), inputs, ("cat", *node.labels))
    views = [Node(Reshape(x.shape), (y,), (z,), node.labels) for y, z in zip(fused.outputs, node.outputs, strict=True)]
    g.nodes += [fused, *views]

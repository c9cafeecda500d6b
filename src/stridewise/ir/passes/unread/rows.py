"""Computes only the rows that an output reads, such as the class token in a classifier's last block.

Slices are followed backwards through views and row-wise operators, which gives each tensor the boxes that are read of
it. A product that would save enough then computes only those, and so does what serves it alone or follows from it. A
joint projection of queries, keys and values has two boxes, and becomes two products. Whatever can raise an error or
draws random numbers is not row-wise, and stays whole.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from stridewise.ir.builders.indexing import arange
from stridewise.ir.formula import Formula
from stridewise.ir.graph import Graph, Node, Value
from stridewise.ir.ops import Attention, Expand, Linear, MatMul, Reshape, Slice, View
from stridewise.ir.passes.simplify import simplify
from stridewise.ir.passes.unread import boxes
from stridewise.ir.passes.unread.boxes import Box, is_whole, whole
from stridewise.ir.reaches import row_wise
from stridewise.ir.types import DType
from stridewise.layout.symbolic import known, reads_of, space_of, typical

_LEAST_FLOPS = 1 << 18  # saved; a piece may cost a launch, and a copy of its rows
_LEAST_SHARE = 0.2


def without_unread_rows(graph: Graph) -> Graph:
    """A new graph, or the same one if no product has enough to spare."""
    kinds = {type(node.op) for node in graph.nodes if not node.outputs[0].constant}
    if graph.device != "cpu" or Slice not in kinds or kinds.isdisjoint((Linear, MatMul, Attention)):
        return graph
    simple = simplify(graph)
    read = _read_boxes(simple)
    first, readers = set[Node | None](), simple.readers()
    for node, parts in read.items():  # from the last to the first
        if _pays(node, parts) or first.issuperset(readers[node.outputs[0]]):
            first.add(node)
    return _Narrowing(simple, read, first).g if first else graph


def _operand_boxes(node: Node, box: Box) -> tuple[list[Box], Box]:
    """The part of each input that is needed, and the part of the result that they give, which holds `box`."""
    y = node.outputs[0]
    if isinstance(node.op, View):
        source, image = boxes.through(node.op, node.inputs[0].shape, y.shape, box)
        return [source], image
    found = row_wise(node)
    if found is None:
        return [whole(x.ndim) for x in node.inputs], whole(y.ndim)
    reaches, fixed = found
    runs = [
        [None if known(n == 1) else to for n, to in zip(x.shape, reach, strict=True)]
        for x, reach in zip(node.inputs, reaches, strict=True)
    ]
    for x, run in zip(node.inputs, runs, strict=True):  # only a guard may say whether an open size broadcasts
        fixed |= {to for n, to in zip(x.shape, run, strict=True) if to is not None and not known(n == y.shape[to])}
    if isinstance(node.op, Linear) and space_of(box[-1]):  # its kernels fix a weight's sizes
        fixed.add(y.ndim - 1)
    image = tuple(None if dim in fixed or known(y.shape[dim] == 1) else span for dim, span in enumerate(box))
    return [tuple(None if to is None else image[to] for to in run) for run in runs], image


def _read_boxes(g: Graph) -> dict[Node, list[Box]]:
    """For each node of which only parts are read, those of its result."""
    read: dict[Value, list[Box]] = {y: [whole(y.ndim)] for y, _ in g.outputs}
    found = {}
    needs: Sequence[list[Box]]
    for node in reversed(g.nodes):
        y, *others = node.outputs
        if others or y.constant or y.is_empty or y not in read or reads_of((y.shape, node.op)):
            needs = [[whole(x.ndim) for x in node.inputs]]
        else:
            parts = boxes.pieces([_operand_boxes(node, box)[1] for box in read[y]], y.shape)
            needs, images = zip(*(_operand_boxes(node, box) for box in parts), strict=True)
            if any(map(is_whole, images)):
                needs = [_operand_boxes(node, whole(y.ndim))[0]]
            else:
                found[node] = list(images)
        for need in needs:
            for x, box in zip(node.inputs, need, strict=True):
                read.setdefault(x, []).append(box)
    return found


def is_worth_sparing(share: float, flops: int) -> bool:
    return share >= _LEAST_SHARE and share * flops >= _LEAST_FLOPS


def _pays(node: Node, parts: list[Box]) -> bool:
    y = node.outputs[0]
    spared = 1 - sum(boxes.share(box, y.shape) for box in parts)
    flops = typical(node.op.flops([x.type for x in node.inputs], y.type))
    return is_worth_sparing(spared, flops)


class _Narrowing:
    """Builds `g`, in which each value is held as pieces."""

    def __init__(self, source: Graph, read: dict[Node, list[Box]], first: set[Node | None]) -> None:
        self.g = g = Graph(source.device, source.dynamic)
        g.inputs, g.literals = source.inputs, source.literals
        self._pieces: dict[Value, list[tuple[Box, Value]]] = {}
        narrowed: set[Value] = set()
        for node in source.nodes:
            g.label = node.labels[0]
            if node in read and (node in first or not narrowed.isdisjoint(node.inputs)):
                narrowed.update(node.outputs)
                self._pieces[node.outputs[0]] = [(box, self._piece(node, box)) for box in read[node]]
                continue
            if isinstance(node.op, Slice) and node.inputs[0] in narrowed:  # the slice that it all began with
                results: tuple[Value, ...] = (self._piece(node, whole(node.outputs[0].ndim)),)
            else:
                results = g.add(node.op, *(self._part(x, whole(x.ndim)) for x in node.inputs))
            self._pieces |= {y: [(whole(y.ndim), z)] for y, z in zip(node.outputs, results, strict=True)}
        g.outputs = [(self._part(y, whole(y.ndim)), placed) for y, placed in source.outputs]

    def _part(self, x: Value, box: Box) -> Value:
        held = self._pieces.get(x, [(whole(x.ndim), x)])
        outer, y = next(piece for piece in held if boxes.contains(piece[0], box))
        for dim, (around, span) in enumerate(zip(outer, box, strict=True)):
            if span:
                y = self.g.slice(y, dim, span.start - (around.start if around else 0), span.size)
        return y

    def _piece(self, node: Node, box: Box) -> Value:
        g, op, shape = self.g, node.op, boxes.shape_of(box, node.outputs[0].shape)
        inputs = list(map(self._part, node.inputs, _operand_boxes(node, box)[0]))
        if isinstance(op, Reshape | Expand):
            return g.reshape(inputs[0], shape) if isinstance(op, Reshape) else g.expand(inputs[0], shape)
        if isinstance(op, Slice) and known(op.step == 1):
            return inputs[0]
        if isinstance(op, Attention) and op.causal and (queries := box[-2]) and not known(queries.start == 0):
            return _later_queries(g, op, inputs, queries.start)
        return g.apply(op, *inputs)


def _later_queries(g: Graph, op: Attention, inputs: list[Value], start: Any) -> Value:
    """Causal attention for queries that start at a later position. The last of them all sees every key."""
    queries, keys = (x.shape[-2] for x in inputs[:2])
    if known(start + 1 >= keys):
        return g.apply(replace(op, causal=False), *inputs)
    rows = g.reshape(arange(g, queries, start), (queries, 1))
    seen = g.map(lambda i, j: j <= i, rows, arange(g, keys), dtype=DType.bool, compute=DType.int64)
    modifier = Formula.trace(lambda s, sees, *x: sees.where(*op.modifier(s, *x), -math.inf), op.modifier.arity + 1)
    seen = g.cast(seen, inputs[0].dtype.accumulator)
    return g.apply(replace(op, causal=False, modifier=modifier), *inputs[:3], seen, *inputs[3:])

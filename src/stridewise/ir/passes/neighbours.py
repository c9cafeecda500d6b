"""Joins to a product the passes over memory beside it: a formula on its input, and the mean of its result.

Squeeze-and-excitation has both, and a norm before a convolution is the first. It runs after `fuse`.
"""

from dataclasses import replace

from stridewise.ir.formula import Formula
from stridewise.ir.graph import Graph, Node, Value
from stridewise.ir.ops import Conv, Fused, Linear, Pointwise, Reduce
from stridewise.ir.ops.base import anchor_of
from stridewise.ir.passes.rewriting import are_alike
from stridewise.ir.types import FLOATS, DType

Readers = dict[Value, list[Node | None]]


def with_neighbours(graph: Graph) -> Graph:
    """The same graph, changed in place."""
    if graph.device != "cpu":
        return graph
    readers, joined = graph.readers(), set()
    for node in graph.nodes:
        if node.outputs[0].constant or node.outputs[0].is_empty:
            continue
        if source := _prologue(node, readers):
            x = next(value for value in source.inputs if _stands_for(value, source.outputs[0]))
            operands = [value for value in source.inputs if value is not x]
            node.op = fused = replace(as_fused(node), prologue=_with_first(source, x))
            node.inputs = (x, *node.inputs[1 : fused.prologue_start], *operands, *node.inputs[fused.prologue_start :])
            node.labels = (" + ".join(source.labels), *node.labels)
            joined.add(source)
        elif mean := _mean(node, readers):
            node.op = replace(as_fused(node), mean=True)
            node.outputs, node.labels = (*node.outputs, *mean.outputs), (*node.labels, mean.labels[0])
            mean.outputs[0].node = node
            joined.add(mean)
    graph.nodes = [node for node in graph.nodes if node not in joined]
    return graph


def as_fused(node: Node) -> Fused:
    op = node.op
    return op if isinstance(op, Fused) else Fused(op, len(node.inputs), Pointwise.copy(node.outputs[0].dtype))


def _stands_for(value: Value, result: Value) -> bool:
    return are_alike(value, result) and not value.constant


def _with_first(node: Node, first: Value) -> Pointwise:
    """A pointwise node's operator, with that input moved to the front."""
    op, place = node.op, node.inputs.index(first)
    assert isinstance(op, Pointwise)
    formula = Formula.trace(lambda x, *rest: op.formula(*rest[:place], x, *rest[place:]), op.formula.arity)
    return replace(op, formula=formula)


def _prologue(node: Node, readers: Readers) -> Node | None:
    """The pointwise node whose result only this product reads, each element once."""
    op = anchor_of(node.op)
    if not isinstance(op, Conv | Linear):
        return None
    (x, w, *_), source = node.inputs, node.inputs[0].node
    if isinstance(op, Conv) and (op.groups, {*w.shape[2:], *op.stride}, set(op.padding)) != (1, {1}, {(0, 0)}):
        return None
    if source is None or not isinstance(source.op, Pointwise) or x.dtype not in FLOATS or x.is_empty:
        return None
    is_own = source.outputs == (x,) and readers[x] == [node] and len(set(source.inputs)) == len(source.inputs)
    return source if is_own and any(_stands_for(value, x) for value in source.inputs) else None


def _mean(node: Node, readers: Readers) -> Node | None:
    """The mean over space of a grouped convolution's first result."""
    op, y = anchor_of(node.op), node.outputs[0]
    if not isinstance(op, Conv) or op.groups == 1 or not node.inputs[0].dtype is y.dtype is DType.float32:
        return None
    mean = Reduce("mean", tuple(range(2, y.ndim)), Pointwise.copy(y.dtype))
    return next((reader for reader in readers.get(y, ()) if reader and reader.op == mean), None)

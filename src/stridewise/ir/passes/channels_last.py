"""Removes the transposes that models written channels last have around each convolution and pool.

A transpose is only a view, but it hides an activation from the convolution before it, zero padding from the one after
it, and a concatenation from the steps that could write into it. So each one that puts channels last is moved down,
until it meets the one that undoes it.
"""

from dataclasses import replace

from stridewise.ir.builders.matmul import with_rank
from stridewise.ir.graph import Graph, Node, Value
from stridewise.ir.ops import Cat, Pad, Permute, Pointwise, Slice
from stridewise.ir.passes.rewriting import Rewriting


def _to_last(ndim: int) -> tuple[int, ...]:
    return (0, *range(2, ndim), 1)


def _to_second(ndim: int) -> tuple[int, ...]:
    return (0, ndim - 1, *range(1, ndim - 1))


def _has_channels_moved(x: Value) -> bool:
    return x.ndim > 3 and not x.constant and x.node is not None and x.node.op == Permute(_to_last(x.ndim))


def without_transposes(graph: Graph) -> Graph:
    orders = [node.op.dims for node in graph.nodes if isinstance(node.op, Permute) and len(node.op.dims) > 3]
    if not any(dims in (_to_last(len(dims)), _to_second(len(dims))) for dims in orders):
        return graph
    rewriting = Rewriting(graph)
    g = rewriting.g

    def replacement(node: Node) -> Value | None:
        op, inputs, (y,) = node.op, list(map(rewriting.new, node.inputs)), node.outputs
        if isinstance(op, Permute):
            source = inputs[0].node
            is_own = len(rewriting.readers[node.inputs[0]]) == 1
            if source and isinstance(source.op, Pad) and is_own and op.dims == _to_second(y.ndim):
                g.label, padding = source.labels[0], tuple(source.op.padding[dim] for dim in op.dims)
                return g.apply(replace(source.op, padding=padding), g.permute(source.inputs[0], op.dims))
            return g.permute(inputs[0], op.dims)
        moved = [_has_channels_moved(x) and x.ndim == y.ndim for x in inputs]
        if isinstance(op, Cat | Slice) and all(moved):
            op = replace(op, dim=_to_last(y.ndim)[op.dim])
        elif not isinstance(op, Pointwise) or not any(moved):
            return None
        operands = [g.permute(with_rank(g, x, y.ndim), _to_second(y.ndim)) if x.ndim else x for x in inputs]
        return g.permute(g.apply(op, *operands), _to_last(y.ndim))

    return rewriting.run(replacement)

"""Compound operators as simpler ones, for when no engine takes them whole or the parts are faster."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from stridewise.ir.formula import Formula
from stridewise.ir.graph import Node
from stridewise.ir.ops import Fused, Op, Pointwise, Reduce

_IF_WANTED = Formula.trace(lambda x, wanted: wanted.where(x, 0), 2)


@functools.singledispatch
def parts(op: Op, node: Node) -> Sequence[Node]:
    """Simpler nodes, in an order in which they can run, from `node`'s inputs to its very output values.

    A plain operator has none. A part may be a view, or have parts itself. Register a rule here; call `parts_of`.
    """
    return ()


def has_parts(op: Op) -> bool:
    return parts.dispatch(type(op)) is not parts.dispatch(Op)


def parts_of(node: Node) -> Sequence[Node]:
    """A node's parts. Its graph stays as it was, and may be planned again."""
    found = parts(node.op, node)
    for value in node.outputs:  # making a node claims its outputs
        value.node = node
    return found


@parts.register
def _fused(op: Fused, node: Node) -> Sequence[Node]:
    if op.neighbours:
        return _without_neighbour(op, node)
    count = len(op.epilogue.dtypes)
    first = Node.of(op.anchor, node.inputs[: op.arity], ()).outputs[0]
    return (
        Node(op.anchor, node.inputs[: op.arity], (first, *node.outputs[count:]), node.labels[:1]),
        Node(op.epilogue, (first, *node.inputs[op.arity :]), node.outputs[:count], node.labels[1:] or node.labels),
    )


def _without_neighbour(op: Fused, node: Node) -> Sequence[Node]:
    """The epilogue stays with its anchor. A prologue's labels are joined as the first, and a sum's is the last."""

    def bare(rest: Fused) -> Op:
        is_idle = not rest.neighbours and rest.epilogue == Pointwise.copy(node.inputs[0].dtype)
        return rest.anchor if is_idle else rest

    if op.prologue:
        labels = tuple(node.labels[0].split(" + ")) if node.labels else ()
        first = Node.of(op.prologue, (node.inputs[0], *node.inputs[op.prologue_start : op.prologue_stop]), labels)
        inputs = (*first.outputs, *node.inputs[1 : op.prologue_start], *node.inputs[op.prologue_stop :])
        return first, Node(bare(replace(op, prologue=None)), inputs, node.outputs, node.labels[1:] or node.labels)
    if op.wanted:  # all is computed, once the keys and values that may hold anything are zeros
        given = list(node.inputs[: op.prologue_stop])
        zeroed = [
            Node.of(Pointwise(_IF_WANTED, (x.dtype,), x.dtype.accumulator), (x, node.inputs[-1]), node.labels[:1])
            for x in given[1 : 1 + 2 * op.wanted_keys]
        ]
        given[1 : 1 + len(zeroed)] = (made.outputs[0] for made in zeroed)
        rest = bare(replace(op, wanted_rows=False, wanted_keys=False))
        return *zeroed, Node(rest, tuple(given), node.outputs, node.labels)
    y = node.outputs[0]
    if op.sums:
        count, sums = len(op.epilogue.dtypes), Reduce("sum", (0, *range(2, y.ndim)), op.sums)
        return (
            Node(bare(replace(op, sums=None)), node.inputs, node.outputs[:count], node.labels[:-1] or node.labels),
            Node(sums, (*node.inputs[op.arity :], *node.outputs[:count]), node.outputs[count:], node.labels[-1:]),
        )
    mean = Reduce("mean", tuple(range(2, y.ndim)), Pointwise.copy(y.dtype))
    return (
        Node(bare(replace(op, mean=False)), node.inputs, node.outputs[:-1], node.labels[:-1] or node.labels),
        Node(mean, (y,), node.outputs[-1:], node.labels[-1:]),
    )

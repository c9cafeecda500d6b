"""Compound operators as simpler ones, for when no engine takes them whole or the parts are faster."""

import functools
from collections.abc import Sequence

from stridewise.ir.graph import Node
from stridewise.ir.ops import Fused, Op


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
    count = len(op.epilogue.dtypes)
    first = Node.of(op.anchor, node.inputs[: op.arity], ()).outputs[0]
    return (
        Node(op.anchor, node.inputs[: op.arity], (first, *node.outputs[count:]), node.labels[:1]),
        Node(op.epilogue, (first, *node.inputs[op.arity :]), node.outputs[:count], node.labels[1:] or node.labels),
    )

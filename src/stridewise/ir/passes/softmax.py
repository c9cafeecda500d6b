"""Finds the three nodes that the builders make of a softmax over the last dimension, and joins those of long rows."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from stridewise import layout
from stridewise.ir.builders.attention import safe_softmax
from stridewise.ir.builders.reductions import softmax
from stridewise.ir.graph import Graph, Node, Value
from stridewise.ir.ops import Pointwise, Reduce
from stridewise.ir.ops.reduce import Softmax
from stridewise.ir.passes.parts import parts
from stridewise.ir.passes.rewriting import Rewriting
from stridewise.ir.types import DType
from stridewise.layout.symbolic import reads_of, typical

_COLUMNS = range(128, 1 << 17)  # a shorter row waits for its own sums, and a longer one leaves the cache
_FEW_ROWS, _LONG = 8, 1 << 13  # so few rows of that length are better cut up among the threads


def _spelling(y: Value) -> Any:
    """The operators and wiring that make y of its node's first input, if that is how a softmax looks."""
    assert y.node is not None
    x = y.node.inputs[0]

    def spelled(value: Value, depth: int) -> Any:
        if value is x or value.node is None or depth == 0:
            return value is x
        return value.node.op, tuple(spelled(source, depth - 1) for source in value.node.inputs)

    return spelled(y, 3)


@functools.lru_cache(maxsize=64)
def _softmaxes(ndim: int, source: DType, result: DType) -> dict[Any, bool]:
    """How the builders spell a softmax over the last dimension, with whether it is the safe one."""
    g = Graph()
    x = g.input(layout.contiguous((2,) * ndim), source)
    return {_spelling(softmax(g, x, -1, result)): False, _spelling(safe_softmax(g, x, -1)): True}


def is_safe(node: Node) -> bool | None:
    """Whether the softmax that ends in this node is the safe one; None if it ends none."""
    if not isinstance(node.op, Pointwise) or len(node.inputs) != 3 or len(node.outputs) > 1:
        return None
    x, y = node.inputs[0], node.outputs[0]
    return _softmaxes(x.ndim, x.dtype, y.dtype).get(_spelling(y))


def with_fused_softmax(graph: Graph) -> Graph:
    """For inference, once attention has taken its own."""
    if graph.device != "cpu" or not any(isinstance(node.op, Reduce) and node.op.how == "max" for node in graph.nodes):
        return graph
    rewriting = Rewriting(graph)

    def replacement(node: Node) -> Value | None:
        y = node.outputs[0]
        if not y.ndim or y.is_empty or reads_of(y.shape) or is_safe(node) is not False:
            return None
        *rows, columns = typical(y.shape)
        if columns not in _COLUMNS or (columns > _LONG and math.prod(rows) < _FEW_ROWS):
            return None
        if node.inputs[0].dtype is not DType.float32:
            return None
        return rewriting.g.apply(Softmax(), rewriting.new(node.inputs[0]))

    return rewriting.run(replacement)


@parts.register
def _softmax(op: Softmax, node: Node) -> Sequence[Node]:
    g = Graph()
    g.label = node.labels[0] if node.labels else None
    softmax(g, node.inputs[0], -1)
    *first, last = g.nodes
    return *first, Node(last.op, last.inputs, node.outputs, last.labels)

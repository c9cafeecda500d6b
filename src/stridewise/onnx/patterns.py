"""Moves `Where(IsNaN(p), 0, p)` from between a softmax and a product to behind them, so that they fuse as attention.

PyTorch writes this to zero the rows that are wholly masked. Its own graphs name that softmax, so only ONNX needs this.
"""

from stridewise.ir.builders.reductions import reduce
from stridewise.ir.formula import Formula
from stridewise.ir.graph import Graph, Node, Value
from stridewise.ir.ops import Linear, MatMul, Pointwise
from stridewise.ir.ops.control import Control
from stridewise.ir.passes.rewriting import Rewriting
from stridewise.layout.symbolic import same

_SOFTMAX = Formula.trace(lambda a, peak, total: (a - peak).exp() / total, 3)
_IS_NAN = Formula.trace(lambda x: x.ne(x), 1)
_UNLESS = Formula.trace(lambda condition, x: condition.where(0.0, x), 2)


def _formula(node: Node | None) -> Formula | None:
    return node.op.formula if node and isinstance(node.op, Pointwise) else None


def _unguarded(guarded: Value) -> Value | None:
    """The softmax over the last dimension, if these are its weights with zeros for NaN."""
    if guarded.node is None or _formula(guarded.node) != _UNLESS:
        return None
    condition, weights = guarded.node.inputs
    if _formula(condition.node) != _IS_NAN or _formula(weights.node) != _SOFTMAX:
        return None
    assert condition.node and weights.node
    scores, peak, _ = weights.node.inputs
    return weights if condition.node.inputs == (weights,) and same(peak.shape, (*scores.shape[:-1], 1)) else None


def with_safe_softmaxes(graph: Graph) -> Graph:
    """A row of weights is NaN throughout or not at all. Zeros in its place give Σ 0 v, which is 0 if v is finite."""
    rewriting = Rewriting(graph)

    def replacement(node: Node) -> Value | None:
        is_linear = node.op == Linear() and len(node.inputs) == 2
        if not (is_linear or isinstance(node.op, MatMul)) or not (weights := _unguarded(node.inputs[0])):
            return None
        g, v = rewriting.g, rewriting.new(node.inputs[1])
        (blank,) = reduce(g, "sum", [1 if is_linear else v.ndim - 2], lambda a: a * 0, v, dtype=v.dtype)
        y = g.apply(node.op, rewriting.new(weights), v)
        return g.map(lambda a, b: a.ne(a).where(b, a), y, g.reshape(blank, v.shape[:1]) if is_linear else blank)

    for node in graph.nodes:
        if isinstance(node.op, Control):
            node.op = node.op.with_bodies(with_safe_softmaxes)
    return rewriting.run(replacement)

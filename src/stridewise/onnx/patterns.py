"""Reads `Where(IsNaN(p), 0, p)` between a softmax and a product as the attention that PyTorch writes so.

There it zeroes the rows that are wholly masked. Torch's own graphs name that softmax, so only ONNX needs this.
"""

from stridewise.ir.builders.attention import safe_softmax
from stridewise.ir.formula import Formula
from stridewise.ir.graph import Graph, Node, Value
from stridewise.ir.ops import Linear, MatMul, Pointwise
from stridewise.ir.passes.patterns import is_rounding_of
from stridewise.ir.passes.rewriting import Rewriting

__all__ = ["is_rounding_of", "with_safe_softmaxes"]

_SOFTMAX = Formula.trace(lambda a, peak, total: (a - peak).exp() / total, 3)
_IS_NAN = Formula.trace(lambda x: x.ne(x), 1)
_UNLESS = Formula.trace(lambda condition, x: condition.where(0.0, x), 2)


def _formula(node: Node | None) -> Formula | None:
    return node.op.formula if node and isinstance(node.op, Pointwise) else None


def with_safe_softmaxes(graph: Graph) -> Graph:
    rewriting = Rewriting(graph)

    def replacement(node: Node) -> Value | None:
        if _formula(node) != _UNLESS:
            return None
        condition, weights = node.inputs
        if _formula(condition.node) != _IS_NAN or _formula(weights.node) != _SOFTMAX:
            return None
        assert condition.node and weights.node
        scores, peak, _ = weights.node.inputs
        is_last = peak.shape == (*scores.shape[:-1], 1)
        multiplied = all(r and isinstance(r.op, MatMul | Linear) for r in rewriting.readers[node.outputs[0]])
        if condition.node.inputs != (weights,) or not is_last or not multiplied:
            return None
        rewriting.g.label = "Softmax"
        return safe_softmax(rewriting.g, rewriting.new(scores), -1)

    return rewriting.run(replacement)

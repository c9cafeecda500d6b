"""Finds attention that is written out: a product, any pointwise chain, a softmax over the keys, and another product.

It runs before fusion, on the nodes as the builders left them.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from stridewise.ir.builders.matmul import only_regroups, transposed, with_rank
from stridewise.ir.formula import IDENTITY, Formula
from stridewise.ir.graph import Graph, Node, Value
from stridewise.ir.ops import Attention, Expand, Linear, MatMul, Op, Permute, Pointwise, Reduce, Reshape, Slice
from stridewise.ir.passes.rewriting import Rewriting
from stridewise.ir.passes.softmax import is_safe
from stridewise.ir.passes.views import refinement
from stridewise.ir.types import FLOATS, Shape
from stridewise.layout.symbolic import known, same

Readers = dict[Value, list[Node | None]]


def with_fused_attention(graph: Graph) -> Graph:
    """The graph with one `Attention` for each such chain whose scores and weights nothing else reads."""
    if not any(isinstance(node.op, Reduce) and node.op.how == "max" for node in graph.nodes):
        return graph
    rewriting = Rewriting(graph)
    return rewriting.run(
        lambda node: found.build(rewriting, node) if (found := _match(node, rewriting.readers)) else None
    )


def _is_product(node: Node | None) -> bool:
    if node is None or len(node.inputs) != 2 or not (isinstance(node.op, MatMul) or node.op == Linear()):
        return False
    return all(x.dtype in FLOATS and x.ndim > 1 and not x.is_empty for x in node.inputs)


def _before_reshapes(x: Value, readers: Readers) -> Value:
    """The same matrices in another batch shape, if x is made of them by views that nothing else reads."""
    found = source = x
    while (node := source.node) and (source is x or len(readers[source]) == 1) and _keeps_order(node):
        (source,) = node.inputs
        found = source if only_regroups(source.shape, x.shape, 2) else found
    return found


def _keeps_order(node: Node) -> bool:
    if isinstance(node.op, Permute):  # `einsum` moves dimensions of size 1 about
        moved = [dim for dim in node.op.dims if not known(node.inputs[0].shape[dim] == 1)]
        return moved == sorted(moved)
    return isinstance(node.op, Reshape)


def _is_cast(node: Node) -> bool:
    if not isinstance(node.op, Pointwise) or len(node.inputs) != 1:
        return False
    casts = {f"to_{dtype}" for dtype in FLOATS}
    return node.inputs[0].dtype in FLOATS and all(name in casts for name, _ in node.op.formula.terms)


@dataclass
class _Match:
    safe: bool
    batch: Shape  # at the softmax
    product: Node  # of queries and keys
    chain: list[tuple[Node, Value]] = field(default_factory=list)  # each pointwise node, and the scores that it reads

    def build(self, rewriting: Rewriting, last: Node) -> Value | None:
        """Add the attention that stands for `last`, if its operands allow one."""
        g, new = rewriting.g, rewriting.new
        stages = [self.product.outputs[0], *(scores for _, scores in self.chain), last.inputs[0], last.outputs[0]]
        batch, dtype = refinement([self.batch, *(x.shape[:-2] for x in stages)]), self.product.inputs[0].dtype
        if batch is None or last.inputs[1].dtype is not dtype:
            return None
        if any(node.op.compute is not dtype.accumulator for node, _ in self.chain):  # type: ignore[attr-defined]
            return None

        def spread(x: Value, scores: Value) -> Value:
            x = with_rank(g, x, max(scores.ndim, 2))
            return g.reshape(g.expand(x, (*scores.shape[:-2], *x.shape[-2:])), (*batch, *x.shape[-2:]))

        def right(node: Node, x: Value) -> Value:
            return transposed(g, x) if isinstance(node.op, Linear) else x

        g.label = "attention"
        (q, q_scale), (k, k_scale) = (_unscaled(g, new(x)) for x in self.product.inputs)
        v = right(last, new(last.inputs[1]))
        chain, scale = list(self.chain), q_scale * k_scale
        while chain and (factor := _factor(chain[0][0].op)):
            chain, scale = chain[1:], scale * factor
        operands = [spread(new(x), scores) for node, scores in chain for x in node.inputs if x is not scores]
        op = Attention(scale, modifier=_composed(chain, len(operands)), safe=self.safe)
        if g.device != "cpu" and not op.is_additive:  # ATen's fused kernels would not take it
            return None
        factors = spread(q, stages[0]), transposed(g, spread(right(self.product, k), stages[0]))
        return g.reshape(g.apply(op, *factors, spread(v, stages[-1]), *operands), last.outputs[0].shape)


def _match(last: Node, readers: Readers) -> _Match | None:
    if not _is_product(last) or not same(last.inputs[0].shape[:-2], last.outputs[0].shape[:-2]):
        return None
    weights = last.inputs[0]
    while (node := weights.node) and len(readers[weights]) == 1:
        earlier = node.inputs[0] if _is_cast(node) else _before_reshapes(weights, readers)
        if earlier is weights:
            break
        weights = earlier
    if node is None or len(readers[weights]) > 1 or (safe := is_safe(node)) is None:
        return None
    scores, *statistics = node.inputs
    inside = {node, *(x.node for x in statistics)}
    if not all(inside.issuperset(readers[x]) for x in node.inputs):
        return None
    return _from_product(scores, readers, functools.partial(_Match, safe, scores.shape[:-2]))


def _from_product(scores: Value, readers: Readers, start: Callable[[Node], _Match]) -> _Match | None:
    node = scores.node
    if node is None or scores.dtype not in FLOATS or len(node.outputs) > 1:
        return None
    if _is_product(node):
        return start(node)
    if not isinstance(node.op, Pointwise):
        source = _before_reshapes(scores, readers)
        return _from_product(source, readers, start) if source is not scores and len(readers[source]) == 1 else None
    for source in node.inputs:
        is_own = same(source.shape, scores.shape) and set(readers[source]) == {node}
        if is_own and (match := _from_product(source, readers, start)):
            match.chain += [(node, source)] * (not _is_cast(node))
            return match
    return None


def _composed(chain: Sequence[tuple[Node, Value]], count: int) -> Formula:
    def modified(score: Any, *operands: Any) -> Any:
        remaining = iter(operands)
        for node, scores in chain:
            formula: Callable[..., Any] = node.op.formula  # type: ignore[attr-defined]
            (score,) = formula(*(score if x is scores else next(remaining) for x in node.inputs))
        return score

    return Formula.trace(modified, 1 + count) if chain else IDENTITY


def _factor(op: Op) -> float | None:
    """What an operator multiplies its one input by, if that is all it does."""
    if not isinstance(op, Pointwise) or op.formula.arity != 1 or len(op.formula.terms) != 1:
        return None
    ((name, operands),) = op.formula.terms
    if name not in ("mul", "div") or operands[0] != 0 or not isinstance(operands[1], str) or op.formula.results != (1,):
        return None
    number = float(operands[1])
    return None if number == 0 or not math.isfinite(number) else number if name == "mul" else 1 / number


def _unscaled(g: Graph, x: Value) -> tuple[Value, float]:
    """x as a value and a factor. Scaling the scores instead saves a pass, and leaves the heads where they lie."""
    if x.node is not None and isinstance(x.node.op, Reshape | Permute | Expand | Slice):
        source, factor = _unscaled(g, x.node.inputs[0])
        return (x, 1) if source is x.node.inputs[0] else (g.apply(x.node.op, source), factor)
    if x.node is not None and (number := _factor(x.node.op)) and x.node.inputs[0].dtype is x.dtype:
        return x.node.inputs[0], number
    return x, 1

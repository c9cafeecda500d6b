"""Attention and its gradient. Neither has parts: those would write out the matrix of scores."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from stridewise import layout
from stridewise.errors import DTypeError, ShapeError
from stridewise.ir.formula import IDENTITY, Formula
from stridewise.ir.ops.base import Op
from stridewise.ir.ops.matmul import batch_shape
from stridewise.ir.types import Shape, TensorType
from stridewise.layout import Layout
from stridewise.layout.symbolic import holds, known, must, must_equal

ADD_MASK = Formula.trace(lambda score, mask: score + mask, 2)


def gain_of(rate: float) -> float:
    """What dropout multiplies by where it drops nothing."""
    return 1 / (1 - rate) if rate < 1 else 0.0


@dataclass(frozen=True)
class Scored(Op):
    """What attention shares with its gradient: the scores are `modifier(scale * q kᵀ, *operands)`.

    q is [..., queries, depth], k [..., keys, depth] and v [..., keys, width], and their leading dimensions broadcast.
    Each operand, such as a mask, broadcasts to the scores. With `causal`, query i sees only the keys up to i.
    With a rate of `dropout`, one more operand comes last, which the modifier does not see: whether each weight is kept.
    """

    scale: float
    causal: bool = False
    modifier: Formula = IDENTITY
    dropout: float = field(default=0.0, kw_only=True)

    @property
    def is_additive(self) -> bool:
        """Whether the modifier only adds to the score what does not depend on it."""
        counts = {0: 1}  # how many times the score is in each value that depends on it
        for position, (name, operands) in enumerate(self.modifier.terms, self.modifier.arity):
            if count := sum(counts.get(operand, 0) for operand in operands if isinstance(operand, int)):
                if name != "add":
                    return False
                counts[position] = count
        (result,) = self.modifier.results
        return isinstance(result, int) and counts.get(result) == 1

    def preferred_layout(self, inputs: Sequence[Layout], shape: Shape) -> Layout:
        """With each token's heads side by side, as the next linear layer reads them."""
        if len(shape) < 4:
            return layout.contiguous(shape)
        return layout.transpose(layout.contiguous((*shape[:-3], shape[-2], shape[-3], shape[-1])), -3, -2)

    def _batch(self, q: TensorType, k: TensorType, v: TensorType, operands: Sequence[TensorType]) -> Shape:
        batch = batch_shape("attention", q, k, v)
        if not must_equal((q.shape[-1], k.shape[-2]), (k.shape[-1], v.shape[-2])):
            raise ShapeError(
                f"attention: key {list(k.shape)} must be as wide as query {list(q.shape)}, "
                f"and as long as value {list(v.shape)}"
            )
        scores = (*batch, q.shape[-2], k.shape[-2])
        for shape, _ in operands:
            pairs = zip(shape[::-1], scores[::-1], strict=False)
            if len(shape) > len(scores) or not all(known(a == b) or holds(a == 1) or must(a == b) for a, b in pairs):
                raise ShapeError(f"attention: mask {list(shape)} does not broadcast to the scores, {list(scores)}")
        return batch


@dataclass(frozen=True)
class Attention(Scored):
    """(q, k, v, *operands) → softmax(scores) v; with `statistics`, each query's log-sum-exp too, as [..., queries, 1].

    A query whose scores are all minus infinity gives zeros if `safe`, and NaN if not. Its log-sum-exp is 0.
    """

    kind = "attention"
    safe: bool = True
    statistics: bool = False

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        q, k, v, *operands = inputs
        rows = (*self._batch(q, k, v, operands), q.shape[-2])
        result = TensorType((*rows, v.shape[-1]), q.dtype)
        return (result, TensorType((*rows, 1), q.dtype.accumulator)) if self.statistics else (result,)

    def flops(self, inputs: Sequence[TensorType], result: TensorType) -> int:
        _, k, v = inputs[:3]
        return 2 * math.prod(result.shape[:-1]) * k.shape[-2] * (k.shape[-1] + v.shape[-1])

    def first_only(self) -> Op:
        return replace(self, statistics=False)


@dataclass(frozen=True)
class AttentionGrad(Scored):
    """(q, k, v, dy, y, log-sum-exp, *operands) → (dq, dk, dv), each for the whole batch. The modifier is additive."""

    kind = "attention_grad"

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        q, k, v, dy, y, statistics, *operands = inputs
        assert self.is_additive
        batch = self._batch(q, k, v, operands)
        rows = (*batch, q.shape[-2])
        widths = ((dy, v.shape[-1]), (y, v.shape[-1]), (statistics, 1))
        if not all(must_equal(x.shape, (*rows, width)) for x, width in widths):
            raise ShapeError(
                f"attention_grad: query {list(q.shape)} and value {list(v.shape)} do not fit gradient "
                f"{list(dy.shape)}, result {list(y.shape)} and log-sum-exp {list(statistics.shape[:-1])}"
            )
        if (dy.dtype, y.dtype, statistics.dtype) != (q.dtype, q.dtype, q.dtype.accumulator):
            raise DTypeError(
                f"attention_grad: expected a {q.dtype} gradient and result and a {q.dtype.accumulator} log-sum-exp, "
                f"but got {dy.dtype}, {y.dtype} and {statistics.dtype}"
            )
        return tuple(TensorType((*batch, *x.shape[-2:]), q.dtype) for x in (q, k, v))

    def flops(self, inputs: Sequence[TensorType], result: TensorType) -> int:
        _, k, v = inputs[:3]
        return 2 * math.prod(result.shape[:-1]) * k.shape[-2] * (3 * k.shape[-1] + 2 * v.shape[-1])

"""What batched products and attention mean, in torch's own operations."""

import math

import torch
import torch.nn.functional as F

from stridewise.engines.aten.reference import Tensors, reference
from stridewise.engines.dtypes import FROM_TORCH
from stridewise.ir.ops import Attention, AttentionGrad, MatMul, Pointwise
from stridewise.ir.ops.attention import ADD_MASK, Scored, gain_of

Tensor = torch.Tensor


@reference.register
def _matmul(op: MatMul, a: Tensor, b: Tensor) -> Tensors:
    return [torch.matmul(a, b)]


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def kept_weights(weights: Tensor, kept: Tensor, rate: float) -> Tensor:
    return weights * kept * gain_of(rate)


def _dropped(op: Scored, weights: Tensor, operands: Tensors) -> Tensor:
    return kept_weights(weights, operands[-1], op.dropout) if op.dropout else weights


def _modified(op: Scored, scores: Tensor, operands: Tensors) -> Tensor:
    dtype = FROM_TORCH[scores.dtype]
    return reference(Pointwise(op.modifier, (dtype,), dtype.accumulator), scores, *operands)[0]


def _scores(op: Scored, q: Tensor, k: Tensor, operands: Tensors) -> Tensor:
    scores = _modified(op, q @ k.mT * op.scale, operands[:-1] if op.dropout else operands)
    if op.causal:
        return scores.masked_fill(scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
    return scores


def _unexpanded(x: Tensor) -> Tensor:
    return x[tuple(slice(1 if stride == 0 else None) for stride in x.stride())]


def _as_heads(x: Tensor, batch: torch.Size) -> Tensor:
    """With the two batch dimensions that ATen's fused kernels need."""
    *outer, heads = batch or (1,)
    return x.expand(*outer, heads, *x.shape[-2:]).reshape(math.prod(outer), heads, *x.shape[-2:])


def _fused(op: Attention, q: Tensor, k: Tensor, v: Tensor, operands: Tensors) -> Tensor:
    batch, mask = torch.broadcast_shapes(q.shape[:-2], k.shape[:-2], v.shape[:-2]), None
    if op.modifier.terms:
        compact = list(map(_unexpanded, operands))
        mask = compact[0] if op.modifier == ADD_MASK else _modified(op, q.new_zeros(()), compact)
        mask = torch.atleast_2d(mask.to(q.dtype))
    spread = None if mask is None else _as_heads(mask, batch).expand(-1, -1, q.shape[-2], k.shape[-2])
    heads = [_as_heads(x, batch) for x in (q, k, v)]
    y = F.scaled_dot_product_attention(heads[0], heads[1], heads[2], spread, is_causal=op.causal, scale=op.scale)
    y = y.unflatten(0, batch[:-1]) if len(batch) > 1 else y.reshape(*batch, *y.shape[-2:])
    return y if op.safe or mask is None else y.masked_fill(mask.amax(-1, keepdim=True) == -math.inf, math.nan)


def _suits_fused_kernels(op: Attention, q: Tensor, operands: Tensors) -> bool:
    """They take one additive mask in the query's dtype, and none beside `causal`."""
    if op.statistics or op.dropout or not op.is_additive or (op.causal and op.modifier.terms):
        return False
    return all(x.dtype is q.dtype or not x.is_cpu for x in operands)


@reference.register
def _attention(op: Attention, q: Tensor, k: Tensor, v: Tensor, *operands: Tensor) -> Tensors:
    if k.shape[-2] and _suits_fused_kernels(op, q, operands):
        return [_fused(op, q, k, v, operands)]
    scores = _scores(op, widened(q), widened(k), operands)
    statistics = scores.logsumexp(-1, keepdim=True)
    hidden, weights = statistics == -math.inf, _dropped(op, scores.softmax(-1), operands)
    y = ((weights.masked_fill(hidden, 0) if op.safe else weights) @ widened(v)).to(q.dtype)
    return [y, statistics.masked_fill(hidden, 0).expand(*y.shape[:-1], 1)] if op.statistics else [y]


@reference.register
def _attention_grad(op: AttentionGrad, *inputs: Tensor) -> Tensors:
    q, k, v, dy, y, statistics = map(widened, inputs[:6])
    weights = (_scores(op, q, k, inputs[6:]) - statistics).exp()
    slopes = weights * (_dropped(op, dy @ v.mT, inputs) - (dy * y).sum(-1, keepdim=True)) * op.scale
    return [dx.to(inputs[0].dtype) for dx in (slopes @ k, slopes.mT @ q, _dropped(op, weights, inputs).mT @ dy)]

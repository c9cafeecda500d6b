"""ONNX Runtime's own attention operators, in terms of the standard one."""

import math
from collections.abc import Sequence
from typing import Any

from stridewise.errors import ShapeError, UnsupportedError
from stridewise.ir.builders import indexing
from stridewise.ir.graph import Value
from stridewise.layout.symbolic import Size, holds, known, must
from stridewise.onnx.reading import Reading
from stridewise.onnx.rules.fused import plus, scaled_integer_product, standard
from stridewise.onnx.rules.shapes import concat
from stridewise.onnx.table import MICROSOFT, rule

_HIDDEN = -10000.0  # what is added to the score of a key that a mask hides
_PLAIN = {"past_present_share_buffer": (0,), "do_rotary": (0,)}


def _heads(g: Reading, x: Value, heads: int) -> Value:
    """[batch, heads, tokens, width]."""
    if x.ndim == 4:
        return x
    if x.ndim != 3 or heads < 1 or not must(x.shape[2] % heads == 0):
        raise ShapeError(f"{list(x.shape)} cannot be split into {heads} heads")
    return g.permute(g.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), (0, 2, 1, 3))


def _added(g: Reading, mask: Value, q: Value, keys: Size, hidden: float) -> Value:
    """A mask as what it adds to the scores. It says which keys count, or where each sample's end and then start."""
    batch = q.shape[0]
    if mask.ndim in (2, 3):
        kept = g.reshape(mask, (mask.shape[0], 1, *[1] * (3 - mask.ndim), *mask.shape[1:]))
        return g.map(lambda m: (m > 0).where(0.0, hidden), kept, dtype=q.dtype)
    if mask.ndim != 1:
        raise UnsupportedError("its mask has more than three dimensions")
    ends, starts = mask, None
    if not holds(mask.shape[0] == batch):
        if not must(mask.shape[0] == 2 * batch):
            raise ShapeError(f"a mask of {mask.shape[0]} lengths does not fit a batch of {batch}")
        ends, starts = g.slice(mask, 0, 0, batch), g.slice(mask, 0, batch, batch)
    end, start = (x and g.reshape(x, (batch, 1, 1, 1)) for x in (ends, starts))

    def added(key: Any, end: Any, start: Any) -> Any:
        return (key < end if start is None else (key < end) & (key >= start)).where(0.0, hidden)

    return g.map(added, indexing.arange(g, keys), end, start, dtype=q.dtype)


def _attended(
    g: Reading,
    operands: Sequence[Value],
    past: Sequence[Value | None],
    masks: tuple[Value | None, Value | None],
    heads: int,
    causal: int,
    scale: float,
    hidden: float,
) -> list[Value]:
    """The result by token, and all the keys and values by head. `masks` has the mask, and the bias of the scores."""
    (q, k, v), (mask, bias) = (_heads(g, x, heads) for x in operands), masks
    added = mask and _added(g, mask, q, k.shape[2] + (past[0].shape[2] if past[0] else 0), hidden)
    added = plus(g, added, bias) if added else bias
    y, k, v = standard(g, "Attention", q, k, v, added, *past, is_causal=causal, scale=scale or None)
    batch, _, tokens, width = y.shape
    return [g.reshape(g.permute(y, (0, 2, 1, 3)), (batch, tokens, heads * width)), k, v]


def _self_attended(g: Reading, joint: Value, widths: Sequence[int], past: Value | None, *settings: Any) -> list[Value]:
    """`joint` has queries, keys and values side by side. The past, like the present, stacks the last two."""
    widths = list(widths) or [joint.shape[-1] // 3] * 3
    if joint.ndim != 3 or len(widths) != 3 or not must(sum(widths) == joint.shape[2]):
        raise ShapeError(f"the projection {list(joint.shape)} does not hold queries, keys and values")
    operands = [g.slice(joint, 2, sum(widths[:n]), width) for n, width in enumerate(widths)]
    earlier = [past and g.reshape(g.slice(past, 0, n, 1), past.shape[1:]) for n in range(2)]
    y, *present = _attended(g, operands, earlier, *settings)
    return [y, concat(g, *(g.reshape(x, (1, *x.shape)) for x in present), axis=0)] if any(g.results[1:]) else [y]


@rule("Attention", domain=MICROSOFT, choices=_PLAIN)
def _attention(
    g: Reading,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    score_bias: Value | None = None,
    past_length: Value | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0.0,
    mask_filter_value: float = _HIDDEN,
    past_present_share_buffer: int = 0,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
) -> list[Value]:
    joint, settings = plus(g, standard(g, "MatMul", x, weight), bias), (num_heads, unidirectional, scale)
    return _self_attended(g, joint, qkv_hidden_sizes, past, (mask, score_bias), *settings, mask_filter_value)


@rule("QAttention", domain=MICROSOFT, choices=_PLAIN)
def _quantized_attention(
    g: Reading,
    x: Value,
    weight: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    past: Value | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = _HIDDEN,
    past_present_share_buffer: int = 0,
    do_rotary: int = 0,
) -> list[Value]:
    joint = scaled_integer_product(g, x, weight, x_scale, weight_scale, x_zero, weight_zero, bias)
    return _self_attended(g, joint, (), past, (mask, None), num_heads, unidirectional, scale, mask_filter_value)


@rule("MultiHeadAttention", domain=MICROSOFT, limits="no packed operands, shared buffer or output of scores")
def _multi_head_attention(
    g: Reading,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    score_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    *shared: Value | None,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = _HIDDEN,
) -> list[Value]:
    if key is None or value is None or any(shared):
        raise UnsupportedError("its operands are packed, or its past shares a buffer with its present")
    operands, start = [query, key, value], 0
    for n, x in enumerate(operands):  # keys and values that come by head have their bias already
        width = math.prod(x.shape[1::2]) if x.ndim == 4 else x.shape[-1]
        operands[n], start = plus(g, x, g.slice(bias, 0, start, width)) if bias and x.ndim == 3 else x, start + width
    settings = num_heads, unidirectional, scale, mask_filter_value
    return _attended(g, operands, (past_key, past_value), (mask, score_bias), *settings)


@rule("RotaryEmbedding", domain=MICROSOFT, choices={"is_packed_batching": (0,)})
def _rotary(
    g: Reading,
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: int = 0,
) -> Value:
    """One position is that of the first token. `scale` is in the tables already."""
    if positions.ndim < 2 or known(positions.numel == 1):
        steps = g.reshape(indexing.arange(g, x.shape[-2]), (1, x.shape[-2]))
        positions = g.map(lambda step, first: step + first, steps, g.reshape(positions, ()))
    if x.ndim == 3 and not (num_heads and rotary_embedding_dim):
        num_heads = x.shape[2] // (rotary_embedding_dim or 2 * cos.shape[1])
    settings = {"interleaved": interleaved, "num_heads": num_heads, "rotary_embedding_dim": rotary_embedding_dim}
    return standard(g, "RotaryEmbedding", x, cos, sin, positions, **settings)

"""Attention as one operator, and rotary embeddings."""

import functools
import math
import operator
from typing import Any

from stridewise.errors import ShapeError
from stridewise.ir.builders import indexing
from stridewise.ir.builders.attention import additive_mask, attention, safe_softmax, scale_of
from stridewise.ir.builders.matmul import matmul, transposed
from stridewise.ir.builders.resample import constant_pad
from stridewise.ir.graph import Value
from stridewise.ir.types import DType
from stridewise.onnx.reading import Reading
from stridewise.onnx.rules.shapes import concat
from stridewise.onnx.table import require_floats, rule


def _by_head(g: Reading, x: Value, heads: int) -> Value:
    """[batch, heads, tokens, width], from that or from [batch, tokens, heads · width]."""
    if x.ndim == 4:
        return x
    if x.ndim != 3 or heads < 1 or x.shape[2] % heads:
        raise ShapeError(f"{list(x.shape)} cannot be split into {heads} heads")
    return g.permute(g.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), (0, 2, 1, 3))


def _by_token(g: Reading, x: Value, ndim: int) -> Value:
    batch, heads, tokens, width = x.shape
    return x if ndim == 4 else g.reshape(g.permute(x, (0, 2, 1, 3)), (batch, tokens, heads * width))


def _for_each_head(g: Reading, x: Value, heads: int) -> Value:
    batch, groups, *matrix = x.shape
    spread = g.expand(g.reshape(x, (batch, groups, 1, *matrix)), (batch, groups, heads // groups, *matrix))
    return g.reshape(spread, (batch, spread.shape[1] * spread.shape[2], *matrix))


def _visible(g: Reading, queries: int, keys: int, past: int, lengths: Value | None, left: int, right: int) -> Value:
    """Which keys lie within the lengths, and within so many of each query's own position. -1 is no limit."""

    def seen(i: Any, j: Any, length: Any) -> Any:
        own = i + (past if length is None else length - queries)
        conditions = [j >= own - left] * (left >= 0) + [j <= own + right] * (right >= 0)
        return functools.reduce(operator.and_, conditions + ([] if length is None else [j < length]))

    rows = g.reshape(indexing.arange(g, queries), (queries, 1))
    lengths = lengths and g.reshape(lengths, (lengths.numel, 1, 1, 1))
    return g.map(seen, rows, indexing.arange(g, keys), lengths, dtype=DType.bool, compute=DType.int64)


@rule("Attention", choices={"qk_matmul_output_mode": (0, 1, 2, 3)}, limits="the softmax is in float32 or wider")
def _attention(
    g: Reading,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    lengths: Value | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 1,
) -> list[Value]:
    q, k, v = _by_head(g, query, q_num_heads), _by_head(g, key, kv_num_heads), _by_head(g, value, kv_num_heads)
    past = past_key.shape[2] if past_key else 0
    if past_key or past_value:
        if not (past_key and past_value) or lengths:
            raise ShapeError("past keys and values come together, and without nonpad_kv_seqlen")
        k, v = concat(g, past_key, k, axis=2), concat(g, past_value, v, axis=2)
    heads, queries, keys = *q.shape[1:3], k.shape[2]

    masks = []
    if mask:
        if mask.dtype is not DType.bool:
            require_floats(mask)
        masks.append(additive_mask(g, mask, q.dtype))
        if g.opset >= 24 and mask.ndim and mask.shape[-1] < keys:
            masks[0] = constant_pad(g, masks[0], [(0, keys - mask.shape[-1])], -math.inf)
    left, right = left_window_size, 0 if is_causal else right_window_size
    is_triangle = (left, right, past, lengths) == (-1, 0, 0, None)
    if lengths or max(left, right) >= 0:
        masks.append(additive_mask(g, _visible(g, queries, keys, past, lengths, left, right), q.dtype))

    def total(terms: list[Value]) -> Value | None:
        return g.map(operator.add, *terms) if len(terms) > 1 else next(iter(terms), None)

    # Each stage is written out. Those that neither a cap nor the fourth output needs are dropped.
    factor = scale_of(q, scale)
    scores = g.map(lambda s: s * factor, matmul(g, q, transposed(g, _for_each_head(g, k, heads))))
    capped = g.map(lambda s: (s / softcap).tanh() * softcap, scores) if softcap > 0 else scores
    biased = g.map(operator.add, capped, total(masks)) if masks else capped
    weights = safe_softmax(g, biased, -1)
    if softcap > 0:
        y = matmul(g, weights, _for_each_head(g, g.cast(v, q.dtype), heads))
    else:
        bias = total(masks[:-1] if is_triangle else masks)
        y = attention(g, q, k, g.cast(v, q.dtype), bias, causal=is_triangle, scale=factor, grouped=True)[0]
    return [_by_token(g, y, query.ndim), k, v, (scores, capped, biased, weights)[qk_matmul_output_mode]]


@rule("RotaryEmbedding")
def _rotary(
    g: Reading,
    x: Value,
    cos: Value,
    sin: Value,
    positions: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    heads = _by_head(g, x, num_heads)
    *outer, width = heads.shape
    half = (rotary_embedding_dim or width) // 2
    tables = [indexing.take(g, table, 0, positions) if positions else table for table in (cos, sin)]
    if any(table.ndim != 3 or table.shape[2] != half for table in tables):
        raise ShapeError(f"the cosines and sines must have {half} entries for each token")
    cos, sin = (g.reshape(table, (table.shape[0], 1, *table.shape[1:])) for table in tables)
    a, b = (g.slice(heads, 3, i, half, 2) if interleaved else g.slice(heads, 3, i * half, half) for i in (0, 1))
    parts = [g.map(lambda a, b, c, s: a * c - b * s, a, b, cos, sin)]
    parts.append(g.map(lambda a, b, c, s: a * s + b * c, a, b, cos, sin))
    if interleaved:
        parts = [g.reshape(concat(g, *(g.reshape(p, (*p.shape, 1)) for p in parts), axis=4), (*outer, 2 * half))]
    return _by_token(g, concat(g, *parts, g.slice(heads, 3, 2 * half, width - 2 * half), axis=3), x.ndim)

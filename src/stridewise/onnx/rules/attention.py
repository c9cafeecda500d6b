"""Attention as one operator, and rotary embeddings."""

import math
from typing import Any

from stridewise.errors import ShapeError, UnsupportedError
from stridewise.ir.builders import indexing
from stridewise.ir.builders.attention import additive_mask, attended, safe_softmax, scale_of
from stridewise.ir.builders.matmul import matmul, transposed
from stridewise.ir.builders.resample import constant_pad
from stridewise.ir.formula import Formula
from stridewise.ir.graph import Value
from stridewise.ir.ops import Attention
from stridewise.ir.types import DType
from stridewise.layout.symbolic import known, maximum, must
from stridewise.onnx.reading import Reading
from stridewise.onnx.rules.shapes import concat
from stridewise.onnx.table import require_floats, rule

_MAX_BOUNDED_KEYS = 1 << 24  # whose positions float32 holds exactly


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


def _key_bounds(g: Reading, q: Value, past: int, lengths: Value | None, left: int, right: int) -> list[Value]:
    """The first key that each query sees, and the one after its last. A window of -1 has no limit."""
    queries, real = q.shape[2], q.dtype.accumulator
    rows = g.reshape(indexing.arange(g, queries), (queries, 1))
    lengths = lengths and g.reshape(lengths, (lengths.numel, 1, 1, 1))
    own = g.map(lambda i, n, p, m: i + (p if n is None else n - m), rows, lengths, past, queries)
    first = g.map(lambda i: i - left, own) if left >= 0 else g.literal(0, real)
    stop = lengths or g.literal(math.inf, real)
    if right >= 0:
        stop = g.map(lambda i, n: i + right + 1 if n is None else (i + right + 1).minimum(n), own, lengths)
    return [g.cast(first, real), g.cast(stop, real)]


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
    heads, keys = q.shape[1], k.shape[2]
    if mask:
        if mask.dtype is not DType.bool:
            require_floats(mask)
        mask = additive_mask(g, mask, q.dtype)
        if g.opset >= 24 and mask.ndim and not known(mask.shape[-1] >= keys):
            mask = constant_pad(g, mask, [(0, maximum(keys - mask.shape[-1], 0))], -math.inf)
    left, right = left_window_size, 0 if is_causal else right_window_size
    is_triangle = (left, right, lengths) == (-1, 0, None) and known(past == 0)
    masks, bounds = [mask] if mask else [], []
    if lengths or max(left, right) >= 0:
        if not must(keys <= _MAX_BOUNDED_KEYS):
            raise UnsupportedError(f"it limits the view of {keys} keys, above the limit of {_MAX_BOUNDED_KEYS}")
        bounds = [g.cast(indexing.arange(g, keys), q.dtype.accumulator), *_key_bounds(g, q, past, lengths, left, right)]

    def capped(score: Any) -> Any:
        return (score / softcap).tanh() * softcap if softcap > 0 else score

    def biased(score: Any, *operands: Any) -> Any:
        score = score + operands[0] if masks else score
        if limits := operands[len(masks) :]:
            position, first, stop = limits
            return score + ((position >= first) & (position < stop)).where(0, -math.inf)
        return score

    # The kernel works the cap and the bounds out for each score, so nothing has the size of all the scores.
    factor, operands = scale_of(q, scale), masks if is_triangle else masks + bounds
    modifier = Formula.trace(lambda score, *rest: biased(capped(score), *rest), 1 + len(operands))
    (y,) = attended(g, Attention(factor, is_triangle, modifier), q, k, g.cast(v, q.dtype), *operands, grouped=True)
    results = [_by_token(g, y, query.ndim), k, v]
    if not any(g.results[3:]):
        return results
    stages = [g.map(lambda s, f: s * f, matmul(g, q, transposed(g, _for_each_head(g, k, heads))), factor)]
    stages.append(g.map(capped, stages[-1]))
    stages.append(g.map(biased, stages[-1], *masks, *bounds))
    stages.append(safe_softmax(g, stages[-1], -1))
    return [*results, stages[qk_matmul_output_mode]]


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
    if any(table.ndim != 3 or not must(table.shape[2] == half) for table in tables):
        raise ShapeError(f"the cosines and sines must have {half} entries for each token")
    cos, sin = (g.reshape(table, (table.shape[0], 1, *table.shape[1:])) for table in tables)
    a, b = (g.slice(heads, 3, i, half, 2) if interleaved else g.slice(heads, 3, i * half, half) for i in (0, 1))
    parts = [g.map(lambda a, b, c, s: a * c - b * s, a, b, cos, sin)]
    parts.append(g.map(lambda a, b, c, s: a * s + b * c, a, b, cos, sin))
    if interleaved:
        parts = [g.reshape(concat(g, *(g.reshape(p, (*p.shape, 1)) for p in parts), axis=4), (*outer, 2 * half))]
    return _by_token(g, concat(g, *parts, g.slice(heads, 3, 2 * half, width - 2 * half), axis=3), x.ndim)

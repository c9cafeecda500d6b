"""Attention in ATen's fused spellings, and RMS norm. `ir/passes/attention.py` finds it where it is written out."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from stridewise.compat.schemas import argument_names
from stridewise.engines.dtypes import TO_TORCH
from stridewise.errors import ShapeError
from stridewise.ir.builders.attention import attention, attention_gradients, rms_norm, safe_softmax, scale_of
from stridewise.ir.builders.matmul import matmul, transposed
from stridewise.ir.builders.norms import layer_norm
from stridewise.ir.builders.reductions import reduce, reduction, softmax
from stridewise.ir.graph import Value
from stridewise.ir.types import HALVES, DType, Shape
from stridewise.layout import Layout, contiguous, preserve, transpose
from stridewise.layout.symbolic import same
from stridewise.pytorch.eager_layout.table import Call, rule
from stridewise.pytorch.lowering.table import Lowering, fake, lowers, not_floating

_FLASH = "_scaled_dot_product_flash_attention_for_cpu"


def _argument(node: Node, name: str) -> Any:
    position = argument_names(node.target).index(name)  # type: ignore[arg-type]
    return fake(node.args[position] if position < len(node.args) else node.kwargs.get(name))


def _drops_out(node: Node) -> str | None:
    rate = _argument(node, "dropout_p")
    if rate is None or (isinstance(rate, int | float) and rate == 0):
        return not_floating(node)
    return "stridewise has no kernel for attention with dropout"


@lowers(_FLASH, unless=_drops_out)
def _flash(
    g: Lowering,
    q: Value,
    k: Value,
    v: Value,
    dropout_p: float = 0,
    is_causal: bool = False,
    attn_mask: Value | None = None,
    scale: float | None = None,
) -> list[Value]:
    return attention(g, q, k, v, attn_mask, causal=is_causal, scale=scale, grouped=True)


def heads_inside(shape: tuple[int, ...]) -> Layout:
    """[batch, heads, tokens, ...], stored as [batch, tokens, heads, ...]."""
    return transpose(contiguous((shape[0], shape[2], shape[1], *shape[3:])), 1, 2)


@rule("_scaled_dot_product_flash_attention_for_cpu")
def _flash_strides(call: Call) -> list[Layout]:
    return [preserve(call[0].layout), heads_inside(call.shapes[1])]


@lowers(f"{_FLASH}_backward", unless=_drops_out)
def _flash_backward(
    g: Lowering,
    dy: Value,
    q: Value,
    k: Value,
    v: Value,
    y: Value,
    statistics: Value,
    dropout_p: float,
    is_causal: bool,
    attn_mask: Value | None = None,
    scale: float | None = None,
) -> list[Value]:
    return attention_gradients(g, dy, q, k, v, y, statistics, attn_mask, causal=is_causal, scale=scale, grouped=True)


@rule("_scaled_dot_product_flash_attention_for_cpu_backward")
def _flash_backward_strides(call: Call) -> list[Layout]:
    return list(map(heads_inside, call.shapes))


@lowers("stridewise::attention", unless=not_floating)
def _dropping(g: Lowering, q: Value, k: Value, v: Value, mask: Value | None, kept: Value, *rest: Any) -> list[Value]:
    rate, causal, scale, grouped = rest
    g.label = "attention"
    return attention(g, q, k, v, mask, causal=causal, scale=scale, grouped=grouped, dropout=(rate, kept))


@lowers("stridewise::attention_backward", unless=not_floating)
def _dropping_backward(g: Lowering, dy: Value, y: Value, statistics: Value, *rest: Any) -> list[Value]:
    q, k, v, mask, kept, rate, causal, scale, grouped = rest
    g.label, settings = "attention_backward", {"causal": causal, "scale": scale, "grouped": grouped}
    return attention_gradients(g, dy, q, k, v, y, statistics, mask, **settings, dropout=(rate, kept))


def written_out_gradients(q: Shape, k: Shape, v: Shape, grouped: bool) -> list[Layout]:
    """Eager transposes the keys; but heads that are repeated first have their gradients summed afterwards."""
    is_repeated = grouped and not same((q[-3], q[-3]), (k[-3], v[-3]))
    keys = contiguous(k) if is_repeated else transpose(contiguous((*k[:-2], k[-1], k[-2])), -2, -1)
    return [contiguous(q), keys, contiguous(v)]


@rule("stridewise::attention_backward")
def _dropping_backward_strides(call: Call) -> list[Layout]:
    q, k, v = call.shapes
    return written_out_gradients(q, k, v, call["grouped"])


def _is_for_training(node: Node) -> str | None:
    """Each of a GPU's kernels saves its own kind of state, which only its own backward pass can read."""
    if any(user.target is not operator.getitem or (user.args[1] != 0 and user.users) for user in node.users):
        return "its backward pass needs the state that ATen's kernel saves"
    lengths = [fake(x).shape[-2] for x in node.args[:2]]
    if _argument(node, "is_causal") and str(lengths[0]) != str(lengths[1]):
        return "a GPU's kernels differ in where the causal diagonal starts"
    return _drops_out(node)


def _on_gpu(g: Lowering, q: Value, k: Value, v: Value, mask: Value | None, causal: bool, scale: Any) -> list[Any]:
    y, _ = attention(g, q, k, v, mask, causal=causal, scale=scale, grouped=True)
    return [y, *[None] * (len(g.dtypes) - 1)]


@lowers("_scaled_dot_product_flash_attention", unless=_is_for_training)
def _gpu_flash(
    g: Lowering, q: Value, k: Value, v: Value, rate: float = 0, causal: bool = False, *_: Any, scale: Any = None
) -> list[Any]:
    return _on_gpu(g, q, k, v, None, causal, scale)


@lowers("_scaled_dot_product_efficient_attention", "_scaled_dot_product_cudnn_attention", unless=_is_for_training)
def _gpu_biased(g: Lowering, q: Value, k: Value, v: Value, mask: Any, *rest: Any, scale: Any = None) -> list[Any]:
    return _on_gpu(g, q, k, v, mask, len(rest) > 2 and rest[2], scale)


@rule("_scaled_dot_product_efficient_attention")
def _efficient_strides(call: Call) -> list[Layout]:
    return [heads_inside(call.shape)]


@rule("_scaled_dot_product_flash_attention _scaled_dot_product_cudnn_attention")
def _like_query_strides(call: Call) -> list[Layout]:
    return [preserve(Layout(call.shape, call[0].layout.strides))]


@lowers("_safe_softmax", unless=not_floating)
def _safe_softmax(g: Lowering, x: Value, dim: int, dtype: Any = None) -> Value:
    return safe_softmax(g, g.cast(x, g.dtype), dim)


def _is_on_gpu(node: Node) -> str | None:
    return not_floating(node) if fake(node.args[0]).is_cpu else "on a GPU it is ATen's own fused layer"


def _linear(g: Lowering, x: Value, weight: Value, bias: Value) -> Value:
    if x.dtype in HALVES and weight.dtype is DType.float32:  # autocast, which capture cannot see inside the layer
        weight, bias = g.cast(weight, x.dtype), g.cast(bias, x.dtype)
    return matmul(g, x, transposed(g, weight), bias)


@lowers("_native_multi_head_attention", unless=_is_on_gpu)
def _multi_head(
    g: Lowering,
    query: Value,
    key: Value,
    value: Value,
    width: int,
    heads: int,
    in_weight: Value,
    in_bias: Value,
    out_weight: Value,
    out_bias: Value,
    mask: Value | None = None,
    need_weights: bool = True,
    average: bool = True,
    mask_type: int | None = None,
) -> list[Value | None]:
    """Any mask counts as boolean, and hides where it is not zero. A query that sees no key gives NaN."""
    if query.ndim != 3 or query.shape[2] != width or width % heads:
        raise ShapeError(f"multi_head_attention: query {list(query.shape)} is not {heads} heads, {width} wide in all")
    batch, tokens, _ = query.shape
    starts = range(0, 3 * width, width)
    if query is key is value:
        joint = _linear(g, query, in_weight, in_bias)
        parts = [g.slice(joint, 2, start, width) for start in starts]
    else:
        parts = [
            _linear(g, x, g.slice(in_weight, 0, start, width), g.slice(in_bias, 0, start, width))
            for x, start in zip((query, key, value), starts, strict=True)
        ]
    q, k, v = (g.permute(g.reshape(x, (*x.shape[:2], heads, width // heads)), (0, 2, 1, 3)) for x in parts)
    scale = scale_of(q, None)
    scores = g.map(lambda score: score * scale, matmul(g, q, transposed(g, k)))
    if mask is not None:
        hidden = g.reshape(mask, (batch, 1, 1, mask.shape[1])) if mask_type == 1 and mask.ndim == 2 else mask
        scores = g.map(lambda score, hide: hide.ne(0).where(-math.inf, score), scores, hidden)
    weights = softmax(g, scores, -1)
    y = g.reshape(g.permute(matmul(g, weights, v), (0, 2, 1, 3)), (batch, tokens, width))
    shown = reduction(g, "mean", weights, 1) if average else weights
    return [_linear(g, y, out_weight, out_bias), shown if need_weights else g.full((0,), 0, y.dtype)]


@lowers("_transformer_encoder_layer_fwd", unless=_is_on_gpu)
def _encoder_layer(g: Lowering, x: Value, width: int, heads: int, *rest: Any) -> Value:
    projections, (use_gelu, norm_first, eps), norms, mlp, masks = (
        rest[:4],
        rest[4:7],
        rest[7:11],
        rest[11:15],
        rest[15:],
    )
    mask, mask_type = (*masks, None, None)[:2]

    def attend(x: Value) -> Any:
        return _multi_head(g, x, x, x, width, heads, *projections, mask, False, False, mask_type)[0]  # type: ignore[call-arg]

    def feed_forward(x: Value) -> Value:
        hidden = g.map(lambda a: a.gelu() if use_gelu else a.relu(), _linear(g, x, *mlp[:2]))
        return _linear(g, hidden, *mlp[2:])

    for branch, (weight, bias) in ((attend, norms[:2]), (feed_forward, norms[2:])):
        x = g.map(operator.add, x, branch(layer_norm(g, x, (width,), weight, bias, eps)[0] if norm_first else x))
        x = x if norm_first else layer_norm(g, x, (width,), weight, bias, eps)[0]
    return x


@lowers("_fused_rms_norm", unless=not_floating)
def _rms_norm(g: Lowering, x: Value, shape: Sequence[int], weight: Value | None, eps: float | None) -> list[Value]:
    return rms_norm(g, x, shape, weight, torch.finfo(TO_TORCH[x.dtype.accumulator]).eps if eps is None else eps)


@lowers("_fused_rms_norm_backward", unless=not_floating)
def _rms_norm_backward(
    g: Lowering, dy: Value, x: Value, shape: Sequence[int], factor: Value, weight: Value | None, wanted: Sequence[bool]
) -> list[Value | None]:
    wide, outer = x.dtype.accumulator, x.ndim - len(shape)
    factor, gain = g.reshape(factor, (*x.shape[:outer], *[1] * len(shape))), weight or g.literal(1, wide)
    (along,) = reduce(g, "mean", range(outer, x.ndim), lambda d, a, w: d * w * a, dy, x, gain, dtype=wide)
    dx = g.map(lambda a, d, w, f, m: (d * w - a * (m * f * f)) * f, x, dy, gain, factor, along)
    (dw,) = reduce(g, "sum", range(outer), lambda d, a, f: d * a * f, dy, x, factor, dtype=wide)
    return [dx if wanted[0] else None, g.reshape(g.cast(dw, weight.dtype), shape) if weight and wanted[1] else None]

"""Dropout on a CPU, as a draw of eager's mask and an operator that applies it: alone, or inside attention.

A draw reads no tensor, so it runs before its region starts, and cuts none in two.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.overrides import TorchFunctionMode, redispatch_function

from stridewise.compat.shadow import is_plain_fake
from stridewise.engines.aten.attention import kept_weights, widened
from stridewise.ir.ops.attention import gain_of
from stridewise.pytorch.capture.devices import unserved
from stridewise.pytorch.capture.whole_ops import replace_calls
from stridewise.runtime import masks

Tensor = torch.Tensor
aten = torch.ops.aten
_OPERANDS = "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor kept"
_SETTINGS = "float rate, bool causal, float? scale, bool grouped"
_library = torch.library.Library("stridewise", "FRAGMENT")
_library.define(
    "dropout_mask(SymInt count, float probability, *, Device device) -> Tensor",
    tags=[torch.Tag.nondeterministic_seeded],
)
_library.define("dropout(Tensor input, Tensor drawn, float gain) -> (Tensor, Tensor)")
_library.define(f"attention({_OPERANDS}, {_SETTINGS}) -> (Tensor, Tensor)")
_library.define(
    f"attention_backward(Tensor dy, Tensor y, Tensor statistics, {_OPERANDS}, {_SETTINGS}) -> (Tensor, Tensor, Tensor)"
)


def _dropout(x: Tensor, drawn: Tensor, gain: float) -> tuple[Tensor, Tensor]:
    """The results of `native_dropout`. Eager fills the mask in the order in which it lies in memory."""
    mask = torch.empty_like(x, dtype=torch.bool)
    mask.as_strided(drawn.shape, (1,)).copy_(drawn)
    return aten.native_dropout_backward.default(x, mask, gain), mask


def _repeated(x: Tensor, q: Tensor, grouped: bool) -> Tensor:
    return x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) if grouped else x


def _scores(q: Tensor, k: Tensor, mask: Tensor | None, causal: bool, scale: float, grouped: bool) -> Tensor:
    scores = q @ _repeated(k, q, grouped).mT * scale
    if causal:
        mask = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril()
    if mask is None:
        return scores
    return scores + (torch.where(mask, 0, -math.inf) if mask.dtype is torch.bool else mask)


def _scale(q: Tensor, scale: float | None) -> float:
    return q.shape[-1] ** -0.5 if scale is None else scale


@torch.autocast("cpu", enabled=False)
def _attention(q: Tensor, k: Tensor, v: Tensor, mask: Any, kept: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    (rate, causal, scale, grouped), dtype, (q, k, v) = settings, q.dtype, map(widened, (q, k, v))
    scores = _scores(q, k, mask, causal, _scale(q, scale), grouped)
    statistics = scores.logsumexp(-1)
    statistics.masked_fill_(statistics == -math.inf, 0)
    y = kept_weights((scores - statistics[..., None]).exp(), kept, rate) @ _repeated(v, q, grouped)
    return y.to(dtype).contiguous(), statistics.expand(y.shape[:-1]).contiguous()


@torch.autocast("cpu", enabled=False)
def _attention_backward(*arguments: Any) -> tuple[Tensor, ...]:
    dy, y, statistics, q, k, v = map(widened, arguments[:6])
    mask, kept, rate, causal, scale, grouped = arguments[6:]
    scale = _scale(q, scale)
    weights = (_scores(q, k, mask, causal, scale, grouped) - statistics[..., None]).exp()
    losses = kept_weights(dy @ _repeated(v, q, grouped).mT, kept, rate)
    slopes = weights * (losses - (dy * y).sum(-1, keepdim=True)) * scale
    whole = slopes @ _repeated(k, q, grouped), slopes.mT @ q, kept_weights(weights, kept, rate).mT @ dy
    gradients = _empty_gradients(*arguments)
    for dx, found in zip(gradients, whole, strict=True):
        dx.copy_((found.unflatten(-3, (dx.shape[-3], -1)).sum(-3) if grouped else found).sum_to_size(dx.shape))
    return gradients


def _batch(q: Tensor, others: Sequence[Tensor], grouped: bool) -> Sequence[int]:
    shapes = [(*x.shape[:-3], 1) if grouped else x.shape[:-2] for x in others]
    return torch.broadcast_shapes(q.shape[:-2], *shapes)


def _empty_results(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    rows = (*_batch(q, (k, v), rest[-1]), q.shape[-2])
    return q.new_empty((*rows, v.shape[-1])), q.new_empty(rows, dtype=torch.promote_types(q.dtype, torch.float32))


def _empty_gradients(dy: Tensor, y: Tensor, statistics: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Any:
    """With eager's strides. It transposes the keys, after it has repeated their heads."""
    is_repeated = rest[-1] and not all(statically_known_true(q.shape[-3] == x.shape[-3]) for x in (k, v))
    return (
        q.new_empty(q.shape),
        k.new_empty(k.shape) if is_repeated else k.new_empty(k.mT.shape).mT,
        v.new_empty(v.shape),
    )


def _remember(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:5])
    ctx.mark_non_differentiable(output[1])
    ctx.settings = inputs[5:]


def _differentiate(ctx: Any, dy: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    gradients = torch.ops.stridewise.attention_backward.default(dy, *ctx.saved_tensors, *ctx.settings)
    return *gradients, *[None] * 6


for _name, _real, _fake in (
    (
        "dropout_mask",
        lambda n, p, device: masks.draw(n, p),
        lambda n, p, device: torch.empty(n, dtype=torch.bool, device=device),
    ),
    ("dropout", _dropout, lambda x, drawn, gain: aten.native_dropout.default(x, 0.5, True)),
    ("attention", _attention, _empty_results),
    ("attention_backward", _attention_backward, _empty_gradients),
):
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"stridewise::{_name}", _fake, lib=_library)
torch.library.register_autograd("stridewise::attention", _differentiate, setup_context=_remember, lib=_library)
DRAW = torch.ops.stridewise.dropout_mask.default


def _drawn(count: int, rate: float, device: torch.device) -> Tensor:
    """To drop everything, eager draws nothing."""
    return torch.zeros(count, dtype=torch.bool, device=device) if rate == 1 else DRAW(count, 1 - rate, device=device)


def _is_served(x: Tensor) -> bool:
    return x.is_cpu and x.is_floating_point() and not unserved(x.device)


def _native_dropout(x: Tensor, rate: float, training: bool | None) -> Any:
    if training is False or not 0 < rate <= 1 or not _is_served(x):
        return NotImplemented
    return torch.ops.stridewise.dropout.default(x, _drawn(x.numel(), rate, x.device), gain_of(rate))


DECOMPOSITIONS = {aten.native_dropout.default: _native_dropout}  # for AOTAutograd


def _as_autocast(x: Any) -> Any:
    is_cast = x is not None and x.is_floating_point() and x.dtype is not torch.float64
    return x.to(torch.get_autocast_dtype("cpu")) if is_cast and torch.is_autocast_enabled("cpu") else x


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Torch writes it out if it drops weights. So do we where the mask needs a gradient, as without dropout."""
    learns_mask = attn_mask is not None and attn_mask.requires_grad and torch.is_grad_enabled()
    is_filled = all(statically_known_true(x.numel() > 0) for x in (query, key, value))
    from_tensors = isinstance(dropout_p, Tensor) or isinstance(scale, Tensor)
    if learns_mask or from_tensors or not is_filled or not 0 < (rate := float(dropout_p)) <= 1:
        return F.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    q, k, v, mask = map(_as_autocast, (query, key, value, attn_mask))
    shape = (*_batch(q, [k], enable_gqa), q.shape[-2], k.shape[-2])
    kept = _drawn(math.prod(shape), rate, q.device).view(shape)
    settings = rate, bool(is_causal), None if scale is None else float(scale), bool(enable_gqa)
    return torch.ops.stridewise.attention.default(q, k, v, mask, kept, *settings)[0]


class _Fusing(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_attention = func is F.scaled_dot_product_attention
        return (scaled_dot_product_attention if is_attention else func)(*args, **kwargs or {})


def multi_head_attention_forward(*args: Any, **kwargs: Any) -> Any:
    """Dynamo does not look inside torch's."""
    with _Fusing():
        return redispatch_function(F.multi_head_attention_forward, (), args, kwargs)


def _replacement(node: fx.Node) -> Any:
    def argument(position: int, name: str, default: Any) -> Any:
        return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)

    if node.target is F.scaled_dot_product_attention and argument(4, "dropout_p", 0) != 0:
        return scaled_dot_product_attention
    if node.target is F.multi_head_attention_forward and argument(10, "dropout_p", 0) != 0:
        return multi_head_attention_forward if argument(13, "training", True) else None
    return None


def keep_attention_whole(module: fx.GraphModule) -> None:
    """Rewrite the attention with dropout in one of Dynamo's graphs."""
    if not unserved(torch.device("cpu")):
        replace_calls(module, _replacement, lambda x: is_plain_fake(x) and x.is_cpu)

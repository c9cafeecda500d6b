"""Scaled dot-product attention."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from stridewise import layout
from stridewise.compat.dispatch import takes_flash
from stridewise.errors import DTypeError, ShapeError
from stridewise.functional.arguments import allow_fallback, autocast, is_torchs
from stridewise.functional.autograd import needs_grad
from stridewise.functional.execute import execute
from stridewise.functional.gradients import needs_aten
from stridewise.ir.builders.attention import attention, attention_gradients, mask_gradient
from stridewise.layout import Layout
from stridewise.planning.policy import current, use
from stridewise.pytorch.arguments import flag, real
from stridewise.pytorch.lowering import Lowered, Lowering
from stridewise.pytorch.lowering.attention import heads_inside, written_out_gradients

Tensor = torch.Tensor
_NAME = "scaled_dot_product_attention"


class _Settings(NamedTuple):
    causal: bool
    scale: float | None
    grouped: bool


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`. Dropout, and a GPU's tensors, are left to ATen."""
    ours = not is_torchs(_NAME, query, key, value, attn_mask, required=2)
    if ours and (real(_NAME, "dropout_p", dropout_p) != 0 or not query.is_cpu):
        allow_fallback(_NAME, f"stridewise has no kernel for attention {'with dropout' if dropout_p else 'on a GPU'}")
        ours = False
    if not ours:
        return F.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    settings = _Settings(
        flag(_NAME, "is_causal", is_causal),
        None if scale is None else real(_NAME, "scale", scale),
        flag(_NAME, "enable_gqa", enable_gqa),
    )
    q, k, v, mask = autocast(_NAME, query, key, value, attn_mask, lower=True)
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, q.dtype):
        raise DTypeError(f"{_NAME}: the mask must be bool, float32 or {q.dtype}, but is {mask.dtype}")
    flash = min(q.ndim, k.ndim, v.ndim) > 2 and takes_flash(q, k, v, mask, settings.causal, settings.grouped)
    if mask is not None and settings.causal and not flash:
        raise ShapeError(f"{_NAME}: attn_mask should not be set when is_causal=True")
    if needs_grad(q, k, v, mask):
        return _Attention.apply(settings, flash, q, k, v, mask)
    return execute(_attend, settings, flash, False, q, k, v, mask)[0]


def _attend(g: Lowering, settings: _Settings, flash: bool, training: bool, *operands: Any) -> list[Lowered]:
    g.label = "attention"
    y, statistics = attention(g, *(x and x.value for x in operands), **settings._asdict())
    eager = layout.preserve(operands[0].eager) if flash else layout.contiguous(y.shape)
    return [Lowered(y, eager), Lowered(statistics, layout.contiguous(statistics.shape))][: 1 + training]


def _flash_layout(shape: tuple[int, ...]) -> Layout:
    return heads_inside(shape) if len(shape) == 4 else layout.select(heads_inside((1, *shape)), 0)


def _differentiate(g: Lowering, settings: _Settings, flash: bool, for_mask: bool, *operands: Any) -> list[Lowered]:
    g.label, values = "attention_backward", [x and x.value for x in operands]
    gradients = attention_gradients(g, *values, **settings._asdict())
    if for_mask:
        gradients.append(mask_gradient(g, *values, scale=settings.scale, grouped=settings.grouped))
    if flash:
        return [Lowered(x, _flash_layout(x.shape)) for x in gradients]
    q, k, v, *mask = (x.shape for x in gradients)
    return list(
        map(Lowered, gradients, [*written_out_gradients(q, k, v, settings.grouped), *map(layout.contiguous, mask)])
    )


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: _Settings, flash: bool, q: Tensor, k: Tensor, v: Tensor, mask: Any) -> Tensor:
        y, statistics = execute(_attend, settings, flash, True, q, k, v, mask)
        ctx.settings, ctx.flash, ctx.policy = settings, flash, current()
        ctx.save_for_backward(q, k, v, y, statistics, mask)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        saved, needed = ctx.saved_tensors, ctx.needs_input_grad[2:]
        with use(ctx.policy), torch.autocast(dy.device.type, enabled=False):
            if needs_aten(dy, *saved):
                found = _aten_gradients(ctx.settings, dy, [*saved[:3], saved[-1]], needed)
            else:
                found = [*execute(_differentiate, ctx.settings, ctx.flash, needed[3], dy, *saved), None]
        return None, None, *(dx if wanted else None for dx, wanted in zip(found, needed, strict=False))


def _aten_gradients(settings: _Settings, dy: Tensor, operands: list[Any], needed: tuple[bool, ...]) -> list[Any]:
    """By the one kernel of torch's that has higher derivatives."""
    higher = torch.is_grad_enabled()
    with torch.enable_grad(), torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        own: list[Any] = [x if x is None else x.view_as(x) for x in operands]  # one tensor may be given twice
        q, k, v, mask = own
        y = F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=settings.causal, scale=settings.scale, enable_gqa=settings.grouped
        )
        leaves = [x for x, wanted in zip(own, needed, strict=True) if wanted]
        found = iter(torch.autograd.grad(y, leaves, dy, create_graph=higher))
    return [next(found) if wanted else None for wanted in needed]

"""Keeps upsampling and circular padding in one piece, which AOTAutograd would break into dozens of operators.

Dynamo's graph is rewritten to call operators of our own, which nothing decomposes.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from stridewise.compat.shadow import example_tensors
from stridewise.engines.aten.resample import upsampling_name
from stridewise.frontend.capture.interpolation import interpolation
from stridewise.frontend.eager_layout.table import Call, rule
from stridewise.layout import Layout, suggested_format

Tensor = torch.Tensor
_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_library = torch.library.Library("stridewise", "FRAGMENT")
_library.define("upsample(Tensor input, str mode, SymInt[] size, bool align_corners, float[] scales) -> Tensor")
_library.define("circular_pad(Tensor input, SymInt[] pad) -> Tensor")


def _settings(mode: str, align_corners: bool, scales: Sequence[float]) -> list[Any]:
    """The last arguments of ATen's operators. Ours spells an absent scale as zero."""
    return [align_corners] * (not mode.startswith("nearest")) + [scale or None for scale in scales]


def _upsample(x: Tensor, mode: str, size: Sequence[int], *rest: Any) -> Tensor:
    return getattr(torch.ops.aten, upsampling_name(mode, len(size))).default(x, size, *_settings(mode, *rest))


def _upsample_fake(x: Tensor, mode: str, size: Sequence[int], *_: Any) -> Tensor:
    shape = (*x.shape[:2], *size)
    return x.new_empty_strided(shape, suggested_format(Layout(x.shape, x.stride()))(shape).strides)


def _remember(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.shape, ctx.settings = inputs[0].shape, inputs[1:]


def _upsample_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    mode, size, *rest = ctx.settings
    op = getattr(torch.ops.aten, f"{upsampling_name(mode, len(size))}_backward").default
    return op(grad, size, ctx.shape, *_settings(mode, *rest)), None, None, None, None


@rule("stridewise::upsample")
def _upsample_layout(call: Call) -> Layout:
    return suggested_format(call[0].layout)(call.shape)


def _circular_pad_fake(x: Tensor, pad: Sequence[int]) -> Tensor:
    shape = list(x.shape)
    for index, amount in enumerate(pad):
        shape[-1 - index // 2] += amount
    return x.new_empty(shape)


def circular_pad_backward(grad: Tensor, pad: Sequence[int]) -> Tensor:
    """Each border is added to the opposite edge, and what was cropped gets zeros."""
    for index in range(len(pad) // 2):
        dim, (before, after) = -1 - index, pad[2 * index : 2 * index + 2]
        low, high, inner = max(before, 0), max(after, 0), [0] * (2 * index)
        count = grad.shape[dim] - low - high
        head, middle, tail = grad.split([low, count, high], dim)
        if low:
            middle = middle + F.pad(head, [*inner, count - low, 0])
        if high:
            middle = middle + F.pad(tail, [*inner, 0, count - high])
        grad = F.pad(middle, [*inner, low - before, high - after]) if min(before, after) < 0 else middle
    return grad


_library.impl("upsample", _upsample, "CompositeExplicitAutograd")
_library.impl("circular_pad", lambda x, pad: F.pad(x, pad, "circular"), "CompositeExplicitAutograd")
for _name, _fake, _backward in (
    ("upsample", _upsample_fake, _upsample_backward),
    ("circular_pad", _circular_pad_fake, lambda ctx, grad: (circular_pad_backward(grad, *ctx.settings), None)),
):
    torch.library.register_fake(f"stridewise::{_name}", _fake, lib=_library)
    torch.library.register_autograd(f"stridewise::{_name}", _backward, setup_context=_remember, lib=_library)
UPSAMPLE, CIRCULAR_PAD = torch.ops.stridewise.upsample.default, torch.ops.stridewise.circular_pad.default


def interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    args = (size, scale_factor, mode, align_corners, recompute_scale_factor)
    numbers = [item for given in args[:2] for item in (given if isinstance(given, list | tuple) else [given])]
    if antialias or mode == "area" or any(isinstance(number, Tensor) for number in numbers):
        return F.interpolate(input, *args, antialias)
    *settings, scales = interpolation(input.shape, *args)
    return UPSAMPLE(input, *settings, [scale or 0.0 for scale in scales])


def pad(input: Tensor, pad: Sequence[int], mode: str, value: float | None = None) -> Tensor:
    return CIRCULAR_PAD(input, pad)


def keep_whole(module: fx.GraphModule) -> None:
    """Rewrite one of Dynamo's graphs. The replacements have the names of what they replace, which others go by."""
    changed = False
    for node in module.graph.nodes:
        name = getattr(node.target, "__name__", None) if node.op == "call_function" else None
        if node.target is F.interpolate:
            replacement: Any = interpolate
        elif name == "pad" and node.target.__module__.startswith("torch.") and _mode_of(node) == "circular":
            replacement = pad
        else:
            continue
        if all(type(y).__name__ == "FakeTensor" and y.is_cpu and y.dtype in _FLOATS for y in example_tensors(node)):
            node.target, changed = replacement, True
    if changed:
        module.recompile()


def _mode_of(node: fx.Node) -> Any:
    return node.args[2] if len(node.args) > 2 else node.kwargs.get("mode")

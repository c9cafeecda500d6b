"""Keeps upsampling and circular padding in one piece, which AOTAutograd would break into dozens of operators.

Dynamo's graph is rewritten to call operators of our own, which nothing decomposes.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from stridewise.compat.dispatch import has_autocast_rule
from stridewise.compat.shadow import example_tensors, is_plain_fake
from stridewise.engines.aten.resample import upsampling_name
from stridewise.layout import Layout, suggested_format
from stridewise.pytorch.capture.interpolation import interpolation, scaled
from stridewise.pytorch.eager_layout.table import Call, rule

Tensor = torch.Tensor
_SMOOTH_CUBIC = "cubic-antialias"
_library = torch.library.Library("stridewise", "FRAGMENT")
_library.define("upsample(Tensor input, str mode, SymInt[] size, bool align_corners, float[] scales) -> Tensor")
_library.define(
    "upsample_backward(Tensor grad, str mode, SymInt[] size, SymInt[] shape, bool align, float[] scales) -> Tensor"
)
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
    return torch.ops.stridewise.upsample_backward.default(grad, mode, size, ctx.shape, *rest), None, None, None, None


def _aten_gradient(grad: Any, mode: str, size: Any, shape: Any, *rest: Any) -> tuple[Any, tuple[Any, ...]]:
    name = "_upsample_bicubic2d_aa" if mode == _SMOOTH_CUBIC else upsampling_name(mode, len(size))
    op = getattr(torch.ops.aten, f"{name}_backward").default
    return op, (grad, size, shape, *_settings(mode, *rest))


def _upsample_gradient(*args: Any) -> Tensor:
    op, args = _aten_gradient(*args)
    return op(*args)


def _upsample_gradient_fake(grad: Tensor, mode: str, size: Sequence[int], shape: Sequence[int], *_: Any) -> Tensor:
    follows = mode != "cubic" if len(size) == 2 else mode == "linear" and len(size) == 3
    return _upsample_fake(grad, mode, shape[2:]) if follows else grad.new_empty(shape)


def restore_gradients(graph: fx.Graph) -> None:
    """Most of ATen's gradients of upsampling cannot be traced with symbolic sizes. Ours stands in until then."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.stridewise.upsample_backward.default):
        op, args = _aten_gradient(*node.args)
        with graph.inserting_before(node):
            restored = graph.call_function(op, args)
        restored.meta = node.meta
        node.replace_all_uses_with(restored)
        graph.erase_node(node)


@rule("stridewise::upsample")
def _upsample_layout(call: Call) -> Layout:
    return suggested_format(call[0].layout)(call.shape)


def _circular_pad_fake(x: Tensor, pad: Sequence[int]) -> Tensor:
    shape = list(x.shape)
    for index, amount in enumerate(pad):
        shape[-1 - index // 2] += amount
    return x.new_empty(shape)


def circular_pad_backward(grad: Tensor, pad: Sequence[int]) -> Tensor:
    """Each border is added to the opposite edge, and what was cropped gets zeros. Eager's result is contiguous."""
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
    return grad.clone(memory_format=torch.contiguous_format)


_library.impl("upsample", _upsample, "CompositeExplicitAutograd")
_library.impl("upsample_backward", _upsample_gradient, "CompositeExplicitAutograd")
torch.library.register_fake("stridewise::upsample_backward", _upsample_gradient_fake, lib=_library)
_library.impl("circular_pad", lambda x, pad: F.pad(x, pad, "circular"), "CompositeExplicitAutograd")
for _name, _fake, _backward in (
    ("upsample", _upsample_fake, _upsample_backward),
    ("circular_pad", _circular_pad_fake, lambda ctx, grad: (circular_pad_backward(grad, *ctx.settings), None)),
):
    torch.library.register_fake(f"stridewise::{_name}", _fake, lib=_library)
    torch.library.register_autograd(f"stridewise::{_name}", _backward, setup_context=_remember, lib=_library)
UPSAMPLE, CIRCULAR_PAD = torch.ops.stridewise.upsample.default, torch.ops.stridewise.circular_pad.default


class _SmoothCubic(torch.autograd.Function):
    """Antialiased resizing stays whole by itself, but the bicubic kind's gradient needs the stand-in too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, size: Sequence[int], align_corners: bool, scales: Sequence[float]) -> Tensor:
        ctx.shape, ctx.settings = x.shape, (_SMOOTH_CUBIC, size, align_corners, scales)
        return torch.ops.aten._upsample_bicubic2d_aa.default(x, size, *_settings("cubic", align_corners, scales))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return _upsample_backward(ctx, *grads)[:4]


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
    from_tensors = any(isinstance(number, Tensor) for number in numbers)
    if antialias and mode == "bicubic" and input.requires_grad and not from_tensors:
        _, size, align_corners, scales = interpolation(input.shape, *args)
        return _SmoothCubic.apply(input, size, align_corners, [scale or 0.0 for scale in scales])
    if antialias or mode == "area" or from_tensors:
        return F.interpolate(input, *args, antialias)
    return _whole(input, *interpolation(input.shape, *args))


def _whole(x: Tensor, mode: str, size: Sequence[int], align_corners: bool, scales: Sequence[float | None]) -> Tensor:
    device, is_half = x.device.type, x.dtype in (torch.float16, torch.bfloat16)
    if is_half and torch.is_autocast_enabled(device) and has_autocast_rule(upsampling_name(mode, len(size)), device):
        x = x.float()
    return UPSAMPLE(x, mode, size, align_corners, [scale or 0.0 for scale in scales])


def _spelled_as_aten(mode: str, rank: int) -> Callable[..., Tensor]:
    """As exported graphs spell it: the scales are one list in place of the size, or one each."""

    def interpolate(input: Tensor, size: Any, *rest: Any) -> Tensor:
        align_corners, scales = (False, rest) if mode.startswith("nearest") else (rest[0], rest[1:])
        if size is None:
            return _whole(input, mode, scaled(input.shape[2:], scales[0]), align_corners, scales[0])
        return _whole(input, mode, size, align_corners, [*scales, *[None] * rank][:rank])

    return interpolate


_SPELLINGS = {
    upsampling_name(mode, rank): _spelled_as_aten(mode, rank)
    for rank in (1, 2, 3)
    for mode in ("nearest", "nearest-exact", "linear", *["cubic"] * (rank == 2))
}


def pad(input: Tensor, pad: Sequence[int], mode: str, value: float | None = None) -> Tensor:
    return CIRCULAR_PAD(input, pad)


def _replacement(node: fx.Node) -> Callable[..., Tensor] | None:
    if node.target is F.interpolate:
        return interpolate
    if node.op != "call_function" or not (getattr(node.target, "__module__", None) or "").startswith("torch."):
        return None
    name = getattr(node.target, "__name__", "").partition(".")[0]
    if name == "pad" and _mode_of(node) == "circular":
        return pad
    return None if node.kwargs else _SPELLINGS.get(name)


def _is_ordinary(tensor: Tensor) -> bool:
    """On a GPU, deterministic mode needs torch's own decomposition."""
    on_gpu = tensor.is_cuda and not torch.are_deterministic_algorithms_enabled()
    return is_plain_fake(tensor) and (tensor.is_cpu or on_gpu)


def replace_calls(
    module: fx.GraphModule, replacement_of: Callable[[fx.Node], Any], accepts: Callable[[Tensor], bool]
) -> None:
    """Rewrite one of Dynamo's graphs. The replacements have the names of what they replace, which others go by."""
    for part in module.modules():  # a checkpointed function is a graph of its own
        if not isinstance(part, fx.GraphModule):
            continue
        changed = False
        for node in part.graph.nodes:
            if (replacement := replacement_of(node)) and all(map(accepts, example_tensors(node))):
                node.target, changed = replacement, True
        if changed:
            part.recompile()


def keep_whole(module: fx.GraphModule) -> None:
    """Integer images too: decomposed, they would be rounded in another way than by eager's kernel."""
    replace_calls(module, _replacement, _is_ordinary)


def _mode_of(node: fx.Node) -> Any:
    return node.args[2] if len(node.args) > 2 else node.kwargs.get("mode")

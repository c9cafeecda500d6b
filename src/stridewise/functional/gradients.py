"""The gradient of every target, as calls of ATen's backward operators. All of those go through `run_backward`."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from stridewise import layout
from stridewise.compat.dispatch import is_tracing, is_transforming
from stridewise.compat.schemas import Operator
from stridewise.compat.tensors import is_plain
from stridewise.compat.training import has_storage
from stridewise.engines.dtypes import FROM_TORCH
from stridewise.functional import fused, targets
from stridewise.functional.execute import Target, execute
from stridewise.pytorch.capture.whole_ops import CIRCULAR_PAD, circular_pad_backward
from stridewise.pytorch.lowering import Lowered, Lowering
from stridewise.pytorch.lowering.gradients.layers import edge_pad_backward
from stridewise.pytorch.lowering.pointwise import Varying

aten = torch.ops.aten
Tensor = torch.Tensor
Grads = Sequence[Tensor | None]
_PROMOTING = {aten.mul.Tensor, aten.div.Tensor, aten.sub.Tensor}
_MASKED = {
    getattr(aten, f"{name}_backward").default for name in ("convolution", "native_batch_norm", "native_group_norm")
}


def needs_aten(*args: Any) -> bool:
    """For a higher derivative, or for a gradient that is no ordinary tensor: batched, sparse, or of a subclass."""
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return True
    ordinary = (type(x) in (Tensor, torch.nn.Parameter) and is_plain(x) and has_storage(x) for x in tensors)
    return is_tracing() or is_transforming() or not all(ordinary)


def _lower_backward(g: Lowering, op: Operator, dtype: torch.dtype, *args: Any) -> Any:
    if op is aten.mul.Tensor and isinstance(args[1], float):
        args = (args[0], Varying(args[1]))
    return g.call(op, args, {}, [FROM_TORCH[dtype], None, None])


def run_backward(op: Operator, *args: Any) -> Any:
    """Run one operator of a backward pass, as ATen would: one tensor, or several with None for those not wanted."""
    if needs_aten(*args):
        return op(*args)
    dtype = torch.result_type(*args) if op in _PROMOTING else args[0].dtype
    results = execute(_lower_backward, op, dtype, *[tuple(arg) if isinstance(arg, list) else arg for arg in args])
    if op in _MASKED:
        found = iter(results)
        return [next(found) if wanted else None for wanted in args[-1]]
    return results if len(results) > 1 else results[0]


class Shaped(NamedTuple):
    """Stands in for an input that was not saved."""

    shape: tuple[int, ...]


class Gradient(NamedTuple):
    """`backward(grad, needed, rest, *args)` gives the gradients of the leading arguments.

    `needed` says which arguments want one, and `rest` holds the results after the first. Where ATen cannot
    differentiate `backward`, `plain(*args)` is the same operator in torch's own terms, for higher derivatives.
    """

    backward: Callable[..., Grads]
    reads_inputs: bool = True
    plain: Callable[..., Tensor] | None = None

    def __call__(self, grad: Tensor, needed: Sequence[bool], rest: Sequence[Tensor], args: Sequence[Any]) -> Grads:
        if self.plain is None or not torch.is_grad_enabled():
            return self.backward(grad, needed, rest, *args)
        # Views keep the gradients apart when one argument was computed from another.
        args = [arg.view_as(arg) if wanted else arg for arg, wanted in zip(args, needed, strict=True)]
        sources = [arg for arg, wanted in zip(args, needed, strict=True) if wanted]
        found = iter(torch.autograd.grad(self.plain(*args), sources, grad, create_graph=True, allow_unused=True))
        return [next(found) if wanted else None for wanted in needed]


GRADIENTS: dict[Target, Gradient] = {}


def gradient(target: Target, **options: Any) -> Callable[[Any], Any]:
    def register(backward: Callable[..., Grads]) -> Callable[..., Grads]:
        GRADIENTS[target] = Gradient(backward, **options)
        return backward

    return register


@gradient(aten.convolution.default)
def _convolution(grad: Tensor, needed: Any, rest: Any, x: Tensor, w: Tensor, bias: Any, *settings: Any) -> Grads:
    bias_shape = None if bias is None else tuple(bias.shape)
    return run_backward(aten.convolution_backward.default, grad, x, w, bias_shape, *settings, tuple(needed[:3]))


def _through(op: Operator, grad: Tensor, needed: Any, rest: Sequence[Tensor], *args: Any) -> Grads:
    """For a backward operator that takes the gradient, the forward's arguments, then its other results."""
    return [run_backward(op, grad, *args, *rest)]


def _adaptive(op: Operator, grad: Tensor, needed: Any, rest: Sequence[Tensor], x: Tensor, size: Any) -> Grads:
    return [run_backward(op, grad, x, *rest)]


def _resampled(op: Operator, grad: Tensor, needed: Any, rest: Any, x: Shaped, size: Any, *settings: Any) -> Grads:
    return [run_backward(op, grad, size, tuple(x.shape), *settings)]


def _pair(name: str, backward: Callable[..., Grads], **options: Any) -> None:
    """Register the operator `name` with `name_backward`."""
    forward, op = getattr(aten, name).default, getattr(aten, f"{name}_backward").default
    GRADIENTS[forward] = Gradient(functools.partial(backward, op), **options)


for _rank in (2, 3):
    _pair(f"avg_pool{_rank}d", _through)
    _pair(f"max_pool{_rank}d_with_indices", _through)
    _pair(f"_adaptive_avg_pool{_rank}d", _adaptive)
    _pair(f"adaptive_max_pool{_rank}d", _adaptive)
for _rank, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    _pair(f"reflection_pad{_rank}d", _through)
    _pair(f"replication_pad{_rank}d", _through)
    for _name in ("upsample_nearest", "_upsample_nearest_exact", f"upsample_{_linear}"):
        _pair(f"{_name}{_rank}d", _resampled, reads_inputs=False)
_pair("upsample_bicubic2d", _resampled, reads_inputs=False)
_pair("glu", _through)


@gradient(aten.constant_pad_nd.default, reads_inputs=False)
def _constant_pad(grad: Tensor, needed: Any, rest: Any, x: Shaped, pad: Sequence[int], value: float) -> Grads:
    return [run_backward(aten.constant_pad_nd.default, grad, tuple(-amount for amount in pad), 0.0)]


def _summed_to(grad: Tensor, shape: Sequence[int]) -> Tensor:
    """The gradient of an operand of this shape and the same rank, which was broadcast."""
    dims = tuple(dim for dim, size in enumerate(shape) if size != grad.shape[dim])
    return run_backward(aten.sum.dim_IntList, grad, dims, True) if dims else grad


@gradient(CIRCULAR_PAD, reads_inputs=False)
def _circular_pad(grad: Tensor, needed: Any, rest: Any, x: Shaped, pad: Sequence[int]) -> Grads:
    if needs_aten(grad) or grad.numel() == 0:
        return [circular_pad_backward(grad, pad)]
    return execute(_lower_circular_pad, grad, tuple(x.shape), tuple(pad))


def _lower_circular_pad(g: Lowering, grad: Lowered, shape: tuple[int, ...], pad: Sequence[int]) -> Lowered:
    return Lowered(edge_pad_backward("circular", g, grad.value, Shaped(shape), pad), layout.contiguous(shape))


@gradient(aten._prelu_kernel.default)
def _prelu(grad: Tensor, needed: Any, rest: Any, x: Tensor, w: Tensor) -> Grads:
    dx, dw = run_backward(aten._prelu_kernel_backward.default, grad, x, w)
    return dx, _summed_to(dw, w.shape) if needed[1] else None


@gradient(aten.channel_shuffle.default, reads_inputs=False)
def _channel_shuffle(grad: Tensor, needed: Any, rest: Any, x: Shaped, groups: int) -> Grads:
    return [run_backward(aten.channel_shuffle.default, grad, max(x.shape[1] // groups, 1))]


def _inverse(op: Operator, grad: Tensor, needed: Any, rest: Any, x: Shaped, factor: int) -> Grads:
    return [run_backward(op, grad, factor)]


for _ops in itertools.permutations((aten.pixel_shuffle.default, aten.pixel_unshuffle.default)):
    gradient(_ops[0], reads_inputs=False)(functools.partial(_inverse, _ops[1]))


@gradient(targets.group_norm, plain=lambda x, w, bias, groups, eps: F.group_norm(x, groups, w, bias, eps))
def _group_norm(grad: Tensor, needed: Any, rest: Any, x: Tensor, w: Any, bias: Any, groups: int, eps: float) -> Grads:
    if w is None and bias is not None:  # ATen takes the bias's shape from the weight
        w = torch.ones_like(bias)
    sizes = (*x.shape[:2], math.prod(x.shape[2:]), groups)
    memory_format = torch.contiguous_format
    if x.is_cpu and layout.suggested_format(layout.Layout(x.shape, x.stride())) is layout.Format.CHANNELS_LAST:
        memory_format = torch.channels_last if x.ndim == 4 else torch.channels_last_3d
    dense = [tensor.contiguous(memory_format=memory_format) for tensor in (grad, x)]
    return run_backward(aten.native_group_norm_backward.default, *dense, *rest, w, *sizes, tuple(needed[:3]))


def _plain_instance_norm(
    x: Tensor, w: Any, bias: Any, mean: Any, variance: Any, training: bool, *rest: float
) -> Tensor:
    if training:
        mean = variance = None
    return F.instance_norm(x, mean, variance, w, bias, training, *rest)


@gradient(targets.instance_norm, plain=_plain_instance_norm)
def _instance_norm(grad: Tensor, needed: Any, rest: Any, x: Tensor, w: Any, bias: Any, *args: Any) -> Grads:
    mean, variance, training, _, eps = args
    if x.numel() == 0:
        return [None if given is None else torch.zeros_like(given) for given in (x, w, bias)]
    (batch, channels), flat = x.shape[:2], (1, -1, *x.shape[2:])
    if w is None and bias is not None:
        w = torch.ones_like(bias)
    vectors = [None if vector is None else vector.repeat(batch) for vector in (w, mean, variance)]
    operands = grad.contiguous().view(flat), x.contiguous().view(flat), *vectors, *rest[:2]
    dx, *shared = run_backward(aten.native_batch_norm_backward.default, *operands, training, eps, tuple(needed[:3]))
    totals = [None if d is None else _summed_to(d.view(batch, channels), (1, channels))[0] for d in shared]
    return None if dx is None else dx.view(x.shape), *totals


@gradient(targets.weight_norm, plain=targets.differentiable_weight_norm)
def _weight_norm(grad: Tensor, needed: Any, rest: Sequence[Tensor], v: Tensor, g: Tensor, dim: int) -> Grads:
    (norm,) = rest
    unit = run_backward(aten.div.Tensor, v, norm)
    along = _summed_to(_times(grad, unit), norm.shape)
    across = run_backward(aten.sub.Tensor, grad, _times(unit, along))
    dv = _times(across, run_backward(aten.div.Tensor, g.reshape(norm.shape), norm))
    return dv.to(v.dtype), along.reshape(g.shape).to(g.dtype)


def _times(x: Tensor, factor: Tensor | float) -> Tensor:
    return x if isinstance(factor, float) and factor == 1 else run_backward(aten.mul.Tensor, x, factor)


# The gradient with respect to z of activation(z).
_ACTIVATIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "relu": lambda grad, z: run_backward(aten.threshold_backward.default, grad, z, 0),
    "relu6": lambda grad, z: run_backward(aten.hardtanh_backward.default, grad, z, 0, 6),
    "leaky_relu": lambda grad, z: run_backward(aten.leaky_relu_backward.default, grad, z, 0.01, False),
    "elu": lambda grad, z: run_backward(aten.elu_backward.default, grad, 1.0, 1, 1, False, z),
    "sigmoid": lambda grad, z: run_backward(aten.sigmoid_backward.default, grad, run_backward(aten.sigmoid.default, z)),
    "tanh": lambda grad, z: run_backward(aten.tanh_backward.default, grad, run_backward(aten.tanh.default, z)),
    "gelu": lambda grad, z: run_backward(aten.gelu_backward.default, grad, z),
    "silu": lambda grad, z: run_backward(aten.silu_backward.default, grad, z),
    "hardswish": lambda grad, z: run_backward(aten.hardswish_backward.default, grad, z),
    "hardsigmoid": lambda grad, z: run_backward(aten.hardsigmoid_backward.default, grad, z),
}


@gradient(fused.lower, plain=fused.plain)
def _fused_conv(
    grad: Tensor,
    needed: Sequence[bool],
    rest: Sequence[Tensor],
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    side: Tensor | None,
    conv_scale: Tensor | float,
    side_scale: Tensor | float,
    options: fused.Options,
) -> Grads:
    dz = _ACTIVATIONS[options.activation](grad, *rest) if options.activation else grad
    per_channel = (1, -1, *[1] * (x.ndim - 2))

    def reduced(term: Tensor, like: Any) -> Tensor:
        shape = like.reshape(per_channel).shape
        return _summed_to(term, shape).reshape(like.shape).to(like.dtype)

    scale = conv_scale.reshape(per_channel) if isinstance(conv_scale, Tensor) else conv_scale
    grads: list[Tensor | None] = [None] * 6
    if any(needed[:2]):
        mask = (*needed[:2], False)
        grads[:2] = _convolution(_times(dz, scale).to(x.dtype), mask, (), x, w, None, *options.convolution)[:2]
    if needed[2]:
        grads[2] = reduced(dz.to(torch.promote_types(dz.dtype, torch.float32)), bias)
    if needed[3]:
        grads[3] = _times(dz, side_scale)
    if needed[4]:
        grads[4] = reduced(
            _times(dz, run_backward(aten.convolution.default, x, w, None, *options.convolution)), conv_scale
        )
    if needed[5] and side is not None:
        grads[5] = reduced(_times(dz, side), side_scale)
    return grads

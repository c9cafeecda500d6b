"""The norms as `execute` runs them: each is the few ATen calls that eager makes, in one graph."""

import math
from typing import Any

import torch

from stridewise import layout
from stridewise.errors import DTypeError, ShapeError
from stridewise.functional.execute import lower_call
from stridewise.ir.builders import norms
from stridewise.ir.builders.reductions import reduce
from stridewise.pytorch.lowering import Lowered, Lowering
from stridewise.pytorch.lowering.norms import batch_norm

aten = torch.ops.aten


def group_norm(g: Lowering, x: Lowered, weight: Any, bias: Any, groups: int, eps: float) -> list[Lowered]:
    """y, and each group's mean and 1 / sqrt(variance + eps)."""
    batch, channels, *space = x.value.shape
    if 0 in space:
        raise ShapeError(f"group_norm: input {list(x.value.shape)} has no pixels")
    packed = layout.in_format(
        x.eager, layout.suggested_format(x.eager) if g.device == "cpu" else layout.Format.CONTIGUOUS
    )
    sizes = (batch, channels, math.prod(space), groups)
    return lower_call(g, aten.native_group_norm.default, Lowered(x.value, packed), weight, bias, *sizes, eps)


def instance_norm(g: Lowering, x: Lowered, *args: Any) -> list[Lowered]:
    """y, each instance's mean and 1 / sqrt(variance + eps), then any new running statistics.

    The arguments are those of `batch_norm`, which does the work on the input viewed as one sample.
    """
    *vectors, training, momentum, eps = args
    batch, channels, *space = shape = x.value.shape
    norms.check_parameters("instance_norm", x.value, (channels,), *(v and v.value for v in vectors))
    repeated = [v and lower_call(g, aten.repeat.default, v, (batch,)).value for v in vectors]
    g.label, g.dtypes = "instance_norm", [x.value.dtype, None, None]
    flat = g.reshape(x.value, (1, batch * channels, *space))
    y, mean, factor, *running = batch_norm(g, flat, *repeated, training, momentum, eps)  # type: ignore[call-arg]
    results = [g.reshape(y, shape), mean, factor]
    for each in running if training and batch else ():
        (total,) = reduce(g, "mean", [0], lambda a: a, g.reshape(each, (batch, channels)), dtype=each.dtype)
        results.append(g.reshape(total, (channels,)))
    return [Lowered(value, layout.contiguous(value.shape)) for value in results]


def weight_norm(g: Lowering, v: Lowered, gain: Lowered, dim: int) -> list[Lowered]:
    """The weight, and the norms that it was divided by."""
    if v.value.dtype is not gain.value.dtype:
        raise DTypeError(f"weight_norm: v is {v.value.dtype} but g is {gain.value.dtype}; they must be the same")
    g.label = "weight_norm"
    w, norm = norms.weight_norm(g, v.value, gain.value, None if dim == -1 else dim)
    return [Lowered(value, layout.contiguous(value.shape)) for value in (w, norm)]


def differentiable_weight_norm(v: torch.Tensor, gain: torch.Tensor, dim: int) -> torch.Tensor:
    """The same in elementary operators. The second derivative of ATen's own takes the norms for constants."""
    others = [d for d in range(v.ndim) if dim == -1 or d != dim % v.ndim]
    norm = torch.linalg.vector_norm(v, dim=others, keepdim=True) if others else v.abs()
    return v * (gain.reshape(norm.shape) / norm)

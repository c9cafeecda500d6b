"""Group, instance and weight norm."""

import math
from typing import Any

import torch
import torch.nn.functional as F

from stridewise.compat import dispatch
from stridewise.errors import ArgumentError, ShapeError
from stridewise.functional import targets
from stridewise.functional.arguments import autocast, is_torchs
from stridewise.functional.autograd import call
from stridewise.ir.builders.axes import wrap
from stridewise.pytorch.arguments import flag, integer, real

Tensor = torch.Tensor


def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """`torch.nn.functional.group_norm`."""
    name = "group_norm"
    if is_torchs(name, input, weight, bias):
        return F.group_norm(input, num_groups, weight, bias, eps)
    if input.ndim < 2:
        raise ShapeError(f"{name}: expected an input of at least 2 dimensions, but got {list(input.shape)}")
    groups = integer(name, "num_groups", num_groups)
    if groups > 0 and input.shape[0] * input.shape[1] // groups * math.prod(input.shape[2:]) == 1:
        raise ArgumentError(f"{name}: input {list(input.shape)} has only one value in each of its {groups} groups")
    return call(targets.group_norm, *autocast(name, input, weight, bias), groups, real(name, "eps", eps))[0]


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """`torch.nn.functional.instance_norm`. It updates the running statistics in place."""
    name = "instance_norm"
    if is_torchs(name, input, running_mean, running_var, weight, bias):
        return F.instance_norm(input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps)
    if flag(name, "use_input_stats", use_input_stats) and math.prod(input.shape[2:]) == 1:
        raise ArgumentError(f"{name}: input {list(input.shape)} has only one value in each channel")
    if (running_mean is None) != (running_var is None):
        raise ArgumentError(f"{name}: give both running_mean and running_var, or neither")
    wrap(1, input.ndim)
    running = [x for x in (running_mean, running_var) if x is not None]
    # Copies, so that updating the originals leaves what autograd has saved as it was.
    given = [None if x is None else x.detach().clone() for x in (running_mean, running_var)]
    settings = (use_input_stats, real(name, "momentum", momentum), real(name, "eps", eps))
    y, _, _, *updated = call(targets.instance_norm, input, weight, bias, *given, *settings)
    for old, new in zip(running, updated, strict=False):
        old.detach().copy_(new)
    return y


def weight_norm(v: Tensor, g: Tensor, dim: int | None = 0) -> Tensor:
    """`g * v / |v|`, the weight that torch's `weight_norm` parametrization computes.

    The norm is taken over every dimension but `dim`. As in torch, None and -1 both mean the whole tensor.
    """
    name = "weight_norm"
    args: Any = (v, g, -1 if dim is None else dim)
    if is_torchs(name, v, g, required=1):
        return dispatch.weight_norm(*args)
    return call(targets.weight_norm, v, g, integer(name, "dim", args[2]))[0]

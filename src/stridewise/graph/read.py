"""Reads the arguments of `Graph`'s methods. Their types are checked here, and their values by `ir.builders`."""

from collections.abc import Sequence
from typing import Any

import torch

from stridewise.engines.dtypes import FROM_TORCH
from stridewise.errors import ArgumentTypeError, DTypeError, ShapeError
from stridewise.ir.builders import pools
from stridewise.ir.builders.axes import Ints, spatial_rank
from stridewise.ir.builders.conv import Padding
from stridewise.ir.graph import Value
from stridewise.ir.ops import Adaptive, Window
from stridewise.ir.types import DType
from stridewise.planning.policy import Policy, current
from stridewise.pytorch.arguments import flag, integer, integers, real


def dtype(name: str, dtype: Any) -> DType:
    if not isinstance(dtype, torch.dtype):
        raise ArgumentTypeError(f"{name}: dtype must be a torch.dtype, but got {dtype!r}")
    if dtype not in FROM_TORCH:
        raise DTypeError(f"{name}: stridewise has no kernels for {dtype}")
    return FROM_TORCH[dtype]


def sizes(name: str, argument: str, sizes: Any) -> tuple[int, ...]:
    if not isinstance(sizes, tuple | list):
        raise ArgumentTypeError(f"{name}: {argument} must be a sequence of integers, but got {sizes!r}")
    return integers(name, argument, sizes, len(sizes)) if sizes else ()


def policy(name: str, policy: Policy | None) -> Policy:
    if not isinstance(policy, Policy | None):
        raise ArgumentTypeError(f"{name}: policy must be a Policy, but got {type(policy).__name__}")
    return current() if policy is None else policy


def spatial(name: str, argument: str, given: Sequence[int], leading: tuple[int, int], rank: int) -> tuple[int, ...]:
    """The spatial part of a shape that is given with or without its first two sizes."""
    found = sizes(name, argument, given)
    if len(found) != rank and (len(found) != rank + 2 or found[:2] != leading):
        raise ShapeError(
            f"{name}: {argument} must be {rank} sizes, alone or after {list(leading)}, but got {list(found)}"
        )
    return found[-rank:]


def convolution(name: str, x: Value, padding: Padding, stride: Ints, dilation: Ints, groups: int) -> dict[str, Any]:
    """The settings of `ir.build.conv.geometry`."""
    rank = spatial_rank(name, x.shape)
    if not isinstance(padding, str):
        sides = padding if isinstance(padding, tuple | list) else [padding]
        padding = [integers(name, "padding", side, 2) for side in sides]
    stride, dilation = integers(name, "stride", stride, rank), integers(name, "dilation", dilation, rank)
    return {"stride": stride, "padding": padding, "dilation": dilation, "groups": integer(name, "groups", groups)}


def windows(
    name: str, x: Value, taps: Ints, stride: Ints | None, padding: Ints, dilation: Ints, ceil_mode: bool
) -> tuple[Window, ...]:
    rank = spatial_rank(name, x.shape)
    given = {
        "kernel_size": taps,
        "stride": taps if stride is None else stride,
        "padding": padding,
        "dilation": dilation,
    }
    taps, stride, padding, dilation = (integers(name, argument, value, rank) for argument, value in given.items())
    return pools.windows(rank, taps, stride, padding, dilation, flag(name, "ceil_mode", ceil_mode))


def cover(name: str, x: Value, size: Ints) -> tuple[Adaptive, ...]:
    return tuple(map(Adaptive, integers(name, "output_size", size, spatial_rank(name, x.shape))))


def attention(name: str, operands: Sequence[Value], scale: Any, causal: Any) -> dict[str, Any]:
    """The settings of `ir.build.attention`. Heads are shared wherever q, the first operand, has more than k or v."""
    q, k, v = operands[:3]
    return {
        "scale": None if scale is None else real(name, "attn_scale", scale),
        "causal": flag(name, "use_causal_mask", causal),
        "grouped": min(q.ndim, k.ndim, v.ndim) > 2 and q.shape[-3] > min(k.shape[-3], v.shape[-3]),
    }

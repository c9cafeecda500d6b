"""Average, maximum and adaptive pools. As in ATen, a 1-D pool is a 2-D one of height 1."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from stridewise import layout
from stridewise.errors import ArgumentError, DimensionError, ShapeError
from stridewise.functional.arguments import autocast, is_batched, is_torchs
from stridewise.functional.autograd import call, needs_grad
from stridewise.functional.execute import execute, first_result
from stridewise.ir.builders.axes import Ints, wrap
from stridewise.layout import Layout
from stridewise.pytorch.arguments import flag, integer, integers
from stridewise.pytorch.lowering import Lowered, Lowering

aten = torch.ops.aten
Tensor = torch.Tensor
Size = int | Sequence[int | None]
_AVG, _MAX, _ADAPTIVE_AVG, _ADAPTIVE_MAX = (
    {rank: getattr(aten, name.format(max(rank, 2))).default for rank in (1, 2, 3)}
    for name in ("avg_pool{}d", "max_pool{}d_with_indices", "_adaptive_avg_pool{}d", "adaptive_max_pool{}d")
)


def _window(name: str, rank: int, taps: Ints, stride: Ints | None, padding: Ints, *dilation: Ints) -> list[Any]:
    taps = integers(name, "kernel_size", taps, rank)
    unset = stride is None or (isinstance(stride, tuple | list) and not stride)
    settings = [
        taps,
        taps if unset else integers(name, "stride", stride, rank),
        integers(name, "padding", padding, rank),
    ]
    settings += [integers(name, "dilation", gaps, rank) for gaps in dilation]
    return [(idle, *setting) for idle, setting in zip((1, 1, 0, 1), settings, strict=False)] if rank == 1 else settings


def _input(name: str, rank: int, x: Tensor) -> Tensor:
    if x.ndim < 3 and name == "avg_pool2d":  # as eager's own indexing does
        raise DimensionError(f"{name}: expected a 3-D (unbatched) or 4-D (batched) input, but got {list(x.shape)}")
    is_batched(name, x, rank)
    (x,) = autocast(name, x)
    return x.unsqueeze(-2) if rank == 1 else x


def _results(rank: int, results: Sequence[Tensor], with_indices: bool = False) -> Any:
    results = [y.squeeze(-2) for y in results[: 1 + with_indices]] if rank == 1 else results
    return tuple(results) if with_indices else results[0]


def _avg_pool(
    rank: int, x: Tensor, taps: Ints, stride: Ints | None, padding: Ints, ceil: bool, pads: bool, divisor: Any = None
) -> Tensor:
    name = f"avg_pool{rank}d"
    settings = (
        *_window(name, rank, taps, stride, padding),
        flag(name, "ceil_mode", ceil),
        flag(name, "count_include_pad", pads),
        None if divisor is None else integer(name, "divisor_override", divisor),
    )
    return _results(rank, call(_AVG[rank], _input(name, rank, x), *settings))


def _max_pool1d(g: Lowering, *args: Any) -> Lowered:
    """Without indices or gradients eager has a true 1-D kernel on the CPU, whose result is contiguous."""
    y = first_result(g, _MAX[1], *args).value
    y = g.reshape(y, (*y.shape[:-2], y.shape[-1]))
    return Lowered(y, layout.contiguous(y.shape))


def _max_pool(
    rank: int, x: Tensor, taps: Ints, stride: Ints | None, padding: Ints, dilation: Ints, ceil: bool, indices: bool
) -> Any:
    name = f"max_pool{rank}d_with_indices" if indices else f"max_pool{rank}d"
    settings = (*_window(name, rank, taps, stride, padding, dilation), flag(name, "ceil_mode", ceil))
    x = _input(name, rank, x)
    if indices or needs_grad(x):
        return _results(rank, call(_MAX[rank], x, *settings), bool(indices))
    if rank == 1 and x.is_cpu:
        return execute(_max_pool1d, x, *settings)[0]
    return _results(rank, execute(first_result, _MAX[rank], x, *settings))


def _output_size(name: str, rank: int, x: Tensor, size: Any) -> tuple[int, ...]:
    if not isinstance(size, tuple | list):
        sizes = (integer(name, "output_size", size),) * rank
    elif rank == 1:
        sizes = tuple([integer(name, "output_size", count) for count in size])
    elif x.ndim <= len(size):
        raise ArgumentError(f"{name}: output_size {list(size)} needs an input of more dimensions than {list(x.shape)}")
    else:
        extents = zip(size, x.shape[x.ndim - len(size) :], strict=True)
        sizes = tuple([extent if count is None else integer(name, "output_size", count) for count, extent in extents])
    if len(sizes) != rank:
        raise ShapeError(f"{name}: output_size must be one integer or {rank}, but got {list(sizes)}")
    return (1, *sizes) if rank == 1 else sizes


def _adaptive_avg_pool(rank: int, x: Tensor, size: Size) -> Tensor:
    name = f"adaptive_avg_pool{rank}d"
    sizes = _output_size(name, rank, x, size)
    if sizes == (1,) * rank and x.ndim - rank not in (1, 2):  # eager takes a mean, and so an input of any rank
        wrap(-rank, x.ndim)
        outer = x.shape[:-rank]
        return _adaptive_avg_pool(rank, x.reshape(1, outer.numel(), *x.shape[-rank:]), size).view(*outer, *sizes)
    results = call(_ADAPTIVE_AVG[rank], _input(name, rank, x), sizes)
    if sizes == (1, 1, 1):  # eager takes a mean, and spells its strides in the input's format
        eager = layout.pooling(Layout(x.shape, x.stride()), sizes, "adaptive_avg")
        return results[0] if eager.strides == results[0].stride() else results[0].as_strided(eager.shape, eager.strides)
    return _results(rank, results)


def _adaptive_max_pool(rank: int, x: Tensor, size: Size, indices: bool) -> Any:
    name = f"adaptive_max_pool{rank}d"
    sizes = _output_size(name, rank, x, size)
    x = _input(name, rank, x)
    if indices or needs_grad(x):
        return _results(rank, call(_ADAPTIVE_MAX[rank], x, sizes), bool(indices))
    return _results(rank, execute(first_result, _ADAPTIVE_MAX[rank], x, sizes))


def avg_pool1d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """`torch.nn.functional.avg_pool1d`."""
    args: Any = (input, kernel_size, () if stride is None else stride, padding, ceil_mode, count_include_pad)
    return F.avg_pool1d(*args) if is_torchs("avg_pool1d", input) else _avg_pool(1, *args)


def avg_pool2d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """`torch.nn.functional.avg_pool2d`."""
    args: Any = (
        input,
        kernel_size,
        () if stride is None else stride,
        padding,
        ceil_mode,
        count_include_pad,
        divisor_override,
    )
    return F.avg_pool2d(*args) if is_torchs("avg_pool2d", input) else _avg_pool(2, *args)


def avg_pool3d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """`torch.nn.functional.avg_pool3d`."""
    args: Any = (
        input,
        kernel_size,
        () if stride is None else stride,
        padding,
        ceil_mode,
        count_include_pad,
        divisor_override,
    )
    return F.avg_pool3d(*args) if is_torchs("avg_pool3d", input) else _avg_pool(3, *args)


def max_pool1d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """`torch.nn.functional.max_pool1d`."""
    args: Any = (input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)
    return F.max_pool1d(*args) if is_torchs("max_pool1d", input) else _max_pool(1, *args)


def max_pool2d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """`torch.nn.functional.max_pool2d`."""
    args: Any = (input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)
    return F.max_pool2d(*args) if is_torchs("max_pool2d", input) else _max_pool(2, *args)


def max_pool3d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """`torch.nn.functional.max_pool3d`."""
    args: Any = (input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)
    return F.max_pool3d(*args) if is_torchs("max_pool3d", input) else _max_pool(3, *args)


def adaptive_avg_pool1d(input: Tensor, output_size: Size) -> Tensor:
    """`torch.nn.functional.adaptive_avg_pool1d`."""
    args: Any = (input, output_size)
    return F.adaptive_avg_pool1d(*args) if is_torchs("adaptive_avg_pool1d", input) else _adaptive_avg_pool(1, *args)


def adaptive_avg_pool2d(input: Tensor, output_size: Size) -> Tensor:
    """`torch.nn.functional.adaptive_avg_pool2d`."""
    args: Any = (input, output_size)
    return F.adaptive_avg_pool2d(*args) if is_torchs("adaptive_avg_pool2d", input) else _adaptive_avg_pool(2, *args)


def adaptive_avg_pool3d(input: Tensor, output_size: Size) -> Tensor:
    """`torch.nn.functional.adaptive_avg_pool3d`."""
    args: Any = (input, output_size)
    return F.adaptive_avg_pool3d(*args) if is_torchs("adaptive_avg_pool3d", input) else _adaptive_avg_pool(3, *args)


def adaptive_max_pool1d(input: Tensor, output_size: Size, return_indices: bool = False) -> Any:
    """`torch.nn.functional.adaptive_max_pool1d`."""
    args: Any = (input, output_size, return_indices)
    return F.adaptive_max_pool1d(*args) if is_torchs("adaptive_max_pool1d", input) else _adaptive_max_pool(1, *args)


def adaptive_max_pool2d(input: Tensor, output_size: Size, return_indices: bool = False) -> Any:
    """`torch.nn.functional.adaptive_max_pool2d`."""
    args: Any = (input, output_size, return_indices)
    return F.adaptive_max_pool2d(*args) if is_torchs("adaptive_max_pool2d", input) else _adaptive_max_pool(2, *args)


def adaptive_max_pool3d(input: Tensor, output_size: Size, return_indices: bool = False) -> Any:
    """`torch.nn.functional.adaptive_max_pool3d`."""
    args: Any = (input, output_size, return_indices)
    return F.adaptive_max_pool3d(*args) if is_torchs("adaptive_max_pool3d", input) else _adaptive_max_pool(3, *args)

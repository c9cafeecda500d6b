"""What the operators of a backward pass mean, in torch's own operations."""

import torch

from stridewise.engines.aten.reference import Tensors, aten, reference
from stridewise.engines.aten.resample import upsampling_name, upsampling_settings
from stridewise.ir.ops import Adaptive, AvgPoolGrad, Count, MaxPoolGrad, ResampleGrad, Upsample


def _widened(dy: torch.Tensor) -> torch.Tensor:
    """ATen would sum in half precision; and some of its gradients are wrong for channels last."""
    return dy.to(torch.promote_types(dy.dtype, torch.float32)).contiguous()


@reference.register
def _avg_pool_grad(op: AvgPoolGrad, dy: torch.Tensor) -> Tensors:
    pool, first = op.forward, op.forward.axes[0]
    flat = [1] * (len(op.size) == 1)  # ATen has no 1-D pools
    wide = _widened(dy).view(*dy.shape[:2], *flat, *dy.shape[2:])
    x, rank = wide.new_empty((*dy.shape[:2], *flat, *op.size)), wide.ndim - 2
    if isinstance(first, Adaptive):
        dx = getattr(aten, f"_adaptive_avg_pool{rank}d_backward")(wide, x)
    else:
        fields = (("taps", 1), ("stride", 1), ("padding", 0))
        windows = [[idle] * len(flat) + [getattr(axis, name) for axis in pool.axes] for name, idle in fields]
        settings = (first.ceil_mode, pool.count_include_pad, pool.divisor)
        dx = getattr(aten, f"avg_pool{rank}d_backward")(wide, x, *windows, *settings)
    return [dx.view(*dy.shape[:2], *op.size).to(dy.dtype)]


@reference.register
def _max_pool_grad(op: MaxPoolGrad, dy: torch.Tensor, indices: torch.Tensor) -> Tensors:
    wide = _widened(dy)
    dx = wide.new_zeros((*dy.shape[:2], *op.size))
    dx.flatten(2).scatter_add_(2, indices.flatten(2).long(), wide.flatten(2))
    return [dx.to(dy.dtype)]


@reference.register
def _resample_grad(op: ResampleGrad, dy: torch.Tensor) -> Tensors:
    forward, dx = op.forward, _widened(dy)
    if isinstance(forward, Upsample):
        backward = getattr(aten, f"{upsampling_name(forward.mode, len(op.size))}_backward").default
        return [backward(dx, forward.size, (*dy.shape[:2], *op.size), *upsampling_settings(forward)).to(dy.dtype)]
    # Padding the positions themselves tells where each element came from.
    positions = torch.arange(torch.Size(op.size).numel(), dtype=torch.float64, device=dy.device)
    sources = reference(forward, positions.view(1, 1, *op.size))[0].flatten().long()
    total = dx.new_zeros((*dy.shape[:2], len(positions))).index_add_(2, sources, dx.flatten(2))
    return [total.view(*dy.shape[:2], *op.size).to(dy.dtype)]


@reference.register
def _count(op: Count, start: torch.Tensor) -> Tensors:
    return [start + torch.arange(op.size, dtype=start.dtype, device=start.device)]

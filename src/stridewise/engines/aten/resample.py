"""What upsampling, edge padding and regrouping mean, in torch's own operations."""

import math

import torch
import torch.nn.functional as F

from stridewise.engines.aten.reference import Tensors, reference
from stridewise.ir.ops import EdgePad, Regroup, Upsample
from stridewise.ir.ops.resample import Blend


def upsampling_name(mode: str, rank: int) -> str:
    """ATen's operator for a mode of `Upsample`."""
    if mode == "nearest-exact":
        return f"_upsample_nearest_exact{rank}d"
    return f"upsample_{'' if mode == 'nearest' else ('', 'bi', 'tri')[rank - 1]}{mode}{rank}d"


def upsampling_settings(op: Upsample) -> tuple[bool | float | None, ...]:
    """The arguments of ATen's operator after the sizes."""
    return op.scales if op.mode.startswith("nearest") else (op.align_corners, *op.scales)


def _blended(x: torch.Tensor, dim: int, blend: Blend) -> torch.Tensor:
    positions, weights = (torch.tensor(table, device=x.device) for table in blend.tabulated(x.shape[dim]))
    terms = x.movedim(dim, -1)[..., positions] * weights.to(x.dtype)
    return terms.where(positions >= 0, 0).sum(-1).movedim(-1, dim)


@reference.register
def _upsample(op: Upsample, x: torch.Tensor) -> Tensors:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))  # ATen rounds its weights to half precision
    if op.blends:
        for dim, blend in enumerate(op.blends, 2):
            wide = _blended(wide, dim, blend)
        return [wide.to(x.dtype)]
    function = getattr(torch.ops.aten, upsampling_name(op.mode, len(op.size))).default
    return [function(wide, op.size, *upsampling_settings(op)).to(x.dtype)]


@reference.register
def _edge_pad(op: EdgePad, x: torch.Tensor) -> Tensors:
    return [F.pad(x, [amount for pair in reversed(op.padding) for amount in pair], op.mode)]


@reference.register
def _regroup(op: Regroup, x: torch.Tensor) -> Tensors:
    shape = [math.prod(op.sizes[part] for part in group) for group in op.groups]
    return [x.reshape(op.sizes).permute(op.order).reshape(shape)]

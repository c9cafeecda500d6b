"""Operators that have no kernel, in terms of some that do. A compiled model has ATen for these, and a saved one not."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _position(pick: Callable[..., Tensor], x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """Of the first extreme, or of the first NaN. It is found in float64, which holds any integer but an int64."""
    if x.dtype is torch.int64:
        return NotImplemented
    line, along = (x.reshape(-1), 0) if dim is None or x.ndim == 0 else (x, dim % x.ndim)
    line, count = line if line.is_floating_point() else line.double(), line.shape[along]
    positions = torch.arange(count, dtype=torch.float64, device=x.device).view(-1, *[1] * (line.ndim - 1 - along))
    found = (line == pick(line, along, keepdim=True)) | line.isnan()
    first = torch.where(found, positions, count).amin(along, keepdim).long()
    return first.view([1] * x.ndim if keepdim else []) if dim is None or x.ndim == 0 else first


def _extreme(pick: Callable[..., Tensor], x: Tensor, dim: int, keepdim: bool = False) -> Any:
    return (pick(x, dim, keepdim), _position(pick, x, dim, keepdim)) if x.is_floating_point() else NotImplemented


def _assign(x: Tensor, indices: Sequence[Tensor | None], value: Tensor, accumulate: bool = False) -> Any:
    """`x[mask] = number`."""
    mask = indices[0]
    if accumulate or len(indices) != 1 or mask is None or mask.dtype is not torch.bool or value.numel() != 1:
        return NotImplemented
    return torch.where(mask.view(*mask.shape, *[1] * (x.ndim - mask.ndim)), value.reshape(()), x)


REWRITES = {
    aten.argmax.default: functools.partial(_position, torch.amax),
    aten.argmin.default: functools.partial(_position, torch.amin),
    aten.max.dim: functools.partial(_extreme, torch.amax),
    aten.min.dim: functools.partial(_extreme, torch.amin),
    aten.index_put.default: _assign,
}

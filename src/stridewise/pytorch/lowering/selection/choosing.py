"""Sorting, choosing by masks, and torchvision's operators on boxes."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from stridewise.errors import DTypeError
from stridewise.ir.graph import Value
from stridewise.ir.ops.selection import boxes, masks, sorting
from stridewise.ir.types import DType
from stridewise.layout import broadcast_shapes
from stridewise.pytorch.eager_layout.common import preserving
from stridewise.pytorch.eager_layout.table import rule
from stridewise.pytorch.lowering.checks.speed import saved_only, slower
from stridewise.pytorch.lowering.table import Lowering, Objection, fake, lowers


def off_cpu(node: Node) -> str | None:
    return None if fake(node.args[0]).is_cpu else "stridewise has no GPU kernel for this operator"


def _unless_in(*dtypes: torch.dtype) -> Objection:
    """Eager has no kernel for these, and says so itself."""
    return lambda node: f"ATen has no {x.dtype} kernel" if (x := fake(node.args[0])).dtype in dtypes else off_cpu(node)


@lowers("sort", "sort.stable", unless=off_cpu)
def _sort(g: Lowering, x: Value, dim: int = -1, descending: bool = False, stable: Any = None) -> Sequence[Value]:
    return sorting.sort(g, x, dim, descending)


rule("sort")(preserving)


@lowers("topk", unless=_unless_in(torch.bool))
def _topk(g: Lowering, x: Value, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Sequence[Value]:
    return sorting.sort(g, x, dim, largest, k if x.ndim or k else 1)


def _shows_its_order(node: Node) -> bool:
    """Unless it is asked to be stable, eager takes equal elements in an order that depends on the processor."""
    is_sorted = node.args[4] if node.args[4:] else node.kwargs.get("sorted", True)
    has_indices = any(user.target is operator.getitem and user.args[1] and user.users for user in node.users)
    return not is_sorted or (has_indices and not node.kwargs.get("stable"))


slower(
    "sort",
    "sort.stable",
    "topk",
    when=_shows_its_order,
    reason="ATen's kernel has an order of its own for equal elements",
)


@lowers("nonzero", unless=off_cpu)
def _nonzero(g: Lowering, x: Value) -> Value:
    return masks.nonzero(g, x, g.key)


@lowers("masked_select", unless=off_cpu)
def _masked_select(g: Lowering, x: Value, mask: Value) -> Value:
    if mask.dtype is not DType.bool:
        raise DTypeError(f"masked_select: expected a bool mask, but got {mask.dtype}")
    shape = broadcast_shapes(x.shape, mask.shape)
    return masks.masked(g, g.expand(x, shape), g.expand(mask, shape), g.key)


def _unique(g: Lowering, x: Value, dim: int | None, order: str, inverse: bool, counts: bool) -> Sequence[Value]:
    """Along a dimension, eager gives all three results whether or not they are asked for."""
    found, none = sorting.unique(g, x, dim, g.key, order, joins_nan=False), g.full((0,), 0, DType.int64)
    if dim is not None:
        return found.values, found.inverse, found.counts
    return found.values, g.reshape(found.inverse, x.shape) if inverse else none, found.counts if counts else none


@lowers("_unique2", unless=off_cpu)
def _unique_elements(
    g: Lowering, x: Value, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False
) -> Sequence[Value]:
    return _unique(g, x, None, "value", return_inverse, return_counts)


@lowers("unique_dim", unless=off_cpu)
def _unique_slices(g: Lowering, x: Value, dim: int, *_: Any, **__: Any) -> Sequence[Value]:
    return _unique(g, x, dim, "value", True, True)


@lowers("unique_consecutive", unless=off_cpu)
def _unique_runs(
    g: Lowering, x: Value, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Sequence[Value]:
    return _unique(g, x, dim, "runs", return_inverse, return_counts)


_INTEGRAL = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)


@lowers("torchvision::nms", unless=_unless_in(torch.float16, torch.bfloat16, *_INTEGRAL))
def _nms(g: Lowering, corners: Value, scores: Value, threshold: float) -> Value:
    if scores.dtype is not corners.dtype:
        raise DTypeError(f"nms: the boxes are {corners.dtype} but the scores are {scores.dtype}; they must be the same")
    if corners.dtype is DType.float32 and float(np.float32(threshold)) > threshold:  # eager compares in float64
        threshold = float(np.nextafter(np.float32(threshold), np.float32(-np.inf)))
    batched = g.reshape(corners, (1, *corners.shape)), g.reshape(scores, (1, 1, *scores.shape))
    rows = boxes.suppress(g, *batched, scores.numel, g.literal(threshold, corners.dtype), None, g.key)
    return g.reshape(g.slice(rows, 1, 2, 1), rows.shape[:1])


saved_only("nonzero", "masked_select", "_unique2", "unique_dim", "unique_consecutive", "torchvision::nms")


@lowers("torchvision::roi_align", unless=_unless_in(torch.bfloat16, *_INTEGRAL))
def _roi_align(
    g: Lowering, x: Value, rois: Value, scale: float, height: int, width: int, samples: int, aligned: bool
) -> Value:
    return boxes.pool_numbered(g, boxes.RoiAlign((height, width), float(scale), max(samples, 0), aligned), x, rois)

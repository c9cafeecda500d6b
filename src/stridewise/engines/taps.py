"""Pooling, upsampling and edge padding along one dimension, as tables of the inputs that each output reads."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from stridewise.engines.arrays import ceil_div
from stridewise.ir.builders.resample import cubic_far, cubic_near, edge_blend
from stridewise.ir.formula import Expr
from stridewise.ir.ops import Adaptive, AvgPool, EdgePad, Pool, Upsample
from stridewise.ir.ops.resample import Blend
from stridewise.ir.types import DType
from stridewise.layout.symbolic import Size, is_open, maximum

_CUBIC = -0.75  # the free parameter of Keys' kernel, as in ATen


class Taps(NamedTuple):
    """A sparse matrix by rows: output o reads `positions[starts[o]:starts[o + 1]]`, with those `weights`."""

    starts: np.ndarray  # int64, one more than there are outputs
    positions: np.ndarray  # int64
    weights: np.ndarray  # float64

    @staticmethod
    def runs(first: np.ndarray, counts: np.ndarray, weights: np.ndarray, step: int = 1) -> "Taps":
        """Output o reads `counts[o]` positions, `step` apart from `first[o]`, all with weight `weights[o]`."""
        starts = np.concatenate(([0], np.cumsum(counts)), dtype=np.int64)
        within = np.arange(starts[-1]) - np.repeat(starts[:-1], counts)
        return Taps(
            starts,
            (np.repeat(first, counts) + within * step).astype(np.int64),
            np.repeat(weights, counts).astype(np.float64),
        )

    def transposed(self, extent: int) -> "Taps":
        """The table of the gradient, for an input of this extent."""
        order = np.argsort(self.positions, kind="stable")
        outputs = np.repeat(np.arange(len(self.starts) - 1, dtype=np.int64), np.diff(self.starts))
        starts = np.searchsorted(self.positions[order], np.arange(extent + 1)).astype(np.int64)
        return Taps(starts, outputs[order], self.weights[order])

    @property
    def counts(self) -> np.ndarray:
        return np.diff(self.starts)

    @property
    def only_picks(self) -> bool:
        """Whether every output is a copy of one input."""
        return bool((self.counts == 1).all() and (self.weights == 1).all())


def adaptive_windows(extent: int, count: int) -> Sequence[np.ndarray]:
    """The start and the length of each window."""
    outputs = np.arange(count)
    first = outputs * extent // count
    return first, ceil_div((outputs + 1) * extent, count) - first


def pooling_taps(op: Pool, axis: int, extent: int) -> Taps:
    """The windows along one dimension, as a table. The product of the dimensions' weights is one over the divisor."""
    window = op.axes[axis]
    outputs = np.arange(window.outputs(extent))
    if isinstance(window, Adaptive):
        first, counts = adaptive_windows(extent, window.count)
        return Taps.runs(first, counts, 1 / counts)
    start = outputs * window.stride - window.padding
    skipped = -(np.minimum(start, 0) // window.dilation)
    counts = np.maximum(np.minimum(window.taps, -((start - extent) // window.dilation)) - skipped, 0)
    divisors = np.maximum(counts, 1)
    if isinstance(op, AvgPool) and op.divisor is not None:
        divisors = np.full(len(outputs), op.divisor if axis == 0 else 1)
    elif isinstance(op, AvgPool) and op.count_include_pad:  # but not what ceil_mode adds beyond the padding
        divisors = np.minimum(window.taps, extent + window.padding - start)
    return Taps.runs(start + skipped * window.dilation, counts, 1 / divisors, window.dilation)


def _step(op: Upsample, axis: int, extent: Size) -> Any:
    """From one output to the next, in the input."""
    scale = op.scales[axis]
    return 1 / scale if scale is not None and (is_open(scale) or scale) else extent / op.size[axis]


def _nearest(op: Upsample, axis: int, extent: Size) -> Blend:
    """ATen rounds the position to float32 before it takes the floor, and that decides which input is nearest."""
    step = Expr("to_float64" if op.exact_step else "to_float32", _step(op, axis, extent))

    def position(output: Expr) -> Expr:
        place = (output + 0.5 * (op.mode == "nearest-exact")) * step
        if op.centred:
            place = (place - 0.5).to(DType.float32).maximum(0) + 0.5
        return place.to(DType.float32).floor()

    return Blend.picking(op.size[axis], position)


def _interpolated(op: Upsample, axis: int, extent: Size) -> Blend:
    """Taps of weight zero stay, so that an infinity turns into NaN where it does in ATen."""
    size, is_linear = op.size[axis], op.mode == "linear"

    def rule(output: Expr, tap: Expr) -> tuple[Expr, Expr]:
        if op.align_corners:
            centre = output * ((extent - 1) / maximum(size - 1, 1))
        else:
            centre = (output + 0.5) * _step(op, axis, extent) - 0.5
        centre, offset = (centre.maximum(0), tap) if is_linear else (centre, tap - 1)
        left = centre.floor().minimum(extent - 1)
        distance = ((centre - left).clamp(0, 1) - offset).abs()
        if not is_linear:
            return left + offset, (distance <= 1).where(cubic_near(distance, _CUBIC), cubic_far(distance, _CUBIC))
        stays = Expr("eq", size, extent)
        return stays.where(output, left + offset), 1 - stays.where(tap, distance)

    return Blend.of(size, 2 if is_linear else 4, rule)


def blend_of(op: Upsample | EdgePad, axis: int, extent: Size) -> Blend:
    """What each output reads along one spatial dimension of this extent."""
    if isinstance(op, EdgePad):
        return edge_blend(op.mode, extent, *op.padding[axis])
    if op.blends:
        return op.blends[axis]
    return (_nearest if op.mode.startswith("nearest") else _interpolated)(op, axis, extent)


def resampling_taps(op: Upsample | EdgePad, axis: int, extent: int) -> Taps:
    positions, weights = blend_of(op, axis, extent).tabulated(extent)
    read = positions >= 0
    return Taps(np.concatenate(([0], read.sum(1).cumsum()), dtype=np.int64), positions[read], weights[read])

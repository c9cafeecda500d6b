"""Pooling, upsampling and edge padding along one dimension, as tables of the inputs that each output reads."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stridewise.engines.arrays import ceil_div
from stridewise.ir.ops import Adaptive, AvgPool, EdgePad, Pool, Upsample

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

    @staticmethod
    def uniform(positions: np.ndarray, weights: np.ndarray) -> "Taps":
        """From two matrices with a row for each output."""
        starts = np.arange(len(positions) + 1, dtype=np.int64) * positions.shape[1]
        return Taps(starts, positions.astype(np.int64).ravel(), weights.astype(np.float64).ravel())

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


def _picked(positions: np.ndarray) -> Taps:
    return Taps.uniform(positions[:, None], np.ones((len(positions), 1)))


def _padding_taps(op: EdgePad, axis: int, extent: int) -> Taps:
    before, after = op.padding[axis]
    positions = np.arange(-before, extent + after)
    if op.mode == "reflect":
        return _picked(extent - 1 - abs(extent - 1 - abs(positions)))
    if op.mode == "replicate":
        return _picked(positions.clip(0, extent - 1))
    first, count = max(-before, 0), extent + min(before, 0) + min(after, 0)  # it wraps round what cropping leaves
    return _picked(((positions - first) % max(count, 1) + first).clip(0, extent - 1))


def _nearest_taps(op: Upsample, axis: int, extent: int) -> Taps:
    """ATen rounds the position to float32 before it takes the floor, and that decides which input is nearest."""
    size, scale = op.size[axis], op.scales[axis]
    step = np.array(1 / scale if scale else extent / size, np.float64 if op.exact_step else np.float32)
    positions = (np.arange(size) + 0.5 * (op.mode == "nearest-exact")) * step.astype(np.float64)
    if op.centred:
        positions = (positions - 0.5).astype(np.float32).clip(0).astype(np.float64) + 0.5
    return _picked(np.minimum(positions.astype(np.float32).astype(np.int64), extent - 1))


def _blending_taps(op: Upsample, axis: int, extent: int) -> Taps:
    """Taps of weight zero stay, so that an infinity turns into NaN where it does in ATen."""
    size, scale = op.size[axis], op.scales[axis]
    outputs = np.arange(size)
    if op.align_corners:
        centres = outputs * ((extent - 1) / max(size - 1, 1))
    else:
        centres = (outputs + 0.5) * (1 / scale if scale else extent / size) - 0.5
    if op.mode == "linear" and size == extent:
        return Taps.uniform(np.stack([outputs, outputs], 1), np.tile([1.0, 0.0], (size, 1)))
    centres = centres.clip(0) if op.mode == "linear" else centres
    left = np.minimum(np.floor(centres), extent - 1)
    offsets = np.arange(2) if op.mode == "linear" else np.arange(-1, 3)
    distance = abs((centres - left).clip(0, 1)[:, None] - offsets)
    near = ((_CUBIC + 2) * distance - (_CUBIC + 3)) * distance**2 + 1
    far = _CUBIC * (((distance - 5) * distance + 8) * distance - 4)
    weights = 1 - distance if op.mode == "linear" else np.where(distance <= 1, near, far)
    return Taps.uniform((left[:, None] + offsets).clip(0, extent - 1), weights)


def resampling_taps(op: Upsample | EdgePad, axis: int, extent: int) -> Taps:
    """What each output reads along one spatial dimension of this extent."""
    if isinstance(op, EdgePad):
        return _padding_taps(op, axis, extent)
    if op.blends:
        positions, weights = op.blends[axis].positions, op.blends[axis].weights
        read = positions >= 0
        return Taps(np.concatenate(([0], read.sum(1).cumsum()), dtype=np.int64), positions[read], weights[read])
    return (_nearest_taps if op.mode.startswith("nearest") else _blending_taps)(op, axis, extent)

"""Upsampling and edge padding, as tables for the separable kernels; and shuffles, as one copy."""

import numpy as np

from stridewise.engines.cpu.builder import Builder, CpuEngine
from stridewise.engines.cpu.elementwise.pointwise import add_copy
from stridewise.engines.cpu.resample.separable import Taps, add_windows, check_result_fits
from stridewise.engines.registry import register
from stridewise.ir.ops import Permute, Reshape
from stridewise.ir.ops.resample import EdgePad, Regroup, Upsample

_CUBIC = -0.75  # the free parameter of Keys' kernel, as in ATen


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
    return (_nearest_taps if op.mode.startswith("nearest") else _blending_taps)(op, axis, extent)


@register
class ResampleEngine(CpuEngine):
    name = "cpu.resample"
    ops = (Upsample, EdgePad)

    def add_launches(self, b: Builder) -> None:
        op, x = b.problem.anchor, b.inputs[0]
        assert isinstance(op, Upsample | EdgePad)
        check_result_fits(b)
        add_windows(b, x, [resampling_taps(op, axis, extent) for axis, extent in enumerate(x.shape[2:])])


@register
class RegroupEngine(CpuEngine):
    name = "cpu.regroup"
    ops = (Regroup,)

    def add_launches(self, b: Builder) -> None:
        op = b.problem.op
        assert isinstance(op, Regroup)
        source = b.inputs[0].viewed(Reshape(op.sizes)).viewed(Permute(op.order))
        add_copy(b, source, b.outputs[0].viewed(Reshape(source.shape)))

"""One form for convolution, transposed convolution and the linear layer.

Each is one or more correlations, y[o] = sum over taps t and channels of x[origin + o * step + t * gap] * w[t], where x
is zero outside its extent. A transposed convolution of stride s is s of them per dimension, one for each residue of the
output position, with a subset of the taps and a negative gap. A linear layer has one tap.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from stridewise.codegen import Address, Fixed, Int
from stridewise.engines.arrays import Array, ceil_div
from stridewise.engines.cpu.builder import Builder
from stridewise.engines.procedure import Ref, Table
from stridewise.engines.protocol import Problem
from stridewise.ir.ops import Conv, ConvDgrad, Linear, Op
from stridewise.ir.types import FLOATS
from stridewise.layout import Layout
from stridewise.layout.symbolic import is_open, known, maximum, pinned

PRODUCTS = (Conv, ConvDgrad, Linear)


class Sweep(NamedTuple):
    """One spatial dimension of a correlation. Its output o is the result's position first + o * spacing."""

    outputs: int
    extent: int  # of x
    taps: int
    origin: int = 0
    step: int = 1
    gap: int = 1
    first: int = 0
    spacing: int = 1
    first_tap: int = 0  # its tap t is the weight's first_tap + t * tap_spacing
    tap_spacing: int = 1

    @property
    def margins(self) -> tuple[int, int]:
        """How far it reads before the start of x and after the end."""
        reach = (max(self.taps, 1) - 1) * self.gap
        last = self.origin + (self.outputs - 1) * self.step + max(reach, 0)
        return maximum(-self.origin - min(reach, 0), 0), maximum(last + 1 - self.extent, 0)

    @property
    def is_padded(self) -> bool:
        return not all(known(margin == 0) for margin in self.margins)

    @property
    def inside_share(self) -> float:
        """How many of its reads fall within x, and not in the padding."""
        inside = 0
        for tap in range(self.taps):
            start = self.origin + tap * self.gap
            first, last = max(-(start // self.step), 0), min((self.extent - 1 - start) // self.step, self.outputs - 1)
            inside += max(last + 1 - first, 0)
        return inside / (self.taps * self.outputs) if self.taps else 1.0


class Form(NamedTuple):
    """The sizes of a problem: `groups` times, `inputs` channels to `outputs` channels."""

    batch: int
    groups: int
    inputs: int
    outputs: int
    parts: list[tuple[Sweep, ...]]
    channel: int  # which dimension of the result the channels are
    space: tuple[int, ...]  # the result's other sizes, but for the batch

    def rows(self, sweeps: Sequence[Sweep]) -> int:
        return self.batch * math.prod(sweep.outputs for sweep in sweeps)


def tap_count(sweeps: Sequence[Sweep]) -> int:
    return math.prod(sweep.taps for sweep in sweeps)


def _residues(size: int, extent: int, taps: int, stride: int, pad: int, dilation: int) -> Iterator[Sweep]:
    common, pad = math.gcd(stride, dilation), pinned(pad)
    for first in range(stride if is_open(size) else min(stride, size)):
        used = [tap for tap in range(taps) if (first + pad - tap * dilation) % stride == 0]
        start = used[0] if used else 0
        origin, outputs = (first + pad - start * dilation) // stride, ceil_div(size - first, stride)
        yield Sweep(outputs, extent, len(used), origin, 1, -dilation // common, first, stride, start, stride // common)


def form_of(problem: Problem) -> Form:
    op, x, w, y = problem.anchor, problem.inputs[0].shape, pinned(problem.inputs[1].shape), problem.outputs[0].shape
    if isinstance(op, Linear):
        space = x[:-1] or (1,)
        return Form(1, 1, w[1], w[0], [tuple(Sweep(size, size, 1) for size in space)], len(y) - 1, space)
    assert isinstance(op, Conv | ConvDgrad)
    axes = list(zip(y[2:], x[2:], w[2:], op.stride, (before for before, _ in op.padding), op.dilation, strict=True))
    if isinstance(op, ConvDgrad):
        parts = list(itertools.product(*(_residues(*axis) for axis in axes)))
        return Form(x[0], op.groups, w[0] // op.groups, w[1], parts, 1, y[2:])
    sweeps = tuple(Sweep(size, extent, taps, -pad, stride, gap) for size, extent, taps, stride, pad, gap in axes)
    return Form(x[0], op.groups, w[1], w[0] // op.groups, [sweeps], 1, y[2:])


def channels_second(array: Array) -> Array:
    """A linear layer's [..., channels] as [1, channels, ...]."""
    return array.at(
        0, (1, array.shape[-1], *(array.shape[:-1] or (1,))), (0, array.strides[-1], *(array.strides[:-1] or (0,)))
    )


def operands(b: Builder, form: Form) -> tuple[Array, Array, Array | None]:
    """x as [batch, channels, *space], w as [groups, outputs, inputs, *taps], and the bias."""
    op, (x, w, *bias) = b.problem.anchor, b.inputs[: b.problem.arity]
    major, minor, *taps = w.strides
    shape = (form.groups, form.outputs, form.inputs)
    if isinstance(op, Linear):
        x = channels_second(x)
        w = w.at(0, (*shape, *[1] * len(form.parts[0])), (0, major, minor, *[0] * len(form.parts[0])))
    elif isinstance(op, ConvDgrad):
        w = w.at(0, (*shape, *w.shape[2:]), (major * form.inputs, minor, major, *taps))
    else:
        w = w.at(0, (*shape, *w.shape[2:]), (major * form.outputs, major, minor, *taps))
    return x, w, bias[0] if bias and not _has_zero_point(op) else None


def _has_zero_point(op: Op) -> bool:
    return isinstance(op, Conv | Linear) and op.zero_point


def zero_point(b: Builder) -> Array | None:
    """The number that stands for zero in an x of 8 bits, as a tensor with no dimensions; None for floats."""
    x = b.inputs[0]
    if _has_zero_point(b.problem.anchor):
        return b.inputs[2]
    return None if x.dtype in FLOATS else Array(Ref(Table(np.zeros(1, np.int8))), Layout((), ()), x.dtype, True)


def taps_of(w: Array, sweeps: Sequence[Sweep]) -> Array:
    """The taps of w that one correlation uses."""
    pairs = list(zip(sweeps, w.strides[3:], strict=True))
    offset = sum(sweep.first_tap * stride for sweep, stride in pairs)
    strides = (*w.strides[:3], *(sweep.tap_spacing * stride for sweep, stride in pairs))
    return w.at(offset, (*w.shape[:3], *(sweep.taps for sweep in sweeps)), strides)


class WalkAxis(NamedTuple):
    """A sweep as a kernel's argument, with the strides of x and of the result's rows."""

    outputs: Int
    extent: Int
    taps: Int
    origin: Int
    step: Int
    gap: Int
    x_stride: Int
    row_stride: Int


class Walk(NamedTuple):
    """How a kernel finds each output's taps in x, and its place among the result's rows."""

    x: Address
    x_sample: Int
    row_sample: Int
    row_first: Int
    axes: tuple[WalkAxis, ...]


def walk_of(x: Array, sweeps: Sequence[Sweep], form: Form) -> Walk:
    sizes, first, axes = form.space, 0, []
    for axis, s in enumerate(sweeps):
        rows = math.prod(sizes[axis + 1 :])
        first += s.first * rows
        axes.append(
            WalkAxis(s.outputs, s.extent, s.taps, s.origin, s.step, s.gap, x.strides[2 + axis], s.spacing * rows)
        )
    return Walk(x.ref, x.strides[0], math.prod(sizes), first, tuple(axes))


def with_fixed_steps(walk: Walk) -> Walk:
    """With the strides along the last dimension compiled in, so that a run of pixels shares one address."""
    *outer, last = walk.axes
    return walk._replace(axes=(*outer, last._replace(x_stride=Fixed(last.x_stride), row_stride=Fixed(last.row_stride))))

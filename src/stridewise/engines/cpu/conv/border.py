"""Padding adds nothing, even under a weight that is not finite. A kernel that multiplies its zeros gives NaN there.

So a last launch computes the border of such a filter's results again. With finite weights it returns at once.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stridewise import layout
from stridewise.codegen import F64, Address, Int, Kernel, Pointer, Type, Value
from stridewise.engines.arrays import TYPES, Array, broadcast_strides, ceil_div
from stridewise.engines.cpu import loops
from stridewise.engines.cpu.builder import Builder
from stridewise.engines.cpu.elementwise.epilogue import biased_epilogue
from stridewise.engines.cpu.formulas import evaluate
from stridewise.engines.cpu.product.form import Walk, form_of, operands, taps_of, walk_of
from stridewise.engines.protocol import Problem
from stridewise.ir.formula import Formula
from stridewise.ir.ops import Conv, ConvDgrad
from stridewise.ir.types import FLOATS, DType
from stridewise.layout.symbolic import known

_SCANNED = 1 << 16  # weights in an item
_CHAINS = 4


class ScanArguments(NamedTuple):
    weights: Address
    size: Int
    found: Address


@dataclass(frozen=True)
class Scan:
    """An item finds NaN if any of a run of weights is not finite, and otherwise 0."""

    element: Type

    def emit(self, k: Kernel) -> None:
        a = k.read(ScanArguments)
        lanes, start = _CHAINS * k.target.lanes(self.element), k.item * _SCANNED
        stop, found = k.min(start + _SCANNED, a.size), k.constant(0, self.element.computed)
        whole = stop - (stop - start) % lanes
        for first, last, step in ((start, whole, lanes), (whole, stop, 1)):
            total = k.var(found.splat(step))
            with k.loop(first, last, step) as at:
                total.value = k.fma((a.weights.cast(self.element) + at).load(step), 0.0, total.value)
            found = total.value.sum()
        (a.found.cast(F64) + k.item).store(found)


class BorderArguments(NamedTuple):
    found: Address
    scans: Int
    walk: Walk
    x_channel: Int
    w: Address
    w_strides: tuple[Int, ...]  # of a group, a panel, an output within it, an input, and the taps
    width: Int  # of a panel
    batch: Int
    groups: Int
    outputs: Int
    inputs: Int
    arrays: tuple[Address, ...]  # the epilogue's
    strides: tuple[tuple[Int, ...], ...]  # for each dimension of the result, each array's


@dataclass(frozen=True)
class Border:
    """There is one item, and it takes one number at a time."""

    element: Type
    weight: Type
    compute: Type
    types: tuple[Type, ...]  # of the formula's arguments after the first, then of its results
    formula: Formula

    def emit(self, k: Kernel) -> None:
        a = k.read(BorderArguments)
        found = k.var(k.constant(0, F64))
        with k.loop(a.scans) as scan:
            found.value += (a.found.cast(F64) + scan).load()
        with k.when(found.value.is_nan()), k.loop(a.groups * a.outputs) as channel:
            group, output = k.unravel(channel, [a.outputs])
            place = zip((group, *k.unravel(output, [a.width])), a.w_strides, strict=False)
            w = a.w.cast(self.weight) + sum(at * stride for at, stride in place)
            spoilt = self._sum(k, a, w, lambda tap: (True, lambda c: k.constant(0, F64))).is_nan()
            with k.when(spoilt), k.loop(math.prod((axis.outputs for axis in a.walk.axes), start=a.batch)) as index:
                sample, *pixel = k.unravel(index, [axis.outputs for axis in list(a.walk.axes)])
                self._mend(k, a, w, group, [sample, channel, *pixel])

    def _sum(
        self,
        k: Kernel,
        a: BorderArguments,
        w: Pointer,
        under: Callable[[Sequence[Value]], tuple[Value | bool, Callable[[Value], Value]]],
    ) -> Value:
        """Over one filter. `under(tap)` says whether the tap counts, and gives what multiplies each input's weight."""
        total, (step, *strides) = k.var(k.constant(0, F64)), list(a.w_strides)[3:]
        with contextlib.ExitStack() as nest:
            tap = [nest.enter_context(k.loop(axis.taps)) for axis in a.walk.axes]
            counts, factor = under(tap)
            w += sum(at * stride for at, stride in zip(tap, strides, strict=True))
            with k.when(~total.value.is_nan() & counts), k.loop(a.inputs) as c:
                total.value += (w + c * step).load().to(F64) * factor(c)
        return total.value

    def _mend(self, k: Kernel, a: BorderArguments, w: Pointer, group: Value, position: Sequence[Value]) -> None:
        sample, _, *pixel = position
        image = a.walk.x.cast(self.element) + sample * a.walk.x_sample + group * a.inputs * a.x_channel

        def under(tap: Sequence[Value | int]) -> tuple[Value, Callable[[Value], Value]]:
            x, inside = image, k.constant(0, F64).eq(0)
            for axis, output, offset in zip(a.walk.axes, pixel, tap, strict=True):
                at = output * axis.step + axis.origin + offset * axis.gap
                x, inside = x + at * axis.x_stride, inside & at.within(axis.extent)
            return inside, lambda c: (x + c * a.x_channel).load().to(F64)

        with k.when(~(under([0] * len(pixel))[0] & under([axis.taps - 1 for axis in a.walk.axes])[0])):
            pointers = [array.cast(element) for array, element in zip(a.arrays, self.types, strict=True)]
            for dim, coordinate in enumerate(position):
                pointers = loops.moved(pointers, list(a.strides[dim]), coordinate)
            arity = self.formula.arity - 1
            values = [self._sum(k, a, w, under).to(self.compute), *(pointer.load() for pointer in pointers[:arity])]
            results = evaluate(k, self.formula, self.compute, values, 1)
            for pointer, result in zip(pointers[arity:], results, strict=True):
                pointer.store(result)


def _may_read_padding(problem: Problem) -> bool:
    """At any size of x, so that all sizes share what is made ahead."""
    op = problem.anchor
    if isinstance(op, ConvDgrad):
        return max(problem.inputs[1].shape[2:]) > 1 or max(op.stride) > 1
    return isinstance(op, Conv) and not all(known(before + after == 0) for before, after in op.padding)


def scanned(b: Builder, packed: Array, dtype: DType) -> Array:
    """Numbers whose sum is NaN if any weight in the dense `packed` is not finite, and otherwise 0."""
    size, constant = packed.layout.numel * packed.dtype.size // dtype.size, b.inputs[1].constant
    found = b.temp(layout.contiguous((ceil_div(size, _SCANNED),)), DType.float64, constant)
    b.launch(Scan(TYPES[dtype]), ScanArguments(packed.ref, size, found.ref), found.shape[0], ahead=constant)
    return found


def add_scan(b: Builder, packed: Array, dtype: DType) -> Array | None:
    """`scanned`, unless the padding could meet no weight."""
    is_needed = b.inputs[0].dtype in FLOATS and packed.layout.numel and _may_read_padding(b.problem)
    return scanned(b, packed, dtype) if is_needed else None


def add_border(b: Builder, part: int, packed: Array, dtype: DType, width: int | None = None) -> None:
    """For one part of the problem's form, whose weights the dense `packed` holds in that dtype.

    With `width` it is `packing.panels` of that width, and the weights themselves need not be kept.
    """
    form = form_of(b.problem)
    (x, w, bias), sweeps = operands(b, form), form.parts[part]
    if (found := add_scan(b, packed, dtype)) is None:
        return
    w = taps_of(w, sweeps)
    strides = (w.strides[0], 0, *w.strides[1:])
    if width:
        shape = (form.groups, ceil_div(form.outputs, width), *w.shape[3:], form.inputs, width)
        group, panel, *taps, step, _ = layout.contiguous(shape).strides
        w, strides = packed, (group, panel, 1, step, *taps)
    op, others, outputs = biased_epilogue(b, 1, bias)
    arrays, starts, steps = (*others, *outputs), [], []
    for array in arrays:
        sample, channel, *space = broadcast_strides(array, outputs[0].shape)
        starts.append(array.ref.moved(sum(s.first * n for s, n in zip(sweeps, space, strict=True)) * array.dtype.size))
        steps.append((sample, channel, *(s.spacing * n for s, n in zip(sweeps, space, strict=True))))
    arguments = BorderArguments(
        *(found.ref, found.shape[0], walk_of(x, sweeps, form), x.strides[1], w.ref, strides, width or form.outputs),
        *(form.batch, form.groups, form.outputs, form.inputs, tuple(starts), tuple(zip(*steps, strict=True))),
    )
    kernel = Border(x.type, w.type, TYPES[op.compute], tuple(array.type for array in arrays), op.formula)
    b.defer(lambda: b.launch(kernel, arguments, 1), last=True)

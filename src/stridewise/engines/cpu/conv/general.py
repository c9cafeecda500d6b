"""Any convolution or linear layer with no workspace at all: it reads every tensor where it lies, at any strides."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stridewise.codegen import F64, I32, Address, Index, Int, Kernel, Pointer, Type, Value
from stridewise.engines.arrays import TYPES, broadcast_strides, ceil_div
from stridewise.engines.cpu import loops
from stridewise.engines.cpu.builder import Builder, CpuEngine, candidate
from stridewise.engines.cpu.elementwise.epilogue import biased_epilogue
from stridewise.engines.cpu.formulas import evaluate
from stridewise.engines.cpu.product.form import (
    PRODUCTS,
    Walk,
    channels_second,
    form_of,
    operands,
    tap_count,
    taps_of,
    walk_of,
    zero_point,
)
from stridewise.engines.cpu.product.long_sums import bound_of
from stridewise.engines.protocol import Candidate, Problem
from stridewise.engines.registry import register
from stridewise.ir.formula import Formula
from stridewise.ir.ops import Linear

_PIXELS = 4


class GeneralArguments(NamedTuple):
    walk: Walk
    x_channel: Int
    zero: Address | None  # the zero point
    w: Address
    w_group: Int
    w_output: Int
    w_input: Int
    w_taps: tuple[Int, ...]
    groups: Int
    columns: Int
    depth: Int
    arrays: tuple[Address, ...]  # the epilogue's
    strides: tuple[tuple[Int, ...], ...]  # for each dimension of the result, each array's


@dataclass(frozen=True)
class General:
    """An item is a few neighbouring pixels times one vector of output channels, whose weights are gathered."""

    element: Type
    weight: Type
    accumulator: Type
    lanes: int
    rank: int
    compute: Type
    types: tuple[Type, ...]  # of the formula's arguments after the first, then of its results
    formula: Formula

    def emit(self, k: Kernel) -> None:
        a = k.read(GeneralArguments)
        *sizes, width = (a.walk.axes[axis].outputs for axis in range(self.rank))
        columns = a.columns
        sample, group, block, *outer, part = k.unravel(
            k.item, [a.groups, ceil_div(columns, self.lanes), *sizes, ceil_div(width, _PIXELS)]
        )
        column = k.min(block * self.lanes, columns - self.lanes)
        pixels = [k.min(part * _PIXELS + r, width - 1) for r in range(_PIXELS)]
        accumulator = self.accumulator
        zero = None if (given := a.zero) is None else given.cast(self.element).load().to(accumulator)
        sums = [k.var(k.constant(0, accumulator, self.lanes)) for _ in pixels]

        def walk(x: Pointer, w: Pointer, axis: int) -> None:
            with k.loop(a.walk.axes[axis].taps) as tap:
                extent, stride, weights = (
                    a.walk.axes[axis].extent,
                    a.walk.axes[axis].x_stride,
                    w + tap * a.w_taps[axis],
                )
                shift = a.walk.axes[axis].origin + tap * a.walk.axes[axis].gap
                at = [position * a.walk.axes[axis].step + shift for position in (outer[axis : axis + 1] or pixels)]
                if axis < self.rank - 1:
                    with k.when(at[0].within(extent)):
                        walk(x + at[0] * stride, weights, axis + 1)
                    return
                sources = [(x + k.select(p.within(extent), p, 0) * stride, p.within(extent)) for p in at]
                with k.loop(k.select(extent > 0, a.depth, 0)) as c:
                    weight = (weights + c * a.w_input).load(self.lanes, a.w_output).to(accumulator)
                    for total, (source, inside) in zip(sums, sources, strict=True):
                        pixel = (source + c * a.x_channel).load().to(accumulator)
                        added = k.fma(pixel if zero is None else pixel - zero, weight, total.value)
                        total.value = k.select(inside, added, total.value)

        image = a.walk.x.cast(self.element) + sample * a.walk.x_sample + group * a.depth * a.x_channel
        walk(image, a.w.cast(self.weight) + group * a.w_group + column * a.w_output, 0)
        waiting = k.stack(self.compute, _PIXELS * self.lanes)
        for r, total in enumerate(sums):
            (waiting + r * self.lanes).store(total.value.to(self.compute))
        with k.loop(k.min(_PIXELS, width - part * _PIXELS)) as r:
            self._finish(
                k,
                a,
                (waiting + r * self.lanes).load(self.lanes),
                [sample, group * columns + column, *outer, part * _PIXELS + r],
            )

    def _finish(self, k: Kernel, a: GeneralArguments, value: Value, position: Sequence[Index]) -> None:
        arity = self.formula.arity - 1
        pointers = [array.cast(element) for array, element in zip(a.arrays, self.types, strict=True)]
        for dim, coordinate in enumerate(position):
            pointers = loops.moved(pointers, list(a.strides[dim]), coordinate)
        places = list(zip(pointers, a.strides[1], strict=True))
        values = [value, *(pointer.load(self.lanes, stride) for pointer, stride in places[:arity])]
        for (pointer, stride), result in zip(
            places[arity:], evaluate(k, self.formula, self.compute, values, self.lanes), strict=True
        ):
            pointer.store(result, stride)


def add_general(b: Builder) -> None:
    form = form_of(b.problem)
    (x, w, bias), zero = operands(b, form), zero_point(b)
    op, others, outputs = biased_epilogue(b, form.channel, bias)
    shape = outputs[0].shape
    arrays = [array.at(0, shape, broadcast_strides(array, shape)) for array in (*others, *outputs)]
    if isinstance(b.problem.anchor, Linear):
        arrays = list(map(channels_second, arrays))
    lanes = loops.fitting_lanes(form.outputs, min(b.target.lanes(TYPES[op.compute]), 8))
    for sweeps in form.parts:
        taps = taps_of(w, sweeps)
        starts, steps = [], []
        for array in arrays:
            spatial = list(zip(sweeps, array.strides[2:], strict=True))
            starts.append(array.ref.moved(sum(sweep.first * stride for sweep, stride in spatial) * array.dtype.size))
            steps.append((*array.strides[:2], *(sweep.spacing * stride for sweep, stride in spatial)))
        weights = (taps.ref, *taps.strides[:3], taps.strides[3:])
        sizes, strides = (form.groups, form.outputs, form.inputs), tuple(zip(*steps, strict=True))
        pixels = (walk_of(x, sweeps, form), x.strides[1], zero and zero.ref)
        arguments = GeneralArguments._make((*pixels, *weights, *sizes, tuple(starts), strides))
        lines = (
            form.batch * form.groups * ceil_div(form.outputs, lanes) * math.prod(sweep.outputs for sweep in sweeps[:-1])
        )
        total = I32 if zero else F64 if bound_of(tap_count(sweeps) * form.inputs, x.dtype) else x.type.computed
        types = tuple(array.type for array in arrays)
        kernel = General(x.type, w.type, total, lanes, len(sweeps), TYPES[op.compute], types, op.formula)
        b.launch(kernel, arguments, lines * ceil_div(sweeps[-1].outputs, _PIXELS))


@register
class GeneralEngine(CpuEngine):
    name = "cpu.general"
    ops = PRODUCTS

    def offer(self, problem: Problem) -> Sequence[Candidate]:
        return [candidate(problem, add_general, general=True)]

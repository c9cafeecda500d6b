"""Any weight gradient with no workspace at all: it reads every tensor where it lies, and sums in float64."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stridewise.codegen import F64, Address, Int, Kernel, Pointer, Type
from stridewise.engines.arrays import ceil_div
from stridewise.engines.cpu import loops
from stridewise.engines.cpu.builder import Builder, CpuEngine, candidate
from stridewise.engines.cpu.product.form import Walk, tap_count, walk_of
from stridewise.engines.cpu.wgrad.partial_sums import gradient_form
from stridewise.engines.protocol import Candidate, Problem
from stridewise.engines.registry import register
from stridewise.ir.ops import ConvWgrad


class GeneralGradientArguments(NamedTuple):
    walk: Walk
    x_channel: Int
    dy: Address
    dy_strides: tuple[Int, ...]
    dw: Address
    dw_strides: tuple[Int, ...]
    batch: Int
    columns: Int
    depth: Int


@dataclass(frozen=True)
class GeneralGradient:
    """An item is one tap of one input, times one vector of outputs, whose gradients are gathered."""

    element: Type
    result: Type
    lanes: int
    rank: int

    def emit(self, k: Kernel) -> None:
        a = k.read(GeneralGradientArguments)
        outputs, inputs, axes = a.columns, a.depth, range(self.rank)
        extents = [ceil_div(outputs, self.lanes), inputs, *(a.walk.axes[axis].taps for axis in axes)]
        group, block, channel, *taps = k.unravel(k.item, extents)
        output = group * outputs + k.min(block * self.lanes, outputs - self.lanes)
        total = k.var(k.constant(0, F64, self.lanes))

        def walk(x: Pointer, dy: Pointer, axis: int) -> None:
            if axis == self.rank:
                total.value = k.fma(x.load().to(F64), dy.load(self.lanes, a.dy_strides[1]).to(F64), total.value)
                return
            with k.loop(a.walk.axes[axis].outputs) as position:
                at = position * a.walk.axes[axis].step + a.walk.axes[axis].origin + taps[axis] * a.walk.axes[axis].gap
                with k.when(at.within(a.walk.axes[axis].extent)):
                    walk(x + at * a.walk.axes[axis].x_stride, dy + position * a.dy_strides[axis + 2], axis + 1)

        x = a.walk.x.cast(self.element) + (group * inputs + channel) * a.x_channel
        dy = a.dy.cast(self.element) + output * a.dy_strides[1]
        with k.loop(a.batch) as sample:
            walk(x + sample * a.walk.x_sample, dy + sample * a.dy_strides[0], 0)
        place = sum(at * a.dw_strides[dim] for dim, at in enumerate((output, channel, *taps)))
        (a.dw.cast(self.result) + place).store(total.value, a.dw_strides[0])


def add_general_wgrad(b: Builder) -> None:
    form, (x, dy), (dw,) = gradient_form(b.problem), b.inputs, b.outputs
    (sweeps,), lanes = form.parts, loops.fitting_lanes(form.outputs, 8)
    arrays = (x.strides[1], dy.ref, dy.strides, dw.ref, dw.strides)
    arguments = GeneralGradientArguments(walk_of(x, sweeps, form), *arrays, form.batch, form.outputs, form.inputs)
    items = form.groups * ceil_div(form.outputs, lanes) * form.inputs * tap_count(sweeps)
    b.launch(GeneralGradient(x.type, dw.type, lanes, len(sweeps)), arguments, items)


@register
class GeneralWeightGradientEngine(CpuEngine):
    name = "cpu.wgrad_general"
    ops = (ConvWgrad,)

    def offer(self, problem: Problem) -> Sequence[Candidate]:
        return [candidate(problem, add_general_wgrad, general=True)]

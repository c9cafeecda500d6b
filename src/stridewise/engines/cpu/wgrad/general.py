"""Any weight gradient with no workspace at all: it reads every tensor where it lies, and sums in float64."""

from collections.abc import Sequence
from dataclasses import dataclass

from stridewise.codegen import F64, Kernel, Pointer, Type
from stridewise.engines.arrays import ceil_div
from stridewise.engines.cpu import loops
from stridewise.engines.cpu.builder import Builder, CpuEngine, candidate, numbered
from stridewise.engines.cpu.product.form import sweep_arguments, tap_count
from stridewise.engines.cpu.wgrad.partial_sums import gradient_form
from stridewise.engines.protocol import Candidate, Problem
from stridewise.engines.registry import register
from stridewise.ir.ops import ConvWgrad


@dataclass(frozen=True)
class GeneralGradient:
    """An item is one tap of one input, times one vector of outputs, whose gradients are gathered."""

    element: Type
    result: Type
    lanes: int
    rank: int

    def emit(self, k: Kernel) -> None:
        outputs, inputs, axes = k.size("columns"), k.size("depth"), range(self.rank)
        extents = [ceil_div(outputs, self.lanes), inputs, *(k.size(f"taps{axis}") for axis in axes)]
        group, block, channel, *taps = k.unravel(k.item, extents)
        output = group * outputs + k.min(block * self.lanes, outputs - self.lanes)
        total = k.var(k.constant(0, F64, self.lanes))

        def walk(x: Pointer, dy: Pointer, axis: int) -> None:
            if axis == self.rank:
                total.value = k.fma(x.load().to(F64), dy.load(self.lanes, k.size("dy_stride1")).to(F64), total.value)
                return
            with k.loop(k.size(f"outputs{axis}")) as position:
                at = position * k.size(f"step{axis}") + k.size(f"origin{axis}") + taps[axis] * k.size(f"gap{axis}")
                with k.when(at.within(k.size(f"extent{axis}"))):
                    walk(x + at * k.size(f"x_stride{axis}"), dy + position * k.size(f"dy_stride{axis + 2}"), axis + 1)

        x = k.pointer("x", self.element) + (group * inputs + channel) * k.size("x_channel")
        dy = k.pointer("dy", self.element) + output * k.size("dy_stride1")
        with k.loop(k.size("batch")) as sample:
            walk(x + sample * k.size("x_sample"), dy + sample * k.size("dy_stride0"), 0)
        place = sum(at * k.size(f"dw_stride{dim}") for dim, at in enumerate((output, channel, *taps)))
        (k.pointer("dw", self.result) + place).store(total.value, k.size("dw_stride0"))


def add_general_wgrad(b: Builder) -> None:
    form, (x, dy), (dw,) = gradient_form(b.problem), b.inputs, b.outputs
    (sweeps,), lanes = form.parts, loops.fitting_lanes(form.outputs, 8)
    arguments = sweep_arguments(x, sweeps, form) | numbered("dy_stride", dy.strides) | numbered("dw_stride", dw.strides)
    arguments |= {"dy": dy.ref, "dw": dw.ref, "x_channel": x.strides[1]}
    arguments |= {"batch": form.batch, "columns": form.outputs, "depth": form.inputs}
    items = form.groups * ceil_div(form.outputs, lanes) * form.inputs * tap_count(sweeps)
    b.launch(GeneralGradient(x.type, dw.type, lanes, len(sweeps)), arguments, items)


@register
class GeneralWeightGradientEngine(CpuEngine):
    name = "cpu.wgrad_general"
    ops = (ConvWgrad,)

    def offer(self, problem: Problem) -> Sequence[Candidate]:
        return [candidate(problem, add_general_wgrad, general=True)]

"""Any convolution or linear layer with no workspace at all: it reads every tensor where it lies, at any strides."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from stridewise.codegen import I32, Index, Kernel, Pointer, Type, Value
from stridewise.engines.arrays import TYPES, broadcast_strides, ceil_div
from stridewise.engines.cpu import loops
from stridewise.engines.cpu.builder import Builder, CpuEngine, candidate, numbered
from stridewise.engines.cpu.elementwise.epilogue import biased_epilogue
from stridewise.engines.cpu.formulas import evaluate
from stridewise.engines.cpu.product.form import PRODUCTS, channels_second, form_of, operands, sweep_arguments, taps_of
from stridewise.engines.protocol import Candidate, Problem
from stridewise.engines.registry import register
from stridewise.ir.formula import Formula
from stridewise.ir.ops import Linear

_PIXELS = 4


@dataclass(frozen=True)
class General:
    """An item is a few neighbouring pixels times one vector of output channels, whose weights are gathered."""

    element: Type
    lanes: int
    rank: int
    compute: Type
    types: tuple[Type, ...]  # of the formula's arguments after the first, then of its results
    formula: Formula

    def emit(self, k: Kernel) -> None:
        *sizes, width = (k.size(f"outputs{axis}") for axis in range(self.rank))
        columns = k.size("columns")
        sample, group, block, *outer, part = k.unravel(
            k.item, [k.size("groups"), ceil_div(columns, self.lanes), *sizes, ceil_div(width, _PIXELS)]
        )
        column = k.min(block * self.lanes, columns - self.lanes)
        pixels = [k.min(part * _PIXELS + r, width - 1) for r in range(_PIXELS)]
        accumulator = self.element.computed if self.element.is_float else I32
        sums = [k.var(k.constant(0, accumulator, self.lanes)) for _ in pixels]

        def walk(x: Pointer, w: Pointer, axis: int) -> None:
            with k.loop(k.size(f"taps{axis}")) as tap:
                extent, stride, weights = (
                    k.size(f"extent{axis}"),
                    k.size(f"x_stride{axis}"),
                    w + tap * k.size(f"w_tap{axis}"),
                )
                shift = k.size(f"origin{axis}") + tap * k.size(f"gap{axis}")
                at = [position * k.size(f"step{axis}") + shift for position in (outer[axis : axis + 1] or pixels)]
                if axis < self.rank - 1:
                    with k.when(at[0].within(extent)):
                        walk(x + at[0] * stride, weights, axis + 1)
                    return
                sources = [(x + k.select(p.within(extent), p, 0) * stride, p.within(extent)) for p in at]
                with k.loop(k.select(extent > 0, k.size("depth"), 0)) as c:
                    weight = (weights + c * k.size("w_input")).load(self.lanes, k.size("w_output")).to(accumulator)
                    for total, (source, inside) in zip(sums, sources, strict=True):
                        pixel = k.select(inside, (source + c * k.size("x_channel")).load().to(accumulator), 0)
                        total.value = k.fma(pixel, weight, total.value)

        image = (
            k.pointer("x", self.element) + sample * k.size("x_sample") + group * k.size("depth") * k.size("x_channel")
        )
        walk(image, k.pointer("w", self.element) + group * k.size("w_group") + column * k.size("w_output"), 0)
        waiting = k.stack(self.compute, _PIXELS * self.lanes)
        for r, total in enumerate(sums):
            (waiting + r * self.lanes).store(total.value.to(self.compute))
        with k.loop(k.min(_PIXELS, width - part * _PIXELS)) as r:
            self._finish(
                k,
                (waiting + r * self.lanes).load(self.lanes),
                [sample, group * columns + column, *outer, part * _PIXELS + r],
            )

    def _finish(self, k: Kernel, value: Value, position: Sequence[Index]) -> None:
        count, arity = len(self.types), self.formula.arity - 1
        pointers = [k.pointer(f"array{index}", element) for index, element in enumerate(self.types)]
        for dim, coordinate in enumerate(position):
            pointers = loops.moved(pointers, loops.strides(k, f"dim{dim}", count), coordinate)
        places = list(zip(pointers, loops.strides(k, "dim1", count), strict=True))
        values = [value, *(pointer.load(self.lanes, stride) for pointer, stride in places[:arity])]
        for (pointer, stride), result in zip(
            places[arity:], evaluate(k, self.formula, self.compute, values, self.lanes), strict=True
        ):
            pointer.store(result, stride)


def add_general(b: Builder) -> None:
    form = form_of(b.problem)
    x, w, bias = operands(b, form)
    op, others, outputs = biased_epilogue(b, form.channel, bias)
    shape = outputs[0].shape
    arrays = [array.at(0, shape, broadcast_strides(array, shape)) for array in (*others, *outputs)]
    if isinstance(b.problem.anchor, Linear):
        arrays = list(map(channels_second, arrays))
    lanes = loops.fitting_lanes(form.outputs, min(b.target.lanes(TYPES[op.compute]), 8))
    for sweeps in form.parts:
        taps = taps_of(w, sweeps)
        arguments: dict[str, Any] = sweep_arguments(x, sweeps, form) | numbered("w_tap", taps.strides[3:])
        arguments |= dict(zip(("w_group", "w_output", "w_input"), taps.strides, strict=False))
        arguments |= {
            "w": taps.ref,
            "x_channel": x.strides[1],
            "groups": form.groups,
            "columns": form.outputs,
            "depth": form.inputs,
        }
        for index, array in enumerate(arrays):
            spatial = list(zip(sweeps, array.strides[2:], strict=True))
            arguments[f"array{index}"] = array.ref.moved(
                sum(sweep.first * stride for sweep, stride in spatial) * array.dtype.size
            )
            steps = (*array.strides[:2], *(sweep.spacing * stride for sweep, stride in spatial))
            arguments |= {f"dim{dim}_stride{index}": step for dim, step in enumerate(steps)}
        lines = (
            form.batch * form.groups * ceil_div(form.outputs, lanes) * math.prod(sweep.outputs for sweep in sweeps[:-1])
        )
        kernel = General(
            x.type, lanes, len(sweeps), TYPES[op.compute], tuple(array.type for array in arrays), op.formula
        )
        b.launch(kernel, arguments, lines * ceil_div(sweeps[-1].outputs, _PIXELS))


@register
class GeneralEngine(CpuEngine):
    name = "cpu.general"
    ops = PRODUCTS

    def offer(self, problem: Problem) -> Sequence[Candidate]:
        return [candidate(problem, add_general, general=True)]

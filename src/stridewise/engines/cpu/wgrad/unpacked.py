"""The weight gradient of a layer with many pixels and few weights, from operands that are read where they lie.

Each number is then used so few times that packing it would cost as much as multiplying it. Vectors lie along the
channels of the wide operand, and the narrow one's are broadcast. In a 1×1 layer either may be x. With more taps x is
the narrow one: once its padding is in memory, a filter row is one run of numbers.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stridewise import layout
from stridewise.codegen import F32, Address, Fixed, Index, Int, Kernel, Pointer, Target, Value
from stridewise.engines.arrays import Axis, ceil_div
from stridewise.engines.cpu import costs, loops
from stridewise.engines.cpu.builder import Builder, CpuEngine, even_block, target_of
from stridewise.engines.cpu.elementwise.epilogue import as_matrix
from stridewise.engines.cpu.elementwise.pointwise import with_inner_channels
from stridewise.engines.cpu.product import packing
from stridewise.engines.cpu.product.form import Form, tap_count
from stridewise.engines.cpu.product.microkernel import Arithmetic, Tile, tile_cycles
from stridewise.engines.cpu.wgrad.partial_sums import (
    UNROLL,
    gradient_candidate,
    gradient_form,
    is_pointwise,
    partial_results,
    require_floats,
    store_tile,
)
from stridewise.engines.protocol import Candidate, Declined, Problem
from stridewise.engines.registry import register
from stridewise.ir.ops import ConvWgrad
from stridewise.ir.types import DType
from stridewise.layout import Layout
from stridewise.layout.symbolic import minimum, pinned

_CHUNK = 64  # pixels
_MAX_CHUNKS = 256  # terms in one sum
_FEW_INPUTS = 32
_ITEMS = 2  # for each thread


class UnpackedArguments(NamedTuple):
    nest: loops.Nest  # the wide and the narrow operand, along all but a row of pixels
    lines: tuple[Axis, ...]  # the narrow operand, along all taps but a row of them
    steps: tuple[Int, Int]  # between pixels
    length: Int  # of a row of pixels
    chunk: Int
    units: Int
    share: Int
    partial: Address


@dataclass(frozen=True)
class UnpackedGradient:
    """An item is a run of chunks of pixels, and has a private result, [line][run][columns].

    A tile that would stick out is moved back, so until the end each has sums of its own, in scratch.
    """

    arithmetic: Arithmetic
    rows: int
    width: int
    lines: int
    run: int
    columns: int

    @property
    def tiles(self) -> int:
        return self.lines * ceil_div(self.run, self.rows) * ceil_div(self.columns, self.width)

    def emit(self, k: Kernel) -> None:
        a, sums, size = k.read(UnpackedArguments), k.scratch(F32), self.rows * self.width
        with k.loop(0, self.tiles * size, self.width) as at:
            (sums + at).store(k.constant(0, F32, self.width))
        with k.loop(k.item * a.share, k.min((k.item + 1) * a.share, a.units)) as unit:
            outer, part = k.unravel(unit, [ceil_div(a.length, a.chunk)])
            wide, narrow = loops.moved(loops.outer_pointers(k, a.nest, [F32] * 2, outer), list(a.steps), part * a.chunk)
            count = k.min(a.chunk, a.length - part * a.chunk)
            with k.loop(self.tiles) as index:
                line, row, column = self._place(k, index)
                taps = k.unravel(line, [axis.size for axis in a.lines[1:]])
                start = sum((tap * axis.strides[0] for tap, axis in zip(taps, a.lines, strict=False)), row)
                tile = self._multiply(k, a, (wide, narrow), (column, start), count, index)
                store_tile(tile, sums + index * size, self.width, add=True)
        result = a.partial.cast(F32) + k.item * (self.lines * self.run * self.columns)
        with k.loop(self.tiles) as index, k.loop(self.rows) as r:
            line, row, column = self._place(k, index)
            place = result + (line * self.run + row + r) * self.columns + column
            place.store((sums + index * size + r * self.width).load(self.width))

    def _place(self, k: Kernel, index: Index) -> tuple[Index, Index, Index]:
        """A tile's line, its first number in that line, and its first column."""
        panel, line, strip = k.unravel(index, [self.lines, ceil_div(self.run, self.rows)])
        return (
            line,
            k.min(strip * self.rows, self.run - self.rows),
            k.min(panel * self.width, self.columns - self.width),
        )

    def _multiply(
        self,
        k: Kernel,
        a: UnpackedArguments,
        chunks: tuple[Pointer, Pointer],
        offsets: tuple[Index, Index],
        count: Value,
        index: Index,
    ) -> Tile:
        """Meanwhile the tile fetches its share of the next chunk."""
        tile, whole = Tile(k, self.arithmetic, self.rows, self.width), count - count % UNROLL
        for first, stop, pixels in ((0, whole, UNROLL), (whole, count, 1)):
            with k.loop(first, stop, pixels) as pixel:
                for chunk, step in zip(chunks, a.steps, strict=True) if pixels > 1 else ():
                    pace = ceil_div(step, self.tiles)
                    for lane in range(0, pace * pixels, 64 // F32.size):
                        (chunk + count * step + (index * count + pixel) * pace + lane).prefetch(2)
                wide, narrow = (x + at + pixel * step for x, at, step in zip(chunks, offsets, a.steps, strict=True))
                tile.accumulate(lambda r, c: narrow + (c * a.steps[1] + r), wide, a.steps[0], pixels)  # noqa: B023
        return tile


def _kernel(form: Form, target: Target, rows: int, vectors: int, wide_x: bool) -> UnpackedGradient:
    *outer, last = form.parts[0]
    run, columns = (form.outputs, form.inputs) if wide_x else (form.inputs * last.taps, form.outputs)
    arithmetic = Arithmetic.of(DType.float32, target)
    return UnpackedGradient(arithmetic, rows, vectors * target.lanes(F32), tap_count(outer), run, columns)


def add_unpacked_wgrad(b: Builder, rows: int, vectors: int, wide_x: bool) -> None:
    form, (x, dy), shape = gradient_form(b.problem), b.inputs, b.outputs[0].shape
    kernel, (sweeps,) = _kernel(form, b.target, rows, vectors, wide_x), form.parts
    lines: tuple[Axis, ...] = ()
    if is_pointwise(sweeps):
        matrices = [as_matrix(b, array, 1) for array in ((x, dy) if wide_x else (dy, x))]
        nest, steps = loops.Nest(tuple(m.start for m in matrices), ()), [m.stride for m in matrices]
        length = form.rows(sweeps)
    else:
        (x, (*outer, last)), dy = packing.merged(b, x, sweeps, x.dtype), with_inner_channels(b, dy)
        axes = [Axis(s.outputs, (dy.strides[d], x.strides[d] * s.step)) for d, s in enumerate(outer, 2)]
        nest = loops.nest_of([dy, x], [Axis(form.batch, (dy.strides[0], x.strides[0])), *axes])
        length, steps = last.outputs, [dy.strides[-1], form.inputs * last.step]
        lines = tuple(Axis(s.taps, (x.strides[d] * s.gap,)) for d, s in enumerate(outer, 2))
    chunk = even_block(length, _CHUNK, UNROLL)
    units = math.prod(axis.size for axis in nest.outer) * ceil_div(length, chunk)
    share = even_block(units, minimum(_MAX_CHUNKS, ceil_div(units, _ITEMS * b.threads)))
    *by_tap, by_input, by_output = layout.contiguous((*shape[2:], shape[1], shape[0])).strides
    partial = partial_results(
        b, ceil_div(units, share), None if wide_x else Layout(shape, (by_output, by_input, *by_tap))
    )
    fixed = Fixed(pinned(steps[0])), Fixed(pinned(steps[1]))
    arguments = UnpackedArguments(nest, lines, fixed, length, chunk, units, share, partial.ref)
    b.launch(kernel, arguments, ceil_div(units, share), kernel.tiles * rows * kernel.width * F32.size)


def _cost(problem: Problem, form: Form, kernel: UnpackedGradient) -> float:
    target, (sweeps,) = target_of(problem), form.parts
    chunk = min(form.rows(sweeps) if is_pointwise(sweeps) else sweeps[-1].outputs, _CHUNK)
    cycles = form.rows(sweeps) * kernel.tiles * tile_cycles(kernel.rows, kernel.width // target.lanes(F32))
    partials = (_ITEMS * problem.threads + 2) * kernel.tiles * kernel.rows * kernel.width * F32.size
    return costs.seconds(problem, cycles * (1 + 8 / chunk), 0, partials)


@register
class UnpackedWeightGradientEngine(CpuEngine):
    name = "cpu.wgrad_unpacked"
    ops = (ConvWgrad,)

    def offer(self, problem: Problem) -> Sequence[Candidate]:
        require_floats(problem)
        form, target = gradient_form(problem), target_of(problem)
        (sweeps,), lanes = form.parts, target.lanes(F32)
        if problem.inputs[0].dtype is not DType.float32 or form.groups > 1:
            raise Declined("it needs float32, and takes no groups")
        if not is_pointwise(sweeps) and not (sweeps[-1].gap == 1 and form.inputs < _FEW_INPUTS):
            raise Declined(f"it needs a 1×1 layer, or fewer than {_FEW_INPUTS} inputs and no dilation")
        if problem.outputs[0].layout.numel * F32.size > target.l2_bytes // 4:
            raise Declined("its sums would not stay in the cache")
        offers = []
        for wide_x, vectors in itertools.product((False, True)[: 1 + is_pointwise(sweeps)], range(1, 5)):
            whole, most = _kernel(form, target, 1, vectors, wide_x), (target.registers - 1) // vectors - 1
            if vectors * lanes <= whole.columns and most >= 4:  # fewer rows would wait for the vectors, which are in L2
                rows = even_block(whole.run, min(most, 12))
                knobs = {"rows": rows, "vectors": vectors, "wide_x": wide_x}
                cost = _cost(problem, form, _kernel(form, target, rows, vectors, wide_x))
                offers.append(gradient_candidate(problem, add_unpacked_wgrad, knobs, cost=cost))
        if not offers:
            raise Declined(f"it needs at least {lanes} channels")
        return offers

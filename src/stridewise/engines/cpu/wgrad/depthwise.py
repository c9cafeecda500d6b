"""The weight gradient of a depthwise convolution: channels in the lanes, the sums of one filter row in registers."""

import contextlib
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stridewise import layout
from stridewise.codegen import Address, Fixed, Index, Int, Kernel, Pointer, Target, Type, Value, Var
from stridewise.engines.arrays import ceil_div
from stridewise.engines.cpu import costs
from stridewise.engines.cpu.builder import Builder, CpuEngine, even_block, target_of
from stridewise.engines.cpu.elementwise.epilogue import channel_blocks
from stridewise.engines.cpu.elementwise.pointwise import copied, with_inner_channels
from stridewise.engines.cpu.product import packing
from stridewise.engines.cpu.product.form import Sweep, Walk, tap_count, walk_of, with_fixed_steps
from stridewise.engines.cpu.wgrad.partial_sums import gradient_candidate, gradient_form, partial_results, require_floats
from stridewise.engines.protocol import Candidate, Declined, Problem
from stridewise.engines.registry import register
from stridewise.ir.ops import ConvWgrad
from stridewise.layout import Layout
from stridewise.layout.symbolic import greatest, minimum, space_of

_MAX_KINDS = 5  # of tile; with more, padding the input is cheaper than their code
_MAX_ROW_TAPS = 64  # a filter row is unrolled
_TERMS = 64  # tiles in a segment, and segments in a split, so that no sum grows long


class Kind(NamedTuple):
    """A tile of `pixels` outputs. Its input columns `low` to `high`, counted from its first tap, are inside x.

    If `tested`, those always are, and the others are tested at run time.
    """

    pixels: int
    low: int
    high: int
    tested: bool = False


class DepthwiseGradientArguments(NamedTuple):
    walk: Walk
    dy: Address
    dy_sample: Int
    dy_strides: tuple[Int, ...]
    partial: Address
    channels: Int
    tap_count: Int
    units: Int
    share: Int
    segments: Int
    bounds: tuple[Int, ...]
    ahead: tuple[Int, ...]  # the distances to the next row of dy and of x, if they are worth prefetching


@dataclass(frozen=True)
class DepthwiseGradient:
    """An item is a run of segments of rows of dy, and has a private result, [tap][channel].

    Tiles number `bounds[i]` up to `bounds[i + 1]` of a row are of kind `kinds[i]`. `held` taps are summed at a time.
    """

    element: Type
    pixels: int
    taps: int
    step: int
    gap: int
    held: int
    width: int
    rank: int
    kinds: tuple[Kind, ...]

    def emit(self, k: Kernel) -> None:
        a = k.read(DepthwiseGradientArguments)
        compute, channels, last = self.element.computed, a.channels, self.rank - 1
        result = a.partial.cast(compute) + k.item * a.tap_count * channels
        with k.loop(a.tap_count) as tap:
            zeros = result + tap * channels
            channel_blocks(k, channels, self.width, lambda c, lanes: (zeros + c).store(k.constant(0, compute, lanes)))
        with k.loop(k.item * a.share, k.min((k.item + 1) * a.share, a.units)) as unit:
            sample, *outer, segment = k.unravel(unit, [*(a.walk.axes[d].outputs for d in range(last)), a.segments])
            dy = a.dy.cast(self.element) + sample * a.dy_sample
            dy += sum(position * a.dy_strides[axis] for axis, position in enumerate(outer))

            def visit(x: Pointer, flat: Index, axis: int) -> None:
                if axis == last:
                    sums = result + flat * (self.taps * channels)
                    channel_blocks(
                        k, channels, self.width, lambda c, n: self._row(k, a, x + c, dy + c, sums + c, segment, n)
                    )
                    return
                with k.loop(a.walk.axes[axis].taps) as tap:
                    at = outer[axis] * a.walk.axes[axis].step + a.walk.axes[axis].origin + tap * a.walk.axes[axis].gap
                    with k.when(at.within(a.walk.axes[axis].extent)):
                        visit(x + at * a.walk.axes[axis].x_stride, flat * a.walk.axes[axis].taps + tap, axis + 1)

            origin = sample * a.walk.x_sample + a.walk.axes[last].origin * a.walk.axes[last].x_stride
            visit(a.walk.x.cast(self.element) + origin, 0, 0)

    def _row(
        self,
        k: Kernel,
        a: DepthwiseGradientArguments,
        x: Pointer,
        dy: Pointer,
        result: Pointer,
        segment: Value,
        lanes: int,
    ) -> None:
        x_step, dy_step = a.walk.axes[-1].x_stride, a.dy_strides[-1]
        for first in range(0, self.taps, self.held):
            zero = k.constant(0, self.element.computed, lanes)
            sums = {tap: k.var(zero) for tap in range(first, min(first + self.held, self.taps))}
            for index, kind in enumerate(self.kinds):
                start = k.max(segment * _TERMS, a.bounds[index])
                with k.loop(start, k.min((segment + 1) * _TERMS, a.bounds[index + 1])) as tile:
                    sources = x + tile * (self.pixels * self.step * x_step), dy + tile * (self.pixels * dy_step)
                    self._tile(k, a, *sources, tile, kind, sums, lanes)
            for tap, total in sums.items():
                place = result + tap * a.channels
                place.store(place.load(lanes) + total.value)

    def _tile(
        self,
        k: Kernel,
        a: DepthwiseGradientArguments,
        x: Pointer,
        dy: Pointer,
        tile: Value,
        kind: Kind,
        sums: dict[int, Var],
        lanes: int,
    ) -> None:
        """Each element is loaded once. The next row's are asked for meanwhile."""
        x_step, dy_step = a.walk.axes[-1].x_stride, a.dy_strides[-1]
        gradients = [(dy + pixel * dy_step).load(lanes) for pixel in range(kind.pixels)]
        if a.ahead:
            for pixel in range(kind.pixels):
                (dy + a.ahead[0] + pixel * dy_step).prefetch(2)
            for column in range(kind.pixels * self.step):
                (x + a.ahead[1] + column * x_step).prefetch(2)
        uses = sorted((p * self.step + tap * self.gap, p, tap) for p in range(kind.pixels) for tap in sums)
        for column, group in itertools.groupby(uses, key=lambda use: use[0]):
            is_inside, row = kind.low <= column <= kind.high, a.walk.axes[-1]
            if not (is_inside or kind.tested):
                continue
            at = tile * (self.pixels * self.step) + row.origin + column
            with contextlib.nullcontext() if is_inside else k.when(at.within(row.extent)):
                value = (x + column * x_step).load(lanes)
                for _, pixel, tap in group:
                    sums[tap].value = k.fma(value, gradients[pixel], sums[tap].value)


def _open_kinds(sweep: Sweep, pixels: int) -> list[tuple[int, Kind]]:
    """Whole tiles, and then a kind for each length of the last one, of which at most one has a tile."""
    (whole, rest), (before, after) = divmod(sweep.outputs, pixels), map(greatest, sweep.margins)
    firsts = {pixels: 0} | {count: whole + (rest > 0) * (rest < count) for count in range(1, pixels)}
    reach = (sweep.taps - 1) * sweep.gap - sweep.step
    return [(first, Kind(n, before, n * sweep.step + reach - after, True)) for n, first in firsts.items()]


def _kinds(sweep: Sweep, pixels: int) -> list[tuple[int, Kind]]:
    """Each kind of tile along a row, with the number of its first tile."""
    if space_of(sweep):
        return _open_kinds(sweep, pixels)
    tiles = ceil_div(sweep.outputs, pixels)
    near = max(sweep.margins) // (pixels * sweep.step) + 3  # only so many at each end can touch the padding
    kinds: list[tuple[int, Kind]] = []
    for tile in sorted({*range(min(near, tiles)), *range(max(tiles - near, 0), tiles)}):
        count, start = min(pixels, sweep.outputs - tile * pixels), sweep.origin + tile * pixels * sweep.step
        reach = (count - 1) * sweep.step + (sweep.taps - 1) * sweep.gap
        kind = Kind(count, max(-start, 0), min(reach, sweep.extent - 1 - start))
        if not kinds or kinds[-1][1] != kind:
            kinds.append((tile, kind))
    return kinds


def _tiling(target: Target, taps: int, vectors: int) -> tuple[int, int]:
    """Pixels in a tile and taps at a time: (pixels + taps + 1) * vectors registers."""
    room = target.registers // vectors - 1
    held = even_block(taps, room - 3)
    return min(room - held, 7), held


def add_depthwise_wgrad(b: Builder, vectors: int) -> None:
    form, (x, dy) = gradient_form(b.problem), b.inputs
    (sweeps,), channels, last = form.parts, dy.shape[1], len(dy.shape) - 3
    if form.outputs > 1:  # a depth multiplier: each channel of x so many times over
        shape = (form.batch, form.groups, form.outputs, *x.shape[2:])
        dense = layout.channels_last((form.batch, channels, *x.shape[2:]))
        spread = Layout(shape, (dense.strides[0], form.outputs, 1, *dense.strides[2:]))
        x = copied(b, x.at(0, shape, (*x.strides[:2], 0, *x.strides[2:])), spread)._replace(layout=dense)
    row = sweeps[-1]
    pixels, held = _tiling(b.target, row.taps, vectors)
    if not space_of(row) and len(_kinds(row, pixels)) > _MAX_KINDS:
        x = packing.padded(b, x, [*[(0, 0)] * last, row.margins], x.dtype)
        row = row._replace(origin=row.origin + row.margins[0], extent=x.shape[-1])
    x, dy, kinds = with_inner_channels(b, x), with_inner_channels(b, dy), _kinds(row, pixels)
    tiles = ceil_div(row.outputs, pixels)
    units = form.rows(sweeps[:-1]) * ceil_div(tiles, _TERMS)
    share = even_block(units, minimum(_TERMS, ceil_div(units, 4 * b.threads)))
    order = layout.contiguous((*b.outputs[0].shape[2:], channels)).strides
    partial = partial_results(b, ceil_div(units, share), Layout(b.outputs[0].shape, (1, 1, *order[:-1])))
    # Longer filters do enough arithmetic to hide the loads.
    ahead = (dy.strides[-2], x.strides[-2] * sweeps[-2].step) if last and row.taps <= 3 else ()
    arguments = DepthwiseGradientArguments(
        with_fixed_steps(walk_of(x, (*sweeps[:-1], row), form)),
        *(dy.ref, dy.strides[0], (*dy.strides[2:-1], Fixed(dy.strides[-1]))),
        *(partial.ref, Fixed(channels), tap_count(sweeps), units, share, ceil_div(tiles, _TERMS)),
        bounds=(*(tile for tile, _ in kinds), tiles),
        ahead=ahead,
    )
    width, shapes = vectors * b.target.lanes(x.type), tuple(kind for _, kind in kinds)
    kernel = DepthwiseGradient(x.type, pixels, row.taps, row.step, row.gap, held, width, last + 1, shapes)
    b.launch(kernel, arguments, ceil_div(units, share))


@register
class DepthwiseWeightGradientEngine(CpuEngine):
    name = "cpu.wgrad_depthwise"
    ops = (ConvWgrad,)

    def offer(self, problem: Problem) -> Sequence[Candidate]:
        require_floats(problem)
        form, dy = gradient_form(problem), problem.inputs[1]
        (sweeps,) = form.parts
        if form.inputs != 1 or form.groups == 1:
            raise Declined("the convolution is not depthwise")
        if sweeps[-1].taps > _MAX_ROW_TAPS:
            raise Declined(f"a filter row is longer than {_MAX_ROW_TAPS}")
        products = math.prod(dy.shape) * tap_count(sweeps) * dy.dtype.accumulator.size / target_of(problem).vector_bytes

        def cost(vectors: int) -> float:
            pixels, held = _tiling(target_of(problem), sweeps[-1].taps, vectors)
            return costs.seconds(problem, products * max(0.5, 4 / (held * vectors), 1 / held + 1 / pixels), 0)

        return [gradient_candidate(problem, add_depthwise_wgrad, {"vectors": n}, cost=cost(n)) for n in (1, 2)]

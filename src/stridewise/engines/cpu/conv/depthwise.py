"""Depthwise convolution, and groups so small that a matrix product would spend its time finding their pixels."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from stridewise import layout
from stridewise.codegen import I64, Fixed
from stridewise.engines.arrays import TYPES, Array, ceil_div
from stridewise.engines.cpu import costs, loops
from stridewise.engines.cpu.builder import Builder, CpuEngine, candidate, even_block, target_of
from stridewise.engines.cpu.conv.border import add_border
from stridewise.engines.cpu.conv.depthwise_kernel import Depthwise, DepthwiseArguments, Edge, PhaseArguments, Phases
from stridewise.engines.cpu.elementwise.channel_sums import add_totals, summing_of
from stridewise.engines.cpu.elementwise.epilogue import (
    bind_epilogue,
    with_fixed_strides,
)
from stridewise.engines.cpu.elementwise.pointwise import add_copy, add_fill, copied, with_inner_channels
from stridewise.engines.cpu.elementwise.reduce import add_reduce
from stridewise.engines.cpu.product import packing
from stridewise.engines.cpu.product.form import (
    Form,
    Sweep,
    form_of,
    operands,
    tap_count,
    taps_of,
    walk_of,
    with_fixed_steps,
    zero_point,
)
from stridewise.engines.cpu.product.long_sums import bound_of
from stridewise.engines.cpu.product.microkernel import PAIRS_DEFAULT, Arithmetic
from stridewise.engines.procedure import Ref
from stridewise.engines.protocol import Candidate, Declined, Problem
from stridewise.engines.registry import register
from stridewise.ir.ops import Conv, ConvDgrad, Permute, Pointwise, Slice
from stridewise.ir.types import FLOATS
from stridewise.layout.symbolic import (
    greatest,
    maximum,
    space_of,
)

_MAX_EDGES = 5  # kinds of tile; with more, testing the columns is cheaper than their code
_MAX_ROW_TAPS = 256  # a filter row is unrolled
_MAX_PHASES = 4  # in one kernel
_ITEM_CYCLES = 12_000
_SMALL_GROUP = 16  # channels, up to which a product's tile spends more on finding its pixels than its estimate shows


def _edges(sweep: Sweep, pixels: int) -> list[tuple[int, Edge]]:
    """Each kind of tile along a row, with the number of its first tile."""
    reach = (sweep.taps - 1) * sweep.gap
    whole = Edge(min(reach, 0), (pixels - 1) * sweep.step + max(reach, 0))
    before, after = map(greatest, sweep.margins)
    tested = [(0, Edge(whole.low + before, whole.high - after, tested=True))]
    if space_of(sweep):
        return tested
    tiles = ceil_div(sweep.outputs, pixels)
    near = max(before, after) // (pixels * sweep.step) + 3  # only so many at each end can touch the padding
    kinds: list[tuple[int, Edge]] = []
    for tile in sorted({*range(min(near, tiles)), *range(max(tiles - near, 0), tiles)}):
        start = sweep.origin + min(tile * pixels, sweep.outputs - pixels) * sweep.step
        edge = Edge(max(whole.low, -start), min(whole.high, sweep.extent - 1 - start))
        if not kinds or kinds[-1][1] != edge:
            kinds.append((tile, edge))
    return kinds if len(kinds) <= _MAX_EDGES else tested


def _repeated(b: Builder, x: Array, times: int) -> Array:
    """Each channel `times` over: a depth multiplier as an ordinary depthwise convolution."""
    batch, channels, *space = x.shape
    copy = b.temp(layout.channels_last((batch, channels * times, *space)), x.dtype, x.constant)
    shape = (batch, channels, times, *space)
    add_copy(
        b,
        x.at(0, shape, (*x.strides[:2], 0, *x.strides[2:])),
        copy.at(0, shape, (copy.strides[0], times, 1, *copy.strides[2:])),
    )
    return copy


def _in_words(b: Builder, w: Array, arithmetic: Arithmetic) -> Array:
    """[groups, outputs, 1, *taps] as [groups, outputs, 1, words of lines, taps in a line]."""
    *outer, row = w.shape[3:]
    lines, per_word = math.prod(outer), arithmetic.per_word
    shape = (*w.shape[:3], row, ceil_div(lines, per_word) * per_word)
    items = b.temp(layout.contiguous(shape), arithmetic.weight, w.constant)
    add_copy(b, w, items.at(0, w.shape, (*items.strides[:3], *layout.contiguous(outer).strides, shape[-1])))
    add_fill(b, items.viewed(Slice(4, lines, shape[-1] - lines)), 0)
    words = items._replace(layout=layout.contiguous((*shape[:-1], shape[-1] // per_word)), dtype=arithmetic.word_dtype)
    return words.viewed(Permute((0, 1, 2, 4, 3)))


def _by_turns(b: Builder, w: Array) -> Array:
    """[groups, n, n, *taps] as [channels, 1, 1, turns, *taps]. At turn t, input i is for output (i + t + 1) % n."""
    groups, size, _, *taps = w.shape
    twice = b.temp(layout.contiguous((groups, 2 * size, size, *taps)), w.dtype, w.constant)
    for start in (0, size):
        add_copy(b, w, twice.viewed(Slice(1, start, size)))
    group, output, step, *others = twice.strides
    diagonals = copied(
        b, twice.at(output, w.shape, (group, output + step, output, *others)), layout.contiguous(w.shape)
    )
    return diagonals._replace(layout=layout.contiguous((groups * size, 1, 1, size, *taps)))


def _packed(b: Builder, w: Array, lanes: int, arithmetic: Arithmetic) -> Array:
    """[groups, outputs, 1, *taps] as [vector of channels][*taps][lanes]. The last vector overlaps, as in the kernel."""
    if w.shape[2] >= max(lanes, 2):
        w = copied(b, w, layout.contiguous(w.shape))
        w = w._replace(layout=layout.contiguous((w.shape[0] * w.shape[1], 1, 1, *w.shape[2:])))
    elif w.shape[2] > 1:
        w = _by_turns(b, w)
    elif arithmetic.per_word > 1:
        w = _in_words(b, w, arithmetic)
    elif w.shape[1] > 1 and w.strides[0] != w.shape[1] * w.strides[1]:
        w = copied(b, w, layout.contiguous(w.shape))
    channels, taps, stride = w.shape[0] * w.shape[1], w.shape[3:], w.strides[1 if w.shape[1] > 1 else 0]
    packed = b.temp(layout.contiguous((ceil_div(channels, lanes), *taps, lanes)), arithmetic.word_dtype, w.constant)
    whole = channels // lanes
    for index, count, first in ((0, whole, 0), (whole, packed.shape[0] - whole, channels - lanes)):
        source = w.at(first * stride, (count, *taps, lanes), (lanes * stride, *w.strides[3:], stride))
        add_copy(b, source, packed.viewed(Slice(0, index, count)))
    return packed


def _totals(b: Builder, items: int, lanes: int) -> Ref:
    """Room for the items' sums, of which a later launch makes the mean. The last vector overlaps, as in the kernel."""
    mean, (batch, channels, *space) = b.outputs[-1], b.outputs[0].shape
    totals = b.temp(layout.contiguous((batch, items // batch, ceil_div(channels, lanes) * lanes)), mean.dtype)
    result, whole = mean.at(0, (batch, 1, channels), (mean.strides[0], 0, mean.strides[1])), channels - channels % lanes

    def add_launches() -> None:
        for start, first, count in ((0, 0, whole), (totals.shape[2] - channels % lanes, whole, channels % lanes)):
            if count:
                source, destination = totals.viewed(Slice(2, start, count)), result.viewed(Slice(2, first, count))
                add_reduce(b, "sum", Pointwise.copy(mean.dtype), [source], [destination], math.prod(space))

    b.defer(add_launches)
    return totals.ref


def add_depthwise(b: Builder, pixels: int, pairs: bool = False) -> None:
    form = form_of(b.problem)
    (x, w, bias), zero = operands(b, form), zero_point(b)
    channels, arithmetic = form.groups * form.outputs, Arithmetic.of(x.dtype, b.target, pairs)
    x = _repeated(b, x, form.outputs) if form.outputs > form.inputs else x
    epilogue, matrices = bind_epilogue(b, 1, bias)
    epilogue = replace(epilogue, flush=arithmetic.flushes)
    x = with_inner_channels(b, x)
    lanes, spans = loops.fitting_lanes(channels, b.target.lanes(arithmetic.word)), arithmetic.per_word > 1
    zeros = packing.padding(b, maximum(x.shape[-1] - 1, 0) * x.strides[-1] + channels, x.dtype, zero) if spans else None
    summing, scratch = summing_of(b, epilogue), 2 * I64.size * max(1, *(tap_count(s[:-1]) for s in form.parts))
    holds, most_taps = not space_of(form) and bool(summing or form.parts[1:]), max(map(tap_count, form.parts))
    held: list[tuple[int, Depthwise, DepthwiseArguments]] = []  # until all are known, with their items

    def add_part(sweeps: Sequence[Sweep], packed: Array, starts: Ref | None) -> None:
        row, last = sweeps[-1], len(sweeps) - 1
        count = loops.fitting(row.outputs, pixels, 4)
        kinds, tiles = _edges(row, count), ceil_div(row.outputs, count)
        block = even_block(tiles, _ITEM_CYCLES * lanes // (count * channels * (form.inputs * most_taps + 4)))
        items = form.rows(sweeps[:-1]) * ceil_div(tiles, block)
        totals = _totals(b, items, lanes) if "mean" in b.problem.neighbours else None
        words = math.prod(packed.shape[1:-1])
        arguments = DepthwiseArguments(
            walk=with_fixed_steps(walk_of(x, sweeps, form)),
            w=packed.ref,
            zeros=zeros,
            starts=starts,
            channels=Fixed(channels),
            lines=Fixed(tap_count(sweeps[:-1])) if spans or form.inputs > 1 else None,
            words=Fixed(words) if form.inputs > 1 else words,
            block=block,
            blocks=ceil_div(tiles, block),
            bounds=(*(tile for tile, _ in kinds), tiles),
            new_lines=Fixed(min(sweeps[-2].step, 2) if last else 1),
            epilogue=with_fixed_strides(matrices),
            totals=totals,
        )
        schedule = (count, row.taps, row.step, row.gap, lanes, len(sweeps), tuple(edge for _, edge in kinds))
        kernel = Depthwise(
            x.type, arithmetic, *schedule, epilogue, bound_of(tap_count(sweeps), x.dtype), form.inputs, summing
        )
        if holds:
            held.append((items, kernel, arguments))
        else:
            b.launch(kernel, arguments, items, scratch)

    for part, sweeps in enumerate(form.parts):
        packed = _packed(b, taps_of(w, sweeps), lanes, arithmetic)
        if spans:  # otherwise the kernel leaves the padding out
            add_border(b, part, packed, arithmetic.weight)
        starts = zero and packing.first_sums(b, taps_of(w, sweeps), zero, arithmetic.pixel, 1).ref
        b.in_cases(functools.partial(add_part, sweeps, packed, starts), [sweep.outputs for sweep in sweeps])
    if summing:
        slots = add_totals(b, summing, [items for items, _, _ in held])
        held = [(items, kernel, a._replace(sums=own)) for (items, kernel, a), own in zip(held, slots, strict=True)]
    for items, group in itertools.groupby(held, key=lambda phase: phase[0]):
        _, kernels, arguments = zip(*group, strict=True)
        for first in range(0, len(kernels), _MAX_PHASES):
            joined = slice(first, first + _MAX_PHASES)
            b.launch(Phases(kernels[joined]), PhaseArguments(arguments[joined]), items, scratch)


def _cost(problem: Problem, form: Form, arithmetic: Arithmetic, pixels: int) -> float:
    dtype, cycles = problem.inputs[0].dtype.accumulator, 0.0
    vectors = ceil_div(form.groups * form.outputs * dtype.size, target_of(problem).vector_bytes)
    for *outer, row in form.parts:
        count = min(pixels, row.outputs)
        tiles = ceil_div(row.outputs, count)
        loads = row.taps + min((count - 1) * row.step + row.taps, count * row.taps)
        line = max(max(count, 8) * row.taps, 1.2 * loads) / 2 + 2
        turning = count / 2 * (1 < form.inputs < target_of(problem).vector_bytes // dtype.size)
        cycles += (
            form.rows(outer)
            * vectors
            * tiles
            * (form.inputs * (ceil_div(tap_count(outer), arithmetic.per_word) * line + turning) + 2 * count + 4)
        )
    if form.inputs >= (lanes := target_of(problem).vector_bytes // dtype.size):
        cycles *= 0.7 if form.inputs <= min(_SMALL_GROUP, 2 * lanes) else 1.2
    return costs.seconds(problem, cycles, math.prod(problem.inputs[1].shape) * dtype.size)


def _takes_groups(problem: Problem, form: Form) -> bool:
    """Whether groups of floats fill a vector or vectors a group, and one accumulator can take a result's sum."""
    x, w = problem.inputs[:2]
    if x.dtype not in FLOATS or form.inputs != form.outputs or bound_of(math.prod(w.shape[1:]), x.dtype):
        return False
    lanes = target_of(problem).lanes(TYPES[x.dtype])
    return form.inputs > 0 and (lanes % form.inputs == 0 or form.inputs % lanes == 0)


@register
class DepthwiseEngine(CpuEngine):
    name = "cpu.depthwise"
    ops = (Conv, ConvDgrad)
    knob_defaults = PAIRS_DEFAULT
    takes_neighbours = ("mean", "sums")

    def offer(self, problem: Problem) -> Sequence[Candidate]:
        form = form_of(problem)
        if form.groups == 1 or not (form.inputs == 1 or _takes_groups(problem, form)):
            raise Declined("the convolution is not depthwise")
        if problem.inputs[1].shape[-1] > _MAX_ROW_TAPS:
            raise Declined(f"a filter row is longer than {_MAX_ROW_TAPS}")
        target, dtype, width = target_of(problem), problem.inputs[0].dtype, form.parts[0][-1].outputs
        choices, offers = (8, 7, 6, 4) if target.registers < 32 else (14, 8, 7, 4), []
        for pairs in Arithmetic.pair_choices(dtype, target) if form.inputs == 1 else (False,):
            arithmetic = Arithmetic.of(dtype, target, pairs)
            for pixels in dict.fromkeys(
                pixels if problem.dynamic and width < 4 else min(pixels, width) for pixels in choices
            ):
                knobs, cost = {"pixels": pixels, "pairs": pairs}, _cost(problem, form, arithmetic, pixels)
                offers.append(candidate(problem, add_depthwise, knobs, cost=cost, notes=arithmetic.notes))
        return offers

"""Depthwise convolution: channels in the lanes, a run of outputs in registers, each input loaded once a filter row.

8-bit pixels, and bfloat16 in pairs, are interleaved in registers with those below them, so that one dot product takes
a column of two or four taps.

Groups that fit a vector are as many depthwise passes as a group has channels. Between passes the sums turn by one lane
within their group, so that each meets every input of the group, and no lane multiplies a zero.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from stridewise import layout
from stridewise.codegen import I8, I16, I32, I64, Address, Fixed, Index, Int, Kernel, Pointer, Type, Value
from stridewise.engines.arrays import TYPES, Array, ceil_div
from stridewise.engines.cpu import costs, loops
from stridewise.engines.cpu.builder import Builder, CpuEngine, candidate, even_block, target_of
from stridewise.engines.cpu.conv.border import add_border
from stridewise.engines.cpu.elementwise.epilogue import (
    CHAINS,
    Epilogue,
    Matrices,
    Near,
    bind_epilogue,
    with_fixed_strides,
)
from stridewise.engines.cpu.elementwise.pointwise import add_copy, add_fill, copied, with_inner_channels
from stridewise.engines.cpu.elementwise.reduce import add_reduce
from stridewise.engines.cpu.product import packing
from stridewise.engines.cpu.product.form import (
    Form,
    Sweep,
    Walk,
    form_of,
    operands,
    tap_count,
    taps_of,
    walk_of,
    with_fixed_steps,
    zero_point,
)
from stridewise.engines.cpu.product.long_sums import Bound, Carry, bound_of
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
_ITEM_CYCLES = 12_000
_GATHERED_GROUP = 8  # for so many passes a tile's pixels are copied side by side, or they might share a few sets of L1


class Edge(NamedTuple):
    """Which input columns of a tile, counted from its first pixel's first tap, are inside x; both ends included.

    If `tested`, those always are, and the others are tested at run time.
    """

    low: int
    high: int
    tested: bool = False


class DepthwiseArguments(NamedTuple):
    walk: Walk
    w: Address
    zeros: Address  # where words span several lines: a line of padding. Else None
    starts: Address | None  # of integer sums
    channels: Int
    lines: Int  # for groups, or where words span several lines: how many the filter has, fixed. Else None
    words: Int  # of weights, for each channel
    block: Int
    blocks: Int
    bounds: tuple[Int, ...]
    new_lines: Int  # rows of x that the row before did not read
    epilogue: Matrices
    totals: Address | None  # for a mean: each item's sum of its first result, for whole vectors of channels


@dataclass(frozen=True)
class Depthwise:
    """An item is a run of tiles in one row of the result. Tiles at the borders have their own code, with no masks.

    Tiles `bounds[i]` up to `bounds[i + 1]` are of kind `edges[i]`. The last tile is moved back to end with the row.
    """

    element: Type
    arithmetic: Arithmetic
    pixels: int
    taps: int
    step: int
    gap: int
    lanes: int
    rank: int
    edges: tuple[Edge, ...]
    epilogue: Epilogue
    bound: Bound | None
    group: int = 1  # channels in a group

    def emit(self, k: Kernel) -> None:
        self.run(k, k.read(DepthwiseArguments), k.item, k.scratch(I64))

    def run(self, k: Kernel, a: DepthwiseArguments, item: Value, table: Pointer) -> None:
        last, block = self.rank - 1, a.block
        sample, *outer, part = k.unravel(item, [*(a.walk.axes[axis].outputs for axis in range(last)), a.blocks])
        lines = self._list_lines(k, a, table, a.walk.x.cast(self.element) + sample * a.walk.x_sample, outer)
        row = a.walk.row_first + sample * a.walk.row_sample
        row = sum((position * a.walk.axes[axis].row_stride for axis, position in enumerate(outer)), row)
        channels, totals = a.channels, None
        if (start := a.totals) is not None:
            totals = start.cast(self.epilogue.compute) + item * (ceil_div(channels, self.lanes) * self.lanes)
            with k.loop(0, channels, self.lanes) as start:
                (totals + start).store(k.constant(0, totals.type, self.lanes))
        for index, edge in enumerate(self.edges):
            with k.loop(k.max(part * block, a.bounds[index]), k.min((part + 1) * block, a.bounds[index + 1])) as tile:
                first = k.min(tile * self.pixels, a.walk.axes[last].outputs - self.pixels)
                left = first * self.step + a.walk.axes[last].origin
                offset = left * a.walk.axes[last].x_stride
                corner = row + first * a.walk.axes[last].row_stride
                rows = [Near(corner, r * a.walk.axes[last].row_stride) for r in range(self.pixels)]
                with k.loop(0, channels, self.lanes) as start:
                    channel = k.min(start, channels - self.lanes) if channels % self.lanes else start
                    self._prefetch(k, a, table, lines, offset, corner, start)
                    sums = self._sums(k, a, table, lines, left, channel, start, edge)
                    finish = self.epilogue.together(k, a.epilogue, channel, self.lanes)
                    size = even_block(self.pixels, CHAINS) if self.epilogue.is_heavy else 1
                    results = [finish(sums[r : r + size], rows[r : r + size]) for r in range(0, self.pixels, size)]
                    if totals:
                        self._add_up(k, results, tile * self.pixels - first, totals + start)

    def _add_up(self, k: Kernel, results: Sequence[Value], repeated: Value, total: Pointer) -> None:
        """Add a tile's pixels to a total, but for the first `repeated`, which the tile before had too."""
        lanes = self.lanes
        pixels = [y.shuffle(range(at, at + lanes)).to(total.type) for y in results for at in range(0, y.lanes, lanes)]
        pixels = [k.select(repeated <= r, pixel, 0.0) for r, pixel in enumerate(pixels)]
        total.store(total.load(lanes) + sum(pixels[1:], pixels[0]))

    def _prefetch(
        self, k: Kernel, a: DepthwiseArguments, table: Pointer, lines: Index, offset: Value, row: Value, channel: Index
    ) -> None:
        """The next tile's new pixels and its results, front to back, this vector of channels doing its share.

        A tile walks dozens of lines side by side, which the processor's own prefetchers do not follow.
        """
        ahead = a.channels + channel
        newest = [k.max(lines - line - 1, 0) for line in range(a.new_lines)]
        streams = [((table + 2 * line).load_pointer(self.element) + offset, self.step) for line in newest]
        if (spacing := a.walk.axes[-1].row_stride) > 1:  # a phase of a transposed convolution has rows that lie apart
            for start, stride in self.epilogue.streams(a.epilogue, channel):
                for r in range(self.pixels, 2 * self.pixels):
                    (start + row * stride + r * spacing * stride).prefetch(2)
        else:
            streams += [(start + row * stride, 1) for start, stride in self.epilogue.streams(a.epilogue, 0)]
        for start, step in streams:
            for lane in range(0, self.pixels * step * self.lanes, 64 // start.type.size):
                (start + ahead * (self.pixels * step) + lane).prefetch(2)

    def _list_lines(
        self, k: Kernel, a: DepthwiseArguments, table: Pointer, image: Pointer, outer: Sequence[Index]
    ) -> Index:
        """Write a pair of pointers, pixels and weights, for each filter row, and count them.

        Rows in the padding are left out, unless they share their words with others.
        """
        count, per_word = k.var(0), self.arithmetic.per_word

        def visit(source: Pointer, flat: Index, inside: Any, axis: int) -> None:
            if axis == len(outer):
                with k.when(per_word > 1 or inside):
                    (table + 2 * count.value).store_pointer(k.select(per_word == 1 or inside, source, a.zeros))
                    weights = a.w.cast(self.arithmetic.word) + flat // per_word * (self.taps * self.lanes)
                    (table + 2 * count.value + 1).store_pointer(weights)
                    count.value += 1
                return
            along = a.walk.axes[axis]
            with k.loop(along.taps) as tap:
                at = outer[axis] * along.step + along.origin + tap * along.gap
                visit(source + at * along.x_stride, flat * along.taps + tap, at.within(along.extent) & inside, axis + 1)

        visit(image, 0, True, 0)
        return count.value if per_word == 1 else a.lines

    def _words(self, sources: Sequence[Pointer]) -> Value:
        """A vector of channels from each of these places, as words."""
        arithmetic = self.arithmetic
        if arithmetic.per_word == 1:
            return sources[0].load(self.lanes).to(arithmetic.word)
        if self.element.is_float:
            return arithmetic.words([source.cast(I16).load(self.lanes) for source in sources])
        parts = [source.load(self.lanes) for source in sources]
        if arithmetic.per_word == 2:
            return parts[0].k.interleave(parts).to(I16).bitcast(I32) if len(parts) > 1 else parts[0].to(I32)
        if self.lanes == 4:  # NEON would widen a vector of 4 bytes, only to narrow it again
            lines = sources[0].k.vector([source.cast(I32).load() for source in (list(sources) * 4)[:4]])
            words = lines.bitcast(I8).shuffle(4 * line + lane for lane in range(4) for line in range(4)).bitcast(I32)
        else:
            words = arithmetic.words(parts)
        return words if self.element is TYPES[arithmetic.pixel] else words ^ 0x80808080

    def _sums(
        self,
        k: Kernel,
        a: DepthwiseArguments,
        table: Pointer,
        lines: Index,
        left: Value,
        channel: Index,
        start: Index,
        edge: Edge,
    ) -> list[Value]:
        """For the vector of channels from `channel`, whose weights are packed at `start`. Pixels start at `left`."""
        arithmetic, stride, per_word = self.arithmetic, a.walk.axes[-1].x_stride, self.arithmetic.per_word
        first_sum, padding = k.constant(0, arithmetic.total, self.lanes), None
        if (starts := a.starts) is not None:
            first_sum = (starts.cast(I32) + channel).load(self.lanes)
            padding = self._words([a.zeros.cast(self.element)] * per_word)
        sums = [k.var(first_sum) for _ in range(self.pixels)]
        carry = Carry(k, self.bound, sums)
        held = even_block(self.taps, k.target.registers - self.pixels - per_word)  # weights in registers at a time

        reads = {r * self.step + tap * self.gap for r in range(self.pixels) for tap in range(self.taps)}
        columns = sorted(column for column in reads if edge.tested or edge.low <= column <= edge.high)
        offset = left * stride

        def is_inside(column: int) -> Any:
            return edge.low <= column <= edge.high or (edge.tested and (left + column).within(a.walk.axes[-1].extent))

        def line_at(line: Index) -> Pointer:
            return (table + 2 * line).load_pointer(self.element) + offset + channel

        places = {column: column * stride for column in columns}
        if self.group >= _GATHERED_GROUP:
            gathered = k.stack(arithmetic.word, a.lines * len(columns) * self.lanes)
            with k.loop(lines) as line:
                for index, (column, place) in enumerate(places.items()):
                    with _when(k, is_inside(column)):
                        words = self._words([line_at(line) + place])
                        (gathered + (line * len(columns) + index) * self.lanes).store(words)
            places = {column: index * self.lanes for index, column in enumerate(columns)}

        def add(value: Value, uses: Sequence[tuple[int, int, int]], weights: dict[int, Value]) -> None:
            for _, r, tap in uses:
                sums[r].value = arithmetic.multiply_add(sums[r].value, value, weights[tap])

        def add_lines(line: Index, count: int, turn: Index) -> None:
            if self.group >= _GATHERED_GROUP:
                sources = [gathered + line * (len(columns) * self.lanes)]
            else:
                sources = [line_at(line + i) for i in range(count)]
            weights = (table + 2 * line + 1).load_pointer(arithmetic.word) + start * a.words
            weights += turn * (a.words // self.group * self.lanes)
            carry.expect(self.taps)
            for first in range(0, self.taps, held):
                taps = range(first, min(first + held, self.taps))
                loaded = {tap: (weights + tap * self.lanes).load(self.lanes) for tap in taps}
                uses = sorted((r * self.step + tap * self.gap, r, tap) for r in range(self.pixels) for tap in taps)
                for column, group in itertools.groupby(uses, key=lambda use: use[0]):
                    inside, users = is_inside(column), list(group)
                    if inside is not False:
                        with _when(k, inside):
                            add(self._words([source + places[column] for source in sources]), users, loaded)
                    if inside is not True and padding is not None:
                        with _when(k, inside is False or ~inside):
                            add(padding, users, loaded)

        rest = lines % per_word if isinstance(lines, int) else 0
        turned = [lane - lane % self.group + (lane + 1) % self.group for lane in range(self.lanes)]
        with k.loop(self.group) as turn:
            for total in sums:
                total.value = total.value.shuffle(turned)
            with k.loop(0, lines - rest, per_word) as line:
                add_lines(line, per_word, turn)
            if rest:
                add_lines(lines - rest, rest, turn)
        carry.finish()
        return [total.value.to(self.epilogue.compute) for total in sums]


def _when(k: Kernel, condition: Value | bool) -> Any:
    return contextlib.nullcontext() if condition is True else k.when(condition)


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
    if w.shape[2] > 1:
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

    def add_part(sweeps: Sequence[Sweep], packed: Array, starts: Ref | None) -> None:
        row, last = sweeps[-1], len(sweeps) - 1
        count = loops.fitting(row.outputs, pixels, 4)
        kinds, tiles = _edges(row, count), ceil_div(row.outputs, count)
        block = even_block(tiles, _ITEM_CYCLES * lanes // (count * channels * (form.inputs * tap_count(sweeps) + 4)))
        items = form.rows(sweeps[:-1]) * ceil_div(tiles, block)
        totals = _totals(b, items, lanes) if b.problem.neighbours else None
        arguments = DepthwiseArguments(
            walk=with_fixed_steps(walk_of(x, sweeps, form)),
            w=packed.ref,
            zeros=zeros,
            starts=starts,
            channels=Fixed(channels),
            lines=Fixed(tap_count(sweeps[:-1])) if spans or form.inputs > 1 else None,
            words=math.prod(packed.shape[1:-1]),
            block=block,
            blocks=ceil_div(tiles, block),
            bounds=(*(tile for tile, _ in kinds), tiles),
            new_lines=Fixed(min(sweeps[-2].step, 2) if last else 1),
            epilogue=with_fixed_strides(matrices),
            totals=totals,
        )
        schedule = (count, row.taps, row.step, row.gap, lanes, len(sweeps), tuple(edge for _, edge in kinds))
        kernel = Depthwise(x.type, arithmetic, *schedule, epilogue, bound_of(tap_count(sweeps), x.dtype), form.inputs)
        b.launch(kernel, arguments, items, 2 * I64.size * max(tap_count(sweeps[:-1]), 1))

    for part, sweeps in enumerate(form.parts):
        packed = _packed(b, taps_of(w, sweeps), lanes, arithmetic)
        if spans:  # otherwise the kernel leaves the padding out
            add_border(b, part, packed, arithmetic.weight)
        starts = zero and packing.first_sums(b, taps_of(w, sweeps), zero, arithmetic.pixel, 1).ref
        b.in_cases(functools.partial(add_part, sweeps, packed, starts), [sweep.outputs for sweep in sweeps])


def _cost(problem: Problem, form: Form, arithmetic: Arithmetic, pixels: int) -> float:
    dtype, cycles = problem.inputs[0].dtype.accumulator, 0.0
    vectors = ceil_div(form.groups * form.outputs * dtype.size, target_of(problem).vector_bytes)
    for *outer, row in form.parts:
        count = min(pixels, row.outputs)
        tiles = ceil_div(row.outputs, count)
        loads = row.taps + min((count - 1) * row.step + row.taps, count * row.taps)
        line = max(max(count, 8) * row.taps, 1.2 * loads) / 2 + 2
        turning = count / 2 * (form.inputs > 1)
        cycles += (
            form.rows(outer)
            * vectors
            * tiles
            * (form.inputs * (ceil_div(tap_count(outer), arithmetic.per_word) * line + turning) + 2 * count + 4)
        )
    return costs.seconds(problem, cycles, math.prod(problem.inputs[1].shape) * dtype.size)


def _can_turn(problem: Problem, form: Form) -> bool:
    """Whether whole groups of floats fill a vector, and one accumulator can take all that a result sums."""
    x, w = problem.inputs[:2]
    if x.dtype not in FLOATS or form.inputs != form.outputs or bound_of(math.prod(w.shape[1:]), x.dtype):
        return False
    return form.inputs > 0 and target_of(problem).lanes(TYPES[x.dtype]) % form.inputs == 0


@register
class DepthwiseEngine(CpuEngine):
    name = "cpu.depthwise"
    ops = (Conv, ConvDgrad)
    knob_defaults = PAIRS_DEFAULT
    takes_neighbours = ("mean",)

    def offer(self, problem: Problem) -> Sequence[Candidate]:
        form = form_of(problem)
        if form.groups == 1 or not (form.inputs == 1 or _can_turn(problem, form)):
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

"""The kernel of `depthwise`: channels in the lanes, a run of outputs in registers, each input loaded once a filter row.

8-bit pixels, and bfloat16 in pairs, are interleaved in registers with those below them, so that one dot product takes
a column of two or four taps.

Groups that fit a vector are as many depthwise passes as a group has channels. Between passes the sums turn by one lane
within their group, so that each meets every input of the group, and no lane multiplies a zero. A group of whole
vectors takes a pass for each of its inputs too, which is broadcast.
"""

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from stridewise.codegen import I8, I16, I32, I64, Address, Index, Int, Kernel, Pointer, Type, Value
from stridewise.engines.arrays import TYPES, ceil_div
from stridewise.engines.cpu.builder import even_block
from stridewise.engines.cpu.elementwise.channel_sums import Summing, Totals
from stridewise.engines.cpu.elementwise.epilogue import (
    CHAINS,
    Epilogue,
    Matrices,
    Near,
)
from stridewise.engines.cpu.product.form import (
    Walk,
)
from stridewise.engines.cpu.product.long_sums import Bound, Carry
from stridewise.engines.cpu.product.microkernel import Arithmetic

_GATHERED_GROUP = 8  # for so many passes a tile's pixels are copied side by side, or they might share a few sets of L1
_WAY_BYTES = 4096  # pixels that lie a multiple of this apart all share one set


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
    sums: Totals | None = None  # with a slot for each item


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
    summing: Summing | None = None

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
        if self.summing and (slots := a.sums) is not None:
            line, first = a.walk.axes[last], part * block * self.pixels
            own = row + first * line.row_stride, k.min(block * self.pixels, line.outputs - first), line.row_stride
            self.summing.run(k, slots, a.epilogue, item, own, (0, channels))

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
        offset, is_wide = left * stride, self.group >= max(self.lanes, 2)
        first_input, inputs = (channel // self.group * self.group, self.group) if is_wide else (channel, self.lanes)
        gathers = self.group >= _GATHERED_GROUP and not (
            is_wide and stride * self.step * self.element.size % _WAY_BYTES
        )

        def is_inside(column: int) -> Any:
            return edge.low <= column <= edge.high or (edge.tested and (left + column).within(a.walk.axes[-1].extent))

        def line_at(line: Index) -> Pointer:
            return (table + 2 * line).load_pointer(self.element) + offset + first_input

        places = {column: column * stride for column in columns}
        if gathers:
            gathered = k.stack(arithmetic.word, a.lines * len(columns) * inputs)
            with k.loop(lines) as line:
                for index, (column, place) in enumerate(places.items()):
                    with _when(k, is_inside(column)):
                        for lane in range(0, inputs, self.lanes):
                            words = self._words([line_at(line) + place + lane])
                            (gathered + (line * len(columns) + index) * inputs + lane).store(words)
            places = {column: index * inputs for index, column in enumerate(columns)}

        def add(value: Value, uses: Sequence[tuple[int, int, int]], weights: dict[int, Value]) -> None:
            for _, r, tap in uses:
                sums[r].value = arithmetic.multiply_add(sums[r].value, value, weights[tap])

        def find_lines(line: Index, count: int) -> tuple[list[Pointer], Pointer]:
            """The pixels and the weights of one word of lines."""
            sources = (
                [gathered + line * (len(columns) * inputs)] if gathers else [line_at(line + i) for i in range(count)]
            )
            return sources, (table + 2 * line + 1).load_pointer(arithmetic.word) + start * a.words

        def add_lines(sources: Sequence[Pointer], weights: Pointer, turn: Index) -> None:
            weights += turn * (a.words // self.group * self.lanes)
            carry.expect(self.taps)
            for first in range(0, self.taps, held):
                taps = range(first, min(first + held, self.taps))
                for tap in taps if is_wide else ():  # the next vector's
                    (weights + tap * self.lanes + a.words * self.lanes).prefetch()
                loaded = {tap: (weights + tap * self.lanes).load(self.lanes) for tap in taps}
                uses = sorted((r * self.step + tap * self.gap, r, tap) for r in range(self.pixels) for tap in taps)
                for column, group in itertools.groupby(uses, key=lambda use: use[0]):
                    inside, users = is_inside(column), list(group)
                    if inside is not False:
                        with _when(k, inside):
                            at = [source + places[column] for source in sources]
                            pixel = (at[0] + turn).load().to(arithmetic.word) if is_wide else self._words(at)
                            add(pixel.splat(self.lanes), users, loaded)
                    if inside is not True and padding is not None:
                        with _when(k, inside is False or ~inside):
                            add(padding, users, loaded)

        rest = lines % per_word if isinstance(lines, int) else 0
        turned = [lane - lane % self.group + (lane + 1) % self.group for lane in range(self.lanes)]
        if is_wide:
            with k.loop(lines) as line:
                found = find_lines(line, 1)
                with k.loop(self.group) as turn:
                    add_lines(*found, turn)
        else:
            with k.loop(self.group) as turn:
                for total in sums:
                    total.value = total.value.shuffle(turned)
                with k.loop(0, lines - rest, per_word) as line:
                    add_lines(*find_lines(line, per_word), turn)
                if rest:
                    add_lines(*find_lines(lines - rest, rest), turn)
        carry.finish()
        return [total.value.to(self.epilogue.compute) for total in sums]


class PhaseArguments(NamedTuple):
    phases: tuple[DepthwiseArguments, ...]


@dataclass(frozen=True)
class Phases:
    """An item is that item of each phase of a strided transposed convolution.

    Their results lie interleaved, so in a launch of its own each would pass over all that memory.
    """

    kernels: tuple[Depthwise, ...]

    def emit(self, k: Kernel) -> None:
        for kernel, a in zip(self.kernels, k.read(PhaseArguments).phases, strict=True):
            kernel.run(k, a, k.item, k.scratch(I64))


def _when(k: Kernel, condition: Value | bool) -> Any:
    return contextlib.nullcontext() if condition is True else k.when(condition)

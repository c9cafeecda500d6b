"""The kernel of `direct`: tiles of pixels times panels of weights.

The pixels are found through a table of pointers, one per pixel and tap, in which padding points at a row of zeros. So
any stride, padding and dilation cost the same, and all extents are run-time arguments.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from stridewise.codegen import I32, I64, U8, Address, Index, Int, Kernel, Pointer, Type, Value
from stridewise.engines.arrays import TYPES, ceil_div
from stridewise.engines.cpu.builder import even_block
from stridewise.engines.cpu.elementwise.channel_sums import Summing, Totals
from stridewise.engines.cpu.elementwise.epilogue import (
    CHAINS,
    Epilogue,
    Matrices,
    Near,
    Row,
    at_row,
    channel_blocks,
    whole_or_ragged,
)
from stridewise.engines.cpu.product.form import Walk
from stridewise.engines.cpu.product.microkernel import Arithmetic, Lookahead, Tile
from stridewise.engines.cpu.product.saturation import Excess
from stridewise.engines.cpu.product.staging import Stage, Staging

MOST_TILES = 32  # in a block


class Blocking(NamedTuple):
    row_count: Int
    row_block: Int
    row_blocks: Int
    strip: Int
    panel_count: Int
    panel_block: Int
    panel_blocks: Int
    sparsity: Int


class Slabs(NamedTuple):
    """How a long panel is cut: into runs of whole taps, or each tap into runs of words."""

    taps: Int
    words: Int


class Strip(NamedTuple):
    """Entries `start` to `stop` of the `size` in a block."""

    table: Pointer
    first: Value  # the block's first entry
    size: Value
    start: Value
    stop: Value
    pixels: Pointer


class Slab(NamedTuple):
    taps: tuple[Index, Index]  # its first, and the one after its last
    words: tuple[Index, Index]
    starts_panel: Any
    ends_tap: Any
    ends_panel: Any


class DirectArguments(NamedTuple):
    walk: Walk
    x_rows: Int  # between the pixels of one entry
    x_group: Int | None  # if there are groups
    tap_count: Int
    zeros: Address  # or None, if no tap lies in the padding
    panels: Address
    starts: Address | None  # of the sums
    depth: Int  # whole words in a tap
    depth_rest: Int
    short: Int  # fixed: the elements of one more word, if the channels do not fill it
    columns: Int  # in a group
    group_panels: Int | None  # if there are groups
    blocking: Blocking
    slabs: Slabs | None
    stage: Stage | None
    wanted: Address | None  # a bool for each row of the result; a tile with none is not multiplied
    epilogue: Matrices
    has_whole: bool  # is any panel not ragged?
    skips_padding: bool
    scattered: bool  # do neighbouring pixels go to rows that are apart?
    sums: Totals | None = None  # with a slot for each block of rows


@dataclass(frozen=True)
class Direct:
    """An item is a block of rows times a run of panels. It goes strip by strip, each panel over the strip's tiles.

    `rank` is the number of dimensions that the table walks; with 0 there is no table, and all rows are evenly spaced.
    An entry of the table stands for `span` evenly spaced pixels, one or a whole tile; blocks and strips count entries.
    A tile that would stick out is moved back. A group's last panel has `ragged` columns, if that is not 0.

    With `total`, a panel goes over the strip slab by slab, and each tile's sums are added to totals of that type on
    the stack. So the part of the panel that is in use stays in the cache, and long sums do not drift.
    With `staging`, a strip's pixels are first made in scratch, where there is then no table.
    With `mends`, bytes are multiplied as if the weights were narrow, and `saturation` makes the sums exact.
    """

    arithmetic: Arithmetic
    rows: int
    width: int
    ragged: int
    rank: int
    span: int
    epilogue: Epilogue
    total: Type | None = None
    staging: Staging | None = None
    mends: bool = False
    summing: Summing | None = None  # for a 1×1 layer of one group

    def emit(self, k: Kernel) -> None:
        self.run(k, k.read(DirectArguments), k.item, k.scratch(I64))

    def run(self, k: Kernel, a: DirectArguments, item: Value, table: Pointer) -> None:
        block, strip, run, entries = (
            a.blocking.row_block,
            a.blocking.strip,
            a.blocking.panel_block,
            self.rows // self.span,
        )
        part, row_part, panel_part = k.unravel(item, [a.blocking.row_blocks, a.blocking.panel_blocks])
        first = k.min(row_part * block, a.blocking.row_count - entries)
        count, first_panel = (
            k.min((row_part + 1) * block, a.blocking.row_count) - first,
            (part * a.blocking.panel_blocks + panel_part) * run,
        )
        if self.rank:
            self._fill_table(k, a, table, first, count)
        with k.loop(0, count, strip) as start:
            stop = k.min(start + strip, count)
            rows = Strip(
                table, first, count, start, stop, self._pixels(k, a, table, first, k.min(start, count - entries), stop)
            )
            with k.loop(first_panel, k.min(first_panel + run, a.blocking.panel_count)) as index:
                self._panel(k, a, rows, index)
                if self.summing and (slots := a.sums) is not None:
                    top = k.max(first + start, row_part * block)  # a last block that was moved back repeats rows
                    own, columns = (top, first + stop - top, 1), (index * self.width, (index + 1) * self.width)
                    self.summing.run(k, slots, a.epilogue, row_part, own, columns, start.eq(0))

    def _pixels(
        self, k: Kernel, a: DirectArguments, table: Pointer, first: Value, start: Value, stop: Value
    ) -> Pointer:
        """Where the block's first row is, or would be, if there is no table."""
        element = TYPES[self.arithmetic.pixel]
        if a.stage is None or self.staging is None:
            return a.walk.x.cast(element) + first * a.x_rows
        staged = table.cast(element)
        self.staging.run(k, a.stage, first + start, first + stop, staged, a.x_rows)
        return staged + (0 - start) * a.x_rows

    def _panel(self, k: Kernel, a: DirectArguments, strip: Strip, index: Value) -> None:
        table, first, count, start, stop, _ = strip
        entries, stored = self.rows // self.span, a.depth + min(a.short, 1)
        group, within = (0, index) if (panels := a.group_panels) is None else k.unravel(index, [panels])
        panel = a.panels.cast(self.arithmetic.word) + index * (a.tap_count * stored * self.width)
        column = group * a.columns + within * self.width
        row_bytes, tiles = self.width * self.arithmetic.word.size, ceil_div(stop - start, entries)
        starts = None if (sums := a.starts) is None else sums.cast(I32) + index * self.width
        totals = self.total and k.stack(self.total, MOST_TILES * self.rows * self.width)
        for columns in whole_or_ragged(k, a.columns - within * self.width, self.width, self.ragged, a.has_whole):
            with self._slabs(k, a) as slab:
                end = ((slab.taps[1] - 1) * stored + slab.words[1]) * self.width
                ahead = Lookahead(k, panel + end, row_bytes, tiles, a.blocking.sparsity)
                with k.loop(start, stop, entries) as at:
                    entry = k.min(at, count - entries)
                    taps = functools.partial(self._taps, k, a, strip, entry, group, panel, slab)
                    if excess := Excess(k, self.rows, columns) if self.mends else None:
                        with taps() as (pixels, weights):
                            excess.gather(pixels, weights, self.width, *slab.words)
                    tile = Tile(k, self.arithmetic, self.rows, columns, starts, slab.starts_panel)
                    coming = self._coming_rows(
                        k, a, self._result_rows(a, table, first, entry)[0], slab, column, columns
                    )
                    with taps() as (pixels, weights):
                        self._multiply(k, a, tile, pixels, weights, slab, ahead, coming)
                    if excess:
                        excess.add_to(tile)
                    if totals:
                        place = totals + (at - start) * (self.span * self.width)
                        tile.carry(place, self.width, slab.starts_panel, slab.ends_panel)
                    with k.when(slab.ends_panel):
                        self._finish(k, a, tile, self._result_rows(a, table, first, entry), column, columns)

    @contextmanager
    def _slabs(self, k: Kernel, a: DirectArguments) -> Iterator[Slab]:
        stored, slabs = a.depth + min(a.short, 1), a.slabs
        if slabs is None:
            yield Slab((0, a.tap_count), (0, stored), True, True, True)
            return
        with k.loop(0, a.tap_count, slabs.taps) as tap, k.loop(0, stored, slabs.words) as word:
            taps, words = (tap, k.min(tap + slabs.taps, a.tap_count)), (word, k.min(word + slabs.words, stored))
            ends_tap = words[1] >= stored
            yield Slab(taps, words, k.unify(tap + word)[0].eq(0), ends_tap, ends_tap & (taps[1] >= a.tap_count))

    def _fill_table(self, k: Kernel, a: DirectArguments, table: Pointer, first: Value, count: Value) -> None:
        """For each entry of the block: its row in the result, then a pointer for each tap."""
        element, axes, zeros = TYPES[self.arithmetic.pixel], range(self.rank), a.zeros
        *sizes, length = (a.walk.axes[axis].outputs for axis in axes)
        sizes.append(ceil_div(length, self.span))
        position = [k.var(coordinate) for coordinate in k.unravel(first, sizes)]
        slot = k.var(0)

        def fill(source: Pointer, inside: Any, axis: int) -> None:
            if axis == self.rank:
                (table + slot.value).store_pointer(k.select(inside, source, zeros))
                slot.value += 1
                return
            origin = output[axis] * a.walk.axes[axis].step + a.walk.axes[axis].origin
            with k.loop(a.walk.axes[axis].taps) as tap:
                at = origin + tap * a.walk.axes[axis].gap
                here = at.within(a.walk.axes[axis].extent) & inside if zeros is not None else inside
                fill(source + at * a.walk.axes[axis].x_stride, here, axis + 1)

        with k.loop(count):
            sample, *output = (coordinate.value for coordinate in position)
            output[-1] = k.min(output[-1] * self.span, length - self.span)
            row = a.walk.row_first + sample * a.walk.row_sample
            (table + slot.value).store(sum((output[axis] * a.walk.axes[axis].row_stride for axis in axes), row))
            slot.value += 1
            fill(a.walk.x.cast(element) + sample * a.walk.x_sample, True, 0)
            carry: Index = 1
            for coordinate, size in zip(position[:0:-1], sizes[::-1], strict=True):
                wraps = (coordinate.value + carry).eq(size)
                coordinate.value, carry = k.select(wraps, 0, coordinate.value + carry), wraps.to(I64)
            position[0].value += carry

    def _entries(self, a: DirectArguments, table: Pointer, entry: Value) -> list[Pointer]:
        return [table + (entry + index) * (a.tap_count + 1) for index in range(self.rows // self.span)]

    def _result_rows(self, a: DirectArguments, table: Pointer, first: Value, entry: Value) -> list[Row]:
        if a.scattered:
            return [place.load() for place in self._entries(a, table, entry)]
        row = self._entries(a, table, entry)[0].load() if self.rank else first + entry
        return [Near(row, r) for r in range(self.rows)]

    def _coming_rows(
        self, k: Kernel, a: DirectArguments, first: Row, slab: Slab, column: Value, columns: int
    ) -> Callable[[], None]:
        """Each call prefetches a row that the epilogue of the tile after next will read and write.

        A whole tile's lines at once would fill the processor's miss buffers, and hold up the product's own loads.
        """
        if not isinstance(first, Near):
            return lambda: None
        stop = first.row + 3 * self.rows
        row = k.var(k.select(slab.ends_panel, stop - self.rows, stop))

        def advance() -> None:
            with k.when(row.value < stop):
                for start, stride in self.epilogue.streams(a.epilogue, column):
                    for lane in range(0, columns, 64 // start.type.size):
                        (start + row.value * stride + lane).prefetch(2)
                row.value += 1

        return advance

    def _is_wanted(self, a: DirectArguments, strip: Strip, entry: Value) -> Any:
        if (wanted := a.wanted) is None:
            return True
        rows = self._result_rows(a, strip.table, strip.first, entry)
        return functools.reduce(operator.or_, (at_row(wanted.cast(U8), row, 1).load() for row in rows)).ne(0)

    def _is_needed(self, a: DirectArguments, table: Pointer, entry: Value, tap: Value) -> Any:
        """Whether any pixel of the tile has this tap outside the padding, or padding is a byte that adds to sums."""
        if not a.skips_padding:
            return True
        inside = [
            (place + 1 + tap).load_pointer(U8).address.ne(a.zeros.address) for place in self._entries(a, table, entry)
        ]
        if self.arithmetic.pixel.size == 1:
            inside.append(a.zeros.cast(U8).load().ne(0))
        return functools.reduce(operator.or_, inside)

    @contextmanager
    def _taps(
        self, k: Kernel, a: DirectArguments, strip: Strip, entry: Value, group: Index, panel: Pointer, slab: Slab
    ) -> Iterator[tuple[list[Pointer], Pointer]]:
        """A loop over the slab's taps that a tile needs: the first word of each row's pixel, and of the weights."""
        word, element = self.arithmetic.word, TYPES[self.arithmetic.pixel]
        table, stored = strip.table, a.depth + min(a.short, 1)
        channel = 0 if (step := a.x_group) is None else group * step
        is_wanted = self._is_wanted(a, strip, entry)
        with k.when(is_wanted), k.loop(*slab.taps) as tap, k.when(self._is_needed(a, table, entry, tap)):
            if self.rank:
                starts = [(place + 1 + tap).load_pointer(element) for place in self._entries(a, table, entry)]
            else:
                starts = [strip.pixels + entry * a.x_rows]
            span = range(self.rows // len(starts))
            pixels = [(start + channel + r * a.x_rows).cast(word) for start in starts for r in span]
            yield pixels, panel + tap * stored * self.width

    def _prefetch_pixels(self, k: Kernel, a: DirectArguments, first: Pointer, word: Index) -> None:
        """The next tile's, where pixels stream past weights that stay in L1. Each turn takes a quarter of its rows."""
        if k.target.slow_l3 and not (self.rank or self.staging) and self.arithmetic.unroll(k.target) == 4 <= self.rows:
            start = (first + word).cast(TYPES[self.arithmetic.pixel]) + (word >> 2 & 3) * a.x_rows
            for r in [*range(0, self.rows - 4, 4), self.rows - 4]:
                (start + (self.rows + r) * a.x_rows).prefetch()

    def _multiply(
        self,
        k: Kernel,
        a: DirectArguments,
        tile: Tile,
        pixels: Sequence[Pointer],
        weights: Pointer,
        slab: Slab,
        ahead: Lookahead,
        coming: Callable[[], None],
    ) -> None:
        """One tap."""
        word, depth, rest = self.arithmetic.word, a.depth, a.depth_rest

        # Neighbouring pixels of a few bytes share words, which LLVM would hold on to, and spill. So it would with the
        # pixels that the table gives a tile of an odd shape.
        is_odd = len(tile.offsets) > (2 if self.rows > 6 else 4) and self.rows > 2
        is_pinned = word is I32 if self.span > 1 else self.rank > 0 and is_odd

        def accumulate(start: Index, count: int) -> None:
            ahead.advance(count)
            for at, size in [(c, 1) for c in range(count)] if is_pinned else [(0, count)]:
                panel_row = weights + start * self.width + at * self.width
                tile.accumulate(lambda r, c: pixels[r] + start + (at + c), panel_row, self.width, size)  # noqa: B023
                tile.pin()

        unroll = self.arithmetic.unroll(k.target)
        with k.loop(slab.words[0], k.select(slab.ends_tap, depth - rest, slab.words[1]), unroll) as start:
            coming()
            self._prefetch_pixels(k, a, pixels[0], start)
            accumulate(start, unroll)
        with k.when(slab.ends_tap):
            accumulate(depth - rest, rest)
            if a.short:
                tile.accumulate_short(lambda r: pixels[r] + depth, weights + depth * self.width, a.short)
                tile.pin()

    def _finish(
        self, k: Kernel, a: DirectArguments, tile: Tile, rows: Sequence[Row], column: Value, columns: int
    ) -> None:
        compute = self.epilogue.compute
        if not self.epilogue.is_heavy:
            for offset in tile.offsets:
                lanes = min(tile.lanes, columns - offset)
                finish = self.epilogue.at(k, a.epilogue, column + offset, lanes)
                for r, row in enumerate(rows):
                    finish(tile[r, offset].shuffle(range(lanes)).to(compute), row)
            return
        # A long formula needs the registers, so the tile waits on the stack and goes through one vector wide.
        sums = k.stack(compute, self.rows * self.width)
        for r, offset in itertools.product(range(self.rows), tile.offsets):
            (sums + (r * self.width + offset)).store(tile[r, offset].to(compute))

        def finish_columns(offset: Index, lanes: int) -> None:
            values = [(sums + r * self.width + offset).load(lanes) for r in range(self.rows)]
            finish, size = self.epilogue.together(k, a.epilogue, column + offset, lanes), even_block(self.rows, CHAINS)
            for r in range(0, self.rows, size):
                finish(values[r : r + size], rows[r : r + size])

        channel_blocks(k, columns, tile.lanes, finish_columns)

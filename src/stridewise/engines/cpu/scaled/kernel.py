"""The kernel of `cpu.scaled`: the loops of `Direct`, where a slab is a block of channels with scales of its own."""

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stridewise.codegen import F32, F64, I32, I64, Index, Int, Kernel, Pointer, Value
from stridewise.engines.arrays import ceil_div
from stridewise.engines.cpu.attention.blocks import clear
from stridewise.engines.cpu.builder import even_block
from stridewise.engines.cpu.conv.direct_kernel import MOST_TILES, Direct, DirectArguments, Slab, Strip
from stridewise.engines.cpu.elementwise.epilogue import CHAINS, Near, Row, channel_blocks, whole_or_ragged
from stridewise.engines.cpu.product.form import Walk
from stridewise.engines.cpu.product.microkernel import Lookahead, Tile
from stridewise.engines.cpu.scaled import pixels, weights
from stridewise.engines.cpu.scaled.blocks import RUN, STEP

_Words = Callable[[int, Index], Pointer]  # finds a word of a tile's row


class ScaledArguments(NamedTuple):
    direct: DirectArguments  # on the rounded pixels
    weights: weights.Packed
    floats: Walk  # over the pixels as they were
    float_sparsity: Int  # fixed: of the `Lookahead` for those, if they are dense and staged


@dataclass(frozen=True)
class Scaled(Direct):
    """A block with no scale leaves NaN in all the totals of its row or column. Those are then computed in floats."""

    def emit(self, k: Kernel) -> None:
        self.run(k, k.read(ScaledArguments).direct, k.item, k.scratch(I64))

    def _panel(self, k: Kernel, a: DirectArguments, strip: Strip, index: Value) -> None:
        packed, column = k.read(ScaledArguments).weights, index * self.width
        blocks, totals = packed.blocks, k.stack(F32, MOST_TILES * self.rows * self.width)
        clear(k, zeros := k.stack(F32, self.rows * self.width), self.rows * self.width)
        for columns in whole_or_ragged(k, a.columns - column, self.width, self.ragged, a.has_whole):
            with k.loop(a.tap_count) as tap, k.loop(blocks.number) as block:
                sheet, size, ends_tap = index * a.tap_count + tap, blocks.size // 2, block + 1 >= blocks.number
                words = block * size, k.min((block + 1) * size, blocks.words)
                slab = Slab((tap, tap + 1), words, (block + tap).eq(0), ends_tap, ends_tap & (tap + 1 >= a.tap_count))
                panel = weights.words_of(packed, sheet, self.width)
                scales = weights.scales_of(packed, sheet, block, self.width)
                for line in range(0, columns, 64 // F32.size):
                    (scales + line).prefetch()
                lookaheads = self._lookaheads(k, strip, index, panel, words)
                with k.loop(strip.start, strip.stop, self.rows) as at:
                    entry, place = k.min(at, strip.size - self.rows), totals + (at - strip.start) * self.width
                    rows, tile = self._rows(a, strip, entry, tap), Tile(k, self.arithmetic, self.rows, columns)
                    results = self._result_rows(a, strip.table, strip.first, entry)
                    coming = self._coming_rows(k, a, results[0], slab, column, columns)
                    with k.when(self._is_wanted(a, strip, entry)), k.when(self._is_needed(a, strip.table, entry, tap)):
                        self._add_words(k, tile, rows, panel, words, lookaheads, coming)
                    scale_at = pixels.scales_at(blocks.words) + block
                    row_scales = [rows(r, scale_at).cast(F32) for r in range(self.rows)]
                    self._carry(k, tile, row_scales, scales, k.select(slab.starts_panel, zeros, place), place)
                    with k.when(slab.ends_panel):
                        self._mend(k, place, results[0], index, tile.offsets)
                        self._finish_totals(k, a, place, results, column, columns)

    def _rows(self, a: DirectArguments, strip: Strip, entry: Value, tap: Index) -> _Words:
        if self.rank:
            starts = [(place + 1 + tap).load_pointer(I32) for place in self._entries(a, strip.table, entry)]
            return lambda r, word: starts[r] + word
        first = (strip.pixels + entry * a.x_rows).cast(I32)
        return lambda r, word: first + word + r * a.x_rows // 2  # in this order, all rows share one register

    def _lookaheads(
        self, k: Kernel, strip: Strip, index: Value, panel: Pointer, words: tuple[Value, Value]
    ) -> list[Lookahead]:
        """The next slab; and this slab's share of the next strip's floats, or their rounding would wait for memory."""
        a, tiles = k.read(ScaledArguments), ceil_div(strip.stop - strip.start, self.rows)
        blocking, row_bytes = a.direct.blocking, self.width * I32.size
        found = [Lookahead(k, panel + words[1] * self.width, row_bytes, tiles, blocking.sparsity)]
        if a.float_sparsity:
            following = a.floats.x.cast(F32) + (strip.first + strip.stop) * a.weights.blocks.channels
            done = (index * a.weights.blocks.words + words[0]) * (2 * self.rows * tiles) // blocking.panel_count
            word_bytes = 2 * self.rows * F32.size
            found.append(Lookahead(k, following + done, word_bytes, blocking.panel_count, a.float_sparsity))
        return found

    def _add_words(
        self,
        k: Kernel,
        tile: Tile,
        rows: _Words,
        panel: Pointer,
        words: tuple[Index, Index],
        lookaheads: Sequence[Lookahead],
        coming: Callable[[], None],
    ) -> None:
        with k.loop(*words, STEP // 2) as word:
            coming()
            for ahead in lookaheads:
                ahead.advance(STEP // 2)
            tile.accumulate(lambda r, c: rows(r, word) + c, panel + word * self.width, self.width, STEP // 2)
            tile.pin()

    def _carry(
        self, k: Kernel, tile: Tile, row_scales: Sequence[Pointer], scales: Pointer, before: Pointer, totals: Pointer
    ) -> None:
        """totals = before + the tile's sums, as floats."""
        column_scales = {offset: (scales + offset).load(tile.lanes) for offset in tile.offsets}
        for r, row_scale in enumerate(row_scales):
            scale = row_scale.broadcast(tile.lanes)
            for offset in tile.offsets:
                sums, place = tile[r, offset].to(F32) * column_scales[offset], r * self.width + offset
                (totals + place).store(k.fma(sums, scale, (before + place).load(tile.lanes)))

    def _finish_totals(
        self, k: Kernel, a: DirectArguments, totals: Pointer, rows: Sequence[Row], column: Value, columns: int
    ) -> None:
        size = even_block(self.rows, CHAINS) if self.epilogue.is_heavy else 1

        def finish_columns(offset: Index, lanes: int) -> None:
            finish = self.epilogue.together(k, a.epilogue, column + offset, lanes)
            for top in range(0, self.rows, size):
                places = [totals + r * self.width + offset for r in range(self.rows)[top : top + size]]
                finish([place.load(lanes).to(self.epilogue.compute) for place in places], rows[top : top + size])

        channel_blocks(k, columns, k.target.lanes(F32), finish_columns)

    def _mend(self, k: Kernel, totals: Pointer, first: Row, index: Value, offsets: range) -> None:
        assert isinstance(first, Near)
        lanes, edge = offsets.step, [*offsets, *range(self.width, self.rows * self.width, self.width)]
        spoilt = functools.reduce(operator.or_, ((totals + place).load(lanes).is_nan() for place in edge))
        with k.rarely(spoilt.any()), k.loop(self.rows) as r:
            has_nan = k.var(k.constant(0, F32, RUN).is_nan())  # then NaN is right, and must not be slow

            def look(x: Pointer, _: Value, channels: Value) -> None:
                with k.loop(0, channels, RUN) as channel:
                    has_nan.value |= (x + k.min(channel, channels - RUN)).load(RUN).is_nan()

            self._each_tap(k, first.row + r, look)
            with k.when(~has_nan.value.any()), k.loop(0, offsets.stop, lanes) as offset:
                place = totals + r * self.width + offset
                wrong = place.load(lanes).is_nan()
                with k.when(wrong.any()):
                    sums = self._in_floats(k, first.row + r, index, offset, lanes)
                    place.store(k.select(wrong, sums.to(F32), place.load(lanes)))

    def _in_floats(self, k: Kernel, row: Index, index: Value, offset: Index, lanes: int) -> Value:
        a, sums = k.read(ScaledArguments), k.var(k.constant(0, F64, lanes))

        def add(x: Pointer, tap: Value, channels: Value) -> None:
            with k.loop(channels) as channel:
                w = weights.floats(k, a.weights, index * a.direct.tap_count + tap, channel, offset, self.width, lanes)
                sums.value = k.fma((x + channel).load().to(F64), w, sums.value)

        self._each_tap(k, row, add)
        return sums.value

    def _each_tap(self, k: Kernel, row: Index, use: Callable[[Pointer, Value, Value], None]) -> None:
        """`use(pixel, tap, channels)` for the window of a row of the result, without the padding."""
        a = k.read(ScaledArguments)
        axes = list(a.floats.axes)
        sample, *outputs = k.unravel(row, [axis.outputs for axis in axes])
        x, number = a.floats.x.cast(F32) + sample * a.floats.x_sample, k.constant(0, I64)
        with contextlib.ExitStack() as nest:
            for axis, output in zip(axes, outputs, strict=True):
                tap = nest.enter_context(k.loop(axis.taps))
                at = output * axis.step + axis.origin + tap * axis.gap
                nest.enter_context(k.when(at.within(axis.extent)))
                x, number = x + at * axis.x_stride, number * axis.taps + tap
            use(x, number, a.weights.blocks.channels)

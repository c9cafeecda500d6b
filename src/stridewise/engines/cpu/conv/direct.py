"""Direct convolution, 1×1 convolution and the linear layer, as one matrix product over rows of pixels.

The rows are found through a table of pointers, one per pixel and tap, in which padding points at a row of zeros. So
any stride, padding and dilation cost the same, and all extents are run-time arguments.
"""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from stridewise.codegen import I32, I64, U8, Address, Fixed, Index, Int, Kernel, Pointer, Target, Value
from stridewise.engines.arrays import Array, ceil_div
from stridewise.engines.cpu import costs
from stridewise.engines.cpu.builder import Builder, CpuEngine, candidate, even_block, target_of
from stridewise.engines.cpu.elementwise.epilogue import (
    CHAINS,
    Epilogue,
    Matrices,
    bind_epilogue,
    channel_blocks,
    matrix_strides,
    whole_or_ragged,
    with_fixed_strides,
)
from stridewise.engines.cpu.product import packing
from stridewise.engines.cpu.product.form import (
    PRODUCTS,
    Form,
    Sweep,
    Walk,
    form_of,
    operands,
    tap_count,
    taps_of,
    walk_of,
)
from stridewise.engines.cpu.product.microkernel import Arithmetic, Lookahead, Tile, tile_cycles
from stridewise.engines.procedure import Ref, Table
from stridewise.engines.protocol import Candidate, Problem
from stridewise.engines.registry import register
from stridewise.ir.ops import Slice
from stridewise.ir.types import DType

_ITEM_CYCLES = 30_000
_L1_BYTES = 32 << 10
_WORTH_SPECIALISING = 1 << 20  # FLOP; smaller problems share kernels that take their strides at run time


class Blocking(NamedTuple):
    row_count: Int
    row_block: Int
    row_blocks: Int
    strip: Int
    panel_count: Int
    panel_block: Int
    panel_blocks: Int
    sparsity: Int


class DirectArguments(NamedTuple):
    walk: Walk
    x_rows: Int  # between the pixels of one entry
    tap_count: Int
    zeros: Address
    panels: Address
    starts: Address | None  # of the sums
    depth: Int
    depth_rest: Int
    columns: Int  # in a group
    group_panels: Int | None  # if there are groups
    blocking: Blocking
    epilogue: Matrices
    has_whole: bool  # is any panel not ragged?
    zeros_needed: bool
    skips_padding: bool
    scattered: bool  # do neighbouring pixels go to rows that are apart?


@dataclass(frozen=True)
class Direct:
    """An item is a block of rows times a run of panels. It goes strip by strip, each panel over the strip's tiles.

    `rank` is the number of dimensions that the table walks; with 0 there is no table, and all rows are evenly spaced.
    An entry of the table stands for `span` evenly spaced pixels, one or a whole tile; blocks and strips count entries.
    A tile that would stick out is moved back. A group's last panel has `ragged` columns, if that is not 0.
    """

    arithmetic: Arithmetic
    rows: int
    width: int
    ragged: int
    rank: int
    span: int
    epilogue: Epilogue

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
        with (
            k.loop(0, count, strip) as start,
            k.loop(first_panel, k.min(first_panel + run, a.blocking.panel_count)) as index,
        ):
            stop = k.min(start + strip, count)
            group, within = (0, index) if (panels := a.group_panels) is None else k.unravel(index, [panels])
            size = a.tap_count * a.depth * self.width
            panel = a.panels.cast(self.arithmetic.word) + index * size
            column = group * a.columns + within * self.width
            for columns in whole_or_ragged(k, a.columns - within * self.width, self.width, self.ragged, a.has_whole):
                row_bytes = self.width * self.arithmetic.word.size
                ahead = Lookahead(k, panel + size, row_bytes, ceil_div(stop - start, entries), a.blocking.sparsity)
                with k.loop(start, stop, entries) as at:
                    entry = k.min(at, count - entries)
                    starts = None if (sums := a.starts) is None else sums.cast(I32) + index * self.width
                    tile = Tile(k, self.arithmetic, self.rows, columns, starts)
                    self._prefetch(a, self._result_rows(a, table, first, entry), column, columns)
                    self._multiply(k, a, table, tile, first, entry, group, panel, ahead)
                    self._finish(k, a, tile, self._result_rows(a, table, first, entry), column, columns)

    def _fill_table(self, k: Kernel, a: DirectArguments, table: Pointer, first: Value, count: Value) -> None:
        """For each entry of the block: its row in the result, then a pointer for each tap."""
        word, axes = self.arithmetic.word, range(self.rank)
        *sizes, length = (a.walk.axes[axis].outputs for axis in axes)
        sizes.append(ceil_div(length, self.span))
        position = [k.var(coordinate) for coordinate in k.unravel(first, sizes)]
        slot = k.var(0)

        def fill(source: Pointer, inside: Any, axis: int) -> None:
            if axis == self.rank:
                (table + slot.value).store_pointer(k.select(inside, source, a.zeros.cast(word)))
                slot.value += 1
                return
            origin = output[axis] * a.walk.axes[axis].step + a.walk.axes[axis].origin
            with k.loop(a.walk.axes[axis].taps) as tap:
                at = origin + tap * a.walk.axes[axis].gap
                here = at.within(a.walk.axes[axis].extent) & inside if a.zeros_needed else inside
                fill(source + at * a.walk.axes[axis].x_stride, here, axis + 1)

        with k.loop(count):
            sample, *output = (coordinate.value for coordinate in position)
            output[-1] = k.min(output[-1] * self.span, length - self.span)
            row = a.walk.row_first + sample * a.walk.row_sample
            (table + slot.value).store(sum((output[axis] * a.walk.axes[axis].row_stride for axis in axes), row))
            slot.value += 1
            fill(a.walk.x.cast(word) + sample * a.walk.x_sample, True, 0)
            carry: Index = 1
            for coordinate, size in zip(position[:0:-1], sizes[::-1], strict=True):
                wraps = (coordinate.value + carry).eq(size)
                coordinate.value, carry = k.select(wraps, 0, coordinate.value + carry), wraps.to(I64)
            position[0].value += carry

    def _entries(self, a: DirectArguments, table: Pointer, entry: Value) -> list[Pointer]:
        return [table + (entry + index) * (a.tap_count + 1) for index in range(self.rows // self.span)]

    def _result_rows(self, a: DirectArguments, table: Pointer, first: Value, entry: Value) -> list[Value]:
        if a.scattered:
            return [place.load() for place in self._entries(a, table, entry)]
        row = self._entries(a, table, entry)[0].load() if self.rank else first + entry
        return [row + r for r in range(self.rows)]

    def _prefetch(self, a: DirectArguments, rows: Sequence[Value], column: Value, columns: int) -> None:
        """The lines that the next tile's epilogue will read and write."""
        for start, stride in self.epilogue.streams(a.epilogue, column):
            for row, lane in itertools.product(rows, range(0, columns, 64 // start.type.size)):
                (start + (row + self.rows) * stride + lane).prefetch()

    def _is_needed(self, a: DirectArguments, table: Pointer, entry: Value, tap: Value) -> Any:
        """Whether any pixel of the tile has this tap outside the padding."""
        if not a.skips_padding:
            return True
        inside = [
            (place + 1 + tap).load_pointer(U8).address.ne(a.zeros.address) for place in self._entries(a, table, entry)
        ]
        return functools.reduce(operator.or_, inside)

    def _multiply(
        self,
        k: Kernel,
        a: DirectArguments,
        table: Pointer,
        tile: Tile,
        first: Value,
        entry: Value,
        group: Index,
        panel: Pointer,
        ahead: Lookahead,
    ) -> None:
        word, depth, rest = self.arithmetic.word, a.depth, a.depth_rest
        with k.loop(a.tap_count) as tap, k.when(self._is_needed(a, table, entry, tap)):
            if self.rank:
                starts = [(place + 1 + tap).load_pointer(word) for place in self._entries(a, table, entry)]
            else:
                starts = [a.walk.x.cast(word) + (first + entry) * a.x_rows]
            pixels = [start + group * depth + r * a.x_rows for start in starts for r in range(self.rows // len(starts))]
            weights = panel + tap * depth * self.width

            def accumulate(start: Index, count: int) -> None:
                ahead.advance(count)
                tile.accumulate(lambda r, c: pixels[r] + start + c, weights + start * self.width, self.width, count)

            with k.loop(0, depth - rest, self.arithmetic.unroll) as start:
                accumulate(start, self.arithmetic.unroll)
            accumulate(depth - rest, rest)

    def _finish(
        self, k: Kernel, a: DirectArguments, tile: Tile, rows: Sequence[Value], column: Value, columns: int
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


def _blocking(
    b: Builder, count: int, rows: int, panels: int, row_bytes: int, panel_bytes: int, tile_time: float
) -> tuple[Blocking, int]:
    """The blocks, and the number of items.

    A block of rows stays in L2 while panels stream past it; if all panels fit there too, a strip stays in L1.
    """
    threads, l2 = b.threads, b.target.l2_bytes
    weights, pixels = panels * panel_bytes, max(count * row_bytes, 1)
    # Threads that split the columns each read every pixel, and those that split the rows each read every weight.
    # A pixel counts four times: it comes from another core's cache, where a weight is prefetched.
    parts = min(threads, panels, max(round(math.sqrt(threads * weights / (4 * pixels))), 1))
    shares = ceil_div(threads, parts)
    limit = max(l2 // 2 // max(row_bytes, 1), 4 * rows)
    small = weights <= l2 // 2
    if small:
        limit = min(limit, int(_ITEM_CYCLES / (tile_time * ceil_div(panels, parts)) + 1) * rows)
    blocks = ceil_div(ceil_div(count, min(limit, 32 * rows)), shares) * shares
    block = ceil_div(ceil_div(count, blocks), rows) * rows
    per_part = ceil_div(panels, parts)
    run = (
        per_part
        if small and blocks >= 8 * shares
        else even_block(per_part, int(_ITEM_CYCLES / (tile_time * block / rows)))
    )
    runs = ceil_div(per_part, run)
    strip = even_block(block, _L1_BYTES * 3 // 8 // max(row_bytes, 1), rows) if small else block
    sparsity = 0 if small and count > 64 * rows else Lookahead.sparsity(1 if b.problem.dynamic else strip // rows)
    blocking = Blocking(count, block, ceil_div(count, block), strip, panels, run, runs, Fixed(sparsity))
    return blocking, ceil_div(panels, run * runs) * blocking.row_blocks * runs


def _merged(b: Builder, x: Array, sweeps: Sequence[Sweep], arithmetic: Arithmetic) -> tuple[Array, tuple[Sweep, ...]]:
    """With few channels, a filter row becomes one tap: its pixels are adjacent once the padding is in memory."""
    x = packing.padded(b, x, [sweep.margins for sweep in sweeps], arithmetic.pixel)
    moved = [
        s._replace(origin=s.origin + s.margins[0], extent=extent) for s, extent in zip(sweeps, x.shape[2:], strict=True)
    ]
    return x, (*moved[:-1], moved[-1]._replace(taps=1))


def _without_skipped_rows(x: Array, form: Form) -> tuple[Array, Form]:
    """Before x is transposed: a stride over one tap never reads most of its rows."""
    sweeps = list(form.parts[0])
    for axis, sweep in enumerate(sweeps[:-1]):
        if sweep.taps == 1 < sweep.step and not any(sweep.margins):
            x = x.viewed(Slice(2 + axis, sweep.origin, sweep.outputs, sweep.step))
            sweeps[axis] = sweep._replace(extent=sweep.outputs, origin=0, step=1)
    return x, form._replace(parts=[tuple(sweeps)])


def _needed_share(problem: Problem, sweeps: Sequence[Sweep]) -> float:
    """The share of the taps that tiles multiply: whole rows in the padding are skipped, where that is worth a test."""
    if problem.dynamic or problem.inputs[0].dtype is DType.int8 or problem.flops < _WORTH_SPECIALISING:
        return 1.0
    share = math.prod(sweep.inside_share for sweep in sweeps[:-1])
    return share if share < 0.96 else 1.0


def _is_dense_walk(sweep: Sweep) -> bool:
    return sweep.taps == 1 and sweep.outputs == sweep.extent and (sweep.origin, sweep.step, sweep.spacing) == (0, 1, 1)


def _walk(x: Array, sweeps: Sequence[Sweep], form: Form, rows: int, merged: bool) -> tuple[Walk, int, int]:
    """How the kernel finds its rows: the walk, with no axes if they are evenly spaced; its `span`; and their stride."""
    strides = matrix_strides(x, x.shape, 1) if all(map(_is_dense_walk, sweeps)) else None
    if strides:
        return Walk(x.ref, None, None, None, ()), 1, strides[0]
    last = sweeps[-1]
    return walk_of(x, sweeps, form), rows if merged and last.outputs >= 4 * rows else 1, last.step * x.strides[-1]


def add_direct(b: Builder, rows: int, vectors: int, merge: bool) -> None:
    form = form_of(b.problem)
    x, w, bias = operands(b, form)
    arithmetic = Arithmetic.of(x.dtype, b.target)
    word, width = arithmetic.word, vectors * b.target.lanes(arithmetic.word)
    if len(form.parts) == 1 and x.strides[1] != 1:
        x, form = _without_skipped_rows(x, form)
    if not merge:
        x = packing.pixel_words(b, x, form.groups, arithmetic)
    words = packing.weight_words(b, w, arithmetic)
    epilogue, matrices = bind_epilogue(b, form.channel, bias)
    special = b.problem.flops >= _WORTH_SPECIALISING or b.problem.dynamic
    unsigned = arithmetic.pixel is DType.uint8
    zeros = Table(np.full(x.shape[1] * word.size + 1, packing.UNSIGNED_ZERO * unsigned, np.uint8))
    group_panels = ceil_div(form.outputs, width)
    matrices = with_fixed_strides(matrices) if special else matrices
    for sweeps in form.parts:
        panels = packing.panels(b, taps_of(words, sweeps), width, arithmetic.word_dtype)
        starts = packing.unsigned_starts(b, taps_of(w, sweeps), width).ref if unsigned else None
        depth = words.shape[2] * (sweeps[-1].taps if merge else 1)
        if merge:
            x, sweeps = _merged(b, x, sweeps, arithmetic)
        taps, height = tap_count(sweeps), min(rows, form.rows(sweeps))
        walk, span, x_rows = _walk(x, sweeps, form, height, merge)
        rank, padded = len(walk.axes), any(any(sweep.margins) for sweep in sweeps)
        entries = form.rows(sweeps[:-1]) * ceil_div(sweeps[-1].outputs, span)
        touched = span * depth * math.prod(min(sweep.taps, sweep.step) for sweep in sweeps) * word.size
        tile_time, panel_bytes = (taps * depth + 8) * tile_cycles(height, vectors), taps * depth * width * word.size
        blocking, items = _blocking(
            b, entries, height // span, form.groups * group_panels, touched, panel_bytes, tile_time
        )
        arguments = DirectArguments(
            walk=walk,
            x_rows=Fixed(0) if rank and span == 1 else Fixed(x_rows) if special else x_rows,
            tap_count=taps if rank else Fixed(1),
            zeros=Ref(zeros),
            panels=panels.ref,
            starts=starts,
            depth=Fixed(depth) if special and depth < 32 else depth,
            depth_rest=Fixed(depth % arithmetic.unroll),
            columns=form.outputs,
            group_panels=group_panels if form.groups > 1 else None,
            blocking=blocking,
            epilogue=matrices,
            has_whole=form.outputs >= width,
            zeros_needed=padded,
            skips_padding=padded and _needed_share(b.problem, sweeps) < 1,
            scattered=rank > 0 and len(form.parts) > 1,
        )
        kernel = Direct(arithmetic, height, width, form.outputs % width, rank, span, epilogue)
        b.launch(kernel, arguments, items, blocking.row_block * (taps + 1) * I64.size if rank else 0)


def _tiles(target: Target, form: Form, arithmetic: Arithmetic, lanes: int) -> list[tuple[int, int]]:
    """The target's tiles, narrowed to the columns that there are; and short ones for very few rows."""
    needed, count = ceil_div(form.outputs, lanes), max(map(form.rows, form.parts))
    tiles = [(rows, min(vectors, needed)) for rows, vectors in target.tiles]
    tiles += [(8, 1)] if needed == 1 or (needed % 2 and needed < 6) else []
    tiles += [(count, vectors) for vectors in {tiles[0][1], min(needed, 2 * tiles[0][1])}] if count <= 2 else []
    return [tile for tile in dict.fromkeys(tiles) if arithmetic.registers(*tile) <= target.registers]


def _cost(
    problem: Problem, form: Form, arithmetic: Arithmetic, lanes: int, rows: int, vectors: int, merge: bool
) -> float:
    depth, cycles, weights = ceil_div(form.inputs, arithmetic.per_word), 0.0, 0
    whole, rest = divmod(ceil_div(form.outputs, lanes), vectors)
    per_word = whole * tile_cycles(rows, vectors) + (tile_cycles(rows, rest) if rest else 0)
    for sweeps in form.parts:
        taps, count = tap_count(sweeps), form.rows(sweeps)
        runs = taps // sweeps[-1].taps if merge else taps
        # Where shapes change, the tile must not follow them, or each would bring new kernels.
        tiles = count / rows + 0.5 if problem.dynamic else ceil_div(count, rows)
        needed = taps if merge else taps * _needed_share(problem, sweeps)
        cycles += form.groups * tiles * per_word * (needed * depth + runs + 4) + 3 * count * runs
        weights += form.groups * form.outputs * taps * depth * arithmetic.word.size
    x = problem.inputs[0]
    copied = merge or x.layout.strides[form.channel] != 1
    return costs.seconds(problem, cycles, weights, copied * x.layout.numel * arithmetic.pixel.size)


@register
class DirectEngine(CpuEngine):
    name = "cpu.direct"
    ops = PRODUCTS

    def offer(self, problem: Problem) -> Sequence[Candidate]:
        form, target = form_of(problem), target_of(problem)
        arithmetic = Arithmetic.of(problem.inputs[0].dtype, target)
        lanes, last = target.lanes(arithmetic.word), form.parts[0][-1]
        mergeable = (
            len(form.parts) == form.groups == arithmetic.per_word == 1
            and last.gap == 1 < last.taps
            and form.inputs < 32
        )
        return [
            candidate(
                problem,
                add_direct,
                {"rows": rows, "vectors": vectors, "merge": merge},
                cost=_cost(problem, form, arithmetic, lanes, rows, vectors, merge),
            )
            for merge in (False, True)[: 1 + mergeable]
            for rows, vectors in _tiles(target, form, arithmetic, lanes)
        ]

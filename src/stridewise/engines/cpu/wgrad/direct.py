"""The weight gradient of any convolution, and of the linear layer, as one matrix product over pixels.

Both operands are packed, a chunk of pixels at a time: their own rows are often a power of two apart, and would all fall
into the same cache sets. Packing also resolves stride, padding and dilation, and widens half types or pairs the pixels.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stridewise.codegen import I64, Address, Index, Int, Kernel, Pointer, Type, Value
from stridewise.engines.arrays import ceil_div
from stridewise.engines.cpu import costs
from stridewise.engines.cpu.builder import Builder, CpuEngine, even_block, target_of
from stridewise.engines.cpu.elementwise.epilogue import Rows, as_matrix, matrix_strides
from stridewise.engines.cpu.elementwise.pointwise import with_inner_channels
from stridewise.engines.cpu.product import packing
from stridewise.engines.cpu.product.form import Form, Walk, tap_count, walk_of
from stridewise.engines.cpu.product.microkernel import PAIRS_DEFAULT, Arithmetic, Tile
from stridewise.engines.cpu.wgrad.partial_sums import (
    STRIP,
    UNROLL,
    Multiplier,
    gradient_candidate,
    gradient_form,
    is_pointwise,
    partial_results,
    require_floats,
    store_tile,
)
from stridewise.engines.protocol import Candidate, Problem
from stridewise.engines.registry import register
from stridewise.ir.ops import ConvWgrad
from stridewise.layout.symbolic import is_open, maximum, minimum, typical

_CHUNK = 128  # words of pixels: a strip and a panel then share L1
_BLOCK = 192, 256  # outputs and columns: their sums and packed chunks then share L2
_MAX_CHUNKS = 256  # terms in one sum
_SPLIT_PIXELS = 64  # a private result costs about as much as so many pixels
_SKEW = 16  # words between strips, panels and rows of sums, to spread them over the cache sets


def _runs(k: Kernel, first: Index, stop: Index, total: Index, width: int, rest: int, body: Callable[..., None]) -> None:
    """`body(run, lanes)` for runs `first` to `stop` of `total` words. The last has `rest`, unless that is 0."""
    whole = total // width
    with k.loop(first, k.min(stop, whole) if rest else stop) as run:
        body(run, width)
    if rest:
        with k.when(stop > whole):
            body(whole, rest)


def _copy_run(arithmetic: Arithmetic, sources: Sequence[Pointer], destination: Pointer, lanes: int, width: int) -> None:
    """A source for each part of a word.

    A short run is filled up with its last word: stale memory could hold denormal numbers, which are slow.
    """
    words = arithmetic.words([(s if len(sources) == 1 else s.cast(arithmetic.bits)).load(lanes) for s in sources])
    destination.store(words.shuffle(min(lane, lanes - 1) for lane in range(width)))


class GradientArguments(NamedTuple):
    walk: Walk
    x_rows: Int  # where the walk has no axes
    dy: Rows
    partial: Address
    zeros: Address
    tap_count: Int
    groups: Int
    outputs: Int
    inputs: Int
    depth: Int
    pixels: Int
    share: Int
    chunk: Int
    panel_count: Int
    strip_block: Int
    strip_blocks: Int
    panel_block: Int
    panel_blocks: Int
    sum_stride: Int  # this and the rest lay out the scratch
    dy_offset: Int
    x_offset: Int


@dataclass(frozen=True)
class WeightGradient:
    """An item is one split of the pixels, for a block of strips of outputs times a block of panels of (tap, input).

    `rank` is the number of dimensions in which pixels are located; with 0 the rows of x are evenly spaced.
    A group's last strip has `output_rest` outputs, and a tap's last panel `input_rest` inputs, if those are not 0.
    """

    element: Type
    multiplier: Multiplier
    output_rest: int
    input_rest: int
    rank: int

    def emit(self, k: Kernel) -> None:
        a = k.read(GradientArguments)
        arithmetic, width = self.multiplier.arithmetic, self.multiplier.width
        word, per_word = arithmetic.word, arithmetic.per_word
        chunk, stride, outputs = a.chunk, a.sum_stride, a.outputs
        split, group, down, across = k.unravel(k.item, [a.groups, a.strip_blocks, a.panel_blocks])
        first_strip, first_panel = down * a.strip_block, across * a.panel_block
        strips = k.min(a.strip_block, ceil_div(outputs, STRIP) - first_strip)
        panels = k.min(a.panel_block, a.panel_count - first_panel)
        sums, packed_dy, packed_x = (
            k.scratch(arithmetic.total),
            k.scratch(word) + a.dy_offset,
            k.scratch(word) + a.x_offset,
        )
        strip_size, panel_size = chunk // per_word * STRIP + _SKEW, chunk // per_word * width + _SKEW
        dy = a.dy.start.cast(self.element) + group * outputs
        x = a.walk.x.cast(self.element) + group * a.inputs
        begin = split * a.share
        end = k.min(begin + a.share, a.pixels)
        columns, rows = a.depth * a.tap_count, k.min(strips * STRIP, outputs - first_strip * STRIP)
        result = (
            a.partial.cast(arithmetic.total) + ((split * a.groups + group) * outputs + first_strip * STRIP) * columns
        )

        with k.loop(begin, end, chunk) as start:
            count = k.min(chunk, end - start)
            depth = ceil_div(count, UNROLL * per_word) * UNROLL
            self._pack_dy(k, a, dy + start * a.dy.stride, count, first_strip, strips, packed_dy, strip_size)
            self._pack_x(k, a, x, start, count, first_panel, panels, packed_x, panel_size)
            with k.loop(ceil_div(count, per_word), depth) as pixel:
                for packed, runs, size, lanes in (
                    (packed_dy, strips, strip_size, STRIP),
                    (packed_x, panels, panel_size, width),
                ):
                    with k.loop(runs) as run:
                        (packed + run * size + pixel * lanes).store(k.constant(0, word, lanes))
            tiles, stop = strips * panels * len(self.multiplier.heights), start + chunk
            streams = [(dy + first_strip * STRIP, a.dy.stride, strips * STRIP)]
            streams += [] if self.rank else [(x + first_panel * width, a.x_rows, panels * width)]
            next_chunk = _lookahead(k, streams, stop, k.min(stop + chunk, end), tiles)
            written = [(result + first_panel * width, columns, panels * width)]
            own_result = _lookahead(k, written, 0, k.select(stop < end, 0, rows), tiles)
            with k.loop(panels) as panel, k.loop(strips) as strip:

                def finish(tile: Tile, row: Index) -> None:
                    for add, applies in ((False, start.eq(begin)), (True, start.ne(begin))):
                        with k.when(applies):
                            store_tile(tile, sums + (strip * STRIP + row) * stride + panel * width, stride, add)
                    next_chunk()
                    own_result()

                left = outputs - (first_strip + strip) * STRIP
                self.multiplier.multiply(
                    k, packed_dy + strip * strip_size, packed_x + panel * panel_size, depth, left, finish
                )

        with k.loop(rows) as row:

            def write(tap: Index, first: Index, stop: Index, place: Index) -> None:
                line, source = result + row * columns + tap * a.depth, sums + row * stride + place * width
                self._panels(
                    k, a, first, stop, lambda run, n: (line + run * width).store((source + run * width).load(n))
                )

            self._taps(k, a, first_panel, panels, write)

    def _panels(self, k: Kernel, a: GradientArguments, first: Index, stop: Index, body: Callable[..., None]) -> None:
        _runs(k, first, stop, a.depth, self.multiplier.width, self.input_rest, body)

    def _taps(self, k: Kernel, a: GradientArguments, first: Value, count: Value, body: Callable[..., None]) -> None:
        """`body(tap, first, stop, place)` for each tap in the block: its panel p is the block's number place + p."""
        if not self.rank:
            body(0, first, first + count, -first)
            return
        per_tap = ceil_div(a.depth, self.multiplier.width)
        with k.loop(first // per_tap, ceil_div(first + count, per_tap)) as tap:
            place = tap * per_tap - first
            body(tap, k.max(-place, 0), k.min(count - place, per_tap), place)

    def _sources(
        self, k: Kernel, a: GradientArguments, index: Value, count: Value, find: Callable[[Value], Pointer]
    ) -> list[Pointer]:
        """The pixels in that word of the chunk. One beyond the last is zero."""
        per_word = self.multiplier.arithmetic.per_word
        first, *others = (index * per_word + part for part in range(per_word))
        return [find(first), *(k.select(pixel < count, find(k.min(pixel, count - 1)), a.zeros) for pixel in others)]

    def _pack_dy(
        self,
        k: Kernel,
        a: GradientArguments,
        dy: Pointer,
        count: Value,
        first: Value,
        strips: Value,
        packed: Pointer,
        size: Value,
    ) -> None:
        arithmetic = self.multiplier.arithmetic
        with k.loop(ceil_div(count, arithmetic.per_word)) as index:
            sources = self._sources(k, a, index, count, lambda pixel: dy + pixel * a.dy.stride)

            def copy(strip: Index, lanes: int) -> None:
                destination = packed + index * STRIP + (strip - first) * size
                _copy_run(arithmetic, [source + strip * STRIP for source in sources], destination, lanes, STRIP)

            _runs(k, first, first + strips, a.outputs, STRIP, self.output_rest, copy)

    def _pack_x(
        self,
        k: Kernel,
        a: GradientArguments,
        x: Pointer,
        start: Value,
        count: Value,
        first: Value,
        panels: Value,
        packed: Pointer,
        size: Value,
    ) -> None:
        arithmetic, width, axes = self.multiplier.arithmetic, self.multiplier.width, range(self.rank)
        table = self._locate(k, a, start, count) if self.rank else None

        def pack(tap: Index, first: Index, stop: Index, place: Index) -> None:
            taps = k.unravel(tap, [a.walk.axes[axis].taps for axis in axes[1:]])
            shifts = [taps[axis] * a.walk.axes[axis].gap for axis in axes]
            moved = x + sum(shifts[axis] * a.walk.axes[axis].x_stride for axis in axes)

            def find(pixel: Value) -> Pointer:
                if table is None:
                    return x + (start + pixel) * a.x_rows
                entry, inside = table + pixel * (self.rank + 1), True
                for axis in axes:
                    inside = ((entry + axis).load() + shifts[axis]).within(a.walk.axes[axis].extent) & inside
                return k.select(inside, moved + (entry + self.rank).load(), a.zeros)

            with k.loop(ceil_div(count, arithmetic.per_word)) as index:
                sources, row = self._sources(k, a, index, count, find), packed + place * size + index * width

                def copy(run: Index, lanes: int) -> None:
                    _copy_run(arithmetic, [source + run * width for source in sources], row + run * size, lanes, width)

                self._panels(k, a, first, stop, copy)

        self._taps(k, a, first, panels, pack)

    def _locate(self, k: Kernel, a: GradientArguments, start: Value, count: Value) -> Pointer:
        """For each pixel of the chunk: where its first tap lies in each dimension, then that place's offset in x."""
        table, axes = k.stack(I64, _CHUNK * self.multiplier.arithmetic.per_word * (self.rank + 1)), range(self.rank)
        with k.loop(count) as pixel:
            sample, *position = k.unravel(start + pixel, [a.walk.axes[axis].outputs for axis in axes])
            at = [position[axis] * a.walk.axes[axis].step + a.walk.axes[axis].origin for axis in axes]
            offset = sum((at[axis] * a.walk.axes[axis].x_stride for axis in axes), sample * a.walk.x_sample)
            for index, value in enumerate([*at, offset]):
                (table + pixel * (self.rank + 1) + index).store(value)
        return table


def _lookahead(
    k: Kernel, streams: Sequence[tuple[Pointer, Value, Value]], first: Index, end: Value, calls: Value
) -> Callable[[], None]:
    """A function that in so many calls pulls rows `first` to `end` into L2. A stream is (start, stride, width)."""
    row, pace = k.var(first), ceil_div(k.max(end - first, 0), calls)

    def advance() -> None:
        stop = k.min(row.value + pace, end)
        with k.loop(row.value, stop) as at:
            for base, step, length in streams:
                with k.loop(0, length, 64 // base.type.size) as offset:
                    (base + at * step + offset).prefetch(2)
        row.value = stop

    return advance


def _splits(blocks: int, pixels: int, threads: int) -> int:
    """Enough that the threads finish together, and that no sum grows long."""
    chunks = ceil_div(pixels, _CHUNK)
    least = ceil_div(chunks, _MAX_CHUNKS)
    if is_open(pixels):
        return maximum(least, minimum(_splits(blocks, max(typical(pixels), 1), threads), chunks), 1)

    def time(splits: int) -> float:
        return (ceil_div(blocks * splits, threads) + 0.25) * (pixels / splits + _SPLIT_PIXELS * (splits > 1))

    return min(range(least, min(chunks, least + 8 * threads) + 1), key=time)


def add_wgrad(b: Builder, rows: int, vectors: int, merge: bool, pairs: bool = False) -> None:
    form, (x, dy) = gradient_form(b.problem), b.inputs
    (sweeps,), arithmetic = form.parts, Arithmetic.of(x.dtype, b.target, pairs)
    word, width = arithmetic.word, vectors * b.target.lanes(arithmetic.word)
    depth = form.inputs * (sweeps[-1].taps if merge else 1)
    x, sweeps = packing.merged(b, x, sweeps, x.dtype) if merge else (with_inner_channels(b, x), sweeps)
    dy_rows = as_matrix(b, dy, 1)
    strides = matrix_strides(x, x.shape, 1) if is_pointwise(sweeps) else None
    walk, x_rows = (Walk(x.ref, None, None, None, ()), strides[0]) if strides else (walk_of(x, sweeps, form), None)

    pixels, strips, panels = (
        form.rows(sweeps),
        ceil_div(form.outputs, STRIP),
        tap_count(sweeps) * ceil_div(depth, width),
    )
    strip_block, panel_block = even_block(strips, _BLOCK[0] // STRIP), even_block(panels, _BLOCK[1] // width)
    strip_blocks, panel_blocks = ceil_div(strips, strip_block), ceil_div(panels, panel_block)
    blocks = form.groups * strip_blocks * panel_blocks
    words = ceil_div(pixels, arithmetic.per_word)
    share = ceil_div(words, _splits(blocks, words, b.threads) * UNROLL) * UNROLL
    longest = min(_CHUNK, b.target.slab_bytes // (width * word.size))
    splits, chunk, stride = ceil_div(words, share), even_block(share, longest, UNROLL), panel_block * width + _SKEW
    dy_offset = strip_block * STRIP * stride
    x_offset = dy_offset + strip_block * (chunk * STRIP + _SKEW)
    arguments = GradientArguments(
        *(walk, x_rows, dy_rows, partial_results(b, splits).ref, packing.padding(b, max(depth, form.outputs), x.dtype)),
        *(tap_count(sweeps), form.groups, form.outputs, form.inputs, depth, pixels),
        *(share * arithmetic.per_word, chunk * arithmetic.per_word, panels),
        *(strip_block, strip_blocks, panel_block, panel_blocks, stride, dy_offset, x_offset),
    )
    multiplier = Multiplier(arithmetic, rows, width)
    kernel = WeightGradient(x.type, multiplier, form.outputs % STRIP, depth % width, len(walk.axes))
    b.launch(kernel, arguments, splits * blocks, (x_offset + panel_block * (chunk * width + _SKEW)) * word.size)


def _cost(problem: Problem, form: Form, arithmetic: Arithmetic, rows: int, vectors: int, merge: bool) -> float:
    target, (sweeps,) = target_of(problem), form.parts
    width, merged = vectors * target.lanes(arithmetic.word), sweeps[-1].taps if merge else 1
    panels = tap_count(sweeps) // merged * ceil_div(form.inputs * merged, width)
    per_pixel = panels * (
        ceil_div(form.outputs, STRIP) * Multiplier(arithmetic, rows, width).cycles(target) + vectors + 1
    )
    moved = sum(math.prod(spec.shape) * spec.dtype.size for spec in (*problem.inputs, *problem.outputs))
    return costs.seconds(problem, form.groups * form.rows(sweeps) * per_pixel / arithmetic.per_word, 0, moved / 2)


@register
class WeightGradientEngine(CpuEngine):
    name = "cpu.wgrad"
    ops = (ConvWgrad,)
    knob_defaults = PAIRS_DEFAULT

    def offer(self, problem: Problem) -> Sequence[Candidate]:
        require_floats(problem)
        form, target = gradient_form(problem), target_of(problem)
        dtype, last, offers = problem.inputs[0].dtype, form.parts[0][-1], []
        mergeable = form.groups == last.gap == 1 < last.taps and form.inputs < 32
        for pairs, merge in itertools.product(Arithmetic.pair_choices(dtype, target), (False, True)[: 1 + mergeable]):
            arithmetic = Arithmetic.of(dtype, target, pairs)
            needed = ceil_div(form.inputs * (last.taps if merge else 1), target.lanes(arithmetic.word))
            # The tallest tile of each width that there are inputs for.
            tiles = {min(vectors, needed): rows for rows, vectors in sorted(target.tiles)} if needed > 1 else {1: 8}
            for vectors, rows in tiles.items():
                knobs = {"rows": rows, "vectors": vectors, "merge": merge, "pairs": pairs}
                cost = _cost(problem, form, arithmetic, rows, vectors, merge)
                offers.append(gradient_candidate(problem, add_wgrad, knobs, cost=cost, notes=arithmetic.notes))
        return offers

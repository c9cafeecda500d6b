"""Recurrences. An item takes a block of samples through all the steps of one direction, so no item waits for another.

Each stage of a step multiplies the block's registers by packed weights on the micro-kernel, and then applies its
formula. With few samples the weights stream from the cache once a step, so the steps take the panels forwards and
backwards in turn: those that one step has read last are still near when the next begins.

Where the weights are large and the samples too few for the threads, a *team* of items takes one block. Each member does
every step, beginning with its own share of the panels, and posts their sums. It copies the others' if they have been
posted, and otherwise computes them too, to the same bits. So it never waits, and any one member could do it all.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from stridewise import layout
from stridewise.codegen import BOOL, I16, I32, I64, Address, Index, Int, Kernel, Pointer, Target, Type, Value, maths
from stridewise.engines.arrays import Array, ceil_div
from stridewise.engines.cpu import loops
from stridewise.engines.cpu.builder import Builder, CpuEngine, even_block
from stridewise.engines.cpu.elementwise.pointwise import add_fill
from stridewise.engines.cpu.formulas import evaluate
from stridewise.engines.cpu.product.microkernel import INT16_PAIRS, Arithmetic, Tile
from stridewise.engines.cpu.product.packing import word_panels
from stridewise.engines.procedure import Ref, Status
from stridewise.engines.registry import register
from stridewise.ir.ops.recurrent import Recurrent, Stage
from stridewise.ir.types import DType
from stridewise.layout.symbolic import known, maximum, minimum

_VECTORS = 8  # across a panel: a single sample needs so many sums to keep the multiply-add units busy
_TILES = 8  # of samples in a block, at most
_TEAM, _TEAM_BYTES = 8, 256 << 10  # the most members, and the least of the weights that is worth one
_LINE = 64  # bytes
_SCALE = 2  # its place in a record, after the length


class Strided(NamedTuple):
    start: Address
    strides: tuple[Int, ...]


class Team(NamedTuple):
    members: Int
    posted: Address  # a count for each block, step and panel, from 0
    sums: Address  # for each of those, [block][panel]


class RecurrenceArguments(NamedTuple):
    x: Strided
    first: tuple[Strided, ...]
    vectors: tuple[Strided, ...]
    lengths: Strided | None
    y: Strided
    last: tuple[Strided, ...]
    panels: tuple[Address, ...]
    steps: Int
    batch: Int
    block: Int
    backward: Int  # a bit for each direction
    team: Team | None
    status: Address = Ref(Status("bad_index"))


class Line(NamedTuple):
    """The last dimension of a tensor, or a register."""

    start: Pointer
    stride: Index = 1

    def load(self, at: Index, lanes: int) -> Value:
        return (self.start + at * self.stride).load(lanes, self.stride)

    def store(self, at: Index, value: Value) -> None:
        (self.start + at * self.stride).store(value, self.stride)


def _runs(k: Kernel, count: int, lanes: int) -> Iterator[tuple[Any, int]]:
    """The place and the length of each vector. Registers change in place, so the last is short and overlaps none."""
    if whole := count - count % lanes:
        with k.loop(0, whole, lanes) as at:
            yield at, lanes
    if count > whole:
        yield whole, count - whole


@dataclass(frozen=True)
class Recurrence:
    """Each sample has a record in scratch: its length, a scale, the product's sums, its registers and 8-bit steps."""

    stages: tuple[Stage, ...]
    widths: tuple[int, ...]  # of the registers
    parts: int  # of the input
    element: Type
    arithmetic: Arithmetic
    panel: int  # columns
    strip: int  # columns that are packed together: those of the tallest tile. A lower one spans several strips

    @property
    def _is_quantized(self) -> bool:
        return self.arithmetic == INT16_PAIRS

    def _width(self, stage: Stage) -> int:
        return self.widths[stage.targets[0]]

    def _panels(self, stage: Stage) -> int:
        return ceil_div(stage.gates * self._width(stage), self.panel)

    @property
    def all_panels(self) -> int:
        return sum(map(self._panels, self.stages))

    def _offset(self, number: int) -> int:
        """Of a register in a record, in elements. Number -1 is the sums."""
        line = _LINE // self.element.size
        sizes = (max(map(self._panels, self.stages)) * self.panel, *self.widths, max(self.widths))
        return line + sum(ceil_div(size, line) * line for size in sizes[: number + 1])

    @property
    def pitch(self) -> int:
        return self._offset(len(self.widths) + self._is_quantized)

    def _line(self, tensor: Strided, *position: Index) -> Line:
        *outer, stride = tensor.strides
        offset = sum(index * step for index, step in zip(position, outer, strict=True))
        return Line(tensor.start.cast(self.element) + offset, stride)

    def _register(self, record: Pointer, number: int) -> Line:
        return Line(record + self._offset(number))

    def _copy(self, k: Kernel, source: Line, destination: Line, number: int, keep: Value | bool = True) -> None:
        """Register `number`'s worth, or zeros."""
        for at, lanes in _runs(k, self.widths[number], k.target.lanes(self.element)):
            destination.store(at, k.select(keep, source.load(at, lanes), 0.0))

    def emit(self, k: Kernel) -> None:
        a, records = k.read(RecurrenceArguments), k.scratch(self.element)
        group, member = k.unravel(k.item, [a.team.members if a.team else 1])
        direction, part = k.unravel(group, [ceil_div(a.batch, a.block)])
        is_first = member.eq(0) if a.team else True  # it alone writes the results
        top, backward = part * a.block, (a.backward >> direction & 1).ne(0)
        rows, longest = k.min(a.block, a.batch - top), k.var(0)

        def samples(wanted: Value | bool = True) -> Iterator[tuple[Value, Pointer]]:
            with k.loop(k.select(wanted, rows, 0)) as row:
                yield top + row, records + row * self.pitch

        def timed(record: Pointer, step: Value) -> tuple[Value, Value]:
            """Whether the sample has this step, and where it lies."""
            length = record.cast(I64).load()
            return step < length, k.select(backward & (step < length), length - 1 - step, step)

        for sample, record in samples():
            record.cast(I64).store(length := _length(k, a, sample))
            longest.value = k.max(longest.value, length)
            for number, state in enumerate(a.first):
                self._copy(k, self._line(state, direction, sample), self._register(record, number), number, length > 0)

        with k.loop(a.steps) as step:
            post, back = (group * a.steps + step) * self.all_panels, (step & 1).ne(0)
            for stage, panels in zip(self.stages, a.panels, strict=True):
                with k.when(step < longest.value):
                    for _, record in samples() if self._is_quantized else ():
                        self._quantize(k, record, stage.source)
                    for index in self._unposted(k, self._panels(stage), member, post, rows, back):
                        for sample, record in samples():
                            self._prefetch(self._line(a.x, timed(record, step)[1], sample, direction), index)
                        self._multiply(k, stage, panels, direction, index, rows)
                post += self._panels(stage)
                for sample, record in samples():
                    is_active, time = timed(record, step)
                    with k.when(is_active):
                        vectors = [self._line(vector, direction) for vector in a.vectors]
                        self._apply(k, stage, record, self._line(a.x, time, sample, direction), vectors)
            for sample, record in samples(is_first):
                is_active, time = timed(record, step)
                self._copy(k, self._register(record, 0), self._line(a.y, time, sample, direction), 0, is_active)

        for sample, record in samples(is_first):
            for number, state in enumerate(a.last):
                self._copy(k, self._register(record, number), self._line(state, 0, sample, direction), number)

    def _quantize(self, k: Kernel, record: Pointer, number: int) -> None:
        source, width, vector = self._register(record, number), self.widths[number], k.target.lanes(self.element)
        above, below = (k.var(k.constant(0, self.element, vector)) for _ in range(2))
        for at, lanes in _runs(k, width, vector):
            values = source.load(at, lanes).shuffle(lane % lanes for lane in range(vector))
            above.value, below.value = maths.maximum(above.value, values), k.max(below.value, -values)
        high, low = above.value.reduce(maths.maximum), below.value.reduce(k.max)
        scale = k.select((high + low).eq(0), 1.0, (high + low) / 255.0)
        (record + _SCALE).store(scale)

        def byte(value: Value) -> Value:  # NaN gives 0, and shows in the scale
            return k.min(k.max(0.0, value), 255.0)

        zero, steps = byte(k.intrinsic("rint", low / scale)), Line((record + self._offset(len(self.widths))).cast(I16))
        for at, lanes in _runs(k, width, vector):
            steps.store(at, byte(k.intrinsic("rint", source.load(at, lanes) / scale) + zero) - zero)

    def _unposted(self, k: Kernel, count: int, member: Index, post: Value, rows: Value, back: Value) -> Iterator[Value]:
        """The panels whose sums this item must compute. It is given the others'."""
        a, lanes = k.read(RecurrenceArguments), k.target.lanes(self.element)
        team = a.team
        first, stop = (count * n // (team.members if team else 1) for n in (member, member + 1))
        with k.loop(count) as turn:
            index = k.select(back, stop + count - 1 - turn, first + turn) % count
            if team is None:
                yield index
                return
            posted, is_shared = team.posted.cast(I64) + post + index, team.members > 1

            def exchange(takes: bool) -> None:
                with k.loop(rows) as row, k.loop(0, self.panel, lanes) as at:
                    own = k.scratch(self.element) + row * self.pitch + self._offset(-1) + index * self.panel + at
                    common = team.sums.cast(self.element) + ((post + index) * a.block + row) * self.panel + at
                    (own if takes else common).store((common if takes else own).load(lanes))

            is_done = k.var(k.constant(False, BOOL))
            with k.when(is_shared):
                is_done.value = posted.atomic_load() > 0
            with k.when(is_done.value):
                exchange(takes=True)
            with k.when(~is_done.value):
                yield index
                with k.when(is_shared):
                    exchange(takes=False)
                    posted.atomic_add(1)

    def _prefetch(self, x: Line, index: Value) -> None:
        """The input's share of a panel's sums."""
        for column in range(0, self.panel, _LINE // self.element.size):
            (x.start + index * self.panel + column).prefetch(2)

    def _multiply(self, k: Kernel, stage: Stage, packed: Pointer, direction: Value, index: Value, rows: Value) -> None:
        """One panel's sums. Where it sticks out of the weights, it repeats their last strip."""
        height, strips = k.target.tiles[0][0], ceil_div(stage.gates * self._width(stage), self.strip)
        depth = ceil_div(self.widths[stage.source], self.arithmetic.per_word)
        source = self._offset(len(self.widths) if self._is_quantized else stage.source)

        def tiles(records: Pointer, tall: int) -> None:
            columns = _tile_columns(k.target, self.arithmetic, tall)
            with k.loop(index * self.panel, (index + 1) * self.panel, columns) as left:
                row = {left + at: Tile(k, self.arithmetic, tall, self.strip) for at in range(0, columns, self.strip)}
                starts = [(direction * strips + k.min(at // self.strip, strips - 1)) * depth for at in row]
                for c, count in _runs(k, depth, self.arithmetic.unroll(k.target)):
                    for i, (start, tile) in itertools.product(range(count), zip(starts, row.values(), strict=True)):
                        words = packed.cast(self.arithmetic.word) + (start + c + i) * self.strip
                        pixels = records + source + c + i
                        tile.accumulate(lambda r, _: pixels + r * self.pitch, words, self.strip, 1)  # noqa: B023
                sums = (records + self._offset(-1)).cast(self.arithmetic.total)
                for (at, tile), r in itertools.product(row.items(), range(tall)):
                    for v in tile.offsets:
                        (sums + at + (r * self.pitch + v)).store(tile[r, v])

        with k.loop(0, rows, height) as top, k.switch(k.min(rows - top, height)) as case:
            for tall in range(1, height + 1):
                with case(tall):
                    tiles(k.scratch(self.element) + top * self.pitch, tall)

    def _apply(self, k: Kernel, stage: Stage, record: Pointer, x: Line, vectors: Sequence[Line]) -> None:
        width, sums = self._width(stage), Line((record + self._offset(-1)).cast(self.arithmetic.total))
        registers = [self._register(record, number) for number in range(len(self.widths))]
        lines = [x._replace(start=x.start + part * width * x.stride) for part in range(self.parts)]
        lines = [*lines, *registers, *vectors][: stage.formula.arity - stage.gates]
        for at, lanes in _runs(k, width, 2 * k.target.lanes(self.element)):
            products = [sums.load(at + gate * width, lanes) for gate in range(stage.gates)]
            if self._is_quantized:
                products = [total.to(self.element) * (record + _SCALE).load() for total in products]
            arguments = products + [line.load(at, lanes) for line in lines]
            results = evaluate(k, stage.formula, self.element, arguments, lanes)
            for target, result in zip(stage.targets, results, strict=True):
                registers[target].store(at, result)


def _length(k: Kernel, a: RecurrenceArguments, sample: Value) -> Value:
    """One that is out of range is reported, and counts as 0 meanwhile."""
    if a.lengths is None:
        return a.steps
    length = (a.lengths.start.cast(I32) + sample * a.lengths.strides[0]).load().to(I64)
    with k.when(~(inside := length.within(a.steps + 1))):
        a.status.cast(I64).store(1)
    return k.select(inside, length, 0)


def _tile_columns(target: Target, arithmetic: Arithmetic, rows: int) -> int:
    """A single row uses each weight once, so that needs no register."""
    vectors = next(n for n in (_VECTORS, 4, 2, 1) if rows == 1 or arithmetic.fits(target, rows, n))
    return vectors * target.lanes(arithmetic.word)


def _strided(array: Array) -> Strided:
    return Strided(array.ref, (*array.strides[:-1], loops.fixed_among(array.strides[-1], (0, 1))))


def _team(b: Builder, members: int, posts: int, size: int, dtype: DType) -> Team:
    add_fill(b, posted := b.temp(layout.contiguous((posts,)), DType.int64), 0)
    return Team(members, posted.ref, b.temp(layout.contiguous((posts * size,)), dtype).ref)


@register
class RecurrentEngine(CpuEngine):
    name = "cpu.recurrent"
    ops = (Recurrent,)

    def add_launches(self, b: Builder) -> None:
        op, (y, *last) = b.problem.op, b.outputs
        assert isinstance(op, Recurrent)
        x, states, weights, vectors, lengths = op.operands(b.inputs)
        arithmetic = INT16_PAIRS if weights[0].dtype is DType.int16 else Arithmetic.of(x.dtype, b.target)
        (steps, batch, _, shares), directions = x.shape, len(op.backward)
        hidden = int(weights[0].shape[1]) // op.stages[0].gates
        widths = (*(int(state.shape[2]) for state in states), *[hidden] * (op.registers - op.states))
        height = b.target.tiles[0][0]
        panel, strip = (_tile_columns(b.target, arithmetic, rows) for rows in (1, height))
        size = int(sum(w.layout.numel * w.dtype.size for w in weights)) // directions
        kernel = Recurrence(op.stages, widths, int(shares) // hidden, x.type, arithmetic, panel, strip)
        most = min(size // _TEAM_BYTES, _TEAM, b.threads // directions)
        fair = maximum(ceil_div(batch * directions, b.threads), height if most > 1 else 1)
        block = even_block(batch, minimum(fair, _TILES * height))
        groups = directions * ceil_div(batch, block)
        members = maximum(minimum(b.threads // maximum(groups, 1), most), 1)
        posts = groups * steps * kernel.all_panels * (members > 1)
        arguments = RecurrenceArguments(
            _strided(x),
            tuple(map(_strided, states)),
            tuple(map(_strided, vectors)),
            lengths and _strided(lengths),
            _strided(y),
            tuple(map(_strided, last)),
            tuple(word_panels(b, w, strip, arithmetic).ref for w in weights),
            steps,
            batch,
            block,
            sum(flag << direction for direction, flag in enumerate(op.backward)),
            None if known(members == 1) else _team(b, members, posts, block * panel, x.dtype),
        )
        b.launch(kernel, arguments, groups * members, block * kernel.pitch * x.dtype.size)

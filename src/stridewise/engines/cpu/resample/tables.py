"""Tables of taps for open sizes: small launches make at each call what `engines.taps` makes ahead for fixed ones."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from stridewise import layout
from stridewise.codegen import BOOL, F64, I32, I64, Address, Int, Kernel, Type, Value
from stridewise.engines.arrays import TYPES
from stridewise.engines.cpu.builder import Builder
from stridewise.engines.cpu.formulas import evaluate
from stridewise.engines.cpu.pool.windows import Slide, SlideArguments, span_of
from stridewise.engines.procedure import Ref, Table
from stridewise.engines.taps import Taps, blend_of, pooling_taps, resampling_taps
from stridewise.ir.formula import Formula
from stridewise.ir.ops import AvgPool, EdgePad, Op, Pool, Upsample
from stridewise.ir.types import DType
from stridewise.layout.symbolic import Size, space_of


class Rows(NamedTuple):
    """`Taps`, as a kernel's argument."""

    starts: Address
    positions: Address
    weights: Address


class OpenTaps(NamedTuple):
    """`Taps` that launches fill, and what is known of them at any size."""

    rows: Rows
    outputs: Size
    entries: Size  # at most
    width: Size | None = None  # the most taps that an output has, where that is known
    only_picks: bool = False
    is_even: bool = False  # does every output have `width` taps?


def rows_of(taps: Taps | OpenTaps) -> Rows:
    return taps.rows if isinstance(taps, OpenTaps) else Rows(*(Ref(Table(table)) for table in taps))


def _room(b: Builder, count: Size, dtype: DType) -> Ref:
    return b.temp(layout.contiguous((count,)), dtype).ref


def _empty_rows(b: Builder, outputs: Size, entries: Size) -> Rows:
    return Rows(_room(b, outputs + 1, DType.int64), _room(b, entries, DType.int64), _room(b, entries, DType.float64))


def _write_rows(k: Kernel, rows: Rows, outputs: Value, row: Callable[[Value, Callable[..., None]], None]) -> None:
    """`row(output, add)` calls `add(position, weight)` for each tap."""
    count = k.var(0)

    def add(position: Value, weight: Any) -> None:
        (rows.positions.cast(I64) + count.value).store(position)
        (rows.weights.cast(F64) + count.value).store(weight)
        count.value += 1

    rows.starts.cast(I64).store(0)
    with k.loop(outputs) as output:
        row(output, add)
        (rows.starts.cast(I64) + output + 1).store(count.value)


def _entries(rows: Rows, output: Value) -> tuple[Value, Value]:
    start = rows.starts.cast(I64) + output
    return start.load(), (start + 1).load()


class BlendArguments(NamedTuple):
    rows: Rows
    outputs: Int
    width: Int
    extent: Int
    numbers: tuple[Any, ...]


@dataclass(frozen=True)
class BlendRows:
    """The one item writes the table of a `Blend`."""

    rule: Formula
    normalised: bool

    def emit(self, k: Kernel) -> None:
        a = k.read(BlendArguments)

        def row(output: Value, add: Callable[..., None]) -> None:
            with k.loop(a.width) as tap:
                position, *others = evaluate(k, self.rule, F64, [output, tap, *a.numbers], 1)
                inside = k.min(k.max(k.constant(0, F64), position.to(F64)), (a.extent - 1).to(F64))
                with k.when(others[1].to(BOOL) if len(others) > 1 else True):
                    add(inside.to(I64), others[0] if others else 1)

        _write_rows(k, a.rows, a.outputs, row)
        if self.normalised:
            weights = a.rows.weights.cast(F64)
            with k.loop(a.outputs) as output:
                total = k.var(k.constant(0, F64))
                with k.loop(*_entries(a.rows, output)) as entry:
                    total.value += (weights + entry).load()
                with k.when(total.value.ne(0)), k.loop(*_entries(a.rows, output)) as entry:
                    (weights + entry).store((weights + entry).load() / total.value)


class WindowArguments(NamedTuple):
    rows: Rows
    slide: SlideArguments
    divisor: Int | None  # overrides the window's own


@dataclass(frozen=True)
class WindowRows:
    """The one item writes the table of a pool's windows."""

    def emit(self, k: Kernel) -> None:
        a = k.read(WindowArguments)

        def row(output: Value, add: Callable[..., None]) -> None:
            first, count, share = span_of(k, a.slide, output)
            weight = 1 / k.unify(share if (given := a.divisor) is None else given)[0].to(F64)
            with k.loop(count) as tap:
                add(first + tap * a.slide.dilation, weight)

        _write_rows(k, a.rows, a.slide.outputs, row)


class TransposeArguments(NamedTuple):
    source: Rows
    result: Rows
    outputs: Int
    extent: Int


@dataclass(frozen=True)
class TransposeRows:
    """The one item sorts the taps by position: it counts where each run ends, and fills the runs from the back."""

    def emit(self, k: Kernel) -> None:
        a = k.read(TransposeArguments)
        ends, positions = a.result.starts.cast(I64), a.source.positions.cast(I64)
        with k.loop(a.extent + 1) as position:
            (ends + position).store(0)
        with k.loop((a.source.starts.cast(I64) + a.outputs).load()) as entry:
            end = ends + (positions + entry).load()
            end.store(end.load() + 1)
        with k.loop(a.extent) as position:
            (ends + position + 1).store((ends + position + 1).load() + (ends + position).load())
        with k.loop(a.outputs) as back:
            first, stop = _entries(a.source, output := a.outputs - 1 - back)
            with k.loop(stop - first) as earlier:
                end = ends + (positions + (entry := stop - 1 - earlier)).load()
                end.store(place := end.load() - 1)
                (a.result.positions.cast(I64) + place).store(output)
                (a.result.weights.cast(F64) + place).store((a.source.weights.cast(F64) + entry).load())


class ColumnTables(NamedTuple):
    """Taps with a row for each tap and a column for each output, for vectors that lie along the outputs."""

    positions: Address
    picks: bool
    straight: Address = None  # if it picks, whether a vector from here reads neighbours
    weights: Address = None
    taps: Int = None
    ragged: bool = False
    counts: Address = None


class ColumnArguments(NamedTuple):
    source: Rows
    result: ColumnTables
    outputs: Int


@dataclass(frozen=True)
class ToColumns:
    """The one item writes `ColumnTables` for vectors of so many lanes."""

    lanes: int
    compute: Type

    def emit(self, k: Kernel) -> None:
        a = k.read(ColumnArguments)
        positions, result = a.source.positions.cast(I64), a.result
        if result.picks:
            with k.loop(a.outputs - (self.lanes - 1)) as output:
                steps = (positions + output).load(self.lanes) - (positions + output).load()
                (result.straight.cast(BOOL) + output).store(~steps.ne(k.iota(I64, self.lanes)).any())
            return
        with k.loop(a.outputs) as output:
            first, stop = _entries(a.source, output)
            if result.ragged:
                (result.counts.cast(I32) + output).store(stop - first)
            with k.loop(result.taps) as tap:
                place = tap * a.outputs + output
                position, weight = result.positions.cast(I64) + place, result.weights.cast(self.compute) + place
                position.store(0)
                weight.store(0)
                with k.when(first + tap < stop):
                    position.store((positions + first + tap).load())
                    weight.store((a.source.weights.cast(F64) + first + tap).load())


def taps_of(b: Builder, op: Op, axis: int, extent: Size) -> Taps | OpenTaps:
    """What each output of a pool, an upsampling or a padding reads along one spatial dimension."""
    if isinstance(op, Pool):
        slide = Slide(op.axes[axis], extent, 1)
        divisor = (op.divisor if axis == 0 else 1) if isinstance(op, AvgPool) and op.divisor is not None else None
        if not space_of((slide, divisor)):
            return pooling_taps(op, axis, extent)
        rows = _empty_rows(b, slide.outputs, entries := slide.outputs * slide.taps)
        b.launch(WindowRows(), WindowArguments(rows, slide.arguments(op), divisor), 1)
        return OpenTaps(rows, slide.outputs, entries)
    assert isinstance(op, Upsample | EdgePad)
    blend = blend_of(op, axis, extent)
    if not space_of((blend, extent)):
        return resampling_taps(op, axis, extent)
    rows, results = _empty_rows(b, blend.size, entries := blend.size * blend.width), len(blend.rule.results)
    arguments = BlendArguments(rows, blend.size, blend.width, extent, blend.numbers)
    b.launch(BlendRows(blend.rule, blend.normalised), arguments, 1)
    return OpenTaps(rows, blend.size, entries, blend.width, results == 1, results < 3)


def transposed(b: Builder, taps: Taps | OpenTaps, extent: Size) -> Taps | OpenTaps:
    """The table of the gradient, for an input of this extent."""
    if isinstance(taps, Taps):
        return taps.transposed(extent)
    rows = _empty_rows(b, extent, taps.entries)
    b.launch(TransposeRows(), TransposeArguments(taps.rows, rows, taps.outputs, extent), 1)
    return OpenTaps(rows, extent, taps.entries)


def by_columns(b: Builder, taps: Taps | OpenTaps, lanes: int, compute: DType) -> ColumnTables:
    """Open taps must have a `width`."""
    if isinstance(taps, Taps):
        return _fixed_columns(taps, lanes, compute)
    tables = ColumnTables(taps.rows.positions, True, _room(b, taps.outputs, DType.bool))
    if not taps.only_picks:
        positions, weights = (_room(b, taps.entries, dtype) for dtype in (DType.int64, compute))
        counts = None if taps.is_even else _room(b, taps.outputs, DType.int32)
        tables = ColumnTables(positions, False, None, weights, taps.width, not taps.is_even, counts)
    kernel = ToColumns(lanes if taps.only_picks else 1, TYPES[compute])
    b.launch(kernel, ColumnArguments(taps.rows, tables, taps.outputs), 1)
    return tables


def _fixed_columns(taps: Taps, lanes: int, compute: DType) -> ColumnTables:
    if taps.only_picks:
        breaks = np.concatenate(([0], np.cumsum(np.diff(taps.positions) != 1)))
        straight = breaks[lanes - 1 :] == breaks[: len(breaks) - lanes + 1]
        return ColumnTables(Ref(Table(taps.positions)), True, Ref(Table(straight)))
    counts = taps.counts
    present = np.arange(counts.max()) < counts[:, None]
    positions, weights = np.zeros(present.shape, np.int64), np.zeros(present.shape, f"f{compute.size}")
    positions[present], weights[present] = taps.positions, taps.weights
    tables = ColumnTables(Ref(Table(positions.T.copy())), False, None, Ref(Table(weights.T.copy())), present.shape[1])
    return tables if present.all() else tables._replace(ragged=True, counts=Ref(Table(counts.astype(np.int32))))

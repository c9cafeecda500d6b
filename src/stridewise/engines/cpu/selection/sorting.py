"""Sorting lines, or finding their first few, and grouping equal rows."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from stridewise.codegen import I64, Address, Int, Kernel, Type
from stridewise.engines.arrays import Axis, axes_of, ceil_div
from stridewise.engines.cpu import loops
from stridewise.engines.cpu.builder import ITEM_ELEMENTS, Builder, CpuEngine, even_block
from stridewise.engines.cpu.loops import set_bits
from stridewise.engines.cpu.selection.entries import (
    ENTRY_BYTES,
    key_of,
    position_at,
    sort_entries,
    store_entry,
)
from stridewise.engines.registry import register
from stridewise.ir.ops.selection.sorting import Distinct, Sort
from stridewise.ir.types import DType
from stridewise.layout import contiguous
from stridewise.layout.symbolic import maximum, minimum

_LANES = 16


class SortArguments(NamedTuple):
    nest: loops.Nest  # x, the values and their positions
    terms: Axis
    count: Int
    held: Int  # the whole line, or else at least `_LANES` more than `count`
    lines: Int
    per_item: Int


@dataclass(frozen=True)
class SortLines:
    """Whenever `held` entries have gathered they are sorted, and cut to `count`. Only what beats the last may join."""

    element: Type
    descending: bool

    def emit(self, k: Kernel) -> None:
        a, entries = k.read(SortArguments), k.scratch(I64)
        size, (step, value_step, position_step) = a.terms.size, a.terms.strides
        with k.loop(k.item * a.per_item, k.min((k.item + 1) * a.per_item, a.lines)) as line:
            x, values, positions = loops.outer_pointers(k, a.nest, [self.element, self.element, I64], line)
            with k.loop(a.held) as place:
                store_entry(entries, place, key_of((x + place * step).load(), self.descending), place)
            seen, filled = k.var(a.held), k.var(a.held)
            with k.forever() as finish_if:
                sort_entries(k, entries, filled.value)
                finish_if(seen.value >= size)
                filled.value, last = a.count, (entries + 2 * (a.count - 1)).load()
                with k.forever() as leave_if:
                    start = k.min(seen.value, size - _LANES)
                    keys = key_of((x + start * step).load(_LANES, step), self.descending)
                    with set_bits(k, keys.within(last.to(keys.type)).bits() >> seen.value - start) as lane:
                        place = seen.value + lane
                        store_entry(entries, filled.value, key_of((x + place * step).load(), self.descending), place)
                        filled.value += 1
                    seen.value += _LANES
                    leave_if((seen.value >= size) | (filled.value >= a.held))
            with k.loop(a.count) as place:
                position = position_at(entries, place)
                (values + place * value_step).store((x + position * step).load())
                (positions + place * position_step).store(position)


@register
class SortEngine(CpuEngine):
    name = "cpu.sort"
    ops = (Sort,)

    def add_launches(self, b: Builder) -> None:
        op, arrays = b.problem.op, [*b.inputs, *b.outputs]
        assert isinstance(op, Sort)
        terms = Axis(arrays[0].shape[op.dim], tuple(x.strides[op.dim] for x in arrays))
        others = [dim for dim in range(len(arrays[0].shape)) if dim != op.dim]
        firsts = [x.at(0, (x.shape[dim] for dim in others), (x.strides[dim] for dim in others)) for x in arrays]
        lines, held = math.prod(firsts[0].shape), minimum(2 * op.count + _LANES, terms.size)
        per_item = even_block(lines, ITEM_ELEMENTS // maximum(terms.size + 8 * held, 1))
        nest = loops.nest_of(firsts, axes_of(firsts, firsts[0].shape, 0))
        arguments = SortArguments(nest, loops.axis_arguments(terms, (1,)), op.count, held, lines, per_item)
        scratch = 2 * (held + _LANES) * ENTRY_BYTES
        b.launch(SortLines(arrays[0].type, op.descending), arguments, ceil_div(lines, per_item), scratch)


class GroupArguments(NamedTuple):
    x: Address
    shape: tuple[Int, ...]
    strides: tuple[Int, ...]
    results: tuple[Address, ...]
    steps: tuple[Int, ...]
    entries: Address


@dataclass(frozen=True)
class GroupRows:
    """Rows are sorted by each column in turn, from the last, which brings equal ones together. There is one item."""

    element: Type
    sorts: bool
    joins_nan: bool

    def emit(self, k: Kernel) -> None:
        a = k.read(GroupArguments)
        x, entries, (rows, columns), (down, across) = a.x.cast(self.element), a.entries.cast(I64), a.shape, a.strides
        firsts, groups, sizes, count = (result.cast(I64) for result in a.results)
        with k.loop(rows) as place:
            store_entry(entries, place, place, place)
        if self.sorts:
            with k.loop(columns) as done:
                with k.loop(rows) as place:
                    row = position_at(entries, place)
                    store_entry(entries, place, key_of((x + row * down + (columns - 1 - done) * across).load()), row)
                sort_entries(k, entries, rows)
        group, start = k.var(-1), k.var(0)
        with k.loop(rows) as place:
            row, before = position_at(entries, place), position_at(entries, start.value)
            opens = k.var(place.eq(0))
            with k.when(place > 0), k.loop(columns) as column:
                own, other = ((x + at * down + column * across).load() for at in (row, before))
                opens.value |= key_of(own).ne(key_of(other)) if self.joins_nan else own.ne(other)
            with k.when(opens.value):
                group.value, start.value = group.value + 1, place
                (firsts + group.value * a.steps[0]).store(row)
            (groups + row * a.steps[1]).store(group.value)
            (sizes + group.value * a.steps[2]).store(place - start.value + 1)
        count.store(group.value + 1)


@register
class DistinctEngine(CpuEngine):
    name = "cpu.distinct"
    ops = (Distinct,)

    def add_launches(self, b: Builder) -> None:
        op, (x,) = b.problem.op, b.inputs
        assert isinstance(op, Distinct)
        entries = b.temp(contiguous((4 * x.shape[0] + 1,)), DType.int64)
        results, steps = tuple(y.ref for y in b.outputs), tuple(y.strides[0] for y in b.outputs[:3])
        arguments = GroupArguments(x.ref, x.shape, x.strides, results, steps, entries.ref)
        b.launch(GroupRows(x.type, op.sorts, op.joins_nan), arguments, 1)

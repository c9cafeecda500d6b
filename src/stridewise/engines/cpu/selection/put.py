"""Assigning at indices: a copy, then walks over the updates in their order.

An item owns a block of an axis that the result has too, so it needs no atomics. Sums and products of floats, and means,
are kept in 64 bits beside the result, since one element may take every term. Where updates are few, one more walk
starts those totals and another stores them; where they are many, passes over the whole result do.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from stridewise import layout
from stridewise.codegen import F64, I64, Address, Index, Int, Kernel, Pointer, Type, Value
from stridewise.engines.arrays import Array, Axis, axes_of, ceil_div
from stridewise.engines.cpu import loops
from stridewise.engines.cpu.builder import ITEM_ELEMENTS, Builder, CpuEngine, even_block
from stridewise.engines.cpu.elementwise.pointwise import add_copy, add_fill, add_map
from stridewise.engines.cpu.elementwise.reduce import COMBINE, no_terms
from stridewise.engines.cpu.indexing.lookup import Lookup, offset_of
from stridewise.engines.registry import register
from stridewise.ir.formula import IDENTITY, Formula
from stridewise.ir.ops import Pointwise
from stridewise.ir.ops.integers import floor_quotient
from stridewise.ir.ops.reduce import neutral
from stridewise.ir.ops.selection.put import Put
from stridewise.ir.types import FLOATS, DType
from stridewise.layout.symbolic import known, maximum, typical

_LEAST_RUN = 256  # elements of the result that lie together in an item, so that threads seldom share a line

Visit = Callable[[Value, Callable[[], Value], int], None]  # of an offset in the result, its updates, and their lanes


class PutArguments(NamedTuple):
    sources: tuple[Address, ...]  # the updates, then the indices
    axes: tuple[Axis, ...]  # with the result's stride last
    block: Int
    lookup: Lookup
    y: Address
    totals: Address | None  # these two have the result's layout
    counts: Address | None


@dataclass(frozen=True)
class PutUpdates:
    """Items share out axis number `split`. The indices stay the same from axis number `steady` inwards."""

    types: tuple[Type, ...]
    how: str
    include_self: bool
    is_sparse: bool
    split: int | None
    steady: int
    lanes: int

    def emit(self, k: Kernel) -> None:
        a = k.read(PutArguments)
        y, wide = a.y.cast(self.types[0]), F64 if self.types[0].is_float else I64
        totals = y if a.totals is None else a.totals.cast(wide)
        compute = totals.type.computed if wide.is_float else I64
        how, counts = self.how.replace("mean", "sum"), None if a.counts is None else a.counts.cast(I64)

        def begin(at: Value, _: Callable[[], Value], lanes: int) -> None:
            (totals + at).store((y + at).load(lanes) if self.include_self else no_terms(k, how, wide, lanes))
            if counts:
                (counts + at).store(k.constant(self.include_self, I64, lanes))

        def take(at: Value, updates: Callable[[], Value], lanes: int) -> None:
            new = updates()
            if how != "replace":
                new = COMBINE[how]((totals + at).load(lanes).to(compute), new.to(compute))
            (totals + at).store(new)
            if counts:
                (counts + at).store((counts + at).load(lanes) + 1)

        def end(at: Value, _: Callable[[], Value], lanes: int) -> None:
            total = (totals + at).load(lanes)
            if counts:
                count = (counts + at).load(lanes).to(wide)
                total = (total if wide.is_float else k.select(total < 0, total - count + 1, total)) / count
            (y + at).store(total)

        # Read once, since for all that LLVM knows any store could change them.
        axes = [Axis(axis.size, tuple(axis.strides)) for axis in a.axes]
        lookup = Lookup(tuple(a.lookup.sizes), tuple(a.lookup.strides), a.lookup.wraps, a.lookup.status)
        held = PutArguments((), tuple(axes), a.block, lookup, None, None, None)
        sources = [source.cast(element) for source, element in zip(a.sources, self.types, strict=True)]
        for visit in (begin, take, end) if self.is_sparse else (take,):
            self._walk(k, held, visit, 0, sources, 0)

    def _walk(self, k: Kernel, a: PutArguments, visit: Visit, depth: int, sources: list[Pointer], at: Index) -> None:
        if depth == self.steady:
            at = offset_of(k, a.lookup, sources[1:]) + at
        if depth == len(a.axes):
            visit(k.unify(at)[0], sources[0].load, 1)
            return
        size, (*steps, step) = a.axes[depth].size, a.axes[depth].strides
        start, stop = (k.item * a.block, k.min((k.item + 1) * a.block, size)) if depth == self.split else (0, size)
        if depth == len(a.axes) - 1 and self.lanes > 1:
            whole = stop - (stop - start) % self.lanes
            with k.loop(start, whole, self.lanes) as place:
                visit(place + at, lambda: (sources[0] + place * steps[0]).load(self.lanes, steps[0]), self.lanes)
            start = whole
        with k.loop(start, stop) as place:
            self._walk(k, a, visit, depth + 1, loops.moved(sources, steps, place), place * step + at)


def _add_walks(b: Builder, op: Put, totals: Array | None, counts: Array | None, is_sparse: bool) -> None:
    (_, *sources), (y,) = b.inputs, b.outputs
    shape = sources[0].shape
    moving = y.at(0, shape, (0 if dim is None else y.strides[dim] for dim in op.along))
    in_order = moving._replace(layout=layout.contiguous(shape))
    axes = [Axis(size, strides[1:]) for size, strides in axes_of([in_order, *sources, moving], shape, 0)]
    varying = [n for n, axis in enumerate(axes) if not all(known(stride == 0) for stride in axis.strides[1:-1])]
    steady = max(varying, default=-1) + 1
    by_vectors = steady < len(axes) and known(axes[-1].strides[-1] == 1) and known(axes[-1].strides[0] <= 1)

    owned = [n for n, axis in enumerate(axes) if not known(axis.strides[-1] == 0)]
    split = max(owned, key=lambda n: typical(axes[n].size * axes[n].strides[-1]), default=None)
    block, items = 1, 1
    if split is not None:
        extent, others = axes[split].size, math.prod(axis.size for n, axis in enumerate(axes) if n != split)
        least = max(_LEAST_RUN // max(typical(axes[split].strides[-1]), 1), 1)
        block = even_block(extent, ITEM_ELEMENTS // maximum(others, 1), least)
        items = ceil_div(extent, block)

    arguments = PutArguments(
        tuple(source.ref for source in sources),
        tuple(loops.axis_arguments(axis, (0, 1) if axis is axes[-1] else (0,)) for axis in axes),
        block,
        Lookup(tuple(y.shape[dim] for dim in op.dims), tuple(y.strides[dim] for dim in op.dims), op.wraps),
        y.ref,
        *(None if array is None else array.ref for array in (totals, counts)),
    )
    types, lanes = tuple(source.type for source in sources), b.target.lanes(y.type.computed) if by_vectors else 1
    b.launch(PutUpdates(types, op.how, op.include_self, is_sparse, split, steady, lanes), arguments, items)


@register
class PutEngine(CpuEngine):
    name = "cpu.put"
    ops = (Put,)

    def add_launches(self, b: Builder) -> None:
        op, (x, updates, *_), (y,) = b.problem.op, b.inputs, b.outputs
        assert isinstance(op, Put)
        is_exact = op.how in ("max", "min") or (op.how != "mean" and y.dtype not in FLOATS)
        in_place = op.how == "replace" or (is_exact and op.include_self)
        is_dense = not in_place and typical(updates.layout.numel) >= typical(y.layout.numel)
        wide = DType.float64 if y.dtype in FLOATS else DType.int64
        totals = None if in_place else b.temp(y.layout, wide)
        counts = b.temp(y.layout, DType.int64) if op.how == "mean" or (is_dense and not op.include_self) else None
        if not (totals and is_dense):
            add_copy(b, x, y)
            b.in_cases(lambda: _add_walks(b, op, totals, counts, not in_place), updates.shape)
            return

        def result(old: Any, total: Any, count: Any) -> Any:
            terms = count.maximum(1) if op.how == "mean" else 1
            return (count > 0).where(total / terms if y.dtype in FLOATS else floor_quotient(total, terms), old)

        if op.include_self:
            add_map(b, Pointwise(IDENTITY, (wide,), wide), [x], [totals])
        else:
            add_fill(b, totals, neutral(op.how.replace("mean", "sum"), wide))
        if counts:
            add_fill(b, counts, int(op.include_self))
        b.in_cases(lambda: _add_walks(b, op, totals, counts, False), updates.shape)
        if counts:
            add_map(b, Pointwise(Formula.trace(result, 3), (y.dtype,), wide), [x, totals, counts], [y])
        else:
            add_copy(b, totals, y)

"""Sums, means, products and extrema of a formula.

A launch reduces one dimension, in chunks. What is left is reduced by the next, so the order of the additions is fixed
by the shape alone. Long sums of float32 are kept in float64, so that they do not drift and the mean of a constant is
that constant. Four terms are first added in pairs, which spares most conversions and is exact if they are equal.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stridewise.codegen import F32, Index, Int, Kernel, Pointer, Real, Type, Value, maths
from stridewise.engines.arrays import TYPES, Array, Axis, axes_of, ceil_div
from stridewise.engines.cpu import loops
from stridewise.engines.cpu.builder import ITEM_ELEMENTS, Builder, CpuEngine, even_block
from stridewise.engines.cpu.formulas import evaluate, is_heavy
from stridewise.engines.registry import register
from stridewise.ir.formula import Formula
from stridewise.ir.ops import Pointwise, Reduce
from stridewise.ir.ops.reduce import neutral
from stridewise.ir.types import DType
from stridewise.layout import Layout, broadcast_shapes
from stridewise.layout.symbolic import Size, greatest, is_open, known, maximum, minimum, typical

_TERMS = 256  # for one accumulator
_AHEAD = 24  # terms
_SHORT = 16  # terms that a sum, but not a mean, may add up in float32
COMBINE = {"sum": Value.__add__, "prod": Value.__mul__, "max": maths.maximum, "min": maths.minimum}


class ReductionArguments(NamedTuple):
    nest: loops.Nest
    terms: Axis
    columns: Axis
    chunk: Int
    chunks: Int
    blocks: Int
    units: Int
    per_item: Int
    divisor: Real | None


def no_terms(k: Kernel, how: str, element: Type, lanes: int) -> Value:
    return k.constant(neutral(how, DType.float64 if element.is_float else DType.int64), element, lanes)


def _prefetch(pointers: Sequence[Pointer], down: Sequence[Index], across: Sequence[Index], lanes: int) -> None:
    """A few lines out of each row are a walk that the processor's own prefetchers follow badly."""
    for pointer, step, stride in zip(pointers, down, across, strict=True):
        if isinstance(step, Value) and isinstance(stride, int) and stride == 1:
            for lane in range(0, lanes, 64 // pointer.type.size):
                (pointer + step * _AHEAD + lane).prefetch(2)


@dataclass(frozen=True)
class Reduction:
    """A unit of work reduces one chunk of `terms`, for `lanes` neighbouring columns or, if `along`, for one.

    With `along`, the vectors lie along the terms instead, and their lanes are combined at the end.
    """

    how: str
    compute: Type
    kept: Type  # of the accumulators
    lanes: int
    along: bool
    types: tuple[Type, ...]  # of the inputs, then of the results
    formula: Formula

    def emit(self, k: Kernel) -> None:
        a = k.read(ReductionArguments)
        arity, width = self.formula.arity, 1 if self.along else self.lanes
        chunk, per_item = a.chunk, a.per_item
        down, across = list(a.terms.strides), list(a.columns.strides)
        with k.loop(k.item * per_item, k.min((k.item + 1) * per_item, a.units)) as unit:
            outer, part, block = k.unravel(unit, [a.chunks, a.blocks])
            column = k.min(block * width, a.columns.size - width)
            pointers = loops.moved(loops.outer_pointers(k, a.nest, self.types, outer), across, column)
            start, stop = part * chunk, k.min((part + 1) * chunk, a.terms.size)
            totals = self._totals(k, pointers[:arity], down[:arity], across[:arity], start, stop)
            for index, total in enumerate(totals, arity):
                scaled = total if (divisor := a.divisor) is None else total / divisor.to(total.type)
                (pointers[index] + down[index] * part).store(scaled, across[index])

    def _totals(
        self,
        k: Kernel,
        pointers: Sequence[Pointer],
        down: Sequence[Index],
        across: Sequence[Index],
        start: Value,
        stop: Value,
    ) -> list[Value]:
        combine = COMBINE[self.how]
        kept, in_pairs = self.kept, self.kept is not self.compute and not is_heavy(self.formula)

        def accumulate(first: Value, last: Value, lanes: int, step: int, spacing: Sequence[Index]) -> list[Value]:
            totals = [k.var(no_terms(k, self.how, kept, lanes)) for _ in self.formula.results]

            def combined(term: Value, count: int) -> list[Value]:
                if count > 1:
                    halves = (combined(term + half * step, count // 2) for half in (0, count // 2))
                    return list(map(combine, *halves))
                at = loops.moved(pointers, down, term)
                if not self.along:
                    _prefetch(at, down, across, lanes)
                values = [pointer.load(lanes, stride) for pointer, stride in zip(at, spacing, strict=True)]
                return [value.to(self.compute) for value in evaluate(k, self.formula, self.compute, values, lanes)]

            for count in (4, 1) if in_pairs and lanes > 1 else (1,):
                end = last - (last - first) % (count * step)
                with k.loop(first, end, count * step) as term:
                    for total, value in zip(totals, combined(term, count), strict=True):
                        total.value = combine(total.value, value.to(kept))
                first = end
            return [total.value for total in totals]

        if not self.along:
            return accumulate(start, stop, self.lanes, 1, across)
        rest = stop - (stop - start) % self.lanes
        most = accumulate(start, rest, self.lanes, self.lanes, down)
        return [combine(a.reduce(combine), b) for a, b in zip(most, accumulate(rest, stop, 1, 1, down), strict=True)]


def add_reduce(
    b: Builder, how: str, op: Pointwise, inputs: Sequence[Array], outputs: Sequence[Array], divisor: int | None = None
) -> None:
    """Reduce each result of `op` over the dimensions in which the outputs have size 1, and divide by `divisor`."""
    b.in_cases(lambda: _add_reduce(b, how, op, inputs, outputs, divisor), outputs[0].shape)


def _chunks(terms: Size, limit: int, multiple: int) -> tuple[Size, Size]:
    """Their size and number. Open terms have one chunk or few, so that the launches to follow are known."""
    if not is_open(terms):
        chunk = even_block(terms, limit, multiple)
        return chunk, max(ceil_div(terms, chunk), 1)
    if typical(terms) <= limit or greatest(terms) <= _TERMS:
        return terms, 1
    chunk = even_block(terms, maximum(limit, ceil_div(terms, _TERMS) + multiple), multiple)
    return chunk, minimum(maximum(ceil_div(terms, chunk), 1), _TERMS)


def _add_reduce(
    b: Builder, how: str, op: Pointwise, inputs: Sequence[Array], outputs: Sequence[Array], divisor: int | None
) -> None:
    shape = broadcast_shapes(*(array.shape for array in inputs))
    arity, compute = len(inputs), TYPES[op.compute]
    sized = [typical(array.layout) for array in inputs]
    leader = max(
        range(arity), key=lambda i: math.prod(n for n, s in zip(sized[i].shape, sized[i].strides, strict=True) if s)
    )
    axes = axes_of([*inputs, *outputs], shape, leader)
    none = Axis(1, (0,) * (arity + len(outputs)))

    def is_kept(axis: Axis) -> bool:
        return not known(axis.strides[arity] == 0)

    reduced = [axis for axis in axes if not is_kept(axis)]
    terms = next((axis for axis in reduced if known(axis.size == 0)), reduced[-1] if reduced else none)
    along = bool(axes) and terms is axes[-1]
    outer = [axis for axis in axes if axis is not terms and (not known(terms.size == 0) or is_kept(axis))]
    columns = outer.pop() if outer and not along else none

    vectors = max(1, min(4, b.target.registers // (2 * (arity + len(outputs)))))
    run = max(typical(terms.size) // 2, 8 * is_open(terms.size)) if along else columns.size
    lanes = loops.fitting_lanes(run, b.target.lanes(compute) * vectors)
    if along and typical(terms.size) < 256:
        lanes = min(lanes, b.target.lanes(compute))  # the scalar tail would outweigh the gain
    chunk, chunks = _chunks(terms.size, *((_TERMS * lanes, lanes) if along else (_TERMS, 1)))

    results = list(outputs)
    final = known(chunks == 1) and all(map(is_kept, (*outer, *[columns] * (columns is not none))))
    is_short = final and divisor is None and known(terms.size <= _SHORT * (lanes if along else 1))
    partial = DType.float64 if how in ("sum", "prod") and compute is F32 and not is_short else op.compute
    if not final:  # partial results, dense in the order (outer axes, chunk, column)
        sizes = [*(axis.size for axis in outer), chunks, columns.size]
        dense = [math.prod(sizes[index + 1 :]) for index in range(len(sizes))]
        results = [b.temp(Layout(sizes, dense), partial, y.constant) for y in outputs]
        spread = [*outer, none, columns]
        kept = [size if is_kept(axis) else 1 for size, axis in zip(sizes, spread, strict=True)]
        outputs = [y.at(0, kept, (axis.strides[index] for axis in spread)) for index, y in enumerate(outputs, arity)]
        *outer, terms, columns = (
            Axis(axis.size, (*axis.strides[:arity], *[stride] * len(results)))
            for axis, stride in zip((*outer, terms, columns), dense, strict=True)
        )

    blocks = 1 if along else ceil_div(columns.size, lanes)
    units = math.prod(axis.size for axis in outer) * chunks * blocks
    per_item = even_block(units, ITEM_ELEMENTS // maximum(chunk * (1 if along else lanes), 1))
    arguments = ReductionArguments(
        loops.nest_of([*inputs, *results], outer),
        loops.axis_arguments(terms, (0, 1) if along else (0,)),
        loops.axis_arguments(columns, (0, 1)),
        *(chunk, chunks, blocks, units, per_item),
        divisor * 1.0 if final and divisor is not None else None,
    )
    types = tuple(array.type for array in (*inputs, *results))
    kernel = Reduction(how, compute, TYPES[partial], lanes, along, types, op.formula)
    b.launch(kernel, arguments, ceil_div(units, per_item), ahead=outputs[0].constant)
    if not final:
        same = Pointwise(Formula.trace(lambda *totals: totals, len(results)), op.dtypes, partial)
        add_reduce(b, how, same, results, outputs, divisor)


@register
class ReduceEngine(CpuEngine):
    name = "cpu.reduce"
    ops = (Reduce,)

    def add_launches(self, b: Builder) -> None:
        op = b.problem.op
        assert isinstance(op, Reduce)
        shape = op.prologue.infer(*(spec.type for spec in b.problem.inputs))[0].shape
        divisor = math.prod(shape[dim] for dim in op.dims) if op.how == "mean" else None
        add_reduce(b, "sum" if op.how == "mean" else op.how, op.prologue, b.inputs, b.outputs, divisor)

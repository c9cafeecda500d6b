"""Sums, means and extrema of a formula, and layer norm. The shape and the card fix the order of additions."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace

from stridewise import layout
from stridewise.engines.arrays import Array, ceil_div
from stridewise.engines.cuda.triton.builder import Builder, TritonEngine, candidate
from stridewise.engines.cuda.triton.language import Var
from stridewise.engines.cuda.triton.maths import Maths
from stridewise.engines.cuda.triton.pointwise import merged, pointwise
from stridewise.engines.cuda.triton.tiles import TILE, Span, Tile, block_for
from stridewise.engines.protocol import Candidate, Declined, Problem
from stridewise.engines.registry import register
from stridewise.ir.formula import Formula
from stridewise.ir.ops import Normalize, Pointwise, Reduce
from stridewise.ir.types import FLOATS, DType, Shape

_NEUTRAL = {"sum": 0, "max": -math.inf, "min": math.inf}
_ROW = 4096  # the longest row that layer norm keeps in registers
_LEAST_BLOCKS = 8  # that are worth a program of their own


def _across(how: str, block: Var, axis: int) -> Var:
    if how == "sum":
        return block.sum(axis)
    extreme = block.max(axis) if how == "max" else -(-block).max(axis)
    return (block.ne(block).to("int32").sum(axis) > 0).where(math.nan, extreme)


def _totals(
    maths: Maths, how: str, count: int, blocks: int, tile_at: Callable[..., Tile], terms: Callable[..., list[Var]]
) -> list[Var]:
    """`count` sums or extrema of `terms(tile_at(block))`, over the blocks and along the tiles' second span."""
    k, first, neutral = maths.k, tile_at(0), maths.number(_NEUTRAL[how])
    combine = {"sum": operator.add, "max": maths.maximum, "min": maths.minimum}[how]
    totals = [k.variable(neutral, first.shape) for _ in range(count)]
    for block in k.range(blocks):
        tile = first if blocks == 1 else tile_at(block)
        inside = tile.parts[1].mask
        for total, term in zip(totals, terms(tile), strict=True):
            total.assign(combine(total, term if inside is None else inside.where(term, neutral)))
    return [_across(how, total, first.parts[1].span.axis) for total in totals]


def add_reduce(
    b: Builder,
    how: str,
    op: Pointwise,
    inputs: Sequence[Array],
    outputs: Sequence[Array],
    shape: Shape,
    divisor: int | None,
    split: bool,
) -> None:
    """Reduce each result of `op` over the dimensions of `shape` in which the outputs have size 1, and divide.

    With `split`, a sum with too few results to fill the card is cut into parts, which a second launch adds up.
    """
    leader = max(range(len(inputs)), key=lambda i: layout.span(inputs[i].layout))
    arrays, shape = merged([*inputs, *outputs], shape, leader)
    inputs, outputs = arrays[: len(inputs)], arrays[len(inputs) :]
    reduced = tuple(dim for dim, stride in enumerate(outputs[0].strides) if stride == 0)
    kept = tuple(dim for dim in range(len(shape)) if dim not in reduced)
    along = len(shape) - 1 in reduced
    outer, inner = (kept, reduced) if along else (reduced, kept)
    columns = Span(shape, inner, 1, block_for(math.prod(shape[dim] for dim in inner), TILE if along else 64))
    rows = Span(shape, outer, 0, block_for(math.prod(shape[dim] for dim in outer), TILE // columns.block))
    results, terms = (rows, columns) if along else (columns, rows)
    parts = max(1, min(8 * b.device.processors // results.blocks, terms.blocks // _LEAST_BLOCKS)) if split else 1
    share = ceil_div(terms.blocks, parts)
    parts = ceil_div(terms.blocks, share)

    k = b.kernel("reduce", math.prod(shape))
    # The mean of a constant must be that constant, or a norm of it is noise. Halves have bits to spare in float32.
    is_single = op.compute is DType.float32 and inputs[leader].dtype is DType.float32
    wide = DType.float64 if how == "sum" and is_single else op.compute
    maths = Maths(k, wide)
    part, mine = k.program // results.blocks, results.place(k, k.program % results.blocks)

    def tile_at(block: Var | int) -> Tile:
        return Tile(k, (mine, terms.place(k, part * share + block, terms.extent)))

    def terms_of(tile: Tile) -> list[Var]:
        return [term if wide is op.compute else term.to(wide) for term in tile.evaluate(op, inputs)]

    totals = _totals(maths, how, len(outputs), share, tile_at, terms_of)
    if parts == 1:
        tile = tile_at(0)
        for output, total in zip(outputs, totals, strict=True):
            tile.store(output, total if divisor is None else maths.div(total, maths.number(divisor)), wide)
        b.launch(k.finish(results.blocks))
        return
    sizes = tuple(1 if dim in reduced else size for dim, size in enumerate(shape))
    partial = [b.temp(layout.contiguous((parts, *sizes)), wide) for _ in outputs]
    for array, total in zip(partial, totals, strict=True):
        k.store(array, part * results.extent + mine.flat, total, mine.mask)
    b.launch(k.finish(results.blocks * parts))
    same = Pointwise(Formula.trace(lambda *sums: sums, len(outputs)), op.dtypes, wide)
    add_reduce(
        b, how, same, partial, [y.at(0, sizes, y.strides) for y in outputs], (parts, *sizes), divisor, split=False
    )


def split_or_whole(problem: Problem, add_launches: Callable[..., None]) -> list[Candidate]:
    """A sum that may be split, then one that needs no workspace."""
    split = candidate(problem, add_launches, {"split": True})
    return [split, candidate(problem, add_launches, {"split": False}, cost=2 * split.cost)]


@register
class ReduceEngine(TritonEngine):
    name = "triton.reduce"
    ops = (Reduce,)

    def offer(self, problem: Problem) -> Sequence[Candidate]:
        assert isinstance(problem.op, Reduce)
        if problem.op.how in ("max", "min") and problem.op.prologue.compute not in FLOATS:
            raise Declined("it takes extrema of floating-point numbers only")
        return split_or_whole(problem, self.add_launches)

    def add_launches(self, b: Builder, split: bool = True) -> None:
        op = b.problem.op
        assert isinstance(op, Reduce)
        shape = tuple(layout.broadcast_shapes(*(x.shape for x in b.inputs)))
        divisor = math.prod(shape[dim] for dim in op.dims) if op.how == "mean" else None
        if 0 in shape:
            nothing = Formula.trace(lambda: [0 if divisor is None else math.nan] * len(b.outputs), 0)
            b.launch(pointwise(b, replace(op.prologue, formula=nothing), [], b.outputs))
        else:
            add_reduce(b, op.how.replace("mean", "sum"), op.prologue, b.inputs, b.outputs, shape, divisor, split)


@register
class NormalizeEngine(TritonEngine):
    """The mean, then the variance about it, then the result. A row of one block is read once."""

    name = "triton.layer_norm"
    ops = (Normalize,)

    def add_launches(self, b: Builder) -> None:
        op, x = b.problem.anchor, b.inputs[0]
        assert isinstance(op, Normalize)
        compute, last, k = x.dtype.accumulator, len(x.shape) - 1, b.kernel("layer_norm")
        columns = Span(x.shape, (last,), 1, block_for(x.shape[-1], _ROW))
        rows = Span(x.shape, tuple(range(last)), 0, block_for(math.prod(x.shape[:-1]), max(TILE // columns.block, 1)))
        mine, maths = rows.place(k, k.program, k.bound(rows.extent)), Maths(k, compute)

        def tile_at(block: Var | int) -> Tile:
            return Tile(k, (mine, columns.place(k, block)))

        whole = tile_at(0).load(x, compute) if columns.blocks == 1 else None

        def means_of(count: int, function: Callable[[Var], list[Var]]) -> list[Var]:
            totals = _totals(
                maths, "sum", count, columns.blocks, tile_at, lambda t: function(whole or t.load(x, compute))
            )
            return [maths.div(total, maths.number(columns.extent)) for total in totals]

        (rough,) = means_of(1, lambda value: [value])
        if x.dtype is compute:  # the second pass also finds what the first lost, so that a constant gives zeros
            error, square = means_of(2, lambda value: [value - rough, (value - rough) * (value - rough)])
            mean, variance = rough + error, maths.maximum(square - error * error, maths.number(0))
        else:
            mean, (variance,) = rough, means_of(1, lambda value: [(value - rough) * (value - rough)])
        factor = maths.div(maths.number(1), maths.sqrt(variance + maths.number(op.eps)))
        for block in k.range(columns.blocks):
            tile = tile_at(block)
            b.store_result(tile, ((whole or tile.load(x, compute)) - mean) * factor)
        if op.statistics:
            for output, value in zip(b.outputs[-2:], (mean, factor), strict=True):
                tile_at(0).store(output, value, compute)
        b.launch(k.finish(rows.blocks, warps=4 if columns.block <= 2 * TILE else 8))

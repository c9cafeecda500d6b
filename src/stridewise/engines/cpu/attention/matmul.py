"""Products of two batches of matrices, at any strides. The right one is packed block by block, in scratch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stridewise.codegen import Index, Int, Kernel, Type
from stridewise.engines.arrays import Array, broadcast_strides, ceil_div
from stridewise.engines.cpu import costs
from stridewise.engines.cpu.attention.blocks import Batch, Tiling, adding, batch_of, blocks_at, clear, in_dtype, pack
from stridewise.engines.cpu.builder import Builder, CpuEngine, candidate, even_block, target_of
from stridewise.engines.cpu.formulas import evaluate
from stridewise.engines.protocol import Candidate, Problem
from stridewise.engines.registry import register
from stridewise.ir.formula import Formula
from stridewise.ir.ops import MatMul
from stridewise.layout.symbolic import known, maximum, minimum

_DEPTH = 128  # rows of a panel, which stays in L1
_TILES = 64  # that share one packing of it


class ProductArguments(NamedTuple):
    batch: Batch  # the two factors, the epilogue's operands, and its results
    rows: Int
    columns: Int
    depth: Int
    row_block: Int
    depth_block: Int


@dataclass(frozen=True)
class BatchedProduct:
    """An item is a block of rows times a panel of columns, of one matrix. Its sums wait in scratch for the epilogue."""

    tiling: Tiling
    types: tuple[Type, ...]
    formula: Formula

    def emit(self, k: Kernel) -> None:
        a, t = k.read(ProductArguments), self.tiling
        position, row_part, part = k.unravel(k.item, [ceil_div(a.rows, a.row_block), t.parts(a.columns)])
        top, (first, columns) = row_part * a.row_block, t.part(k, a.columns, part)
        rows = k.min(a.row_block, a.rows - top)
        left, right, *others = blocks_at(k, a.batch, self.types, position)
        panel, sums = t.panels(k, a.depth_block, a.row_block)
        clear(k, sums.start, (rows + t.rows) * t.width)
        with k.loop(0, a.depth, a.depth_block) as start:
            depth = k.min(a.depth_block, a.depth - start)
            pack(k, right.shifted(start, first), panel, depth, columns)
            for offsets in t.branches(k, columns):
                t.multiply(k, left.shifted(top, start), panel, (rows, depth, offsets), adding(sums))

        blocks = [block.shifted(top, first) for block in others]
        operands, results = blocks[: self.formula.arity - 1], blocks[self.formula.arity - 1 :]

        def finish(row: Index, column: Index, lanes: int) -> None:
            values = [block.at(row, column).load(lanes, block.across) for block in (sums, *operands)]
            for block, result in zip(results, evaluate(k, self.formula, t.element, values, lanes), strict=True):
                block.at(row, column).store(result, block.across)

        for lanes, applies in ((t.lanes, columns >= t.lanes), (1, columns < t.lanes)):
            with k.when(applies), k.loop(rows) as row, k.loop(0, columns, lanes) as column:
                finish(row, k.min(column, columns - lanes), lanes)


def _transposed(array: Array, shape: Sequence[int]) -> Array:
    *strides, down, across = broadcast_strides(array, shape)
    return array.at(0, (*shape[:-2], shape[-1], shape[-2]), (*strides, across, down))


def _add_product(b: Builder) -> None:
    (left, right, *operands), op = b.inputs, b.problem.epilogue
    others, shape, depth = [*operands, *b.outputs], b.outputs[0].shape, left.shape[-1]
    *batch, rows, columns = shape
    if not known(rows == 1) and known(b.outputs[0].strides[-2] == 1):  # vectors lie along what the result has innermost
        left, right = _transposed(right, right.shape), _transposed(left, left.shape)
        others, rows, columns = [_transposed(array, shape) for array in others], columns, rows
    tiling = Tiling.of(left.dtype, b.target)
    arrays = [in_dtype(b, left, left.dtype.accumulator), right, *others]
    panels = math.prod(batch) * tiling.parts(columns)
    limit = minimum(_TILES * tiling.rows, maximum(ceil_div(rows * panels, 2 * b.threads), 8 * tiling.rows))
    row_block, depth_block = even_block(rows, limit, tiling.rows), even_block(depth, _DEPTH)
    arguments = ProductArguments(batch_of(arrays, tuple(batch)), rows, columns, depth, row_block, depth_block)
    kernel = BatchedProduct(tiling, tuple(array.type for array in arrays), op.formula)
    b.launch(kernel, arguments, panels * ceil_div(rows, row_block), tiling.scratch(depth_block, row_block))


@register
class MatMulEngine(CpuEngine):
    name = "cpu.matmul"
    ops = (MatMul,)

    def offer(self, problem: Problem) -> Sequence[Candidate]:
        cycles = Tiling.of(problem.inputs[0].dtype, target_of(problem)).cycles(problem.flops // 2)
        return [candidate(problem, _add_product, cost=costs.seconds_of(problem, cycles))]

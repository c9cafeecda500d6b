"""The gradients of attention. Each block of weights is worked out again from the log-sum-exp, and used up at once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stridewise.codegen import Index, Int, Kernel, Real, Type, Value, maths
from stridewise.engines.arrays import ceil_div
from stridewise.engines.cpu import costs
from stridewise.engines.cpu.attention.blocks import (
    Batch,
    Block,
    NextHead,
    Tiling,
    adding,
    batch_of,
    blocks_at,
    clear,
    copy,
    pack,
    packed_heads,
    prefetched_columns,
    storing,
)
from stridewise.engines.cpu.attention.scores import Scoring, along_queries, key_block, where_kept
from stridewise.engines.cpu.builder import Builder, CpuEngine, candidate, target_of
from stridewise.engines.protocol import Candidate, Problem
from stridewise.engines.registry import register
from stridewise.ir.ops import AttentionGrad
from stridewise.ir.ops.attention import gain_of
from stridewise.layout.symbolic import typical

_BLOCK_BYTES = 16 << 10
_PREFETCHED_ROWS = 256  # longer heads have arithmetic enough to outweigh the loads


class BackwardArguments(NamedTuple):
    batch: Batch  # q, k, v, dy, y, the log-sum-exp, the operands of the scores, dq, dk and dv
    queries: Int
    keys: Int
    depth: Int
    width: Int
    key_block: Int
    scale: Real
    gain: Real  # of the weights that dropout keeps


def _heights(t: Tiling, a: BackwardArguments) -> list[Int]:
    """Of the panels in scratch, in the order in which `emit` names them."""
    wide = [t.parts(size) * rows for size in (a.depth, a.width) for rows in (t.width, a.keys + t.rows)]
    return [a.depth, a.width, a.width, a.depth, a.key_block, a.key_block, 2, *wide]


@dataclass(frozen=True)
class _Sums:
    """A gradient with a row for each key, [keys, size], and the block of rows that is added to it, [queries, size].

    Both lie in scratch as panels of columns, one after the other.
    """

    tiling: Tiling
    factor: Block
    sums: Block
    keys: Value
    size: Value

    def _panel(self, part: Index) -> tuple[Block, Block]:
        t = self.tiling
        return self.factor.shifted(part * t.width), self.sums.shifted(part * (self.keys + t.rows))

    def clear(self, k: Kernel) -> None:
        t = self.tiling
        clear(k, self.sums.start, t.parts(self.size) * (self.keys + t.rows) * t.width)

    def load(self, k: Kernel, source: Block, count: Value) -> None:
        with k.loop(self.tiling.parts(self.size)) as part:
            first, columns = self.tiling.part(k, self.size, part)
            pack(k, source.shifted(0, first), self._panel(part)[0], count, columns)

    def add(self, k: Kernel, left: Block, start: Value, extents: tuple[Value, Value], meanwhile: NextHead) -> None:
        """sums[start:] += left, of these extents, times the factor. Only a last block may end within a tile."""
        t = self.tiling
        with k.loop(t.parts(self.size)) as part:
            factor, sums = self._panel(part)
            for offsets in t.branches(k, t.part(k, self.size, part)[1]):
                t.multiply(k, left, factor, (*extents, offsets), adding(sums.shifted(start)), meanwhile=meanwhile)

    def store(self, k: Kernel, destination: Block) -> None:
        with k.loop(self.tiling.parts(self.size)) as part:
            first, columns = self.tiling.part(k, self.size, part)
            copy(k, self._panel(part)[1], destination.shifted(0, first), self.keys, columns)


@dataclass(frozen=True)
class AttentionBackward:
    """An item is a head, so that no two threads add to one gradient. It goes through panels of queries."""

    tiling: Tiling
    height: int
    types: tuple[Type, ...]
    scoring: Scoring
    prefetched: int  # columns

    def emit(self, k: Kernel) -> None:
        a, t = k.read(BackwardArguments), self.tiling
        q, keys, values, dy, y, statistics, *operands, dq, dk, dv = blocks_at(k, a.batch, self.types, k.item)
        kept = operands.pop() if self.scoring.drops else None
        queries, losses, results, dq_sums, weights, slopes, rows, *wide = t.panels(k, *_heights(t, a))
        dk_sums, dv_sums = _Sums(t, wide[0], wide[1], a.keys, a.depth), _Sums(t, wide[2], wide[3], a.keys, a.width)
        coming = blocks_at(k, a.batch, self.types, k.item + 1)
        ahead = NextHead(k, [*coming[:5], *coming[-3:]], self.prefetched, 0, k.min(a.queries, _PREFETCHED_ROWS))
        dk_sums.clear(k)
        dv_sums.clear(k)
        with k.loop(t.parts(a.queries)) as part:
            first, count = t.part(k, a.queries, part)
            for source, panel, size in ((q, queries, a.depth), (dy, losses, a.width), (y, results, a.width)):
                pack(k, source.shifted(first).transposed, panel, size, count)
            pack(k, statistics.shifted(first).transposed, rows, 1, count)
            dk_sums.load(k, q.shifted(first), count)
            dv_sums.load(k, dy.shifted(first), count)
            clear(k, dq_sums.start, (a.depth + t.rows) * t.width)
            with k.loop(0, count, t.lanes) as v:  # the weighted mean of each query's gradients for its weights
                mean = k.var(k.constant(0, t.element, t.lanes))
                with k.loop(a.width) as row:
                    mean.value = k.fma(losses.at(row, v).load(t.lanes), results.at(row, v).load(t.lanes), mean.value)
                rows.at(1, v).store(mean.value)

            seen = self.scoring.keys_seen(k, a.keys, ceil_div(first + count, t.rows) * t.rows)  # in whole tiles
            with k.loop(0, seen, a.key_block) as start:
                size = k.min(a.key_block, seen - start)
                for offsets in t.branches(k, count):
                    t.multiply(
                        k, keys.shifted(start), queries, (size, a.depth, offsets), storing(weights), meanwhile=ahead
                    )
                    t.multiply(
                        k, values.shifted(start), losses, (size, a.width, offsets), storing(slopes), meanwhile=ahead
                    )
                scale = a.scale.to(t.element)
                with k.loop(size) as row, k.loop(0, count, t.lanes) as v:
                    scaled = weights.at(row, v).load(t.lanes) * scale
                    score = self.scoring.score(k, scaled, operands, first + v, start + row)
                    weight = maths.decay(score - rows.at(0, v).load(t.lanes))
                    loss, used = slopes.at(row, v).load(t.lanes), weight
                    if kept:
                        gain = where_kept(k, kept, a.gain.to(t.element).splat(t.lanes), first + v, start + row)
                        loss, used = loss * gain, weight * gain
                    weights.at(row, v).store(used)
                    slopes.at(row, v).store((loss - rows.at(1, v).load(t.lanes)) * scale * weight)
                for offsets in t.branches(k, count):
                    extents = (a.depth, size, offsets)
                    t.multiply(k, keys.shifted(start).transposed, slopes, extents, adding(dq_sums), self.height, ahead)
                dk_sums.add(k, slopes, start, (size, count), ahead)
                dv_sums.add(k, weights, start, (size, count), ahead)
            copy(k, dq_sums.transposed, dq.shifted(first), count, a.depth)
        dk_sums.store(k, dk)
        dv_sums.store(k, dv)


def _add_gradients(b: Builder) -> None:
    op, (q, k, v, dy, y, statistics, *operands) = b.problem.op, b.inputs
    assert isinstance(op, AttentionGrad)
    tiling, (*batch, queries, width), (keys, depth) = Tiling.of(q.dtype, b.target), y.shape, k.shape[-2:]
    tables = [packed_heads(b, x, typical(tiling.parts(queries))) for x in (k, v)]
    arrays = [q, *tables, dy, y, statistics, *(along_queries(b, x, tiling) for x in operands), *b.outputs]
    sizes = queries, keys, depth, width, key_block(keys, tiling, _BLOCK_BYTES)
    arguments = BackwardArguments(batch_of(arrays, tuple(batch)), *sizes, op.scale, gain_of(op.dropout))
    types, scoring = tuple(array.type for array in arrays), Scoring.of(op)
    kernel = AttentionBackward(
        tiling, tiling.rows_for(typical(depth)), types, scoring, prefetched_columns(depth, width)
    )
    b.launch(kernel, arguments, math.prod(batch), tiling.scratch(*_heights(tiling, arguments)))


@register
class AttentionGradEngine(CpuEngine):
    name = "cpu.attention_grad"
    ops = (AttentionGrad,)

    def offer(self, problem: Problem) -> Sequence[Candidate]:
        cycles = Tiling.of(problem.inputs[0].dtype, target_of(problem)).cycles(problem.flops // 2)
        return [candidate(problem, _add_gradients, cost=costs.seconds_of(problem, 1.2 * cycles))]

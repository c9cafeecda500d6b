"""Attention in one kernel, which holds only a block of scores at a time, with a running maximum and sum.

It works on the transposes, scoresᵀ = k qᵀ and yᵀ = vᵀ weightsᵀ. So keys and values are read by rows, one
element at a time, and the softmax runs down the lanes, with no shuffle. Only q and y are transposed.
Where bfloat16 is multiplied in pairs, v is transposed beforehand too, and the weights are rounded, as in eager.
"""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stridewise.codegen import I32, Index, Int, Kernel, Real, Type, Value, maths
from stridewise.engines.arrays import ceil_div
from stridewise.engines.cpu import costs
from stridewise.engines.cpu.attention.blocks import (
    Batch,
    Block,
    NextHead,
    Tiling,
    batch_of,
    blocks_at,
    clear,
    copy,
    in_pairs,
    pack,
    packed_heads,
    prefetched_columns,
    storing,
)
from stridewise.engines.cpu.attention.padding import wanted_panel, wanted_run
from stridewise.engines.cpu.attention.scores import Scoring, along_queries, key_block, where_kept
from stridewise.engines.cpu.builder import Builder, CpuEngine, candidate, target_of
from stridewise.engines.cpu.product.microkernel import Arithmetic
from stridewise.engines.protocol import Candidate, Problem
from stridewise.engines.registry import register
from stridewise.ir.ops import Attention
from stridewise.ir.ops.attention import gain_of
from stridewise.ir.ops.base import WANTED
from stridewise.layout.symbolic import (
    pinned,
    typical,
)

_PREFETCHED_LINES = 4  # a head of 64 floats


class ForwardArguments(NamedTuple):
    batch: Batch  # any flags of what is wanted, q, k, v, the operands of the scores, any log-sum-exp, and y
    queries: Int
    keys: Int
    depth: Int  # in words
    width: Int
    key_block: Int
    scale: Real
    hidden: Real  # what a query that sees no key gives
    gain: Real  # of the weights that dropout keeps


@dataclass(frozen=True)
class AttentionForward:
    """An item is a panel of queries of one head. Tiles of yᵀ are `height` high."""

    tiling: Tiling
    height: int
    types: tuple[Type, ...]
    scoring: Scoring
    statistics: bool
    prefetched: int  # columns
    wanted: tuple[str, ...] = ()

    def emit(self, k: Kernel) -> None:
        a, t = k.read(ForwardArguments), self.tiling
        position, part = k.unravel(k.item, [t.parts(a.queries)])
        *blocks, y = blocks_at(k, a.batch, self.types, position)
        wanted, (q, keys, values, *operands) = dict(zip(self.wanted, blocks, strict=False)), blocks[len(self.wanted) :]
        if flags := wanted.get("wanted_rows"):
            first, count = wanted_panel(k, t, flags, y, (a.queries, a.width), part)
        else:
            first, count = t.part(k, a.queries, part)
        first_key, key_stop = wanted_run(k, flags, a.keys) if (flags := wanted.get("wanted_keys")) else (0, a.keys)
        statistics = operands.pop() if self.statistics else None
        kept = operands.pop() if self.scoring.drops else None
        coming = blocks_at(k, a.batch, self.types, position + 1)[len(self.wanted) :]
        ahead = NextHead(k, [*coming[:3], coming[-1]], self.prefetched, first, first + count)
        queries, scores, sums, logs = t.panels(k, a.depth, a.key_block, a.width, 1)
        pack(k, q.shifted(first).transposed, queries, a.depth, count)
        clear(k, sums.start, (a.width + t.rows) * t.width)
        seen, per_word = self.scoring.keys_seen(k, key_stop, first + count), t.arithmetic.per_word

        for offsets in t.branches(k, count):
            peaks = {v: k.var(k.constant(-math.inf, t.element, t.lanes)) for v in offsets}
            totals = {v: k.var(k.constant(0, t.element, t.lanes)) for v in offsets}
            with k.loop(first_key, seen, a.key_block) as start:
                size, before = k.min(a.key_block, seen - start), {v: peaks[v].value for v in offsets}
                t.multiply(k, keys.shifted(start), queries, (size, a.depth, offsets), storing(scores), meanwhile=ahead)
                scale = a.scale.to(t.element)
                with k.loop(size) as row:
                    with k.when((row % 4).eq(0)):
                        ahead()
                    for v in offsets:
                        scaled = scores.at(row, v).load(t.lanes) * scale
                        score = self.scoring.score(k, scaled, operands, first + v, start + row)
                        scores.at(row, v).store(score)
                        peaks[v].value = k.max(peaks[v].value, score)  # a NaN shows in the total instead
                bounds = {v: _finite(k, peaks[v].value) for v in offsets}
                block, words = values.shifted(start // per_word), ceil_div(size, per_word)
                upcoming = [block, keys.shifted(start + size)] * (per_word == 1)
                added = self._exponentiate(k, scores, size, bounds, upcoming, kept and kept.shifted(first, start))
                fades = {v: maths.decay(before[v] - bounds[v]) for v in offsets}
                for v in offsets:
                    totals[v].value = k.fma(totals[v].value, fades[v], added[v])
                self._accumulate(k, block, scores, sums, (a.width, words, offsets), fades, ahead)

            hidden = {v: totals[v].value.eq(0) for v in offsets}
            gain = a.gain.to(t.element)
            factors = {v: k.select(hidden[v], a.hidden.to(t.element), gain / totals[v].value) for v in offsets}
            with k.loop(a.width) as row:
                for v in offsets:
                    sums.at(row, v).store(sums.at(row, v).load(t.lanes) * factors[v])
            for v in offsets if statistics else ():
                logs.at(0, v).store(k.select(hidden[v], 0.0, peaks[v].value + maths.log(totals[v].value)))

        copy(k, sums.transposed, y.shifted(first), count, a.width)
        if statistics:
            copy(k, logs, statistics.shifted(first).transposed, 1, count)

    def _exponentiate(
        self,
        k: Kernel,
        scores: Block,
        size: Value,
        bounds: dict[int, Value],
        upcoming: Sequence[Block],
        kept: Block | None,
    ) -> dict[int, Value]:
        """Turn scores into words of weights, and give their sums. The rows of `upcoming` are fetched meanwhile."""
        t, per_word = self.tiling, self.tiling.arithmetic.per_word
        totals = {v: k.var(k.constant(0, t.element, t.lanes)) for v in bounds}
        for v in bounds if per_word > 1 else ():  # an odd last key is paired with one of no weight
            scores.at(size, v).store(k.constant(-math.inf, t.element, t.lanes))
        with k.loop(ceil_div(size, per_word)) as row:
            for block, line in itertools.product(upcoming, range(_PREFETCHED_LINES)):
                (block.at(row) + line * 64 // t.element.size).prefetch(2)
            keys = [k.min(row * per_word + i, size - 1) if i else row * per_word for i in range(per_word)]
            for v, bound in bounds.items():
                weights = [maths.decay(scores.at(row * per_word + i, v).load(t.lanes) - bound) for i in range(per_word)]
                totals[v].value += functools.reduce(operator.add, weights)
                weights = [where_kept(k, kept, x, v, key) for x, key in zip(weights, keys, strict=True)]
                scores.at(row, v).store(weights[0] if per_word == 1 else _paired(*weights))
        return {v: total.value for v, total in totals.items()}

    def _accumulate(
        self,
        k: Kernel,
        values: Block,
        weights: Block,
        sums: Block,
        extents: tuple[Index, Index, range],
        fades: dict[int, Value],
        ahead: NextHead,
    ) -> None:
        """sums = sums * fades + valuesᵀ weights."""
        waiting = k.stack(self.tiling.element, self.tiling.width)  # the tile needs the registers
        for v, fade in fades.items():
            (waiting + v).store(fade)

        def finish(vector: Value, row: Index, v: int) -> None:
            place = sums.at(row, v)
            place.store(k.fma(place.load(vector.lanes), (waiting + v).load(vector.lanes), vector))

        self.tiling.multiply(k, values.transposed, weights, extents, finish, self.height, ahead)


def _paired(low: Value, high: Value) -> Value:
    """The bits of two bfloat16, each the nearest. A NaN need not survive, since it is in the total."""
    first, second = (x.bitcast(I32) + 0x8000 for x in (low, high))
    return (first >> 16 | second & 0xFFFF0000).bitcast(low.type)


def _finite(k: Kernel, peak: Value) -> Value:
    """While every score is minus infinity, subtracting that would give NaN."""
    return k.select(peak.eq(-math.inf), 0.0, peak)


def _add_attention(b: Builder, kilobytes: int, pairs: bool) -> None:
    op, (q, k, v, *operands), (y, *statistics) = b.problem.anchor, b.inputs, b.outputs
    assert isinstance(op, Attention)
    tiling, (*batch, queries, width), keys = Tiling.of(q.dtype, b.target, pairs), y.shape, k.shape[-2]
    if pairs:
        pinned(q.shape[-1])  # it is even
        factors = [in_pairs(b, q, -1), in_pairs(b, k, -1), in_pairs(b, v, -2)]
    else:
        factors = [q, *(packed_heads(b, x, typical(tiling.parts(queries))) for x in (k, v))]
    factors[:0] = b.wanted.values()
    arrays, depth = [*factors, *(along_queries(b, x, tiling) for x in operands), *statistics, y], factors[-3].shape[-1]
    block, hidden = key_block(keys, tiling, kilobytes << 10), 0.0 if op.safe else math.nan
    sizes = queries, keys, depth, width, block
    arguments = ForwardArguments(batch_of(arrays, tuple(batch)), *sizes, op.scale, hidden, gain_of(op.dropout))
    types, scoring = tuple(array.type for array in arrays), Scoring.of(op)
    kernel = AttentionForward(
        tiling,
        tiling.rows_for(typical(width)),
        types,
        scoring,
        op.statistics,
        prefetched_columns(q.shape[-1], width),
        tuple(b.wanted),
    )
    b.launch(kernel, arguments, math.prod(batch) * tiling.parts(queries), tiling.scratch(depth, block, width, 1))


@register
class AttentionEngine(CpuEngine):
    name = "cpu.attention"
    ops = (Attention,)
    takes_neighbours = WANTED

    def offer(self, problem: Problem) -> Sequence[Candidate]:
        """`kilobytes` is the size of a block of scores."""
        q, found = problem.inputs[0], []
        for pairs in Arithmetic.pair_choices(q.dtype, target_of(problem))[: 2 - q.shape[-1] % 2]:
            tiling = Tiling.of(q.dtype, target_of(problem), pairs)
            for size, slowdown in ((16, 1.1), (32, 1.12), (8, 1.13), (64, 1.14)):
                knobs, cost = {"kilobytes": size, "pairs": pairs}, slowdown * tiling.cycles(problem.flops // 2)
                notes = tiling.arithmetic.notes
                found.append(
                    candidate(problem, _add_attention, knobs, cost=costs.seconds_of(problem, cost), notes=notes)
                )
        return found

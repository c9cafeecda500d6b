"""What the two passes of attention share. A block of scores has a row for each key, and the queries in its lanes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from stridewise import layout
from stridewise.codegen import I32, Index, Kernel, Value
from stridewise.engines.arrays import Array, ceil_div
from stridewise.engines.cpu.attention.blocks import Block, Tiling, unexpanded
from stridewise.engines.cpu.builder import Builder, even_block
from stridewise.engines.cpu.elementwise.copy import add_pad
from stridewise.engines.cpu.formulas import evaluate
from stridewise.ir.formula import Formula


@dataclass(frozen=True)
class Scoring:
    causal: bool
    modifier: Formula

    def keys_seen(self, k: Kernel, keys: Value, query_stop: Value) -> Value:
        return k.min(keys, query_stop) if self.causal else keys

    def score(self, k: Kernel, scaled: Value, operands: Sequence[Block], query: Value, key: Index) -> Value:
        """The scores of a vector of queries for one key, from their scaled products."""
        lanes, compute = scaled.lanes, scaled.type
        values = [block.at(query, key).load(lanes, block.down) for block in operands]
        score = evaluate(k, self.modifier, compute, [scaled, *values], lanes)[0].to(compute)
        if not self.causal:
            return score
        return k.select(k.iota(I32, lanes) < k.max(key - query, 0).to(I32), -math.inf, score)


def along_queries(b: Builder, operand: Array, tiling: Tiling) -> Array:
    """An operand of the scores, such that whole vectors of queries can be read. A constant one is copied only once."""
    operand = unexpanded(operand)
    if len(operand.shape) < 2 or operand.shape[-2] == 1:
        return operand
    *batch, queries, keys = operand.shape
    padded = ceil_div(queries, tiling.lanes) * tiling.lanes
    order = (*range(len(batch)), len(batch) + 1, len(batch))
    copy = b.temp(layout.permute(layout.contiguous((*batch, keys, padded)), order), operand.dtype, operand.constant)
    add_pad(b, operand, copy, [0] * len(order), 0)
    return copy


def key_block(keys: int, tiling: Tiling, block_bytes: int) -> int:
    """How many keys a block of scores has."""
    return even_block(keys, block_bytes // (tiling.width * tiling.element.size), tiling.rows)

"""What the two passes of attention share. A block of scores has a row for each key, and the queries in its lanes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from stridewise.codegen import I32, Index, Kernel, Value
from stridewise.engines.arrays import Array
from stridewise.engines.cpu.attention.blocks import Block, Tiling, transposed_copy, unexpanded
from stridewise.engines.cpu.builder import Builder, even_block
from stridewise.engines.cpu.formulas import evaluate
from stridewise.ir.formula import Formula
from stridewise.ir.ops.attention import Scored
from stridewise.layout.symbolic import known


@dataclass(frozen=True)
class Scoring:
    causal: bool
    modifier: Formula
    drops: bool

    @staticmethod
    def of(op: Scored) -> "Scoring":
        return Scoring(op.causal, op.modifier, op.dropout > 0)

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


def where_kept(k: Kernel, kept: Block | None, x: Value, query: Index, key: Index) -> Value:
    """For a vector of queries and one key: zero where dropout has dropped the weight."""
    return x if kept is None else k.select(kept.at(query, key).load(x.lanes, kept.down), x, 0.0)


def along_queries(b: Builder, operand: Array, tiling: Tiling) -> Array:
    """An operand of the scores, such that whole vectors of queries can be read."""
    operand = unexpanded(operand)
    if len(operand.shape) < 2 or known(operand.shape[-2] == 1):
        return operand
    return transposed_copy(b, operand, tiling.lanes)


def key_block(keys: int, tiling: Tiling, block_bytes: int) -> int:
    """How many keys a block of scores has."""
    multiple = math.lcm(tiling.rows, tiling.arithmetic.per_word)
    return even_block(keys, block_bytes // (tiling.width * tiling.element.size), multiple)

"""Builds the nodes that tell, at each call, which tokens of a padded batch are wanted.

Each sample has one run of wanted tokens, from the first that anything reads to the last, so a hole is computed like any
token. A run starts and ends at an even position, or with the sample, for kernels that take keys in pairs.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

from stridewise.ir.builders.indexing import arange
from stridewise.ir.builders.matmul import with_rank
from stridewise.ir.builders.reductions import reduce
from stridewise.ir.formula import Formula
from stridewise.ir.graph import Graph, Value
from stridewise.ir.ops import Attention, Pointwise
from stridewise.ir.passes.unread import places
from stridewise.ir.passes.unread.finite import LEAST_POSITIVE
from stridewise.ir.passes.unread.places import Place
from stridewise.ir.passes.views import compact
from stridewise.ir.types import FLOATS, DType
from stridewise.layout.symbolic import Size, known

_MODERATE = 1e6  # a token with a larger number in it might overflow on its way, so it is computed
_GREATEST_SCORE = 1e20
# A key whose score is at most the first has a weight of exactly zero, beside one whose score is over the second.
_HIDDEN, _SEEN = -1e29, -1e28
_F32 = DType.float32


def rises_with_score(modifier: Formula) -> bool:
    """Whether a greater score is known never to give a smaller result."""
    follows = {0}
    for position, (name, operands) in enumerate(modifier.terms, modifier.arity):
        if any(uses := [operand in follows for operand in operands]):
            scales = name in ("mul", "div") and isinstance(operands[1], str) and float(operands[1]) > 0
            spares = (name == "where" and not uses[0]) or (name == "sub" and not uses[1])
            if not (scales or spares or name in ("add", "maximum", "minimum", "tanh", "to_float32", "to_bfloat16")):
                return False
            follows.add(position)
    return True


def _any(*flags: Any) -> Any:
    return functools.reduce(lambda a, b: a | b, (flag > 0 for flag in flags))


class Tokens:
    """Collects the reasons to want a token. A flag is a number that is positive where it holds."""

    def __init__(self, g: Graph, samples: Size, count: Size) -> None:
        self._g, self._shape = g, (samples, count)
        self._read: list[Value] = []  # these broadcast to [samples, tokens]
        self._blind: list[Value] = []  # queries that may see no key, and so may take the mean of all values
        self._whole: list[Value] = []  # these broadcast to [samples, 1]
        self._positions = arange(g, count)

    def _flags(self, dims: Sequence[int], function: Any, *operands: Value) -> list[Value]:
        """Whether each result of the function holds anywhere in the dimensions besides these two, which it keeps."""
        g, rank = self._g, max(x.ndim for x in operands)
        others = [d for d in range(rank) if d not in dims and not all(known(x.shape[d] == 1) for x in operands)]
        compute = DType.float64 if any(x.dtype is DType.float64 for x in operands) else _F32
        if others:
            found = reduce(g, "max", others, function, *operands, dtype=compute)
        else:
            formula = Formula.trace(function, len(operands))
            found = g.add(Pointwise(formula, (compute,) * len(formula.results), compute), *operands)
        found = tuple(g.reshape(y, [y.shape[dim] for dim in sorted(dims)]) for y in found)
        return [y if dims[0] < dims[1] else g.permute(y, (1, 0)) for y in found]

    def add_mask(self, op: Attention, operands: Sequence[Value], rank: int, skips_queries: bool) -> None:
        """The keys that some query may see. Scores have this rank, and the samples as their first dimension."""
        g, wide = self._g, DType.float64 if any(x.dtype is DType.float64 for x in operands) else _F32
        rank = max(rank, 3)
        operands = [with_rank(g, compact(g, x), rank) for x in operands]

        def scores(bound: float, masks: Sequence[Any]) -> Any:
            return op.modifier(bound, *masks)[0]

        self._read += self._flags((0, rank - 1), lambda *m: ~(scores(_GREATEST_SCORE, m) <= _HIDDEN), *operands)
        (peak,) = reduce(g, "max", [rank - 1], lambda *m: scores(-_GREATEST_SCORE, m), *operands, dtype=wide)

        def faults(p: Any) -> tuple[Any, Any]:
            gives_nan = ~((p if op.safe else p.abs()) < math.inf)
            return gives_nan, gives_nan | (p <= _SEEN)

        if skips_queries:
            gives_nan, blind = self._flags((0, rank - 2), faults, peak)
            self._read.append(gives_nan)
            self._blind.append(blind)
        else:
            self._whole += self._flags((0, rank - 1), lambda p: faults(p)[1], peak)

    def add_where(self, x: Value, place: Place, holds: Any) -> None:
        """The tokens for which `holds` of any element of x."""
        g = self._g
        if x.ndim and (dims := places.dims_of(x.shape, place)):
            self._read += self._flags(dims, holds, compact(g, x))
        else:
            shape, dims = places.split(x.numel, place)
            self._read += self._flags(dims, holds, g.reshape(x, shape))

    def add_entry(self, x: Value, place: Place) -> None:
        """A NaN in a hidden key or value spoils the whole sample in eager, so its token must be computed."""
        if x.dtype in FLOATS:
            self.add_where(x, place, lambda a: ~(a.abs() <= _MODERATE))

    def add_epsilon(self, x: Value) -> None:
        self._whole.append(self._g.map(lambda a: ~(a >= LEAST_POSITIVE), x, dtype=_F32))

    def add_range(self, start: Size, stop: Size) -> None:
        bounds = (self._g.literal(n, DType.int64) for n in (start, stop))
        self._read.append(self._g.map(lambda i, a, b: (i >= a) & (i < b), self._positions, *bounds))

    def wanted(self) -> Value:
        """bool [samples, tokens]."""
        g, none = self._g, -(1 << 62)
        i = g.expand(self._positions, self._shape)

        def flag(*flags: Value) -> Value:
            return g.map(_any, *flags, dtype=DType.bool, compute=_F32)

        def ends(position: Any, is_read: Any) -> tuple[Any, Any]:
            return is_read.where(-position.bitwise_and(-2), none), is_read.where(position.bitwise_or(1), none)

        before, last = reduce(g, "max", [1], ends, i, flag(*self._read), dtype=DType.int64)
        run = g.map(lambda p, a, b: (-p <= a) & (p <= b), i, before, last, dtype=DType.bool, compute=DType.int64)
        whole = list(self._whole)
        if self._blind:
            whole += reduce(g, "max", [1], lambda r, *blind: r & _any(*blind), run, *self._blind, dtype=_F32)
        return flag(run, *whole)

"""A copy of a tensor with updates at indices. Of several that replace one element, the last counts.

`how` is "replace", or the reduction that combines the updates with the old element, if `include_self`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from stridewise.errors import DTypeError, ShapeError
from stridewise.ir.builders import indexing
from stridewise.ir.builders.axes import wrap
from stridewise.ir.builders.matmul import with_rank
from stridewise.ir.builders.resample import constant_pad
from stridewise.ir.formula import Expr
from stridewise.ir.graph import Graph, Value
from stridewise.ir.ops import Gather
from stridewise.ir.types import FLOATS, DType

_PRIMITIVES = {"sum": "add", "mean": "add", "prod": "mul", "max": "maximum", "min": "minimum"}


def put(
    g: Graph,
    x: Value,
    indices: Sequence[Value | None],
    updates: Value,
    how: str = "replace",
    wraps: bool = True,
    include_self: bool = True,
) -> Value:
    """x[indices] = updates, which may broadcast. None takes a whole dimension."""
    _check_types(x, updates)
    lookup, given = indexing.advanced(g, x.shape, indices), [index for index in indices if index is not None]
    dims, rank = lookup.order[: len(given)], max(index.ndim for index in given)
    before, common, after = (
        lookup.result[a:b]
        for a, b in ((0, lookup.place), (lookup.place, lookup.place + rank), (lookup.place + rank, None))
    )
    spread = indexing.spread(g, updates, lookup.result)
    if spread.numel == 0:
        return x

    def by_entry(y: Value, how: str) -> Value:
        table = indexing.index_gradient(g, y, [x.shape[dim] for dim in dims], given, wraps, how)
        return g.reshape(table, [size if dim in dims else 1 for dim, size in enumerate(x.shape)])

    if how != "replace":
        counts = by_entry(g.literal(1, DType.int64), "sum")
        return _combined(
            g,
            x,
            updates,
            lambda y, how: indexing.index_gradient(g, y, x.shape, indices, wraps, how),
            counts,
            how,
            include_self,
        )
    count = math.prod(common)
    winners = by_entry(g.reshape(indexing.arange(g, count, 1), common), "max")
    if updates.numel == 1:
        return _replaced(g, x, winners, winners.shape, g.reshape(updates, ()))
    rows = g.reshape(spread, (*before, count, *after))
    rows = g.permute(rows, [len(before), *(d for d in range(rows.ndim) if d != len(before))])
    rows = g.reshape(rows, (count, *(1 if dim in dims else size for dim, size in enumerate(x.shape))))
    return _replaced(g, x, winners, winners.shape, g.apply(Gather(), rows, _positions(g, winners, winners.shape)))


def scatter(
    g: Graph,
    x: Value,
    dim: int,
    positions: Value,
    updates: Value,
    how: str = "replace",
    wraps: bool = False,
    include_self: bool = True,
) -> Value:
    """y[positions[i, j], j] = updates[i, j] for dim 0, and so on. `updates` may be larger than `positions`, or 0-D."""
    _check_types(x, updates)
    dim, shape = wrap(dim, x.ndim), x.shape
    if positions.numel == 0:
        return x
    x, positions = with_rank(g, x, 1), with_rank(g, positions, 1)
    spread = updates if updates.ndim else g.expand(updates, positions.shape)
    if spread.ndim != positions.ndim or any(a < b for a, b in zip(spread.shape, positions.shape, strict=True)):
        raise ShapeError(f"scatter: index {list(positions.shape)} must fit in the source, {list(updates.shape)}")

    def sent(y: Value, how: str) -> Value:
        return indexing.gather_gradient(g, y, x.shape, dim, positions, wraps, how)

    if how != "replace":
        counts = sent(g.full(positions.shape, 1, DType.int64), "sum")
        return g.reshape(_combined(g, x, spread, sent, counts, how, include_self), shape)
    winners = sent(g.expand(indexing.counting(g, positions.shape, dim, 1), positions.shape), "max")
    winners = g.reshape(winners, (x.numel,))  # the table has `dim` outermost, and is read in the order of x
    if updates.ndim:
        lacking = [(0, 0 if d == dim else max(n - spread.shape[d], 0)) for d, n in enumerate(x.shape)]
        updates = indexing.gather(g, constant_pad(g, spread, lacking), dim, _positions(g, winners, x.shape))
    return g.reshape(_replaced(g, x, winners, x.shape, updates), shape)


def _check_types(x: Value, updates: Value) -> None:
    if updates.dtype is not x.dtype:
        raise DTypeError(f"scatter: the input is {x.dtype} but the source is {updates.dtype}; they must be the same")


def _positions(g: Graph, winners: Value, shape: Sequence[int]) -> Value:
    """Updates are numbered from 1, and an element that gets none has a lower number."""
    return g.reshape(g.map(lambda number: number.maximum(1) - 1, winners), shape)


def _replaced(g: Graph, x: Value, winners: Value, shape: Sequence[int], new: Value) -> Value:
    reached = g.map(lambda number: number > 0, winners, dtype=DType.bool, compute=DType.int64)
    return g.map(lambda a, b, hit: hit.where(b, a), x, new, g.reshape(reached, shape))


def _combined(
    g: Graph, x: Value, updates: Value, sent: Callable[[Value, str], Value], counts: Value, how: str, include_self: bool
) -> Value:
    is_real = x.dtype in FLOATS
    wide = x.dtype.accumulator if is_real else DType.int64
    totals = sent(g.cast(updates, wide), "sum" if how == "mean" else how)
    if how == "sum" and include_self:
        return g.map(lambda a, total: a + total, x, totals, compute=wide)

    def combined(a: Any, total: Any, count: Any) -> Any:
        y, terms = (Expr(_PRIMITIVES[how], a, total), count + 1) if include_self else (total, count.maximum(1))
        if how == "mean":
            y = y / terms if is_real else (y - (y < 0) * (terms - 1)) / terms  # integers are rounded down
        return (count > 0).where(y, a)

    return g.map(combined, x, totals, counts, compute=wide)

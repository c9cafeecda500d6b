"""A copy of a tensor with updates at indices. Of several that replace one element, the last counts.

`how` is "replace", or the reduction that combines the updates with the old element, if `include_self`.
"""

from collections.abc import Sequence

from stridewise.errors import ShapeError
from stridewise.ir.builders import indexing
from stridewise.ir.builders.axes import wrap
from stridewise.ir.builders.matmul import with_rank
from stridewise.ir.graph import Graph, Value
from stridewise.ir.ops.selection.put import Put
from stridewise.layout.symbolic import must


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
    lookup = indexing.advanced(g, x.shape, indices)
    dims, others = lookup.order[: len(lookup.indices)], lookup.order[len(lookup.indices) :]
    along = (*others[: lookup.place], *[None] * (len(lookup.result) - len(others)), *others[lookup.place :])
    spread = [indexing.spread(g, y, lookup.result) for y in (updates, *lookup.indices)]
    return g.apply(Put(tuple(dims), along, wraps, how, include_self), x, *spread)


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
    dim, shape = wrap(dim, x.ndim), x.shape
    if positions.is_empty and updates.dtype is x.dtype:
        return x
    x, positions = with_rank(g, x, 1), with_rank(g, positions, 1)
    updates = updates if updates.ndim else g.expand(updates, positions.shape)
    if not x.ndim == updates.ndim == positions.ndim or not all(
        must(size <= updates.shape[d]) and (d == dim or must(size <= x.shape[d]))
        for d, size in enumerate(positions.shape)
    ):
        raise ShapeError(
            f"scatter: index {list(positions.shape)} must fit in the source, {list(updates.shape)}, "
            f"and in {list(shape)}, apart from dimension {dim}"
        )
    for d, size in enumerate(positions.shape):
        updates = g.slice(updates, d, 0, size)
    along = tuple(None if d == dim else d for d in range(x.ndim))
    return g.reshape(g.apply(Put((dim,), along, wraps, how, include_self), x, updates, positions), shape)

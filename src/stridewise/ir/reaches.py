"""Along which dimensions an operator keeps its operands' elements apart."""

from collections.abc import Sequence

from stridewise.ir import ops
from stridewise.ir.graph import Node, Value
from stridewise.ir.ops.pool import Spatial
from stridewise.ir.ops.selection.put import Put

Reach = Sequence[int | None]  # for each dimension of an operand, the result's that it runs along; None if it is used up


def reaches_of(node: Node) -> list[Reach] | None:
    """For each input of a node that is neither a view nor fused. None if its operator is not known here."""
    op, rank = node.op, node.outputs[0].ndim

    def along(x: Value, *last: int | None, without: Sequence[int] = ()) -> Reach:
        """Broadcasting, but for the `last` dimensions."""
        return [*(None if dim in without else dim for dim in range(rank - x.ndim, rank - len(last))), *last]

    def leading(x: Value, *first: int | None) -> Reach:
        return [*first, *[None] * x.ndim][: x.ndim]

    if not node.inputs:
        return []
    first, *rest = node.inputs
    match op:
        case ops.Reduce():
            return [along(x, without=op.dims) for x in node.inputs]
        case ops.Normalize():
            return [along(first, None)]
        case ops.Conv() | ops.ConvDgrad():
            filters = (1,) if isinstance(op, ops.Conv) else (None, 1) if op.groups == 1 else ()
            return [leading(first, 0), leading(rest[0], *filters), *(leading(x, 1) for x in rest[1:])]
        case ops.Linear():
            return [along(first, None), (rank - 1, None), *map(along, rest[1:])]
        case ops.MatMul():
            return [along(first, rank - 2, None), along(rest[0], None, rank - 1)]
        case ops.Attention():
            queries = None if op.causal else rank - 2
            keys, values, *masks = rest
            others = (along(x, without=[rank - 1]) for x in masks)
            return [along(first, queries, None), along(keys, None, None), along(values, None, rank - 1), *others]
        case ops.Gather():
            return [[*[None] * len(rest), *range(rank)], *map(along, rest)]
        case ops.Scatter():
            tail = [None if size == 1 else dim for dim, size in enumerate(op.shape)][len(rest) :]
            return [tail] * len(node.inputs)
        case Spatial():
            return [leading(x, 0, 1) for x in node.inputs]
        case ops.Cat():
            return [along(x, without=[op.dim]) for x in node.inputs]
    if isinstance(op, Put):
        whole = [
            to if to is not None and first.shape[to] == n else None
            for to, n in zip(op.along, rest[0].shape, strict=True)
        ]
        return [[dim if dim in whole else None for dim in range(rank)], *[whole] * len(rest)]
    if op.kind == "recurrent":
        x, states, weights, vectors, lengths = op.operands(node.inputs)  # type: ignore[attr-defined]
        shared = [leading(w) for w in (*weights, *vectors)]
        return [*(leading(v, None, 1) for v in (x, *states)), *shared, *[(1,)] * bool(lengths)]
    if op.kind in ("running_sum", "sort"):
        return [along(first, without=[op.dim])]  # type: ignore[attr-defined]
    if op.kind == "fft":
        return [(0, None), (0, None), (None,), (None,)]
    if op.kind in ("pointwise", "divisor"):
        return list(map(along, node.inputs))
    return None


def row_wise(node: Node) -> tuple[list[Reach], set[int]] | None:
    """If the node can compute a part of its result alone, and raises no error: its reaches, and the dimensions that it
    can only compute whole. A causal attention counts, though a query's position then matters.
    """
    op, last = node.op, node.outputs[0].ndim - 1
    if not isinstance(
        op, ops.Pointwise | ops.Linear | ops.MatMul | ops.Attention | ops.Normalize | ops.Reduce | ops.Cat
    ):
        return None
    found = reaches_of(node)
    assert found is not None
    if isinstance(op, ops.Attention):
        found[0] = [*found[0][:-2], last - 1, None]
    whole = op.dims if isinstance(op, ops.Reduce) else [op.dim] if isinstance(op, ops.Cat) else []
    return found, {last} if isinstance(op, ops.Normalize) else set(whole)

"""Assigning and accumulating at indices."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from stridewise.errors import ArgumentError, DTypeError, ShapeError
from stridewise.ir.builders import indexing
from stridewise.ir.builders.axes import wrap
from stridewise.ir.builders.matmul import with_rank
from stridewise.ir.builders.scatter import put, scatter
from stridewise.ir.graph import Value
from stridewise.ir.ops import Expand
from stridewise.ir.ops.selection.masks import check_mask
from stridewise.ir.types import FLOATS, DType
from stridewise.layout.symbolic import must_equal
from stridewise.pytorch.eager_layout.common import preserving
from stridewise.pytorch.eager_layout.table import rule
from stridewise.pytorch.lowering.checks.speed import saved_only, slower
from stridewise.pytorch.lowering.indexing import has_masks, vector, without_masks
from stridewise.pytorch.lowering.selection.choosing import off_cpu
from stridewise.pytorch.lowering.table import Lowering, fake, lowers

_OLD_REDUCTIONS = {None: "replace", "add": "sum", "multiply": "prod"}
_REDUCTIONS = {"sum": "sum", "prod": "prod", "mean": "mean", "amax": "max", "amin": "min"}


def _how(g: Lowering, names: dict[Any, str], name: str | None) -> str:
    if name not in names:
        raise ArgumentError(f"{g.label}: reduce must be one of {', '.join(filter(None, names))}, not {name!r}")
    return names[name]


def _is_integral(node: Node) -> bool:
    return not fake(node).is_floating_point()


def _sums_only_off_cpu(node: Node) -> str | None:
    return off_cpu(node) if _is_integral(node) else None


def _added(g: Lowering, x: Value, sums: Value, alpha: float = 1) -> Value:
    """A gradient is added to fresh zeros."""
    if sums.dtype is not x.dtype:
        raise DTypeError(f"{g.label}: the input is {x.dtype} but the source is {sums.dtype}; they must be the same")
    source = x.node.inputs[0] if x.node and isinstance(x.node.op, Expand) else x
    if g.literals.get(source) == 0 and alpha == 1:
        return sums
    return g.map(lambda a, b: a + b * alpha, x, sums)


def _lone_mask(x: Any, indices: Sequence[Any], values: Any) -> tuple[int, Any] | None:
    """The one mask and its place, if the values are the same for all that it selects. Tensors are fake, or values."""
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if len(given) != 1 or given[0][1].dtype not in (torch.bool, DType.bool):
        return None
    ((dim, mask),) = given
    leading = values.shape[: max(values.ndim - (x.ndim - dim - mask.ndim), 0)]
    return (dim, mask) if all(isinstance(size, int) and size == 1 for size in leading) else None


def _counts_a_mask(node: Node) -> bool:
    return has_masks(node) and not _lone_mask(*map_arg(node.args[:3], fake))  # type: ignore[arg-type]


def _sums_floats(node: Node) -> bool:
    return len(node.args) > 3 and bool(node.args[3]) and not _is_integral(node)


def _cannot_put(node: Node) -> str | None:
    return None if _sums_floats(node) and not has_masks(node) else off_cpu(node)


def _masked_fill(g: Lowering, x: Value, dim: int, mask: Value, values: Value, accumulate: bool) -> Value:
    rest = x.shape[dim + mask.ndim :]
    check_mask(x, dim, mask)
    if values.dtype is not x.dtype and (accumulate or values.numel > 1):
        raise DTypeError(f"index_put: the input is {x.dtype} but the source is {values.dtype}; they must be the same")
    operands = g.reshape(mask, (*mask.shape, *[1] * len(rest))), indexing.spread(g, g.cast(values, x.dtype), rest)
    return g.map(lambda a, hit, b: hit.where(a + b if accumulate else b, a), x, *operands)


@lowers("index_put", unless=_cannot_put)
def _index_put(
    g: Lowering, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool = False
) -> Value:
    if lone := _lone_mask(x, indices, values):
        return _masked_fill(g, x, *lone, values, accumulate)
    indices = without_masks(g, x, indices)
    if accumulate and x.dtype in FLOATS:
        return _added(g, x, indexing.index_gradient(g, values, x.shape, indices))
    return put(g, x, indices, values, "sum" if accumulate else "replace")


saved_only("index_put", when=_counts_a_mask)


def _along(g: Lowering, x: Value, dim: int, index: Value) -> list[Value | None]:
    return [*[None] * wrap(dim, x.ndim), vector(g, g.label or "", index)]


def _slices(g: Lowering, x: Value, dim: int, index: Value, source: Value) -> Value:
    """`source`, which must have a slice for each index."""
    source, expected = with_rank(g, source, 1), [*(x.shape or (1,))]
    expected[wrap(dim, x.ndim)] = index.numel
    if not must_equal(source.shape, tuple(expected)):
        raise ShapeError(f"{g.label}: input {list(x.shape)} expects a source of {expected}, not {list(source.shape)}")
    return source


def _put_slices(g: Lowering, x: Value, dim: int, index: Value, source: Value, how: str = "replace") -> Value:
    indices, source = _along(g, x, dim, index), _slices(g, x, dim, index, source)
    return g.reshape(put(g, with_rank(g, x, 1), indices, source, how, wraps=False), x.shape)


lowers("index_copy", unless=off_cpu)(_put_slices)


@lowers("index_add", unless=_sums_only_off_cpu)
def _index_add(g: Lowering, x: Value, dim: int, index: Value, source: Value, alpha: float = 1) -> Value:
    if x.dtype not in FLOATS:
        scaled = g.map(lambda a: a * int(alpha), source, compute=DType.int64)
        return _put_slices(g, x, dim, index, scaled, "sum")
    indices, source = _along(g, x, dim, index), _slices(g, x, dim, index, source)
    sums = indexing.index_gradient(g, source, x.shape or (1,), indices, wraps=False)
    return _added(g, x, g.reshape(sums, x.shape), alpha)


def _tensor(g: Lowering, value: Any) -> Value:
    return g.cast(value, g.dtype) if isinstance(value, Value) else g.literal(value, g.dtype)


@lowers("index_fill.int_Scalar", "index_fill.int_Tensor", unless=off_cpu)
def _index_fill(g: Lowering, x: Value, dim: int, index: Value, value: Any) -> Value:
    return g.reshape(put(g, with_rank(g, x, 1), _along(g, x, dim, index), _tensor(g, value)), x.shape)


rule("index_put index_fill")(preserving)


@lowers("scatter.src", "scatter.value", "scatter.reduce", "scatter.value_reduce", unless=off_cpu)
def _scatter(g: Lowering, x: Value, dim: int, index: Value, src: Any, reduce: str | None = None) -> Value:
    updates = src if isinstance(src, Value) else _tensor(g, src)
    return scatter(g, x, dim, index, updates, _how(g, _OLD_REDUCTIONS, reduce))


@lowers("scatter_reduce.two", unless=off_cpu)
def _scatter_reduce(
    g: Lowering, x: Value, dim: int, index: Value, src: Value, reduce: str, include_self: bool = True
) -> Value:
    return scatter(g, x, dim, index, src, _how(g, _REDUCTIONS, reduce), include_self=include_self)


@lowers("scatter_add", unless=_sums_only_off_cpu)
def _scatter_add(g: Lowering, x: Value, dim: int, index: Value, source: Value) -> Value:
    if x.dtype not in FLOATS:
        return scatter(g, x, dim, index, source, "sum")
    return _added(g, x, indexing.gather_gradient(g, source, x.shape, dim, index))


slower("scatter.reduce", "scatter.value_reduce", "scatter_reduce.two")
slower("index_add", "scatter_add", when=_is_integral)

"""Assigning and accumulating at indices."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from stridewise.errors import ArgumentError, DimensionError, DTypeError, ShapeError
from stridewise.ir.builders import indexing
from stridewise.ir.builders.axes import wrap
from stridewise.ir.builders.matmul import with_rank
from stridewise.ir.builders.scatter import put, scatter
from stridewise.ir.graph import Value
from stridewise.ir.ops import Expand
from stridewise.ir.types import FLOATS, DType
from stridewise.layout.symbolic import must_equal
from stridewise.pytorch.eager_layout.common import preserving
from stridewise.pytorch.eager_layout.table import rule
from stridewise.pytorch.lowering.checks.speed import slower
from stridewise.pytorch.lowering.indexing import has_masks, vector
from stridewise.pytorch.lowering.table import Lowering, fake, lowers

_OLD_REDUCTIONS = {None: "replace", "add": "sum", "multiply": "prod"}
_REDUCTIONS = {"sum": "sum", "prod": "prod", "mean": "mean", "amax": "max", "amin": "min"}


def _how(g: Lowering, names: dict[Any, str], name: str | None) -> str:
    if name not in names:
        raise ArgumentError(f"{g.label}: reduce must be one of {', '.join(filter(None, names))}, not {name!r}")
    return names[name]


def _is_integral(node: Node) -> bool:
    return not fake(node).is_floating_point()


def _off_cpu(node: Node) -> str | None:
    return None if fake(node).is_cpu else "stridewise has no GPU kernel for this operator"


def _sums_only_off_cpu(node: Node) -> str | None:
    return _off_cpu(node) if _is_integral(node) else None


def _added(g: Lowering, x: Value, sums: Value, alpha: float = 1) -> Value:
    """A gradient is added to fresh zeros."""
    if sums.dtype is not x.dtype:
        raise DTypeError(f"{g.label}: the input is {x.dtype} but the source is {sums.dtype}; they must be the same")
    source = x.node.inputs[0] if x.node and isinstance(x.node.op, Expand) else x
    if g.literals.get(source) == 0 and alpha == 1:
        return sums
    return g.map(lambda a, b: a + b * alpha, x, sums)


def _is_masked_fill(node: Node) -> bool:
    """One mask, and values that are the same for all that it selects."""
    x, indices, values = fake(node.args[0]), node.args[1], fake(node.args[2])
    assert isinstance(indices, Sequence)
    given = [(dim, fake(index)) for dim, index in enumerate(indices) if index is not None]
    if len(given) != 1 or given[0][1].dtype is not torch.bool:
        return False
    ((dim, mask),) = given
    leading = values.shape[: max(values.ndim - (x.ndim - dim - mask.ndim), 0)]
    return all(isinstance(size, int) and size == 1 for size in leading)


def _sums_floats(node: Node) -> bool:
    return len(node.args) > 3 and bool(node.args[3]) and not _is_integral(node)


def _cannot_put(node: Node) -> str | None:
    if _is_masked_fill(node):
        return _off_cpu(node)
    return has_masks(node) or (None if _sums_floats(node) else _off_cpu(node))


def _masked_fill(g: Lowering, x: Value, dim: int, mask: Value, values: Value, accumulate: bool) -> Value:
    rest = x.shape[dim + mask.ndim :]
    if not must_equal(mask.shape, x.shape[dim : dim + mask.ndim]):
        raise DimensionError(f"index_put: mask {list(mask.shape)} does not match input {list(x.shape)} at {dim}")
    if values.dtype is not x.dtype and (accumulate or values.numel > 1):
        raise DTypeError(f"index_put: the input is {x.dtype} but the source is {values.dtype}; they must be the same")
    operands = g.reshape(mask, (*mask.shape, *[1] * len(rest))), indexing.spread(g, g.cast(values, x.dtype), rest)
    return g.map(lambda a, hit, b: hit.where(a + b if accumulate else b, a), x, *operands)


@lowers("index_put", unless=_cannot_put)
def _index_put(
    g: Lowering, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool = False
) -> Value:
    for dim, index in enumerate(indices):
        if index is not None and index.dtype is DType.bool:
            return _masked_fill(g, x, dim, index, values, accumulate)
    if accumulate and x.dtype in FLOATS:
        return _added(g, x, indexing.index_gradient(g, values, x.shape, indices))
    return put(g, x, indices, values, "sum" if accumulate else "replace")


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


lowers("index_copy", unless=_off_cpu)(_put_slices)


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


@lowers("index_fill.int_Scalar", "index_fill.int_Tensor", unless=_off_cpu)
def _index_fill(g: Lowering, x: Value, dim: int, index: Value, value: Any) -> Value:
    return g.reshape(put(g, with_rank(g, x, 1), _along(g, x, dim, index), _tensor(g, value)), x.shape)


rule("index_put index_fill")(preserving)


@lowers("scatter.src", "scatter.value", "scatter.reduce", "scatter.value_reduce", unless=_off_cpu)
def _scatter(g: Lowering, x: Value, dim: int, index: Value, src: Any, reduce: str | None = None) -> Value:
    updates = src if isinstance(src, Value) else _tensor(g, src)
    return scatter(g, x, dim, index, updates, _how(g, _OLD_REDUCTIONS, reduce))


@lowers("scatter_reduce.two", unless=_off_cpu)
def _scatter_reduce(
    g: Lowering, x: Value, dim: int, index: Value, src: Value, reduce: str, include_self: bool = True
) -> Value:
    return scatter(g, x, dim, index, src, _how(g, _REDUCTIONS, reduce), include_self=include_self)


@lowers("scatter_add", unless=_sums_only_off_cpu)
def _scatter_add(g: Lowering, x: Value, dim: int, index: Value, source: Value) -> Value:
    if x.dtype not in FLOATS:
        return scatter(g, x, dim, index, source, "sum")
    return _added(g, x, indexing.gather_gradient(g, source, x.shape, dim, index))


# ATen copies, and then touches only what is updated. We look up every element.
slower("scatter.src", "scatter.value", "scatter.reduce", "scatter.value_reduce", "scatter_reduce.two")
slower("index_copy", "index_fill.int_Scalar", "index_fill.int_Tensor")
slower("index_add", "scatter_add", when=_is_integral)
slower("index_put", when=lambda node: not (_sums_floats(node) or _is_masked_fill(node)))

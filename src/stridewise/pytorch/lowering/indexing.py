"""Indexing by tensors and its gradients; and the positions, masks and constants that go with it."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from stridewise.errors import DimensionError, ShapeError, UnsupportedError
from stridewise.ir.builders import indexing
from stridewise.ir.builders.axes import wrap
from stridewise.ir.builders.matmul import with_rank
from stridewise.ir.builders.reductions import reduce
from stridewise.ir.graph import Value
from stridewise.ir.ops.scans import cumsum
from stridewise.ir.ops.selection import masks
from stridewise.ir.types import FLOATS, DType
from stridewise.layout import (
    Layout,
    broadcast_shapes,
    elementwise,
    expand,
    reshape,
)
from stridewise.layout.sizes import Open
from stridewise.layout.symbolic import is_open, must
from stridewise.pytorch.eager_layout.common import (
    preserving,
)
from stridewise.pytorch.eager_layout.table import (
    Call,
    all_contiguous,
    as_format,
    converted,
    rule,
)
from stridewise.pytorch.lowering.checks.speed import saved_only
from stridewise.pytorch.lowering.table import Lowering, fake, lowers, not_floating, pins_memory


@lowers("embedding")
def _embedding(g: Lowering, table: Value, indices: Value, *_: Any, **__: Any) -> Value:
    if table.ndim != 2:
        raise ShapeError(f"embedding: the weight must be 2-D, but is {list(table.shape)}")
    return indexing.take(g, table, 0, indices)


@lowers("embedding_dense_backward", unless=not_floating)
def _embedding_backward(g: Lowering, dy: Value, indices: Value, entries: int, padding: int, by_count: bool) -> Value:
    dtype, column = dy.dtype, (*indices.shape, 1)
    if by_count:
        counts = indexing.index_gradient(g, g.literal(1, dtype.accumulator), (entries,), [indices], wraps=False)
        divisors = g.reshape(indexing.take(g, counts, 0, indices), column)
        dy = g.map(lambda d, n: d / n, dy, divisors, dtype=dtype.accumulator)
    if padding >= 0:
        skipped = g.map(lambda i: i.eq(padding), g.reshape(indices, column), dtype=DType.bool, compute=DType.int64)
        dy = g.map(lambda d, skip: skip.where(0, d), dy, skipped)
    return g.cast(indexing.index_gradient(g, dy, (entries, dy.shape[-1]), [indices], wraps=False), dtype)


def vector(g: Lowering, name: str, index: Value) -> Value:
    if index.ndim > 1:
        raise DimensionError(f"{name}: the index must be a vector, but is {list(index.shape)}")
    return with_rank(g, index, 1)


@lowers("index_select")
def _index_select(g: Lowering, x: Value, dim: int, index: Value) -> Value:
    if x.ndim == 0 and index.numel != 1:
        raise ShapeError(f"index_select: a 0-D tensor takes one index, not {index.numel}")
    y = indexing.take(g, with_rank(g, x, 1), dim, vector(g, "index_select", index))
    return y if x.ndim else g.reshape(y, ())


@lowers("gather")
def _gather(g: Lowering, x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    return indexing.gather(g, x, dim, index)


def has_masks(node: Node) -> bool:
    indices: Any = node.args[1]
    return any(index is not None and fake(index).dtype in (torch.bool, torch.uint8) for index in indices)


def without_masks(g: Lowering, x: Value, indices: Sequence[Value | None]) -> list[Value | None]:
    """A mask stands for the coordinates of what it selects."""
    found: list[Value | None] = []
    for index in indices:
        if index is None or index.dtype not in (DType.bool, DType.uint8):
            found.append(index)
        elif not index.ndim:
            raise UnsupportedError(f"{g.label}: a mask must have a dimension")
        else:
            masks.check_mask(x, len(found), index)
            found += masks.coordinates(g, index, f"{g.key}[{len(found)}]")
    return found


@rule("index.Tensor")
def _index_strides(call: Call) -> Layout | list[Layout]:
    """One elementwise pass over the input, with strides of 0 where it is indexed, and the indices."""
    x, given = call[0].layout, {dim: index for dim, index in enumerate(call[1]) if index is not None}
    if any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
        return all_contiguous(call)
    dims = list(given)
    common = broadcast_shapes(*(index.layout.shape for index in given.values()))
    place = dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0
    others = [stride for dim, stride in enumerate(x.strides) if dim not in given]
    source = Layout(call.shape, (*others[:place], *[0] * len(common), *others[place:]))
    spaced = (*[1] * place, *common, *[1] * (len(others) - place))
    indices = [index._replace(layout=expand(index.layout, common)) for index in given.values()]
    return elementwise(source, *(reshape(converted(index, torch.int64), spaced) for index in indices))


lowers("index.Tensor")(lambda g, x, indices: indexing.index(g, x, without_masks(g, x, indices)))
saved_only("index.Tensor", when=has_masks)


rule("flip")(preserving)
lowers("flip")(indexing.flip)
lowers("tril")(lambda g, x, diagonal=0: indexing.triangle(g, x, diagonal, upper=False))
lowers("triu")(lambda g, x, diagonal=0: indexing.triangle(g, x, diagonal, upper=True))


def _not_summable(node: Node) -> str | None:
    dtype = fake(node).dtype
    return None if dtype.is_floating_point or dtype is torch.int64 else f"stridewise has no {dtype} kernel for cumsum"


@lowers("cumsum", unless=_not_summable)
def _cumsum(g: Lowering, x: Value, dim: int, dtype: Any = None) -> Value:
    return cumsum(g, g.cast(x, g.dtype), dim)


@lowers("arange", "arange.start", "arange.start_step", unless=pins_memory)
def _arange(g: Lowering, *bounds: Any, **_: Any) -> Value:
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    is_finite = is_open(stop - start) or math.isfinite(stop - start)
    if not (is_finite and must(step != 0) and must((stop - start) * step >= 0)):
        raise ShapeError(f"arange: cannot count from {start} to {stop} in steps of {step}")
    wide = DType.float64 if g.dtype in FLOATS else DType.int64
    if g.dtype is DType.int64:
        start, stop, step = map(math.trunc, (start, stop, step))
    if all(isinstance(number, int | Open) for number in (start, stop, step)):
        count = (abs(stop - start) + abs(step) - 1) // abs(step)
    else:
        count = math.ceil((stop - start) / step)
    steps = indexing.arange(g, count)
    first, gap = (g.literal(number if g.dtype in FLOATS else math.trunc(number), wide) for number in (start, step))
    return g.map(lambda i, a, d: i * d + a, steps, first, gap, dtype=g.dtype, compute=wide)


@rule("empty zeros ones full rand randn arange scalar_tensor new_empty new_zeros new_ones new_full")
def _factory_strides(call: Call) -> Layout:
    return as_format(call["memory_format"])(call.shape)


lowers("full", unless=pins_memory)(lambda g, shape, number, **_: g.full(shape, number, g.dtype))
lowers("zeros", unless=pins_memory)(lambda g, shape, **_: g.full(shape, 0, g.dtype))
lowers("ones", unless=pins_memory)(lambda g, shape, **_: g.full(shape, 1, g.dtype))


def _truth(every: bool, g: Lowering, x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    """`all` or `any`, by counting the elements that decide it."""
    named = range(x.ndim) if dim is None else [wrap(d, x.ndim) for d in ([dim] if isinstance(dim, int) else dim)]
    dims, wide = [d for d in range(x.ndim) if d in named], x.dtype.accumulator
    (count,) = reduce(g, "sum", dims, lambda a: a.eq(0) if every else a.ne(0), x, dtype=wide)
    y = g.map(lambda n: n.eq(0) if every else n.ne(0), count, dtype=g.dtype, compute=wide)
    return y if keepdim else g.reshape(y, [size for d, size in enumerate(x.shape) if d not in dims])


lowers("all", "all.dim", "all.dims")(functools.partial(_truth, True))
lowers("any", "any.dim", "any.dims")(functools.partial(_truth, False))

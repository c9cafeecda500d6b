"""Indexing by tensors, its gradients, and what is built on it. With `wraps`, a negative index counts from the end."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from stridewise import layout
from stridewise.errors import DimensionError, ShapeError
from stridewise.ir.builders.axes import broadcasts_to, wrap
from stridewise.ir.builders.matmul import with_rank
from stridewise.ir.builders.resample import constant_pad
from stridewise.ir.graph import Graph, Value
from stridewise.ir.ops import Count, Gather, Scatter
from stridewise.ir.types import DType, Shape
from stridewise.layout.symbolic import known, maximum, minimum, must, same


def arange(g: Graph, size: int, start: int = 0) -> Value:
    return g.apply(Count(size), g.literal(start, DType.int64))


def counting(g: Graph, shape: Sequence[int], dim: int, start: int = 0) -> Value:
    """Each element's position along one dimension, to broadcast over `shape`."""
    return g.reshape(arange(g, shape[dim], start), [size if d == dim else 1 for d, size in enumerate(shape)])


class _Lookup(NamedTuple):
    """How a tensor is seen as a table: permuted by `order`, then reshaped to `table`."""

    order: list[int]
    table: Shape
    indices: list[Value]
    result: Shape
    place: int = 0  # where in the result the indices' dimensions start

    def gather(self, g: Graph, x: Value, wraps: bool) -> Value:
        return g.apply(Gather(wraps), g.reshape(g.permute(x, self.order), self.table), *self.indices)

    def scatter(self, g: Graph, y: Value, shape: Sequence[int], wraps: bool, how: Any) -> Value:
        table = g.apply(Scatter(self.table, wraps, how), y, *self.indices)
        permuted = g.reshape(table, [shape[dim] for dim in self.order])
        return g.permute(permuted, [self.order.index(dim) for dim in range(len(shape))])


def advanced(g: Graph, shape: Sequence[int], indices: Sequence[Value | None]) -> _Lookup:
    """NumPy's rule: the indices' shape stands in place of their dimensions if those are neighbours, and else first."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if not given or len(indices) > len(shape):
        raise DimensionError(f"index: {len(indices)} indices do not fit a tensor of shape {list(shape)}")
    dims, others = list(given), [dim for dim in range(len(shape)) if dim not in given]
    common = tuple(layout.broadcast_shapes(*(index.shape for index in given.values())))
    place = dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0
    before, after = [shape[dim] for dim in others[:place]], [shape[dim] for dim in others[place:]]
    table = (*(shape[dim] for dim in dims), *before, *[1] * len(common), *after)
    placed = [
        g.reshape(x, (*[1] * (place + len(common) - x.ndim), *x.shape, *[1] * len(after))) for x in given.values()
    ]
    return _Lookup(dims + others, table, placed, (*before, *common, *after), place)


def index(g: Graph, x: Value, indices: Sequence[Value | None], wraps: bool = True) -> Value:
    """x[indices], where None takes a whole dimension."""
    return advanced(g, x.shape, indices).gather(g, x, wraps)


def spread(g: Graph, y: Value, shape: Sequence[int]) -> Value:
    """y broadcast as the right side of an assignment is, which may have more leading dimensions of size 1."""
    while y.ndim > len(shape) and must(y.shape[0] == 1):
        y = g.reshape(y, y.shape[1:])
    if not broadcasts_to(y.shape, shape):
        raise ShapeError(f"index_put: values {list(y.shape)} cannot be broadcast to what is indexed, {list(shape)}")
    return g.expand(y, shape)


def index_gradient(
    g: Graph, y: Value, shape: Sequence[int], indices: Sequence[Value | None], wraps: bool = True, how: str = "sum"
) -> Value:
    """Zeros of `shape`, with y, which may broadcast, added at `indices`. `how` is that of `Scatter`."""
    lookup = advanced(g, shape, indices)
    return lookup.scatter(g, spread(g, y, lookup.result), shape, wraps, how)


def take(g: Graph, x: Value, dim: int, positions: Value, wraps: bool = False) -> Value:
    """The slices of x along `dim`, in whose place the result has the shape of `positions`. An embedding has dim 0."""
    return index(g, x, [*[None] * wrap(dim, x.ndim), positions], wraps)


def _elementwise(shape: Sequence[int], dim: int, positions: Value) -> _Lookup:
    others = [d for d in range(len(shape)) if d != dim]
    if positions.ndim != len(shape) or not all(must(positions.shape[d] <= shape[d]) for d in others):
        raise ShapeError(f"gather: index {list(positions.shape)} must fit in {list(shape)}, apart from dimension {dim}")
    rest = [1 if d == dim else size for d, size in enumerate(positions.shape)]
    return _Lookup([dim, *others], (shape[dim], *rest), [positions], positions.shape)


def _cropped(g: Graph, x: Value, shape: Sequence[int]) -> Value:
    for dim, size in enumerate(shape):
        x = g.slice(x, dim, 0, size)
    return x


def _covered(shape: Sequence[int], dim: int, positions: Value) -> list[int]:
    """The corner of a table that `gather` reads."""
    return [shape[dim] if d == dim else size for d, size in enumerate(positions.shape)]


def gather(g: Graph, x: Value, dim: int, positions: Value, wraps: bool = False) -> Value:
    """y[i, j] = x[positions[i, j], j] for dim 0, and so on."""
    dim, shape = wrap(dim, x.ndim), positions.shape
    if positions.is_empty:
        return g.full(shape, 0, x.dtype)
    x, positions = with_rank(g, x, 1), with_rank(g, positions, 1)
    lookup = _elementwise(x.shape, dim, positions)
    return g.reshape(lookup.gather(g, _cropped(g, x, _covered(x.shape, dim, positions)), wraps), shape)


def gather_gradient(
    g: Graph, y: Value, shape: Sequence[int], dim: int, positions: Value, wraps: bool = False, how: str = "sum"
) -> Value:
    """Zeros of `shape`, with each element of y added where `gather` would read it. y may be larger than `positions`."""
    dim, full = wrap(dim, len(shape)), tuple(shape) or (1,)
    if positions.is_empty:
        return g.full(shape, 0, y.dtype)
    y, positions = with_rank(g, y, 1), with_rank(g, positions, 1)
    lookup, covered = _elementwise(full, dim, positions), _covered(full, dim, positions)
    if y.ndim != positions.ndim or not all(must(a >= b) for a, b in zip(y.shape, positions.shape, strict=True)):
        raise ShapeError(f"scatter_add: index {list(positions.shape)} must fit in the source, {list(y.shape)}")
    table = lookup.scatter(g, _cropped(g, y, positions.shape), covered, wraps, how)
    if not same(table.shape, full):
        table = constant_pad(g, table, [(0, size - part) for size, part in zip(full, covered, strict=True)])
    return g.reshape(table, shape)


def reordered(g: Graph, x: Value, sources: Mapping[int, Value]) -> Value:
    """x with each of these dimensions read at a vector of positions, in one pass."""
    dims = sorted(sources)
    shape = tuple(sources[d].numel if d in sources else size for d, size in enumerate(x.shape))
    indices = [g.reshape(sources[dim], [shape[d] if d == dim else 1 for d in range(x.ndim)]) for dim in dims]
    table = (*(x.shape[d] for d in dims), *(1 if d in sources else size for d, size in enumerate(x.shape)))
    return _Lookup([*dims, *(d for d in range(x.ndim) if d not in sources)], table, indices, shape).gather(g, x, True)


def flip(g: Graph, x: Value, dims: Sequence[int]) -> Value:
    named = [wrap(dim, x.ndim) for dim in dims]
    moved = [] if x.is_empty or not x.ndim else [dim for dim in named if not known(x.shape[dim] <= 1)]
    sources = {dim: g.map(lambda i: -i, arange(g, x.shape[dim], 1)) for dim in moved}
    return reordered(g, x, sources) if sources else x


def triangle(g: Graph, x: Value, diagonal: int, upper: bool) -> Value:
    """Each matrix with zeros below its `diagonal` if `upper`, and else above it."""
    if x.ndim < 2:
        raise ShapeError(f"tri{'u' if upper else 'l'}: expected at least 2 dimensions, but got {list(x.shape)}")
    m, n = x.shape[-2:]
    rows, columns = g.reshape(arange(g, m, maximum(-m, minimum(diagonal, n))), (m, 1)), arange(g, n)
    kept = g.map(lambda i, j: j >= i if upper else j <= i, rows, columns, dtype=DType.bool, compute=DType.int64)
    return g.map(lambda a, keep: keep.where(a, 0), x, kept)

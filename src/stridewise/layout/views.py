"""The layouts of views. Storage offsets are not part of a layout."""

import math
from collections.abc import Sequence

from stridewise.errors import ArgumentError, DimensionError, ShapeError
from stridewise.layout.core import Layout, contiguous, is_empty, wrap_dim
from stridewise.layout.symbolic import (
    Size,
    Sizes,
    holds,
    known,
    maximum,
    minimum,
    must,
    reads_of,
    same,
)
from stridewise.layout.symbolic import select as select_size


def _is_negative(size: Size) -> bool:
    """A size from data must not be, since no guard could choose a program by it."""
    return not must(size >= 0) if reads_of(size) else holds(size < 0)


def _resolve(layout: Layout, shape: Sequence[Size]) -> Sizes:
    """Replace -1 in `shape`, and check that it has as many elements as `layout`."""
    sizes = list(shape)
    free = [dim for dim, size in enumerate(sizes) if _is_negative(size)]
    if len(free) > 1 or not all(must(sizes[dim] == -1) for dim in free):
        raise ShapeError(f"view: shape {list(shape)} may hold one -1 and no other negative size")
    if free:
        rest = -math.prod(sizes)
        if known(rest == 0):
            raise ShapeError(f"view: -1 in shape {list(shape)} is ambiguous, since another size is 0")
        sizes[free[0]] = layout.numel // rest
    if not must(math.prod(sizes) == layout.numel):
        raise ShapeError(f"view: shape {list(shape)} does not hold the {layout.numel} elements of {list(layout.shape)}")
    return tuple(sizes)


def try_view(layout: Layout, shape: Sequence[Size]) -> Layout | None:
    """The same elements under another shape, or None if the strides are not known to allow it."""
    shape = _resolve(layout, shape)
    if is_empty(layout) or not layout.shape:
        return layout if same(shape, layout.shape) else contiguous(shape)
    # Cut the old dimensions into runs with one even step; each run must be covered by whole new dimensions.
    strides: list[Size] = [0] * len(shape)
    new, run, step = len(shape) - 1, 1, layout.strides[-1]
    for old in range(layout.ndim - 1, -1, -1):
        run = run * layout.shape[old]
        if old and (known(layout.shape[old - 1] == 1) or _steps_over(layout, old, run * step)):
            continue
        covered = 1
        while new >= 0 and (known(shape[new] == 1) or not known(covered == run)):
            strides[new] = covered * step
            covered = covered * shape[new]
            new -= 1
        if known(covered != run) or (old and not known(covered == run)):
            return None
        run, step = 1, layout.strides[old - 1]
    return Layout(shape, strides) if new < 0 else None


def _steps_over(layout: Layout, dim: int, extent: Size) -> bool:
    outer, size = layout.strides[dim - 1], layout.shape[dim]
    if known(outer == extent):
        return True
    # Unknown sizes appear in strides as max(1, size).
    return type(extent) is not int and not known(size == 1) and known(outer == layout.strides[dim] * maximum(size, 1))


def view(layout: Layout, shape: Sequence[Size]) -> Layout:
    """`Tensor.view`. One size may be -1."""
    result = try_view(layout, shape)
    if result is None:
        raise ShapeError(
            f"view: shape {list(layout.shape)} with strides {list(layout.strides)} cannot be viewed as {list(shape)}; "
            "use reshape"
        )
    return result


def reshape(layout: Layout, shape: Sequence[Size]) -> Layout:
    """`Tensor.reshape`: a view where one exists, else a contiguous copy."""
    return try_view(layout, shape) or contiguous(_resolve(layout, shape))


def permute(layout: Layout, dims: Sequence[int]) -> Layout:
    order = [wrap_dim(dim, layout.ndim, "permute") for dim in dims]
    if sorted(order) != list(range(layout.ndim)):
        raise ShapeError(f"permute: {list(dims)} does not name each dimension of {list(layout.shape)} once")
    return Layout([layout.shape[dim] for dim in order], [layout.strides[dim] for dim in order])


def transpose(layout: Layout, dim0: int, dim1: int) -> Layout:
    order = list(range(max(layout.ndim, 1)))
    dim0, dim1 = wrap_dim(dim0, len(order), "transpose"), wrap_dim(dim1, len(order), "transpose")
    order[dim0], order[dim1] = dim1, dim0
    return permute(layout, order) if layout.ndim else layout


def expand(layout: Layout, shape: Sequence[Size]) -> Layout:
    """`Tensor.expand`. A size of -1 keeps the dimension as it is."""
    added = len(shape) - layout.ndim
    sizes, strides = [1] * added + list(layout.shape), [0] * added + list(layout.strides)
    fits = added >= 0
    for dim in range(len(shape) - 1, -1, -1):
        target = shape[dim]
        if dim < added and layout.ndim:
            strides[dim] = sizes[dim + 1] * strides[dim + 1]
        if reads_of((sizes[dim], target)) and not known(sizes[dim] == 1):
            fits = fits and must(target >= 0) and must((sizes[dim] == target) | (sizes[dim] == 1))
            sizes[dim], strides[dim] = target, strides[dim] * (sizes[dim] == target)
        elif _is_negative(target):
            fits = fits and dim >= added and holds(target == -1)
        elif not known(target == 1) if known(sizes[dim] == 1) else holds(sizes[dim] != target):
            fits = fits and must(sizes[dim] == 1)
            sizes[dim], strides[dim] = target, 0
    if not fits:
        raise ShapeError(f"expand: shape {list(layout.shape)} cannot be expanded to {list(shape)}")
    return Layout(sizes, strides)


def _replace(layout: Layout, start: int, stop: int, sizes: Sizes, strides: Sizes) -> Layout:
    return Layout(
        layout.shape[:start] + sizes + layout.shape[stop:], layout.strides[:start] + strides + layout.strides[stop:]
    )


def _clamp_index(index: Size, size: Size) -> Size:
    if reads_of(index):
        return select_size(index < 0, maximum(index + size, 0), minimum(index, size))
    return maximum(index + size, 0) if holds(index < 0) else minimum(index, size)


def slice(layout: Layout, dim: int = 0, start: Size = None, stop: Size = None, step: Size = 1) -> Layout:
    """`x[start:stop:step]` along one dimension, with Python's rules for negative and missing bounds."""
    dim = wrap_dim(dim, layout.ndim, "slice")
    if not must(step > 0):
        raise ArgumentError(f"slice: step must be positive, but got {step}")
    size = layout.shape[dim]
    start = 0 if start is None else _clamp_index(start, size)
    stop = size if stop is None else _clamp_index(stop, size)
    length = (maximum(stop - start, 0) + step - 1) // step
    return _replace(layout, dim, dim + 1, (length,), (layout.strides[dim] * step,))


def select(layout: Layout, dim: int, index: Size = 0) -> Layout:
    dim = wrap_dim(dim, layout.ndim, "select")
    if not (must(index < layout.shape[dim]) and must(index >= -layout.shape[dim])):
        raise DimensionError(f"select: index {index} is out of range in dimension {dim} of {list(layout.shape)}")
    return _replace(layout, dim, dim + 1, (), ())


def squeeze(layout: Layout, dims: int | Sequence[int] | None = None) -> Layout:
    """Drop those of `dims` (by default all dimensions) whose size is known to be 1."""
    dims = range(layout.ndim) if dims is None else [dims] if isinstance(dims, int) else dims
    named = {wrap_dim(dim, max(layout.ndim, 1), "squeeze") for dim in dims}
    kept = [dim for dim, size in enumerate(layout.shape) if not (dim in named and holds(size == 1))]
    return Layout([layout.shape[dim] for dim in kept], [layout.strides[dim] for dim in kept])


def unsqueeze(layout: Layout, dim: int) -> Layout:
    dim = wrap_dim(dim, layout.ndim + 1, "unsqueeze")
    stride = layout.shape[dim] * layout.strides[dim] if dim < layout.ndim else 1
    return _replace(layout, dim, dim, (1,), (stride,))

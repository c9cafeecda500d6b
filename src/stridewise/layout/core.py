"""The `Layout` value, the standard layouts, and predicates on them."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cmp_to_key, lru_cache
from typing import TypeVar

from stridewise.errors import ArgumentTypeError, DimensionError, ShapeError
from stridewise.layout.symbolic import Size, Sizes, at_least_one, compare_strides, known, same

_Key = TypeVar("_Key", Sizes, "Layout")


@dataclass(frozen=True, slots=True, init=False)
class Layout:
    """A shape and its strides, counted in elements. A Python scalar is `Layout((), ())`."""

    shape: Sizes
    strides: Sizes

    def __init__(self, shape: Iterable[Size], strides: Iterable[Size]) -> None:
        shape, strides = tuple(shape), tuple(strides)
        if len(shape) != len(strides):
            raise ShapeError(f"Layout: shape {list(shape)} and strides {list(strides)} differ in length")
        for value in shape + strides:
            if type(value) is int:
                if value < 0:
                    raise ShapeError(f"Layout: shape {list(shape)} and strides {list(strides)} must not be negative")
            elif value is None or isinstance(value, float | str):
                raise ArgumentTypeError(f"Layout: sizes and strides must be integers, but got {value!r}")
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "strides", strides)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Size:
        return math.prod(self.shape)

    def is_same(self, other: "Layout") -> bool:
        """Whether they are known to be equal. Unlike `==`, it asks nothing of open sizes."""
        return same(self.shape, other.shape) and same(self.strides, other.strides)


class Format(Enum):
    """A memory format. Call it with a shape to get its layout."""

    CONTIGUOUS = "contiguous"
    CHANNELS_LAST = "channels_last"

    def __call__(self, shape: Sequence[Size]) -> Layout:
        return contiguous(shape) if self is Format.CONTIGUOUS else channels_last(shape)


def wrap_dim(dim: int, ndim: int, operator: str) -> int:
    """Count a dimension from the front."""
    if not -ndim <= dim < ndim:
        raise DimensionError(f"{operator}: dimension {dim} is out of range [{-ndim}, {ndim - 1}]")
    return dim % ndim


def packed(shape: Sequence[Size], order: Iterable[int], *, zero_as_one: bool = True) -> Layout:
    """The dense layout whose dimensions lie in `order`, innermost first.

    Eager's routines disagree on whether an empty dimension zeroes the strides outside it, hence `zero_as_one`.
    """
    strides: list[Size] = [0] * len(shape)
    stride = 1
    for dim in order:
        strides[dim] = stride
        stride = stride * (at_least_one(shape[dim]) if zero_as_one else shape[dim])
    return Layout(shape, strides)


def _rows_order(ndim: int) -> range:
    return range(ndim - 1, -1, -1)


def _channels_order(ndim: int) -> tuple[int, ...]:
    return (1, *range(ndim - 1, 1, -1), 0)


def _remembered(function: Callable[[_Key], Layout]) -> Callable[[_Key], Layout]:
    """Planning asks about the same few layouts thousands of times. Symbolic sizes cannot be hashed, and go past."""
    cached = lru_cache(maxsize=1024)(function)

    def lookup(key: _Key) -> Layout:
        try:
            return cached(key)
        except TypeError:
            return function(key)

    return lookup


@_remembered
def _contiguous(shape: Sizes) -> Layout:
    return packed(shape, _rows_order(len(shape)))


@_remembered
def _channels_last(shape: Sizes) -> Layout:
    return packed(shape, _channels_order(len(shape)), zero_as_one=False)


def contiguous(shape: Sequence[Size]) -> Layout:
    """Row-major order: the last dimension is innermost."""
    return _contiguous(tuple(shape))


def channels_last(shape: Sequence[Size]) -> Layout:
    """Dimension 1 innermost and the rest in row-major order. Below rank 3 that is `contiguous`."""
    return _contiguous(tuple(shape)) if len(shape) < 3 else _channels_last(tuple(shape))


def is_empty(layout: Layout) -> bool:
    """Whether the layout is known to have no elements."""
    for size in layout.shape:  # noqa: SIM110  (a generator would take three times as long)
        if size == 0 if type(size) is int else known(size == 0):
            return True
    return False


def _is_packed(layout: Layout, order: Iterable[int]) -> bool:
    # Unknown sizes appear in strides as themselves or as max(1, size), which agree unless the tensor is empty.
    expected = clamped = 1
    for dim in order:
        size, stride = layout.shape[dim], layout.strides[dim]
        if known(size == 1):
            continue
        if not (known(stride == expected) or known(stride == clamped)):
            return False
        expected, clamped = expected * size, clamped * (size if type(size) is int else at_least_one(size))
    return True


def is_contiguous(layout: Layout) -> bool:
    """Like `Tensor.is_contiguous()`: size-1 dimensions don't count, and every empty layout is contiguous."""
    return _is_packed(layout, _rows_order(len(layout.shape))) or is_empty(layout)


def is_channels_last(layout: Layout) -> bool:
    """Like `Tensor.is_contiguous(memory_format=torch.channels_last)`, for any rank from 3."""
    return layout.ndim >= 3 and _is_packed(layout, _channels_order(layout.ndim))


def _by_stride(layout: Layout) -> list[int]:
    """The dimensions that can hold two elements, innermost first."""
    dims = [dim for dim, size in enumerate(layout.shape) if not known(size == 1)]
    rank = cmp_to_key(compare_strides)
    return sorted(dims, key=lambda dim: rank(layout.strides[dim]))


def is_dense(layout: Layout) -> bool:
    """Non-overlapping and dense: some order of the dimensions is contiguous."""
    return is_contiguous(layout) or _is_packed(layout, _by_stride(layout))


def is_overlapping(layout: Layout) -> bool:
    """Whether a broadcast dimension is known to give two elements one address. Eager refuses to write to these."""
    pairs = zip(layout.shape, layout.strides, strict=True)
    return not is_empty(layout) and any(known(stride == 0) and known(size > 1) for size, stride in pairs)


def is_non_overlapping(layout: Layout) -> bool:
    """Whether each dimension is known to step past all those inside it, so that no two elements share an address.

    Interleaved dimensions, which only `as_strided` and `unfold` make, satisfy neither this nor `is_overlapping`.
    """
    if is_dense(layout):
        return True
    reach = 0
    for dim in _by_stride(layout):
        if not known(layout.strides[dim] > reach):
            return False
        reach = reach + (layout.shape[dim] - 1) * layout.strides[dim]
    return True


def span(layout: Layout) -> Size:
    """How many elements of storage lie from the first element to the last."""
    if is_empty(layout):
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(layout.shape, layout.strides, strict=True))


def suggested_format(layout: Layout) -> Format:
    """The format that eager's convolutions, pools and `cat` read off a layout. Only ranks 4 and 5 can be channels last.

    Unlike `is_channels_last` this allows gaps, and the strides of size-1 dimensions count.
    """
    shape, strides = layout.shape, layout.strides
    if len(shape) not in (4, 5) or known(strides[1] == 0) or is_empty(layout):
        return Format.CONTIGUOUS
    least = 0
    for dim in _channels_order(len(shape)):
        if compare_strides(strides[dim], least) < 0:
            return Format.CONTIGUOUS
        if dim == 0 and known(least == strides[1]):  # [N, 1, 1, 1] is ambiguous
            return Format.CONTIGUOUS
        least = strides[dim] * shape[dim]
    return Format.CHANNELS_LAST


def canonical(layout: Layout) -> Layout:
    """One spelling for all layouts that put every element at the same address.

    It is `contiguous` if that fits, else `channels_last`; failing both, a size-1 dimension steps over the next.
    """
    return _canonical(layout)


@_remembered
def _canonical(layout: Layout) -> Layout:
    if is_contiguous(layout):
        return contiguous(layout.shape)
    if is_channels_last(layout):
        return channels_last(layout.shape)
    strides, outer = list(layout.strides), 1
    for dim in _rows_order(layout.ndim):
        if known(layout.shape[dim] == 1):
            strides[dim] = outer
        outer = strides[dim] * layout.shape[dim]
    return Layout(layout.shape, strides)


def in_format(layout: Layout, memory_format: Format) -> Layout:
    """`Tensor.contiguous(memory_format=...)`: a layout that already fits keeps the strides of its size-1 dimensions."""
    fits = is_contiguous(layout) if memory_format is Format.CONTIGUOUS else is_channels_last(layout)
    return layout if fits else memory_format(layout.shape)

"""The layouts that eager gives to the new tensors its operators return on a CPU."""

from collections.abc import Sequence

from stridewise.errors import ArgumentError, ShapeError
from stridewise.layout.core import (
    Format,
    Layout,
    channels_last,
    contiguous,
    is_channels_last,
    is_contiguous,
    is_dense,
    packed,
    suggested_format,
    wrap_dim,
)
from stridewise.layout.symbolic import Size, Sizes, compare_strides, holds, is_open, known, must, reads_of, same


def broadcast_shapes(*shapes: Sequence[Size]) -> Sizes:
    """The shape that all of `shapes` broadcast to. Two sizes that cannot be compared are taken to be equal."""
    result: list[Size] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for dim, size in enumerate(shape, len(result) - len(shape)):
            if known(result[dim] == 1):
                result[dim] = size
            elif not known(size == 1) and not known(size == (other := result[dim])):
                # A size from data broadcasts only through `expand`, for no guard could choose a program by it.
                is_ours = (is_open(size) or is_open(other)) and not reads_of((size, other))
                if not must((size == other) | (size == 1) | (other == 1) if is_ours else size == other):
                    listed = " and ".join(str(list(shape)) for shape in shapes)
                    raise ShapeError(f"shapes {listed} do not broadcast: dimension {dim} has {other} and {size}")
                if not is_ours or not holds(size != other):
                    result[dim] = size if type(size) is int else other
                elif holds(other == 1):
                    result[dim] = size
                else:
                    must(size == 1)
    return tuple(result)


def _outer(shape: Sizes, operands: Sequence[Sizes], a: int, b: int) -> int:
    """1 if dimension a belongs outside b, -1 if inside, 0 if no operand's strides tell."""
    for strides in operands:
        if known(strides[a] == 0) or known(strides[b] == 0):
            continue
        if verdict := compare_strides(strides[a], strides[b]):
            return verdict
        if known(shape[a] > shape[b]):
            return 1
    return 0


def _sorted_dims(shape: Sizes, operands: Sequence[Sizes]) -> list[int]:
    """Dimensions, innermost first. The comparison is not a total order, so it has to be eager's own insertion sort."""
    order = list(range(len(shape) - 1, -1, -1))
    for start in range(1, len(order)):
        moving = start
        for other in range(start - 1, -1, -1):
            verdict = _outer(shape, operands, order[other], order[moving])
            if verdict < 0:
                break
            if verdict > 0:
                order[other], order[moving] = order[moving], order[other]
                moving = other
    return order


def preserve(layout: Layout) -> Layout:
    """`clone`, `empty_like`, `to`: a dense layout stays as it is; any other is packed in the order of its strides."""
    if is_dense(layout):
        return layout
    return packed(layout.shape, _sorted_dims(layout.shape, [layout.strides]))


def _broadcast_strides(layout: Layout, shape: Sizes) -> Sizes:
    missing = len(shape) - layout.ndim
    return (0,) * missing + tuple(
        0 if known(size == 1) and not known(target == 1) else stride
        for size, stride, target in zip(layout.shape, layout.strides, shape[missing:], strict=True)
    )


def elementwise(*operands: Layout) -> Layout:
    """The result of an elementwise operator. The operands are broadcast, and earlier ones have the stronger say."""
    if not operands:
        raise ArgumentError("elementwise: expected at least one operand")
    first, *others = operands
    shape = first.shape
    if all(same(other.shape, shape) for other in others):
        if all(map(is_contiguous, operands)):
            return contiguous(shape)
        if len(shape) == 4 and all(map(is_channels_last, operands)):
            return channels_last(shape)
        if is_dense(first) and all(same(other.strides, first.strides) for other in others):
            return first
    else:
        shape = broadcast_shapes(*(operand.shape for operand in operands))
    order = _sorted_dims(shape, [_broadcast_strides(operand, shape) for operand in operands])
    return packed(shape, order, zero_as_one=order == sorted(order, reverse=True))


def cat(layouts: Sequence[Layout], dim: int = 0) -> Layout:
    """Channels last if every input suggests it. As in eager, an input of shape [0] may join inputs of any rank."""
    if not layouts:
        raise ShapeError("cat: expected at least one input")
    shapes = [layout.shape for layout in layouts if not same(layout.shape, (0,))]
    if not shapes:
        return contiguous((0,))
    first = shapes[0]
    if not first:
        raise ShapeError("cat: an input of rank 0 cannot be concatenated")
    dim = wrap_dim(dim, len(first), "cat")
    for shape in shapes:
        if len(shape) != len(first) or not all(must(size == first[d]) for d, size in enumerate(shape) if d != dim):
            raise ShapeError(f"cat: shapes {list(first)} and {list(shape)} must match except in dimension {dim}")
    formats = {suggested_format(layout) for layout in layouts}
    joint = formats.pop() if len(formats) == 1 else Format.CONTIGUOUS
    return joint((*first[:dim], sum(shape[dim] for shape in shapes), *first[dim + 1 :]))

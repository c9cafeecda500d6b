"""Loop nests over strided arrays of one shape."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from stridewise.codegen import BOOL, I64, Address, Fixed, Index, Int, Kernel, Pointer, Type, Value
from stridewise.engines.arrays import Array, Axis
from stridewise.layout.symbolic import Size, is_open, typical


class Nest(NamedTuple):
    """Arrays, and the axes along which they are walked together."""

    arrays: tuple[Address, ...]
    outer: tuple[Axis, ...]


def fixed_among(stride: Int, fixed: Sequence[int]) -> Int:
    return Fixed(stride) if not is_open(stride) and stride in fixed else stride


def axis_arguments(axis: Axis, fixed: Sequence[int] = (0,)) -> Axis:
    """Strides among `fixed` are compiled in, since they decide how an array is read."""
    strides: tuple[Int, ...] = tuple([fixed_among(stride, fixed) for stride in axis.strides])
    return Axis(axis.size, strides)


def nest_of(arrays: Sequence[Array], outer: Sequence[Axis]) -> Nest:
    return Nest(tuple([array.ref for array in arrays]), tuple(map(axis_arguments, outer)))


def moved(pointers: Sequence[Pointer], steps: Sequence[Index], distance: Index) -> list[Pointer]:
    return [pointer + step * distance for pointer, step in zip(pointers, steps, strict=True)]


def outer_pointers(k: Kernel, nest: Nest, types: Sequence[Type], flat: Index) -> list[Pointer]:
    """The arrays at a flat position in the outer axes."""
    pointers = [array.cast(element) for array, element in zip(nest.arrays, types, strict=True)]
    coordinates = k.unravel(flat, [axis.size for axis in nest.outer[1:]])
    for axis, coordinate in zip(nest.outer, coordinates, strict=False):
        pointers = moved(pointers, list(axis.strides), coordinate)
    return pointers


@contextmanager
def set_bits(k: Kernel, bits: Value) -> Iterator[Value]:
    """A loop over the places of the ones in an int64, from the lowest."""
    left = k.var(bits)
    with k.forever() as leave_if:
        leave_if(left.value.eq(0))
        yield k.call("llvm.cttz.i64", I64, left.value, k.constant(0, BOOL))
        left.value &= left.value - 1


def fitting(extent: Size, most: int, *smaller: int) -> int:
    """How much of `extent` a tile of at most `most` takes. An open one gets a case for it, the `smaller`, and 1."""
    if not is_open(extent):
        return min(extent, most)
    return next((size for size in (most, *smaller) if 1 < size <= most and extent >= size), 1)


def fitting_lanes(extent: int, lanes: int) -> int:
    """The vector length for a run of `extent`. A last vector that would stick out is moved back, and overlaps."""
    if is_open(extent):
        return fitting(extent, fitting_lanes(max(typical(extent), 8), lanes), 4)
    return 3 if extent == 3 and lanes > 3 else min(lanes, 1 << max(extent, 1).bit_length() - 1)

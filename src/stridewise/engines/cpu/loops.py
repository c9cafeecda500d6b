"""Loop nests over strided arrays of one shape."""

from collections.abc import Sequence
from typing import Any

from stridewise.codegen import Index, Kernel, Pointer, Type
from stridewise.engines.arrays import Array, Axis
from stridewise.engines.cpu.builder import numbered
from stridewise.engines.procedure import Fixed


def axis_arguments(name: str, axis: Axis, fixed: Sequence[int] = (0,)) -> dict[str, Any]:
    """Strides among `fixed` are compiled in, since they decide how an array is read."""
    return {name: axis.size, **numbered(f"{name}_stride", (Fixed(s) if s in fixed else s for s in axis.strides))}


def outer_arguments(arrays: Sequence[Array], outer: Sequence[Axis]) -> dict[str, Any]:
    arguments = {"outer": Fixed(len(outer)), **numbered("array", (array.ref for array in arrays))}
    for index, axis in enumerate(outer):
        arguments |= axis_arguments(f"outer{index}", axis)
    return arguments


def strides(k: Kernel, name: str, count: int) -> list[Index]:
    return [k.size(f"{name}_stride{array}") for array in range(count)]


def moved(pointers: Sequence[Pointer], steps: Sequence[Index], distance: Index) -> list[Pointer]:
    return [pointer + step * distance for pointer, step in zip(pointers, steps, strict=True)]


def outer_pointers(k: Kernel, types: Sequence[Type], flat: Index) -> list[Pointer]:
    """The arrays of `outer_arguments`, at a flat position in the outer axes."""
    pointers = [k.pointer(f"array{index}", element) for index, element in enumerate(types)]
    rank = k.size("outer")
    coordinates = k.unravel(flat, [k.size(f"outer{axis}") for axis in range(1, rank)])
    for axis in range(rank):
        pointers = moved(pointers, strides(k, f"outer{axis}", len(types)), coordinates[axis])
    return pointers


def fitting_lanes(extent: int, lanes: int) -> int:
    """The vector length for a run of `extent`. A last vector that would stick out is moved back, and overlaps."""
    return 3 if extent == 3 and lanes > 3 else min(lanes, 1 << max(extent, 1).bit_length() - 1)

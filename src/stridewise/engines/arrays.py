"""Tensors as a step's launches see them, on any device, and the loop nests that walk several of them together."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from stridewise import codegen
from stridewise.codegen import Type
from stridewise.engines.procedure import Ref
from stridewise.ir.ops import View
from stridewise.ir.types import DType, Shape
from stridewise.layout import Layout
from stridewise.layout.symbolic import is_open, known, same, when_large

TYPES: dict[DType, Type] = {
    DType.float64: codegen.F64,
    DType.float32: codegen.F32,
    DType.float16: codegen.F16,
    DType.bfloat16: codegen.BF16,
    DType.int64: codegen.I64,
    DType.int32: codegen.I32,
    DType.int16: codegen.I16,
    DType.int8: codegen.I8,
    DType.uint8: codegen.U8,
    DType.bool: codegen.BOOL,
}


def ceil_div(a: Any, b: Any) -> Any:
    return (a + (b - 1)) // b


class Array(NamedTuple):
    """A tensor that launches can point to."""

    ref: Ref
    layout: Layout
    dtype: DType
    constant: bool = False

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def strides(self) -> Shape:
        return self.layout.strides

    @property
    def type(self) -> Type:
        return TYPES[self.dtype]

    def at(self, offset: int, shape: Iterable[int], strides: Iterable[int]) -> "Array":
        """Another view of the same memory, `offset` elements on."""
        view = Layout(shape, strides)
        constant = self.constant and not any(map(is_open, (offset, *view.shape, *view.strides)))
        return Array(self.ref.moved(offset * self.dtype.size), view, self.dtype, constant)

    def viewed(self, op: View) -> "Array":
        viewed = op.view(self.layout)
        assert viewed is not None, (op, self.layout)
        return self.at(viewed[1], viewed[0].shape, viewed[0].strides)


class Axis(NamedTuple):
    """A dimension, with each array's stride along it."""

    size: int
    strides: tuple[int, ...]


def broadcast_strides(array: Array, shape: Sequence[int]) -> list[int]:
    own = [0 if known(size <= 1) else stride for size, stride in zip(array.shape, array.strides, strict=True)]
    return [0] * (len(shape) - len(own)) + own


def axes_of(arrays: Sequence[Array], shape: Sequence[int], leader: int) -> list[Axis]:
    """The dimensions, outermost first for array number `leader`, with neighbours merged where all arrays allow."""
    columns = zip(*(broadcast_strides(array, shape) for array in arrays), strict=True)
    found = [Axis(size, strides) for size, strides in zip(shape, columns, strict=True) if not known(size == 1)]
    merged: list[Axis] = []
    for axis in sorted(found, key=lambda axis: -(when_large(axis.strides[leader]) or 1 << 62)):
        if merged and same(merged[-1].strides, tuple(stride * axis.size for stride in axis.strides)):
            axis = Axis(merged.pop().size * axis.size, axis.strides)
        merged.append(axis)
    return merged

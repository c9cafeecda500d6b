"""Pooling over the spatial dimensions of [batch, channels, *space]."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from stridewise import layout
from stridewise.errors import ShapeError
from stridewise.ir.ops.base import Op, is_channels_inner
from stridewise.ir.types import DType, Shape, TensorType
from stridewise.layout import Layout
from stridewise.layout.symbolic import must


@dataclass(frozen=True)
class Window:
    """A sliding window along one dimension."""

    taps: int
    stride: int
    padding: int = 0
    dilation: int = 1
    ceil_mode: bool = False

    def outputs(self, extent: int) -> int:
        least = (self.taps - 1, self.stride - 1, self.dilation - 1, self.padding, self.taps // 2 - self.padding)
        if not all(must(n >= 0) for n in least):
            raise ShapeError(f"pooling: {self} needs positive sizes, and padding of at most half the window")
        room = extent + 2 * self.padding - self.dilation * (self.taps - 1) - 1
        count = (room + (self.stride - 1) * self.ceil_mode) // self.stride + 1
        if self.ceil_mode:  # a window may not start in the trailing padding
            count -= (count - 1) * self.stride >= extent + self.padding
        if not must(count >= 1):
            raise ShapeError(f"pooling: {self} is larger than an input of size {extent}")
        return count


@dataclass(frozen=True)
class Adaptive:
    """`count` windows that cover a dimension: window i is floor(i n / count) to ceil((i + 1) n / count)."""

    count: int

    def outputs(self, extent: int) -> int:
        if not must(self.count >= 0):
            raise ShapeError(f"pooling: output size {self.count} must not be negative")
        return self.count


@dataclass(frozen=True)
class Spatial(Op):
    """An operator that treats every channel alike, and so keeps its input's memory format."""

    takes_epilogue = True

    def preferred_layout(self, inputs: Sequence[Layout], shape: Shape) -> Layout:
        return layout.channels_last(shape) if is_channels_inner(inputs[0]) else layout.contiguous(shape)


@dataclass(frozen=True)
class Pool(Spatial):
    axes: tuple[Window | Adaptive, ...]

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        shape = inputs[0].shape
        if len(shape) != len(self.axes) + 2 or not all(must(n >= 1) for n in shape[2:]):
            raise ShapeError(
                f"{self.kind}: expected {len(self.axes)} spatial sizes above zero, but input is {list(shape)}"
            )
        size = tuple(axis.outputs(extent) for axis, extent in zip(self.axes, shape[2:], strict=True))
        return (TensorType((*shape[:2], *size), inputs[0].dtype),)


@dataclass(frozen=True)
class AvgPool(Pool):
    """The mean of bytes is float32."""

    kind = "avg_pool"
    count_include_pad: bool = True
    divisor: int | None = None

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        if self.divisor is not None and not must(self.divisor != 0):
            raise ShapeError("avg_pool: divisor_override must not be zero")
        (y,) = super().infer(*inputs)
        return (y._replace(dtype=DType.float32) if y.dtype in (DType.uint8, DType.int8) else y,)


@dataclass(frozen=True)
class MaxPool(Pool):
    """x → y, and with `indices` the flat spatial position of each maximum."""

    kind = "max_pool"
    indices: bool = False

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        (y,) = super().infer(*inputs)
        return (y, TensorType(y.shape, DType.int64)) if self.indices else (y,)

    def first_only(self) -> Op:
        return replace(self, indices=False)

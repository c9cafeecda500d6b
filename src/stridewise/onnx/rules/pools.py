"""Pools, and the sliding windows that they share with convolutions."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from stridewise.errors import ShapeError, UnsupportedError
from stridewise.ir.builders.indexing import arange
from stridewise.ir.builders.quantized import limits
from stridewise.ir.builders.reductions import reduction, vector_norm
from stridewise.ir.builders.resample import blended, constant_pad
from stridewise.ir.formula import Expr
from stridewise.ir.graph import Value
from stridewise.ir.ops import AvgPool, MaxPool, Window
from stridewise.ir.ops.resample import Blend
from stridewise.ir.types import FLOATS
from stridewise.layout.symbolic import holds, is_open, known, maximum, minimum, must, typical
from stridewise.onnx.reading import Reading
from stridewise.onnx.rules.pointwise import power, quotient
from stridewise.onnx.table import Ints, ints, rule

AUTO_PAD = {"auto_pad": ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")}


class Axis(NamedTuple):
    """Windows along one dimension of size `extent`. Unlike a `Window`, it may have any padding on either side."""

    extent: int
    taps: int
    stride: int
    dilation: int
    before: int
    after: int
    ceil_mode: bool = False

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def _count(self) -> int:
        room = self.extent + self.before + self.after - self.reach
        count = (room + (self.stride - 1) * self.ceil_mode) // self.stride + 1
        if self.ceil_mode:  # a window may not start in the trailing padding
            count -= (count - 1) * self.stride >= self.extent + self.before
        return count

    @property
    def outputs(self) -> int:
        if not must((count := self._count) >= 1):
            raise ShapeError(f"a window of {self.reach} is larger than a size of {self.extent} with its padding")
        return count

    @property
    def overhang(self) -> int:
        """How far the last window reaches past the input."""
        return maximum((self.outputs - 1) * self.stride + self.reach - self.before - self.extent, 0)

    def window(self, ceil_mode: bool, is_sure: Callable[[Any], bool]) -> Window | None:
        """One that reads the same inputs. Rounding up often stands for the odd element of "same" padding."""
        even = self._replace(after=self.before, ceil_mode=ceil_mode)
        paddings = range(self.taps // 2 + 1) if is_open(self.before) else [min(self.before, self.taps // 2)]
        padding = next((amount for amount in paddings if is_sure(self.before == amount)), None)
        if padding is None or not is_sure(self.outputs == even._count):
            return None
        return Window(self.taps, self.stride, padding, self.dilation, ceil_mode)


def halves(total: int, auto_pad: str) -> tuple[int, int]:
    small, large = total // 2, total - total // 2
    return (small, large) if auto_pad == "SAME_UPPER" else (large, small)


def axes_of(
    x: Value,
    taps: Ints,
    strides: Ints | None,
    dilations: Ints | None,
    pads: Ints | None,
    auto_pad: str,
    ceil_mode: int = 0,
) -> list[Axis]:
    rank = x.ndim - 2
    if rank > 3:
        raise UnsupportedError("it has more than 3 spatial dimensions")
    columns = [[1] * rank if setting is None else ints(setting) for setting in (taps, strides, dilations)]
    padding = ints(pads) if pads is not None and auto_pad == "NOTSET" else [0] * (2 * rank)
    if rank < 1 or any(len(column) != rank or min(column) < 1 for column in columns):
        raise ShapeError(f"the kernel, strides and dilations {columns} must be positive, for {rank} spatial dimensions")
    if len(padding) != 2 * rank or min(padding) < 0:
        raise ShapeError(f"pads {padding} must be {2 * rank} sizes")
    # With VALID, the specification's formula ignores `ceil_mode`; its shape inference and ONNX Runtime do not.
    rounds_up = [bool(ceil_mode) and not auto_pad.startswith("SAME")] * rank
    axes = list(map(Axis, x.shape[2:], *columns, padding[:rank], padding[rank:], rounds_up))
    for index, axis in enumerate(axes if auto_pad.startswith("SAME") else ()):
        last_start = (axis.extent - 1) // axis.stride * axis.stride
        before, after = halves(maximum(last_start + axis.reach - axis.extent, 0), auto_pad)
        axes[index] = axis._replace(before=before, after=after)
    return axes


def _windows(axes: list[Axis], is_sure: Callable[[Any], bool] = known) -> tuple[Window, ...] | None:
    """ATen's pools, which are the reference, round all dimensions alike."""
    for ceil_mode in (axes[0].ceil_mode, not axes[0].ceil_mode):
        windows = tuple(filter(None, (axis.window(ceil_mode, is_sure) for axis in axes)))
        if len(windows) == len(axes):
            return windows
    return None


@rule("MaxPool", choices=AUTO_PAD, limits="indices only with padding that is even, and at most half the window")
def _max_pool(
    g: Reading,
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    storage_order: int = 0,
    strides: Ints | None = None,
) -> list[Value]:
    axes = axes_of(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    if (windows := _windows(axes, holds if any(g.results[1:]) else known)) is None:
        least = -math.inf if x.dtype in FLOATS else limits(x.dtype)[0]
        padded = constant_pad(g, x, [(axis.before, axis.overhang) for axis in axes], least)
        y = g.apply(MaxPool(tuple(Window(axis.taps, axis.stride, 0, axis.dilation) for axis in axes)), padded)
        return [y]
    if not any(g.results[1:]):
        return [g.apply(MaxPool(windows), x)]
    y, within = g.add(MaxPool(windows, indices=True), x)
    planes = g.reshape(arange(g, math.prod(x.shape[:2])), (*x.shape[:2], *[1] * len(axes)))

    def position(i: Any, plane: Any, *sizes: Any) -> Any:
        if storage_order:  # the first spatial dimension counts fastest
            rest, i = i, 0
            for size in reversed(sizes):
                rest, i = quotient(rest, size), rest - quotient(rest, size) * size + i * size
        return i + plane * math.prod(sizes)

    return [y, g.map(position, within, planes, *x.shape[2:])]


def _blend(g: Reading, axis: Axis, divisor: Literal["inputs", "padded", "none"]) -> Blend:
    """The sum of each window, over the number of its inputs, or of those and its padding."""
    g.reserve(typical(axis.outputs * axis.taps))

    def rule(output: Expr, tap: Expr) -> tuple[Expr, Any, Expr]:
        start = output * axis.stride - axis.before
        position = start + tap * axis.dilation
        counted = ((axis.extent + axis.after - start) / axis.dilation).ceil().clamp(1, axis.taps)
        return position, 1 / counted if divisor == "padded" else 1, (position >= 0) & (position < axis.extent)

    return Blend.of(axis.outputs, axis.taps, rule, normalised=divisor == "inputs")


@rule("AveragePool", choices=AUTO_PAD, limits="with `count_include_pad`, no dilated window beyond the padding")
def average_pool(
    g: Reading,
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    axes = axes_of(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    windows = _windows(axes) if all(axis.dilation == 1 for axis in axes) else None
    divides_alike = all(known(minimum(a.overhang, a.before) == minimum(a.overhang, a.after)) for a in axes)
    if windows and (divides_alike or not count_include_pad):
        return g.apply(AvgPool(windows, bool(count_include_pad)), x)
    if count_include_pad and not all(axis.dilation == 1 or must(axis.overhang <= axis.after) for axis in axes):
        raise UnsupportedError("a dilated window reaches beyond the padding, and runtimes disagree on its divisor")
    return blended(
        g, x, {dim: _blend(g, a, "padded" if count_include_pad else "inputs") for dim, a in enumerate(axes, 2)}
    )


@rule("LpPool", choices=AUTO_PAD)
def _lp_pool(
    g: Reading,
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints | None = None,
    p: int = 2,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    axes = axes_of(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    powers = g.map(lambda a: power(a.abs(), p), x, dtype=x.dtype.accumulator)
    sums = blended(g, powers, {dim: _blend(g, axis, "none") for dim, axis in enumerate(axes, 2)})
    return g.map(lambda total: power(total, 1 / p), sums, dtype=x.dtype)


@rule("GlobalLpPool")
def _global_lp_pool(g: Reading, x: Value, *, p: int = 2) -> Value:
    if x.ndim < 3 or p < 1:
        raise ShapeError(f"expected spatial dimensions and a positive p, but p is {p}")
    return vector_norm(g, x, p, range(2, x.ndim), keepdim=True)


def _global_pool(how: str, g: Reading, x: Value) -> Value:
    return reduction(g, how, x, range(2, x.ndim), keepdim=True) if x.ndim > 2 else x


rule("GlobalAveragePool")(lambda g, x: _global_pool("mean", g, x))
rule("GlobalMaxPool")(lambda g, x: _global_pool("max", g, x))

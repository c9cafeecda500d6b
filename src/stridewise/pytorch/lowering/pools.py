"""Pooling. The 1-D pools reach us as 2-D ones of height 1."""

import functools
import math
from collections.abc import Sequence

from stridewise.errors import ShapeError
from stridewise.ir.builders.axes import Ints
from stridewise.ir.builders.pools import pool, windows
from stridewise.ir.graph import Value
from stridewise.ir.ops import Adaptive, AvgPool, MaxPool, Pool, Window
from stridewise.layout import Layout, pooling
from stridewise.layout.symbolic import must
from stridewise.pytorch.eager_layout.table import Call, rule
from stridewise.pytorch.lowering.table import Lowering, lowers, not_floating


def _takes_no_channels(op: Pool, batched: bool) -> bool:
    if not isinstance(op.axes[0], Adaptive):
        return False
    return not batched or (isinstance(op, AvgPool) and (len(op.axes) == 2 or set(op.axes) == {Adaptive(1)}))


def _pool(g: Lowering, op: Pool, x: Value) -> Sequence[Value]:
    """With the checks that ATen adds to the operator's own."""
    rank = len(op.axes)
    if x.ndim > rank and not _takes_no_channels(op, batched=x.ndim > rank + 1) and not must(x.shape[-rank - 1] > 0):
        raise ShapeError(f"{op.kind}: input {list(x.shape)} has no channels; only the batch may be empty")
    if isinstance(op, AvgPool) and rank == 3:
        taps = [axis.taps for axis in op.axes if isinstance(axis, Window)]
        if not all(must(n >= least) for n, least in zip(x.shape[-3:], taps, strict=False)):
            raise ShapeError(f"avg_pool3d: kernel_size {taps} is larger than input {list(x.shape)}")
    return pool(g, op, x)


def _avg_pool(
    rank: int,
    g: Lowering,
    x: Value,
    kernel_size: Ints,
    stride: Ints = (),
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    return _pool(
        g, AvgPool(windows(rank, kernel_size, stride, padding, 1, ceil_mode), count_include_pad, divisor_override), x
    )[0]


def _max_pool(
    rank: int,
    g: Lowering,
    x: Value,
    kernel_size: Ints,
    stride: Ints = (),
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
) -> Sequence[Value]:
    return _pool(g, MaxPool(windows(rank, kernel_size, stride, padding, dilation, ceil_mode), indices=True), x)


@lowers("_adaptive_avg_pool2d", "_adaptive_avg_pool3d", unless=not_floating)
def _adaptive_avg_pool(g: Lowering, x: Value, size: Sequence[int]) -> Value:
    if set(size) == {1} and 0 in x.shape[-len(size) :]:  # eager takes a mean, here of nothing
        return g.full((*x.shape[: -len(size)], *size), math.nan, x.dtype)
    return _pool(g, AvgPool(tuple(map(Adaptive, size))), x)[0]


@lowers("adaptive_max_pool2d", "adaptive_max_pool3d", unless=not_floating)
def _adaptive_max_pool(g: Lowering, x: Value, size: Sequence[int]) -> Sequence[Value]:
    return _pool(g, MaxPool(tuple(map(Adaptive, size)), indices=True), x)


for _rank in (2, 3):
    lowers(f"avg_pool{_rank}d", unless=not_floating)(functools.partial(_avg_pool, _rank))
    lowers(f"max_pool{_rank}d_with_indices", unless=not_floating)(functools.partial(_max_pool, _rank))


@rule("max_pool3d_with_indices")
def _max_pool3d_strides(call: Call) -> Layout:
    return pooling(call[0].layout, call.shape[-3:], "max")


@rule("max_pool2d_with_indices avg_pool2d adaptive_max_pool2d _adaptive_avg_pool2d")
def _pool2d_strides(call: Call) -> Layout:
    return pooling(call[0].layout, call.shape[-2:], "avg")  # the kinds agree in 2-D

"""Average, maximum and adaptive pooling in any number of dimensions. A program gathers the windows of its tile."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from stridewise import layout
from stridewise.engines.arrays import ceil_div
from stridewise.engines.cuda.triton.builder import Builder, TritonEngine, candidate
from stridewise.engines.cuda.triton.language import Kernel, Var, all_of, flat_position, unravel
from stridewise.engines.cuda.triton.maths import Maths
from stridewise.engines.cuda.triton.pointwise import pointwise
from stridewise.engines.cuda.triton.reduce import add_reduce, split_or_whole
from stridewise.engines.cuda.triton.resample import UNROLLED
from stridewise.engines.cuda.triton.tiles import Tile, cover_channels
from stridewise.engines.protocol import Candidate, Declined, Problem
from stridewise.engines.registry import register
from stridewise.ir.ops import Adaptive, AvgPool, Fused, MaxPool, Pointwise, Pool, Window
from stridewise.ir.ops.base import is_channels_inner
from stridewise.ir.types import FLOATS, DType, Shape

_LONG = 64  # taps of a global average, beyond which one thread should not add them all


class Run(NamedTuple):
    """Positions `first`, `first + step`, ... below `stop` along one dimension: at most `most` of them."""

    first: Var
    stop: Var
    step: int
    most: int


def window_of(k: Kernel, axis: Window | Adaptive, extent: int, output: Var) -> Run:
    """The inputs that an output reads, without the padding."""
    if isinstance(axis, Adaptive):
        most = ceil_div(extent, axis.count) + bool(extent % axis.count)
        return Run(output * extent // axis.count, ceil_div((output + 1) * extent, axis.count), 1, min(most, extent))
    first = output * axis.stride - axis.padding
    stop = k.call("minimum", first + (axis.taps - 1) * axis.dilation + 1, extent)
    if axis.padding:
        first = (first < 0).where((first + axis.padding * axis.dilation) % axis.dilation, first)
    return Run(first, stop, axis.dilation, min(axis.taps, extent))


def divisor_of(k: Kernel, op: AvgPool, extents: Shape, outputs: Sequence[Var], compute: DType) -> Var:
    """What the sum of the window at `outputs` is divided by."""
    if op.divisor is not None:
        return Maths(k, compute).number(op.divisor)
    count: Any = 1
    for axis, extent, output in zip(op.axes, extents, outputs, strict=True):
        if isinstance(axis, Window) and op.count_include_pad:  # but not what ceil_mode adds beyond the padding
            count = count * k.call("minimum", extent + 2 * axis.padding - output * axis.stride, axis.taps)
        else:
            window = window_of(k, axis, extent, output)
            count = count * (window.stop - window.first)
    return count.to(compute)


def visit(tile: Tile, runs: Sequence[Run]) -> Iterator[Tile]:
    """The tile at each position of the runs, in row-major order."""
    counts = [run.most for run in runs]
    for tap in tile.k.range(math.prod(counts), unroll=math.prod(counts) <= UNROLLED):
        at = [run.first + i * run.step for i, run in zip(unravel(tap, counts), runs, strict=True)]
        yield tile.moved(dict(enumerate(at, 2)), all_of(*(p < run.stop for p, run in zip(at, runs, strict=True))))


def add_pool(b: Builder) -> None:
    op, x, y = b.problem.anchor, b.inputs[0], b.outputs[0]
    assert isinstance(op, Pool)
    compute, extents = x.dtype.accumulator, x.shape[2:]
    k = b.kernel(op.kind, max(n * m for n, m in zip(extents, y.shape[2:], strict=True)))
    tile, programs = cover_channels(k, y.shape, is_channels_inner(y.layout))
    outputs = [tile.coordinate(dim) for dim in range(2, len(y.shape))]
    windows = [window_of(k, *each) for each in zip(op.axes, extents, outputs, strict=True)]
    if isinstance(op, AvgPool):
        total = k.variable(k.full(0, compute), tile.shape)
        for tap in visit(tile, windows):
            total.assign(total + tap.load_padded(x, compute))
        b.store_result(tile, Maths(k, compute).div(total, divisor_of(k, op, extents, outputs, compute)))
    else:  # as in ATen, the first of equal maxima wins, and the last NaN
        assert isinstance(op, MaxPool)
        best = k.variable(k.full(-math.inf, compute), tile.shape)
        index = k.variable(flat_position([window.first for window in windows], extents), tile.shape)
        for tap in visit(tile, windows):
            value = tap.load_padded(x, compute)
            wins = ((value > best) | value.ne(value)) & tap.valid
            best.assign(wins.where(value, best))
            if op.indices:
                index.assign(wins.where(flat_position(list(tap.elsewhere.values()), extents), index))
        b.store_result(tile, best)
        if op.indices:
            tile.store(b.outputs[-1], index.to("int64"), DType.int64)
    b.launch(k.finish(programs))


def add_global_average(b: Builder, split: bool) -> None:
    x, (y, *_) = b.inputs[0], b.outputs
    fused = isinstance(b.problem.op, Fused)
    mean = b.temp(layout.contiguous(y.shape), x.dtype.accumulator) if fused else y
    add_reduce(b, "sum", Pointwise.copy(x.dtype), [x], [mean], x.shape, math.prod(x.shape[2:]), split)
    if fused:
        b.launch(pointwise(b, b.problem.epilogue, [mean, *b.inputs[1:]], b.outputs))


@register
class PoolEngine(TritonEngine):
    name = "triton.pool"
    ops = (AvgPool, MaxPool)

    def offer(self, problem: Problem) -> Sequence[Candidate]:
        if problem.inputs[0].dtype not in FLOATS:
            raise Declined("it takes floating-point tensors only")
        op, size = problem.anchor, problem.inputs[0].shape[2:]
        if isinstance(op, AvgPool) and set(op.axes) == {Adaptive(1)} and math.prod(size) > _LONG:
            return [*split_or_whole(problem, add_global_average), candidate(problem, add_pool, general=True)]
        return [candidate(problem, add_pool)]

"""Separable operators whose taps come from a table for each dimension: upsampling, edge padding, and gradients.

A gradient gathers through its operator's tables, transposed, so it needs no atomic addition and is deterministic.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from stridewise.engines.cuda.triton.builder import Builder, TritonEngine
from stridewise.engines.cuda.triton.language import Var, all_of, flat_position, unravel
from stridewise.engines.cuda.triton.tiles import Tile, cover_channels
from stridewise.engines.registry import register
from stridewise.engines.taps import Taps, pooling_taps, resampling_taps
from stridewise.ir.ops import AvgPoolGrad, EdgePad, MaxPoolGrad, Op, Pool, ResampleGrad, SpatialGrad, Upsample
from stridewise.ir.ops.base import is_channels_inner
from stridewise.ir.types import FLOATS, DType

UNROLLED = 9  # taps


def _rectangular(taps: Taps) -> tuple[np.ndarray, np.ndarray]:
    """Positions and weights as [tap, output]. An output with fewer taps than others has -1 for the rest."""
    counts = np.diff(taps.starts)
    present = np.arange(max(counts.max(), 1)) < counts[:, None]
    positions, weights = np.full(present.shape, -1), np.zeros(present.shape)
    positions[present], weights[present] = taps.positions, taps.weights
    return positions.T, weights.T


def tabled(b: Builder, tile: Tile, tables: Sequence[Taps], compute: DType | None) -> Iterator[tuple[Tile, Var | None]]:
    """The tile at each of its taps, with the tap's weight as a `compute` if that is given."""
    k, dense = tile.k, list(map(_rectangular, tables))
    counts = [len(positions) for positions, _ in dense]
    shapes = [(-1, *[1] * (len(tables) - 1 - axis)) for axis in range(len(tables))]  # to broadcast along one dimension
    positions = [b.table(p, DType(k.index), shape) for (p, _), shape in zip(dense, shapes, strict=True)]
    weights = [b.table(w, compute, shape) for (_, w), shape in zip(dense, shapes, strict=True) if compute]
    for flat in k.range(math.prod(counts), unroll=math.prod(counts) <= UNROLLED):
        rows = [tap * p.shape[1] for tap, (p, _) in zip(unravel(flat, counts), dense, strict=True)]
        at = [tile.load(table, table.dtype, row) for table, row in zip(positions, rows, strict=True)]
        factors = [tile.load(table, table.dtype, row) for table, row in zip(weights, rows, strict=False)]
        weight = math.prod(factors[1:], start=factors[0]) if factors else None
        yield tile.moved(dict(enumerate(at, 2)), all_of(*(position >= 0 for position in at))), weight


def add_windows(b: Builder, tables: Sequence[Taps]) -> None:
    """The problem's result as the weighted sum of its first input's taps."""
    x, y, k = b.inputs[0], b.outputs[0], b.kernel(b.problem.anchor.kind)
    compute = x.dtype.accumulator
    tile, programs = cover_channels(k, y.shape, is_channels_inner(y.layout))
    total = k.variable(k.full(-0.0, compute) if compute in FLOATS else k.full(0, compute), tile.shape)
    plain = all((table.weights == 1).all() for table in tables)
    for tap, weight in tabled(b, tile, tables, None if plain else compute):
        value = tap.load_padded(x, compute)
        total.assign(total + (value if weight is None else value * weight))
    b.store_result(tile, total)
    b.launch(k.finish(programs))


def add_unpool(b: Builder, tables: Sequence[Taps]) -> None:
    """dx is the sum of dy over the windows whose maximum it was."""
    (dy, indices), dx, k = b.inputs[:2], b.outputs[0], b.kernel("max_pool_grad")
    compute = dy.dtype.accumulator
    tile, programs = cover_channels(k, dx.shape, is_channels_inner(dx.layout))
    here = flat_position([tile.coordinate(dim) for dim in range(2, len(dx.shape))], dx.shape[2:])
    total = k.variable(k.full(0, compute), tile.shape)
    for tap, _ in tabled(b, tile, tables, None):
        total.assign(tap.load_padded(indices, DType.int64).eq(here).where(total + tap.load_padded(dy, compute), total))
    b.store_result(tile, total)
    b.launch(k.finish(programs))


def _taps(op: Op, axis: int, extent: int) -> Taps:
    if isinstance(op, Pool):
        return pooling_taps(op, axis, extent)
    assert isinstance(op, Upsample | EdgePad)
    return resampling_taps(op, axis, extent)


@register
class GradientEngine(TritonEngine):
    name = "triton.spatial_grad"
    ops = (AvgPoolGrad, MaxPoolGrad, ResampleGrad)

    def add_launches(self, b: Builder) -> None:
        op = b.problem.anchor
        assert isinstance(op, SpatialGrad)
        tables = [_taps(op.forward, axis, extent).transposed(extent) for axis, extent in enumerate(op.size)]
        (add_unpool if isinstance(op, MaxPoolGrad) else add_windows)(b, tables)


@register
class ResampleEngine(TritonEngine):
    name = "triton.resample"
    ops = (Upsample, EdgePad)

    def add_launches(self, b: Builder) -> None:
        op, x = b.problem.anchor, b.inputs[0]
        add_windows(b, [_taps(op, axis, extent) for axis, extent in enumerate(x.shape[2:])])

"""Pointwise chains, and the copies that cat, padding and shuffles are."""

from collections.abc import Sequence

from stridewise.engines.arrays import Array, axes_of
from stridewise.engines.cuda.triton.builder import Builder, TritonEngine, candidate
from stridewise.engines.cuda.triton.language import Launch, all_of
from stridewise.engines.cuda.triton.maths import Maths
from stridewise.engines.cuda.triton.tiles import SHARED_ROW, TILE, Tile, cover
from stridewise.engines.protocol import Candidate, Problem
from stridewise.engines.registry import register
from stridewise.ir.ops import Cat, Count, Pad, Permute, Pointwise, Regroup, Reshape, Slice
from stridewise.ir.types import Shape


def merged(arrays: Sequence[Array], shape: Shape, leader: int) -> tuple[list[Array], Shape]:
    """The arrays in as few dimensions as all allow, outermost first for array number `leader`, and that shape."""
    axes = axes_of(arrays, shape, leader)
    sizes = tuple(axis.size for axis in axes)
    return [array.at(0, sizes, (axis.strides[i] for axis in axes)) for i, array in enumerate(arrays)], sizes


def pointwise(b: Builder, op: Pointwise, inputs: Sequence[Array], outputs: Sequence[Array]) -> Launch:
    """outputs = op(inputs), over the shape of the first output. A lone output may be an input's very memory."""
    arrays, shape = merged([*inputs, *outputs], outputs[0].shape, len(inputs))
    rows, columns = list(range(len(shape) - 1)), range(len(shape))[-1:]
    # An input that is dense along another dimension is a transposition: that one runs down a square tile.
    across = [dim for dim in rows for array in arrays if array.strides[dim] == 1 and array.strides[-1] > 1]
    rows.sort(key=lambda dim: dim in across[:1])
    shared = rows and any(array.strides[-1] and not any(array.strides[:-1]) for array in arrays)
    k = b.kernel("pointwise")
    tile, programs = cover(k, shape, rows, columns, 32 if across else SHARED_ROW if shared else TILE)
    tile.apply(op, arrays[: len(inputs)], arrays[len(inputs) :])
    return k.finish(programs)


def add_copy(b: Builder, source: Array, destination: Array) -> None:
    copy = Pointwise.copy(source.dtype, destination.dtype)
    b.launch(pointwise(b, copy, [source], [destination]), ahead=destination.constant)


@register
class PointwiseEngine(TritonEngine):
    name = "triton.pointwise"
    ops = (Pointwise,)

    def add_launches(self, b: Builder) -> None:
        assert isinstance(b.problem.op, Pointwise)
        b.launch(pointwise(b, b.problem.op, b.inputs, b.outputs))


@register
class CountEngine(TritonEngine):
    name = "triton.count"
    ops = (Count,)

    def add_launches(self, b: Builder) -> None:
        (start,), (y,), k = b.inputs, b.outputs, b.kernel("count")
        (tile, programs), compute = cover(k, y.shape, (), (0,)), y.dtype.accumulator
        tile.store(y, tile.load(start, compute) + tile.coordinate(0).to(compute), compute)
        b.launch(k.finish(programs))


def _pad(tile: Tile, op: Pad, x: Array, y: Array) -> None:
    compute = x.dtype.accumulator
    at = {dim: tile.coordinate(dim) - pair[0] for dim, pair in enumerate(op.padding) if any(pair)}
    inside = all_of(*((position >= 0) & (position < x.shape[dim]) for dim, position in at.items()))
    value = tile.moved(at, inside).load_padded(x, compute)
    tile.store(y, value if inside is None else inside.where(value, Maths(tile.k, compute).number(op.value)), compute)


@register
class Movement(TritonEngine):
    name = "triton.copy"
    ops = (Cat, Pad, Regroup)

    def offer(self, problem: Problem) -> Sequence[Candidate]:
        return [candidate(problem, self.add_launches)]

    def add_launches(self, b: Builder) -> None:
        op, (y,) = b.problem.op, b.outputs
        if isinstance(op, Pad):
            order = sorted(range(len(y.shape)), key=lambda dim: (y.shape[dim] > 1, -y.strides[dim]))
            k = b.kernel("pad")
            tile, programs = cover(k, y.shape, order[:-1], order[-1:])
            _pad(tile, op, b.inputs[0], y)
            b.launch(k.finish(programs))
            return
        if isinstance(op, Regroup):
            source = b.inputs[0].viewed(Reshape(op.sizes)).viewed(Permute(op.order))
            add_copy(b, source, y.viewed(Reshape(source.shape)))
            return
        assert isinstance(op, Cat)
        start = 0
        for part in b.inputs:
            if part.layout.numel:
                add_copy(b, part, y.viewed(Slice(op.dim, start, part.shape[op.dim])))
            start += part.shape[op.dim]

"""For kernels that make their result line by line, with vectors along its innermost dimensions."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from stridewise import layout
from stridewise.codegen import Kernel, Value
from stridewise.engines.arrays import Array, broadcast_strides
from stridewise.engines.cpu.builder import Builder
from stridewise.engines.cpu.elementwise.epilogue import Epilogue, Matrices, bind_arrays
from stridewise.engines.cpu.elementwise.pointwise import add_map, copied_out
from stridewise.ir.ops import Pointwise
from stridewise.ir.types import Shape
from stridewise.layout import Layout
from stridewise.layout.symbolic import known


@contextmanager
def walk(k: Kernel, first: Value, stop: Value, extents: Sequence[Any]) -> Iterator[tuple[Value, list[Value]]]:
    """A loop over flat indices and their coordinates, as `Kernel.unravel` gives them, that divides only once."""
    counters = [k.var(coordinate) for coordinate in k.unravel(first, extents)]
    with k.loop(first, stop) as index:
        yield index, [counter.value for counter in counters]
        carry: Any = 1
        for counter, extent in zip(counters[:0:-1], reversed(extents), strict=True):
            following = counter.value + carry
            wraps = following.eq(extent)
            counter.value, carry = k.select(wraps, 0, following), wraps.to(following.type)
        counters[0].value += carry


def joined(vectors: Sequence[Value]) -> Value:
    """Vectors of one length, end to end. The last is repeated until there is a power of two of them."""
    while len(vectors) > 1:
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [a.shuffle(range(2 * a.lanes), b) for a, b in pairs]
    return vectors[0]


def _dense(shape: Shape, planar: bool) -> Layout:
    return layout.contiguous(shape) if planar else layout.channels_last(shape)


def _as_lines(array: Array, shape: Shape, planar: bool, columns: int) -> Array | None:
    """The array, broadcast to `shape`, as a matrix whose elements follow that format's order; if it can be seen so."""
    spread = Layout(shape, broadcast_strides(array, shape))
    ordered = spread if planar else layout.permute(spread, (0, *range(2, len(shape)), 1))
    viewed = layout.try_view(ordered, (-1, columns))
    if viewed is None or not (known(columns <= 1) or known(viewed.strides[1] == 0) or known(viewed.strides[1] == 1)):
        return None
    return array.at(0, viewed.shape, viewed.strides)


def written_lines(b: Builder, array: Array, planar: bool, columns: int) -> Array:
    """A result, or a stand-in for it, as a matrix with adjacent columns."""
    found = _as_lines(array, array.shape, planar, columns)
    found = found or _as_lines(copied_out(b, array, _dense(array.shape, planar)), array.shape, planar, columns)
    assert found is not None
    return found


def bind_lines(b: Builder, planar: bool, columns: int) -> tuple[Epilogue, Matrices]:
    """The problem's epilogue on such a matrix. One whose arrays do not fit it runs afterwards, in a pass of its own."""
    op, operands = b.problem.epilogue, b.inputs[b.problem.arity :]
    outputs = b.outputs[: len(op.dtypes)]
    shape = outputs[0].shape
    viewed = [_as_lines(array, shape, planar, columns) for array in (*operands, *outputs)]
    matrices = [matrix for matrix in viewed if matrix is not None]
    if len(matrices) == len(viewed):
        return bind_arrays(b, op, matrices[: len(operands)], matrices[len(operands) :], 1)
    raw = b.temp(_dense(shape, planar), op.compute)
    b.defer(lambda: add_map(b, op, [raw, *operands], outputs))
    return bind_arrays(b, Pointwise.copy(op.compute), [], [written_lines(b, raw, planar, columns)], 1)

"""The end of a kernel that produces vectors of channels: the fused formula, and the stores.

Such a kernel sees its result as a matrix. A column is a channel, and a row is a position in all other dimensions,
flattened. Every array here is reached as `base + row * stride + column`; one that is not laid out so is copied.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from stridewise import layout
from stridewise.codegen import Address, Fixed, Index, Int, Kernel, Pointer, Type, Value
from stridewise.engines.arrays import TYPES, Array, broadcast_strides
from stridewise.engines.cpu.builder import Builder
from stridewise.engines.cpu.elementwise.pointwise import copied, copied_out
from stridewise.engines.cpu.formulas import evaluate, is_heavy
from stridewise.engines.cpu.loops import fixed_among
from stridewise.ir.formula import Formula
from stridewise.ir.ops import Pointwise
from stridewise.ir.types import Shape
from stridewise.layout import Layout
from stridewise.layout.symbolic import is_open, known, when_large

CHAINS = 3  # vectors that go through a long formula together; more would spill on 16 registers


class Rows(NamedTuple):
    """A matrix with adjacent columns, as a kernel's argument."""

    start: Address
    stride: Int


class Matrix(NamedTuple):
    start: Address
    down: Int
    across: Int  # fixed: 1, or 0 where all columns are the same


Matrices = tuple[Matrix, ...]  # an epilogue's arguments: its operands, then its results


def matrix_strides(array: Array, shape: Shape, channel: int) -> tuple[int, int] | None:
    """The row and column strides of an array broadcast to `shape`, if one row stride describes it."""
    strides = broadcast_strides(array, shape)
    others = [
        (size, stride)
        for dim, (size, stride) in enumerate(zip(shape, strides, strict=True))
        if dim != channel and not known(size <= 1)
    ]
    row = step = others[-1][1] if others else 0
    for size, stride in reversed(others):
        if not known(stride == step):
            return None
        step *= size
    return row, 1 if known(shape[channel] <= 1) else strides[channel]


def matrix_layout(shape: Shape, channel: int) -> Layout:
    """Dense, with that dimension innermost."""
    return layout.channels_last(shape) if channel == 1 else layout.contiguous(shape)


def as_matrix(b: Builder, array: Array, channel: int, written: bool = False) -> Rows:
    """The array, or a stand-in with adjacent columns."""
    strides = matrix_strides(array, array.shape, channel)
    if strides is not None and known(strides[1] == 1):
        return Rows(array.ref, strides[0])
    stand_in = (copied_out if written else copied)(b, array, matrix_layout(array.shape, channel))
    return Rows(stand_in.ref, array.shape[channel])


class Near(NamedTuple):
    """The row `distance` after `row`. Rows that are given so share the arithmetic of their addresses."""

    row: Index
    distance: Index


Row = Index | Near


def at_row(start: Pointer, row: Row, stride: Index) -> Pointer:
    return start + row.row * stride + row.distance * stride if isinstance(row, Near) else start + row * stride


def _is_zero(stride: Index) -> bool:
    return isinstance(stride, int) and stride == 0


@dataclass(frozen=True)
class Epilogue:
    compute: Type
    types: tuple[Type, ...]  # of the formula's arguments after the first, then of its results
    formula: Formula
    flush: bool = False  # may a subnormal result be stored as zero?

    @property
    def is_heavy(self) -> bool:
        return is_heavy(self.formula)

    def starts(self, matrices: Matrices, column: Index) -> Iterator[tuple[Pointer, Any, Any]]:
        for matrix, element in zip(matrices, self.types, strict=True):
            down, across = matrix.down, matrix.across
            yield matrix.start.cast(element) + column * across, down, across

    def at(self, k: Kernel, matrices: Matrices, column: Index, lanes: int) -> Callable[[Value, Row], Value]:
        """`finish(value, row)` for `lanes` channels from `column`. What does not vary by row is loaded now."""
        finish = self.together(k, matrices, column, lanes)
        return lambda value, row: finish([value], [row])

    def together(
        self, k: Kernel, matrices: Matrices, column: Index, lanes: int
    ) -> Callable[[Sequence[Value], Sequence[Row]], Value]:
        """Like `at`, for several rows as one long vector, which interleaves the chains of a long formula.

        `finish` gives back the first result.
        """
        arrays = list(self.starts(matrices, column))
        operands, results = arrays[: self.formula.arity - 1], arrays[self.formula.arity - 1 :]
        steady = [start.load(lanes, across) if _is_zero(down) else None for start, down, across in operands]

        def finish(values: Sequence[Value], rows: Sequence[Row]) -> Value:
            others = [
                k.join([at_row(start, row, down).load(lanes, across) if loaded is None else loaded for row in rows])
                for loaded, (start, down, across) in zip(steady, operands, strict=True)
            ]
            computed = evaluate(k, self.formula, self.compute, [k.join(values), *others], lanes * len(rows))
            for (start, down, _), result in zip(results, computed, strict=True):
                for index, row in enumerate(rows):
                    part = result.shuffle(range(index * lanes, (index + 1) * lanes))
                    at_row(start, row, down).store(part, flush=self.flush)
            return computed[0]

        return finish

    def streams(self, matrices: Matrices, column: Index) -> list[tuple[Pointer, Index]]:
        """The start and the row stride of each array that is as large as the result: those worth prefetching."""
        arrays = list(self.starts(matrices, column))
        return [(start, down) for start, down, across in arrays if across == 1 and not _is_zero(down)]


def with_fixed_strides(matrices: Matrices) -> Matrices:
    """An epilogue's arguments with the row strides compiled in, so that a tile's rows share one address."""
    return tuple(m._replace(down=Fixed(m.down)) if isinstance(m.down, int) else m for m in matrices)


def biased_epilogue(b: Builder, channel: int, bias: Array | None) -> tuple[Pointwise, list[Array], list[Array]]:
    """The problem's epilogue with the adding of `bias` put first; its operands; and its outputs."""
    op = b.problem.epilogue
    operands = b.inputs[b.problem.arity :][: op.formula.arity - 1]
    outputs = b.outputs[: len(op.dtypes)]
    if bias is not None:
        rest = op.formula
        op = replace(op, formula=Formula.trace(lambda y, c, *others: rest(y + c, *others), rest.arity + 1))
        after = len(outputs[0].shape) - channel - 1
        operands = [bias.at(0, (*bias.shape, *[1] * after), (*bias.strides, *[0] * after)), *operands]
    return op, operands, outputs


def bind_epilogue(b: Builder, channel: int = 1, bias: Array | None = None) -> tuple[Epilogue, Matrices]:
    """The problem's epilogue, after adding `bias`, and the arguments that it needs in a launch."""
    return bind_arrays(b, *biased_epilogue(b, channel, bias), channel)


def bind_arrays(
    b: Builder, op: Pointwise, operands: Sequence[Array], outputs: Sequence[Array], channel: int
) -> tuple[Epilogue, Matrices]:
    """An epilogue of any formula and arrays."""
    shape = outputs[0].shape
    matrices = []
    for array in operands:
        strides = matrix_strides(array, shape, channel)
        if strides is None or when_large(strides[1]) > 1 or is_open(strides[1]):
            steady = strides is not None and known(strides[0] == 0)
            array = copied(
                b,
                array._replace(constant=array.constant and steady),
                layout.contiguous(array.shape) if steady else matrix_layout(shape, channel),
            )
            strides = (0 if steady else shape[channel], 1)
        matrices.append(Matrix(array.ref, fixed_among(strides[0], (0,)), Fixed(strides[1])))
    matrices += [Matrix(*as_matrix(b, array, channel, written=True), Fixed(1)) for array in outputs]
    types = tuple(array.type for array in (*operands, *outputs))
    return Epilogue(TYPES[op.compute], types, op.formula), tuple(matrices)


def channel_blocks(k: Kernel, channels: int, width: int, body: Callable[[Index, int], None]) -> None:
    """`body(column, lanes)` for whole blocks of `width` channels in a run-time loop, then for the rest.

    That goes in powers of two until it fits a register: LLVM takes any other long vector round a loop lane by lane.
    """
    whole = channels - channels % width
    if whole:
        with k.loop(0, whole, width) as column:
            body(column, width)
    while rest := channels - whole:
        lanes = rest if rest <= k.target.vector_bytes // 4 else 1 << rest.bit_length() - 1
        body(whole, lanes)
        whole += lanes


def whole_or_ragged(k: Kernel, left: Value, width: int, ragged: int, has_whole: bool = True) -> Iterator[int]:
    """Branch on how many columns are left: the body of the caller's `for` is emitted for `width` and for `ragged`."""
    if not (ragged and has_whole):
        yield ragged or width
        return
    for columns, applies in ((width, left >= width), (ragged, left < width)):
        with k.when(applies):
            yield columns

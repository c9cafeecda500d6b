"""The end of a kernel that produces vectors of channels: the fused formula, and the stores.

Such a kernel sees its result as a matrix. A column is a channel, and a row is a position in all other dimensions,
flattened. Every array here is reached as `base + row * stride + column`; one that is not laid out so is copied.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from stridewise import layout
from stridewise.codegen import Index, Kernel, Pointer, Type, Value
from stridewise.engines.arrays import TYPES, Array, broadcast_strides
from stridewise.engines.cpu.builder import Builder
from stridewise.engines.cpu.elementwise.pointwise import copied, copied_out
from stridewise.engines.cpu.formulas import evaluate, is_heavy
from stridewise.engines.procedure import Fixed
from stridewise.ir.formula import Formula
from stridewise.ir.ops import Pointwise
from stridewise.ir.types import Shape
from stridewise.layout import Layout

CHAINS = 3  # vectors that go through a long formula together; more would spill on 16 registers


def matrix_strides(array: Array, shape: Shape, channel: int) -> tuple[int, int] | None:
    """The row and column strides of an array broadcast to `shape`, if one row stride describes it."""
    strides = broadcast_strides(array, shape)
    others = [
        (size, stride)
        for dim, (size, stride) in enumerate(zip(shape, strides, strict=True))
        if dim != channel and size > 1
    ]
    row = step = others[-1][1] if others else 0
    for size, stride in reversed(others):
        if stride != step:
            return None
        step *= size
    return row, strides[channel] if shape[channel] > 1 else 1


def matrix_layout(shape: Shape, channel: int) -> Layout:
    """Dense, with that dimension innermost."""
    return layout.channels_last(shape) if channel == 1 else layout.contiguous(shape)


def as_matrix(b: Builder, array: Array, channel: int, written: bool = False) -> tuple[Array, int]:
    """The array, or a stand-in, with adjacent columns; and its row stride."""
    strides = matrix_strides(array, array.shape, channel)
    if strides is not None and strides[1] == 1:
        return array, strides[0]
    return (copied_out if written else copied)(b, array, matrix_layout(array.shape, channel)), array.shape[channel]


def _is_zero(stride: Index) -> bool:
    return isinstance(stride, int) and stride == 0


@dataclass(frozen=True)
class Epilogue:
    compute: Type
    types: tuple[Type, ...]  # of the formula's arguments after the first, then of its results
    formula: Formula

    @property
    def is_heavy(self) -> bool:
        return is_heavy(self.formula)

    def _start(self, k: Kernel, index: int, column: Index) -> tuple[Pointer, Any, Any]:
        down, across = k.size(f"epilogue{index}_rows"), k.size(f"epilogue{index}_columns")
        return k.pointer(f"epilogue{index}", self.types[index]) + column * across, down, across

    def at(self, k: Kernel, column: Index, lanes: int) -> Callable[[Value, Index], None]:
        """`finish(value, row)` for `lanes` channels from `column`. What does not vary by row is loaded now."""
        finish = self.together(k, column, lanes)
        return lambda value, row: finish([value], [row])

    def together(self, k: Kernel, column: Index, lanes: int) -> Callable[[Sequence[Value], Sequence[Index]], None]:
        """Like `at`, for several rows as one long vector. That interleaves the chains of a long formula."""
        arrays = [self._start(k, index, column) for index in range(len(self.types))]
        operands, results = arrays[: self.formula.arity - 1], arrays[self.formula.arity - 1 :]
        steady = [start.load(lanes, across) if _is_zero(down) else None for start, down, across in operands]

        def finish(values: Sequence[Value], rows: Sequence[Index]) -> None:
            others = [
                k.join([(start + row * down).load(lanes, across) if loaded is None else loaded for row in rows])
                for loaded, (start, down, across) in zip(steady, operands, strict=True)
            ]
            computed = evaluate(k, self.formula, self.compute, [k.join(values), *others], lanes * len(rows))
            for (start, down, _), result in zip(results, computed, strict=True):
                for index, row in enumerate(rows):
                    (start + row * down).store(result.shuffle(range(index * lanes, (index + 1) * lanes)))

        return finish

    def streams(self, k: Kernel, column: Index) -> list[tuple[Pointer, Index]]:
        """The start and the row stride of each array that is as large as the result: those worth prefetching."""
        arrays = [self._start(k, index, column) for index in range(len(self.types))]
        return [(start, down) for start, down, across in arrays if across == 1 and not _is_zero(down)]


def with_fixed_strides(arguments: dict[str, Any]) -> dict[str, Any]:
    """An epilogue's arguments with the row strides compiled in, so that a tile's rows share one address."""
    return {name: Fixed(value) if isinstance(value, int) else value for name, value in arguments.items()}


def biased_epilogue(b: Builder, channel: int, bias: Array | None) -> tuple[Pointwise, list[Array], list[Array]]:
    """The problem's epilogue with the adding of `bias` put first; its operands; and its outputs."""
    op, operands = b.problem.epilogue, b.inputs[b.problem.arity :]
    outputs = b.outputs[: len(op.dtypes)]
    if bias is not None:
        rest = op.formula
        op = replace(op, formula=Formula.trace(lambda y, c, *others: rest(y + c, *others), rest.arity + 1))
        after = len(outputs[0].shape) - channel - 1
        operands = [bias.at(0, (*bias.shape, *[1] * after), (*bias.strides, *[0] * after)), *operands]
    return op, operands, outputs


def bind_epilogue(b: Builder, channel: int = 1, bias: Array | None = None) -> tuple[Epilogue, dict[str, Any]]:
    """The problem's epilogue, after adding `bias`, and the arguments that it needs in a launch."""
    return bind_arrays(b, *biased_epilogue(b, channel, bias), channel)


def bind_arrays(
    b: Builder, op: Pointwise, operands: Sequence[Array], outputs: Sequence[Array], channel: int
) -> tuple[Epilogue, dict[str, Any]]:
    """An epilogue of any formula and arrays."""
    shape = outputs[0].shape
    placed: list[tuple[Array, Any, int]] = []
    for array in operands:
        strides = matrix_strides(array, shape, channel)
        if strides is None or strides[1] > 1:
            steady = strides is not None and strides[0] == 0
            array = copied(
                b,
                array._replace(constant=array.constant and steady),
                layout.contiguous(array.shape) if steady else matrix_layout(shape, channel),
            )
            strides = (0 if steady else shape[channel], 1)
        placed.append((array, strides[0] or Fixed(0), strides[1]))
    placed += [(*as_matrix(b, array, channel, written=True), 1) for array in outputs]
    arguments: dict[str, Any] = {}
    for index, (array, down, across) in enumerate(placed):
        arguments |= {
            f"epilogue{index}": array.ref,
            f"epilogue{index}_rows": down,
            f"epilogue{index}_columns": Fixed(across),
        }
    return Epilogue(TYPES[op.compute], tuple(array.type for array, _, _ in placed), op.formula), arguments


def channel_blocks(k: Kernel, channels: int, width: int, body: Callable[[Index, int], None]) -> None:
    """`body(column, lanes)` for whole blocks of `width` channels in a run-time loop, then for the rest."""
    whole = channels - channels % width
    if whole:
        with k.loop(0, whole, width) as column:
            body(column, width)
    if channels > whole:
        body(whole, channels - whole)


def whole_or_ragged(k: Kernel, left: Value, width: int, ragged: int, has_whole: bool = True) -> Iterator[int]:
    """Branch on how many columns are left: the body of the caller's `for` is emitted for `width` and for `ragged`."""
    if not (ragged and has_whole):
        yield ragged or width
        return
    for columns, applies in ((width, left >= width), (ragged, left < width)):
        with k.when(applies):
            yield columns

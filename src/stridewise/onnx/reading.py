"""The graph that rules build, which also knows the numbers in its constants, and in its arithmetic on sizes.

A small tensor that follows from open sizes is a value with no node. It gets one only when an operator that cannot be
folded reads it.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from stridewise import layout
from stridewise.errors import ShapeError, UnsupportedError
from stridewise.ir.arrays import FROM_NUMPY, NUMPY
from stridewise.ir.builders.control import size_from
from stridewise.ir.folding import array_of
from stridewise.ir.graph import Graph, Node, Value
from stridewise.ir.open_folding import FOLDED, NotFolded, converted, folded, objects
from stridewise.ir.ops import Cat, Number, Op, Permute, Reshape, Slice
from stridewise.ir.ops.control import Read
from stridewise.ir.types import FLOATS, HALVES, DType
from stridewise.layout import Layout
from stridewise.layout.space import LARGEST
from stridewise.layout.symbolic import Size, is_open, must, pinned, reads_of, typical
from stridewise.onnx.file import Body
from stridewise.onnx.tensors import DTYPES, Stored, check_rank, type_name

MAX_CONSTANT_BYTES = 2 << 30  # of a constant that the file describes and does not store
MAX_FOLDED_BYTES = 512 << 20  # of all that is computed while a file is read, at 8 bytes an element
_MAX_ELEMENTS_LOG2 = 56  # so that no size in bytes overflows
MAX_OPEN = 256  # elements of a tensor that is folded on open sizes, or read as sizes during a call
_SATURATED = 1 << 60  # what is read in place of a greater integer, such as the end of a slice that has none
_DEEPEST = 32  # operators, through which the known elements of a tensor are followed


def check_shape(shape: Sequence[int]) -> None:
    check_rank(len(shape))
    if math.prod(filter(None, typical(tuple(shape)))) >> _MAX_ELEMENTS_LOG2:
        raise UnsupportedError(
            f"a tensor of shape {list(shape)} is above the limit of 2**{_MAX_ELEMENTS_LOG2} elements"
        )


def _is_small(x: Value) -> bool:
    return all(type(size) is int for size in x.shape) and x.numel <= MAX_OPEN


class _Element(NamedTuple):
    """One whose number is known only during a call."""

    tensor: Value
    position: int


class Reading(Graph):
    def __init__(self) -> None:
        super().__init__()
        self.opset = 0  # of the node at hand
        self.key = ""  # tells that node from all others, for `ir.builders.control`
        # Adds the nodes of one of its bodies, for these inputs. Take it before the first body replaces it.
        self.walk: Callable[[Body, Sequence[Value]], list[Value]]
        self.results: list[bool] = []  # for each output of that node, whether it has a name
        self.arrays: dict[Value, np.ndarray] = {}  # of constant inputs, and of what has been folded
        self.widened: dict[Value, str] = {}  # constants of a type that we lack, with its name
        self.as_float32: dict[Value, Value] = {}  # integer products, with a faster way to their rounded values
        self._open: dict[Value, np.ndarray] = {}  # the values that have no node
        self._elements: dict[Value, np.ndarray] = {}  # of tensors that are known in part
        self.read: dict[_Element, Any] = {}  # what has been read, wherever the node at hand runs
        self._folded_bytes = 0
        self._largest_stored = 0  # in elements

    def add(self, op: Op, *inputs: Value) -> tuple[Value, ...]:
        if not self._open.keys().isdisjoint(inputs):
            if isinstance(op, FOLDED) and all(self.is_known(x) and _is_small(x) for x in inputs):
                outputs = Node.of(op, inputs, ()).outputs
                with contextlib.suppress(NotFolded, UnsupportedError):
                    if all(map(_is_small, outputs)):
                        arrays = folded(op, [self.array(x).astype(object) for x in inputs])
                        return tuple(self.of_sizes(array, y.dtype) for array, y in zip(arrays, outputs, strict=True))
            inputs = tuple(map(self.tensor, inputs))
        results = super().add(op, *inputs)
        for y in results:
            check_shape(y.shape)
            is_new = self.read and not isinstance(op, Reshape)
            if is_new and not all(must(size <= LARGEST) for size in y.shape if reads_of(size)):
                raise ShapeError(f"a size of {y} is above the limit of {LARGEST}")
            if y.constant and y.numel > self._largest_stored and y.numel * y.dtype.size > MAX_CONSTANT_BYTES:
                raise UnsupportedError(f"it makes a constant {y}, above the limit of {MAX_CONSTANT_BYTES >> 30} GiB")
        return results

    def literal(self, number: Any, dtype: DType) -> Value:
        if is_open(number):
            with contextlib.suppress(NotFolded):
                return self.of_sizes(objects([converted(number, dtype)], ()), dtype)
        return super().literal(number, dtype)

    def output(self, value: Value, result: Layout) -> None:
        super().output(self.tensor(value), result)

    def of_sizes(self, array: np.ndarray, dtype: DType = DType.int64) -> Value:
        """From an array of objects, which may be open."""
        if not any(map(is_open, array.flat)):
            return self.constant(array.astype(NUMPY[dtype]))
        self._open[value := Value(array.shape, dtype, constant=False)] = array
        return value

    def tensor(self, x: Value) -> Value:
        """The same numbers, where a kernel can read them."""
        if x not in self._open:
            return x
        parts = [self.reshape(Graph.literal(self, number, x.dtype), (1,)) for number in self._open[x].flat]
        return self.reshape(self.apply(Cat(0), *parts) if len(parts) > 1 else parts[0], x.shape)

    def is_known(self, x: Value) -> bool:
        """Whether `array` takes it."""
        return x.constant or x in self._open

    def sizes(self, x: Value, name: str, usual: int = 16) -> np.ndarray:
        """As `array`. An element that comes from data is read during the call, and is an open size or a `Real`.

        Plans are made for `usual`. `name` tells this operand from the node's others.
        """
        if self.is_known(x):
            return self.array(x)
        if not _is_small(x := self.reshape(x, pinned(x.shape))):
            raise UnsupportedError(f"its {name} has {x.numel} entries that come from data; the limit is {MAX_OPEN}")
        found = list(self._known_part(x, _DEEPEST).flat)
        for position, element in enumerate(found):
            if isinstance(element, _Element):
                if element not in self.read:
                    key = f"{name}{f'[{position}]' * (x.numel > 1)} of {self.key}"
                    self.read[element] = self._read(element, key, usual)
                found[position] = self.read[element]
        return objects(found, x.shape)

    def _known_part(self, x: Value, depth: int) -> np.ndarray:
        """So that the batch and the channels of a shape stay known beside a length that comes from data."""
        if x not in self._elements:
            found: list[Any] = [None] * x.numel
            node = x.node
            with contextlib.suppress(NotFolded, UnsupportedError):
                if self.is_known(x):
                    return self.array(x).astype(object)
                if depth and node and isinstance(node.op, FOLDED) and all(map(_is_small, node.inputs)):
                    arrays = folded(node.op, [self._known_part(source, depth - 1) for source in node.inputs])
                    found = list(arrays[node.outputs.index(x)].flat)
                elif node and isinstance(node.op, Number | Read):
                    found = [converted(node.op.value, x.dtype) if isinstance(node.op, Number) else node.op.size]
            filled = [_Element(x, place) if number is None else number for place, number in enumerate(found)]
            self._elements[x] = objects(filled, x.shape)
        return self._elements[x]

    def _read(self, element: _Element, key: str, usual: int) -> Size:
        x = self.slice(self.reshape(element.tensor, (element.tensor.numel,)), 0, element.position, 1)
        if x.dtype is DType.bool:
            return size_from(self, x, key, 1, 0, 1)
        if x.dtype not in FLOATS:
            bounded = self.map(lambda a: a.clamp(-_SATURATED, _SATURATED), x, dtype=DType.int64)
            return size_from(self, bounded, key, usual, -_SATURATED, _SATURATED)

        def part(function: Callable[[Any], Any], key: str, usual: int) -> Size:
            y = self.map(function, x, dtype=DType.int64, compute=DType.float64)
            return size_from(self, y, key, usual, -_SATURATED, _SATURATED)

        whole = part(lambda a: (a.abs() < _SATURATED).where(a.floor(), 2 * _SATURATED), key, usual)
        return whole + part(lambda a: (a - a.floor()) * _SATURATED, f"the fraction of {key}", 0) / _SATURATED

    def reserve(self, elements: int) -> None:
        """Call this before NumPy is asked for an array whose size the file chose."""
        if self._folded_bytes + 8 * elements > MAX_FOLDED_BYTES:
            raise UnsupportedError(
                f"it needs {elements} numbers worked out while the file is read, above the limit of "
                f"{MAX_FOLDED_BYTES >> 20} MiB in all"
            )
        self._folded_bytes += 8 * elements

    def constant(self, source: np.ndarray | Stored) -> Value:
        array = source.array if isinstance(source, Stored) else source
        dtype = FROM_NUMPY[array.dtype]
        self._largest_stored = max(self._largest_stored, array.size)
        if array.size > 1:
            value = self.input(layout.contiguous(array.shape), dtype, constant=True)
        else:
            value = self.full(array.shape, array.item() if array.size else 0, dtype)
        self.arrays[value] = array if array.flags.c_contiguous else array.copy()
        if isinstance(source, Stored) and source.code not in DTYPES:
            self.widened[value] = type_name(source.code)
        return value

    def array(self, value: Value) -> np.ndarray:
        """The numbers in a constant, or as objects those that follow from open sizes.

        Only the constants that are asked for are folded; the rest is left to kernels.
        """
        if value in self._open:
            return self._open[value]
        assert value.constant
        pending, nodes = [value], set[Node]()
        while pending:  # all the way is counted before any of it is allocated
            if (x := pending.pop()) not in self.arrays and x.node and x.node not in nodes:
                nodes.add(x.node)
                pending += x.node.inputs
        copying = [node for node in nodes if not isinstance(node.op, Permute | Slice)]
        self.reserve(sum(max(x.numel for x in (*node.inputs, *node.outputs)) for node in copying))
        return array_of(self, value, self.arrays)

    def number(self, value: Value) -> Any:
        """The number in a constant of one element, and otherwise the tensor itself."""
        if value.constant and value.numel == 1:
            with contextlib.suppress(UnsupportedError):  # a kernel can compute what is not folded
                return self.array(value).item()
        return value

    def is_filled(self, value: Value, number: float) -> bool:
        """Whether a tensor is known to hold only this number."""
        with contextlib.suppress(UnsupportedError):
            return value.constant and bool((self.array(value) == number).all())
        return False

    def elementwise(
        self, function: Callable[..., Any], *operands: Value, dtype: DType | None = None, jumps: bool = False
    ) -> Value:
        """As `map`, but constants of one element reach `function` as numbers, as they would from PyTorch.

        Arithmetic suits the last operand's type. A function that `jumps` sees half types as they would be stored.
        """
        kind = operands[-1].dtype
        shape = layout.broadcast_shapes(*(x.shape for x in operands))
        terms = list(map(self.number, operands))
        if not any(isinstance(term, Value) for term in terms):
            terms = list(operands)

        def traced(*arguments: Any) -> Any:
            if jumps and kind in HALVES:
                arguments = tuple(a if isinstance(a, int | float) else a.to(kind) for a in arguments)
            return function(*arguments)

        compute = kind.accumulator if kind in FLOATS or kind is DType.bool else DType.int64
        return self.reshape(self.map(traced, *terms, dtype=dtype or kind, compute=compute), shape)

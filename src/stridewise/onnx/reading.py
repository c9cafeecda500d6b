"""The graph that rules build, which also knows the numbers in its constants."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stridewise import layout
from stridewise.errors import UnsupportedError
from stridewise.ir.arrays import FROM_NUMPY
from stridewise.ir.folding import array_of
from stridewise.ir.graph import Graph, Node, Value
from stridewise.ir.ops import Op, Permute, Slice
from stridewise.ir.types import FLOATS, HALVES, DType
from stridewise.layout.symbolic import typical
from stridewise.onnx.tensors import DTYPES, Stored, check_rank, type_name

MAX_CONSTANT_BYTES = 2 << 30  # of a constant that the file describes and does not store
MAX_FOLDED_BYTES = 512 << 20  # of all that is computed while a file is read, at 8 bytes an element
_MAX_ELEMENTS_LOG2 = 56  # so that no size in bytes overflows


def check_shape(shape: Sequence[int]) -> None:
    check_rank(len(shape))
    if math.prod(filter(None, typical(tuple(shape)))) >> _MAX_ELEMENTS_LOG2:
        raise UnsupportedError(
            f"a tensor of shape {list(shape)} is above the limit of 2**{_MAX_ELEMENTS_LOG2} elements"
        )


class Reading(Graph):
    def __init__(self) -> None:
        super().__init__()
        self.opset = 0  # of the node at hand
        self.results: list[bool] = []  # for each output of that node, whether it has a name
        self.arrays: dict[Value, np.ndarray] = {}  # of constant inputs, and of what has been folded
        self.widened: dict[Value, str] = {}  # constants of a type that we lack, with its name
        self.as_float32: dict[Value, Value] = {}  # integer products, with a faster way to their rounded values
        self._folded_bytes = 0
        self._largest_stored = 0  # in elements

    def add(self, op: Op, *inputs: Value) -> tuple[Value, ...]:
        results = super().add(op, *inputs)
        for y in results:
            check_shape(y.shape)
            if y.constant and y.numel > self._largest_stored and y.numel * y.dtype.size > MAX_CONSTANT_BYTES:
                raise UnsupportedError(f"it makes a constant {y}, above the limit of {MAX_CONSTANT_BYTES >> 30} GiB")
        return results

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
        """The numbers in a constant. Only what is asked for is folded; the rest is left to kernels."""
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

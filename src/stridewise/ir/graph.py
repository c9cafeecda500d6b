"""A graph of operators on tensors of known shape. It has no side effects, and layouts only at its edges."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from stridewise.ir.formula import Formula
from stridewise.ir.ops import Expand, Number, Op, Permute, Pointwise, Reshape, Slice
from stridewise.ir.types import FLOATS, HALVES, DType, Shape, TensorType
from stridewise.layout import Layout
from stridewise.layout.space import Space
from stridewise.layout.symbolic import is_open, known, maximum, minimum, reads_of, same, space_of


class Value:
    """A tensor. A constant one depends on weights and literals alone, so it can be computed ahead of a call."""

    __slots__ = ("constant", "dtype", "node", "shape")

    def __init__(self, shape: Shape, dtype: DType, constant: bool, node: Node | None = None) -> None:
        self.shape, self.dtype, self.constant, self.node = shape, dtype, constant, node

    @property
    def type(self) -> TensorType:
        return TensorType(self.shape, self.dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def is_empty(self) -> bool:
        """Whether it is known to have no elements, whatever its open sizes are."""
        return any(known(size == 0) for size in self.shape)

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


@functools.lru_cache(maxsize=2048)
def _inferred(op: Op, *inputs: TensorType) -> tuple[TensorType, ...]:
    """Passes rebuild the graph, and a new input shape leaves all that concerns weights as it was."""
    return op.infer(*inputs)


@dataclass(eq=False)
class Node:
    """An operator applied. `labels` name the user's operations that it stands for."""

    op: Op
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    labels: tuple[str, ...]

    def __post_init__(self) -> None:
        for value in self.outputs:
            value.node = self

    @staticmethod
    def of(op: Op, inputs: Sequence[Value], labels: tuple[str, ...]) -> Node:
        constant = all(value.constant for value in inputs) and not op.varies and space_of(op) is None
        # A check of a size from data belongs to one branch or loop, so it is made again for each node.
        infer = (
            op.infer
            if (space := Space.current()) and space.names[len(space.given) :]
            else functools.partial(_inferred, op)
        )
        types = infer(*[value.type for value in inputs])
        return Node(op, tuple(inputs), tuple(Value(*result, constant) for result in types), labels)


class Graph:
    """Nodes in an order in which they can run. Each output is a fresh tensor of the given dense layout."""

    def __init__(self, device: str = "cpu", dynamic: bool = False) -> None:
        self.device = device
        self.dynamic = dynamic  # other batch sizes and resolutions will follow, so kernels should not fix them
        self.inputs: dict[Value, Layout] = {}
        self.literals: dict[Value, float] = {}
        self.nodes: list[Node] = []
        self.outputs: list[tuple[Value, Layout]] = []
        self.label: str | None = None  # for the nodes added next

    def input(self, source: Layout, dtype: DType, constant: bool = False) -> Value:
        value = Value(source.shape, dtype, constant)
        self.inputs[value] = source
        return value

    def literal(self, number: float, dtype: DType) -> Value:
        """A 0-D tensor. Unlike a number in a formula, a new value needs no new kernel."""
        if is_open(number):
            return self.apply(Number(number, dtype))
        value = Value((), dtype, constant=True)
        self.literals[value] = (
            number if dtype in FLOATS or dtype is DType.bool or not math.isfinite(number) else int(number)
        )
        return value

    def output(self, value: Value, result: Layout) -> None:
        assert value.shape == result.shape, (value, result)
        self.outputs.append((value, result))

    def add(self, op: Op, *inputs: Value) -> tuple[Value, ...]:
        if isinstance(op, Pointwise) and len(inputs) > 1 and any(not x.constant and reads_of(x.shape) for x in inputs):
            inputs = self._broadcast(inputs)
        self.nodes.append(Node.of(op, inputs, (self.label or op.kind,)))
        return self.nodes[-1].outputs

    def _broadcast(self, inputs: Sequence[Value]) -> tuple[Value, ...]:
        """Whether a size from data is 1 shows only in the call, so views see to it."""
        sizes: dict[int, Any] = {}
        for x in inputs:
            for dim, size in enumerate(x.shape, -x.ndim):
                other = sizes.get(dim, 1)
                if known(other == 1) or (not known(size == 1) and not is_open(size)):
                    sizes[dim] = size
                elif is_open(size) and is_open(other) and not known(size == other) and reads_of((size, other)):
                    sizes[dim] = maximum(size, other) * (minimum(size, other) >= 1)

        def expanded(x: Value) -> Value:
            pairs = ((size, sizes[dim]) for dim, size in enumerate(x.shape, -x.ndim))
            return self.expand(x, [b if reads_of((a, b)) and not known(a == 1) else a for a, b in pairs])

        return tuple(map(expanded, inputs))

    def apply(self, op: Op, *inputs: Value | None) -> Value:
        """The first result of an operator. Absent inputs, such as a bias of None, are left out."""
        return self.add(op, *(value for value in inputs if value is not None))[0]

    def map(
        self, function: Callable[..., Any], *operands: Any, dtype: DType | None = None, compute: DType | None = None
    ) -> Value:
        """`function` of expressions, elementwise. Operands that are not tensors reach it as they are.

        The result's dtype is by default the first tensor's, and arithmetic is done in its accumulator.
        """
        dtype = dtype or next(operand.dtype for operand in operands if isinstance(operand, Value))
        compute = compute or dtype.accumulator
        operands = tuple(self.literal(x, compute) if is_open(x) else x for x in operands)
        tensors = [operand for operand in operands if isinstance(operand, Value)]

        def traced(*arguments: Any) -> Any:
            remaining = iter(arguments)
            return function(*(next(remaining) if isinstance(operand, Value) else operand for operand in operands))

        return self.apply(Pointwise(Formula.trace(traced, len(tensors)), (dtype,), compute), *tensors)

    def cast(self, x: Value, dtype: DType) -> Value:
        if x.dtype is dtype:
            return x
        compute = dtype.accumulator if dtype in FLOATS and x.dtype is not DType.float64 else x.dtype.accumulator
        if x.dtype in HALVES and dtype not in FLOATS:  # the digits that fusion keeps could move it a whole step
            return self.map(lambda a: a.to(x.dtype).to(dtype), x, dtype=dtype, compute=compute)
        return self.map(lambda a: a if dtype is compute else a.to(dtype), x, dtype=dtype, compute=compute)

    def full(self, shape: Sequence[int], number: float, dtype: DType) -> Value:
        return self.expand(self.literal(number, dtype), shape)

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        while x.node is not None and isinstance(x.node.op, Reshape):
            x = x.node.inputs[0]
        return x if same(x.shape, tuple(shape)) else self.apply(Reshape(tuple(shape)), x)

    def permute(self, x: Value, dims: Sequence[int]) -> Value:
        if x.node is not None and isinstance(x.node.op, Permute):
            dims, x = [x.node.op.dims[dim] for dim in dims], x.node.inputs[0]
        return x if list(dims) == sorted(dims) else self.apply(Permute(tuple(dims)), x)

    def expand(self, x: Value, shape: Sequence[int]) -> Value:
        return x if same(x.shape, tuple(shape)) else self.apply(Expand(tuple(shape)), x)

    def slice(self, x: Value, dim: int, start: int, count: int, step: int = 1) -> Value:
        return x if known(count == x.shape[dim]) else self.apply(Slice(dim, start, count, step), x)

    def per_channel(self, x: Value, ndim: int) -> Value:
        """A vector shaped to broadcast along dimension 1 of an `ndim`-D tensor."""
        return self.reshape(x, (x.numel, *[1] * (ndim - 2)))

    def readers(self) -> dict[Value, list[Node | None]]:
        """Who reads each value; None stands for the caller."""
        found: dict[Value, list[Node | None]] = {}
        for node in self.nodes:
            for value in node.inputs:
                found.setdefault(value, []).append(node)
        for value, _ in self.outputs:
            found.setdefault(value, []).append(None)
        return found

"""Recurrent layers. An LSTM, a GRU and a plain RNN differ only in the formulas of one operator."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from stridewise.errors import IndexRangeError
from stridewise.ir.arrays import Arrays, on_arrays
from stridewise.ir.formula import Formula
from stridewise.ir.ops.base import Op
from stridewise.ir.types import DType, TensorType

T = TypeVar("T")


@dataclass(frozen=True)
class Stage:
    """A part of a step: register `source` times a weight, and then a formula whose results go to the `targets`.

    The formula's arguments are the product cut into `gates` parts, the parts of the step's input, the registers and the
    vectors, or as many of the first of those as it takes.
    """

    source: int
    gates: int
    formula: Formula
    targets: tuple[int, ...]


class Operands(NamedTuple, Generic[T]):
    x: T  # [steps, batch, directions, parts * hidden]: the input's share of each gate
    states: Sequence[T]  # each [directions, batch, width]
    weights: Sequence[T]  # for each stage, [directions, gates * width, depth]
    vectors: Sequence[T]  # each [directions, hidden]
    lengths: T | None  # [batch]


@dataclass(frozen=True)
class Recurrent(Op):
    """`Operands` → the first state after each step, [steps, batch, directions, width]; then each last one, as one step.

    Each sample has registers in each direction: the `states`, and then what a stage leaves for the next. A sample ends
    at its length, where a `backward` direction starts. Results beyond it are zero, as are the states after no step.

    Weights of int16 hold 8-bit steps less their zero point. What they multiply is rounded to the 256 steps that just
    cover it and zero, and the sums are exact.
    """

    kind = "recurrent"
    stages: tuple[Stage, ...]
    states: int
    backward: tuple[bool, ...]
    has_lengths: bool = False

    @property
    def registers(self) -> int:
        return 1 + max(max(stage.targets) for stage in self.stages)

    def operands(self, inputs: Sequence[T]) -> Operands[T]:
        x, *rest = inputs
        lengths, end = rest.pop() if self.has_lengths else None, self.states + len(self.stages)
        return Operands(x, rest[: self.states], rest[self.states : end], rest[end:], lengths)

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        x, states, *_ = self.operands(inputs)
        shapes = [(*x.shape[:3], states[0].shape[2]), *((1, *x.shape[1:3], state.shape[2]) for state in states)]
        return tuple(TensorType(shape, x.dtype) for shape in shapes)

    def flops(self, inputs: Sequence[TensorType], result: TensorType) -> int:
        return 2 * math.prod(result.shape[:2]) * sum(w.numel for w in self.operands(inputs).weights)

    def evaluate(self, *inputs: np.ndarray) -> Arrays:
        x, states, weights, vectors, lengths = self.operands(inputs)
        steps, batch = x.shape[:2]
        lengths = np.full(batch, steps) if lengths is None else lengths
        if ((lengths < 0) | (lengths > steps)).any():
            raise IndexRangeError(f"a sequence's length lies outside the range 0 to {steps}")
        y, hidden = np.zeros((*x.shape[:3], states[0].shape[2])), weights[0].shape[1] // self.stages[0].gates
        last = [np.where(lengths[:, None] > 0, state, np.float64(0)) for state in states]
        for d, backward in enumerate(self.backward):
            registers = [state[d] for state in last] + list(np.zeros((self.registers - self.states, batch, hidden)))
            matrices = [w[d].T.astype(np.float64) for w in weights]
            for step in range(lengths.max(initial=0)):
                (rows,) = np.nonzero(step < lengths)
                times = lengths[rows] - 1 - step if backward else step
                parts = np.split(x[times, rows, d], x.shape[3] // hidden, 1)
                for stage, w, matrix in zip(self.stages, weights, matrices, strict=True):
                    held = [register[rows] for register in registers]
                    source = _in_steps(held[stage.source]) if w.dtype == np.int16 else held[stage.source]
                    known: list[Any] = [*np.split(source @ matrix, stage.gates, 1), *parts, *held]
                    arguments = (known + [vector[d] for vector in vectors])[: stage.formula.arity]
                    if len({argument.shape[-1] for argument in arguments}) > 1:  # a projected state is only a source
                        arguments = [a if a.shape[-1] == hidden else np.zeros(()) for a in arguments]
                    results = on_arrays(stage.formula, DType.float64, arguments)
                    for target, result in zip(stage.targets, results, strict=True):
                        registers[target][rows] = result
                y[times, rows, d] = registers[0][rows]
        return [y, *(state.swapaxes(0, 1)[None] for state in last)]


def _in_steps(rows: np.ndarray) -> np.ndarray:
    low, high = rows.min(1, keepdims=True, initial=0), rows.max(1, keepdims=True, initial=0)
    scale = np.where(high == low, 1, (high - low) / 255)
    zero = np.rint(-low / scale)
    return (np.clip(np.rint(rows / scale) + zero, 0, 255) - zero) * scale

"""How a pool combines its inputs: a sum, a maximum, or a maximum and its position."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from stridewise.codegen import I64, Index, Int, Kernel, Type, Value, maths
from stridewise.engines.cpu.elementwise.epilogue import Epilogue, Matrices, Rows

State = tuple[Value, ...]  # a vector of partial results, and one of their ranks if positions are wanted


class Results(NamedTuple):
    epilogue: Matrices
    indices: Rows | None
    divisor: Int | None  # overrides an average's own


@dataclass(frozen=True)
class Combine:
    """Merging is associative and commutative, so kernels may take the taps in any order.

    ATen reports the first maximum, but the last NaN. So a number's rank is its position and a NaN's is the complement
    of that, and where neither value is the greater the lower rank wins.
    """

    how: str  # "sum" or "max"
    total: Type
    rank: Type | None

    @property
    def types(self) -> tuple[Type, ...]:
        return (self.total, self.rank) if self.rank else (self.total,)

    @property
    def _last_rank(self) -> int:
        return 2 ** (8 * self.types[-1].size - 1) - 1

    def neutral(self, k: Kernel, lanes: int) -> State:
        lowest = -math.inf if self.total.is_float else -self.total.is_signed << 8 * self.total.size - 1
        numbers = (0.0 if self.how == "sum" else lowest, self._last_rank)
        return tuple(k.constant(number, element, lanes) for number, element in zip(numbers, self.types, strict=False))

    def read(self, value: Value, position: Index, offsets: Iterable[int]) -> State:
        """The state of inputs whose lanes lie at these offsets from a flat position."""
        if self.rank is None:
            return (value.to(self.total),)
        k = value.k
        rank = k.unify(position)[0].to(self.rank) + k.vector([k.constant(offset, self.rank) for offset in offsets])
        return value, k.select(value.is_nan(), ~rank, rank)

    def merge(self, a: State, b: State) -> State:
        if self.rank is None:
            return (a[0] + b[0] if self.how == "sum" else maths.maximum(a[0], b[0]),)
        wins = (b[0] > a[0]) | (~(b[0] < a[0]) & (b[1] < a[1]))
        return tuple(wins.k.select(wins, new, old) for old, new in zip(a, b, strict=True))

    def masked(self, state: State, keep: Value) -> State:
        pairs = zip(state, self.neutral(keep.k, keep.lanes), strict=True)
        return tuple(keep.k.select(keep, part, neutral) for part, neutral in pairs)

    def gather(self, k: Kernel, lanes: int, emit: Callable[[Callable[[State], None]], None], unrolled: bool) -> State:
        """All that `emit(add)` adds. Without a run-time loop in it, the first state spares the neutral one."""
        if unrolled:
            states: list[State] = []
            emit(lambda state: states.append(self.merge(states.pop(), state) if states else state))
            return states[0]
        totals = [k.var(part) for part in self.neutral(k, lanes)]

        def add(state: State) -> None:
            for total, part in zip(totals, self.merge(tuple(t.value for t in totals), state), strict=True):
                total.value = part

        emit(add)
        return tuple(total.value for total in totals)

    def folded(self, state: State, run: int, width: int) -> State:
        """Merge each `run` neighbouring groups of `width` lanes into one. `run` is a power of two."""
        while run > 1:
            run //= 2
            half = run * width
            low = [start + lane for start in range(0, state[0].lanes, 2 * half) for lane in range(half)]
            state = self.merge(picked(state, low), picked(state, [lane + half for lane in low]))
        return state

    def divided(self, results: Results, state: State, divisor: Any) -> State:
        """A sum as an average."""
        if self.how != "sum":
            return state
        (total,), k = state, state[0].k
        divisor = k.unify(divisor if (given := results.divisor) is None else given)[0].to(self.total)
        return (total * (1 / divisor) if divisor.lanes < total.lanes else total / divisor,)

    def write(self, epilogue: Epilogue, results: Results, state: State, row: Index, column: Index) -> None:
        k = state[0].k
        epilogue.at(k, results.epilogue, column, state[0].lanes)(state[0].to(epilogue.compute), row)
        if indices := results.indices:
            position = k.max(state[1], ~state[1])
            position = k.select(position.eq(self._last_rank), 0, position)  # a window that lies in the padding
            (indices.start.cast(I64) + row * indices.stride + column).store(position)


def picked(state: State, lanes: Iterable[int]) -> State:
    picks = list(lanes)
    return tuple(part.shuffle(picks) for part in state)

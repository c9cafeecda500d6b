"""Sums of many terms. A float32 accumulator drifts by up to 2**-26 of itself for each term of one sign that it takes.

So after a bounded number of terms a kernel carries its accumulators over to totals on the stack, and starts afresh.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from stridewise.codegen import F32, F64, Index, Kernel, Type, Var
from stridewise.ir.types import DType

_TERMS = {DType.float32: 512, DType.float16: 8192, DType.bfloat16: 8192}  # by the precision that a result keeps
_CARRIES = 64  # that a float32 total takes


class Bound(NamedTuple):
    """An accumulator takes so many terms before it is carried over to a total of this type."""

    terms: int
    total: Type


def bound_of(terms: int, dtype: DType) -> Bound | None:
    """For a sum of so many products of this dtype; None if one accumulator can take them all."""
    limit = most_terms(dtype)
    return None if terms <= limit else Bound(limit, total_type(F32, -(-terms // limit)))


def most_terms(dtype: DType) -> int:
    """That one accumulator may take."""
    return _TERMS.get(dtype, 2**62)


def total_type(accumulator: Type, carries: int) -> Type:
    return F64 if accumulator is F32 and carries > _CARRIES else accumulator


class Carry:
    """Keeps these accumulators within a bound. Without one it emits nothing."""

    def __init__(self, k: Kernel, bound: Bound | None, sums: Sequence[Var]) -> None:
        self._k, self._bound, self._sums = k, bound, sums
        if bound:
            self._lanes, self._taken = sums[0].value.lanes, k.var(0)
            # An offset that LLVM cannot see through, or it would keep the totals in registers that there are not.
            start = k.stack(bound.total, len(sums) * self._lanes) + (k.item >> 63)
            self._totals = [start + index * self._lanes for index in range(len(sums))]
            for total in self._totals:
                total.store(k.constant(0, bound.total, self._lanes))

    def expect(self, terms: Index) -> None:
        """So many terms are about to be added."""
        if self._bound:
            with self._k.when(self._taken.value + terms > self._bound.terms):
                for total, accumulator in zip(self._totals, self._sums, strict=True):
                    total.store(total.load(self._lanes) + accumulator.value.to(total.type))
                    accumulator.value = 0
                self._taken.value = 0
            self._taken.value += terms

    @contextmanager
    def steps(self, terms: Index, whole: Index, step: int) -> Iterator[Index]:
        """`k.loop(0, whole, step)` over a run of terms. The caller adds the few from `whole` to `terms` afterwards."""
        k = self._k
        if not self._bound:
            with k.loop(0, whole, step) as start:
                yield start
            return
        with k.loop(0, terms, self._bound.terms) as first:
            stop = k.min(first + self._bound.terms, terms)
            self.expect(stop - first)
            with k.loop(first, k.min(stop, whole), step) as start:
                yield start

    def finish(self) -> None:
        """Leave the whole sums in the accumulators."""
        if self._bound:
            for total, accumulator in zip(self._totals, self._sums, strict=True):
                accumulator.value = (total.load(self._lanes) + accumulator.value.to(total.type)).to(F32)

"""The plans that one region has made, and whether a call that none takes is worth another."""

import collections
import itertools
from array import array
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from stridewise.runtime import Fit
from stridewise.tuning.executable import Executable

# A narrow plan fixes a size or a number that varies, so there may be no end of them. The first few are made at once.
# After that a shape must come often enough to pay for its planning, and the least recently used plan may go.
AT_ONCE, REPEATS, MOST_NARROW = 8, 64, 32
_MOST_WAITING = 4096


@dataclass(eq=False)
class Plan:
    kind: Hashable  # all that it depends on, apart from the flattened inputs
    executable: Executable
    example: list[int]  # the flattened inputs of the call that it was made for
    places: Sequence[int] = ()  # of its open sizes among those
    is_narrow: bool = True
    used: int = 0

    def fit(self, flat: list[int]) -> Fit | None:
        program = self.executable.program
        if not self.places:
            return program.fixed if flat == self.example else None
        fit = program.fit(array("q", map(flat.__getitem__, self.places)))
        return fit if fit and fit.reported == flat else None


class Plans:
    """Any thread may `find`. One at a time may `add`."""

    def __init__(self) -> None:
        self._plans: list[Plan] = []
        self._clock = itertools.count(1)
        self._waiting = collections.Counter[int]()

    def find(self, kind: Hashable, flat: list[int]) -> tuple[Executable, Fit] | None:
        for plan in self._plans:
            if plan.kind == kind and (fit := plan.fit(flat)):
                plan.used = next(self._clock)
                return plan.executable, fit
        return None

    def is_due(self, call: Hashable) -> bool:
        """Count a call that no plan takes, and say whether to plan for it now."""
        if sum(plan.is_narrow for plan in self._plans) < AT_ONCE:
            return True
        if len(self._waiting) >= _MOST_WAITING:
            self._waiting.clear()
        self._waiting[name := hash(call)] += 1
        return self._waiting[name] >= REPEATS

    def add(self, plan: Plan) -> None:
        narrow, oldest = [other for other in self._plans if other.is_narrow], None
        if plan.is_narrow and len(narrow) >= MOST_NARROW:
            oldest = min(narrow, key=lambda other: other.used)
            self._waiting.clear()  # or shapes that take turns would each be planned at every turn
        self._plans = [plan, *(other for other in self._plans if other is not oldest)]

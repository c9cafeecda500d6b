"""The ways in which a layer's weights can be packed, and what a schedule loses by each.

Each shape has its own best candidate, and candidates pack a weight each in their own way. Left to themselves, the
programs of one model would hold its weights many times over.
"""

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from stridewise.engines import Native, Problem
from stridewise.engines.procedure import Operand
from stridewise.layout.symbolic import space_of, typical
from stridewise.linking import constants
from stridewise.linking.steps import Placed, Role, Step
from stridewise.planning.choice import Choice
from stridewise.planning.offers import Offer
from stridewise.planning.schedule import Planned, Schedule

SECOND_SHARE, SECOND_BYTES = 1 / 4, 1 << 20  # the budget: this share of the weights' size, and this much more
Name = Hashable  # of a constant. Equal names mean equal bytes, whichever program they come from
Ranking = Callable[[Problem], Iterable[Choice]]


@dataclass(frozen=True)
class Packing:
    name: Name
    size: int = field(compare=False)


def _with_choice(planned: Planned, choice: Choice) -> Planned:
    return Planned.of(planned.labels, planned.problem, choice, planned.step.inputs, planned.step.outputs)


def _packing(step: Step, weight: Placed, names: Mapping[Hashable, Name]) -> Packing:
    """What the step's launches read, of the weight itself and of what is prepared. It is named after the largest."""
    assert isinstance(step.procedure, Native)
    read = {buffer for launch in step.procedure.run for buffer in launch.buffers}
    known = {placed.storage: names[placed.storage] for placed in step.inputs if placed.storage.constant}
    made = constants.name_results(list(constants.jobs_of([step])), known)  # type: ignore[arg-type]
    found = [Packing(made[step, temp], temp.size) for temp in step.procedure.kept if temp in read]
    if Operand(step.inputs.index(weight)) in read:
        found.append(Packing(names[weight.storage], _size(weight)))
    largest = max(found, key=lambda packing: packing.size, default=Packing(None, 0))
    return Packing(largest.name, sum(packing.size for packing in found))


def _size(placed: Placed) -> int:
    return typical(placed.layout.numel) * placed.dtype.size


@dataclass
class Use:
    """A layer in one schedule."""

    schedule: Schedule
    index: int
    weight: Placed
    names: Mapping[Hashable, Name]
    seconds: float  # the estimate for the whole schedule
    ranked: Ranking

    @property
    def planned(self) -> Planned:
        return self.schedule.planned[self.index]

    @property
    def packing(self) -> Packing:
        return _packing(self.planned.step, self.weight, self.names)

    @functools.cached_property
    def options(self) -> dict[Packing, tuple[float, Planned]]:
        """For each packing, the share of the schedule's time that its best candidate loses, and that candidate."""
        first, usual = self.planned.choice, replace(self.planned, problem=typical(self.planned.problem))
        found: dict[Packing, tuple[float, Planned]] = {}
        for choice in self.ranked(usual.problem):
            if not found or not choice.candidate.general:
                other = _with_choice(usual, choice)
                if choice.seconds is not None and first.seconds is not None:
                    lost = choice.seconds - first.seconds
                else:
                    lost = choice.candidate.cost - first.candidate.cost
                found.setdefault(_packing(other.step, self.weight, self.names), (max(lost, 0) / self.seconds, other))
        return found

    def best(self, allowed: Sequence[Packing]) -> tuple[float, Planned]:
        """A use that can do with none of them keeps its own."""
        return next((option for key, option in self.options.items() if key in allowed), (1.0, self.planned))

    def keep_to(self, allowed: Sequence[Packing]) -> None:
        choice = self.best(allowed)[1].choice
        if choice.candidate is not self.planned.choice.candidate:
            self.schedule.planned[self.index] = _with_choice(self.planned, choice)


def loss(uses: Sequence[Use], *allowed: Packing) -> float:
    return sum(use.best(allowed)[0] for use in uses)


def is_native(offer: Offer) -> bool:
    return offer.builds() and isinstance(offer.candidate.procedure, Native)


def names_of(steps: Sequence[Step], weights: Sequence[Name]) -> dict[Hashable, Name]:
    """Of each constant storage, and of each `(step, temp)` that is prepared."""
    names: dict[Hashable, Name] = {}
    for placed in (placed for step in steps for placed in step.inputs):
        if placed.storage.role is Role.WEIGHT:
            names[placed.storage] = weights[placed.storage.index]
        elif placed.storage.role is Role.LITERAL:
            names[placed.storage] = repr(placed.storage.number), placed.dtype
    constants.name_results(list(constants.jobs_of(steps)), names)
    return names


def uses_in(
    schedule: Schedule, weights: Sequence[Name], ranked: Ranking, is_rare: bool = False
) -> Iterator[tuple[Hashable, Use]]:
    """Each with a name for its layer. A schedule that `is_rare` loses nothing by any packing."""
    names = names_of([planned.step for planned in schedule.planned], weights)
    each_call = {n: p for n, p in enumerate(schedule.planned) if not constants.is_constant(p.step)}
    seconds = 0 if is_rare else sum(p.choice.seconds or p.choice.candidate.cost for p in each_call.values())
    for index, planned in each_call.items():
        given = [placed for placed in planned.step.inputs[: planned.problem.arity] if placed.storage.constant]
        if given and isinstance(planned.step.procedure, Native) and typical(planned.problem.flops):
            weight = max(given, key=_size)
            if not space_of(weight):
                layer = names[weight.storage], weight.offset, weight.layout
                yield layer, Use(schedule, index, weight, names, seconds or math.inf, ranked)

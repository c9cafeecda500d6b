"""One packing of each layer's weights for all the shapes and batch sizes of a file.

Each shape has its own best candidate, and candidates pack a weight each in their own way. So a layer gets the packing
that costs the shapes least, in shares of their own times. It gets a second where that gains most for its bytes, until
the budget is spent.
"""

import functools
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from stridewise.engines import Native, Problem
from stridewise.engines.procedure import Operand
from stridewise.layout.symbolic import (
    space_of,
    typical,
)
from stridewise.linking import constants
from stridewise.linking.steps import Placed, Step
from stridewise.planning.choice import Choice
from stridewise.planning.schedule import Planned, Schedule
from stridewise.saved.export.packing import Name, names_of
from stridewise.saved.export.weights import Weight

SECOND_SHARE, SECOND_BYTES = 1 / 4, 1 << 20  # the budget: this share of the weights' size, and this much more
Ranking = Callable[[Problem], Iterable[Choice]]


@dataclass(frozen=True)
class _Packing:
    name: Name
    size: int = field(compare=False)


def _with_choice(planned: Planned, choice: Choice) -> Planned:
    return Planned.of(planned.labels, planned.problem, choice, planned.step.inputs, planned.step.outputs)


def _packing(step: Step, weight: Placed, names: Mapping[Hashable, Name]) -> _Packing:
    """What the step's launches read, of the weight itself and of what is prepared. It is named after the largest."""
    assert isinstance(step.procedure, Native)
    read = {buffer for launch in step.procedure.run for buffer in launch.buffers}
    known = {placed.storage: names[placed.storage] for placed in step.inputs if placed.storage.constant}
    made = constants.name_results(list(constants.jobs_of([step])), known)  # type: ignore[arg-type]
    found = [_Packing(made[step, temp], temp.size) for temp in step.procedure.kept if temp in read]
    if Operand(step.inputs.index(weight)) in read:
        found.append(_Packing(names[weight.storage], _size(weight)))
    largest = max(found, key=lambda packing: packing.size, default=_Packing(None, 0))
    return _Packing(largest.name, sum(packing.size for packing in found))


def _size(placed: Placed) -> int:
    return typical(placed.layout.numel) * placed.dtype.size


@dataclass
class _Use:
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

    @functools.cached_property
    def options(self) -> dict[_Packing, tuple[float, Planned]]:
        """For each packing, the share of the schedule's time that its best candidate loses, and that candidate."""
        first, usual = self.planned.choice, replace(self.planned, problem=typical(self.planned.problem))
        found: dict[_Packing, tuple[float, Planned]] = {}
        for choice in self.ranked(usual.problem):
            if not found or not choice.candidate.general:
                other = _with_choice(usual, choice)
                if choice.seconds is not None and first.seconds is not None:
                    lost = choice.seconds - first.seconds
                else:
                    lost = choice.candidate.cost - first.candidate.cost
                found.setdefault(_packing(other.step, self.weight, self.names), (max(lost, 0) / self.seconds, other))
        return found

    def best(self, allowed: Sequence[_Packing]) -> tuple[float, Planned]:
        """A use that can do with none of them keeps its own."""
        return next((option for key, option in self.options.items() if key in allowed), (1.0, self.planned))


def _loss(uses: Sequence[_Use], *allowed: _Packing) -> float:
    return sum(use.best(allowed)[0] for use in uses)


def share(schedules: Mapping[Schedule, Sequence[Weight | None]], ranked: Ranking, rare: Collection[Schedule]) -> None:
    """Change the candidates of the schedules, each of which comes with its weights. The `rare` have no say."""
    layers: dict[Hashable, list[_Use]] = {}
    for schedule, weights in schedules.items():
        names = names_of([planned.step for planned in schedule.planned], weights)
        each_call = {n: p for n, p in enumerate(schedule.planned) if not constants.is_constant(p.step)}
        seconds = sum(p.choice.seconds or p.choice.candidate.cost for p in each_call.values()) or math.inf
        seconds = math.inf if schedule in rare else seconds
        for index, planned in each_call.items():
            given = [placed for placed in planned.step.inputs[: planned.problem.arity] if placed.storage.constant]
            if given and typical(planned.problem.flops) and not space_of(max(given, key=_size)):
                weight = max(given, key=_size)
                layer: Hashable = names[weight.storage], weight.offset, weight.layout
                layers.setdefault(layer, []).append(_Use(schedule, index, weight, names, seconds, ranked))

    allowed, seconds_by_gain = {}, []
    for layer, uses in layers.items():
        if len({_packing(use.planned.step, use.weight, use.names) for use in uses}) > 1:
            packings = list(dict.fromkeys(packing for use in uses for packing in use.options))
            first = min(packings, key=functools.partial(_loss, uses))
            allowed[layer] = [first]
            gains = {other: _loss(uses, first) - _loss(uses, first, other) for other in packings}
            seconds_by_gain += [(gain / max(other.size, 1), layer, other) for other, gain in gains.items() if gain > 0]
    stored = {weight for weights in schedules.values() for weight in weights if weight}
    budget = SECOND_BYTES + SECOND_SHARE * sum(len(weight.data) for weight in stored)
    for _, layer, second in sorted(seconds_by_gain, key=lambda entry: -entry[0]):
        if len(allowed[layer]) == 1 and second.size <= budget:
            allowed[layer].append(second)
            budget -= second.size
    for layer, packings in allowed.items():
        for use in layers[layer]:
            if use.best(packings)[1].choice.candidate is not use.planned.choice.candidate:
                use.schedule.planned[use.index] = _with_choice(use.planned, use.best(packings)[1].choice)

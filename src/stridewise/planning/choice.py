"""The choice of a candidate for one problem: engines offer, the policy filters, heuristics or measurements rank."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from stridewise.engines import ATEN, Candidate, Problem
from stridewise.errors import NoPlanError
from stridewise.ir.graph import Node, Value
from stridewise.ir.ops import View
from stridewise.ir.ops.base import WANTED
from stridewise.ir.passes.parts import has_parts, parts_of
from stridewise.planning import cache, hardware
from stridewise.planning.filters import Filters, Settings
from stridewise.planning.offers import Offer, offers, roster
from stridewise.planning.policy import Policy, warn_of_misspellings
from stridewise.planning.record import Key, Record, Timing

SPREADING_NOTES = frozenset({"winograd", "fft"})  # a transform spreads rounding error over its tile


@dataclass(frozen=True)
class Choice:
    candidate: Candidate
    source: str  # "heuristic", "tuned" or "cache"
    declined: Mapping[str, str]  # why each engine that offers nothing usable does not
    split: bool = False  # ATen got a compound step only because nobody else took it whole: offer its parts instead
    contested: bool = False  # a compound step that stays whole only if it is faster than its parts
    seconds: float | None = None  # the measured time, if there is one

    @property
    def estimate(self) -> float:
        return math.inf if self.candidate.general else self.candidate.cost


def is_faster(whole: Choice, parts: Sequence[Choice]) -> bool:
    """By measured times if all have one, and else by estimates: the two do not compare with each other."""
    times = [part.seconds for part in parts if part.seconds is not None]
    if whole.seconds is not None and len(times) == len(parts):
        return whole.seconds < sum(times)
    total = sum(part.estimate for part in parts)
    return whole.estimate <= total


def _is_aten(offer: Offer) -> bool:
    return offer.candidate.engine == ATEN


class Measurer(Protocol):
    """What runs candidates for the planner."""

    def always_checks(self, device: str) -> bool:
        """Whether even an untuned choice is compared with the reference once."""

    def check(self, offer: Offer) -> None:
        """Compare one candidate with the reference, and reject it if they disagree."""

    def tune(self, problem: Problem, shortlist: Sequence[Offer], reserve: Iterator[Offer]) -> tuple[Timing, ...] | None:
        """The candidates that are right, from best to worst; None if nothing can be measured."""


class Planner:
    """Chooses under one policy. The errata and the cache's listing are read once."""

    def __init__(self, policy: Policy, settings: Settings, measurer: Measurer | None = None) -> None:
        """Without a measurer it has the stored choices and the heuristics."""
        self._policy, self._filters, self._roster = policy, Filters(policy, settings), roster()
        self._measurer = measurer
        self._cache = None if self._filters.deterministic else cache.current()
        if policy.exclude_engines or self._filters.errata:
            known = [engine.name for engine in self._roster.engines]
            warn_of_misspellings("Policy", "engine", policy.exclude_engines, known)
            blocked = [rule.engine for rule in self._filters.errata]
            warn_of_misspellings(f"errata file {policy.errata}", "engine", blocked, known)

    def __call__(self, problem: Problem) -> Choice:
        """The best candidate that the policy allows; `NoPlanError` lists every engine's reason if there is none."""
        return next(self.ranked(problem))

    def ranked(self, problem: Problem, wanted: Callable[[Offer], bool] = lambda _: True) -> Iterator[Choice]:
        """Every wanted candidate that the policy allows, the best first. Each is built as it is reached."""
        offered, declined = offers(problem, self._roster, self._policy.exclude_engines)
        dropped: dict[Offer, str] = {}
        exact = problem.anchor.exact if problem.device == "cpu" else "only the CPU's kernels mend what that spoils"
        spreading = SPREADING_NOTES.difference(self._policy.allow_notes)
        for offer in offered:
            if reason := self._filters.of_offer(problem, offer.candidate, offer.version):
                dropped[offer] = reason
            elif exact and not spreading.isdisjoint(offer.candidate.notes):
                dropped[offer] = f"it would spread rounding error over a tile, and {exact}"
        allowed = [offer for offer in offered if offer not in dropped]
        record, source = self._measurements(problem, allowed, dropped)
        found = False
        for offer, measured in self._by_precision(problem, self._order(allowed, record, dropped), allowed, record):
            if wanted(offer) and self._usable(offer, record, dropped):
                split = not found and not measured and _is_aten(offer) and self._may_split(problem)
                found = True
                reasons = declined | _reasons(offered, dropped)
                # An epilogue only ever saves a pass over memory, so it is the anchor that has to earn its place.
                contested = (has_parts(problem.anchor) or bool(problem.neighbours)) and self._may_split(problem)
                contested &= set(problem.neighbours).isdisjoint(WANTED)  # no trial shows what skipping tokens saves
                seconds = record.seconds(offer.identity) if record and measured else None
                yield Choice(offer.candidate, source if measured else "heuristic", reasons, split, contested, seconds)
        if not found:
            reasons = declined | _reasons([offer for offer in offered if wanted(offer)], dropped)
            lines = "".join(f"\n  {name}: {reason}" for name, reason in reasons.items())
            raise NoPlanError(f"no engine can run {problem}{lines}")

    def _order(
        self, allowed: list[Offer], record: Record | None, dropped: dict[Offer, str]
    ) -> list[tuple[Offer, bool]]:
        """Measured candidates by their place, then the rest by the heuristics; each with whether it was measured."""
        if record is None:
            return [(offer, False) for offer in allowed]
        places = record.places
        ordered = sorted(allowed, key=lambda offer: places.get(offer.identity, math.inf))
        best = next((offer for offer in ordered if self._fits(offer, record, dropped)), None)
        if best and _is_aten(best) and places.get(best.identity, 0) > 0 and not self._filters.tunes(best.problem):
            # Everything that beat ATen is ruled out. What was not measured is then a better bet than ATen.
            ordered.sort(key=lambda offer: offer.identity in places)
        return [(offer, offer.identity in places) for offer in ordered]

    def _by_precision(
        self, problem: Problem, ordered: list[tuple[Offer, bool]], allowed: list[Offer], record: Record | None
    ) -> list[tuple[Offer, bool]]:
        """The order again, where ATen or a stored choice is for another precision than the one that is asked for."""
        if self._filters.is_aten_too_inexact(problem):
            return sorted(ordered, key=lambda pair: _is_aten(pair[0]))
        if record is None and self._filters.is_aten_too_exact(problem):
            return sorted(ordered, key=lambda pair: pair[0].candidate.general and "tf32" not in pair[0].candidate.notes)
        if (
            record
            and allowed
            and "scaled_int16" in allowed[0].candidate.notes
            and not record.knows(allowed[0].identity)
        ):
            return sorted(ordered, key=lambda pair: pair[0] is not allowed[0])
        return ordered

    def _may_split(self, problem: Problem) -> bool:
        """The tensors between the parts count as workspace."""
        if not has_parts(problem.op):
            return False
        whole = Node.of(problem.op, [Value(x.shape, x.dtype, x.constant) for x in problem.inputs], ())
        made = [value for part in parts_of(whole) if not isinstance(part.op, View) for value in part.outputs]
        between = sum(value.numel * value.dtype.size for value in made if value not in whole.outputs)
        return bool(made) and self._filters.of_workspace(between) is None

    def _fits(self, offer: Offer, record: Record | None, dropped: dict[Offer, str]) -> bool:
        reason: str | None
        if record is not None and offer.identity in record.rejected:
            reason = f"the tuner rejected it: {record.rejected[offer.identity]}"
        else:
            reason = self._filters.of_workspace(offer.candidate.workspace_size) if offer.builds() else offer.fault
        if reason is not None:
            dropped[offer] = reason
        return reason is None

    def _usable(self, offer: Offer, record: Record | None, dropped: dict[Offer, str]) -> bool:
        if not self._fits(offer, record, dropped):
            return False
        measurer = self._measurer
        if offer.checked or _is_aten(offer) or not (measurer and measurer.always_checks(offer.problem.device)):
            return True
        measurer.check(offer)
        return self._fits(offer, record, dropped)

    def _measurements(
        self, problem: Problem, allowed: list[Offer], dropped: dict[Offer, str]
    ) -> tuple[Record | None, str]:
        """What is known about the candidates' speed, and from where. It is measured now if that is asked for."""
        if self._cache is None or self._filters.is_deterministic(problem):
            return None, "heuristic"
        record = self._cache.get(problem)
        if not hardware.is_here(problem.target):
            return record, "cache"
        if not self._filters.tunes(problem):
            if record is None and self._cache.has_foreign(problem):
                cache.store.warn("has tuned plans that were measured on other hardware, and are not used")
            return record, "cache"
        if all(spec.constant for spec in problem.inputs):  # it runs once, ahead of the calls
            return record, "cache"

        def fits(offer: Offer) -> bool:
            return self._fits(offer, record, dropped)

        queue = _queue([offer for offer in allowed if not _is_aten(offer)], record, fits)
        shortlist = list(itertools.islice(queue, self._policy.benchmark_limit or None))
        if shortlist or not self._may_split(problem):
            shortlist += filter(fits, filter(_is_aten, allowed))
        if not shortlist or _covers(record, shortlist) or self._measurer is None:
            return record, "cache"
        ranking = self._measurer.tune(problem, shortlist, queue)
        if ranking is None:
            return record, "cache"
        rejected = {offer.identity: offer.fault for offer in allowed if offer.fault is not None and offer.checked}
        others = frozenset(offer.identity for offer in allowed if offer not in dropped)
        record = Record(Key.of(problem), str(problem), ranking, rejected, others).over(record)
        self._cache.put(record)
        return record, "tuned"


def _queue(allowed: Sequence[Offer], record: Record | None, fits: Callable[[Offer], bool]) -> Iterator[Offer]:
    """The order of measuring: an earlier winner, each engine's best by its own estimate, then the rest."""
    places = record.places if record else {}
    earlier = sorted((offer for offer in allowed if offer.identity in places), key=lambda offer: places[offer.identity])
    first = {offer.candidate.engine: offer for offer in itertools.islice(filter(fits, earlier), 1)}
    yield from first.values()
    for offer in allowed:
        if offer.candidate.engine not in first and fits(offer):
            first[offer.candidate.engine] = offer
            yield offer
    yield from (offer for offer in allowed if offer not in first.values() and fits(offer))


def _covers(record: Record | None, shortlist: Sequence[Offer]) -> bool:
    """Whether a record was made with all of these to choose from, and has a time for one besides ATen."""
    if record is None or not all(record.knows(offer.identity) for offer in shortlist):
        return False
    rivals = [offer for offer in shortlist if not _is_aten(offer)] or shortlist
    return any(offer.identity in record.places for offer in rivals)


def _reasons(offered: Sequence[Offer], dropped: Mapping[Offer, str]) -> dict[str, str]:
    """For each engine that has lost all its candidates, why it lost its best."""
    if not dropped:
        return {}
    left = {offer.candidate.engine for offer in offered if offer not in dropped}
    return {offer.candidate.engine: dropped[offer] for offer in reversed(offered) if offer.candidate.engine not in left}

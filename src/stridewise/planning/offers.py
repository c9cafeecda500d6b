"""What the engines offer for a problem, in the heuristics' order."""

import functools
import json
import operator
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from stridewise import __version__
from stridewise.engines import ATEN, Call, Candidate, Declined, Engine, Host, Native, Problem, registered
from stridewise.engines.cpu.builder import CpuEngine
from stridewise.errors import StridewiseWarning
from stridewise.planning import names


class Identity(NamedTuple):
    """What names a candidate in another process."""

    engine: str
    version: str
    knobs: str  # canonical JSON

    @staticmethod
    def of(engine: str, version: str, knobs: Mapping[str, Any]) -> "Identity":
        return Identity(engine, version, json.dumps(dict(knobs), sort_keys=True))

    def __str__(self) -> str:
        return " ".join([self.engine, *(f"{name}={value}" for name, value in json.loads(self.knobs).items())])


def report_fault(engine: str, problem: Problem, fault: str) -> None:
    warnings.warn(f"engine {engine} is not used for {problem}: {fault}", StridewiseWarning, stacklevel=2)


def _is_ours(engine: Engine) -> bool:
    return type(engine).__module__.startswith("stridewise.")


@dataclass(eq=False)
class Offer:
    """A candidate, and what has been learnt about it in this process."""

    problem: Problem
    candidate: Candidate
    source: Engine
    fault: str | None = None  # why it cannot be built, or cannot be trusted
    checked: bool = False  # has its output been compared with the reference?

    @property
    def ours(self) -> bool:
        return _is_ours(self.source)

    @property
    def version(self) -> str:
        """What errata match: the engine's own version, or else the package's."""
        return str(getattr(self.source, "version", __version__))

    @functools.cached_property
    def identity(self) -> Identity:
        return self._identity(self.candidate.knobs)

    def _identity(self, knobs: Mapping[str, Any]) -> Identity:
        """A knob at its default is left out, as it is in what was stored before the engine had that knob."""
        defaults = getattr(self.source, "knob_defaults", {}).items()
        telling = {name: value for name, value in knobs.items() if (name, value) not in defaults}
        return Identity.of(self.candidate.engine, names.engine_version(self.source), telling)

    def is_named(self, engine: str, knobs: Mapping[str, Any]) -> bool:
        return engine == self.candidate.engine and self._identity(knobs) == self.identity

    def reject(self, fault: str) -> None:
        self.fault = fault
        report_fault(str(self.identity), self.problem, fault)

    def builds(self) -> bool:
        """Build it, once. A bug in one of our engines is raised; a third party's is a warning."""
        if self.fault is None:
            try:
                if not isinstance(self.candidate.procedure, Native | Host | Call):
                    raise TypeError(f"build must return a Host or a Call, not {self.candidate.procedure!r}")
            except Declined as reason:
                self.fault = str(reason)
            except Exception as error:
                if self.ours:
                    raise
                self.reject(f"building it raised {error!r}")
        return self.fault is None


@dataclass(frozen=True, eq=False)
class Roster:
    """The engines at one moment. It is compared by identity, so an engine need not be hashable."""

    engines: tuple[Engine, ...]


_latest = Roster(())


def roster() -> Roster:
    global _latest
    engines, latest = registered(), _latest
    if len(engines) != len(latest.engines) or not all(map(operator.is_, engines, latest.engines)):
        _latest = latest = Roster(engines)
    return latest


def _ask(engine: Engine, problem: Problem) -> list[Offer]:
    ours = _is_ours(engine)
    if getattr(problem.anchor, "zero_point", False) and not getattr(engine, "takes_zero_point", False):
        raise Declined("it does not declare `takes_zero_point`")  # it would read the zero point as a bias
    for name in problem.neighbours:
        if name not in getattr(engine, "takes_neighbours", ()):
            raise Declined(f"it takes no {name}")
    try:
        found = [Offer(problem, candidate, engine) for candidate in engine.offer(problem)]
        for offer in found:
            candidate = offer.candidate
            candidate.engine, candidate.notes = engine.name, frozenset(candidate.notes)
            candidate.cost = float(candidate.cost)
            if not ours:  # knobs must be plain values, or nothing can be stored
                hash((offer.identity, *candidate.knobs.values()))
    except Exception as error:
        if ours or isinstance(error, Declined):
            raise
        report_fault(engine.name, problem, f"its offer raised {error!r}")
        raise Declined(f"its offer raised {error!r}") from error
    if not found:
        raise Declined("it offers nothing")
    return found


def _rank(offer: Offer) -> tuple[bool, float, bool, str]:
    """A tie goes to ATen, then by the engines' names, so that a plan does not follow the order of their files."""
    candidate = offer.candidate
    return candidate.general, candidate.cost, candidate.engine != ATEN, candidate.engine


@functools.lru_cache(maxsize=512)
def offers(problem: Problem, engines: Roster, excluded: tuple[str, ...]) -> tuple[list[Offer], dict[str, str]]:
    """Every candidate, and the reason of each engine that has none. An excluded engine is not even asked."""
    found, declined = [], {}
    device, anchor = problem.device.partition(":")[0], problem.anchor
    for engine in engines.engines:
        # A target is planned for even where this process could run no kernel itself.
        serves = device in engine.devices or (problem.target is not None and isinstance(engine, CpuEngine))
        if isinstance(anchor, tuple(engine.ops)) and serves:
            try:
                if engine.name in excluded:
                    raise Declined("the policy excludes this engine")
                found += _ask(engine, problem)
            except Declined as reason:
                declined[engine.name] = str(reason)
    found.sort(key=_rank)
    return found, declined

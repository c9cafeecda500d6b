"""Checks the candidates for a problem, then races those that are right."""

import itertools
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import torch

from stridewise import debug
from stridewise.codegen.loader import llvm_lock
from stridewise.engines import ATEN, Declined, Native, Problem
from stridewise.errors import AllocationError, StridewiseWarning, UnsupportedError
from stridewise.planning.offers import Offer
from stridewise.planning.record import Timing
from stridewise.runtime import Program
from stridewise.tuning.trial import Trial, can_try, plain_torch

_MIN_ROUNDS, _MAX_ROUNDS, _SECONDS = 5, 41, 0.35
_KEEP_WITHIN = {2: 2.0, 4: 1.3, 9: 1.12}  # after this many rounds: how much slower than the best a candidate may be
_HOPELESS_RATIO, _HOPELESS_SECONDS = 5, 0.05  # a first run this slow is more than warming up
_NEAR_TIE = 1.02

_measured = 0
T = TypeVar("T")


def measured_count() -> int:
    """How many candidates this process has timed."""
    return _measured


@dataclass(eq=False)
class _Runner:
    offer: Offer
    program: Program
    first: float  # the seconds of the run that was checked
    samples: list[float] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        """The lower quartile: other work on the machine only ever adds time."""
        return sorted(self.samples)[len(self.samples) // 4] if self.samples else self.first


def _attempt(offer: Offer, action: Callable[[], T]) -> T | None:
    """None if the candidate fails. Lack of memory is not held against it, and a bug of ours is raised."""
    try:
        return action()
    except (AllocationError, torch.OutOfMemoryError):
        return None
    except Declined as reason:
        offer.fault = str(reason)
    except Exception as error:
        # ATen, cuDNN and a GPU's driver refuse work with a RuntimeError, which only rules the candidate out.
        if offer.ours and (isinstance(offer.candidate.procedure, Native) or not isinstance(error, RuntimeError)):
            raise
        offer.reject(f"it raised {error!r}")
    return None


def _admit(trial: Trial, offer: Offer) -> _Runner | None:
    def check() -> tuple[Program, str | None, float]:
        program = trial.link(offer.candidate)
        return program, *trial.check(offer.candidate, program)

    outcome = _attempt(offer, check)
    offer.checked = outcome is not None or offer.fault is not None
    if outcome is None:
        return None
    program, fault, seconds = outcome
    if fault is not None and offer.candidate.engine != ATEN:  # ATen's own rounding is what the user has today
        offer.reject(fault)
        return None
    return _Runner(offer, program, seconds)


def _race(trial: Trial, runners: list[_Runner]) -> list[_Runner]:
    """The runners from best to worst. They take turns, so that a slow spell of the machine falls on all alike."""
    cutoff = max(_HOPELESS_RATIO * min(runner.first for runner in runners), _HOPELESS_SECONDS)
    losers = sorted((runner for runner in runners if runner.first > cutoff), key=lambda runner: runner.first)
    runners = [runner for runner in runners if runner not in losers]
    deadline = time.perf_counter() + _SECONDS
    for rounds in range(1, _MAX_ROUNDS + 1):
        start = rounds % len(runners)
        for runner in runners[start:] + runners[:start]:
            seconds = _attempt(runner.offer, lambda: trial.seconds(runner.program))  # noqa: B023 (called at once)
            if seconds is None:
                runners.remove(runner)
            else:
                runner.samples.append(seconds)
        if runners and rounds in _KEEP_WITHIN:
            cutoff = _KEEP_WITHIN[rounds] * min(runner.seconds for runner in runners)
            losers[:0] = sorted((r for r in runners if r.seconds > cutoff), key=lambda runner: runner.seconds)
            runners = [runner for runner in runners if runner.seconds <= cutoff]
        if len(runners) < 2 or (rounds >= _MIN_ROUNDS and time.perf_counter() > deadline):
            break
    return _best_first(runners) + losers


def _best_first(runners: list[_Runner]) -> list[_Runner]:
    """By time, except that a near tie goes to the least workspace. A tie never goes to something slower than ATen."""
    ranked = sorted(runners, key=lambda runner: runner.seconds)
    ties = []
    for runner in ranked:
        if runner.offer.candidate.engine == ATEN or runner.seconds > _NEAR_TIE * ranked[0].seconds:
            break
        ties.append(runner)
    return sorted(ties, key=lambda runner: runner.offer.candidate.workspace_size) + ranked[len(ties) :]


def _prepare(problem: Problem) -> Trial | None:
    if not can_try(problem):
        return None
    try:
        return Trial(problem)
    except UnsupportedError:  # an operator with no reference
        return None
    except RuntimeError as error:  # out of memory, or a dtype that ATen lacks
        message = f"{problem} is neither checked nor tuned, as its reference cannot be computed: {error}"
        warnings.warn(message, StridewiseWarning, stacklevel=2)
        return None


def check(offer: Offer) -> None:
    """Compare one candidate with the reference, and reject it if they disagree."""
    with plain_torch(offer.problem.device):
        trial = _prepare(offer.problem)
        if trial is not None:
            _admit(trial, offer)
    offer.checked = True


def tune(problem: Problem, shortlist: Sequence[Offer], reserve: Iterator[Offer]) -> tuple[Timing, ...] | None:
    """The candidates that are right, from best to worst; None if nothing can be measured. The others get a `fault`.

    If only ATen is left of the shortlist, the reserve is tried until one passes.
    """
    global _measured
    with llvm_lock, plain_torch(problem.device):  # two threads that tune at once would spoil each other's timings
        trial = _prepare(problem)
        if trial is None:
            return None
        runners = [runner for offer in shortlist if (runner := _admit(trial, offer))]
        if all(runner.offer.candidate.engine == ATEN for runner in runners):
            runners += itertools.islice(filter(None, (_admit(trial, offer) for offer in reserve)), 1)
        _measured += len(runners)
        ranked = _race(trial, runners) if runners else []
    ranking = tuple(Timing(runner.offer.identity, round(1e3 * runner.seconds, 6)) for runner in ranked)
    debug.show(debug.TIMINGS, lambda: "".join([f"tuned {problem}", *(f"\n{ms:9.3f} ms  {who}" for who, ms in ranking)]))
    return ranking

"""Collects what runs during one call of a compiled model: our steps, ATen's fallbacks, and uncaptured work."""

import contextlib
import contextvars
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from stridewise.compat.capture import CallWatcher
from stridewise.engines import ATEN, Problem
from stridewise.errors import NoPlanError
from stridewise.layout.reals import Real
from stridewise.layout.sizes import real_of
from stridewise.layout.symbolic import substituted
from stridewise.linking.constants import is_constant
from stridewise.linking.steps import Step
from stridewise.pytorch.reporting.bookkeeping import draws_random_numbers, is_bookkeeping
from stridewise.pytorch.reporting.report import Report, StepReport
from stridewise.runtime import Fit
from stridewise.tuning.executable import Executable

RUNS = 7
_UNCAPTURED = "torch.compile did not capture it (a graph break, a module it cannot trace, or its recompile limit)"
_current: contextvars.ContextVar["Recorder | None"] = contextvars.ContextVar("stridewise_recorder", default=None)
current = _current.get


def _at(problem: Problem, value: Callable[[Any], int]) -> Problem:
    return substituted(problem, lambda size: real_of(value(size.bits)) if isinstance(size, Real) else value(size))


class Recorder:
    """With `timed` it fills `report`; with `strict`, uncaptured work raises."""

    def __init__(self, timed: bool, strict: bool) -> None:
        self.timed, self._strict = timed, strict
        self.report, self._backward = Report(), False

    @contextlib.contextmanager
    def recording(self, backward: bool = False) -> Iterator[None]:
        """In a `backward` pass autograd itself adds up the gradients of several graphs, which is no fault."""
        self._backward = backward
        token = _current.set(self)
        try:
            with CallWatcher(self._uncaptured):
                yield
        finally:
            _current.reset(token)

    def _uncaptured(self, target: Any, run: Callable[[], Any]) -> Any:
        if self._backward:
            return self.add_call(target, run, "autograd runs it outside the captured graphs", captured=False)
        if self._strict and not is_bookkeeping(target):
            raise NoPlanError(f"{target} would run on ATen, but the policy has fallback=False: {_UNCAPTURED}")
        return self.add_call(target, run, _UNCAPTURED, captured=False)

    def add_call(
        self, target: Any, run: Callable[[], Any], reason: str, captured: bool = True, engine: str = ATEN
    ) -> Any:
        """Run and note a call outside the regions."""
        started = time.perf_counter()
        result = run()
        if draws_random_numbers(target) or not is_bookkeeping(target):
            spent = 1e3 * (time.perf_counter() - started)
            self.report.steps.append(StepReport([str(target)], engine, spent, reason=reason, captured=captured))
        return result

    def add_region(self, executable: Executable, fit: Fit, runs: Sequence[dict[Step, float]]) -> None:
        self.report.regions += 1
        self.report.arena_bytes = max(self.report.arena_bytes, fit.workspace_size)
        space, given = executable.space, fit.given or ()
        self.report.open_sizes |= dict(zip(space.names, given, strict=True)) if space else {}
        for planned in executable.planned:
            if not is_constant(planned.step):
                spent = statistics.median(seconds.get(planned.step, 0.0) for seconds in runs)
                step = StepReport(**planned.described(), milliseconds=1e3 * spent)
                if space:  # the rates are this call's
                    done = replace(planned, problem=_at(planned.problem, space.values(given))).described()
                    step.flops, step.bytes = done["flops"], done["bytes"]
                self.report.steps.append(step)

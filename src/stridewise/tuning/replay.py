"""A plan's choices as plain JSON, and the same plan made again from them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from stridewise.engines import Problem
from stridewise.errors import ArgumentTypeError, NoPlanError
from stridewise.ir.graph import Graph
from stridewise.ir.ops.base import NEIGHBOURS
from stridewise.ir.passes.parts import has_parts
from stridewise.planning import documents
from stridewise.planning.choice import SPREADING_NOTES, Choice
from stridewise.planning.offers import Identity, Offer
from stridewise.planning.policy import Policy
from stridewise.planning.schedule import Planned
from stridewise.tuning.executable import Executable
from stridewise.tuning.planner import planner_for

FORMAT_VERSION = 1


class _Step(NamedTuple):
    operation: str
    fused: bool
    identity: Identity
    neighbours: tuple[str, ...]

    def is_for(self, problem: Problem) -> bool:
        return (self.operation, self.fused, *self.neighbours) == (
            problem.anchor.kind,
            problem.fused,
            *problem.neighbours,
        )

    def names(self, offer: Offer) -> bool:
        return offer.is_named(self.identity.engine, json.loads(self.identity.knobs))


def config_of(planned: Sequence[Planned]) -> dict[str, Any]:
    steps = [
        {
            "operation": step.problem.anchor.kind,
            "fused": step.problem.fused,
            "engine": step.choice.candidate.engine,
            "knobs": dict(step.choice.candidate.knobs),
        }
        | dict.fromkeys(step.problem.neighbours, True)
        for step in planned
    ]
    return json.loads(json.dumps({"version": FORMAT_VERSION, "steps": steps}))


def _steps(config: Any) -> list[_Step]:
    try:
        text = (
            config if isinstance(config, str) else json.dumps(dict(config) if isinstance(config, Mapping) else config)
        )
    except (TypeError, ValueError) as error:
        raise ArgumentTypeError(f"config must be a plan's config, which is plain JSON: {error}") from None
    document = documents.parse(text.encode(), "config")
    document.expect_version(FORMAT_VERSION)
    return [
        _Step(
            step.required("operation", str),
            step.required("fused", bool),
            Identity.of(step.required("engine", str), "", step.required("knobs", dict)),
            tuple(name for name in NEIGHBOURS if step.optional(name, bool)),
        )
        for step in document.objects("steps")
    ]


class _Replayer:
    """A chooser that gives the config's steps in turn. The policy still applies to each."""

    def __init__(self, steps: Sequence[_Step], policy: Policy) -> None:
        policy = replace(policy, allow_notes=(*policy.allow_notes, *SPREADING_NOTES))  # to name a step is to allow it
        self.left, self._planner = list(steps), planner_for(policy, on_tune=lambda _: False)
        self._failure: NoPlanError | None = None

    def __call__(self, problem: Problem) -> Choice:
        if self._failure is not None:  # the schedule answers a failure by asking again, with the step split
            raise self._failure
        if has_parts(problem.op) and self.left and not self.left[0].is_for(problem):
            # It was split when the config was made, or the config is older than this fusion.
            raise NoPlanError(f"the config does not run {problem} whole")
        try:
            return self._next(problem)
        except NoPlanError as error:
            self._failure = error
            raise

    def _next(self, problem: Problem) -> Choice:
        step = self.left.pop(0) if self.left else None
        if step is None or not step.is_for(problem):
            raise NoPlanError(f"the config is for another graph: it has no step for {problem}")
        try:
            choice = next(self._planner.ranked(problem, step.names))
        except NoPlanError as error:
            reasons = [
                line.strip() for line in str(error).splitlines() if line.startswith(f"  {step.identity.engine}:")
            ]
            reason = reasons[0] if reasons else "no engine offers that for this problem"
            raise NoPlanError(f"the config asks for {step.identity} on {problem}, but {reason}") from None
        return Choice(choice.candidate, "cache", choice.declined)


def replay(graph: Graph, policy: Policy, config: Any) -> Executable:
    """The plan that a config describes. Nothing is measured."""
    chooser = _Replayer(_steps(config), policy)
    executable = Executable(graph, policy, chooser)
    if chooser.left:
        raise NoPlanError(f"the config is for another graph: this one has no place for its {chooser.left[0].operation}")
    return executable

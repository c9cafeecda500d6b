"""The check of every engine that accepts a problem against every other."""

import itertools
import random
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from unittest import mock

from stridewise.engines import Problem
from stridewise.planning.choice import Choice
from stridewise.planning.policy import Policy
from stridewise.testing.case import Case, Fault, NotApplicable, Run
from stridewise.tuning.executable import Executable
from stridewise.tuning.planner import planner_for


def _rivals(problem: Problem, policy: Policy, seed: int) -> list[Choice]:
    """Each engine's first candidate, ATen's too, and a seeded second one, so that over many cases all knobs turn."""
    engines: dict[str, list[Choice]] = {}
    for choice in planner_for(replace(policy, fallback=True, tune=False)).ranked(problem):
        engines.setdefault(choice.candidate.engine, []).append(choice)
    chance = random.Random(seed)
    return [choice for first, *rest in engines.values() for choice in (first, *chance.sample(rest, bool(rest)))]


def _replanned(case: Case, choose: Callable[[Problem, Policy], Choice]) -> Run:
    """Call the operator, with each plan that it runs replaced by one made of `choose`'s choices."""
    run = Executable.run

    def substitute(executable: Executable, *args: Any, **kwargs: Any) -> Any:
        policy = executable.policy
        if executable.space is None:  # a call of open sizes has been fitted to its plan
            executable = Executable(executable.graph, policy, lambda problem: choose(problem, policy))
        return run(executable, *args, **kwargs)

    with mock.patch.object(Executable, "run", substitute):
        return case.run(case.info.op)


def engines(case: Case) -> None:
    """In round n every step runs on its n-th rival. Each round must match the reference, and every other round."""
    case.results()
    rivals: dict[tuple[Problem, Policy], list[Choice]] = {}
    used: dict[str, None] = {}
    rounds: list[tuple[str, list[Any]]] = []

    def choose(problem: Problem, policy: Policy) -> Choice:
        if (problem, policy) not in rivals:
            rivals[problem, policy] = _rivals(problem, policy, hash((case.seed, case.index, len(case.layout))))
        choices = rivals[problem, policy]
        choice = choices[len(rounds) % len(choices)]
        used[f"{choice.candidate.engine} {dict(choice.candidate.knobs) or ''}".strip()] = None
        return choice

    while len(rounds) < max(map(len, rivals.values()), default=1):
        used.clear()
        run, name = _replanned(case, choose), ", ".join(used)
        if not rivals and run.error is None:
            raise NotApplicable("it runs no plan of stridewise's")
        try:
            case.require_values(case.results(run))
        except Fault as fault:
            raise Fault(f"on {name}: {fault}") from fault
        rounds.append((name, run.results))
    for (first, results), (second, others) in itertools.combinations(rounds, 2):
        try:
            case.require_values(results, against=others)
        except Fault as fault:
            raise Fault(f"{first} and {second} disagree: {fault}") from fault

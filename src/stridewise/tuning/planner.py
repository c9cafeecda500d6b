"""The planner as torch's users get it: under torch's switches, and with ATen as the reference of its measurements."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from stridewise.codegen.permission import was_denied
from stridewise.engines import Candidate, Problem
from stridewise.planning.choice import Choice, Planner
from stridewise.planning.filters import Settings
from stridewise.planning.offers import Offer
from stridewise.planning.policy import Policy
from stridewise.planning.record import Timing
from stridewise.planning.switches import of_cpu
from stridewise.tuning import tuner


def settings() -> Settings:
    """torch's switches. They are read at every call."""
    general = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled(), of_cpu()
    if not torch.cuda.is_initialized():  # the other switches are slow to read, and concern only a GPU
        return Settings(*general, False, False, kernels_denied=was_denied())
    cudnn: Any = torch.backends.cudnn
    tf32 = cudnn.conv.fp32_precision == "tf32", torch.backends.cuda.matmul.fp32_precision == "tf32"
    return Settings(*general, *tf32, cudnn.enabled, cudnn.deterministic, cudnn.benchmark, was_denied())


def always_checked(device: str) -> bool:
    """A GPU's drivers and libraries are beyond our tests, so even an untuned choice is checked once."""
    return device != "cpu" and torch.cuda.is_available()


@dataclass(frozen=True)
class _AgainstAten:
    on_tune: Callable[[Problem], bool]

    def always_checks(self, device: str) -> bool:
        return always_checked(device)

    def check(self, offer: Offer) -> None:
        tuner.check(offer)

    def tune(self, problem: Problem, shortlist: Sequence[Offer], reserve: Iterator[Offer]) -> tuple[Timing, ...] | None:
        return tuner.tune(problem, shortlist, reserve) if self.on_tune(problem) else None


def planner_for(
    policy: Policy, on_tune: Callable[[Problem], bool] = lambda _: True, fixed: Settings | None = None
) -> Planner:
    """`on_tune` is told of each problem that is about to be measured, and may say no."""
    return Planner(policy, fixed or settings(), _AgainstAten(on_tune))


def choose(problem: Problem, policy: Policy) -> Choice:
    """The choice for a single problem."""
    return planner_for(policy)(problem)


def candidates(problem: Problem, policy: Policy) -> list[Candidate]:
    """All that pass the policy, the best first."""
    return [choice.candidate for choice in planner_for(policy).ranked(problem)]

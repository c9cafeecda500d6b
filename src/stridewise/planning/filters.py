"""What a policy forbids, given the process's settings and the errata file as it is now."""

from typing import NamedTuple

from stridewise.engines import ATEN, Candidate, Problem
from stridewise.ir.ops import Convolution, Linear
from stridewise.ir.types import DType
from stridewise.native.arena import aligned
from stridewise.planning import errata
from stridewise.planning.policy import OFF_BY_DEFAULT, Policy
from stridewise.planning.switches import Switches


class Settings(NamedTuple):
    """The process-wide state that a plan depends on. The defaults are those of a process without torch."""

    threads: int
    deterministic: bool = False
    cpu_switches: Switches = Switches()
    tf32_convolutions: bool = False
    tf32_products: bool = False
    cudnn_enabled: bool = True
    cudnn_deterministic: bool = False
    cudnn_benchmark: bool = False
    kernels_denied: bool = False  # the process has given up the right to load code, so old plans cannot pack again


def _high(policy: Policy, switches: Switches) -> Switches:
    if policy.float32_precision is None:
        return Switches() if policy.allow_tf32 is False else switches
    return Switches(*[policy.float32_precision == "high"] * 2)


def high_on_cpu(policy: Policy, settings: Settings) -> Switches:
    """What may be as inexact as TF32 there."""
    return _high(policy, settings.cpu_switches)


def _is_on(switches: Switches, problem: Problem) -> bool:
    """As in eager, one switch is for convolutions and one for other products."""
    return switches.convolutions if isinstance(problem.anchor, Convolution) else switches.products


class Filters:
    """Each method gives the reason why a candidate is dropped, or None if it passes."""

    def __init__(self, policy: Policy, settings: Settings) -> None:
        self._policy, self._settings = policy, settings
        self.deterministic = self._settings.deterministic if policy.deterministic is None else policy.deterministic
        self.errata = () if policy.errata is None else errata.load(policy.errata)
        notes = {note: f"the note {note} is off unless allow_notes has it" for note in OFF_BY_DEFAULT}
        self._notes = {note: reason for note, reason in notes.items() if note not in policy.allow_notes}
        self._notes |= {note: f"the policy excludes the note {note}" for note in policy.exclude_notes}

    def _follows_cudnn(self, problem: Problem) -> bool:
        """As in eager, `torch.backends.cudnn` speaks for the convolutions on a GPU and for nothing else."""
        return problem.device != "cpu" and isinstance(problem.anchor, Convolution)

    def is_deterministic(self, problem: Problem) -> bool:
        """Whether every run must give the same bits, so that no measurement may have a say."""
        switch = self._policy.deterministic is None and self._settings.cudnn_deterministic
        return self.deterministic or (switch and self._follows_cudnn(problem))

    def tunes(self, problem: Problem) -> bool:
        now = self._settings
        return self._policy.tune or (now.cudnn_benchmark and now.cudnn_enabled and self._follows_cudnn(problem))

    def _switches(self, problem: Problem) -> Switches:
        now = self._settings
        return now.cpu_switches if problem.device == "cpu" else Switches(now.tf32_convolutions, now.tf32_products)

    def _is_high(self, problem: Problem) -> bool:
        return _is_on(_high(self._policy, self._switches(problem)), problem)

    def is_aten_too_inexact(self, problem: Problem) -> bool:
        """ATen follows only the switches, which are the whole process's and so not ours to flip."""
        is_product = isinstance(problem.anchor, Convolution | Linear) and problem.inputs[0].dtype is DType.float32
        return is_product and _is_on(self._switches(problem), problem) and not self._allows_tf32(problem)

    def is_aten_too_exact(self, problem: Problem) -> bool:
        return self._allows_tf32(problem) and not _is_on(self._switches(problem), problem)

    def _allows_tf32(self, problem: Problem) -> bool:
        return self._is_high(problem) if self._policy.allow_tf32 is None else self._policy.allow_tf32

    def of_offer(self, problem: Problem, candidate: Candidate, version: str) -> str | None:
        """Everything that can be told without building the candidate."""
        if candidate.engine == ATEN and not self._policy.fallback:
            return "the policy has fallback=False"
        if candidate.engine == "cudnn" and not self._settings.cudnn_enabled:
            return "torch.backends.cudnn.enabled is off"
        if "nondeterministic" in candidate.notes and self.is_deterministic(problem):
            return "it is nondeterministic, and deterministic results are asked for"
        for note, reason in self._notes.items():
            if note in candidate.notes:
                return reason
        if "tf32" in candidate.notes and not self._allows_tf32(problem):
            return "it uses tf32, and allow_tf32 is off"
        if "scaled_int16" in candidate.notes and not self._is_high(problem):
            return 'it rounds to 16 bits, and float32_precision is not "high"'
        for rule in self.errata:
            if rule.blocks(problem, candidate, version):
                return f"errata rule {rule.rule_id} blocks it"
        return None

    def of_workspace(self, size: int) -> str | None:
        limit = self._policy.workspace_limit
        if limit is not None and aligned(size) > limit:
            return f"it needs a workspace of {aligned(size)} bytes, and workspace_limit is {limit}"
        return None

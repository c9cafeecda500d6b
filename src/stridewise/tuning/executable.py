"""A planned graph that can be called, with the plan that it turns to when memory is short."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from stridewise import debug
from stridewise.codegen import Target
from stridewise.codegen.loader import llvm_lock
from stridewise.compat.tensors import is_profiling
from stridewise.engines import Native, Problem
from stridewise.errors import UnsupportedError
from stridewise.ir.graph import Graph
from stridewise.layout.space import Space
from stridewise.layout.symbolic import Size, holds
from stridewise.linking.constants import is_constant
from stridewise.linking.stages import in_stages
from stridewise.linking.steps import Step
from stridewise.native.arena import ALIGNMENT
from stridewise.planning import hardware
from stridewise.planning.filters import high_on_cpu
from stridewise.planning.packings import is_native
from stridewise.planning.policy import Policy
from stridewise.planning.schedule import Chooser, Schedule
from stridewise.runtime import Fit, Program, WeightSet, WorkspaceError
from stridewise.tuning import progress
from stridewise.tuning.planner import planner_for, settings
from stridewise.tuning.reuse import reuse_packings


def _schedule(graph: Graph, policy: Policy, threads: int, target: Target | None) -> Schedule:
    if not (policy.tune and progress.is_watched()):
        return Schedule(graph, planner_for(policy), threads, target)
    pending: set[Problem] = set()

    def count(problem: Problem) -> bool:
        pending.add(problem)
        return False

    schedule = Schedule(graph, planner_for(policy, count), threads, target)
    if not pending:
        return schedule
    with progress.bar(len(pending)) as begin:

        def show(problem: Problem) -> bool:
            begin(str(problem))
            return True

        return Schedule(graph, planner_for(policy, show), threads, target)


class Executable:
    """A fused graph, planned under a policy and the current `settings()`."""

    def __init__(
        self,
        graph: Graph,
        policy: Policy,
        chooser: Chooser | None = None,
        target: Target | None = None,
        *,
        weights: WeightSet | None = None,
        sizes: tuple[Space | None, Sequence[Size]] = (None, ()),
    ) -> None:
        """A plan for a `target` other than this processor's can be looked at, and not run.

        It reuses the packings that `weights` have. `sizes` are the graph's space, and what each `Fit` is to report.
        """
        self.space, self._reported = sizes
        self.graph, self.policy, self.target, self.settings = graph, policy, target, settings()
        threads = self.settings.threads
        self._schedule = (
            Schedule(graph, chooser, threads, target) if chooser else _schedule(graph, policy, threads, target)
        )
        if weights and graph.device == "cpu":
            ranked = functools.partial(planner_for(replace(policy, tune=False)).ranked, wanted=is_native)
            reuse_packings(self._schedule, weights, ranked, high_on_cpu(policy, self.settings))
        if policy.workspace_limit is not None:  # sizes that need more get a plan of their own
            for planned in self._schedule.planned:
                holds(planned.step.procedure.workspace_size <= policy.workspace_limit)
        stages = [in_stages(planned.step) for planned in self._schedule.planned]
        self._steps = [step for steps in stages for step in steps]
        self.planned = [replace(p, step=steps[-1]) for p, steps in zip(self._schedule.planned, stages, strict=True)]
        self.replayed: Callable[..., list[torch.Tensor]] | None = None  # for the owner: `run` as a CUDA graph
        # Not `cached_property`: before Python 3.12 it holds a lock of its own, which could deadlock with LLVM's.
        self._program: Program | None = None
        self._frugal: Executable | None = None
        debug.show(debug.PLANS, self.describe)

    @property
    def program(self) -> Program:
        """Linking compiles the kernels, so a plan that is only looked at does without."""
        if self._program is None:
            if self.target is not None and not hardware.is_here(self.target):
                raise UnsupportedError(f"a plan for the target {self.target.name} cannot run in this process")
            with llvm_lock:  # threads that arrive together link once
                steps, schedule = self._steps, self._schedule
                self._program = self._program or Program(
                    steps,
                    schedule.inputs,
                    schedule.results,
                    self.settings.threads,
                    self.graph.device,
                    self.space,
                    self._reported,
                )
        return self._program

    @property
    def is_native(self) -> bool:
        """Whether a call runs no step on the host."""
        return all(isinstance(step.procedure, Native) or is_constant(step) for step in self._steps)

    def describe(self) -> str:
        return "\n".join(
            f"{p.choice.candidate.engine} {dict(p.choice.candidate.knobs)}: {' '.join(p.labels)}: {p.problem}"
            for p in self.planned
        )

    def _rows(self) -> dict[Step, str]:
        return {p.step: f"stridewise::{'+'.join(p.labels)} ({p.choice.candidate.engine})" for p in self.planned}

    @property
    def no_workspace(self) -> "Executable":
        """The same graph on candidates that need no workspace."""
        if self._frugal is None and any(planned.choice.candidate.workspace_size for planned in self.planned):
            policy = replace(self.policy, tune=False, workspace_limit=0)
            self._frugal = Executable(self.graph, policy, target=self.target)
        return self._frugal or self

    def run(
        self,
        inputs: Sequence[torch.Tensor],
        weights: WeightSet,
        out: Sequence[torch.Tensor] | None = None,
        workspace: torch.Tensor | None = None,
        seconds: dict[Step, float] | None = None,
        fit: Fit | None = None,
    ) -> list[torch.Tensor]:
        """See `Program.run`. A workspace that does not suit this plan is left unused."""
        program, usable = self.program, workspace
        if workspace is not None and (workspace.nbytes < program.workspace_size or workspace.data_ptr() % ALIGNMENT):
            usable = None
        rows = self._rows() if is_profiling() else None
        try:
            return program.run(inputs, weights, out, usable, seconds, rows, fit if self.space else None)
        except WorkspaceError:
            if self.space or self.no_workspace is self:
                raise
        return self.no_workspace.run(inputs, weights, out, workspace, seconds)

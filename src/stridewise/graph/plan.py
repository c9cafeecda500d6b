"""`Plan`: a graph with an engine chosen for each step."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from stridewise.engines import Problem
from stridewise.engines.dtypes import TO_TORCH
from stridewise.errors import ArgumentError, ArgumentTypeError, DTypeError, NoPlanError, ShapeError
from stridewise.graph.arrays import Slot, as_tensor, extent
from stridewise.ir import graph as ir
from stridewise.layout import Layout
from stridewise.linking.constants import is_constant
from stridewise.native.arena import ALIGNMENT
from stridewise.planning.choice import Choice
from stridewise.planning.policy import Policy
from stridewise.planning.schedule import Planned
from stridewise.runtime import WeightCache, WeightSet
from stridewise.tuning.executable import Executable
from stridewise.tuning.planner import planner_for, settings
from stridewise.tuning.replay import config_of, replay

_PROFILE_RUNS = 9
Extents = list[tuple[str, int, int]]  # each argument, with its first and its end address


class Tensor:
    """A tensor in a `Graph`: its shape, strides and dtype, without data."""

    def __init__(self, owner: object, value: ir.Value, eager: Layout, name: str) -> None:
        self._owner, self._value, self._layout, self.name = owner, value, eager, name

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.shape

    @property
    def strides(self) -> tuple[int, ...]:
        return self._layout.strides

    @property
    def dtype(self) -> torch.dtype:
        return TO_TORCH[self._value.dtype]

    def __repr__(self) -> str:
        return f"<{self.name}: {self._value.dtype}{list(self.shape)}, strides {list(self.strides)}>"


@dataclass(frozen=True)
class Frozen:
    """A graph as it was when it was planned. `inputs` are those that the outputs depend on, in the graph's order."""

    owner: object
    fused: ir.Graph
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]


@dataclass(frozen=True)
class Profile:
    engine: str
    milliseconds: float  # the median time of `execute`
    workspace: int  # bytes


def _principal(planned: Sequence[Planned]) -> Planned | None:
    """The step that does the most work at each call."""

    def work(step: Planned) -> tuple[bool, int, int]:
        return not is_constant(step.step), step.problem.flops, sum(spec.layout.numel for spec in step.problem.inputs)

    return max(planned, key=work, default=None)


def all_plans(frozen: Frozen, policy: Policy) -> list["Plan"]:
    """The chosen plan, then one for each other candidate of its principal step."""
    chosen = Executable(frozen.fused, policy)
    plans, principal = [Plan(frozen, chosen)], _principal(chosen.planned)
    if principal is None:
        return plans
    planner = planner_for(policy, on_tune=lambda _: False)

    def with_choice(choice: Choice) -> Callable[[Problem], Choice]:
        return lambda problem: choice if problem == principal.problem else planner(problem)

    for other in planner.ranked(principal.problem):
        if other.candidate is not principal.choice.candidate:
            source = principal.choice.source if other.source == "cache" else other.source
            choice = Choice(other.candidate, source, other.declined)
            plans.append(Plan(frozen, Executable(frozen.fused, policy, with_choice(choice)), pinned=True))
    return plans


class Plan:
    """Made by `Graph.build` and `Graph.plans`. It may be executed from several threads at once.

    Of a plan with several steps, `engine` and `knobs` describe the step with the most arithmetic.
    """

    def __init__(self, frozen: Frozen, executable: Executable, pinned: bool = False) -> None:
        """A pinned plan keeps its engines when torch's switches change. Any other is then chosen anew."""
        self._frozen, self._built, self._pinned = frozen, executable, pinned
        self._executables = {executable.settings: executable}
        self._principal = _principal(executable.planned)
        device = frozen.fused.device
        self._inputs = [(x, Slot.of(f"execute: {x.name}", x._layout, x.dtype, device)) for x in frozen.inputs]
        self._outputs = [
            Slot.of(f"execute: out[{index}]", y._layout, y.dtype, device) for index, y in enumerate(frozen.outputs)
        ]
        self._frugal: Plan | None = None
        self._weights, self._no_weights = WeightCache(executable.policy.weights), WeightSet(())
        self._borrowed: dict[Tensor, tuple[Any, torch.Tensor]] = {}

    @property
    def engine(self) -> str:
        return self._principal.choice.candidate.engine if self._principal else "none"

    @property
    def knobs(self) -> dict[str, Any]:
        return dict(self._principal.choice.candidate.knobs) if self._principal else {}

    @property
    def notes(self) -> frozenset[str]:
        """The notes of all steps."""
        return frozenset(note for step in self._built.planned for note in step.choice.candidate.notes)

    @property
    def source(self) -> str:
        """One of "tuned" (measured just now), "cache" (a stored choice or a config) and "heuristic"."""
        sources = {step.choice.source for step in self._built.planned}
        return next((source for source in ("tuned", "cache") if source in sources), "heuristic")

    @property
    def workspace_size(self) -> int:
        """Bytes, including the tensors between steps."""
        return self._built.program.workspace_size

    @property
    def config(self) -> dict[str, Any]:
        """Every step's engine and knobs as plain JSON, for `Graph.build(config=...)`."""
        return config_of(self._built.planned)

    @property
    def no_workspace(self) -> "Plan":
        """The best plan whose steps need no workspace. `execute` turns to it when the workspace cannot be allocated."""
        if self._frugal is None and (spare := self._built.no_workspace) is not self._built:
            self._frugal = Plan(self._frozen, spare)
        return self._frugal or self

    def __repr__(self) -> str:
        return f"Plan(engine={self.engine!r}, knobs={self.knobs}, notes={sorted(self.notes)}, source={self.source!r})"

    def execute(self, arrays: Mapping[Tensor, Any], out: Any = None, workspace: Any = None) -> list[torch.Tensor]:
        """Run on an array for each input, and return the outputs. No gradient is recorded.

        Args:
            arrays: Torch tensors or DLPack arrays, each with the shape, strides, dtype and device declared for it.
            out: Arrays to write to: a sequence in the outputs' order, or a mapping from each output.
            workspace: A contiguous array of at least `workspace_size` bytes.
        """
        live, weights, extents = self._read(arrays)
        results = None if out is None else self._take_out(out, extents)
        scratch = None if workspace is None else self._take_workspace(workspace, extents)
        try:
            return self._current().run(live, weights, results, scratch)
        finally:
            if results is not None:
                torch.autograd.graph.increment_version(results)  # autograd must see the write

    __call__ = execute

    def profile(self, arrays: Mapping[Tensor, Any]) -> Profile:
        """Time `execute` on these arrays, after one run to warm up."""
        times = []
        for _ in range(1 + _PROFILE_RUNS):
            started = time.perf_counter()
            self.execute(arrays)
            if self._frozen.fused.device != "cpu":
                torch.cuda.synchronize(self._frozen.fused.device)
            times.append(time.perf_counter() - started)
        return Profile(self.engine, 1e3 * statistics.median(times[1:]), self.workspace_size)

    def _current(self) -> Executable:
        now = settings()
        executable = self._executables.get(now)
        if executable is None:
            executable = self._executables[now] = self._replanned(only_threads=now[1:] == self._built.settings[1:])
        return executable

    def _replanned(self, only_threads: bool) -> Executable:
        graph, policy = self._built.graph, self._built.policy
        if not self._pinned:
            return Executable(graph, policy)
        try:
            return replay(graph, policy, self.config)
        except NoPlanError:
            if only_threads:  # its knobs are not offered for this many threads, so it keeps the count it was built for
                return self._built
            raise

    def _read(self, arrays: Mapping[Tensor, Any]) -> tuple[list[torch.Tensor], WeightSet, Extents]:
        if not isinstance(arrays, Mapping):
            raise ArgumentTypeError(f"execute: expected a dict from input to array, but got {type(arrays).__name__}")
        live, constants = [], []
        extents: Extents = []
        for (declared, slot), planned in zip(self._inputs, self._frozen.fused.inputs, strict=True):
            array = arrays.get(declared)
            if array is None:
                self._check_keys(arrays)
                raise ArgumentError(f"execute: no array is given for {declared}")
            tensor, reach = slot.take(array)
            extents.append((slot.what, *reach))
            if not planned.constant:
                live.append(tensor.detach() if tensor.requires_grad else tensor)
            else:
                constants.append(tensor if tensor is array else self._same_tensor(declared, array, tensor))
        if len(arrays) != len(self._inputs):
            self._check_keys(arrays)
        return live, self._weights.current(constants) if constants else self._no_weights, extents

    def _check_keys(self, arrays: Mapping[Tensor, Any]) -> None:
        for key in arrays:
            if not isinstance(key, Tensor):
                raise ArgumentTypeError(
                    f"execute: keys must come from Graph.tensor_like, but one is a {type(key).__name__}"
                )
            if key._owner is not self._frozen.owner:
                raise ArgumentError(f"execute: {key} belongs to another graph")
            if key._value.node is not None:
                raise ArgumentError(f"execute: {key} is not an input; arrays for outputs go in `out`")

    def _same_tensor(self, declared: Tensor, array: Any, tensor: torch.Tensor) -> torch.Tensor:
        """Packed weights go with the tensor that they were made from, so a DLPack array must keep one tensor."""
        earlier, kept = self._borrowed.get(declared, (None, tensor))
        if earlier is array and kept.data_ptr() == tensor.data_ptr():
            return kept
        self._borrowed[declared] = array, tensor
        return tensor

    def _take_out(self, out: Any, extents: Extents) -> list[torch.Tensor]:
        if isinstance(out, Mapping):
            if missing := [y for y in self._frozen.outputs if y not in out]:
                raise ArgumentError(f"execute: out has no array for {missing[0]}")
            out = [out[y] for y in self._frozen.outputs]
        given = out if isinstance(out, list | tuple) else [out]
        if len(given) != len(self._outputs):
            raise ArgumentError(f"execute: the graph has {len(self._outputs)} outputs, but out has {len(given)} arrays")
        results = []
        for slot, array in zip(self._outputs, given, strict=True):
            tensor, reach = slot.take(array, written=True)
            _claim(slot.what, reach, extents)
            results.append(tensor)
        return results

    def _take_workspace(self, workspace: Any, extents: Extents) -> torch.Tensor | None:
        what, size, device = "execute: workspace", self.workspace_size, self._frozen.fused.device
        tensor = as_tensor(workspace, what, written=True)
        if tensor.device != torch.device(device):
            raise DTypeError(f"{what} is on {tensor.device}, but the plan is for {device}")
        if not tensor.is_contiguous():
            raise ShapeError(
                f"{what} must be contiguous, but has shape {list(tensor.shape)} and strides {list(tensor.stride())}"
            )
        if tensor.nbytes < size:
            raise ShapeError(f"{what} has {tensor.nbytes} bytes, but the plan needs {size}")
        start, _ = reach = extent(tensor, tensor.nbytes, what)
        _claim(what, reach, extents)
        skip = -start % ALIGNMENT
        if not size or skip + size > tensor.nbytes:
            return None
        offset = tensor.storage_offset() * tensor.element_size() + skip
        if offset % 8:  # a step could not view its part of the storage in its own dtype
            return None
        return torch.empty(0, dtype=torch.uint8, device=device).set_(tensor.untyped_storage(), offset, (size,), (1,))


def _claim(what: str, reach: tuple[int, int], extents: Extents) -> None:
    """Note memory that will be written, which no other argument may share."""
    for other, start, stop in extents:
        if start < reach[1] and reach[0] < stop:
            raise ArgumentError(f"{what} overlaps {other.removeprefix('execute: ')} in memory")
    extents.append((what, *reach))

"""A run of captured operators that we plan as a whole. What capture left symbolic stays open, so one plan serves it."""

import contextlib
import functools
import gc
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from itertools import islice
from typing import Any

import torch
from torch.fx import Node

from stridewise import debug
from stridewise.codegen.loader import llvm_lock
from stridewise.engines.dtypes import FROM_TORCH
from stridewise.errors import DimensionError, ShapeError, UnsupportedError
from stridewise.ir.graph import Graph
from stridewise.ir.passes.pipeline import Stage, optimized
from stridewise.layout import Layout
from stridewise.layout.space import LARGEST, Kind
from stridewise.layout.symbolic import Size
from stridewise.linking.steps import Step
from stridewise.planning.policy import Policy
from stridewise.pytorch.capture.handover import eager_layouts, use_preferred_layouts
from stridewise.pytorch.capture.open_inputs import OpenInputs, flattened
from stridewise.pytorch.capture.plans import Plan, Plans
from stridewise.pytorch.capture.unplanned import on_aten
from stridewise.pytorch.cuda_graphs import Replayed
from stridewise.pytorch.lowering import Lowered, Lowering
from stridewise.pytorch.lowering.nodes import lower_nodes
from stridewise.pytorch.lowering.quantized import common_value, is_zero_point
from stridewise.pytorch.lowering.table import fake
from stridewise.pytorch.reporting import recording
from stridewise.runtime import Fit, WeightCache, WeightSet, WorkspaceError
from stridewise.tuning.executable import Executable
from stridewise.tuning.planner import settings


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Collections during planning would age its temporaries, which brings on full ones of torch's whole heap."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def is_symbolic(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return any(type(number) is not int for number in (*value.shape, *value.stride()))
    return isinstance(value, torch.SymInt)


class Region(torch.nn.Module):
    """Called with the values of `inputs`, it returns fresh tensors for `outputs`, with eager's strides
    unless they are handed over to another region.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        inputs: Collection[Node],
        outputs: Sequence[Node],
        weights: Collection[Node],
        device: torch.device,
        policy: Policy,
        stage: Stage = "inference",
    ) -> None:
        super().__init__()
        self._given_weights = weights
        # Watching a GPU's weights would take a synchronisation, so they are read at every call.
        if device.type != "cpu" and policy.weights != "frozen":
            weights = ()
        tensors = [node for node in inputs if isinstance(fake(node), torch.Tensor)]
        self._weights = [node for node in tensors if node in weights]
        self._zero_points = [index for index, node in enumerate(self._weights) if is_zero_point(node)]
        self._live = [node for node in tensors if node not in weights]
        self._numbers = [node for node in inputs if not isinstance(fake(node), torch.Tensor)]
        self.inputs = [*self._weights, *self._live, *self._numbers]
        self._nodes, self._outputs, self._device, self._policy = nodes, outputs, str(device), policy
        self._dynamic = any(is_symbolic(fake(node)) for node in inputs)
        self._stage = stage
        self.weight_count = len(self._weights)
        self.find_weights_at(range(self.weight_count))
        self._no_weights: tuple[WeightSet, list[Any]] = WeightSet(()), []
        self._weight_layouts: dict[Hashable, int] = {}
        self._plans = Plans()
        self._may_open = self._dynamic and device.type == "cpu"  # a step on the host needs its sizes fixed
        self._on_aten: Callable[..., Any] | None = None
        self._last: list[tuple[Hashable, Any]] = [(None, None)]  # in a list, since a module is slow to assign to
        self._timed = debug.level() >= debug.TIMINGS

    def find_weights_at(self, positions: Sequence[int]) -> None:
        """Say where the weights are among the `arguments` of `run`."""
        self._cache = WeightCache(self._policy.weights, positions) if positions else None

    def __call__(self, *args: Any) -> list[torch.Tensor]:
        return self.run(args, *args[self.weight_count :])

    def run(self, arguments: tuple[Any, ...], *others: Any) -> list[torch.Tensor]:
        """`others` are the values of `inputs` after the weights, which stay in their tuple."""
        weights, _held = self._cache.lease(arguments) if self._cache else self._no_weights
        live, numbers = others[: len(self._live)], others[len(self._live) :]
        if weights.family is None:
            dtypes = tuple(weight.dtype for weight in weights.tensors)
            with llvm_lock:
                traits = weights.layouts, dtypes, *self._known_zero_points(weights).items()
                weights.family = self._weight_layouts.setdefault(traits, len(self._weight_layouts))
        spelled = numbers and tuple(map(repr, numbers))  # 0.0 equals -0.0 and False, and NaN equals nothing
        key = (weights.family, settings(), spelled, *[(x.shape, x.stride(), x.dtype) for x in live])
        last_key, found = self._last[0]
        if key != last_key:
            if (found := self._find(key, weights, live, numbers)) is None:
                return self._unplanned()(*weights.tensors, *others)
            self._last[0] = key, found
        executable, fit = found
        recorder = recording.current()
        if self._timed or (recorder and recorder.timed):
            return self._run_timed(executable, fit, live, weights, recorder)
        if executable.replayed:
            return executable.replayed(live, weights)
        try:
            return executable.run(live, weights, fit=fit)
        except WorkspaceError:
            if executable.space is None:
                raise
        with llvm_lock:  # a plan for these sizes alone can do without workspace
            fixed = self._fixed(weights, live, numbers)
        return fixed.run(live, weights)

    def _run_timed(
        self,
        executable: Executable,
        fit: Fit,
        live: Sequence[torch.Tensor],
        weights: WeightSet,
        recorder: recording.Recorder | None,
    ) -> list[torch.Tensor]:
        """A region has no side effects, so it may run several times to steady the figures."""
        runs: list[dict[Step, float]] = [{} for _ in range(recording.RUNS if recorder else 1)]
        for seconds in runs:
            results = executable.run(live, weights, seconds=seconds, fit=fit)
        if recorder:
            recorder.add_region(executable, fit, runs)
        for planned in executable.planned:
            debug.show(debug.TIMINGS, lambda p=planned: f"{1e3 * runs[0].get(p.step, 0):9.3f} ms  {p.problem}")  # type: ignore[misc]
        return results

    def _find(
        self, key: tuple[Any, ...], weights: WeightSet, live: Sequence[torch.Tensor], numbers: Sequence[Any]
    ) -> tuple[Executable, Fit] | None:
        """A plan for the call, which is made if need be. None if ATen would be done sooner."""
        family, switches, *_ = key
        reals = tuple(type(number) is int or repr(number) for number in numbers)
        kind, flat = (family, switches, reals, tuple(x.dtype for x in live)), flattened(live, numbers)
        if found := self._plans.find(kind, flat):
            return found
        policy = self._policy
        same_bits = switches.deterministic if policy.deterministic is None else policy.deterministic
        may_wait = (self._dynamic or numbers) and policy.fallback and not same_bits and not recording.current()
        if may_wait and not self._plans.is_due(key):
            return None
        with llvm_lock, _without_collections():  # threads that arrive together plan once
            if found := self._plans.find(kind, flat):
                return found
            plan = self._open(kind, flat, weights, live, numbers)
            plan = plan or Plan(kind, self._fixed(weights, live, numbers), flat)
            plan.executable.program.bind(weights)  # before the oldest plan goes, and with it perhaps the packed weights
            self._plans.add(plan)
            return self._plans.find(kind, flat)

    def _unplanned(self) -> Callable[..., Any]:
        self._on_aten = self._on_aten or on_aten(self._nodes, self.inputs, self._outputs)
        return self._on_aten

    def _fixed(self, weights: WeightSet, live: Sequence[torch.Tensor], numbers: Sequence[Any]) -> Executable:
        graph = self._lower(Lowering(self._device, self._dynamic), weights, live, numbers, flattened(live, numbers))
        executable = Executable(self._fused(graph), self._policy, weights=weights)
        if self._policy.cuda_graphs and self._stage == "inference" and self._device.startswith("cuda"):
            in_place = [i for i, node in enumerate(self._live) if node in self._given_weights]
            executable.replayed = Replayed(executable.run, self._device, in_place)
        return executable

    def _open(
        self, kind: Hashable, flat: list[int], weights: WeightSet, live: Sequence[torch.Tensor], numbers: Sequence[Any]
    ) -> Plan | None:
        """A plan for this call and for all like it, if the region can have one."""
        if not self._may_open or max(map(abs, flat), default=0) > LARGEST:
            return None
        integers = [node for node, number in zip(self._numbers, numbers, strict=True) if type(number) is int]
        inputs = OpenInputs([*self._live, *integers], flat)
        if not inputs.places:
            return None

        def trace(sizes: list[Size]) -> tuple[Graph, list[Size]]:
            expected = inputs.spelled(sizes)
            return self._lower(Lowering(self._device), weights, live, numbers, expected), expected

        try:
            graph, expected = inputs.space.traced(trace)
            executable = Executable(self._fused(graph), self._policy, weights=weights, sizes=(inputs.space, expected))
        except (ShapeError, DimensionError, UnsupportedError) as error:  # if it recurs, it names the call's own sizes
            debug.show(debug.PLANS, functools.partial("the sizes of a region are fixed: {}".format, error))
            return None
        if not executable.is_native:
            self._may_open = False
            return None
        is_narrow = len(integers) < len(numbers) or any(guard.kind is Kind.PIN for guard in inputs.space.guards)
        plan = Plan(kind, executable, flat, inputs.places, is_narrow)
        return plan if plan.fit(flat) else None

    def _known_zero_points(self, weights: WeightSet) -> dict[Node, int]:
        """Those that hold one number throughout. A plan builds it in, so other numbers make another plan."""
        numbers = {self._weights[index]: common_value(weights.tensors[index]) for index in self._zero_points}
        return {node: number for node, number in numbers.items() if number is not None}

    def _fused(self, lowered: Graph) -> Graph:
        graph = optimized(lowered, self._stage)
        if any(free := [eager_layouts(node) is not None for node in self._outputs]):
            use_preferred_layouts(graph, free)
        return graph

    def _lower(
        self,
        graph: Lowering,
        weights: WeightSet,
        live: Sequence[torch.Tensor],
        numbers: Sequence[Any],
        flat: list[Size],
    ) -> Lowering:
        """`flat` stands for the `flattened` inputs."""
        sizes = iter(flat)
        layouts = [Layout(list(islice(sizes, x.ndim)), list(islice(sizes, x.ndim))) for x in live]
        numbers = [next(sizes) if type(number) is int else number for number in numbers]
        known: dict[Node, Any] = dict(zip(self._numbers, numbers, strict=True))
        tensors = zip(
            [*self._weights, *self._live], [*weights.tensors, *live], [*weights.layouts, *layouts], strict=True
        )
        for index, (node, tensor, actual) in enumerate(tensors):
            value, noted = graph.input(actual, FROM_TORCH[tensor.dtype], index < self.weight_count), eager_layouts(node)
            known[node] = Lowered(value, noted.of(actual) if noted else actual)
        for node, number in self._known_zero_points(weights).items():
            value, eager = known[node]
            known[node] = Lowered(graph.full(value.shape, number, value.dtype), eager)
        lower_nodes(graph, self._nodes, known)
        for node in self._outputs:
            graph.output(*known[node])
            if noted := eager_layouts(node):
                noted.note(known[node].eager)
        return graph

"""A run of captured operators that we plan as a whole, anew for each set of input layouts."""

import collections
import contextlib
import gc
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node

from stridewise import debug
from stridewise.codegen.loader import llvm_lock
from stridewise.engines.dtypes import FROM_TORCH
from stridewise.ir.graph import Graph
from stridewise.ir.passes.pipeline import Stage, optimized
from stridewise.layout import Layout
from stridewise.linking.steps import Step
from stridewise.planning.policy import Policy
from stridewise.pytorch.capture.handover import eager_layouts, use_preferred_layouts
from stridewise.pytorch.cuda_graphs import Replayed
from stridewise.pytorch.lowering import Lowered, Lowering
from stridewise.pytorch.lowering.nodes import lower_nodes
from stridewise.pytorch.lowering.quantized import common_value, is_zero_point
from stridewise.pytorch.lowering.table import fake
from stridewise.pytorch.reporting import recording
from stridewise.runtime import WeightCache, WeightSet
from stridewise.tuning.executable import Executable
from stridewise.tuning.planner import settings

MAX_PLANS = 32  # per region; the least recently used goes, and costs milliseconds to plan again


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
        self._plans: collections.OrderedDict[Hashable, Executable] = collections.OrderedDict()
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
        last_key, executable = self._last[0]
        if key != last_key:
            try:
                self._plans.move_to_end(key)
                executable = self._plans[key]
            except KeyError:
                executable = self._plan(key, weights, live, numbers)
            self._last[0] = key, executable
        recorder = recording.current()
        if self._timed or (recorder and recorder.timed):
            return self._run_timed(executable, live, weights, recorder)
        return (executable.replayed or executable.run)(live, weights)

    def _run_timed(
        self,
        executable: Executable,
        live: Sequence[torch.Tensor],
        weights: WeightSet,
        recorder: recording.Recorder | None,
    ) -> list[torch.Tensor]:
        """A region has no side effects, so it may run several times to steady the figures."""
        runs: list[dict[Step, float]] = [{} for _ in range(recording.RUNS if recorder else 1)]
        for seconds in runs:
            results = executable.run(live, weights, seconds=seconds)
        if recorder:
            recorder.add_region(executable, runs)
        for planned in executable.planned:
            debug.show(debug.TIMINGS, lambda p=planned: f"{1e3 * runs[0].get(p.step, 0):9.3f} ms  {p.problem}")  # type: ignore[misc]
        return results

    def _plan(
        self, key: Hashable, weights: WeightSet, live: Sequence[torch.Tensor], numbers: Sequence[Any]
    ) -> Executable:
        with llvm_lock, _without_collections():  # threads that arrive together plan once
            executable = self._plans.get(key)
            if executable is None:
                executable = Executable(self._fused(self._lower(weights, live, numbers)), self._policy)
                executable.program.bind(weights)  # before the oldest plan goes, and with it perhaps the packed weights
                if self._policy.cuda_graphs and self._stage == "inference" and self._device.startswith("cuda"):
                    in_place = [i for i, node in enumerate(self._live) if node in self._given_weights]
                    executable.replayed = Replayed(executable.run, self._device, in_place)
                self._plans[key] = executable
                if len(self._plans) > MAX_PLANS:
                    self._plans.popitem(last=False)
            return executable

    def _known_zero_points(self, weights: WeightSet) -> dict[Node, int]:
        """Those that hold one number throughout. A plan builds it in, so other numbers make another plan."""
        numbers = {self._weights[index]: common_value(weights.tensors[index]) for index in self._zero_points}
        return {node: number for node, number in numbers.items() if number is not None}

    def _fused(self, lowered: Graph) -> Graph:
        graph = optimized(lowered, self._stage)
        if any(free := [eager_layouts(node) is not None for node in self._outputs]):
            use_preferred_layouts(graph, free)
        return graph

    def _lower(self, weights: WeightSet, live: Sequence[torch.Tensor], numbers: Sequence[Any]) -> Lowering:
        graph = Lowering(self._device, self._dynamic)
        known: dict[Node, Any] = dict(zip(self._numbers, numbers, strict=True))
        for nodes, tensors, constant in ((self._weights, weights.tensors, True), (self._live, live, False)):
            for node, tensor in zip(nodes, tensors, strict=True):
                actual = Layout(tensor.shape, tensor.stride())
                eager = (eager_layouts(node) or {}).get(actual.shape, actual)
                known[node] = Lowered(graph.input(actual, FROM_TORCH[tensor.dtype], constant), eager)
        for node, number in self._known_zero_points(weights).items():
            value, eager = known[node]
            known[node] = Lowered(graph.full(value.shape, number, value.dtype), eager)
        lower_nodes(graph, self._nodes, known)
        for node in self._outputs:
            graph.output(*known[node])
            if (noted := eager_layouts(node)) is not None:
                noted[known[node].eager.shape] = known[node].eager
        return graph

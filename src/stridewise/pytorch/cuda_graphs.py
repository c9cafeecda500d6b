"""Replays a plan's launches as one CUDA graph, which spares the host a call for each kernel.

A graph holds addresses. Weights are read where they lie, so they stay live, and a call whose weights lie elsewhere gets
another graph. Other inputs are copied in, and results are copied out, so they belong to the caller.
"""

import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import torch
from torch import cuda

from stridewise.compat.cuda import clear_cublas_workspaces
from stridewise.errors import StridewiseWarning
from stridewise.layout import Layout, span
from stridewise.runtime.memory import addresses
from stridewise.runtime.weights import WeightSet

Run = Callable[[Sequence[torch.Tensor], WeightSet], list[torch.Tensor]]
MAX_GRAPHS = 8  # for one plan. Each keeps its memory, so further kinds of call run plainly
_MAX_SEEN = 64
_capturing = threading.Lock()  # torch captures one graph at a time


@functools.cache
def _capture_stream(stream: Any) -> Any:
    """One for each of the caller's, since the allocator keeps memory for each stream that has run a plan."""
    return cuda.Stream(stream.device)


def _memory(x: torch.Tensor) -> torch.Tensor:
    """From the first element to the last. Unlike a broadcast tensor, that can be written to."""
    return x.as_strided((span(Layout(x.shape, x.stride())),), (1,))


def _like(x: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)


class _Graph:
    """One capture, with the tensors that it reads in place of the caller's and those that it writes."""

    def __init__(self, run: Run, inputs: Sequence[torch.Tensor], weights: WeightSet, copied: Sequence[int]) -> None:
        self._lock, self._graph = threading.Lock(), cuda.CUDAGraph()
        stream = cuda.current_stream()
        side = _capture_stream(stream)
        with _capturing, torch.inference_mode(False), torch.no_grad():  # later calls may come in either mode
            own = [_like(x) if position in copied else x for position, x in enumerate(inputs)]
            self._inputs = [(position, _memory(own[position])) for position in copied]
            self._copy_in(inputs)
            side.wait_stream(stream)
            try:
                with cuda.stream(side):
                    run(own, weights)  # what a library sets up for a new stream or address must not be captured
                    side.synchronize()
                    # torch keeps a cuBLAS workspace for each stream, and frees it when any graph of that stream dies
                    # (pytorch issue 193402). One that is allocated in the capture belongs to this graph alone.
                    clear_cublas_workspaces()
                    self._graph.capture_begin(capture_error_mode="thread_local")
                    try:
                        self._results = run(own, weights)
                    finally:
                        clear_cublas_workspaces()
                        self._graph.capture_end()
            finally:
                stream.wait_stream(side)

    def _copy_in(self, inputs: Sequence[torch.Tensor]) -> None:
        for position, memory in self._inputs:
            memory.copy_(inputs[position].as_strided(memory.shape, (1,)))

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        with self._lock, torch.no_grad():  # all its calls are on one stream, so they run in the order of queueing
            self._copy_in(inputs)
            self._graph.replay()
            return [_like(y).copy_(y) for y in self._results]


class Replayed:
    """`run`, replayed from the second call of a kind. The inputs numbered `in_place` are weights, and are not copied.

    `run` has no side effects, and all calls have the same shapes, strides and dtypes.
    """

    def __init__(self, run: Run, device: str, in_place: Collection[int]) -> None:
        self._run, self._device, self._in_place = run, torch.device(device), sorted(in_place)
        self._graphs: weakref.WeakKeyDictionary[WeightSet, dict[Hashable, _Graph]] = weakref.WeakKeyDictionary()
        self._seen: set[Hashable] = set()
        self._failed = False

    def __call__(self, inputs: Sequence[torch.Tensor], weights: WeightSet) -> list[torch.Tensor]:
        with cuda.device(self._device):
            if self._failed or cuda.is_current_stream_capturing():  # then the caller's graph takes the launches
                return self._run(inputs, weights)
            found = addresses(inputs)
            key = (cuda.current_stream(), *[found[position] for position in self._in_place])
            graphs = self._graphs.setdefault(weights, {})
            if key in graphs:
                return graphs[key](inputs)
            results = self._run(inputs, weights)  # an error of the call's own is raised here, outside any capture
            if key in self._seen and len(graphs) < MAX_GRAPHS and any(y.numel() for y in results):
                self._capture(graphs, key, inputs, weights)
            if len(self._seen) >= _MAX_SEEN:
                self._seen.clear()
            self._seen.add(key)
            return results

    def _capture(
        self, graphs: dict[Hashable, _Graph], key: Hashable, inputs: Sequence[torch.Tensor], weights: WeightSet
    ) -> None:
        copied = sorted(set(range(len(inputs))).difference(self._in_place))
        try:
            graphs[key] = _Graph(self._run, inputs, weights, copied)
        except (RuntimeError, MemoryError) as error:  # CUDA refuses a step, or there is no memory for the graph
            self._failed = True
            reason = str(error).partition("\n")[0]
            message = f"a region runs without a CUDA graph, since its capture failed: {reason}"
            warnings.warn(message, StridewiseWarning, stacklevel=2)

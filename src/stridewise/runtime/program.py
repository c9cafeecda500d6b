"""A region's steps as one callable."""

from array import array
from collections.abc import Mapping, Sequence

import torch

from stridewise.engines.dtypes import TO_TORCH
from stridewise.errors import AllocationError
from stridewise.linking.placement import arrange
from stridewise.linking.steps import Placed, Step, Storage
from stridewise.runtime import constants
from stridewise.runtime.linkage import Linkage
from stridewise.runtime.memory import ArenaPool, addresses, allocate, allocate_bytes
from stridewise.runtime.weights import WeightSet


class WorkspaceError(AllocationError):
    """The arena could not be allocated. Nothing has run, so a plan that needs less may be tried."""


class Program:
    """Linked steps. The caller guarantees that inputs, weights and `out` have the layouts they were planned for."""

    def __init__(
        self, steps: Sequence[Step], inputs: Sequence[Storage], results: Sequence[Placed], threads: int, device: str
    ) -> None:
        self.steps, self._threads, self._device = steps, threads, device
        tasks, self._kept, slots = arrange(steps, inputs, results)
        self._linkage = Linkage(tasks, slots, threads)
        self._results = [
            (placed.layout.shape, placed.layout.strides, TO_TORCH[placed.dtype], device) for placed in results
        ]
        self._pool = ArenaPool.shared() if device == "cpu" else None  # on a GPU, torch's allocator knows the streams
        self.workspace_size = self._linkage.workspace_size

    def bind(self, weights: WeightSet) -> tuple[list[torch.Tensor], "array[int]"]:
        """Fold and pack the weights, unless that is done already."""
        bound = weights.bindings.get(self)
        if bound is None:
            made = list(constants.compute(self.steps, self._kept, weights, self._threads, self._device).values())
            weights.bindings[self] = bound = made, array("q", map(torch.Tensor.data_ptr, made))
        return bound

    def run(
        self,
        inputs: Sequence[torch.Tensor],
        weights: WeightSet,
        out: Sequence[torch.Tensor] | None = None,
        workspace: torch.Tensor | None = None,
        seconds: dict[Step, float] | None = None,
        rows: Mapping[Step, str] | None = None,
    ) -> list[torch.Tensor]:
        """The results. `workspace` is at least `workspace_size` bytes of uint8; `seconds` gains each step's time.

        `rows` names the steps for `torch.profiler`.
        """
        kept, kept_addresses = self.bind(weights)
        results = [allocate(*result) for result in self._results] if out is None else out
        pool = self._pool if workspace is None else None
        try:
            arena = pool.take(self.workspace_size) if pool else workspace
            if arena is None:
                arena = allocate_bytes(self.workspace_size, self._device)
        except AllocationError as error:
            raise WorkspaceError(str(error)) from None
        tensors = [arena, *inputs, *results]
        bases = array("q", addresses(tensors)) + kept_addresses
        tensors += kept
        try:
            self._linkage.run(tensors, bases, out is None, seconds, rows)
        finally:
            if pool:
                pool.give(arena)
        return tensors[1 + len(inputs) : 1 + len(inputs) + len(results)]

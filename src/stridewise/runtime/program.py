"""A region's steps as one callable."""

from array import array
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from stridewise.engines.dtypes import TO_TORCH
from stridewise.errors import AllocationError
from stridewise.layout.space import Space
from stridewise.layout.symbolic import Size
from stridewise.linking.link import NO_SIZES, Sizes
from stridewise.linking.placement import arrange
from stridewise.linking.steps import Placed, Step, Storage
from stridewise.runtime import constants
from stridewise.runtime.linkage import Linkage
from stridewise.runtime.memory import ArenaPool, addresses, allocate, allocate_bytes
from stridewise.runtime.weights import WeightSet


class WorkspaceError(AllocationError):
    """The arena could not be allocated. Nothing has run, so a plan that needs less may be tried."""


class Fit(NamedTuple):
    """What follows from the sizes of one call."""

    given: "array[int] | None"  # its open sizes
    arena_size: int
    workspace_size: int
    results: list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype, str]]  # as `allocate` takes them
    reported: Sequence[int] = ()


class Program:
    """Linked steps. The caller guarantees that inputs, weights and `out` have the layouts they were planned for."""

    def __init__(
        self,
        steps: Sequence[Step],
        inputs: Sequence[Storage],
        results: Sequence[Placed],
        threads: int,
        device: str,
        space: Space | None = None,
        reported: Sequence[Size] = (),
    ) -> None:
        """With a `space`, each call needs a `fit`, which also has the values of the `reported` sizes."""
        self.steps, self._threads, self._device = steps, threads, device
        tasks, self._kept, slots = arrange(steps, inputs, results)
        layouts = [size for placed in results for size in (*placed.layout.shape, *placed.layout.strides)]
        self._linkage = Linkage(
            tasks, slots, threads, Sizes(space, results=[*layouts, *reported]) if space else NO_SIZES
        )
        self._results = [
            (placed.layout.shape, placed.layout.strides, TO_TORCH[placed.dtype], device) for placed in results
        ]
        self._pool = ArenaPool.shared() if device == "cpu" else None  # on a GPU, torch's allocator knows the streams
        self.workspace_size = self._linkage.workspace_size
        self.fixed = Fit(None, self._linkage.arena_size, self.workspace_size, [*self._results])

    def fit(self, given: "array[int]") -> Fit | None:
        """None if the program does not take these open sizes."""
        if (sized := self._linkage.whole.sized(given)) is None:
            return None
        self._linkage.whole.give_back(sized)
        words, start, results = sized.results, 0, []
        for shape, _, dtype, device in self._results:
            middle, end = start + len(shape), start + 2 * len(shape)
            results.append((tuple(words[start:middle]), tuple(words[middle:end]), dtype, device))
            start = end
        return Fit(given, sized.arena_size, sized.arena_size + sized.scratch_size, results, words[start:])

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
        fit: Fit | None = None,
    ) -> list[torch.Tensor]:
        """The results. `workspace` is at least `workspace_size` bytes of uint8; `seconds` gains each step's time.

        `rows` names the steps for `torch.profiler`.
        """
        kept, kept_addresses = self.bind(weights)
        given, arena_size, workspace_size, layouts, _ = fit or self.fixed
        results = [allocate(*result) for result in layouts] if out is None else out
        pool = self._pool if workspace is None else None
        try:
            arena = pool.take(workspace_size) if pool else workspace
            if arena is None:
                arena = allocate_bytes(workspace_size, self._device)
        except AllocationError as error:
            raise WorkspaceError(str(error)) from None
        tensors = [arena, *inputs, *results]
        bases = array("q", addresses(tensors)) + kept_addresses
        tensors += kept
        try:
            self._linkage.run(tensors, bases, out is None, seconds, rows, given, arena_size)
        finally:
            if pool:
                pool.give(arena)
        return tensors[1 + len(inputs) : 1 + len(inputs) + len(results)]

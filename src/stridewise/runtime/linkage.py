"""Steps ready to run on tensors: an image for each run of native ones, with host callables between them."""

import itertools
import time
from array import array
from collections.abc import Hashable, Iterator, Mapping, Sequence

import torch

from stridewise.codegen.loader import llvm_lock
from stridewise.engines.dtypes import TO_TORCH
from stridewise.engines.procedure import Call, Host, Native, Operand, Ref
from stridewise.linking.link import NO_SIZES, Location, Sizes
from stridewise.linking.placement import ARENA_SLOT, Placement
from stridewise.linking.steps import Placed, Role, Step, Storage, Task
from stridewise.native.image import NO_FAULTS, Bound, Faults
from stridewise.runtime.launches import load

_Segment = tuple[Bound | None, list[Step]]  # an image with the step of each launch, or one host step


def _steps_of(tasks: Sequence[Task]) -> list[Step]:
    return [step for step, launches in tasks for _ in launches]


class Linkage:
    """Tasks, ready to run on a list of tensors that `slots` numbers, as for `Placement`.

    The first tensor has `workspace_size` bytes: the arena, then the threads' scratch. With open `sizes` all tasks are
    native, and `whole` tells a call's arena and scratch.
    """

    def __init__(
        self, tasks: Sequence[Task], slots: Mapping[Hashable, int], threads: int, sizes: Sizes = NO_SIZES
    ) -> None:
        self._placement = placement = Placement(tasks, slots)
        self._tasks, self._threads = tasks, threads
        self._places: dict[Step, list[Location]] = {}  # of the host steps that take bare addresses
        for step, _ in tasks:
            if isinstance(step.procedure, Host) and step.procedure.direct:
                places = [placement.locate(step, Ref(Operand(i))) for i in range(len(step.inputs + step.outputs))]
                self._places[step] = [*places, placement.workspace(step)]
        self._space, self.arena_size = sizes.space, placement.arena_size
        if self._space:
            self.whole = load(placement.launches(tasks), threads, sizes._replace(arena=placement.arena_size))
            self._segments: list[_Segment] = [(self.whole, _steps_of(tasks))]
        else:
            self._segments = self._link(tasks)
        self._one_by_one: list[_Segment] | None = None
        scratch = max((bound.scratch_size for bound, _ in self._segments if bound), default=0)
        self.workspace_size = placement.arena_size + scratch

    def _link(self, tasks: Sequence[Task]) -> list[_Segment]:
        segments: list[_Segment] = []
        for is_native, group in itertools.groupby(tasks, lambda task: isinstance(task.step.procedure, Native)):
            neighbours = list(group)
            if not is_native:
                segments += [(None, [step]) for step, _ in neighbours]
            elif launches := self._placement.launches(neighbours):
                segments.append((load(launches, self._threads, Sizes(self._space, guards=())), _steps_of(neighbours)))
        return segments

    def _profiled(self, rows: Mapping[Step, str]) -> Iterator[_Segment]:
        """Each step as a segment of its own, inside a range of `torch.profiler`."""
        if self._one_by_one is None:
            with llvm_lock:  # a space is not for several threads
                self._one_by_one = [segment for task in self._tasks for segment in self._link([task])]
        for segment in self._one_by_one:
            with torch.profiler.record_function(rows[segment[1][0]]):
                yield segment

    def run(
        self,
        tensors: list[torch.Tensor],
        bases: "array[int]",
        adopt: bool = False,
        seconds: dict[Step, float] | None = None,
        rows: Mapping[Step, str] | None = None,
        given: "array[int] | None" = None,
        arena_size: int = 0,
    ) -> Faults:
        """Run all; `bases` holds the tensors' addresses. Stops or raises after an image that reports a fault.

        With `adopt`, a tensor that a host call returns may take a result's place in `tensors`, which saves a copy.
        `rows` names the steps for `torch.profiler`. With open sizes, `whole` has taken the `given` ones and has said
        the `arena_size`.
        """
        scratch = bases[ARENA_SLOT] + (arena_size if given else self.arena_size)
        for bound, steps in self._segments if rows is None else self._profiled(rows):
            times: list[float] = []
            if bound is not None:
                sized = bound.sized(given) if given else None
                assert sized or not given
                if (faults := bound.run(bases, scratch, None if seconds is None else times, sized)) is not NO_FAULTS:
                    faults.raise_errors()
                    return faults
            else:
                started = time.perf_counter()
                self._run_on_host(steps[0], tensors, bases, adopt)
                if seconds is not None and tensors[ARENA_SLOT].is_cuda:
                    torch.cuda.synchronize(tensors[ARENA_SLOT].device)
                times.append(time.perf_counter() - started)
            if seconds is not None:
                for step, spent in zip(steps, times, strict=True):
                    seconds[step] = seconds.get(step, 0.0) + spent
        return NO_FAULTS

    def _view(self, placed: Placed, tensors: list[torch.Tensor]) -> torch.Tensor:
        slot, offset = self._placement.place(placed.storage)
        base, dtype = tensors[slot], TO_TORCH[placed.dtype]
        if base.dtype is not dtype:
            base = base.view(dtype)
        start = base.storage_offset() + offset // placed.dtype.size + placed.offset
        return base.as_strided(placed.layout.shape, placed.layout.strides, start)

    def _run_on_host(self, step: Step, tensors: list[torch.Tensor], bases: "array[int]", adopt: bool) -> None:
        if isinstance(step.procedure, Host) and step.procedure.direct:
            step.procedure.direct([bases[slot] + offset for slot, offset in self._places[step]])
            return
        inputs = [self._view(placed, tensors) for placed in step.inputs]
        outputs = [self._view(placed, tensors) for placed in step.outputs]
        if isinstance(step.procedure, Host):
            _, start = self._placement.workspace(step)
            step.procedure.run(inputs, outputs, tensors[ARENA_SLOT][start : start + step.procedure.workspace_size])
            return
        assert isinstance(step.procedure, Call)
        taken = {tensor.untyped_storage().data_ptr() for tensor in inputs}
        for placed, output, returned in zip(step.outputs, outputs, step.procedure.run(*inputs), strict=True):
            if adopt and _can_stand_for(returned, output, placed.storage) and returned.data_ptr() not in taken:
                slot = self._placement.slots[placed.storage]
                tensors[slot] = returned.as_strided(tensors[slot].shape, tensors[slot].stride()).detach()
                bases[slot] = returned.data_ptr()
                taken.add(returned.data_ptr())
            else:
                output.copy_(returned)


def _can_stand_for(returned: torch.Tensor, output: torch.Tensor, storage: Storage) -> bool:
    return (
        storage.role is Role.RESULT
        and (returned.shape, returned.dtype, returned.device) == (output.shape, output.dtype, output.device)
        and returned.untyped_storage().nbytes() == storage.size == output.nbytes
        and all(
            a == b or size == 1 for a, b, size in zip(returned.stride(), output.stride(), output.shape, strict=True)
        )
    )

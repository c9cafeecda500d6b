"""Steps linked over one arena: native ones in batches, with host callables between them."""

import time
from array import array
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from stridewise.engines.dtypes import TO_TORCH
from stridewise.engines.procedure import Call, Host, Launch, Native, Operand, Temp, aligned, temps_of
from stridewise.runtime.link import Batch, Linked, Location
from stridewise.runtime.memory import Lifetime, pack
from stridewise.runtime.steps import Placed, Role, Step, Storage

ARENA_SLOT = 0


class Task(NamedTuple):
    """A step, or the part of a native step that `launches` are."""

    step: Step
    launches: Sequence[Launch] = ()


class Linkage:
    """Tasks, ready to run on a list of tensors.

    `slots` gives the position in that list of every storage that is not in the arena, and of every `(step, temp)` that
    is kept. The arena is first.
    """

    def __init__(self, tasks: Sequence[Task], slots: Mapping[Hashable, int], threads: int) -> None:
        self._slots, self._threads = slots, threads
        self._offsets, self.arena_size = pack(self._lifetimes(tasks))
        self._segments: list[tuple[Any, list[Step]]] = []
        self._places: dict[Step, list[Location]] = {}  # of the host steps that take bare addresses
        pending: list[tuple[Linked, Step]] = []

        def flush() -> None:
            if pending:
                self._segments.append(
                    (Batch([linked for linked, _ in pending], threads), [step for _, step in pending])
                )
                pending.clear()

        for step, launches in tasks:
            if isinstance(step.procedure, Native):
                scratch = (ARENA_SLOT, self._offsets.get(step, 0))
                pending += [(Linked(launch, self._locator(step), scratch), step) for launch in launches]
            else:
                flush()
                self._segments.append((None, [step]))
                if isinstance(step.procedure, Host) and step.procedure.direct:
                    places = map(self._locator(step), map(Operand, range(len(step.inputs + step.outputs))))
                    self._places[step] = [*places, (ARENA_SLOT, self._offsets.get(step, 0))]
        flush()

    def _lifetimes(self, tasks: Sequence[Task]) -> dict[Hashable, Lifetime]:
        lives: dict[Hashable, Lifetime] = {}
        for now, (step, launches) in enumerate(tasks):
            tensors = step.inputs + step.outputs
            if isinstance(step.procedure, Native):
                used = {
                    buffer.position for launch in launches for buffer in launch.buffers if isinstance(buffer, Operand)
                }
                tensors = tuple(tensors[position] for position in sorted(used))
                own = self._threads * aligned(max((launch.scratch for launch in launches), default=0))
                for temp in temps_of(launches):
                    if (step, temp) not in self._slots:
                        lives[step, temp] = Lifetime(temp.size, now, now)
            else:
                own = step.procedure.workspace_size
            if own:
                lives[step] = Lifetime(own, now, now)
            for storage in (tensor.storage for tensor in tensors):
                if storage not in self._slots:
                    lives[storage] = Lifetime(storage.size, lives[storage].first if storage in lives else now, now)
        return lives

    def _place(self, key: Hashable) -> Location:
        return (self._slots[key], 0) if key in self._slots else (ARENA_SLOT, self._offsets[key])

    def _locator(self, step: Step) -> Callable[[Any], Location]:
        def locate(buffer: Operand | Temp) -> Location:
            if isinstance(buffer, Temp):
                return self._place((step, buffer))
            tensor = (step.inputs + step.outputs)[buffer.position]
            slot, offset = self._place(tensor.storage)
            return slot, offset + tensor.offset * tensor.dtype.size

        return locate

    def run(
        self,
        tensors: list[torch.Tensor],
        bases: "array[int]",
        adopt: bool = False,
        seconds: dict[Step, float] | None = None,
    ) -> bool:
        """Run all; `bases` holds the tensors' addresses. Stops and returns True if a kernel sets the status word.

        With `adopt`, a tensor that a host call returns may take a result's place in `tensors`, which saves a copy.
        """
        for batch, steps in self._segments:
            times: list[float] = []
            if batch is not None:
                if batch.run(bases, None if seconds is None else times):
                    return True
            else:
                started = time.perf_counter()
                self._run_on_host(steps[0], tensors, bases, adopt)
                if seconds is not None and tensors[ARENA_SLOT].is_cuda:
                    torch.cuda.synchronize(tensors[ARENA_SLOT].device)
                times.append(time.perf_counter() - started)
            if seconds is not None:
                for step, spent in zip(steps, times, strict=True):
                    seconds[step] = seconds.get(step, 0.0) + spent
        return False

    def _view(self, placed: Placed, tensors: list[torch.Tensor]) -> torch.Tensor:
        slot, offset = self._place(placed.storage)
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
            start = self._offsets.get(step, 0)
            step.procedure.run(inputs, outputs, tensors[ARENA_SLOT][start : start + step.procedure.workspace_size])
            return
        assert isinstance(step.procedure, Call)
        taken = {tensor.untyped_storage().data_ptr() for tensor in inputs}
        for placed, output, returned in zip(step.outputs, outputs, step.procedure.run(*inputs), strict=True):
            if adopt and _can_stand_for(returned, output, placed.storage) and returned.data_ptr() not in taken:
                slot = self._slots[placed.storage]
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

"""Where each buffer of a list of steps lies: in a tensor of its own, or at an offset in the arena."""

import functools
from collections.abc import Hashable, Iterable, Mapping, Sequence

from stridewise.engines.procedure import Native, Operand, Ref, Temp, temps_of
from stridewise.linking.constants import is_constant
from stridewise.linking.link import Located, Location
from stridewise.linking.steps import Placed, Step, Storage, Task
from stridewise.native.arena import Lifetime, pack

ARENA_SLOT = 0


def arrange(
    steps: Sequence[Step], inputs: Sequence[Storage], results: Sequence[Placed]
) -> tuple[list[Task], list[Hashable], dict[Hashable, int]]:
    """What runs at each call, the constants that it reads, and the slots: arena, inputs, results, then constants."""
    tasks, kept = [], {}
    for step in steps:
        if is_constant(step):
            continue
        native = step.procedure if isinstance(step.procedure, Native) else None
        tasks.append(Task(step, native.run if native else ()))
        buffers = {buffer for launch in tasks[-1].launches for buffer in launch.buffers}
        read = [placed for i, placed in enumerate(step.inputs) if not native or Operand(i) in buffers]
        keys: list[Hashable] = [placed.storage for placed in read if placed.storage.constant]
        kept.update(dict.fromkeys(keys + [(step, temp) for temp in (native.kept if native else ()) if temp in buffers]))
    order = [*inputs, *(placed.storage for placed in results), *kept]
    return tasks, list(kept), {key: slot for slot, key in enumerate(order, ARENA_SLOT + 1)}


class Placement:
    """`slots` numbers the base address of each storage outside the arena, and of each `(step, temp)` that is kept.

    The arena is base 0. The threads' scratch is no part of it, so a placement holds for any number of threads.
    """

    def __init__(self, tasks: Sequence[Task], slots: Mapping[Hashable, int]) -> None:
        self.slots = slots
        self._offsets, self.arena_size = pack(self._lifetimes(tasks))

    def _lifetimes(self, tasks: Sequence[Task]) -> dict[Hashable, Lifetime]:
        lives: dict[Hashable, Lifetime] = {}
        for now, (step, launches) in enumerate(tasks):
            tensors = step.inputs + step.outputs
            if isinstance(step.procedure, Native):
                used = {
                    buffer.position for launch in launches for buffer in launch.buffers if isinstance(buffer, Operand)
                }
                tensors = tuple(tensors[position] for position in sorted(used))
                for temp in temps_of(launches):
                    if (step, temp) not in self.slots:
                        lives[step, temp] = Lifetime(temp.size, now, now)
            elif step.procedure.workspace_size:
                lives[step] = Lifetime(step.procedure.workspace_size, now, now)
            for storage in (tensor.storage for tensor in tensors):
                if storage not in self.slots:
                    lives[storage] = Lifetime(storage.size, lives[storage].first if storage in lives else now, now)
        return lives

    def place(self, key: Hashable) -> Location:
        return (self.slots[key], 0) if key in self.slots else (ARENA_SLOT, self._offsets[key])

    def workspace(self, step: Step) -> Location:
        """A host step's own memory."""
        return ARENA_SLOT, self._offsets.get(step, 0)

    def locate(self, step: Step, ref: Ref) -> Location:
        if isinstance(ref.buffer, Temp):
            slot, offset = self.place((step, ref.buffer))
            return slot, offset + ref.offset
        assert isinstance(ref.buffer, Operand), f"a step's launch points at {ref}"
        tensor = (step.inputs + step.outputs)[ref.buffer.position]
        slot, offset = self.place(tensor.storage)
        return slot, offset + tensor.offset * tensor.dtype.size + ref.offset

    def launches(self, tasks: Iterable[Task]) -> list[Located]:
        """What `link` takes."""
        return [Located(launch, functools.partial(self.locate, step)) for step, part in tasks for launch in part]

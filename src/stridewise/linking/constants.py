"""What a program computes from weights and literals alone: the jobs, and names for their results."""

import weakref
from collections.abc import Hashable, Iterable, Sequence

from stridewise.engines.procedure import Launch, Native, Operand, Ref, Table
from stridewise.linking.steps import Placed, Role, Step, Task


class Recipe:
    """How a constant is made from which weights. One recipe gives the same bytes, whatever program it comes from."""


_recipes: "weakref.WeakValueDictionary[Hashable, Recipe]" = weakref.WeakValueDictionary()


def _recipe(*parts: Hashable) -> Recipe:
    """Equal parts give the same object, so that no comparison walks down a long chain of steps."""
    return _recipes.setdefault(parts, Recipe())


def is_constant(step: Step) -> bool:
    return all(placed.storage.role is Role.KEPT for placed in step.outputs)


class Job:
    """A task that makes constants, with the sizes of what it makes and the storages that it reads."""

    def __init__(self, task: Task, makes: dict[Hashable, int], reads: Iterable[Placed]) -> None:
        self.task, self.makes, self.reads = task, makes, list(reads)


def jobs_of(steps: Sequence[Step]) -> Iterable[Job]:
    for step in steps:
        native = step.procedure if isinstance(step.procedure, Native) else None
        if is_constant(step):
            task = Task(step, native.prepare + native.run if native else ())
            yield Job(task, {placed.storage: placed.storage.size for placed in step.outputs}, step.inputs)
        elif native and native.prepare:
            used = {b.position for launch in native.prepare for b in launch.buffers if isinstance(b, Operand)}
            makes: dict[Hashable, int] = {(step, temp): temp.size for temp in native.kept}
            yield Job(Task(step, native.prepare), makes, (step.inputs[position] for position in sorted(used)))


def _describe(launch: Launch, step: Step, names: dict[Hashable, Hashable]) -> Hashable:
    """A launch apart from its step, whose shapes it may not depend on. Temps are named in order of appearance."""

    def argument(value: object) -> Hashable:
        if not isinstance(value, Ref):
            return repr(value)  # 0.0 equals -0.0
        if isinstance(value.buffer, Table):
            return value.buffer.array.tobytes(), value.offset
        if isinstance(value.buffer, Operand):
            placed = step.inputs[value.buffer.position]
            return names[placed.storage], placed.offset, value.offset
        return names.setdefault(
            (step, value.buffer), sum(isinstance(k, tuple) and k[0] is step for k in names)
        ), value.offset

    return launch.kernel, launch.signature, launch.items, tuple(map(argument, launch.words))


def name_results(jobs: Sequence[Job], names: dict[Hashable, Hashable]) -> dict[Hashable, Recipe]:
    """The recipe of all that the jobs make. `names` has the weights and the literals, and gains the rest."""
    recipes: dict[Hashable, Recipe] = {}
    for job in jobs:
        step = job.task.step
        if is_constant(step):
            how = _recipe(step.identity, *((names[placed.storage], placed.offset) for placed in job.reads))
        else:
            local = {placed.storage: names[placed.storage] for placed in job.reads}
            how = _recipe(*(_describe(launch, step, local) for launch in job.task.launches))  # type: ignore[arg-type]
        for index, key in enumerate(job.makes):
            names[key] = recipes[key] = _recipe(how, index)
    return recipes

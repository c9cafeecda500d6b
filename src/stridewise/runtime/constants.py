"""Everything a program computes from weights and literals alone: folded norms, packed filters."""

import weakref
from array import array
from collections.abc import Hashable, Iterable, Sequence

import torch

from stridewise.engines.dtypes import TO_TORCH
from stridewise.engines.procedure import Launch, Native, Operand, Ref, Table
from stridewise.native.arena import aligned
from stridewise.runtime.linkage import Linkage
from stridewise.runtime.memory import allocate_bytes
from stridewise.runtime.placement import Task
from stridewise.runtime.steps import Placed, Role, Step, Storage
from stridewise.runtime.weights import SMALL_IN_ALL, WeightSet


class _Recipe:
    """How a constant is made from which weights. One recipe gives the same bytes, whatever program it comes from."""


_recipes: "weakref.WeakValueDictionary[Hashable, _Recipe]" = weakref.WeakValueDictionary()


def _recipe(*parts: Hashable) -> _Recipe:
    """Equal parts give the same object, so that no comparison walks down a long chain of steps."""
    return _recipes.setdefault(parts, _Recipe())


# Weight sets own the constants. This index lets every shape, and every graph captured for a model, share them.
_made: "weakref.WeakValueDictionary[_Recipe, torch.Tensor]" = weakref.WeakValueDictionary()


def is_constant(step: Step) -> bool:
    return all(placed.storage.role is Role.KEPT for placed in step.outputs)


def literal(placed: Placed, device: str) -> torch.Tensor:
    dtype = TO_TORCH[placed.dtype]
    with torch.inference_mode(False):
        exact = torch.tensor(
            placed.storage.number, dtype=torch.float64 if dtype.is_floating_point else None, device="cpu"
        )
        return exact.to(device, dtype)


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


def name_results(jobs: Sequence[Job], names: dict[Hashable, Hashable]) -> dict[Hashable, _Recipe]:
    """The recipe of all that the jobs make. `names` has the weights and the literals, and gains the rest."""
    recipes: dict[Hashable, _Recipe] = {}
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


def compute(
    steps: Sequence[Step], wanted: Iterable[Hashable], weights: WeightSet, threads: int, device: str
) -> dict[Hashable, torch.Tensor]:
    """The tensor for each wanted key, a constant storage or a kept `(step, temp)`. Only what is missing is made."""
    weights.verify()
    jobs = list(jobs_of(steps))
    found: dict[Hashable, torch.Tensor] = {}
    names: dict[Hashable, Hashable] = {}
    for placed in (placed for step in steps for placed in step.inputs):
        storage = placed.storage
        if storage.role is Role.WEIGHT:
            found[storage], names[storage] = weights.tensors[storage.index], weights.tokens[storage.index]
        elif storage.role is Role.LITERAL and storage not in found:
            found[storage], names[storage] = literal(placed, device), (repr(storage.number), placed.dtype, device)

    recipes = name_results(jobs, names)
    found |= {key: tensor for key, recipe in recipes.items() if (tensor := _made.get(recipe)) is not None}

    wanted = list(wanted)
    missing, tasks = {key for key in wanted if key not in found}, []
    fresh: dict[Hashable, int] = {}
    for job in reversed(jobs):
        if not missing.isdisjoint(job.makes):
            tasks.append(job.task)
            fresh.update(job.makes)
            missing.update(placed.storage for placed in job.reads if placed.storage not in found)
    if tasks:
        kept = _carve({key: fresh[key] for key in wanted if key in fresh}, device)
        # What is only a stage on the way stays out of `found`, and so lives in the arena.
        found = {key: tensor for key, tensor in found.items() if key not in fresh} | kept
        _run(tasks[::-1], found, threads, device)
        _made.update({recipes[key]: tensor for key, tensor in kept.items()})
    if weights.frozen:  # a small weight that kernels read in place, such as a bias, stays in step with the packed ones
        raw = [key for key in wanted if isinstance(key, Storage) and key.role is Role.WEIGHT]
        found |= {key: _copy(found[key]) for key in raw if found[key].untyped_storage().nbytes() <= SMALL_IN_ALL}
    return {key: found[key] for key in wanted}


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    with torch.inference_mode(False):
        storage = tensor.untyped_storage().clone()
        return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _carve(sizes: dict[Hashable, int], device: str) -> dict[Hashable, torch.Tensor]:
    """One allocation for all, which can then lie on huge pages."""
    slab = allocate_bytes(sum(map(aligned, sizes.values())), device)
    with torch.inference_mode(False):
        return dict(zip(sizes, slab.split([aligned(size) for size in sizes.values()]), strict=True))


def _run(tasks: Sequence[Task], tensors: dict[Hashable, torch.Tensor], threads: int, device: str) -> None:
    linkage = Linkage(tasks, {key: slot for slot, key in enumerate(tensors, 1)}, threads)
    operands = [allocate_bytes(linkage.workspace_size, device), *tensors.values()]
    linkage.run(operands, array("q", map(torch.Tensor.data_ptr, operands)))
    if device != "cpu" and not torch.cuda.is_current_stream_capturing():
        torch.cuda.current_stream(device).synchronize()  # later calls may come on other streams

"""Makes a program's constants, such as folded norms and packed filters, as tensors that programs share."""

import weakref
from array import array
from collections.abc import Hashable, Iterable, Sequence

import torch

from stridewise.engines.dtypes import TO_TORCH
from stridewise.linking.constants import Recipe, jobs_of, name_results
from stridewise.linking.steps import Placed, Role, Step, Storage, Task
from stridewise.native.arena import aligned
from stridewise.runtime.linkage import Linkage
from stridewise.runtime.memory import allocate_bytes
from stridewise.runtime.weights import SMALL_IN_ALL, WeightSet

# Weight sets own the constants. This index lets every shape, and every graph captured for a model, share them.
_made: "weakref.WeakValueDictionary[Recipe, torch.Tensor]" = weakref.WeakValueDictionary()


def literal(placed: Placed, device: str) -> torch.Tensor:
    dtype = TO_TORCH[placed.dtype]
    with torch.inference_mode(False):
        exact = torch.tensor(
            placed.storage.number, dtype=torch.float64 if dtype.is_floating_point else None, device="cpu"
        )
        return exact.to(device, dtype)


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

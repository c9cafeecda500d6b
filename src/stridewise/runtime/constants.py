"""Makes a program's constants, such as folded norms and packed filters, as tensors that programs share."""

import weakref
from array import array
from collections.abc import Container, Hashable, Iterable, Iterator, Sequence

import torch

from stridewise.engines.dtypes import TO_TORCH
from stridewise.linking.constants import Job, Recipe, jobs_of, name_results
from stridewise.linking.steps import Placed, Role, Step, Storage
from stridewise.native.arena import aligned
from stridewise.runtime.linkage import Linkage
from stridewise.runtime.memory import allocate_bytes, allocate_lasting
from stridewise.runtime.weights import WeightSet, copied

_BATCH = 8 << 20  # bytes of weights that are copied for packing at one time, unless one weight is larger
_SMALL = 1 << 20  # bytes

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
    jobs = list(jobs_of(steps))
    tokens = weights.tokens(storage.index for job in jobs for storage in _weights_of(job))
    found: dict[Hashable, torch.Tensor] = {}
    names: dict[Hashable, Hashable] = {}
    for placed in (placed for step in steps for placed in step.inputs):
        storage = placed.storage
        if storage.role is Role.WEIGHT:
            found[storage], names[storage] = weights.tensors[storage.index], tokens.get(storage.index)
        elif storage.role is Role.LITERAL and storage not in found:
            found[storage], names[storage] = literal(placed, device), (repr(storage.number), placed.dtype, device)

    recipes = name_results(jobs, names)
    found |= {key: tensor for key, recipe in recipes.items() if (tensor := _made.get(recipe)) is not None}

    wanted = list(wanted)
    missing, needed = {key for key in wanted if key not in found}, []
    fresh: dict[Hashable, int] = {}
    for job in reversed(jobs):
        if not missing.isdisjoint(job.makes):
            needed.append(job)
            fresh.update(job.makes)
            missing.update(placed.storage for placed in job.reads if placed.storage not in found)
    if needed:
        kept = _carve({key: fresh[key] for key in wanted if key in fresh and key not in found}, device)
        # What is only a stage on the way, or is there already, gets no tensor, and so lives in the arena.
        tensors = {key: tensor for key, tensor in found.items() if key not in fresh} | kept
        if _run(needed[::-1], tensors, weights, threads, device):
            _made.update({recipes[key]: tensor for key, tensor in kept.items()})
        found |= kept
    if weights.frozen:  # a small weight that kernels read in place, such as a bias, stays in step with the packed ones
        raw = [key for key in wanted if isinstance(key, Storage) and key.role is Role.WEIGHT]
        found |= {key: copied(found[key]) for key in raw if found[key].untyped_storage().nbytes() <= _SMALL}
    return {key: found[key] for key in wanted}


def _weights_of(job: Job) -> set[Storage]:
    return {placed.storage for placed in job.reads if placed.storage.role is Role.WEIGHT}


def _carve(sizes: dict[Hashable, int], device: str) -> dict[Hashable, torch.Tensor]:
    """One allocation for all, which can then lie on huge pages."""
    slab = allocate_lasting(sum(map(aligned, sizes.values())), device)
    with torch.inference_mode(False):
        return dict(zip(sizes, slab.split([aligned(size) for size in sizes.values()]), strict=True))


def _batches(jobs: Sequence[Job], kept: Container[Hashable], weights: WeightSet) -> Iterator[list[Job]]:
    """Runs of jobs that read few weights. What is not `kept` is made and used within one run."""
    last_read = {placed.storage: index for index, job in enumerate(jobs) for placed in job.reads}
    batch, size, end = [], 0, 0
    for index, job in enumerate(jobs):
        batch.append(job)
        size += sum(weights.tensors[storage.index].nbytes for storage in _weights_of(job))
        end = max([end, *(last_read.get(key, 0) for key in job.makes if key not in kept)])  # type: ignore[call-overload]
        if (size >= _BATCH and index >= end) or index == len(jobs) - 1:
            yield batch
            batch, size = [], 0


def _run(
    jobs: Sequence[Job], found: dict[Hashable, torch.Tensor], weights: WeightSet, threads: int, device: str
) -> bool:
    """False if a weight no longer has the values that its token names, so that the results must not be shared."""
    faithful = True
    for batch in _batches(jobs, found, weights):
        tensors = dict(found)
        for storage in set().union(*map(_weights_of, batch)):
            tensors[storage], agrees = weights.steady(storage.index)
            faithful &= agrees
        linkage = Linkage([job.task for job in batch], {key: slot for slot, key in enumerate(tensors, 1)}, threads)
        operands = [allocate_bytes(linkage.workspace_size, device), *tensors.values()]
        linkage.run(operands, array("q", map(torch.Tensor.data_ptr, operands)))
    if device != "cpu" and not torch.cuda.is_current_stream_capturing():
        torch.cuda.current_stream(device).synchronize()  # later calls may come on other streams
    return faithful

"""Set-up that succeeds on every rank or raises on every rank, so that a mistake never turns into a hang."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist

from stridewise.errors import ArgumentError, Error


def agree(group: dist.ProcessGroup, device: torch.device, set_up: Callable[[], Mapping[str, object]]) -> None:
    """Run `set_up` on this rank, and check that it returns the same settings on all. A collective."""
    try:
        settings = set_up()
    except Error as error:
        _gather(group, device, str(error))
        raise
    outcomes = _gather(group, device, dict(settings))
    for rank, outcome in enumerate(outcomes):
        if isinstance(outcome, str):
            raise ArgumentError(f"{outcome} (on rank {rank})")
    first = outcomes[0]
    for rank, other in enumerate(outcomes):
        for name in {**first, **other}:
            if first.get(name) != other.get(name):
                raise ArgumentError(
                    f"dgc: ranks are configured differently: {name} is {first.get(name)!r} on rank 0, "
                    f"but {other.get(name)!r} on rank {rank}"
                )


def _gather(group: dist.ProcessGroup, device: torch.device, outcome: object) -> list[Any]:
    outcomes: list[Any] = [None] * group.size()
    # NCCL sends objects from the current device, which is the first GPU on every rank unless the user has set it.
    with torch.accelerator.device_index(device.index):
        dist.all_gather_object(outcomes, outcome, group=group)
    return outcomes

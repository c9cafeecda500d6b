"""Loads a `torch.distributed.checkpoint` that another number of ranks has written."""

from typing import Any

import torch
from torch.distributed.checkpoint import DefaultLoadPlanner, LoadPlan, ReadItem

from stridewise.distributed.checkpoint import OF_ONE_RANK


class DGCLoadPlanner(DefaultLoadPlanner):
    """For `dcp.load(state, planner=DGCLoadPlanner())`: in another world size each rank gets the ranks' mean state.

    Their tensors are added up as they are read, so the memory does not grow with their number.
    """

    def create_local_plan(self) -> LoadPlan:
        """Ask for every saved rank's tensor in place of one that the checkpoint lacks."""
        metadata: Any = self.metadata
        saved: dict[str, list[str]] = {}
        for key in filter(OF_ONE_RANK.search, metadata.state_dict_metadata):
            saved.setdefault(OF_ONE_RANK.sub("", key), []).append(key)
        self._weights: dict[str, float] = {}
        for key in list(filter(OF_ONE_RANK.search, self.state_dict)):
            parts = saved.get(OF_ONE_RANK.sub("", key))
            if parts and key not in parts:
                self.state_dict.update(dict.fromkeys(parts, self.state_dict.pop(key).zero_()))
                self._weights.update(dict.fromkeys(parts, 1 / len(parts)))
        return super().create_local_plan()

    def resolve_tensor(self, read_item: ReadItem) -> torch.Tensor:
        """Where to read an item to."""
        tensor = super().resolve_tensor(read_item)
        return torch.empty_like(tensor) if read_item.dest_index.fqn in self._weights else tensor

    def commit_tensor(self, read_item: ReadItem, tensor: torch.Tensor) -> None:
        """Add a rank's part to the mean."""
        if weight := self._weights.get(read_item.dest_index.fqn):
            super().resolve_tensor(read_item).add_(tensor, alpha=weight)

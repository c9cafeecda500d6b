"""Saving and loading velocities and residuals, which differ from rank to rank.

A checkpoint is {"state": {index: {key: tensor}}}, as an optimizer's is, with a header under "dgc". A key such as
"residual.rank_0_of_2" is one rank's tensor, and a plain "residual" holds for every rank. `torch.distributed.checkpoint`
stores one copy of each key, and loads only the keys that a new optimizer has, so they are the same at every step.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from stridewise.distributed.compressor import RESIDUAL, VELOCITY, Buffers, Compressor
from stridewise.distributed.transport import Traffic
from stridewise.errors import FormatError

VERSION = 2
OF_ONE_RANK = re.compile(r"\.rank_\d+_of_\d+$")


def _key(name: str, rank: int, ranks: int) -> str:
    return f"{name}.rank_{rank}_of_{ranks}"


def _from_version_1(header: Mapping[str, Any], state: Mapping[int, Any]) -> dict[int, Any]:
    """There the header's scope says whether compressed tensors are one rank's, stacked over ranks, or their mean."""
    scope, ranks, result = header["scope"], int(header["world_size"]), dict(state)
    for index, saved in state.items():
        if RESIDUAL in saved and scope == "rank":
            result[index] = {_key(name, header["rank"], ranks): tensor for name, tensor in saved.items()}
        elif RESIDUAL in saved and scope == "all":
            result[index] = {_key(name, rank, ranks): saved[name][rank] for name in saved for rank in range(ranks)}
    return result


def _dotted(saved: Mapping[str, Any]) -> dict[str, Any]:
    """`flatten_optimizer_state_dict` hands a key with a dot back as a nested dict."""
    nested = {f"{name}.{key}": x for name, part in saved.items() if isinstance(part, dict) for key, x in part.items()}
    return {name: x for name, x in saved.items() if not isinstance(x, dict)} | nested


class Loaded(NamedTuple):
    buffers: dict[torch.Tensor, Buffers]
    compressed: set[torch.Tensor]
    steps: int
    traffic: Traffic


class Checkpointed(Compressor):
    """A compressor with `full_state_dict`, and the parts of `state_dict` and `load_state_dict` that concern DGC."""

    def state_dict(self) -> dict[str, Any]:
        """This rank's state. Like an optimizer's, it refers to the live tensors."""
        raise NotImplementedError

    def full_state_dict(self, per_rank: bool = True) -> dict[str, Any]:
        """A copy of the state of all ranks on the CPU, which loads into any world size. Every rank must call this.

        The same world size resumes exactly. In another, each rank starts from the mean velocity and residual, which
        keeps the update that is still owed. With `per_rank=False` only those means are stored, in 1/N of the space.
        """
        saved = self.state_dict()
        for index, buffers in sorted(saved["state"].items()):
            saved["state"][index] = {}
            for key in sorted(buffers):
                saved["state"][index] |= self._collect(key, buffers[key], per_rank)
        return saved

    def _collect(self, key: str, tensor: torch.Tensor, per_rank: bool) -> Buffers:
        name, ranks = OF_ONE_RANK.sub("", key), self._group.size()
        own = tensor.clone(memory_format=torch.contiguous_format)
        if name == key:
            return {name: own.cpu()}
        if not per_rank:
            dist.all_reduce(own, group=self._group)
            return {name: own.div_(ranks).cpu()}
        parts = [torch.empty_like(own) for _ in range(ranks)]
        dist.all_gather(parts, own, group=self._group)
        return {_key(name, rank, ranks): part.cpu() for rank, part in enumerate(parts)}

    def _own_key(self, name: str) -> str:
        return _key(name, self._group.rank(), self._group.size())

    def _write(self, params: Sequence[torch.Tensor]) -> tuple[dict[str, Any], dict[int, Buffers]]:
        """The header and the state."""
        self._check_attached()
        state = {
            index: {self._own_key(name) if RESIDUAL in buffers else name: tensor for name, tensor in buffers.items()}
            for index, buffers in enumerate(map(self._buffers, params))
            if buffers
        }
        compressed = [index for index, param in enumerate(params) if param in self._compressed]
        header = {"version": VERSION, "steps": self.steps, "traffic": asdict(self.traffic), "compressed": compressed}
        return header, state

    def _read(self, saved: Any, params: Sequence[torch.Tensor]) -> Loaded:
        """Check a checkpoint, and take from it what belongs to this rank."""
        self._check_attached()
        try:
            groups = saved.get("param_groups", ())
            header, state = dict(saved.get("dgc") or groups[0]["dgc"]), dict(saved["state"])
            # `set_state_dict` calls parameters by their names.
            labels = [label for group in groups for label in group["params"]] or range(len(params))
        except (AttributeError, LookupError, TypeError, ValueError):
            raise FormatError("dgc: expects the result of a DGC state_dict() or full_state_dict()") from None
        if (version := header.get("version")) not in (1, VERSION):
            raise FormatError(f"dgc: the checkpoint has format version {version}, but we read 1 and {VERSION}")
        indices = {label: index for index, label in enumerate(labels)}
        if len(indices) != len(params) or not all(i in indices and isinstance(b, Mapping) for i, b in state.items()):
            raise FormatError(f"dgc: the checkpoint is not of a model with {len(params)} parameters")
        state = {indices[label]: _dotted(buffers) for label, buffers in state.items()}
        try:
            loaded = Loaded({}, set(), int(header["steps"]), Traffic(**header["traffic"]))
            if version == 1:
                header["compressed"] = [index for index, buffers in state.items() if RESIDUAL in buffers]
                state = _from_version_1(header, state)
            compressed = set(header.get("compressed", ()))
        except (LookupError, TypeError, ValueError) as error:
            raise FormatError(f"dgc: the checkpoint is damaged: {error!r}") from error
        for index, param in enumerate(params):
            buffers = self._read_buffers(state.get(index, {}), index, param)
            if index not in compressed:
                buffers.pop(RESIDUAL, None)
            elif self._compresses(param, loaded.steps):
                loaded.compressed.add(param)
            elif RESIDUAL in buffers:
                raise FormatError(
                    f"dgc: the checkpoint holds a residual for parameter {index}, which would be lost: with this "
                    f"dense_below and rampup_begin_step the parameter is dense at step {loaded.steps}"
                )
            loaded.buffers[param] = buffers
        return loaded

    def _read_buffers(self, saved: Mapping[str, Any], index: int, param: torch.Tensor) -> Buffers:
        parts: dict[str, Buffers] = {}
        for key, tensor in saved.items():
            found = list(tensor.shape) if isinstance(tensor, torch.Tensor) else type(tensor).__name__
            if found != list(param.shape):
                raise FormatError(
                    f"dgc: the checkpoint's {key} of parameter {index} is {found}, but must be {list(param.shape)}"
                )
            parts.setdefault(OF_ONE_RANK.sub("", str(key)), {})[key] = tensor.detach()
        if set(parts) not in (set(), {VELOCITY}, {VELOCITY, RESIDUAL}):
            raise FormatError(f"dgc: the checkpoint has {list(saved)} for parameter {index}")
        return {name: self._zeros(param).copy_(self._share(name, tensors)) for name, tensors in parts.items()}

    def _share(self, name: str, tensors: Buffers) -> torch.Tensor:
        """This rank's own tensor, or else the mean of all that another world size has left."""
        for key in (self._own_key(name), name):
            if key in tensors:
                return tensors[key]
        if set(tensors) == {_key(name, rank, len(tensors)) for rank in range(len(tensors))}:
            return torch.stack(list(tensors.values())).mean(0)
        raise FormatError(
            f"dgc: this is rank {self._group.rank()} of {self._group.size()}, but the checkpoint holds only "
            f"{', '.join(tensors)}. Save state_dict() on every rank, or full_state_dict() once."
        )

    def _restore(self, loaded: Loaded) -> None:
        for param, buffers in loaded.buffers.items():
            self._buffers(param).clear()
            self._buffers(param).update(self._blank_buffers(param) | buffers)
        self._compressed, self.steps = loaded.compressed, loaded.steps
        self.traffic, self.last_traffic = loaded.traffic, Traffic()
        self._watch.restart()

"""What DistributedDataParallel and GradScaler keep to themselves."""

import functools
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves

_scaling: list[torch.amp.GradScaler] = []  # of the backward pass that is running


def unwrap_compiled(model: object) -> object:
    """The module inside `torch.compile(module)`; anything else as it is."""
    return getattr(model, "_orig_mod", model)


def reduced_parameters(ddp: DistributedDataParallel) -> dict[str, torch.Tensor]:
    """The parameters in DDP's dense buckets by name: those that required a gradient when it was made."""
    reduced = {param for bucket in ddp.reducer._get_zeros_like_grad_buckets() for param in bucket.parameters()}
    return {name: param for name, param in ddp.module.named_parameters() if param in reduced}


def has_sparse_gradients(ddp: DistributedDataParallel) -> bool:
    tables = (m for m in ddp.module.named_modules() if isinstance(m[1], torch.nn.Embedding | torch.nn.EmbeddingBag))
    return any(
        table.sparse and table.weight.requires_grad and f"{name}.weight" not in ddp.parameters_to_ignore
        for name, table in tables
    )


def overlooked_parameters(ddp: DistributedDataParallel) -> dict[torch.Tensor, str]:
    """The parameters that DDP leaves out only because they were frozen when it was made, with their names."""
    reduced = set(reduced_parameters(ddp).values())
    named = ddp.module.named_parameters()
    return {param: name for name, param in named if param not in reduced and name not in ddp.parameters_to_ignore}


def bypasses_buckets(ddp: DistributedDataParallel) -> str | None:
    """The setting, if any, under which DDP does not pass every bucket to a communication hook."""
    if getattr(ddp, "skip_all_reduce_unused_params", False):
        return "skip_all_reduce_unused_params=True"
    if getattr(ddp, "_use_python_reducer", False):
        return "optimize_ddp='python_reducer'"
    if getattr(ddp, "_delay_all_reduce_all_params", False):
        return "all parameters in delay_all_reduce_named_params"
    return None


def averages_over_active_ranks(ddp: DistributedDataParallel) -> bool:
    """Whether `join(divide_by_initial_world_size=False)` is in force. DDP leaves all dividing to a hook."""
    return ddp._join_config.enable and not ddp._divide_by_initial_world_size


def in_backward() -> bool:
    """False where a rank that has joined calls the hook, with zeros, to match the collectives of the others."""
    return torch._C._current_graph_task_id() != -1


def running_scaler() -> torch.amp.GradScaler | None:
    """The scaler, if any, whose scaled loss the running backward pass has come through."""
    return _scaling[0] if _scaling else None


def _note_scaler(scaler: torch.amp.GradScaler, _: torch.Tensor) -> None:
    _scaling[:] = [scaler]
    torch.autograd.Variable._execution_engine.queue_callback(_scaling.clear)


@functools.cache
def watch_scalers() -> None:
    """Have scaled losses report to `running_scaler`. Nothing else tells a hook that its gradients are scaled."""
    scale = torch.amp.GradScaler.scale

    @functools.wraps(scale)
    def watched(self: torch.amp.GradScaler, outputs: Any) -> Any:
        scaled = scale(self, outputs)
        for loss in tree_leaves(scaled) if self.is_enabled() else ():
            if isinstance(loss, torch.Tensor) and loss.requires_grad:
                loss.register_hook(functools.partial(_note_scaler, self))
        return scaled

    torch.amp.GradScaler.scale = watched  # type: ignore[method-assign]

"""What DistributedDataParallel keeps to itself."""

import torch
from torch.nn.parallel import DistributedDataParallel


def unwrap_compiled(model: object) -> object:
    """The module inside `torch.compile(module)`; anything else as it is."""
    return getattr(model, "_orig_mod", model)


def reduced_parameters(ddp: DistributedDataParallel) -> tuple[dict[str, torch.Tensor], bool]:
    """The parameters in DDP's buckets by name, and whether any of them has sparse gradients."""
    names: dict[torch.Tensor, str] = {}
    sparse = False
    for prefix, module in ddp.module.named_modules():
        for name, param in module.named_parameters(recurse=False):
            if param.requires_grad and f"{prefix}.{name}" not in ddp.parameters_to_ignore:
                names.setdefault(param, f"{prefix}.{name}".lstrip("."))
                sparse |= isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag) and module.sparse
    return {name: param for param, name in names.items()}, sparse


def bypasses_buckets(ddp: DistributedDataParallel) -> str | None:
    """The setting, if any, under which DDP does not pass every bucket to a communication hook."""
    if getattr(ddp, "skip_all_reduce_unused_params", False):
        return "skip_all_reduce_unused_params=True"
    if getattr(ddp, "_use_python_reducer", False):
        return "optimize_ddp='python_reducer'"
    return None


def averages_over_active_ranks(ddp: DistributedDataParallel) -> bool:
    """Whether `join(divide_by_initial_world_size=False)` is in force. DDP leaves all dividing to a hook."""
    return ddp._join_config.enable and not ddp._divide_by_initial_world_size


def in_backward() -> bool:
    """False where a rank that has joined calls the hook, with zeros, to match the collectives of the others."""
    return torch._C._current_graph_task_id() != -1

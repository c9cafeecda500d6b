"""AOTAutograd's joint graph, and its division into a forward and a backward graph."""

import torch
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput
from torch._functorch.partitioners import default_partition, must_recompute
from torch._guards import TracingContext
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

__all__ = [
    "default_partition",
    "has_storage",
    "is_backward",
    "is_checkpointed",
    "keep_saved_tensors",
    "mark_backward",
    "must_recompute",
    "must_save",
    "overwritten_inputs",
    "size_hint",
]


def has_storage(tensor: torch.Tensor) -> bool:
    """A gradient under `is_grads_batched` has none."""
    return torch._C._has_storage(tensor)


def is_backward(node: Node) -> bool:
    return node.meta.get("partitioner_tag") == "is_backward"


def mark_backward(node: Node) -> None:
    node.meta["partitioner_tag"] = "is_backward"


def is_checkpointed(node: Node) -> bool:
    """Whether activation checkpointing has already decided between saving and recomputing it."""
    return "recompute" in node.meta


def must_save(node: Node) -> None:
    node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def overwritten_inputs(joint: Graph) -> set[str]:
    """The names of the inputs that AOTAutograd writes new values to, once the forward graph has run."""
    outputs = joint.output_node().meta.get("desc", ())
    written = [output.mutated_input for output in outputs if isinstance(output, InputMutationAOTOutput)]
    return {node.name for node in joint.find_nodes(op="placeholder") if node.meta.get("desc") in written}


def keep_saved_tensors() -> None:
    """Tell AOTAutograd that the backward graph now being compiled overwrites no saved tensor.

    It assumes otherwise, and would then refuse `retain_graph=True` once a backward pass has run without it.
    """
    context = TracingContext.try_get()
    if context is not None and context.fw_metadata is not None:
        context.fw_metadata.bw_donated_idxs = []


def size_hint(size: int | torch.SymInt) -> int:
    """A size as it was when the graph was captured. It adds no guard."""
    return size if isinstance(size, int) else int(size.node.hint or 1)

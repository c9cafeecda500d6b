"""AOTAutograd's joint graph, and its division into a forward and a backward graph."""

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput
from torch._functorch.partitioners import default_partition, must_recompute
from torch._guards import TracingContext
from torch.fx import Graph, Node, map_arg
from torch.utils.checkpoint import CheckpointPolicy

from stridewise.compat.schemas import Operator

__all__ = [
    "default_partition",
    "describe_replays",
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


def describe_replays(graph: Graph) -> None:
    """The calls that draw a checkpoint's random numbers again are made without the fake result that others have."""
    for node in graph.nodes:
        if "val" not in node.meta and getattr(node.target, "__name__", "").endswith("run_with_rng_state"):
            start = next(i for i, argument in enumerate(node.args) if isinstance(argument, Operator))
            given = node.args[start:], {name: value for name, value in node.kwargs.items() if name != "rng_state"}
            (op, *args), kwargs = map_arg(given, lambda source: source.meta["val"])
            with TracingContext.get().fake_mode, enable_python_dispatcher():  # type: ignore[union-attr]
                node.meta["val"] = op(*args, **kwargs)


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

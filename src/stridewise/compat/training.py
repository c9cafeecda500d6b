"""AOTAutograd's joint graph, its division into a forward and a backward graph, and the state of dropout's generator."""

import ctypes
import struct
import threading

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput
from torch._functorch.partitioners import default_partition, must_recompute
from torch._guards import TracingContext
from torch.fx import Graph, Node, map_arg
from torch.utils.checkpoint import CheckpointPolicy

from stridewise.compat.schemas import Operator

__all__ = [
    "TwisterState",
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


class TwisterState:
    """A copy of a CPU generator's state. `words` is the address of its 624 words, each in an int64.

    `used` counts those that have been drawn. It is None for a state that drawing does not lead to.
    """

    _HEADER = struct.Struct("=QiiQ")  # the seed, one more than the words left, whether it is seeded, and the next word
    _WORDS = 624
    _committing = threading.Lock()

    def __init__(self, generator: torch.Generator) -> None:
        self._generator, self._state = generator, generator.get_state()
        self._before, self.words = self._bytes(self._state), self._state.data_ptr() + self._HEADER.size
        self._seed, left, self._seeded, following = self._HEADER.unpack_from(self._before)
        used = self._WORDS + 1 - left
        self.used: int | None = used if left == 1 or used == following else None

    @staticmethod
    def _bytes(state: torch.Tensor) -> bytes:
        return ctypes.string_at(state.data_ptr(), len(state))

    def commit(self, used: int) -> bool:
        """Give the generator the words as they are now, unless it has been used since they were copied."""
        header = self._HEADER.pack(self._seed, self._WORDS + 1 - used, self._seeded, used)
        ctypes.memmove(self._state.data_ptr(), header, len(header))
        with self._committing:
            if is_unchanged := self._bytes(self._generator.get_state()) == self._before:
                self._generator.set_state(self._state)
        return is_unchanged

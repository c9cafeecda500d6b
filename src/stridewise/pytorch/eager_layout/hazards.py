"""Tells, from Dynamo's graph alone, whether capture can lose something that the outputs' strides depend on.

The backend follows eager's strides through the captured graph, but by then `contiguous`, `reshape` and the like have
taken their branch on FakeTensor's strides, and writes in place have become new tensors.
"""

from functools import cache

import torch
from torch.fx import Graph, Node

from stridewise.compat.shadow import can_shadow, example_tensors, hints
from stridewise.layout import Layout, channels_last, contiguous

# A new contiguous tensor, whatever came in.
_RESETS = frozenset(["linear", "matmul", "mm", "bmm", "addmm", "sum", "mean", "softmax", "log_softmax", "layer_norm"])
# Capture keeps these, and pointwise operators, without looking at strides.
_VIEWS = frozenset(["getitem", "permute", "transpose", "unsqueeze", "squeeze", "expand", "chunk", "split", "detach"])
_KEPT = frozenset(
    ["batch_norm", "cat", "pad", "interpolate", "hardswish", "relu6", "truediv", "iadd", "isub", "imul", "itruediv"]
    + [f"{name}{dims}d" for name in ("conv", "conv_transpose", "avg_pool", "max_pool") for dims in (2, 3)]
    + ["conv1d", "conv_transpose1d", "avg_pool1d"]
)


def name_of(node: Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")


@cache
def _is_pointwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    overloads = packet.overloads() if hasattr(packet, "overloads") else ()  # type: ignore[union-attr]
    return any(torch.Tag.pointwise in getattr(packet, overload).tags for overload in overloads)


def _example_layout(tensor: torch.Tensor) -> Layout:
    return Layout(hints(tensor.shape), hints(tensor.stride()))


def _is_standard(tensor: torch.Tensor) -> bool:
    layout = _example_layout(tensor)
    return layout == contiguous(layout.shape)


def _survives(node: Node, tensors: dict[Node, list[torch.Tensor]]) -> bool:
    """Whether the captured form of a node has the strides of the node itself."""
    name = name_of(node)
    if node.op in ("placeholder", "get_attr") or name in _VIEWS or name in _RESETS:
        return True
    if name not in _KEPT and not _is_pointwise(name):
        return False
    result = tensors[node][0]
    if not any(x.untyped_storage() is result.untyped_storage() for n in node.all_input_nodes for x in tensors[n]):
        return True
    # Written in place. A new tensor gets the same strides unless there are gaps, or sizes of 1 to respell.
    layout = _example_layout(result)
    standard = contiguous(layout.shape), channels_last(layout.shape)
    return layout in standard and 0 not in layout.shape and 1 not in layout.shape[1:]


def _deciding_nodes(graph: Graph, tensors: dict[Node, list[torch.Tensor]]) -> set[Node]:
    """The nodes that have a say in the outputs' strides: what they are computed from, and what writes to that."""
    sharing: dict[torch.UntypedStorage, list[Node]] = {}
    for node, values in tensors.items():
        for tensor in values:
            sharing.setdefault(tensor.untyped_storage(), []).append(node)
    found, pending = set(), list(graph.output_node().all_input_nodes)
    while pending:
        node = pending.pop()
        if node in found or not tensors[node]:
            continue
        found.add(node)
        if name_of(node) not in _RESETS:
            pending += node.all_input_nodes
        for tensor in tensors[node]:
            pending += sharing.pop(tensor.untyped_storage(), [])
    return found


def needs_shadow_run(graph: Graph) -> bool:
    """Whether the outputs' strides have to be worked out on this graph, and can be."""
    tensors = {node: example_tensors(node) for node in graph.nodes}
    if not all(map(can_shadow, graph.nodes)):
        return False
    plain: set[Node] = set()  # contiguous operands give contiguous results, in eager and in capture
    for node, values in tensors.items():
        from_plain = name_of(node) in _RESETS or plain.issuperset(node.all_input_nodes)
        if not values or (from_plain and all(map(_is_standard, values))):
            plain.add(node)
    return not all(node in plain or _survives(node, tensors) for node in _deciding_nodes(graph, tensors))

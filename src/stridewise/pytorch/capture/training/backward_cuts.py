"""Where a backward pass is cut into regions.

A region holds all its inputs and outputs for the whole call. In one piece, a backward pass would so hold every saved
activation and every gradient at once, where eager frees the former as it makes the latter.
"""

import itertools
import math
import operator

import torch
from torch import fx
from torch.fx import Node

from stridewise.compat.training import size_hint
from stridewise.pytorch.capture.training.saved_tensors import RECOMPUTED
from stridewise.pytorch.lowering import rule_of
from stridewise.pytorch.lowering.table import fake

aten = torch.ops.aten
_PIECES = 12
_SMALLEST = 8 << 20  # bytes that a piece must free or make, to be worth another call
# None of these fuses with what comes before it.
_STARTS = {
    aten.native_layer_norm_backward.default,
    aten.native_group_norm_backward.default,
    aten.convolution_backward.default,
    aten.mm.default,
}


def _bytes(node: Node) -> int:
    value, rule = fake(node), rule_of(node)
    if not isinstance(value, torch.Tensor) or (rule and rule.is_view):
        return 0
    return math.prod(map(size_hint, value.shape)) * value.element_size()


def _storage(node: Node) -> Node:
    while (rule := rule_of(node)) and rule.is_view:
        node = node.all_input_nodes[0]
    return node


def _with_recomputation(node: Node) -> Node:
    """The first of the recomputed operators just before a node, which go into its kernel; or else the node."""
    while node.prev.meta.get(RECOMPUTED):
        node = node.prev
    return node


def backward_cuts(graph: fx.Graph) -> set[Node]:
    """The nodes that start a new piece: in each stretch of the graph, where the fewest bytes are in flight."""
    nodes = list(graph.nodes)
    last_read = {_storage(source): index for index, node in enumerate(nodes) for source in node.all_input_nodes}
    progress, flight = [0] * len(nodes), [0] * len(nodes)
    for index, node in enumerate(nodes):
        size, dies = _bytes(node), last_read.get(node, index)
        if node.op == "placeholder":
            progress[dies] += size
        elif dies == len(nodes) - 1:
            progress[index] += size
        else:
            flight[index] += size
            flight[dies] -= size
    stretch = max(sum(progress) // _PIECES, _SMALLEST)
    starts = {_with_recomputation(node) for node in nodes if node.target in _STARTS}
    best: dict[int, tuple[int, Node]] = {}
    for node, done, alive in zip(nodes[1:], itertools.accumulate(progress), itertools.accumulate(flight), strict=False):
        if node in starts and done >= stretch / 2:
            number = round(done / stretch)
            best[number] = min(best.get(number, (alive, node)), (alive, node), key=operator.itemgetter(0))
    return {node for _, node in best.values()}

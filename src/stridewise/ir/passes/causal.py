"""Marks the convolutions that may be causal, so that the planner gives them plain sums.

Winograd's kernels see from the values where rounding error would matter. But that later inputs may not move an earlier
result even by its last bit shows only in how a convolution is padded or cropped.
"""

from dataclasses import replace

from stridewise.ir.graph import Graph, Node, Value
from stridewise.ir.ops import Cat, Conv, ConvDgrad, EdgePad, Fused, Pad, Slice
from stridewise.ir.types import FLOATS
from stridewise.layout.symbolic import known


def _is_lopsided(before: int, after: int) -> bool:
    """TensorFlow's "same" puts one more after, and means nothing by it."""
    return not (known(after >= before) and known(after <= before + 1))


def _may_be_none(before: int, after: int) -> bool:
    return not known(before + after != 0)


def _reason(node: Node, op: Conv | ConvDgrad, is_shifted: bool, cropped: set[Value]) -> str | None:
    if node.inputs[0].dtype not in FLOATS:  # sums of integers are exact by any method
        return None
    axes = zip(op.padding, node.inputs[1].shape[2:], op.dilation, strict=True)
    for padding, reach in [(padding, gap * (taps - 1)) for padding, taps, gap in axes if taps > 1]:
        if _is_lopsided(*padding) or not known(
            padding[0] < reach
        ):  # the whole reach is there to be cropped on one side
            return f"its padding is {padding}"
        if _may_be_none(*padding) and op.rank == 1:
            return "it runs along one dimension with no padding of its own"
        if _may_be_none(*padding) and isinstance(op, ConvDgrad):
            return "it is transposed, and keeps its whole reach on both sides"
        if _may_be_none(*padding) and is_shifted:
            return "its input is padded or joined on one side"
    return None if cropped.isdisjoint(node.outputs) else "its result is cropped"


def mark_causal(graph: Graph) -> None:
    """For a fused graph, in which a convolution has taken in its padding and its activation."""
    shifted: set[Value] = set()  # follows from padding on one side, or from a past joined to a present
    cropped = {node.inputs[0] for node in graph.nodes if isinstance(node.op, Slice) and node.op.dim > 1}
    for node in graph.nodes:
        op, follows = node.op.anchor if isinstance(node.op, Fused) else node.op, not shifted.isdisjoint(node.inputs)
        if isinstance(op, Conv | ConvDgrad) and (reason := _reason(node, op, follows, cropped)):
            marked = replace(op, exact=f"it may be causal, for {reason}")
            node.op = replace(node.op, anchor=marked) if isinstance(node.op, Fused) else marked
        if isinstance(op, Conv | ConvDgrad | Pad | EdgePad):  # even padding in every spatial dimension ends it
            padding = op.padding[2:] if isinstance(op, Pad) else op.padding
            follows = any(_is_lopsided(*pair) or (follows and _may_be_none(*pair)) for pair in padding)
        if follows or (isinstance(op, Cat) and op.dim > 1):
            shifted.update(node.outputs)

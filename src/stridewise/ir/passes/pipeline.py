"""The one order of passes, for every front end."""

from typing import Literal

from stridewise.ir.graph import Graph
from stridewise.ir.ops.control import Control
from stridewise.ir.passes.attention import with_fused_attention
from stridewise.ir.passes.causal import mark_causal
from stridewise.ir.passes.channels_last import without_transposes
from stridewise.ir.passes.fusion import fuse
from stridewise.ir.passes.neighbours import with_neighbours
from stridewise.ir.passes.patterns import recognized
from stridewise.ir.passes.quantized import in_integers
from stridewise.ir.passes.rotary import with_fused_rotations
from stridewise.ir.passes.softmax import with_fused_softmax
from stridewise.ir.passes.training import arranged, with_channel_sums
from stridewise.ir.passes.unread.padding import with_marks_joined, with_padding_marked
from stridewise.ir.passes.unread.picks import with_early_picks
from stridewise.ir.passes.unread.rows import without_unread_rows

Stage = Literal["inference", "forward", "backward"]


def optimized(g: Graph, stage: Stage = "inference") -> Graph:
    """The graph to plan in place of `g`. The forward or backward half of a training step is used up."""
    if stage == "inference":
        g = without_transposes(recognized(g))
    g = with_fused_attention(in_integers(g))
    if stage == "inference":
        g = with_fused_softmax(with_padding_marked(without_unread_rows(with_early_picks(g))))
    else:
        g = arranged(g, stage == "backward")
    g = with_neighbours(with_marks_joined(with_fused_rotations(fuse(g))))
    if stage != "inference":
        g = with_channel_sums(g)
    if stage != "backward":  # what keeps a gradient from the future is exact zeros, and the kernels keep those
        mark_causal(g)
    for node in g.nodes:
        if isinstance(node.op, Control):
            node.op = node.op.with_bodies(optimized)
    return g

"""Marks the quantised products whose weights take seven bits. Only a saved model's weights cannot change afterwards."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from stridewise.ir.graph import Graph, Value
from stridewise.ir.ops import Conv, Fused, Linear, View
from stridewise.ir.ops.base import anchor_of
from stridewise.ir.ops.conv import NARROW


def stored_array(w: Value, weights: Mapping[Value, np.ndarray]) -> np.ndarray | None:
    """The weight that w is, or is a view of."""
    while w.node is not None and isinstance(w.node.op, View):
        w = w.node.inputs[0]
    return weights.get(w)


def _is_narrow(w: Value, weights: Mapping[Value, np.ndarray]) -> bool:
    stored = stored_array(w, weights)
    return stored is not None and stored.min(initial=0) >= -NARROW and stored.max(initial=0) <= NARROW


def mark_narrow(graph: Graph, weights: Mapping[Value, np.ndarray]) -> None:
    """For a fused graph."""
    for node in graph.nodes:
        op = anchor_of(node.op)
        if isinstance(op, Conv | Linear) and op.zero_point and _is_narrow(node.inputs[1], weights):
            marked = replace(op, narrow=True)
            node.op = replace(node.op, anchor=marked) if isinstance(node.op, Fused) else marked

"""Keeps subnormal numbers out of the products whose weights are full of them, as weight decay leaves a dead channel's.

Intel's processors take a hundred times as long over each. Such a weight becomes the least normal number, so an infinity
still gives an infinity, and a subnormal input of that layer becomes zero. No operand moves by more than 1.2e-38.
"""

from collections.abc import Mapping

import numpy as np

from stridewise.ir.graph import Graph, Value
from stridewise.ir.ops import Conv, ConvDgrad, Linear
from stridewise.ir.types import DType
from stridewise.saved.export.narrow_weights import stored_array

_LEAST_NORMAL = 2.0**-126
_ORDINARY = 1e-6  # beside a weight this large, the change is far below the rounding of a sum
_SAMPLE, _LEAST_SHARE = 1 << 14, 1 / 256


def _has_many(w: np.ndarray) -> bool:
    sizes = np.abs(w.flat[:: w.size // _SAMPLE | 1])
    return bool(
        sizes.size and sizes.max() >= _ORDINARY and np.mean((sizes > 0) & (sizes < _LEAST_NORMAL)) >= _LEAST_SHARE
    )


def avoid_subnormals(g: Graph, weights: Mapping[Value, np.ndarray]) -> None:
    """For a graph that is not yet fused."""
    nodes, g.nodes = g.nodes, []
    for node in nodes:
        if isinstance(node.op, Conv | ConvDgrad | Linear) and node.inputs[1].dtype is DType.float32:
            x, w, *bias = node.inputs
            if (stored := stored_array(w, weights)) is not None and _has_many(stored):
                g.label = "flush subnormals"
                x = g.map(lambda a: (a.abs() < _LEAST_NORMAL).where(0, a), x)
                w = g.map(lambda a: a.ne(0).where(a.abs().maximum(_LEAST_NORMAL).copysign(a), a), w)
                node.inputs = (x, w, *bias)
        g.nodes.append(node)

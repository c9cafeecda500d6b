"""A region's operators on ATen, for a call that is not worth a plan."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx import Node

from stridewise.pytorch.capture.handover import as_in_eager, eager_layouts

aten = torch.ops.aten


def _batch_norm_again(x: torch.Tensor, weight: Any, bias: Any, mean: Any, factor: Any, eps: float) -> torch.Tensor:
    """ATen has this one only on a GPU."""
    along = (-1, *[1] * (x.ndim - 2))
    y = (x - mean.view(along)).mul_((factor if weight is None else factor * weight).view(along))
    return (y if bias is None else y.add_(bias.view(along))).to(x.dtype)


# Capture chose `view` by fake strides, which are not always eager's.
VIEWS: dict[Any, Any] = {aten.view.default: aten.reshape.default, aten._unsafe_view.default: aten.reshape.default}
_REPLACED: dict[Any, Any] = {**VIEWS, aten.batch_norm_elemt.default: _batch_norm_again}


def on_aten(nodes: Sequence[Node], inputs: Sequence[Node], outputs: Sequence[Node]) -> Callable[..., Any]:
    graph = fx.Graph()
    copies = {node: graph.placeholder(node.name) for node in inputs}
    for node in inputs:
        if (noted := eager_layouts(node)) is not None:
            copies[node] = graph.call_function(as_in_eager(noted), (copies[node],))
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        copies[node].target = _REPLACED.get(node.target, node.target)
    graph.output([copies[node] for node in outputs])
    return fx.GraphModule({}, graph).forward

"""The copies that capture drops are put back on a GPU too. Its tensors are fake here, so nothing runs."""

import pytest
import torch

from stridewise.compat.tracing import fake_mode
from stridewise.pytorch.capture.output_strides import with_eager_strides

LAST = torch.channels_last


@pytest.mark.parametrize(
    ("function", "device", "copies"),
    [
        (lambda x: torch.copysign(x, torch.ones(x.shape, device=x.device)).contiguous(), "cuda:0", 1),
        (lambda x: torch.pixel_unshuffle(x, 2).contiguous(memory_format=LAST), "cuda:0", 1),  # contiguous on a GPU
        (lambda x: torch.pixel_unshuffle(x, 2).contiguous(memory_format=LAST), "cpu", 0),
    ],
)
def test_a_contiguous_that_only_eager_needs_is_kept(function, device, copies):
    calls = []

    def backend(module, inputs):
        with_eager_strides(module, inputs, lambda graph, _: calls.extend(node.target for node in graph.graph.nodes))
        return lambda *_: [None]

    with fake_mode():
        x = torch.empty(2, 3, 4, 6, device=device, memory_format=LAST)
    torch.compile(function, backend=backend, fullgraph=True)(x)
    assert calls.count("clone") == copies

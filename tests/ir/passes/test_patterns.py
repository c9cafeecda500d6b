"""What a torch model writes out gets the steps of the whole, and keeps eager's values."""

import math

import pytest
import torch
import torch.nn.functional as F

from stridewise.ir.ops import Attention, Conv, Normalize
from stridewise.ir.ops.base import anchor_of
from stridewise.ir.passes.pipeline import optimized
from stridewise.pytorch.export.capture import captured, program_of
from stridewise.pytorch.export.lowering import lowered
from stridewise.testing.native import Native


def _random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def _operators(function, *inputs):
    """Those that a call runs, once its values and strides are seen to be eager's."""
    (got,), wanted = Native(function, captured=True)(*inputs), function(*inputs)
    torch.testing.assert_close(got, wanted, equal_nan=True, check_stride=True)
    graph = optimized(lowered(captured(program_of(function, inputs, {}), inputs)).graph)
    return [node.op for node in graph.nodes if node.op.kind not in ("permute", "reshape", "expand")]


@pytest.mark.parametrize(
    ("terms", "function"),
    [
        ("gelu", lambda x: 0.5 * x * (1 + torch.erf(x / math.sqrt(2)))),
        ("gelu_tanh", lambda x: 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x.pow(3))))),
        ("silu", lambda x: x * x.sigmoid()),
        ("hardswish", lambda x: x * F.relu6(x + 3) / 6),
        ("mul div sigmoid mul", lambda x: x * x / x * x.sigmoid()),
    ],
)
def test_activations(terms, function):
    x = torch.cat([_random(30) * 3, torch.tensor([0, math.inf, -math.inf, math.nan, 1e4, -1e4])])
    (op,) = _operators(function, x)
    assert [term.name for term in op.formula.terms] == terms.split()


def test_layer_norm():
    def norm(x):
        centred = x - x.mean(-1, keepdim=True)
        return centred * (centred.pow(2).mean(-1, keepdim=True) + 1e-5).rsqrt()

    x = _random(5, 4, 19).transpose(0, 1)
    x[0, 0, 3], x[1, 1, 3] = math.inf, math.nan
    assert [type(anchor_of(op)) for op in _operators(norm, x)] == [Normalize]


def test_attention_with_its_softmax_written_out():
    def attention(q, k, v):
        scores = q @ k.mT
        weights = (scores - scores.amax(-1, keepdim=True)).exp()
        return weights / weights.sum(-1, keepdim=True) @ v

    found = _operators(attention, _random(2, 7, 8), _random(2, 9, 8), _random(2, 9, 16))
    assert [type(anchor_of(op)) for op in found] == [Attention]


def test_padding_of_channels_last_data_joins_the_convolution():
    def layer(x, w):
        return F.conv2d(F.pad(x, (0, 0, 0, 1, 0, 1)).permute(0, 3, 1, 2), w).permute(0, 2, 3, 1).relu()

    assert [type(anchor_of(op)) for op in _operators(layer, _random(2, 6, 5, 3), _random(8, 3, 2, 2))] == [Conv]

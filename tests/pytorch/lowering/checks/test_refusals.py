"""What eager refuses, we refuse, though capture lets it pass."""

import pytest
import torch
import torch.nn.functional as F

import stridewise as sw
from tests.engines.harness import needs_kernels
from tests.pytorch.lowering.calls import compiled, normal

pytestmark = needs_kernels


@pytest.mark.parametrize(
    "source",
    [
        "x.half().masked_fill(x < 0, -1e9)",
        "x.new_full((2,), 1e39)",
        "torch.full_like(x, 300, dtype=torch.uint8)",
        "x.int().new_full((3,), torch.nan)",
        "F.pad(x.half(), (1, 1), value=1e9)",
        "x.half().clamp(max=1e9)",
        "x.int().clamp_min(-2**40)",
        "F.threshold(x.half(), 0, 1e9)",
        "F.hardtanh(x.half(), -1e9, 1e9)",
        "x.add(x, alpha=1e39)",
        "(x > 0).relu()",
        "(x > 0).abs()",
        "F.smooth_l1_loss(x, x, beta=-0.5)",
        "F.binary_cross_entropy(x.sigmoid(), x.double().sigmoid())",
        "F.nll_loss(x, x[:, 0].int() * 0)",
        "F.layer_norm(x.bfloat16(), (4,), x[0], x[0].bfloat16())",
        "F.group_norm(x.bfloat16(), 2, x[0], x[0].bfloat16())",
        "torch.ops.aten.leaky_relu_backward(x, x, -1, True)",
    ],
)
def test_both_refuse(source):
    function, x = eval(f"lambda x: {source}", {"torch": torch, "F": F}), normal(3, 4)
    with pytest.raises(RuntimeError) as eager:
        function(x)
    with pytest.raises(eager.type) as ours:
        compiled(function, x)
    assert isinstance(ours.value, sw.Error) and str(eager.value).partition("\n")[0] in str(ours.value)


def test_functional_refuses_too():
    with pytest.raises(sw.Error, match="without overflow"):
        sw.functional.pad(normal(3, 4).half(), (1, 1), value=1e9)

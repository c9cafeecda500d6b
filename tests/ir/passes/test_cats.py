import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stridewise as sw
from tests.engines.harness import needs_kernels

pytestmark = needs_kernels


class Branches(nn.Module):
    def __init__(self, after, dim=1):
        super().__init__()
        self.narrow, self.wide = nn.Conv2d(8, 12, 1), nn.Conv2d(8, 20 if dim == 1 else 12, 3, padding=1)
        self.norm, self.after, self.dim = nn.BatchNorm2d(32 if dim == 1 else 12), after, dim
        nn.init.normal_(self.norm.running_mean)

    def forward(self, x, side):
        return self.after(self, torch.cat([self.narrow(x), self.wide(x).tanh()], self.dim), side)


@torch.no_grad()
def engines(model):
    x = torch.randn(2, 8, 5, 7).contiguous(memory_format=torch.channels_last)
    side = torch.randn_like(torch.cat([model.narrow(x), model.wide(x)], model.dim))
    fast = sw.compile(model.eval(), sw.Policy(fallback=False))
    torch.testing.assert_close(fast(x, side), model(x, side), check_stride=True)
    return [step.engine for step in sw.explain(fast, x, side).steps if step.ops != ["copy"]]


@pytest.mark.parametrize("dim", [0, 1, 3])
def test_a_norm_a_sum_and_an_activation_after_a_cat_become_epilogues(dim):
    assert engines(Branches(lambda self, y, side: F.silu(self.norm(y) + side), dim)) == ["cpu.direct"] * 2


def test_in_training():
    model, x = Branches(lambda self, y, side: (y + side).sigmoid()), torch.randn(2, 8, 5, 7, requires_grad=True)
    side, leaves = torch.randn(2, 32, 5, 7), [x, model.narrow.weight, model.wide.bias]
    got, wanted = (torch.autograd.grad(run(x, side).square().sum(), leaves) for run in (sw.compile(model), model))
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "after",
    [lambda self, y, side: (y, y.relu()), lambda self, y, side: y * side[:, :, :1, :1]],
    ids=["read twice", "a gate for each sample"],
)
def test_a_cat_stays_where_its_parts_would_gain_nothing(after):
    assert engines(Branches(after)) == ["cpu.direct", "cpu.direct", "cpu.pointwise"]

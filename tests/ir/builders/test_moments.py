import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stridewise as sw
from tests.engines.harness import needs_kernels

pytestmark = needs_kernels


def statistics(batch_norm, x):
    mean, variance = x.new_zeros(x.shape[1]), x.new_zeros(x.shape[1])
    batch_norm(x, mean, variance, training=True, momentum=1.0)
    return mean, variance


@pytest.mark.parametrize("form", [torch.contiguous_format, torch.channels_last])
def test_one_pass_keeps_the_variance_under_a_large_mean_and_a_stray_first_element(form):
    x = torch.randn(4, 5, 60, 60, generator=torch.Generator().manual_seed(0)).contiguous(memory_format=form)
    x[:, 0] += 1e6
    x[0, 1, 0, 0] = 1e5
    x[:, 2] = 1e30
    x[0, 3, 0, 0] = torch.inf
    mean, variance = statistics(sw.compile(lambda *a, **k: F.batch_norm(*a, **k), sw.Policy(fallback=False)), x)
    exact = torch.var_mean(x.double(), (0, 2, 3))
    torch.testing.assert_close(mean.double(), x.double().mean((0, 2, 3)), rtol=1e-6, atol=1e-7)
    torch.testing.assert_close(variance.double(), exact[0], rtol=1e-6, atol=0, equal_nan=True)
    assert torch.equal(variance.isnan(), statistics(F.batch_norm, x.double())[1].isnan())


@pytest.mark.parametrize(
    "norm",
    [nn.BatchNorm2d(4), nn.BatchNorm2d(4, track_running_stats=False), nn.GroupNorm(2, 4), nn.LayerNorm(8)],
    ids=["batch", "untracked", "group", "layer"],
)
def test_float32_parameters_keep_a_half_input_s_statistics_in_float32(norm):
    """A mean near 100 that was rounded to bfloat16 would be off by a good part of the deviation."""
    torch.compiler.reset()
    x, dy = torch.randn(2, 6, 4, 8, 8, generator=torch.Generator().manual_seed(0))
    x, dy = (x + 100.2).bfloat16(), (dy + 1).bfloat16()
    (found,) = torch.autograd.grad(sw.compile(norm, sw.Policy(fallback=False))(x), norm.weight, dy)
    exact = copy.deepcopy(norm).double()
    (wanted,) = torch.autograd.grad(exact(x.double()), exact.weight, dy.double())
    assert found.dist(wanted) < 1e-2 * wanted.norm()

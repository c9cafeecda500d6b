import pytest
import torch
import torch.nn.functional as F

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

"""Special values, extreme numbers and long sums."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import stridewise as sw
from tests.engines.harness import needs_kernels
from tests.pytorch.lowering.calls import compiled, normal

pytestmark = needs_kernels
aten = torch.ops.aten
SPECIAL = torch.tensor([math.nan, math.inf, -math.inf, 0, -0.0, 3, -3, 6, 0.1, -2.5, 20, -20, 1e4, -1e4, 1e-20, 1] * 4)


def assert_as_eager(function, *args, **tolerances):
    torch.testing.assert_close(compiled(function, *args), list(function(*args)), equal_nan=True, **tolerances)


def test_activation_gradients_at_special_values():
    def gradients(dy, x):
        plain = (aten.hardswish_backward, aten.hardsigmoid_backward, aten.silu_backward, aten.mish_backward)
        return [
            *(gradient(dy, x) for gradient in plain),
            *(aten.elu_backward(dy, 1, 1, 1, is_result, x) for is_result in (False, True)),
            aten.hardtanh_backward(dy, x, 0, 6),
            aten.threshold_backward(dy, x, 0),
            aten.leaky_relu_backward(dy, x, 0.1, False),
        ]

    assert_as_eager(gradients, normal(64), SPECIAL)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32])
def test_a_number_is_compared_as_the_type_would_hold_it(dtype):
    x = torch.tensor([0, 1, 200, 255, -1, -128, 2**15, 2**31 - 1]).to(dtype)
    wide = torch.tensor(2**32 + 1)
    assert_as_eager(lambda x, n: (x == -1, x < 256, x >= 2**32 + 1, x != 2**63 - 1, x == n, x > 0.5), x, wide)


def test_steps_fall_where_they_do_in_half_types():
    def steps(x):
        y = x * 10
        return y.floor(), y.round(), y.int(), y.fmod(0.1), y, y.float(), y == y.float()

    assert_as_eager(steps, normal(500).bfloat16() * 8, rtol=0, atol=0)


def test_zeros_keep_their_signs():
    x = torch.ones(9)
    assert_as_eager(lambda x: [1 / F.pad(x, (1, 1), value=zero) for zero in (0.0, -0.0)], x)
    assert_as_eager(lambda x: [1 / (x * -0.0).expm1(), 1 / (x * 0.0), 1 / torch.full_like(x, -0.0)], x)
    assert [sw.functional.pad(x, (1, 1), value=zero)[0].signbit() for zero in (0.0, -0.0)] == [False, True]


@pytest.mark.parametrize("shape", [(2, 4, 5, 7), (3, 6, 70, 67)])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_norms_of_a_constant_are_zero(shape, memory_format):
    def norms(x):
        batch = F.batch_norm(x, None, None, training=True)
        return F.layer_norm(x, shape[2:]), F.group_norm(x, 2), F.instance_norm(x), batch, x.std()

    for result in compiled(norms, torch.full(shape, 777.7).contiguous(memory_format=memory_format)):
        assert not result.any()


def test_instance_norm_of_one_sample_takes_a_gradient_with_its_channels_innermost():
    def loss(x, norm):
        return (norm(x).flatten(2).mT.unsqueeze(1) @ x.flatten(2).unsqueeze(1)).sin().sum()

    def written_out(x):
        return (x - x.mean((2, 3), keepdim=True)) / (x.var((2, 3), correction=0, keepdim=True) + 1e-5).sqrt()

    x = normal(1, 3, 8, 8).double().requires_grad_()
    (got,) = torch.autograd.grad(sw.compile(loss)(x, F.instance_norm), x)
    torch.testing.assert_close(got, torch.autograd.grad(loss(x, written_out), x)[0])


@pytest.mark.parametrize("scale", [1e-25, 1e18, 1e30])
def test_std_near_the_ends_of_the_range(scale):
    assert_as_eager(lambda x: (x.std(), x.std(0)), normal(2000, 10) * scale, rtol=1e-6, atol=0)


def test_std_is_finite_where_the_variance_is_not():
    assert_as_eager(lambda x: (x.std(), x.var()), normal(100).half() * 1000)


def test_long_sums_do_not_drift():
    def sums(x):
        return x.sum(), x.sum(0), x.mean(1), x.norm(), x.flatten().softmax(0), F.mse_loss(x, x * 2)

    x = torch.full((4096, 250), 0.7)
    x[0, 0] = 1
    for got, want in zip(compiled(sums, x), sums(x.double()), strict=True):
        torch.testing.assert_close(got.double(), want, rtol=5e-7, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_gradient_of_a_maximum_finds_it(dtype):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(3, 5, 3), nn.SiLU()).to(dtype)

    def extremes(x):
        again = checkpoint(net, x * 2, use_reentrant=False)
        return net(x).amax((2, 3)).sum() + net(-x).min() + net(x + 1).norm(math.inf) + again.amax(1).mean()

    x = normal(3, 3, 7, 7).to(dtype)
    got, want = (torch.autograd.grad(run(x), net[0].weight)[0].float() for run in (sw.compile(extremes), extremes))
    assert (got - want).norm() < 0.1 * want.norm()


def test_kernels_made_while_denormals_are_flushed_serve_afterwards():
    def functions(x):
        return x.exp(), x.abs().log(), x.sigmoid(), x.erf(), F.silu(x), x * 1e30 * 3e-40

    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush denormal numbers")
    try:
        assert_as_eager(functions, SPECIAL)
    finally:
        torch.set_flush_denormal(False)
    torch.testing.assert_close(
        compiled(functions, SPECIAL)[-1], functions(SPECIAL)[-1], equal_nan=True, atol=0, rtol=1e-6
    )

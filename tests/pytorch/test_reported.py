"""Faults that other runtimes have shipped. Each case must match eager in values, dtype and strides.

Floating-point convolutions and pools must run on our kernels.
"""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stridewise as sw
from tests.pytorch.programs import assert_like_eager

LAST = torch.channels_last
NAN, INF = float("nan"), float("inf")
aten = torch.ops.aten


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    torch.manual_seed(0)


def r(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def frozen(module):
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point():
            tensor.copy_(torch.rand_like(tensor) + 0.5 if name.endswith("running_var") else torch.randn_like(tensor))
    return module.eval().requires_grad_(False)


def check(function, *args, fallback=False):
    compiled = sw.compile(function, sw.Policy(fallback=fallback), fullgraph=True)
    result = compiled(*args)
    assert_like_eager(result, function(*args), args, tolerance=1e-5)
    return result


CASES = {
    "clone_preserve": (lambda a, b: (a.clone(), b.clone()), r(3, 4, 2).permute(2, 0, 1), r(6, 8).t()[::2, 1:]),
    "binary_first_operand_layout": (
        lambda a, b: (torch.copysign(a, b), torch.div(a, b, rounding_mode="floor")),
        r(2, 3, 4, 5).contiguous(memory_format=LAST),
        r(2, 3, 4, 5).flip(3).abs() + 1,
    ),
    "reflect_pad_channels_last": (
        lambda x: F.pad(x, (1, 1, 1, 1), mode="reflect"),
        r(2, 4, 3, 6).contiguous(memory_format=LAST),
    ),
    "logsigmoid_channels_last": (lambda x: F.logsigmoid(x), r(2, 3, 4, 5).contiguous(memory_format=LAST)),
    "conv1d_time_major_one_channel": (lambda x, w: F.conv1d(x, w, padding=2), r(3, 11, 1).transpose(1, 2), r(6, 1, 5)),
    "conv_one_channel_channels_last_weight": (F.conv2d, r(1, 1, 9, 8), r(5, 1, 3, 3).to(memory_format=LAST)),
    "conv_centre_tap_of_channels_last_weight": (
        F.conv2d,
        r(2, 1, 5, 5),
        r(3, 1, 3, 3).to(memory_format=LAST)[:, :, 1:2, 1:2],
    ),
    "conv_same_even_kernel_per_axis_dilation": (
        lambda x, w: F.conv2d(x, w, padding="same", dilation=(1, 3)),
        r(2, 3, 7, 12),
        r(4, 3, 2, 4),
    ),
    "conv_strided_weight_and_bias": (F.conv2d, r(2, 3, 6, 7), r(4, 3, 2, 3, 3)[:, :, 1], r(9)[1::2]),
    "conv_zero_input_channels": (F.conv2d, r(2, 0, 5, 6), r(4, 0, 2, 2), r(4)),
    "avg_pool_ceil_overhang": (
        lambda x: [F.avg_pool2d(x, 3, 2, pad, True, count) for pad, count in [(0, True), (1, True), (1, False)]],
        r(1, 2, 6, 8),
    ),
    "avg_pool_ceil_backward": (
        lambda g, x: aten.avg_pool2d_backward(g, x, [3, 3], [2, 2], [0, 0], True, True, None),
        r(1, 2, 3, 4),
        r(1, 2, 6, 8),
    ),
    "avg_pool_divisor_with_exclude_pad": (
        lambda x, v: (F.avg_pool2d(x, 3, 2, 1, False, False, 5), F.avg_pool3d(v, 2, 2, 1, False, False, 3)),
        r(1, 2, 5, 6),
        r(1, 2, 3, 4, 3),
    ),
    "adaptive_avg_output_larger": (
        lambda x: (F.adaptive_avg_pool2d(x, (5, 2)), F.adaptive_avg_pool1d(x[0], 8)),
        r(1, 2, 3, 5),
    ),
    "adaptive_avg_output_zero": (lambda x: F.adaptive_avg_pool2d(x, (0, 2)), r(2, 3, 4, 4)),
    "pool_empty_batch": (
        lambda x: (F.avg_pool2d(x, 2), F.adaptive_avg_pool2d(x, 1), F.max_pool2d(x, 2)),
        r(0, 3, 4, 6),
    ),
}


@pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
@pytest.mark.parametrize("name", CASES)
def test_matches_eager(name):
    check(*CASES[name], fallback="conv" not in name and "pool" not in name and "adaptive" not in name)


def test_avg_pool1d_of_a_single_element_counts_the_padding():
    assert check(lambda x: F.avg_pool1d(x, 3, 1, 1), torch.full((1, 1, 1), 6.0)).item() == 2.0


def test_avg_pool_of_integers_truncates_towards_zero():
    result = check(lambda x: F.avg_pool2d(x, 2), torch.arange(-11, 13).reshape(1, 1, 4, 6), fallback=True)
    assert result.flatten().tolist() == [-7, -5, -3, 4, 6, 8]


def test_half_precision_average_accumulates_in_float32():
    result = check(lambda x: F.adaptive_avg_pool2d(x, (1, 2)), torch.full((1, 2, 60, 120), 0.75).half())
    assert result.flatten().tolist() == [0.75] * 4


def test_max_pool_keeps_nan_and_negative_infinity():
    x = r(1, 3, 4, 4)
    x[0, 0], x[0, 1], x[0, 2, 1, 2] = NAN, -INF, NAN
    values, indices = check(lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True), x)
    assert values[0, 0].isnan().all() and (values[0, 1] == -INF).all()
    assert indices[0, 1].flatten().tolist() == [0, 1, 4, 5]


def test_relu_after_a_convolution_keeps_nan():
    x = r(2, 3, 6, 6)
    x[0, 1, 2, 2], x[1, 0, 0, 0] = NAN, INF
    result = check(frozen(nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU())), x)
    assert result[0, :, :3, :3].isnan().all() and not result[1].isnan().any()


class ConvTimesGain(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.gain = nn.Conv2d(2, 3, 2), nn.Parameter(torch.ones(3, 1, 1))

    def forward(self, x):
        return self.conv(x) * self.gain


def test_an_infinite_gain_is_not_folded_into_the_weights():
    model = frozen(ConvTimesGain())
    model.gain[1] = INF
    assert check(model, r(2, 2, 4, 4))[:, 1].isinf().all()


@pytest.mark.parametrize(
    "update",
    [
        lambda model: model.load_state_dict({name: value * 2 for name, value in model.state_dict().items()}),
        lambda model: model[0].weight.data.neg_(),
    ],
    ids=["load_state_dict", "data_write"],
)
def test_folded_weights_follow_an_update(update):
    model, x = frozen(nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))), r(2, 3, 6, 6)
    compiled = sw.compile(model, sw.Policy(fallback=False), fullgraph=True)
    before = compiled(x)
    update(model)
    assert_like_eager(compiled(x), model(x))
    assert not torch.allclose(before, model(x))

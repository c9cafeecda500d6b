"""Backward operators through the compile backend, against eager in float64."""

import pytest
import torch
import torch.nn.functional as F

import stridewise as sw
from tests.engines.harness import needs_kernels

pytestmark = needs_kernels
IMAGE = (2, 6, 7, 5)
CLASSES = torch.randint(6, (2, 7, 5), generator=torch.Generator().manual_seed(0))


def written(x):
    y = x * 2
    y[:, 1:3] = x[:, 3:5].sin()
    y[1] = x[0]
    return y


ACTIVATIONS = [F.relu, F.relu6, F.leaky_relu, F.elu, F.gelu, F.silu, F.hardswish, F.hardsigmoid, F.mish, F.softplus]
# Each case is a list of functions, and the shapes of their arguments. One graph serves a whole case.
CASES = {
    "convolutions": (
        [
            lambda x, w, b: F.conv2d(x, w, b, stride=2, padding=(2, 1)),
            lambda x, w, b: F.conv2d(x, w[:, :1], b, padding=1, groups=6),
            lambda x, w, b: F.conv_transpose2d(x, w, b, stride=2, padding=1, output_padding=1),
            lambda x, w, b: F.conv_transpose2d(x, w, b, padding=(0, 2), output_padding=1, dilation=2),
            lambda x, w, b: F.conv1d(x[..., 0], w[..., 0], dilation=2),
            lambda x, w, b: F.linear(x.permute(0, 2, 3, 1), w[..., 0, 0], b),
        ],
        [IMAGE, (6, 6, 3, 3), (6,)],
    ),
    "activations": (
        [
            *(lambda x, f=f: f(x * 3) for f in ACTIVATIONS),
            torch.tanh,
            torch.sigmoid,
            lambda x: F.glu(x, 1),
            lambda x: F.gelu(x, approximate="tanh"),
            lambda x: F.elu(x * 1, inplace=True),
            lambda x: F.prelu(x, x[0, :, 0, 0]),
            lambda x: x.softmax(1),
            lambda x: x.log_softmax(-1),
        ],
        [IMAGE],
    ),
    "pools": (
        [
            lambda x: F.max_pool2d(x, 3, 2, 1),
            lambda x: F.max_pool3d(x[None], 2, 1, dilation=2),
            lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
            lambda x: F.avg_pool1d(x[0], 2),
            lambda x: F.adaptive_avg_pool2d(x, (3, 4)),
            lambda x: F.adaptive_avg_pool2d(x * 2, 1),
            lambda x: F.adaptive_max_pool2d(x, (4, 2)),
        ],
        [IMAGE],
    ),
    "norms": (
        [
            lambda x, w, b: F.batch_norm(x, None, None, w, b, True),
            lambda x, w, b: F.batch_norm(x, b.detach() * 1, w.detach().abs(), w, b).relu(),
            lambda x, w, b: F.instance_norm(x, weight=w, bias=b),
            lambda x, w, b: F.group_norm(x, 2, w, b),
            lambda x, w, b: F.group_norm(x, 3),
            lambda x, w, b: F.layer_norm(x.permute(0, 2, 3, 1), (6,), w, b),
            lambda x, w, b: F.layer_norm(x, (7, 5)),
            lambda x, w, b: torch._weight_norm(x.transpose(0, 1).contiguous(), w.view(6, 1, 1, 1)),
        ],
        [IMAGE, (6,), (6,)],
    ),
    "movement": (
        [
            lambda x: x[:, 1:, ::3, 2] * 2,
            lambda x: torch.cat([x, x.split(2, 1)[1]], 1),
            lambda x: F.pad(x, (1, -1, 0, 2)),
            lambda x: F.pad(x, (2, 1, 0, 3), "reflect"),
            lambda x: F.pad(x, (2, 1, 0, 3), "replicate"),
            lambda x: F.pad(x, (2, 1, 0, 3), "circular"),
            lambda x: F.interpolate(x, scale_factor=2),
            lambda x: F.interpolate(x, (9, 4), mode="bilinear"),
            lambda x: F.interpolate(x, (9, 8), mode="bicubic", align_corners=True),
            written,
        ],
        [IMAGE],
    ),
    "losses": (
        [
            lambda x, y: F.cross_entropy(x, CLASSES, y[0, :, 0, 0].detach().abs(), ignore_index=2),
            lambda x, y: F.cross_entropy(x[:, :, 0, 0], CLASSES[:, 0, 0], label_smoothing=0.1),
            lambda x, y: F.nll_loss(x.contiguous(), CLASSES, reduction="none"),
            lambda x, y: F.cross_entropy(x, y.softmax(1), reduction="sum"),
            *(F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss),
            lambda x, y: F.mse_loss(x, y, reduction="none"),
            lambda x, y: F.binary_cross_entropy(x.sigmoid(), y.detach().sigmoid()),
            lambda x, y: F.binary_cross_entropy_with_logits(x, y.detach().sigmoid(), pos_weight=y[0, 0].detach().abs()),
            lambda x, y: F.kl_div(x, y.detach().softmax(1), reduction="batchmean"),
        ],
        [IMAGE, IMAGE],
    ),
}


def gradients(function, leaves):
    """The results, then the gradient of every leaf."""
    results = function(leaves)
    generator = torch.Generator().manual_seed(1)
    seeds = [torch.empty_like(y).copy_(torch.randn(y.shape, generator=generator)) for y in results]
    flat = [leaf for own in leaves for leaf in own]
    return [*results, *torch.autograd.grad(results, flat, seeds, allow_unused=True)]


@pytest.mark.parametrize("last", [False, True], ids=["contiguous", "channels_last"])
@pytest.mark.parametrize("name", CASES)
def test_gradients_have_eagers_values_and_strides(name, last):
    functions, shapes = CASES[name]
    torch.manual_seed(0)
    data = [torch.randn(shape) for shape in shapes]
    data = [x.contiguous(memory_format=torch.channels_last) if last and x.ndim == 4 else x for x in data]

    def leaves(dtype):
        return [[x.to(dtype, copy=True).requires_grad_() for x in data] for _ in functions]

    def run(arguments):
        return [function(*own) for function, own in zip(functions, arguments, strict=True)]

    torch.compiler.reset()
    ours = gradients(sw.compile(run, sw.Policy(fallback=False)), leaves(torch.float32))
    eager, exact = gradients(run, leaves(torch.float32)), gradients(run, leaves(torch.float64))
    for index, (actual, like, wanted) in enumerate(zip(ours, eager, exact, strict=True)):
        assert (actual is None) == (wanted is None), index
        if wanted is not None:
            assert (actual - wanted).norm() <= 1e-5 * wanted.norm(), index
            assert actual.stride() == like.stride(), index


@pytest.mark.parametrize("wrong", [-1, 6])
def test_a_class_out_of_range_raises_as_in_eager(wrong):
    torch.compiler.reset()
    with pytest.raises(IndexError, match=f"Target {wrong} is out of bounds"):
        sw.compile(lambda x, t: F.cross_entropy(x, t))(torch.zeros(2, 6), torch.tensor([0, wrong]))


def test_a_probability_out_of_range_raises_as_in_eager():
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match="input should be between 0 and 1"):
        sw.compile(lambda x, t: F.binary_cross_entropy(x, t))(torch.tensor([0.5, 1.5]), torch.ones(2))

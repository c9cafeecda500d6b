"""Winograd's method is kept from convolutions whose exact results matter, and only from those."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stridewise as sw
from stridewise.pytorch.lowering.checks.exactness import why_exact
from tests.engines.harness import needs_kernels
from tests.pytorch.lowering.calls import compiled, normal, traced

pytestmark = needs_kernels


def reasons(source):
    def function(x, w, b):
        def conv(x, bias=None, weight=w, padding=1):
            return F.conv2d(x, weight, bias, padding=padding)

        return eval(source, {"torch": torch, "F": F, "conv": conv, "x": x, "w": w, "b": b})

    graph = traced(function, normal(2, 4, 8, 8), normal(4, 4, 3, 3), normal(4)).graph
    return [why_exact(node) for node in graph.find_nodes(op="call_function", target=torch.ops.aten.convolution.default)]


@pytest.mark.parametrize(
    "source",
    [
        "conv(x, b).sqrt()",
        "(conv(x) + 1e-8).rsqrt()",
        "conv(x).relu() ** 0.3",
        "x / (conv(x) + 1e-8)",
        "conv(x) == 9",
        "conv(x, b).sigmoid() > 0.5",
        "conv(x).bool()",
        "conv(x).max(3)[1]",
        "conv(conv(x)).log()",
        "conv(x).flip(2).cumsum(1).sqrt()",
        "F.max_pool2d(conv(x), 2).sign()",
        "F.normalize(conv(x), dim=1)",
        "conv(F.pad(x, (1, 1, 2, 0), mode='replicate'), padding=0)",
        "conv(conv(F.pad(x, (4, 0, 0, 0)), b, padding=(1, 0)).tanh(), b, padding=(1, 0))",
        "conv(torch.cat([x[:, :, :2], x], 2), b, padding=(0, 1))",
        "conv(x, b)[:, :, :-1]",
        "conv(x, b, w * w[0, 0])",
        "conv(x.masked_fill(x < 0, -1e9), b).relu()",
        "conv(x.exp(), b)",
        "conv((x > 0).float())",
        "conv(x * x)",
        "conv(x, None, torch.ones(4, 4, 3, 3) / 36)",
    ],
)
def test_exact_results_matter(source):
    assert all(reasons(source))


@pytest.mark.parametrize(
    "source",
    [
        "conv(conv(x, b).relu(), b).softmax(1).log()",
        "F.batch_norm(conv(x), b, b.exp()).relu() > 0",
        "F.conv2d(F.group_norm(conv(x), 2), w, b, padding=1).mean((2, 3)).argmax(1)",
        "F.normalize(F.adaptive_avg_pool2d(conv(x), 1).flatten(1))",
        "F.normalize(conv(x, b), dim=1)",
        "F.local_response_norm(conv(x, b).relu(), 3)",
        "(conv(x) - x).square().mean().sqrt()",
        "conv(x).sigmoid().log() / 2",
        "conv(F.pad(x, (0, 1, 0, 1)), padding=0)",
        "conv(F.pad(x, (1, 1, 1, 1), mode='reflect'), padding=0)",
        "conv(torch.cat([F.pad(x[:, :2, 3:], (0, 0, 3, 0)), x[:, :2]], 1))",
        "conv(x, b, w * b.view(4, 1, 1, 1) / w.std())",
        "conv(x).chunk(2, 1)",
    ],
)
def test_ordinary_layers_are_free(source):
    assert not any(reasons(source))


def test_zeros_stay_zeros():
    x, w = normal(1, 32, 24, 24).abs(), torch.ones(32, 32, 3, 3)
    x[:, :, 5:15, 5:15] = 0
    (root,) = compiled(lambda x, w: F.conv2d(x, w, padding=1).sqrt(), x, w)
    torch.testing.assert_close(root, F.conv2d(x, w, padding=1).sqrt())


@pytest.mark.parametrize(
    "causal",
    [
        lambda x, w: F.conv1d(F.pad(x, (2, 0)), w),
        lambda x, w: F.conv1d(x, w, padding=4, dilation=2).relu()[..., :-4],
        lambda x, w: F.conv_transpose1d(x, w)[..., :-2],
    ],
)
def test_the_future_is_not_seen(causal):
    x, w = normal(1, 64, 400), normal(64, 64, 3)
    (before,) = compiled(causal, x, w)
    x[..., 201:] = 1e9
    assert torch.equal(compiled(causal, x, w)[0][..., :201], before[..., :201])


def test_no_gradient_reaches_the_future():
    conv, x = nn.Conv2d(64, 64, 3, padding=(0, 1)), normal(1, 64, 24, 24).requires_grad_()
    fast = sw.compile(lambda x: conv(F.pad(x, (0, 0, 2, 0), mode="replicate")))
    fast(x)[:, :, :11].square().sum().backward()
    assert x.grad[:, :, :11].all() and not x.grad[:, :, 11:].any()


def test_a_relu_passes_no_gradient_at_exact_zeros():
    def function(x, w):
        return F.conv2d(x, w, padding=1).relu()

    x, w = normal(1, 64, 24, 24), normal(64, 64, 3, 3)
    x[:, :, 6:16, 6:16] = 0
    (dx,) = torch.autograd.grad(sw.compile(function)(x.requires_grad_(), w).sum(), x)
    assert not dx[:, :, 8:14, 8:14].any()


def test_an_ordinary_net_keeps_winograd_in_training():
    def layer(bias):
        return [nn.Conv2d(32, 32, 3, padding=1, bias=bias), *[nn.BatchNorm2d(32)] * (not bias), nn.ReLU(inplace=True)]

    net = nn.Sequential(*layer(True), nn.MaxPool2d(2), *layer(False))
    report = sw.explain(lambda x: F.normalize(net(x).mean((2, 3))), normal(4, 32, 48, 48), train=True)
    assert "spread" not in str(report) and "cpu.winograd" in {step.engine for step in report.steps}


def test_the_graph_api_and_the_way_out():
    def notes(padding, divides, **policy):
        g = sw.Graph()
        x, w = g.tensor((1, 32, 24, 24)), g.tensor((32, 32, 3, 3), constant=True)
        y = g.conv_fprop(x, w, padding=padding)
        g.output(g.div(1, y) if divides else y)
        return {note for plan in g.plans(sw.Policy(**policy)) for note in plan.notes}

    assert "winograd" in notes(1, False) and "winograd" in notes(1, True, allow_notes=["winograd"])
    assert "winograd" not in notes(1, True) | notes([(2, 0), 1], False)


@torch.no_grad()
def test_explain_says_why():
    conv = nn.Conv2d(32, 32, 3, padding=1).eval()
    report = sw.explain(lambda x: conv(x) > 0, normal(1, 32, 24, 24))
    assert "cpu.winograd declined: it would spread rounding error over a tile, and its result reaches gt" in str(report)

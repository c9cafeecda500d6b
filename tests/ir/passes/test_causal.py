"""A convolution that may be causal gets plain sums. The others keep Winograd's method, and their exact zeros."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stridewise as sw
from tests.engines.harness import needs_kernels
from tests.pytorch.lowering.calls import compiled, normal

pytestmark = needs_kernels


def notes(padding, **policy):
    g = sw.Graph()
    g.output(g.conv_fprop(g.tensor((1, 32, 24, 24)), g.tensor((32, 32, 3, 3), constant=True), padding=padding))
    return {note for plan in g.plans(sw.Policy(**policy)) for note in plan.notes}


def test_padding_on_one_side_and_the_way_out():
    assert all("winograd" in notes(padding) for padding in (0, 1, [(0, 1), (0, 1)]))
    assert "winograd" not in notes([(2, 0), 1]) | notes(2)
    assert "winograd" in notes([(2, 0), 1], allow_notes=["winograd"])


@pytest.mark.parametrize(
    ("source", "marked"),
    [
        ("conv(F.pad(x, (1, 1, 2, 0), mode='replicate'), 0)", 1),
        ("conv(conv(F.pad(x, (4, 0, 0, 0)), (1, 0)).tanh(), (1, 0))", 2),
        ("conv(torch.cat([x[:, :, :2], x], 2), (0, 1))", 1),
        ("conv(x).relu()[:, :, :-1] * 2", 1),
        ("conv(F.pad(x, (0, 1, 0, 1)), 0)", 0),
        ("conv(F.pad(x, (1, 1, 1, 1), mode='reflect'), 0)", 0),
        ("conv(conv(torch.cat([x, x], 3)), 0)", 0),
        ("conv(x).chunk(2, 1)", 0),
    ],
)
@torch.no_grad()
def test_explain_says_which_are_marked(source, marked):
    names = {"torch": torch, "F": F, "w": normal(16, 16, 3, 3)}
    exec(f"def conv(x, pad=1): return F.conv2d(x, w, padding=pad)\ndef function(x): return {source}", names)
    steps = sw.explain(names["function"], normal(1, 16, 12, 12)).steps
    assert sum("it may be causal" in step.declined.get("cpu.winograd", "") for step in steps) == marked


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
    x[..., 201:] *= -1.5
    assert torch.equal(compiled(causal, x, w)[0][..., :201], before[..., :201])


@torch.no_grad()
def test_live_weights_that_become_a_mask():
    conv, x = nn.Conv2d(32, 32, 3, padding=1).eval(), normal(1, 32, 24, 24)
    fast, other = sw.compile(conv), torch.cat([x[:, :, :14], -x[:, :, 14:]], 2)
    assert sw.explain(conv, x).steps[0].engine == "cpu.winograd"
    fast(x)
    conv.weight[:, :, 2] = 0
    assert torch.equal(fast(x)[:, :, :14], fast(other)[:, :, :14])


def test_no_gradient_reaches_the_future():
    conv, x = nn.Conv2d(64, 64, 3, padding=(0, 1)), normal(1, 64, 24, 24).requires_grad_()
    fast = sw.compile(lambda x: conv(F.pad(x, (0, 0, 2, 0), mode="replicate")))
    fast(x)[:, :, :11].square().sum().backward()
    assert x.grad[:, :, :11].all() and not x.grad[:, :, 11:].any()


def test_a_relu_passes_no_gradient_at_exact_zeros():
    x, w = normal(1, 64, 24, 24), normal(64, 64, 3, 3)
    x[:, :, 6:16, 6:16] = 0
    fast = sw.compile(lambda x, w: F.conv2d(x, w, padding=1).relu())
    (dx,) = torch.autograd.grad(fast(x.requires_grad_(), w).sum(), x)
    assert not dx[:, :, 8:14, 8:14].any()

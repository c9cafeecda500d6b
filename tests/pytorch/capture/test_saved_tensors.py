"""What the backward pass is left with: under checkpointing, for an empty batch, and without kernels."""

import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import stridewise as sw
from tests.engines.harness import needs_kernels
from tests.pytorch.capture.support import assert_trains_like_eager, noise

SELECTIVE = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.convolution.default])


class Checkpointed(nn.Sequential):
    def __init__(self, *layers, **settings):
        super().__init__(*layers)
        self.settings = settings

    def forward(self, x):
        return checkpoint(super().forward, x, **self.settings)


@needs_kernels
@pytest.mark.parametrize(
    "settings", [{"use_reentrant": False}, {"use_reentrant": True}, {"use_reentrant": False, "context_fn": SELECTIVE}]
)
def test_checkpointed_norms_and_dropout(settings):
    norms = nn.BatchNorm2d(4), nn.InstanceNorm2d(4, track_running_stats=True), nn.GroupNorm(2, 4)
    layers = [layer for norm in norms for layer in (norm, nn.SiLU())]
    model = Checkpointed(nn.Conv2d(2, 4, 3, bias=False), *layers, nn.Dropout(0.3), nn.Tanh(), **settings)
    assert_trains_like_eager(model, (noise(3, 2, 6, 6),), fullgraph=True)


@needs_kernels
def test_checkpointed_noise_of_every_kind_is_drawn_again():
    def noisy(x):
        x = torch.dropout(torch.feature_dropout(x.sin(), 0.5, True), 0.2, True)
        return (x * torch.rand(x.shape[0], 1, 1) + torch.randn_like(x)).sin()

    assert_trains_like_eager(lambda x: checkpoint(noisy, x, use_reentrant=False), (noise(3, 4, 5),), dynamic=True)


@needs_kernels
def test_a_recomputation_sees_a_buffer_as_the_forward_pass_saw_it():
    def step(x, scale):
        y = checkpoint(lambda x, scale: (x * (scale + 1)).sin(), x, scale[1:], use_reentrant=False)
        scale.mul_(3)
        return y

    x, scale, fast = noise(4).requires_grad_(), torch.ones(5), sw.compile(step, fullgraph=True)
    (fast(x, scale) + fast(x, scale)).sum().backward()
    torch.testing.assert_close(x.grad, 2 * (2 * x).cos() + 4 * (4 * x).cos())
    assert scale.tolist() == [9] * 5


@needs_kernels
def test_the_backward_pass_of_an_empty_batch():
    class Branches(nn.ModuleList):
        def forward(self, x):
            return [branch(x) for branch in self]

    model = Branches([
        nn.Sequential(nn.LayerNorm(6), nn.LogSoftmax(2), nn.Conv2d(4, 4, 1)),
        nn.Sequential(nn.Conv2d(4, 4, 3, groups=4), nn.PReLU(4), nn.MaxPool2d(2), nn.ConvTranspose2d(4, 2, 2)),
        nn.Sequential(nn.Upsample(scale_factor=2, mode="bilinear"), nn.AvgPool2d(2), nn.Linear(6, 3), nn.Softmax(1)),
    ])  # fmt: skip
    assert_trains_like_eager(model, (noise(0, 4, 6, 6),))
    sw.compile(model[0])(noise(0, 4, 6, 6)).sum().backward()
    assert not any(parameter.grad.any() for parameter in model.parameters())


def test_training_without_kernels(monkeypatch):
    monkeypatch.setenv("STRIDEWISE_TARGET", "none")
    model = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3))
    model.extend([nn.Dropout(0.2), nn.Upsample(scale_factor=2, mode="bilinear")])
    with pytest.warns(sw.StridewiseWarning, match="no CPU kernels"):
        assert_trains_like_eager(model, (noise(3, 3, 8, 8),), (noise(2, 3, 8, 8),))

"""What lies between convolutions, under the compile backend with fallback=False."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stridewise as sw
from tests.engines.harness import needs_kernels

pytestmark = needs_kernels
OURS = sw.Policy(fallback=False)


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    torch.manual_seed(0)


def image(*shape, last=False, dtype=torch.float32):
    x = torch.randn(shape, dtype=dtype)
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if last else x


class Each(nn.ModuleList):
    def forward(self, x):
        return [layer(x) for layer in self]


def layers():
    return Each(
        [
            *(nn.Conv2d(8, 4, 3, padding=2, padding_mode=mode) for mode in ("reflect", "replicate", "circular")),
            nn.utils.parametrizations.weight_norm(nn.Conv2d(8, 4, 1)),
            nn.utils.parametrizations.weight_norm(nn.Conv2d(8, 4, 1), dim=1),
            nn.GroupNorm(2, 8),
            nn.InstanceNorm2d(8, affine=True),
            nn.Upsample(scale_factor=2),
            nn.Upsample((5, 13), mode="bilinear", align_corners=True),
            nn.PReLU(8),
            nn.GLU(1),
            nn.ChannelShuffle(4),
            nn.PixelShuffle(2),
            nn.PixelUnshuffle(2),
        ]
    )


@torch.no_grad()
@pytest.mark.parametrize(
    ("dtype", "last"), [(torch.float32, False), (torch.float64, True), (torch.float16, False), (torch.bfloat16, True)]
)
def test_layers(dtype, last):
    model, x = layers().to(dtype).eval(), image(2, 8, 6, 10, last=last, dtype=dtype)
    results = zip(sw.compile(model, OURS)(x), model(x), copy.deepcopy(model).double()(x.double()), strict=True)
    for y, eager, exact in results:
        assert (y.dtype, y.stride()) == (eager.dtype, eager.stride())
        assert (y - exact).norm() <= 8 * torch.finfo(dtype).eps * exact.norm()


@torch.no_grad()
@pytest.mark.parametrize("last", [False, True])
def test_batch_statistics_and_their_running_averages(last):
    norms = [nn.BatchNorm2d(5), nn.BatchNorm2d(5, affine=False, track_running_stats=False)]
    model = Each([*norms, nn.InstanceNorm2d(5, momentum=0.3, track_running_stats=True)])
    twin = copy.deepcopy(model)
    fast = sw.compile(twin, OURS)
    for _ in range(2):
        x = image(3, 5, 4, 6, last=last) + 3
        torch.testing.assert_close(fast(x), model(x), check_stride=True)
    torch.testing.assert_close(twin.state_dict(), model.state_dict())


@torch.no_grad()
def test_upsampling_and_circular_padding_are_one_step_each():
    def function(x):
        return F.pad(F.interpolate(x, None, 1.5, "trilinear"), [1] * 6, "circular")

    x = image(1, 2, 3, 4, 5)
    assert [step.engine for step in sw.explain(function, x).steps] == ["cpu.resample"] * 2
    torch.testing.assert_close(sw.compile(function)(x), function(x))


@torch.no_grad()
def test_upsampling_under_dynamic_shapes():
    class Decoder(nn.Upsample):
        def forward(self, x):
            y = F.interpolate(F.pad(x, (1, 2, 0, 1), "circular"), x.shape[2:], mode="bilinear")
            return super().forward(y), F.interpolate(x, scale_factor=2.0)

    model = Decoder(scale_factor=1.7, mode="bilinear")
    fast = sw.compile(model, OURS, dynamic=True)
    for number, shape in enumerate([(2, 3, 5, 7), (4, 3, 9, 6)]):
        x = image(*shape)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            torch.testing.assert_close(fast(x), model(x), check_stride=True)


def test_gradients_of_what_is_kept_whole():
    def function(x):
        return F.interpolate(F.pad(F.interpolate(x, 7), (2, 1, -1, 3), "circular"), None, 1.5, "bilinear")

    x = image(2, 3, 4, 5).requires_grad_()
    torch.testing.assert_close(*(torch.autograd.grad(f(x).sin().sum(), x) for f in (sw.compile(function), function)))


@torch.no_grad()
def test_norms_extrema_rolls_and_repeats():
    def function(x):
        norms = [torch.linalg.vector_norm(x, order, (2, 3)) for order in (0, 1, 2, 3, torch.inf)]
        return *norms, x.max(1, keepdim=True).values, x.roll((1, -2), (2, 3)), x.roll(5), x.repeat(2, 1, 1, 3, 1)

    x = image(2, 3, 4, 5, last=True)
    torch.testing.assert_close(sw.compile(function, OURS)(x), function(x), check_stride=True)

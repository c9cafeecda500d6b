"""Upsampling and circular padding, kept in one piece."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import stridewise as sw
from tests.engines.harness import needs_kernels
from tests.pytorch.capture.support import assert_trains_like_eager, noise

pytestmark = needs_kernels
LINEAR = {1: ["linear"], 2: ["bilinear", "bicubic"], 3: ["trilinear"]}


@pytest.mark.parametrize("rank", [1, 2, pytest.param(3, marks=pytest.mark.slow)])
def test_every_mode_trains_with_changing_batch_and_resolution(rank):
    def resize(x):
        modes, size = ["nearest", "nearest-exact", *LINEAR[rank]], [n + 3 for n in x.shape[2:]]
        return (
            *(F.interpolate(x, scale_factor=1.5, mode=mode) for mode in modes),
            F.interpolate(x, size=size, mode=LINEAR[rank][0], align_corners=True),
            F.pad(x, (1, 2) * rank, mode="circular"),
        )

    calls = [(noise(batch, 2, *sizes[:rank]),) for batch, *sizes in [(4, 5, 6, 7), (3, 8, 7, 6)]]
    assert_trains_like_eager(resize, *calls, dynamic=True, options={"fallback": False})


def test_antialiasing_and_areas_train_with_changing_sizes():
    def resize(x):
        smooth = [F.interpolate(x, scale_factor=0.7, mode=mode, antialias=True) for mode in LINEAR[2]]
        return *smooth, F.interpolate(x, size=(3, 4), mode="area")

    assert_trains_like_eager(resize, (noise(4, 2, 9, 8),), (noise(3, 2, 10, 12),), dynamic=True)


def test_a_smaller_last_batch_under_checkpointing_and_in_atens_spelling():
    def resize(x):
        y = checkpoint(lambda x: F.interpolate(x.sin(), scale_factor=2, mode="bilinear").sin(), x, use_reentrant=False)
        z = torch.ops.aten.upsample_bicubic2d.vec(x, None, False, [2.0, 1.5])
        return y, z, torch.ops.aten.upsample_bilinear2d.default(x, [7, 9], True)

    assert_trains_like_eager(resize, (noise(4, 3, 6, 6),), (noise(3, 3, 6, 6),), options={"fallback": False})


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_integer_images_are_resized_to_eagers_very_values(memory_format):
    def resize(x):
        modes = [(mode, antialias) for mode in LINEAR[2] for antialias in (False, True)]
        return (
            *(F.interpolate(x, size=(11, 37), mode=mode, antialias=antialias) for mode, antialias in modes),
            *(F.interpolate(x, scale_factor=1.7, mode=mode) for mode in ("nearest", "nearest-exact", "bilinear")),
            torch.ops.aten.upsample_bilinear2d.vec(x, [9, 30], False, None),
            F.pad(x, (1, 2, 0, 1), mode="circular"),
        )

    x = torch.randint(256, (2, 3, 20, 24), dtype=torch.uint8).contiguous(memory_format=memory_format)
    torch.testing.assert_close(sw.compile(resize)(x), resize(x), check_stride=True)


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool])
def test_a_dtype_that_eager_cannot_resize_is_refused(dtype):
    def resize(x):
        return F.interpolate(x, scale_factor=2)

    for run in (resize, sw.compile(resize)):
        with pytest.raises(RuntimeError, match="not implemented"):
            run(torch.ones(1, 1, 4, 4, dtype=dtype))


def test_the_gradient_of_circular_padding_is_contiguous_whatever_reads_it():
    def padded(x):
        return F.pad(x, (1, 2, 0, 1), mode="circular").permute(0, 2, 3, 1).flatten(1).sin()

    x = noise(2, 3, 4, 5).requires_grad_()
    found = (torch.autograd.grad(f(x).sum(), x) for f in (sw.compile(padded), padded))
    torch.testing.assert_close(*found, check_stride=True)

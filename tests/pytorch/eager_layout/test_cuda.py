"""Eager's strides on a GPU: what an H100 returned, and what ATen's device-independent code gives on the CPU."""

import pytest
import torch

from stridewise.layout import Layout, channels_last, contiguous
from stridewise.pytorch.eager_layout import TensorMeta, result_layouts
from stridewise.pytorch.eager_layout.table import find_rule
from stridewise.pytorch.lowering.table import RULES
from tests.layout.cases import operator

IMAGES, VOLUMES = (2, 4, 6, 6), (2, 4, 5, 5, 5)
TRANSPOSED = Layout(IMAGES, (1, 2, 8, 48))


def gpu(layout, dtype=torch.float32):
    return TensorMeta(layout, dtype, torch.device("cuda", 0))


def first(name, *args, shape=None):
    return result_layouts(operator(name), args, {}, [(shape or args[0].layout.shape, args[0].dtype)])[0]


@pytest.mark.parametrize(
    ("name", "rest", "shape"),
    [
        ("roll", ([1], [2]), IMAGES),
        ("channel_shuffle", (2,), IMAGES),
        ("pixel_shuffle", (2,), (2, 1, 12, 12)),
        ("pixel_unshuffle", (2,), (2, 16, 3, 3)),
        ("reflection_pad2d", ([1] * 4,), (2, 4, 8, 8)),
        ("replication_pad2d", ([1] * 4,), (2, 4, 8, 8)),
        ("native_group_norm", (None, None, 2, 4, 36, 2, 1e-5), IMAGES),
    ],
)
def test_kernels_that_keep_channels_last_only_on_the_cpu(name, rest, shape):
    x = gpu(channels_last(IMAGES))
    assert first(name, x, *rest, shape=shape) == contiguous(shape)
    assert first(name, x._replace(device=torch.device("cpu")), *rest, shape=shape) == channels_last(shape)


@pytest.mark.parametrize(
    ("dtype", "stride", "extra", "enabled", "expected"),
    [
        (torch.float16, [2], [1], True, channels_last),
        (torch.float16, [1, 1, 1], [2, 2, 2], True, contiguous),  # seen on an H100
        (torch.float16, [3], [0, 0, 3], True, contiguous),
        (torch.float64, [1], [0], True, contiguous),
        (torch.float32, [1], [0], False, contiguous),
    ],
)
def test_only_cudnn_keeps_a_convolution_channels_last(dtype, stride, extra, enabled, expected, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", enabled)
    x, w = gpu(channels_last(VOLUMES), dtype), gpu(contiguous((4, 3, 2, 2, 2)), dtype)
    settings, shape = (stride, [0], [4], True, extra, 1), (2, 3, 9, 9, 9)
    assert first("convolution", x, w, None, *settings, shape=shape) == expected(shape)
    arguments = (gpu(expected(shape), dtype), x, w, None, *settings, [True, True, False])
    results = [(VOLUMES, dtype), (w.layout.shape, dtype), None]
    gradients = result_layouts(operator("convolution_backward"), arguments, {}, results)
    assert gradients == [expected(VOLUMES), expected(w.layout.shape), None]


@pytest.mark.parametrize(
    ("layout", "dtype", "parameters", "expected"),
    [
        (channels_last((2, 3, 1, 1)), torch.float16, torch.float16, Layout((2, 3, 1, 1), (3, 1, 3, 3))),  # on an H100
        (TRANSPOSED, torch.float16, torch.float16, TRANSPOSED),
        (TRANSPOSED, torch.float32, None, TRANSPOSED),
        (TRANSPOSED, torch.float16, torch.float32, contiguous(IMAGES)),
        (channels_last(IMAGES), torch.float32, torch.float32, channels_last(IMAGES)),
    ],
)
def test_batch_norm_preserves_strides_unless_cudnn_runs_it(layout, dtype, parameters, expected):
    vector = gpu(contiguous(layout.shape[1:2]), parameters or dtype)
    affine = [vector if parameters else None] * 2
    name = "_native_batch_norm_legit_no_training"
    assert first(name, gpu(layout, dtype), *affine, vector, vector, 0.1, 1e-5) == expected


@pytest.mark.parametrize(("training", "expected"), [(True, channels_last), (False, contiguous)])
def test_batch_norms_gradient_follows_its_input_only_in_training(training, expected):
    x, vector = gpu(channels_last(IMAGES)), gpu(contiguous((4,)))
    assert first("native_batch_norm_backward", x, x, *[vector] * 5, training, 1e-5, [True] * 3) == expected(IMAGES)


def test_kernels_that_allocate_like_their_input():
    x = gpu(TRANSPOSED)
    assert first("log_sigmoid_forward", x) == first("native_dropout", x, 0.5, True) == TRANSPOSED
    assert first("native_dropout_backward", x, x, 2.0) == contiguous(IMAGES)
    pixel = gpu(channels_last((2, 3, 1, 1)))
    assert first("_adaptive_avg_pool2d_backward", pixel, pixel) == contiguous((2, 3, 1, 1))


def test_no_rule_of_a_lowered_operator_rests_on_a_tag():
    """On torch 2.11 `leaky_relu` of a transposed tensor came out contiguous."""
    lowered = [operator(name) for name in RULES if "::" not in name]
    assert not [op for op in lowered if torch.Tag.pointwise in op.tags and find_rule(op) is None]

"""The builders on a bare graph, against torch in float64."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.nn.grad import conv2d_input, conv2d_weight

from stridewise import layout
from stridewise.errors import DimensionError, ShapeError
from stridewise.ir.builders import conv, matmul, norms, pools, reductions, resample
from stridewise.ir.graph import Graph, Value
from stridewise.ir.ops import AvgPool, MaxPool, View
from stridewise.ir.passes.pipeline import optimized
from stridewise.ir.types import DType
from stridewise.planning.policy import Policy
from stridewise.runtime import WeightSet
from stridewise.tuning.executable import Executable

X, W, C = (2, 4, 7, 6), (4, 2, 3, 2), (4,)


def built(build, shapes):
    g = Graph()
    results = build(g, *(g.input(layout.contiguous(shape), DType.float32) for shape in shapes))
    for y in [results] if isinstance(results, Value) else results:
        g.output(y, layout.contiguous(y.shape))
    return optimized(g)


def gradients(g, x, w, dy):
    form = conv.geometry("conv", x, w, padding=1, groups=2)
    return conv.data_gradient(g, "conv", form, dy, w), conv.weight_gradient(g, "conv", form, x, dy)


def trained(x, mean, variance, w, b):
    running = [mean.clone(), variance.clone()]
    return *torch.native_batch_norm(x, w, b, *running, True, 0.25, 1e-3), *running


CASES = {
    "conv, same": (
        lambda g, x, w, b: conv.conv(g, "conv", x, w, b, padding="same", dilation=(2, 1), groups=2),
        lambda x, w, b: F.conv2d(F.pad(x, (0, 1, 2, 2)), w, b, dilation=(2, 1), groups=2),
        [X, W, C],
    ),
    "conv, uneven": (
        lambda g, x, w: conv.conv(g, "conv", x, w, padding=[(0, 2), 1], stride=2, groups=2),
        lambda x, w: F.conv2d(F.pad(x, (1, 1, 0, 2)), w, stride=2, groups=2),
        [X, W],
    ),
    "conv_transpose": (
        lambda g, x, w: conv.conv_transpose(g, "conv", x, w, stride=2, padding=[(1, 0), 0], output_padding=(0, 1)),
        lambda x, w: F.conv_transpose2d(x, w, stride=2, output_padding=(0, 1))[:, :, 1:],
        [X, W],
    ),
    "conv gradients": (
        gradients,
        lambda x, w, dy: (conv2d_input(X, w, dy, padding=1, groups=2), conv2d_weight(x, W, dy, padding=1, groups=2)),
        [X, W, (2, 4, 7, 7)],
    ),
    "matmul": (matmul.matmul, lambda a, b, c: a @ b + c, [X, (6, 4), C]),
    "max pool, unbatched": (
        lambda g, x: pools.pool(g, MaxPool(pools.windows(2, (3, 2), ceil_mode=True), indices=True), x),
        lambda x: F.max_pool2d(x, (3, 2), ceil_mode=True, return_indices=True),
        [X[1:]],
    ),
    "average pool": (
        lambda g, x: pools.pool(g, AvgPool(pools.windows(2, 3, 2, 1), count_include_pad=False), x),
        lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
        [X],
    ),
    "batch_norm": (
        lambda g, x, m, v, w, b: norms.batch_norm(g, x, m, g.map(lambda a: a * a, v), w, b, 0.1),
        lambda x, m, v, w, b: F.batch_norm(x, m, v * v, w, b, eps=0.1),
        [X, C, C, C, C],
    ),
    "batch_norm_training": (
        lambda g, x, m, v, w, b: norms.batch_norm_training(g, x, [m, v], w, b, 0.25, 1e-3),
        trained,
        [X, C, C, C, C],
    ),
    "group_norm": (
        lambda g, x, w: norms.group_norm(g, x, 2, w, None, 1e-3)[0],
        lambda x, w: F.group_norm(x, 2, w, eps=1e-3),
        [X, C],
    ),
    "layer_norm": (
        lambda g, x, w, b: norms.layer_norm(g, x, X[2:], w, b, 1e-3)[0],
        lambda x, w, b: F.layer_norm(x, X[2:], w, b, 1e-3),
        [X, X[2:], X[2:]],
    ),
    "weight_norm": (
        lambda g, v, gain: norms.weight_norm(g, v, gain, -3)[0],
        lambda v, gain: gain[:, None, None] * v / v.square().sum((0, 2, 3), keepdim=True).sqrt(),
        [X, C],
    ),
    "reductions": (
        lambda g, x: [
            reductions.reduction(g, "max", x, (-1, 1)),
            reductions.vector_norm(g, x, 3, 2, keepdim=True),
            *reductions.var_mean(g, x, 0),
        ],
        lambda x: [x.amax((-1, 1)), torch.linalg.vector_norm(x, 3, 2, keepdim=True), *torch.var_mean(x, 0)],
        [X],
    ),
    "softmax": (
        lambda g, x: [reductions.softmax(g, x, 1), reductions.log_softmax(g, x, -1)],
        lambda x: [x.softmax(1), x.log_softmax(-1)],
        [X],
    ),
    "upsample": (
        lambda g, x: resample.upsample(g, x, "linear", (9, 12)),
        lambda x: F.interpolate(x, (9, 12), mode="bilinear"),
        [X],
    ),
    "pads": (
        lambda g, x: [resample.edge_pad(g, x, "reflect", [(2, 0), (1, 3)]), resample.constant_pad(g, x, [(-1, 2)], 5)],
        lambda x: [F.pad(x, (1, 3, 2, 0), "reflect"), F.pad(x, (-1, 2), value=5)],
        [X],
    ),
}


@pytest.mark.parametrize(("build", "reference", "shapes"), CASES.values(), ids=CASES)
def test_values(build, reference, shapes):
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator) for shape in shapes]
    actual = Executable(built(build, shapes), Policy()).run(inputs, WeightSet(()))
    expected = reference(*(x.double() for x in inputs))
    for y, exact in zip(actual, [expected] if isinstance(expected, torch.Tensor) else expected, strict=True):
        torch.testing.assert_close(y.double(), exact.double(), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda g, x, w: conv.conv(g, "Conv_7", x, w, groups=0), ShapeError, "Conv_7: .* must be positive"),
        (lambda g, x, w: conv.conv(g, "c", x, w, stride=(1, 1, 1)), ShapeError, "stride must be one integer or 2"),
        (lambda g, x, w: conv.conv(g, "c", x, w, padding=[(0, -1)]), ShapeError, "negative"),
        (lambda g, x, w: conv.conv(g, "c", x, w, padding="same", stride=2), ShapeError, "stride 1"),
        (lambda g, x, w: conv.conv(g, "c", x, w, padding="full"), ShapeError, "'full'"),
        (lambda g, x, w: conv.conv_transpose(g, "c", x, w, output_padding=1), ShapeError, "output_padding"),
        (lambda g, x, w: pools.windows(2, (1, 2, 3)), ShapeError, "kernel_size"),
        (lambda g, x, w: norms.group_norm(g, x, 3, None, None, 0.1), ShapeError, "3 groups"),
        (lambda g, x, w: norms.layer_norm(g, x, (7,), None, None, 0.1), ShapeError, "does not end in"),
        (lambda g, x, w: reductions.softmax(g, x, 4), DimensionError, "out of range"),
        (lambda g, x, w: resample.constant_pad(g, x, [(-4, -3)]), ShapeError, "crops more"),
    ],
)
def test_bad_settings_are_refused(build, error, message):
    with pytest.raises(error, match=message):
        built(build, [X, W])


def test_a_convolution_its_norm_and_its_activation_are_one_step():
    g = Graph()
    x, w, mean, variance = (g.input(layout.contiguous(s), DType.float32, s != X) for s in (X, W, C, C))
    y = norms.batch_norm(g, conv.conv(g, "conv", x, w, groups=2), mean, variance, None, None, 1e-5)
    g.output(g.map(lambda a: a.relu(), y), layout.contiguous(y.shape))
    (step,) = [n for n in optimized(g).nodes if not (n.outputs[0].constant or isinstance(n.op, View))]
    assert step.op.kind == "fused"


def test_the_builders_do_without_torch():
    modules = ", ".join(module.__name__ for module in (conv, matmul, norms, pools, reductions, resample))
    code = f"import sys; sys.modules['torch'] = None; import {modules}, stridewise.ir.passes.pipeline"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0

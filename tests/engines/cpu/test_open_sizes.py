"""Every CPU engine, built once for open sizes, is right on both sides of each of its cases."""

import math
import zlib
from dataclasses import replace

import pytest
import torch

from stridewise.codegen import TARGETS
from stridewise.engines import aten
from stridewise.engines.cpu.wgrad import winograd as winograd_gradient
from stridewise.ir.formula import Formula
from stridewise.ir.ops import (
    Adaptive,
    Attention,
    AttentionGrad,
    AvgPool,
    AvgPoolGrad,
    Cat,
    Conv,
    ConvDgrad,
    ConvWgrad,
    EdgePad,
    Fused,
    Gather,
    Linear,
    MatMul,
    MaxPool,
    MaxPoolGrad,
    Normalize,
    Pad,
    Pointwise,
    Reduce,
    Regroup,
    ResampleGrad,
    Scatter,
    Upsample,
    Window,
)
from stridewise.ir.ops.attention import ADD_MASK
from stridewise.ir.ops.scans import RunningSum
from stridewise.ir.types import DType
from tests.engines.harness import best_of_each, needs_kernels
from tests.engines.open_sizes import Input, check_open

pytestmark = needs_kernels
W, A = Window, Adaptive
F32, BF16, I8, I64 = torch.float32, torch.bfloat16, torch.int8, torch.int64
ADD_RELU = Pointwise(Formula.trace(lambda y, z: (y + z).relu(), 2), (DType.float32,), DType.float32)
IMAGES = (0, 1, 3), (1, 2, 5, 14), (1, 2, 3, 4, 7, 8, 9, 16, 17, 33, 70)
formats = pytest.mark.parametrize("last", [False, True])


@pytest.fixture(params=["one", *(pytest.param(name, marks=pytest.mark.slow) for name in TARGETS)])
def schedule(request, monkeypatch):
    """A quick run gives each test one of the targets, by its name."""
    names = list(TARGETS)
    name = names[zlib.crc32(request.node.name.encode()) % len(names)] if request.param == "one" else request.param
    monkeypatch.setenv("STRIDEWISE_TARGET", name)


POOLS = {
    "overlapping": (W(3, 2, 1), W(3, 2, 1)),
    "ceil mode": (W(2, 2, 0, 1, True), W(3, 2, 0, 1, True)),
    "long stride": (W(2, 1), W(7, 5, 3)),
    "adaptive": (A(3), A(9)),
    "global": (A(1), A(1)),
}


@pytest.mark.parametrize(("channels", "last"), [(3, False), (3, True), (19, True)])
@pytest.mark.parametrize("axes", POOLS.values(), ids=POOLS)
def test_pools(schedule, axes, channels, last):
    def ties(_, inputs):
        inputs[0].round_()

    for op, options in ((AvgPool(axes), {}), (MaxPool(axes, True), {"exact": True, "data": ties})):
        describe = lambda n, h, w: (op, [Input((n, channels, h, w), last=last)])  # noqa: B023, E731
        check_open(describe, (2, 12, 40), IMAGES, "cpu.pool", last=last, **options)


@formats
def test_pools_with_open_windows_and_planes(last):
    grid = (1, 2, 9), (1, 3, 8, 40), (1, 2, 9, 50)
    adaptive = lambda c, w, size: (AvgPool((A(size),)), [Input((2, c, w), last=last)])  # noqa: E731
    check_open(adaptive, (5, 40, 9), grid, "cpu.pool", last=last)
    whole = lambda n, h, w: (AvgPool((W(h + 1, h + 1), W(w + 1, w + 1))), [Input((n, 9, h + 1, w + 1), last=last)])  # noqa: E731
    check_open(whole, (2, 6, 6), grid, "cpu.pool", last=last)
    small = lambda n: (MaxPool((W(3, 2, 1),) * 2), [Input((n, 64, 7, 7), BF16, last)])  # noqa: E731
    check_open(small, (8,), [(0, 1, 2, 5)], "cpu.pool", exact=True, last=last)


@formats
def test_an_epilogue_on_lines(last):
    def describe(n, h, w):
        inputs = [Input((n, 8, h, w), last=last), Input((n, 8, h // 2, w // 2))]
        return Fused(AvgPool((W(2, 2),) * 2), 1, ADD_RELU), inputs

    check_open(describe, (1, 8, 30), IMAGES, "cpu.pool", last=last)


def geometry(stride=1, pad=1, dilation=1, groups=1):
    return (stride,) * 2, ((pad, pad),) * 2, (dilation,) * 2, groups


# The engine, input and output channels, taps, and the geometry.
CONVOLUTIONS = {
    "1x1": ("cpu.direct", 24, 20, 1, geometry(pad=0)),
    "strided": ("cpu.direct", 8, 20, 3, geometry(stride=2)),
    "stem": ("cpu.direct", 3, 16, 5, geometry(stride=2, pad=2)),
    "depthwise": ("cpu.depthwise", 20, 20, 3, geometry(groups=20)),
    "strided depthwise": ("cpu.depthwise", 16, 16, 5, geometry(2, 2, groups=16)),
    "winograd": ("cpu.winograd", 16, 20, 3, geometry()),
    "dilated winograd": ("cpu.winograd", 13, 16, 3, geometry(pad=2, dilation=2)),
    "general": ("cpu.general", 4, 6, 3, geometry(2, groups=2)),
}


def each_way(candidates):
    """The cheapest with and without the knobs that change how pixels are read."""
    ranked = sorted(candidates, key=lambda c: -c.cost)
    return list({(c.engine, c.knobs.get("merge"), c.knobs.get("pairs")): c for c in ranked}.values())


@pytest.mark.parametrize("dtype", [F32, I8, pytest.param(BF16, marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_convolutions(schedule, case, dtype):
    engine, inputs, outputs, taps, settings = CONVOLUTIONS[case]
    weight = Input((outputs, inputs // settings[-1], taps, taps), dtype, constant=True)

    def describe(n, h, w):
        return Conv(*settings), [Input((n, inputs, h, w), dtype, last=case != "stem"), weight]

    check_open(describe, (1, 14, 28), IMAGES, engine, pick=each_way)


def test_products_with_neighbours(schedule):
    keep = Pointwise.copy(DType.float32)
    gate = Pointwise(Formula.trace(lambda x, gate: x * gate.sigmoid(), 2), (DType.float32,), DType.float32)

    def gated(n, h, w):
        op = replace(Fused(Conv(*geometry(pad=0)), 2, keep), prologue=gate)
        return op, [Input((n, 19, h, w), last=True), Input((24, 19, 1, 1), constant=True), Input((n, 19, 1, 1))]

    def with_mean(n, h, w):
        op = replace(Fused(Conv(*geometry(groups=19)), 2, keep), mean=True)
        return op, [Input((n, 19, h, w), last=True), Input((19, 1, 3, 3), constant=True)]

    for describe, usual in ((gated, (1, 14, 14)), (gated, (1, 2, 2)), (with_mean, (1, 14, 14))):
        check_open(describe, usual, IMAGES, pick=best_of_each)


@pytest.mark.parametrize("constant", [False, True])
def test_winograd_with_weights_beyond_the_cache(constant):
    def describe(h, w):
        x = Input((1, 128, h, w), last=True)
        return Fused(Conv(*geometry()), 2, ADD_RELU), [x, Input((128, 128, 3, 3), constant=constant), x]

    pick = lambda candidates: best_of_each([c for c in candidates if c.knobs["tile"] == "4x4"])  # noqa: E731
    check_open(describe, (14, 14), [(1, 9, 30, 90), (3, 14, 100)], "cpu.winograd", pick=pick)

    def masked(_, inputs):  # every pixel then gets plain sums, from the weights that are kept
        inputs[1][..., 0, 1] = 0

    check_open(describe, (14, 14), [(1, 9), (3, 14)], "cpu.winograd", pick=pick, data=masked)


@pytest.mark.parametrize("case", [name for name in CONVOLUTIONS if name != "dilated winograd"])
def test_input_gradients(schedule, case):
    engine, inputs, outputs, taps, settings = CONVOLUTIONS[case]
    weight = Input((outputs, inputs // settings[-1], taps, taps))

    def describe(n, h, w):
        size = Conv(*settings).output_size((h + 1, w + 1), (taps, taps))
        return ConvDgrad(*settings, (h + 1, w + 1)), [Input((n, outputs, *size), last=True), weight]

    grid = (0, 1, 3), (0, 1, 6), (0, 1, 2, 3, 7, 8, 16, 33)
    for usual in ((1, 13, 27), (1, 0, 0)) if engine == "cpu.general" else ((1, 13, 27),):
        check_open(describe, usual, grid, engine, pick=best_of_each)


@pytest.mark.parametrize("case", [name for name in CONVOLUTIONS if name != "dilated winograd"])
def test_weight_gradients(schedule, case):
    engine, inputs, outputs, taps, settings = CONVOLUTIONS[case]
    engine = engine.replace("cpu.", "cpu.wgrad_").removesuffix("_direct")

    def describe(n, h, w):
        size = Conv(*settings).output_size((h + 1, w + 1), (taps, taps))
        tensors = [Input((n, inputs, h + 1, w + 1), last=True), Input((n, outputs, *size), last=True)]
        return ConvWgrad(*settings, (taps, taps)), tensors

    grid = (0, 1, 3), (0, 1, 40), (*range(10), 16, 33, 500)
    pick = lambda candidates: each_way([c for c in candidates if c.engine == engine])  # noqa: E731
    check_open(describe, (2, 13, 27), grid, engine, pick=pick)


@pytest.mark.parametrize(("inputs", "taps", "stride"), [(3, 3, 2), (40, 1, 1)])
def test_unpacked_weight_gradients(schedule, inputs, taps, stride):
    settings = (stride,) * 2, ((taps // 2,) * 2,) * 2, (1, 1), 1

    def describe(n, h, w):
        size = Conv(*settings).output_size((h + 1, w + 1), (taps, taps))
        tensors = [Input((n, inputs, h + 1, w + 1), last=True), Input((n, 20, *size), last=True)]
        return ConvWgrad(*settings, (taps, taps)), tensors

    check_open(describe, (2, 13, 27), [(0, 1, 3), (0, 1, 40), (0, 1, 5, 500)], "cpu.wgrad_unpacked", pick=best_of_each)


def test_winograd_gradient_with_more_portions_than_launches(monkeypatch):
    monkeypatch.setattr(winograd_gradient, "_PORTION_BYTES", 1)

    def describe(h, w):
        return ConvWgrad(*geometry(), (3, 3)), [Input((1, 16, h, w), last=True)] * 2

    check_open(describe, (8, 8), [(8, 60, 150), (50, 300)], "cpu.wgrad_winograd", pick=best_of_each)


@pytest.mark.parametrize("usual", [(1, 1), (2, 40)])
def test_linear(schedule, usual):
    def describe(n, length):
        return Linear(), [Input((n, length, 40)), Input((50, 40), constant=True), Input((50,), constant=True)]

    check_open(describe, usual, [(0, 1, 3), (*range(9), 13, 200)], pick=best_of_each, last=False)


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("causal", [False, True])
def test_attention_and_its_gradient(schedule, causal, dtype):
    def heads(n, queries, keys):
        return [Input((n, 2, queries, 8), dtype), Input((n, 2, keys + 1, 8), dtype), Input((n, 2, keys + 1, 12), dtype)]

    def forward(n, queries, keys):
        return Attention(0.3, causal, ADD_MASK), [*heads(n, queries, keys), Input((n, 1, queries, keys + 1), dtype)]

    def backward(n, queries, keys):
        y = Input((n, 2, queries, 12), dtype)
        return AttentionGrad(0.3, causal), [*heads(n, queries, keys), y, y, Input((n, 2, queries, 1))]

    def from_forward(_, inputs):
        results = aten.reference(Attention(0.3, causal, statistics=True), *(x.double() for x in inputs[:3]))
        for tensor, result in zip(inputs[4:], results, strict=True):
            tensor.copy_(result)

    grid = (0, 2), (0, 1, 7, 16, 17, 150), (0, 1, 6, 300)
    check_open(forward, (1, 30, 30), grid, pick=each_way, last=False)
    check_open(backward, (1, 30, 30), grid, last=False, data=from_forward)


def test_batched_products():
    describe = lambda m, k, n: (MatMul(), [Input((2, m, k)), Input((2, k, n))])  # noqa: E731
    check_open(describe, (20, 20, 20), [(0, 1, 7, 70), (0, 1, 300), (1, 5, 17)], last=False)


@formats
def test_copies(last):
    def image(n, h, w):
        return Input((n, 4, h, w), last=last)

    descriptions = [
        lambda n, h, w: (Pad(((0, 0), (0, 1), (1, w % 3), (2, 1)), 1.5), [image(n, h, w)]),
        lambda n, h, w: (Cat(3), [image(n, h, w), image(n, h, 2), image(n, h, h)]),
        lambda n, h, w: (Regroup(((n,), (1, 2, 2), (h,), (w,)), ((0,), (1,), (4, 2), (5, 3))), [image(n, h, w)]),
    ]
    for describe in descriptions:
        check_open(describe, (1, 5, 20), [(0, *sizes) for sizes in IMAGES], exact=True, last=last)


@pytest.mark.parametrize("dims", [(0,), (2,), (0, 2), (1, 2)])
def test_reductions(dims):
    describe = lambda n, h, w: (Reduce("sum", dims, Pointwise.copy(DType.float32)), [Input((n, h, w))])  # noqa: E731
    for usual in ((2, 5, 20), (300, 5, 9000)):
        check_open(describe, usual, [(0, 1, 600), (1, 3), (0, 1, 3, 4, 9, 33, 700)], last=False)


def test_layer_norm():
    describe = lambda rows, columns: (Normalize(1e-5), [Input((rows, columns + 2))])  # noqa: E731
    check_open(describe, (20, 64), [(0, 1, 3, 50), (0, 1, 2, 7, 30, 31, 2000)], last=False)


@pytest.mark.parametrize("dim", [0, 1])
def test_running_sums(dim):
    check_open(lambda m, n: (RunningSum(dim), [Input((m, n))]), (4, 40), [(0, 1, 2, 5, 9, 70)] * 2, last=False)


def test_lookups():
    def within(entries):
        return lambda _, inputs: inputs[1].remainder_(entries)

    grid = (0, 1, 3), (0, 1, 40), (1, 3, 4, 9, 300)
    gather = lambda n, length, width: (Gather(), [Input((7, 1, 1, width)), Input((n, length, 1), I64)])  # noqa: E731
    check_open(gather, (2, 9, 24), grid, exact=True, last=False, data=within(7))

    def scatter(n, length, width):
        return Scatter((length + 5, n, 1, width)), [Input((n, length, width)), Input((n, length, 1), I64)]

    check_open(scatter, (2, 9, 24), grid, last=False, data=within(5))


RESAMPLINGS = {
    "nearest": lambda h, w: Upsample("nearest", (2 * h, 3 * w), False, (2.0, 3.0)),
    "nearest to a size": lambda h, w: Upsample("nearest-exact", (w, 19), False, (None, None)),
    "linear": lambda h, w: Upsample("linear", (5, w + h), False, (None, None)),
    "corners": lambda h, w: Upsample("linear", (2 * h, (w + 1) // 2), True, (None, None)),
    "cubic": lambda h, w: Upsample("cubic", (h + 3, 9), False, (None, None)),
    "reflect": lambda h, w: EdgePad("reflect", ((1, 0), (2, w % 3))),
    "replicate": lambda h, w: EdgePad("replicate", ((0, 2), (h, 1))),
    "circular": lambda h, w: EdgePad("circular", ((1, 1), (-1, 2))),
}


@formats
@pytest.mark.parametrize("case", RESAMPLINGS)
def test_resampling(schedule, case, last):
    def describe(n, h, w):
        return RESAMPLINGS[case](h, w), [Input((n, 5, h, w), last=last)]

    def expect(op, x):  # eager's own float32 decides ties
        return aten.reference(op, x.float() if op.mode.startswith("nearest") else x)

    check_open(describe, (1, 6, 20), IMAGES, last=last, expect=expect)


@formats
@pytest.mark.parametrize("case", ["nearest", "linear", "cubic", "replicate", "ceil mode", "adaptive"])
def test_spatial_gradients(case, last):
    def describe(n, h, w):
        forward = AvgPool(POOLS[case]) if case in POOLS else RESAMPLINGS[case](h, w)
        (dy,) = forward.infer(Input((n, 5, h, w)).spec.type)
        return (AvgPoolGrad if case in POOLS else ResampleGrad)(forward, (h, w)), [Input(dy.shape, last=last)]

    check_open(describe, (1, 6, 20), IMAGES, last=last)


@formats
def test_max_pool_gradient(last):
    forward = MaxPool(POOLS["overlapping"], True)

    def describe(n, h, w):
        shape = forward.infer(Input((n, 5, h, w)).spec.type)[0].shape
        return MaxPoolGrad(forward, (h, w)), [Input(shape, last=last), Input(shape, I64, last)]

    def from_forward(op, inputs):
        shape = (*inputs[0].shape[:2], *op.size)
        inputs[1].copy_(aten.reference(forward, torch.arange(math.prod(shape)).sin().reshape(shape))[1])

    check_open(describe, (1, 6, 20), IMAGES, last=last, data=from_forward)

import random
from dataclasses import replace

import pytest
import torch

from stridewise.codegen import TARGETS
from stridewise.ir.formula import Formula
from stridewise.ir.ops import Conv, ConvDgrad, Fused, Linear, Pointwise
from stridewise.ir.types import DType
from tests.engines.harness import best_of_each, check, main_launch, make, needs_kernels, offers, problem_of

pytestmark = needs_kernels


@pytest.fixture(params=["avx2", "avx512", "neon"])
def schedule(request, monkeypatch):
    monkeypatch.setenv("STRIDEWISE_TARGET", request.param)
    return TARGETS[request.param]


def conv(rank=2, stride=1, pad=0, dilation=1, groups=1, size=None):
    settings = ((stride,) * rank, ((pad, pad),) * rank, (dilation,) * rank, groups)
    return Conv(*settings) if size is None else ConvDgrad(*settings, size)


def fused(op, arity, function, operands, dtype=DType.float32):
    formula = Formula.trace(function, operands + 1)
    return Fused(op, arity, Pointwise(formula, (dtype,) * len(formula.results), dtype.accumulator))


def test_direct_around_its_tile(schedule):
    rows, vectors = schedule.tiles[0]
    width = vectors * schedule.vector_bytes // 4
    for count, columns, depth in [
        (rows - 1, width - 1, 3),
        (rows, width, 32),
        (rows + 1, width + 1, 29),
        (211, 2 * width, 64),
    ]:
        check(
            Linear(),
            [make(count, depth), make(columns, depth), make(columns)],
            "cpu.direct",
            last=False,
            pick=lambda c: c[:1],
        )


def test_every_candidate_of_a_padded_convolution_with_an_epilogue(schedule):
    op = fused(conv(pad=1), 3, lambda y, scale, side: (y * scale + side).relu(), 2)
    inputs = [
        make(2, 20, 9, 11, last=True),
        make(37, 20, 3, 3),
        make(37),
        make(37, 1, 1),
        make(2, 37, 9, 11, last=True),
    ]
    check(op, inputs, constant=(1, 2, 3), pick=lambda c: c[:: 1 if schedule.name == "avx2" else 3])


def test_depthwise_at_its_borders(schedule):
    for width, taps, stride in [(5, 7, 1), (23, 3, 1), (34, 5, 2)]:
        inputs = [make(2, 19, 6, width, last=True), make(19, 1, taps, taps), make(19)]
        check(conv(2, stride, taps // 2, groups=19), inputs, "cpu.depthwise", pick=best_of_each)


def test_depthwise_with_padding_wider_than_its_tiles():
    check(conv(1, pad=40, dilation=2, groups=8), [make(1, 8, 90), make(16, 1, 41)], "cpu.depthwise", pick=best_of_each)


@pytest.mark.parametrize(
    ("x", "w", "pad"),
    [
        ((3, 16, 30, 30), (16, 16, 3, 3), 1),  # blocks transform their own tiles
        ((1, 160, 5, 6), (100, 160, 3, 3), 0),  # threads share transformed tiles
        ((1, 32, 14, 14), (32, 32, 3, 3), 1),  # too few columns to share
        ((1, 1100, 4, 5), (70, 1100, 3, 3), 1),  # slabs of channels, and a narrow last panel
        ((2, 32, 41), (24, 32, 5), 2),
        ((2, 32, 41), (24, 32, 7), 3),
        ((1, 160, 17, 9), (80, 160, 7, 1), 0),
        ((1, 16, 5, 6, 7), (16, 16, 3, 3, 3), 1),
        ((1, 16, 3, 9, 9), (12, 16, 1, 3, 3), 2),
    ],
)
def test_winograd_and_its_gradient(x, w, pad):
    op = conv(len(x) - 2, pad=pad)
    check(op, [make(*x, last=True), make(*w)], "cpu.winograd", constant=(1,), pick=lambda c: [c[0], c[-1]])
    dy = make(x[0], w[0], *op.output_size(x[2:], w[2:]))
    check(conv(len(x) - 2, pad=pad, size=x[2:]), [dy, make(*w)], "cpu.winograd", last=False, pick=best_of_each)


def test_winograd_has_an_item_for_each_thread_however_few_its_columns(every_target):
    problem = problem_of(conv(pad=1), [make(1, 128, 28, 28, last=True), make(32, 128, 3, 3)], constant=(1,))
    for threads in (2, 3, 4):
        offered = offers(replace(problem, threads=threads), "cpu.winograd")
        assert min(candidate.procedure.run[-1].items for candidate in offered) >= threads


@pytest.mark.parametrize(
    ("x", "w", "groups", "engine"),
    [
        ((1, 32, 16, 16), (32, 32, 3, 3), 1, "cpu.winograd"),
        ((1, 256, 14, 14), (256, 256, 3, 3), 1, "cpu.winograd"),
        ((1, 64, 28, 28), (128, 64, 1, 1), 1, "cpu.direct"),
        ((1, 3, 224, 224), (64, 3, 7, 7), 1, "cpu.direct"),
        ((1, 96, 56, 56), (96, 1, 3, 3), 96, "cpu.depthwise"),
    ],
)
def test_the_usual_layers_get_their_engines(x, w, groups, engine, every_target):
    problem = problem_of(conv(pad=w[-1] // 2, groups=groups), [make(*x, last=True), make(*w)], constant=(1,))
    assert min(offers(problem), key=lambda c: (c.general, c.cost)).engine == engine


@pytest.mark.parametrize("x", [(2, 32, 19, 22), (1, 16, 37), (1, 16, 5, 6, 7)])
def test_winograd_at_stride_two(x):
    inputs = [make(*x, last=True), make(24, x[1], *[3] * (len(x) - 2))]
    check(conv(len(x) - 2, stride=2, pad=1), inputs, "cpu.winograd", constant=(1,), pick=lambda c: [c[0], c[-1]])


@pytest.mark.parametrize(("x", "gap"), [((2, 40, 13, 9), 8), ((1, 40, 2, 5, 7), 1)])
def test_direct_skips_rows_that_lie_in_the_padding(x, gap):
    op, inputs = conv(len(x) - 2, pad=gap, dilation=gap), [make(*x, last=True), make(19, 40, *[3] * (len(x) - 2))]
    assert main_launch(offers(problem_of(op, inputs), "cpu.direct")[0]).signature.skips_padding
    check(op, inputs, "cpu.direct")


@pytest.mark.parametrize(("x", "gap", "pad"), [((2, 16, 19, 22), 2, 2), ((1, 16, 7, 30), 12, 12), ((1, 16, 37), 3, 0)])
def test_dilated_winograd_and_its_gradient(x, gap, pad):
    rank = len(x) - 2
    op, w = conv(rank, pad=pad, dilation=gap), make(24, x[1], *[3] * rank)
    check(op, [make(*x, last=True), w], "cpu.winograd", constant=(1,), pick=lambda c: [c[0], c[-1]])
    dy = make(x[0], 24, *op.output_size(x[2:], w.shape[2:]))
    check(conv(rank, pad=pad, dilation=gap, size=x[2:]), [dy, w], "cpu.winograd", pick=best_of_each)


@pytest.mark.parametrize("seed", range(36))
def test_random_convolutions_on_every_engine(seed):
    rng = random.Random(seed)
    rank, groups = rng.randint(1, 3), rng.choice([1, 1, 2, 9])
    dtype = rng.choice([torch.float32, torch.float32, torch.float64, torch.float16, torch.bfloat16])
    inputs, outputs = rng.choice([1, 1, 3, 8, 27]), rng.choice([1, 2, 8, 19])

    def axes(low, high):
        return tuple(rng.randint(low, high) for _ in range(rank))

    taps, dilation = axes(1, 4), axes(1, 2)
    settings = (axes(1, 3), tuple(zip(axes(0, 3), axes(0, 3), strict=True)), dilation, groups)
    size = tuple((t - 1) * d + extra for t, d, extra in zip(taps, dilation, axes(1, 24 // rank), strict=True))
    w, last = make(groups * outputs, inputs, *taps, dtype=dtype, last=rng.random() < 0.5), rng.random() < 0.5
    op, shape, channels = Conv(*settings), (2, groups * inputs, *size), groups * outputs
    if seed % 2:
        op, shape, channels = ConvDgrad(*settings, size), (2, channels, *op.output_size(size, taps)), groups * inputs
    tensors = [make(*shape, dtype=dtype, last=last), w, make(channels, dtype=dtype)]
    check(op, tensors, last=rng.random() < 0.5, constant=rng.choice([(), (1, 2)]), pick=best_of_each)


def test_a_long_epilogue_with_two_results_and_awkward_operands():
    op = fused(conv(stride=2), 2, lambda y, gate, side: [y, (y * gate + side).gelu()], 2)
    inputs = [make(2, 3, 12, 13), make(21, 3, 3, 3), make(2, 21, 1, 1), make(2, 21, 5, 12)[..., ::2]]
    check(op, inputs, last=False, pick=best_of_each)


def test_linear_on_sliced_and_transposed_operands():
    check(Linear(), [make(3, 9, 40)[:, :5, :33], make(33, 20).t(), make(40)[::2]], last=False, pick=best_of_each)
    check(Linear(), [make(33), make(20, 33)], last=False, pick=best_of_each)
    check(Linear(), [make(4, 0), make(20, 0), make(20)], last=False, pick=best_of_each)


@pytest.mark.parametrize("target", ["avx2", "avx2-vnni", "avx512-vnni", "neon-dot"])
def test_int8_is_exact_at_its_extremes(target, monkeypatch):
    monkeypatch.setenv("STRIDEWISE_TARGET", target)
    x, w = make(2, 42, 7, 6, dtype=torch.int8), make(18, 21, 3, 3, dtype=torch.int8)
    x[0], w[0], w[1] = -128, -128, 127
    check(conv(pad=1, groups=2), [x, w], exact=True, constant=(1,), pick=best_of_each)
    saturating = fused(conv(), 2, lambda y: (y * 2**-9).round().clamp(-128, 127), 0, DType.int8)
    check(saturating, [x, make(32, 42, 1, 1, dtype=torch.int8)], pick=best_of_each)
    check(conv(groups=42), [x, make(42, 1, 3, 3, dtype=torch.int8)], "cpu.depthwise", exact=True, pick=best_of_each)

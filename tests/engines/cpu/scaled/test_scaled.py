"""Products in scaled 16-bit integers are at least as exact as TF32's, on any numbers."""

import math
import random

import pytest
import torch

from stridewise.codegen import TARGETS, assembly
from stridewise.engines import aten
from stridewise.engines.cpu.scaled.blocks import MOST_CHANNELS
from stridewise.ir.ops import Conv, ConvDgrad, Linear
from tests.engines.cpu.conv.test_convolution import conv, fused
from tests.engines.cpu.test_assembly import VECTOR_ON_STACK, product_loops
from tests.engines.harness import _in_float64, main_launch, make, needs_kernels, offers, problem_of, run
from tests.engines.open_sizes import Input, check_open

pytestmark = needs_kernels
ENGINE = "cpu.scaled"
ROWS, COLUMNS, DEPTH = 13, 70, 2 * MOST_CHANNELS  # what most tests share, and so its kernels


@pytest.fixture(autouse=True)
def _schedule(monkeypatch):
    monkeypatch.setenv("STRIDEWISE_TARGET", "avx512-vnni")


@pytest.fixture(params=["avx2", "avx512-vnni"])
def schedule(request, monkeypatch):
    monkeypatch.setenv("STRIDEWISE_TARGET", request.param)
    return TARGETS[request.param]


def tf32(x):
    """Rounded to ten bits after the point, as float64."""
    return ((x.contiguous().view(torch.int32) + 0x1000) & -0x2000).view(torch.float32).double()


def exact(op, inputs):
    return aten.reference(_in_float64(op), *(x.double() for x in inputs))[0]


def scaled(op, inputs, pick=0, constant=(1, 2), last=None):
    problem = problem_of(op, inputs, last=inputs[1].ndim > 2 if last is None else last, constant=constant)
    candidates = offers(problem, ENGINE)
    return run(problem, candidates[pick % len(candidates)], inputs)[0]


def assert_beats_tf32(op, inputs, share=0.8, **options):
    wanted, rounded = exact(op, inputs), exact(op, [*map(tf32, inputs[:2]), *inputs[2:]])
    assert (scaled(op, inputs, **options) - wanted).norm() <= share * (rounded - wanted).norm()


def linear(seed=0):
    return [make(ROWS, DEPTH, seed=seed), make(COLUMNS, DEPTH, seed=seed), make(COLUMNS)]


def test_around_the_tile_and_the_block(schedule):
    rows, vectors = schedule.tiles[0]
    width = vectors * schedule.vector_bytes // 4
    for count, columns, depth in [
        (rows - 1, width - 1, 17),
        (rows + 1, width + 1, MOST_CHANNELS + 9),
        (211, width, 2305),
    ]:
        assert_beats_tf32(Linear(), [make(count, depth), make(columns, depth), make(columns)])


def test_a_convolution_with_an_epilogue(schedule):
    op = fused(conv(stride=2, pad=1), 3, lambda y, residual: (y + residual).gelu(), 1)
    inputs = [make(2, 40, 9, 11, last=True), make(24, 40, 3, 3), make(24), make(2, 24, 5, 6, last=True)]
    assert_beats_tf32(op, inputs, pick=1)


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 80))])
def test_random_convolutions(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setenv("STRIDEWISE_TARGET", rng.choice(["avx2", "avx2-vnni", "avx512-vnni"]))
    rank, is_transposed = rng.choice([1, 2, 2, 3]), seed % 4 == 3

    def each(*choices):
        return tuple(rng.choice(choices) for _ in range(rank))

    taps, size = each(1, 1, 2, 3), each(5, 6, 9)
    stride, padding = each(1) if is_transposed else each(1, 1, 2, 3), each((0, 0), (0, 0), (1, 1), (2, 2))
    op, inputs, outputs = Conv(stride, padding, each(1, 2), 1), rng.randint(16, 230), rng.randint(16, 90)
    w, shape, channels = make(outputs, inputs, *taps, last=rng.random() < 0.5), (2, inputs, *size), outputs
    if is_transposed:
        shape, channels = (2, outputs, *op.output_size(size, taps)), inputs
        op = ConvDgrad(op.stride, op.padding, op.dilation, 1, size)
    tensors = [make(*shape, last=rng.random() < 0.5), w, make(channels)]
    assert_beats_tf32(op, tensors, pick=seed // 4, constant=rng.choice([(), (1, 2)]), last=rng.random() < 0.5)


def test_a_strided_1x1_convolution_with_many_rows():
    assert_beats_tf32(conv(stride=2), [make(2, 32, 15, 14, last=True), make(16, 32, 1, 1)])


def _spread(count, decades, seed=0):
    return 10 ** (decades * make(count, seed=seed + 7))


def _one_large(count):
    return torch.ones(count).index_fill(0, torch.tensor([5]), 1e4)


SKEWS = {
    "an outlier channel": lambda x, w: (x * _one_large(DEPTH), w),
    "an outlier channel that no weight reads": lambda x, w: (x * _one_large(DEPTH) ** 5, w * (_one_large(DEPTH) == 1)),
    "an outlier channel with small weights": lambda x, w: (x * _one_large(DEPTH), w / _one_large(DEPTH)),
    "large weights on a small channel": lambda x, w: (x / _one_large(DEPTH), w * _one_large(DEPTH)),
    "compensating scales": lambda x, w: (x * _spread(DEPTH, 3), w / _spread(DEPTH, 3)),
    "unrelated scales": lambda x, w: (x * _spread(DEPTH, 1), w * _spread(DEPTH, 1, 1) * _spread(COLUMNS, 1)[:, None]),
    "heavy tails": lambda x, w: (x**5, w**5),
    "sparse": lambda x, w: (x * (x > 1), w * (w.abs() > 2)),
    "nearly the identity": lambda x, w: (x, torch.eye(COLUMNS, DEPTH) + 1e-6 * w),
    "an offset": lambda x, w: (x + 100, w - w.mean(1, keepdim=True)),
    "small pixels": lambda x, w: (x * 1e-25, w),
    "pixels too small to scale": lambda x, w: (x * 1e-35, w),
    "large pixels": lambda x, w: (x * 1e25, w),
    "pixels too large to scale": lambda x, w: (x * 1e35, w),
    "subnormal pixels": lambda x, w: (x * 1e-40, w * 1e30),
    "subnormal weights": lambda x, w: (x * 1e30, w * 1e-40),
    "huge weights": lambda x, w: (x * 1e-30, w * 5e37),
}


@pytest.mark.parametrize("skew", SKEWS)
def test_skewed_numbers(skew):
    x, w, bias = linear()
    assert_beats_tf32(Linear(), [*SKEWS[skew](x, w), bias * 0])


def test_each_row_and_column_is_exact_for_its_own_size():
    x, w, bias = linear()
    inputs = [x * _spread(ROWS, 5)[:, None], w * torch.logspace(0, -20, COLUMNS).clamp(max=1e-6)[:, None], bias * 0]
    wanted = exact(Linear(), inputs)
    sizes = inputs[0].double().norm(dim=1)[:, None] * inputs[1].double().norm(dim=1) / math.sqrt(DEPTH)
    assert ((scaled(Linear(), inputs) - wanted) / sizes).abs().max() < 1e-3


@pytest.mark.parametrize("filled", [1, 2, 3, 4, 5, 150, MOST_CHANNELS])
def test_parallel_vectors_do_not_overflow(filled, schedule):
    """Each row is a multiple of a column of the weights, where Cauchy-Schwarz is tight."""
    x, w, bias = linear()
    w = w.sign() * (torch.arange(DEPTH) % MOST_CHANNELS < filled)
    inputs = [w[:ROWS] * x[:, :1], w, bias * 0]
    wanted = exact(Linear(), inputs)
    assert ((scaled(Linear(), inputs) - wanted).abs() <= 3e-4 * wanted.abs().amax(1, keepdim=True)).all()


def assert_same_specials(op, inputs):
    actual, wanted = scaled(op, inputs), exact(op, inputs)
    assert wanted.isinf().any() and wanted.isnan().any() and wanted.isfinite().any()
    torch.testing.assert_close(actual.double(), wanted, rtol=0, atol=0.02, equal_nan=True)


def test_nan_and_infinity_land_where_they_do_in_floats(schedule):
    x, w, bias = linear()
    x[1, 3], x[4, 300], x[5, 7], x[5, 200], x[12, 383] = math.inf, -math.inf, math.inf, math.inf, math.nan
    w[:5, 3] = torch.tensor([0, 1e-30, -1e-30, 1e-44, -0.0])
    w[:, 300] = 0
    w[8, 9], w[40, 201], w[69, 0], x[7, 9], x[8, 9] = math.inf, math.nan, -math.inf, 0, -1e-40
    assert_same_specials(Linear(), [x, w, bias])


def test_padding_adds_nothing_under_an_infinite_weight():
    x, w = make(1, 32, 6, 7, last=True), make(20, 32, 3, 3)
    w[3, 5, 0, 0], w[4, 6, 2, 1], x[0, 2, 3, 3] = math.inf, math.nan, -math.inf
    op, actual = conv(pad=1), scaled(conv(pad=1), [x, w])
    wanted = exact(op, [x, w.nan_to_num(0, 0, 0)])
    wanted[0, 3, 1:, 1:] += x[0, 5, :-1, :-1] * math.inf
    wanted[0, 4, :-1] = math.nan
    torch.testing.assert_close(actual.double(), wanted, rtol=0, atol=0.02, equal_nan=True)


@pytest.mark.parametrize("other", [0, 1e-42, 1e-20, 1e20, 1e38, math.inf, math.nan])
def test_a_row_keeps_its_bits_whatever_the_others_are(other):
    x, w, bias = linear()
    before = scaled(Linear(), [x, w, bias])
    x[1::2] *= other
    after = scaled(Linear(), [x, w, bias])
    assert torch.equal(after[::2], before[::2])
    assert other or torch.equal(after[1::2], bias.expand(ROWS // 2, -1))


def test_a_window_of_zeros_gives_the_bias_beside_huge_pixels():
    x, w, bias = make(1, 32, 6, 7, last=True) * 1e30, make(20, 32, 3, 3), make(20)
    x[..., :4] = 0
    assert torch.equal(scaled(conv(pad=1), [x, w, bias])[0, :, :, :3], bias[:, None, None].expand(-1, 6, 3))


@pytest.mark.parametrize("kind", ["linear", "staged", "conv"])
def test_open_sizes(kind):
    def describe(n):
        if kind == "conv":
            return conv(1, stride=2, pad=1), [Input((2, 24, n), last=True), Input((20, 24, 3), constant=True)]
        return Linear(), [Input((2, n, 40)), Input((20 if kind == "staged" else 200, 40), constant=True)]

    grid, last = [(1, 2, 3, 7, 130)], kind == "conv"
    check_open(describe, (20,), grid, ENGINE, pick=lambda found: found[:1], last=last, tolerance=2e-4)


def test_it_is_offered_only_where_integers_are_faster(every_target):
    is_faster = every_target.name in ("avx2", "avx2-vnni", "avx512-vnni", "avx512-bf16")
    assert bool(offers(problem_of(Linear(), linear(), last=False), ENGINE)) == is_faster
    assert not offers(problem_of(Linear(), [x.double() for x in linear()], last=False), ENGINE)


@pytest.mark.parametrize(("name", "instruction"), [("avx2", "vpmaddwd"), ("avx512-vnni", "vpdpwssd")])
def test_the_inner_loop_stays_in_registers(name, instruction, monkeypatch):
    monkeypatch.setenv("STRIDEWISE_TARGET", name)
    op = fused(Linear(), 3, lambda y: y.gelu(), 0)
    inputs = [torch.empty(197, 384), torch.empty(1536, 384), torch.empty(1536)]
    launch = main_launch(offers(problem_of(op, inputs, last=False, constant=(1, 2)), ENGINE)[0])
    loops = [
        loop for loop in product_loops(assembly(launch.kernel, launch.signature, TARGETS[name])) if instruction in loop
    ]
    assert loops
    assert not any(map(VECTOR_ON_STACK.search, loops))

"""8-bit products are exact, bfloat16 is multiplied in pairs, and long sums do not drift."""

import random
from dataclasses import replace

import pytest
import torch

from stridewise.codegen import TARGETS
from stridewise.ir.ops import AvgPool, Conv, ConvDgrad, ConvWgrad, Linear, MaxPool, Pointwise, Window
from stridewise.ir.ops.conv import NARROW
from stridewise.ir.types import DType
from tests.engines.cpu.conv.test_convolution import conv, fused
from tests.engines.harness import best_of_each, check, main_launch, make, needs_kernels, offers, problem_of, run

pytestmark = needs_kernels
BYTE_TARGETS = ["avx2", "avx2-vnni", "avx512-vnni", "neon", "neon-dot"]
BYTES = [torch.uint8, torch.int8]


def pixels(*shape, dtype, last=True):
    return make(*shape, dtype=torch.int8, last=last).view(dtype)


def geometry(rng):
    """The attributes of a convolution, the size of its input, and its weight's shape."""
    rank, groups = rng.choice([1, 2, 2, 3]), rng.choice([1, 1, 2, 19])
    inputs, outputs = (1, rng.choice([1, 1, 2])) if groups == 19 else (rng.choice([1, 3, 6, 32]), rng.choice([8, 19]))

    def axes(low, high):
        return tuple(rng.randint(low, high) for _ in range(rank))

    taps, dilation = axes(1, 5), rng.choice([(1,) * rank, axes(1, 2)])
    size = tuple((t - 1) * d + extra for t, d, extra in zip(taps, dilation, axes(1, 20 // rank), strict=True))
    settings = (axes(1, 2), tuple(zip(axes(0, 2), axes(0, 2), strict=True)), dilation, groups)
    return settings, size, (groups * outputs, inputs, *taps)


@pytest.mark.parametrize("seed", range(20))
def test_random_8_bit_convolutions_are_exact(seed, monkeypatch):
    monkeypatch.setenv("STRIDEWISE_TARGET", BYTE_TARGETS[seed % 5])
    rng, dtype = random.Random(seed), BYTES[seed % 2]
    settings, size, w = geometry(rng)
    x = pixels(2, settings[-1] * w[1], *size, dtype=dtype, last=rng.random() < 0.7)
    inputs = [x, make(*w, dtype=torch.int8, last=rng.random() < 0.5), torch.tensor(rng.randrange(256)).to(dtype)]
    constant = rng.choice([(), (1,), (1, 2)])
    check(Conv(*settings, zero_point=True), inputs, exact=True, constant=constant, pick=best_of_each)


@pytest.mark.parametrize("seed", range(8))
def test_narrow_weights_are_exact_at_the_ends_of_their_range(seed, monkeypatch):
    monkeypatch.setenv("STRIDEWISE_TARGET", ["avx2", "avx2", "avx2", "avx512"][seed % 4])
    rng, dtype = random.Random(seed), BYTES[seed % 2]
    settings, size, shape = geometry(rng)
    x, w = pixels(2, settings[-1] * shape[1], *size, dtype=dtype), make(*shape, dtype=torch.int8) // 2
    x[0], w[0], w[1] = torch.iinfo(dtype).max, -NARROW, NARROW
    op, inputs = Conv(*settings, zero_point=True, narrow=True), [x, w, torch.tensor(rng.randrange(256)).to(dtype)]
    assert main_launch(offers(problem_of(op, inputs), "cpu.direct")[0]).kernel.arithmetic.narrow
    check(op, inputs, "cpu.direct", exact=True, constant=rng.choice([(1,), (1, 2)]), pick=best_of_each)


@pytest.mark.parametrize(
    ("target", "dtype", "op", "x", "w"),
    [
        ("avx2", torch.uint8, conv(pad=1), (3, 68, 5, 7), (19, 68, 3, 3)),
        ("avx2", torch.int8, conv(stride=2, pad=1, groups=2), (3, 128, 6, 5), (32, 64, 2, 3)),
        ("avx2", torch.uint8, Linear(), (3, 7, 8196), (17, 8196)),  # in several slabs
        ("avx512", torch.uint8, conv(), (3, 1092, 3, 5), (70, 1092, 1, 1)),
    ],
)
def test_sums_that_saturate_are_mended(target, dtype, op, x, w, monkeypatch):
    monkeypatch.setenv("STRIDEWISE_TARGET", target)
    least = torch.iinfo(dtype).min
    steps, w = pixels(*x, dtype=torch.uint8, last=len(x) == 4).int(), make(*w, dtype=torch.int8)
    steps[0], steps[1], w[0], w[1] = 255, steps[1] % 2 + 128, -128, 127  # all saturate; and pairs on either side of it
    steps[2] = torch.where(steps[2] > 200, steps[2], steps[2] % 8)
    op = replace(op, zero_point=True, wide=True, low_zero=True)
    inputs = [(steps + least).to(dtype), w, torch.tensor(least + 3, dtype=dtype)]
    assert min(offers(problem_of(op, inputs), "cpu.direct"), key=lambda c: c.cost).knobs["mend"]
    check(
        op,
        inputs,
        "cpu.direct",
        exact=True,
        constant=(1, 2),
        pick=lambda c: [each for each in c if each.knobs["mend"]][:1],
    )


@pytest.mark.parametrize(("target", "dtype"), list(zip(BYTE_TARGETS, BYTES * 3, strict=False)))
def test_a_stem_and_a_depthwise_layer_are_padded_with_the_zero_point(target, dtype, monkeypatch):
    monkeypatch.setenv("STRIDEWISE_TARGET", target)
    zero = torch.tensor(171).to(dtype)
    stem = [pixels(1, 3, 9, 61, dtype=dtype, last=False), make(16, 3, 5, 5, dtype=torch.int8), zero]
    op = replace(conv(stride=2, pad=2), zero_point=True)
    check(op, stem, "cpu.direct", exact=True, constant=(1, 2), pick=lambda c: [c[0], c[-1]])
    depthwise = [pixels(1, 40, 6, 23, dtype=dtype), make(40, 1, 5, 3, dtype=torch.int8), zero]
    op = replace(conv(pad=2, groups=40), zero_point=True)
    check(op, depthwise, "cpu.depthwise", exact=True, constant=(1, 2), pick=best_of_each)


@pytest.mark.parametrize("zero", [0, 128, 171])
@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize("target", ["avx2", "avx512-vnni", "neon-dot"])
def test_padding_is_skipped_only_where_it_adds_nothing(target, dtype, zero, monkeypatch):
    monkeypatch.setenv("STRIDEWISE_TARGET", target)
    inputs = [pixels(1, 250, 3, 14, dtype=dtype), make(70, 250, 3, 3, dtype=torch.int8), torch.tensor(zero).to(dtype)]
    op = replace(conv(pad=1), zero_point=True)
    assert main_launch(offers(problem_of(op, inputs), "cpu.direct")[0]).signature.skips_padding
    check(op, inputs, "cpu.direct", exact=True, pick=best_of_each)


@pytest.mark.parametrize(
    ("target", "dtype", "x", "taps", "tiles"),
    [
        ("avx512-vnni", torch.uint8, (1, 227, 9, 6), (3, 3), {"4x4", "4x2", "2x4", "2x2"}),
        ("avx2", torch.int8, (2, 228, 5, 7), (3, 3), {"4x2", "2x4", "2x2"}),
        ("avx2-vnni", torch.uint8, (4, 32, 30, 30), (1, 3), {"1x4", "1x2"}),
        ("neon", torch.uint8, (1, 13, 4, 5, 6), (3, 3, 3), {"2x2x2", "4x2x2", "2x4x2", "2x2x4"}),
    ],
)
def test_integer_winograd_is_exact_at_the_ends_of_its_range(target, dtype, x, taps, tiles, monkeypatch):
    monkeypatch.setenv("STRIDEWISE_TARGET", target)
    x, w, low = pixels(*x, dtype=dtype), make(19, x[1], *taps, dtype=torch.int8), torch.iinfo(dtype).min
    x[0, ..., :4], w[0], w[1] = low, -128, 127
    op, inputs = replace(conv(len(taps), pad=1), zero_point=True), [x, w, torch.tensor(low + 250, dtype=dtype)]
    assert {c.knobs["tile"] for c in offers(problem_of(op, inputs), "cpu.winograd")} == tiles
    constant = () if target == "avx2" else (1, 2)
    check(op, inputs, "cpu.winograd", exact=True, constant=constant, pick=lambda c: [c[0], c[-1]])


@pytest.mark.parametrize("dtype", BYTES)
def test_requantisation_rounds_ties_to_even_and_saturates(dtype):
    info, x, w = torch.iinfo(dtype), pixels(9, 6, dtype=dtype, last=False), make(70, 6, dtype=torch.int8) // 32
    scales = torch.tensor([0.5, 0.25, 2.0**40, -(2.0**40), 1.0] * 14)
    inputs = [x, w, torch.tensor(3, dtype=dtype), scales, torch.tensor(3.0)]
    stored = DType(str(dtype).removeprefix("torch."))
    op = fused(Linear(zero_point=True), 3, lambda y, m, z: (y * m).quantize(z, info.min, info.max), 2, stored)
    check(op, inputs, last=False, pick=best_of_each)


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize(
    ("shape", "last"), [((70, 9, 37), True), ((3, 9, 37), True), ((5, 9, 37), False), ((150, 4, 4), False)]
)
def test_8_bit_pools(dtype, shape, last):
    x, windows = pixels(2, *shape, dtype=dtype, last=last), (Window(3, 2, 1),) * 2
    x[0] = torch.iinfo(dtype).min
    check(MaxPool(windows, indices=shape[0] == 70 and dtype is torch.int8), [x], last=last)
    check(AvgPool(windows), [x], last=last)


def test_every_float32_near_a_tie_is_rounded_to_bfloat16_as_torch_rounds_it():
    """Subnormal numbers too, which the processor's own conversion would flush."""
    lows = torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    x = ((torch.arange(2**16)[:, None] << 16) + lows).to(torch.int32).view(torch.float32)
    problem = problem_of(Pointwise.copy(DType.float32, DType.bfloat16), [x], last=False)
    (found,), wanted = run(problem, offers(problem)[0], [x]), x.bfloat16()
    assert torch.equal(found.isnan(), x.isnan())
    assert torch.equal(found.view(torch.int16)[~x.isnan()], wanted.view(torch.int16)[~x.isnan()])


def test_a_slow_dot_product_of_bfloat16_is_offered_last():
    problem = problem_of(Linear(), [make(40, 64, dtype=torch.bfloat16), make(64, 64, dtype=torch.bfloat16)])
    found = offers(replace(problem, target=replace(TARGETS["avx512-bf16"], slow_half_dot=True)), "cpu.direct")
    assert {(c.knobs["pairs"], c.general) for c in found} == {(False, False), (True, True)}


def in_pairs(candidates):
    found = best_of_each([c for c in candidates if c.knobs.get("pairs")])
    assert found
    assert all("flushes_subnormals" in c.notes for c in found)
    return found


@pytest.mark.parametrize("seed", range(18))
def test_random_bfloat16_convolutions_and_gradients_in_pairs(seed, monkeypatch):
    monkeypatch.setenv("STRIDEWISE_TARGET", ["avx512-bf16", "neon-bf16"][seed % 2])
    rng = random.Random(seed)
    settings, size, shape = geometry(rng)
    x, w, dy = (
        make(*shape, dtype=torch.bfloat16, last=rng.random() < 0.6)
        for shape in (
            (3, settings[-1] * shape[1], *size),
            shape,
            (3, shape[0], *Conv(*settings).output_size(size, shape[2:])),
        )
    )
    cases = [
        (Conv(*settings), [x, w]),
        (ConvDgrad(*settings, size), [dy, w]),
        (ConvWgrad(*settings, shape[2:]), [x, dy]),
    ]
    check(*cases[seed % 3], pick=in_pairs)


def test_half_a_pair_does_not_read_its_neighbour(monkeypatch):
    monkeypatch.setenv("STRIDEWISE_TARGET", "avx512-bf16")
    x, w = torch.ones(7, 5, dtype=torch.bfloat16), torch.ones(16, 5, dtype=torch.bfloat16)
    x[2, 4], x[4, 0] = torch.inf, torch.nan
    check(Linear(), [x, w], last=False, exact=True, pick=in_pairs)


def test_candidates_without_the_note_keep_subnormal_numbers():
    x, w = torch.full((7, 4), 2.0**-130, dtype=torch.bfloat16), torch.ones(32, 4, dtype=torch.bfloat16)
    problem = problem_of(Linear(), [x, w], last=False)
    for candidate in best_of_each([c for c in offers(problem) if not c.notes]):
        assert (run(problem, candidate, [x, w])[0].view(torch.int16) == 32).all(), candidate.engine


@pytest.mark.parametrize(
    ("op", "x", "w", "last"),
    [
        (Linear(), (4, 25088), (16, 25088), False),
        (Linear(), (3, 400_003), (2, 400_003), False),
        (conv(), (1, 4100, 4, 4), (16, 4100, 3, 3), True),
        (conv(), (1, 3000, 3, 18), (4, 3000, 3, 3), False),
        (conv(groups=16), (1, 16, 300, 20), (16, 1, 300, 17), True),
        (conv(1), (1, 1, 20_004), (8, 1, 20_000), True),
        (ConvWgrad((1,), ((0, 0),), (1,), 16, (3,)), (1, 16, 30_002), (1, 16, 30_000), True),
        (ConvWgrad((1,), ((0, 0),), (1,), 1, (3,)), (1, 32, 30_002), (1, 32, 30_000), True),
    ],
)
def test_long_sums_of_one_sign_do_not_drift(op, x, w, last):
    inputs = [make(*x, last=last).fill_(0.7), make(*w).fill_(1 / 25088)]
    check(op, inputs, last=last, pick=best_of_each)

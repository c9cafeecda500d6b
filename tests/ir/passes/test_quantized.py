"""Graphs in the form that PT2E quantisation gives, against eager. They are traced without Dynamo, which is slow."""

import random

import pytest
import torch
import torch.nn.functional as F

from stridewise import Policy, engines
from stridewise.codegen import TARGETS
from stridewise.compat.quantized import operators as qd
from stridewise.compat.tracing import trace
from stridewise.pytorch.backend import compile_aten_graph
from stridewise.pytorch.reporting.recording import Recorder
from stridewise.testing import Make
from tests.engines.harness import needs_kernels
from tests.planning.planted import Planted

pytestmark = needs_kernels
U8, I8 = torch.uint8, torch.int8


@pytest.fixture
def make():
    return Make(torch.float32)


@pytest.fixture(params=TARGETS)
def every_target(request, monkeypatch):
    monkeypatch.setenv("STRIDEWISE_TARGET", request.param)


def whole(dtype):
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max, dtype


def q(x, scale, zero, dtype=U8):
    return qd.quantize_per_tensor(x, scale, zero, *whole(dtype))


def dq(x, scale, zero):
    return qd.dequantize_per_tensor(x, scale, zero, *whole(x.dtype))


def steps(make, *shape, dtype=U8):
    return make(*shape, low=whole(dtype)[0], high=whole(dtype)[1] + 1, dtype=dtype)


def weights(make, *shape, dtype=I8):
    """A layer's weight, scales, zero points and bias."""
    zeros = torch.full(shape[:1], 128 if dtype is U8 else 0)
    return [steps(make, *shape, dtype=dtype), torch.linspace(0.0011, 0.0023, shape[0]), zeros, make(shape[0])]


def layer(op, x, w, **settings):
    return op(x, qd.dequantize_per_channel(*w[:3], 0, *whole(w[0].dtype)), w[3], **settings)


def compiled(function, inputs, *layers, **options):
    """`function(*inputs, *layers)` as a callable of no arguments that gives the first result and the steps."""
    tensors, count = [*inputs, *(tensor for w in layers for tensor in w)], len(inputs)

    def flat(*flat):
        return [function(*flat[:count], *(flat[i : i + 4] for i in range(count, len(flat), 4)))]

    policy = Policy(fallback=False, **options)
    run = compile_aten_graph(trace(flat, tensors), policy, frozenset(range(count, len(tensors))))

    def call():
        with (recorder := Recorder(timed=True, strict=False)).recording():
            (result,) = run(list(tensors))
        return result, [step for step in recorder.report.steps if step.ops != ["copy"]]

    return call


def assert_near(got, want):
    assert (got.dtype, got.shape, got.stride()) == (want.dtype, want.shape, want.stride())
    if want.is_floating_point():
        assert (got - want).norm() <= 1e-5 * want.norm()
    else:
        off = (got.int() - want.int()).abs()
        assert off.max() <= 1 and off.float().mean() < 0.01
        assert len(want.unique()) > 8  # a saturated result would agree with anything


def check(function, inputs, *layers, count=None, remark=None):
    """Within a step of eager, in `count` steps, with no product left in float except for the reason given."""
    got, ran = compiled(function, inputs, *layers)()
    assert_near(got, function(*inputs, *layers))
    labels = [" + ".join(step.ops) for step in ran]
    remarks = [label for label in labels if "in float" in label]
    assert [remark in label for label in remarks] == [True] * bool(remark), labels
    assert count in (None, len(ran)), labels
    return ran


@pytest.mark.parametrize(
    ("zero", "dtype", "mends"), [(0, U8, True), (-120, I8, True), (128, U8, False), (0, I8, False)]
)
def test_without_vnni_bytes_are_multiplied_if_the_zero_point_is_low(zero, dtype, mends, make, monkeypatch):
    monkeypatch.setenv("STRIDEWISE_TARGET", "avx2")

    def function(x, w):
        return layer(F.linear, dq(x, 0.021, zero), w)

    (step,) = check(function, [steps(make, 30, 256, dtype=dtype)], weights(make, 48, 256), count=1)
    assert step.knobs.get("mend", False) is mends


def test_a_convolution_is_padded_with_its_zero_point(every_target, make):
    def function(x, w):
        return q(layer(F.conv2d, dq(x, 0.021, 171), w, padding=(1, 2), stride=(2, 1)), 0.083, 120)

    check(function, [steps(make, 2, 8, 7, 6)], weights(make, 16, 8, 3, 3), count=1)


def test_two_neighbouring_products_need_not_fit_16_bits(every_target, make):
    w = weights(make, 32, 64)
    w[0] = make(32, 64, low=110, high=128, dtype=I8)
    w[0][::2] *= -1
    check(lambda x, w: q(layer(F.linear, dq(x, 0.021, 0), w), 0.83, 128), [steps(make, 20, 64) | 224], w, count=1)


def test_ties_go_to_the_even_step_before_an_odd_zero_point_is_added(every_target):
    x = torch.arange(-300, 301) * 0.125
    assert torch.equal(compiled(lambda x: q(x, 0.25, 3, I8), [x])()[0], q(x, 0.25, 3, I8))


def test_a_concatenation_requantises_only_the_parts_on_another_grid(every_target, make):
    def function(a, b):
        return q(torch.cat([dq(a, 0.047, 90), dq(b, 0.0131, 200)], 1), 0.047, 90)

    check(function, [steps(make, 2, 5, 6, 6), steps(make, 2, 19, 6, 6)], count=1)


def test_saturation_does_not_stand_in_for_a_relu_before_a_symmetric_range(every_target, make):
    def function(x, w):
        return q(layer(F.conv2d, dq(x, 0.021, 128), w).relu(), 0.053, 0, I8)

    check(function, [steps(make, 2, 8, 7, 7)], weights(make, 16, 8, 3, 3), count=1)


def test_a_bias_need_not_fit_32_bits_in_units_of_the_sum(every_target, make):
    w = weights(make, 16, 1, 3, 3)
    w[1][::3] = 1e-11
    x = steps(make, 2, 16, 7, 7)
    check(lambda x, w: q(layer(F.conv2d, dq(x, 0.021, 128), w, groups=16), 0.031, 128), [x], w, count=1)


def test_a_residual_that_is_a_view_and_is_read_again(every_target, make):
    def function(x, first, second):
        skip = q(layer(F.linear, dq(x, 0.021, 128), first), 0.031, 117).view(2, 9, 32)
        total = q(layer(F.linear, dq(skip, 0.031, 117), second) + dq(skip, 0.031, 117), 0.053, 131)
        return torch.stack([total, skip])

    check(function, [steps(make, 18, 16)], weights(make, 32, 16), weights(make, 32, 32))


def test_batch_norm_a_residual_and_relu6_fold_into_the_epilogue(make):
    def function(x, w, norm):
        y = F.batch_norm(layer(F.conv2d, dq(x, 0.021, 97), w, padding=1), *norm)
        return q(F.relu6(y + dq(x, 0.021, 97)), 0.04, 11)

    norm = [make(8), make(8, low=1, high=4), make(8), make(8)]
    (step,) = check(function, [steps(make, 2, 8, 7, 7)], weights(make, 8, 8, 3, 3), norm, count=1)
    assert step.ops == ["convolution", "batch_norm + add + hardtanh + quantize"]


@pytest.mark.parametrize(
    "move",
    [
        lambda x: F.max_pool2d(x, 3, 2, 1),
        lambda x: F.pad(x, (1, 2, 0, 1))[:, :, 1:].transpose(2, 3),
        lambda x: torch.cat([x, x.flatten(2).view_as(x)], 2),
        lambda x: F.channel_shuffle(x, 2),
    ],
)
@pytest.mark.parametrize("quantized", [True, False])
def test_what_only_moves_values_moves_bytes(make, move, quantized):
    def function(x, first, second):
        y = layer(F.conv2d, dq(x, 0.021, 97), first)
        y = move(dq(q(y, 0.03, 101), 0.03, 101)) if quantized else dq(q(move(y), 0.03, 101), 0.03, 101)
        return q(layer(F.conv2d, y, second), 0.03, 128).contiguous()

    ran = check(function, [steps(make, 2, 8, 7, 7)], weights(make, 8, 8, 1, 1), weights(make, 8, 8, 1, 1))
    assert not quantized or not any("float32[2, 8" in step.problem for step in ran)


@pytest.mark.parametrize(
    "pool",
    [
        lambda x: F.avg_pool2d(x, 3, 2),
        lambda x: F.avg_pool2d(x, 3, 2, 1),
        lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
        lambda x: F.avg_pool2d(x, 2, divisor_override=3),
        lambda x: F.adaptive_avg_pool2d(x, 3),
        lambda x: F.adaptive_avg_pool2d(x, 1),
    ],
)
def test_averages_count_padding_as_zero_and_not_as_the_byte(make, pool):
    check(lambda x: q(pool(dq(x, 0.021, 97)), 0.01237, 77), [steps(make, 2, 19, 8, 8)])


def test_float_layers_fuse_with_the_conversions_beside_them(make):
    def function(x, w):
        y = dq(q(F.silu(layer(F.conv2d, dq(x, 0.021, 97), w)), 0.03, 9), 0.03, 9)
        return q(y * y.mean((2, 3), keepdim=True).sigmoid(), 0.02, 7)

    ran = check(function, [steps(make, 2, 8, 7, 7)], weights(make, 16, 8, 1, 1), count=4)
    assert not any("float32[2, 16, 7, 7]" in step.problem for step in ran)


def test_a_narrower_range_still_clamps(make):
    check(lambda x: qd.quantize_per_tensor(dq(x, 0.021, 97), 0.021, 97, 0, 127, U8), [steps(make, 99)], count=1)


def test_views_of_a_weight_keep_its_scales(make):
    def function(x, w):
        weight = qd.dequantize_per_channel(*w[:3], 0, *whole(I8)).flatten(1)[3::2]
        return torch.bmm(dq(x, 0.021, 97), weight.t().expand(2, -1, -1))

    check(function, [steps(make, 2, 5, 16)], weights(make, 19, 4, 2, 2), count=1)


@pytest.mark.parametrize(("dtype", "groups"), [(I8, 1), (U8, 1), (U8, 2), (I8, 8)])
def test_weights_follow_a_change_of_their_zero_points(make, dtype, groups):
    def function(x, w):
        return layer(F.conv2d, dq(x, 0.021, -7), w, padding=1, groups=groups)

    x, w = steps(make, 2, 8, 5, 5, dtype=I8), weights(make, 8, 8 // groups, 3, 3, dtype=dtype)
    call = compiled(function, [x], w)
    for change, products in ((0, 1), (5, 2), (torch.arange(8), 2)):
        w[2] += change
        got, ran = call()
        assert_near(got, function(x, w))
        assert sum(bool(step.flops) for step in ran) == products


@pytest.mark.parametrize("dtype", [U8, I8])
@pytest.mark.parametrize("choose", [qd.choose_qparams.tensor, qd.choose_qparams_symmetric.tensor])
def test_a_dynamic_linear_layer_sums_in_integers(make, dtype, choose):
    def function(x, w):
        grid = *choose(x, *whole(dtype)[:2], 1e-7, dtype), *whole(dtype)
        return layer(F.linear, qd.dequantize_per_tensor.tensor(qd.quantize_per_tensor.tensor(x, *grid), *grid), w)

    check(function, [make(2, 7, 37) + 0.5], weights(make, 19, 37))


def test_a_weight_with_one_scale_as_the_second_operand_of_a_product(make):
    def function(x, w):
        return dq(x, 0.021, 97) @ dq(w[0], 0.003, 0) + w[3][:1]

    check(function, [steps(make, 5, 37)], weights(make, 37, 19), count=1)


@pytest.mark.parametrize(
    ("function", "remark"),
    [
        (lambda x, w: layer(F.conv2d, dq(x, 0.021, 97).tanh(), w), "its input is not dequantised"),
        (lambda x, w: F.conv2d(dq(x, 0.021, 97), w[0].float()), "its weight is not dequantised"),
        (lambda x, w: layer(F.conv2d, dq(x, 0.021, 300), w, padding=1), "zero point may lie outside uint8"),
        (lambda x, w: layer(F.conv2d, qd.dequantize_per_channel(x, *w[1:3], 1, *whole(U8)), w), "more than one scale"),
        (
            lambda x, w: F.conv2d(dq(x, 0.021, 97), qd.dequantize_per_channel(*w[:3], 1, *whole(I8))),
            "another dimension",
        ),
        (lambda x, w: layer(F.conv_transpose2d, dq(x, 0.021, 97), w), "no 8-bit kernel"),
    ],
)
def test_an_unknown_pattern_runs_in_float_and_says_why(make, function, remark):
    check(function, [steps(make, 2, 8, 5, 5)], weights(make, 8, 8, 3, 3), remark=remark)


def test_a_sum_that_could_overflow_stays_in_float(make):
    w = weights(make, 2, 70_000)
    w[0].fill_(-128)
    x = torch.full((1, 70_000), 255, dtype=U8)
    got, (*_, step) = compiled(lambda x, w: layer(F.linear, dq(x, 0.021, 0), w), [x], w)()
    assert "overflow" in step.ops[0]
    torch.testing.assert_close(got[0], 70_000 * 255 * 0.021 * -128 * w[1] + w[3], rtol=1e-3, atol=0)


def test_a_round_trip_through_half_precision_still_rounds(make):
    x = steps(make, 99)
    assert torch.equal(compiled(lambda x: dq(x, 0.021, 97).half().float(), [x])()[0], dq(x, 0.021, 97).half().float())


def residual(x, w):
    return q((layer(F.conv2d, dq(x, 0.021, 97), w, padding=1) + dq(x, 0.021, 97)).relu(), 0.053, 9)


def test_the_tuner_accepts_every_candidate(make, tmp_path, monkeypatch):
    """It would warn of one that failed its check."""
    monkeypatch.setenv("STRIDEWISE_CACHE_DIR", str(tmp_path))
    x, w = steps(make, 2, 32, 14, 14), weights(make, 32, 32, 3, 3)
    got, (step,) = compiled(residual, [x], w, tune=True)()
    assert_near(got, residual(x, w))
    assert step.source == "tuned"


@pytest.mark.parametrize("declared", [False, True])
def test_an_outside_engine_sees_a_zero_point_only_if_it_asks_to(make, declared):
    x, w, engine = steps(make, 2, 8, 5, 5), weights(make, 8, 8, 3, 3), Planted()
    if declared:
        engine.takes_zero_point = True
    engines.register(engine)
    try:
        assert_near(compiled(residual, [x], w)()[0], residual(x, w))
    finally:
        engines.unregister(engine.name)
    assert bool(engine.ran) == declared


STEPS = [
    lambda x, other, w: layer(F.conv2d, x, w, padding=1) * 0.3,
    lambda x, other, w: x + other,
    lambda x, other, w: other * 0.5 - x,
    lambda x, other, w: x * w[3][:, None, None] + 0.25,
    lambda x, other, w: x.relu(),
    lambda x, other, w: x.clamp(-0.7, 1.1),
    lambda x, other, w: x * other.sigmoid(),
    lambda x, other, w: x.transpose(2, 3),
    lambda x, other, w: F.max_pool2d(x, 3, 1, 1),
    lambda x, other, w: torch.cat([x, other], 1)[:, 3:11],
    lambda x, other, w: F.pad(x, (1, 0))[..., :-1],
]


@pytest.mark.parametrize("seed", range(12))
def test_random_programs(make, seed):
    """Nothing is quantised midway, where a value that lands one step apart would spread."""

    def function(a, b, w):
        choices = random.Random(seed)
        values = [dq(a, 0.021, 97), dq(b, 0.0137, -20)]
        for step in choices.choices(STEPS, k=5):
            values.append(step(choices.choice(values[-2:]), choices.choice(values), w))
        total = values[-1] + values[-2]
        return (q(total, 0.05317, 131) if seed % 3 else total).contiguous()

    inputs, w = [steps(make, 2, 8, 5, 5), steps(make, 2, 8, 5, 5, dtype=I8)], weights(make, 8, 8, 3, 3)
    assert_near(compiled(function, inputs, w)()[0], function(*inputs, w))

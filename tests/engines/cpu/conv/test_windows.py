"""No result of Winograd's method is swamped by its neighbours, and NaN lands only where a plain sum puts it."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from stridewise.ir.ops import ConvWgrad
from tests.engines.cpu.conv.test_convolution import conv, fused
from tests.engines.harness import TOLERANCE, best_of_each, make, needs_kernels, offers, problem_of, run

pytestmark = needs_kernels
FILLS = [-300.0, 9999.0, 1e20, -3e38, math.inf, math.nan]
LAYERS = {
    "plain": {},
    "avx512": {"target": "avx512", "outputs": 70},
    "neon": {"target": "neon"},
    "live": {"size": (9, 10), "inputs": 80, "outputs": 100, "constant": ()},
    "strided": {"stride": 2},
    "dilated": {"dilation": 2},
    "transposed": {"transposed": True},
    "1-D": {"size": (61,), "taps": 7},
    "3-D": {"size": (5, 6, 13)},
    "bfloat16": {"dtype": torch.bfloat16},
}


def plain_sums(x, w, stride=1, dilation=1):
    """In float64, padded by half the reach. A tap in the padding adds nothing."""
    taps, rank = w.shape[-1], x.ndim - 2
    pads = [dilation * (taps // 2)] * 2 * rank
    padded, inside, total = F.pad(x.double(), pads), F.pad(torch.ones_like(x[:1, :1]), pads).bool(), 0
    for tap in itertools.product(range(taps), repeat=rank):
        at = (..., *(slice(t * dilation, t * dilation + n, stride) for t, n in zip(tap, x.shape[2:], strict=True)))
        total = total + torch.einsum("nc...,kc->nk...", padded[at], w[(..., *tap)].double()).where(inside[at], 0)
    return total


def assert_each_is_close(y, wanted, dims):
    """Each vector along `dims` is judged by its own length, so zeros must be exact."""
    finite = wanted.to(y.dtype).isfinite()
    torch.testing.assert_close(y[~finite], wanted.to(y.dtype)[~finite], equal_nan=True)
    error, size = ((values.where(finite, 0)).norm(dim=dims) for values in (y - wanted, wanted))
    assert (error <= max(TOLERANCE[y.dtype], 3e-5) * size).all(), (error / size).nan_to_num().max()


class Layer:
    def __init__(self, size=(14, 23), inputs=20, outputs=37, taps=3, dtype=torch.float32, **settings):
        self.transposed, self.constant = settings.pop("transposed", False), settings.pop("constant", (1,))
        self.x = make(2, inputs, *size, last=True, dtype=dtype)
        self.w = make(outputs, inputs, *[taps] * len(size), dtype=dtype).div_(64)
        pad, self.settings = settings.get("dilation", 1) * (taps // 2), settings
        self.op = conv(len(size), pad=pad, size=size if self.transposed else None, **settings)

    def results(self, x, w):
        """On the largest tile and on the smallest."""
        w = w.transpose(0, 1).flip(*range(2, w.ndim)) if self.transposed else w
        problem = problem_of(self.op, [x, w], constant=self.constant)
        offered = offers(problem, "cpu.winograd")
        return [run(problem, candidate, [x, w])[0] for candidate in (offered[0], offered[-1])]

    def check(self, x, w):
        wanted = plain_sums(x, w, **self.settings)
        for y in self.results(x, w):
            assert_each_is_close(y, wanted, 1)


@pytest.fixture(params=LAYERS)
def layer(request, monkeypatch):
    settings = dict(LAYERS[request.param])
    monkeypatch.setenv("STRIDEWISE_TARGET", settings.pop("target", "avx2"))
    return Layer(**settings)


def test_fills_and_spikes_stay_in_their_windows(layer):
    for fill, place in itertools.product(FILLS, [(..., slice(5)), (1, 17, ..., 4)]):
        x = layer.x.clone()
        x[place] = fill
        layer.check(x, layer.w)


def test_a_fill_whose_weights_cancel_does_not_reach_other_windows(layer):
    x, w = layer.x.clone(), layer.w.clone()
    x[:, :2, ..., 0], w[:, 1] = 1e6, -w[:, 0]
    for y in layer.results(x, w):
        assert_each_is_close(y[..., 4:], plain_sums(x, w, **layer.settings)[..., 4:], 1)


def test_a_huge_channel_with_tiny_weights_hides_no_fill(layer):
    x, w = layer.x.clone(), layer.w.clone()
    x[:, 0], w[:, 0], x[:, 1, ..., :5] = x[:, 0] * 1e9, w[:, 0] / 1e9, 1e6
    layer.check(x, w)


def test_windows_of_zeros_give_zeros(layer):
    for scale in (1, 1e-30):
        x = layer.x * (make(2, 1, *layer.x.shape[2:]) > 1.8) * scale
        layer.check(x.contiguous().movedim(1, -1).contiguous().movedim(-1, 1), layer.w)


def test_weights_that_are_not_finite(layer):
    for special in (math.inf, math.nan):
        w = layer.w.clone()
        w.view(*w.shape[:2], -1)[3, 5, 0] = special
        layer.check(layer.x, w)


@pytest.mark.parametrize("masked", ["all", "one output", "one input"])
def test_what_lies_under_a_mask_moves_no_bit(masked):
    layer = Layer()
    outputs, inputs = (slice(35, 36) if masked == name else slice(None) for name in ("one output", "one input"))
    inputs = slice(19, 20) if masked == "one input" else inputs
    w, later = layer.w.clone(), layer.x.clone()
    w[outputs, inputs, 2] = 0
    later[:, inputs, 6:] *= -1.5
    layer.check(layer.x, w)
    for before, after in zip(layer.results(layer.x, w), layer.results(later, w), strict=True):
        assert torch.equal(before[:, outputs, :6], after[:, outputs, :6])


def test_a_filter_that_reads_one_group_of_channels_keeps_its_zeros():
    layer = Layer()
    x, w = layer.x.clone(), layer.w.clone()
    w[:16, 10:], w[16:, :10], x[:, :10, :, :6] = 0, 0, 0
    layer.check(x, w)
    assert not any(y[:, :16, :, :5].any() for y in layer.results(x, w))


def test_round_weights_count_exactly(layer):
    x, w = layer.x.clone().sign_(), (layer.w * 200).round()
    for y in layer.results(x, w):
        assert torch.equal(y, plain_sums(x, w, **layer.settings).to(y.dtype))


def test_an_epilogue_sees_the_mended_sums():
    x, w, bias, side = make(1, 16, 9, 9, last=True), make(16, 16, 3, 3), make(16), make(1, 16, 9, 9, last=True)
    x[..., :5], x[0, 3, 8, 8] = 0, math.inf
    problem = problem_of(fused(conv(pad=1), 3, lambda y, side: y.relu() * side, 1), [x, w, bias, side])
    (y,) = run(problem, offers(problem, "cpu.winograd")[-1], [x, w, bias, side])
    wanted = ((plain_sums(x, w) + bias[:, None, None]).relu() * side).float()
    torch.testing.assert_close(y, wanted, equal_nan=True, rtol=1e-4, atol=1e-4)
    assert torch.equal(y[..., :4], wanted[..., :4])


def test_ordinary_values_keep_the_transform():
    """Its rounding errors give it away: they differ between equal windows."""
    layer = Layer()
    x = layer.x.clone().copy_(layer.x[..., :1].relu())
    pruned = layer.w * (make(*layer.w.shape, seed=1) > -0.5)
    pruned[:4], pruned[:, :3] = 0, 0
    for w in (layer.w, pruned):
        y = layer.results(x, w)[-1]
        assert (y[..., 4] != y[..., 5]).any(1).all()


@pytest.mark.parametrize(
    ("size", "dtype"),
    [((14, 23), torch.float32), ((1, 23), torch.float32), ((61,), torch.float32), ((14, 23), torch.bfloat16)],
    ids=str,
)
def test_the_weight_gradient(size, dtype, monkeypatch):
    monkeypatch.setattr("stridewise.engines.cpu.wgrad.winograd._PORTION_BYTES", 1)
    op = ConvWgrad((1,) * len(size), ((1, 1),) * len(size), (1,) * len(size), 1, (3,) * len(size))
    plain = make(12, 48, *size, last=True, dtype=dtype), make(12, 37, *size, last=True, dtype=dtype)

    def check(x, dy):
        taps = []
        for shifts in itertools.product((-1, 0, 1), repeat=len(size)):
            read, written = (
                (..., *(slice(max(sign * s, 0), n + min(sign * s, 0)) for s, n in zip(shifts, size, strict=True)))
                for sign in (1, -1)
            )
            taps.append(torch.einsum("ncp,nkp->kc", x[read].flatten(2).double(), dy[written].flatten(2).double()))
        problem = problem_of(op, [x, dy])
        (dw,) = run(problem, best_of_each(offers(problem, "cpu.wgrad_winograd"))[0], [x, dy])
        assert_each_is_close(dw.flatten(2), torch.stack(taps, 2), 0)

    for fill, channels in itertools.product([1e4, -1e20], [slice(None), slice(41, 42)]):
        x, dy = (each.clone() for each in plain)
        x[:, channels, ..., :5], dy[..., :6] = fill, 0  # a loss that leaves out the fill
        check(x, dy)
    x, dy = (each.clone() for each in plain)
    x[..., 6:], dy[..., :6] = 0, 0  # they meet under the first tap alone
    check(x, dy)
    for operand in (0, 1):
        operands = [each.clone() for each in plain]
        operands[operand][11, 3, ..., 0] = math.inf
        check(*operands)


@pytest.mark.parametrize(
    ("x", "outputs", "taps", "stride", "groups", "last", "dtype"),
    [
        ((2, 3, 64, 64), 37, 7, 2, 1, False, torch.float32),
        ((2, 8, 9, 11), 38, 3, 1, 2, True, torch.float32),
        ((1, 8, 40, 90), 8, 41, 1, 8, True, torch.float32),
        ((1, 8, 9, 11), 8, 3, 1, 8, True, torch.bfloat16),
    ],
)
def test_padding_adds_nothing_under_an_infinite_weight(x, outputs, taps, stride, groups, last, dtype, monkeypatch):
    monkeypatch.setenv("STRIDEWISE_TARGET", "avx512-bf16" if dtype is torch.bfloat16 else "avx2")
    x, w = make(*x, last=last, dtype=dtype), make(outputs, x[1] // groups, taps, taps, dtype=dtype)
    w[-1, -1, 0, 0], w[2, 0, -1, 1], bias = math.inf, math.nan, make(outputs, dtype=dtype)
    parts = [plain_sums(*pair, stride) for pair in zip(x.chunk(groups, 1), w.chunk(groups), strict=True)]
    problem = problem_of(conv(2, stride, taps // 2, groups=groups), [x, w, bias], last, constant=(1,) * last)
    ways = {(c.engine, c.knobs.get("merge"), c.knobs.get("pairs")): c for c in offers(problem)}
    for candidate in ways.values():
        assert_each_is_close(run(problem, candidate, [x, w, bias])[0], torch.cat(parts, 1) + bias[:, None, None], 1)


@pytest.mark.parametrize(("stride", "dtype"), [(2, torch.float32), (1, torch.float64)])
def test_nor_does_it_in_a_transposed_convolution(stride, dtype):
    dy, w = make(2, 8, 5, 6, dtype=dtype), make(8, 19, 3, 3, dtype=dtype)
    w[3, 17, 0, 0] = w[1, 2, 2, 2] = math.inf
    wanted = F.conv_transpose2d(dy.double(), w.double(), stride=stride)
    problem = problem_of(conv(2, stride, 0, size=tuple(wanted.shape[2:])), [dy, w], last=False)
    for candidate in best_of_each(offers(problem)):
        assert_each_is_close(run(problem, candidate, [dy, w])[0], wanted, 1)

"""Dropout, alone and in attention: for one seed the results, the gradients and the generator's state are eager's."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import stridewise as sw
from stridewise.runtime import masks
from tests.distributed.ranks import on_ranks
from tests.engines.harness import needs_kernels
from tests.pytorch.capture.support import aten_calls, noise

pytestmark = needs_kernels
STRICT = sw.Policy(fallback=False)
attend = F.scaled_dot_product_attention


def step(function, inputs, parameters=()):
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    torch.manual_seed(1)
    y = function(*inputs)
    leaves = [x for x in (*inputs, *parameters) if x.requires_grad]
    return [y, *torch.autograd.grad(y, leaves, noise(*y.shape).to(y))], torch.get_rng_state()


def assert_as_in_eager(function, *calls, policy=STRICT, tolerance=1e-5, strides=True, **settings):
    fast = sw.compile(function, policy, fullgraph=True, **settings)
    parameters = list(function.parameters()) if isinstance(function, nn.Module) else []
    for inputs in calls:
        (actual, state), (expected, eagers_state) = (step(f, inputs, parameters) for f in (fast, function))
        assert state.equal(eagers_state)
        for ours, eagers in zip(actual, expected, strict=True):
            assert (ours.shape, ours.dtype) == (eagers.shape, eagers.dtype)
            assert ours.stride() == eagers.stride() or not strides
            assert (ours - eagers).double().norm() <= tolerance * eagers.double().norm()


def heads(queries=19, keys=23, groups=4, batch=2):
    """As slices of projections."""
    shapes = (batch, queries, 4, 8), (batch, keys, groups, 8), (batch, keys, groups, 12)
    return [noise(*shape).transpose(1, 2) for shape in shapes]


def seen(queries=19, keys=23):
    mask = noise(2, 1, queries, keys) > -0.5
    mask[0, 0, 3] = False
    return mask


CASES = {
    "masked": (lambda q, k, v, m: attend(q, k, v, m, 0.3), [*heads(), seen()]),
    "causal, in groups": (lambda q, k, v: attend(q, k, v, None, 0.2, True, enable_gqa=True), heads(groups=2)),
    "values that broadcast further": (
        lambda q, k, v, m: attend(q[0], k[0, :1], v, m.detach(), dropout_p=0.5, scale=-0.3),
        [*heads(), noise(19, 23) > 0],
    ),
    "everything dropped": (lambda q, k, v: F.dropout(attend(q, k, v, dropout_p=1.0) + 1, 1.0) + 1, heads()),
}


@pytest.mark.parametrize("name", CASES)
def test_attention(name):
    function, inputs = CASES[name]
    assert_as_in_eager(function, inputs)


@pytest.mark.parametrize("name", CASES)
def test_attention_that_is_not_yet_worth_a_plan(name, monkeypatch):
    monkeypatch.setattr("stridewise.pytorch.capture.region.Region._find", lambda *_: None)
    function, inputs = CASES[name]
    assert_as_in_eager(function, inputs, policy=sw.Policy())


def test_a_mask_that_learns_and_attention_by_hand():
    def function(q, k, v, bias):
        return attend(q, k, v, bias, 0.3) + F.dropout((q @ k.mT).softmax(-1), 0.2) @ v

    assert_as_in_eager(function, [*heads(), noise(4, 19, 23)])


def test_autocast():
    @torch.autocast("cpu", torch.bfloat16)
    def function(q, k, v):
        return attend(q, k, v, torch.arange(23.0) / 9, 0.25)

    assert_as_in_eager(function, heads(), tolerance=0.01)


def test_without_gradients():
    function, inputs = CASES["masked"]
    with torch.no_grad():
        actual, expected = ((torch.manual_seed(1), f(*inputs))[1] for f in (sw.compile(function, STRICT), function))
    torch.testing.assert_close(actual, expected)


class Permuted(nn.Module):
    def forward(self, x):
        return F.dropout(x.sin().permute(2, 0, 1), 0.4) + F.dropout(x[:, :1].expand_as(x), 0.2).permute(2, 0, 1)


def test_a_mask_is_drawn_in_the_order_of_memory():
    assert_as_in_eager(Permuted(), [noise(3, 4, 5)], [noise(6, 2, 7)], dynamic=True, strides=False)
    assert sw.explain(sw.compile(Permuted(), dynamic=True), noise(3, 4, 5)).regions == 1


class Encoder(nn.Module):
    def __init__(self, width=16, checkpointed=False):
        super().__init__()
        self.layer, self.checkpointed = (
            nn.TransformerEncoderLayer(width, 2, 2 * width, 0.2, batch_first=True),
            checkpointed,
        )

    def forward(self, x):
        return checkpoint(self.layer, x, use_reentrant=False) if self.checkpointed else self.layer(x)


@pytest.mark.slow
def test_an_encoder_layer_takes_the_fused_kernels():
    assert_as_in_eager(model := Encoder(), [noise(3, 7, 16)], strides=False)
    engines = {step.engine for step in sw.explain(model, noise(3, 7, 16), policy=STRICT, train=True).steps}
    assert {"cpu.attention", "cpu.attention_grad"} <= engines and ("aten" in engines) == bool(masks.obstacle())


@pytest.mark.slow
@pytest.mark.parametrize("checkpointed", [False, True])
def test_an_encoder_layer_of_open_sizes_is_one_region_each_way(checkpointed):
    model = Encoder(checkpointed=checkpointed)
    assert_as_in_eager(model, [noise(3, 7, 16)], [noise(2, 37, 16)], dynamic=True, strides=False)
    report = sw.explain(sw.compile(model, STRICT, dynamic=True), noise(3, 7, 16), train=True)
    engines = [step.engine for step in report.steps]
    assert {"cpu.attention", "cpu.attention_grad"} <= set(engines) and report.regions == 2
    assert engines.count("aten" if masks.obstacle() else masks.ENGINE) == 4 * (1 + checkpointed)
    assert report.native_share == 1 or masks.obstacle()


def test_where_torch_draws_otherwise_explain_says_that_aten_draws(monkeypatch):
    monkeypatch.setattr(masks, "_draws_like_aten", lambda: False)
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout())
    assert_as_in_eager(model, [noise(4, 8)])
    (mask,) = (step for step in sw.explain(model, noise(4, 8), train=True).steps if step.engine == "aten")
    assert mask.stage == "forward" and "build of torch" in mask.reason and "dropout" in mask.ops[0]
    assert "bernoulli_" in aten_calls(sw.compile(model), noise(4, 8))


@pytest.mark.slow
@on_ranks(2)
def test_data_parallel_in_several_buckets():
    torch.manual_seed(0)
    model = nn.Sequential(Encoder(256), Encoder(256))
    ours, eager = (DistributedDataParallel(net, bucket_cap_mb=1) for net in (model, copy.deepcopy(model)))
    for forward in (sw.compile(ours), eager):
        torch.manual_seed(torch.distributed.get_rank())
        for length in (5, 9, 11):
            (forward(torch.randn(2, length, 256)) * noise(2, length, 256)).sum().backward()
    actual, expected = ([x.grad for x in net.parameters()] for net in (ours, eager))
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)

"""The promises of the compile backend, on small models."""

import copy
import gc
import io
import json
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stridewise as sw
from stridewise.runtime import constants
from tests.engines.harness import needs_kernels

pytestmark = needs_kernels
STRICT = sw.Policy(fallback=False)


class Net(nn.Module):
    """A little of each family: a stem, a residual block, squeeze-and-excite, a ConvNeXt block and a cat."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.stem = nn.Sequential(nn.Conv2d(3, 32, 3, 1, 1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.conv, self.norm = nn.Conv2d(32, 32, 3, padding=1, bias=False), nn.BatchNorm2d(32)
        self.squeeze, self.depthwise = nn.Conv2d(32, 32, 1), nn.Conv2d(32, 32, 5, padding=2, groups=32)
        self.mlp = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 48), nn.GELU(), nn.Linear(48, 32))
        self.head = nn.Linear(64, 10)
        for norm in (self.stem[1], self.norm):
            for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
                nn.init.uniform_(tensor, 0.5, 1.5)
        self.eval()

    def forward(self, x):
        x = self.stem(x)
        x = F.relu(self.norm(self.conv(x)) + x)
        x = x * self.squeeze(x.mean((2, 3), keepdim=True)).sigmoid()
        y = self.mlp(self.depthwise(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2) + x
        return self.head(F.adaptive_avg_pool2d(torch.cat([x, y], 1), 1).flatten(1))


def image(*shape):
    return torch.randn(shape or (2, 3, 32, 32), generator=torch.Generator().manual_seed(1))


def assert_matches(fast, model, x):
    actual, expected = fast(x), copy.deepcopy(model).double()(x.double())
    assert actual.dtype is x.dtype
    assert (actual - expected).norm() <= 1e-5 * expected.norm()


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_a_model_runs_on_our_kernels_alone(mode, memory_format):
    with mode():
        model, x = Net(), image().contiguous(memory_format=memory_format)
        fast = torch.compile(model, backend="stridewise", options={"fallback": False})
        assert_matches(fast, model, x)
        with torch.profiler.profile() as profile:
            fast(x)
    assert {event.name for event in profile.events() if "aten::" in event.name} == {"aten::empty_strided"}


def test_explain_shows_one_region_of_fused_steps():
    report = sw.explain(sw.compile(Net(), STRICT), image())
    steps = {" ".join(step.ops): step for step in report.steps}
    assert (report.regions, report.native_share) == (1, 1)
    assert steps["convolution batch_norm add relu"].engine == "cpu.winograd"
    assert "3, 5 or 7 taps" in steps["convolution sigmoid"].declined["cpu.winograd"]
    assert "fallback=False" in steps["addmm gelu"].declined["aten"]
    assert {"addmm add", "layer_norm"} <= set(steps)
    assert all(step["milliseconds"] > 0 for step in json.loads(report.to_json())["steps"])
    assert "measured peaks" in str(report)


def fused_step(model):
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.Adam(model.parameters(), lr=0.05, fused=True).step()


def prune_then_scale(model, fast):
    model.conv.weight.data.zero_()[7, 5] = 3
    fast(image())
    model.conv.weight.data.mul_(5)


@pytest.mark.parametrize(
    "update",
    [
        lambda model, fast: model.load_state_dict(Net(1).state_dict()),
        lambda model, fast: model.load_state_dict(Net(1).state_dict(), assign=True),
        lambda model, fast: model.conv.weight.data.neg_(),
        lambda model, fast: model.head.bias.data.add_(1),
        lambda model, fast: model.conv.weight[3, 4, 1].fill_(9),
        lambda model, fast: setattr(model.conv.weight, "data", model.conv.weight * 2),
        lambda model, fast: fused_step(model),
        lambda model, fast: (model.train()(image() * 9), model.eval()),
        lambda model, fast: (model.conv.weight.data[3, 4, 1].fill_(9), sw.refresh(fast)),
        prune_then_scale,
    ],
)
def test_weights_stay_live(update):
    model, x = Net(), image()
    fast = sw.compile(model, STRICT)
    before = fast(x)
    update(model, fast)
    assert not torch.allclose(model(x), before, atol=1e-3)
    assert_matches(fast, model, x)


def test_instances_called_in_turn_keep_their_own_packed_weights(monkeypatch):
    models = [Net(0), Net(1)]
    compiled = [sw.compile(model, STRICT) for model in models]
    for fast in compiled:
        sw.warmup(fast, image())
    monkeypatch.setattr(constants, "compute", lambda *_: pytest.fail("packed again"))
    for fast, model in list(zip(compiled, models, strict=True)) * 2:
        assert_matches(fast, model, image())


@pytest.mark.parametrize("policy", [None, STRICT])
def test_a_compiled_model_survives_deepcopy_and_pickle(policy):
    model, x = Net(), image()
    fast = sw.compile(model, policy)
    expected, buffer = fast(x), io.BytesIO()
    torch.save(fast, buffer)
    buffer.seek(0)
    clones = [copy.deepcopy(fast), pickle.loads(pickle.dumps(fast)), torch.load(buffer, weights_only=False)]
    model.head.weight.zero_()
    for clone in clones:
        assert torch.equal(clone(x), expected)


def test_a_dropped_model_takes_its_packed_weights_along():
    sw.compile(Net(), STRICT)(image())  # the graph itself stays with Dynamo
    gc.collect()
    before = len(constants._made)
    model = Net(1)
    sw.compile(model, STRICT)(image())
    assert len(constants._made) > before
    weight = weakref.ref(model.conv.weight)
    del model
    gc.collect()
    assert weight() is None
    assert len(constants._made) == before


def test_a_later_call_leaves_earlier_outputs_alone():
    fast = sw.compile(Net(), STRICT)
    first = fast(image())
    saved = first.clone()
    fast(image() + 1)
    assert torch.equal(first, saved)


@pytest.mark.parametrize("special", [float("nan"), float("inf")])
def test_what_is_not_finite_lands_where_eager_puts_it(special):
    model, x = nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.ReLU()), image(1, 32, 16, 16)
    assert sw.explain(model, x).steps[0].engine == "cpu.winograd"
    x[0, 1, 5, 5] = special
    torch.testing.assert_close(sw.compile(model)(x), model(x), equal_nan=True)


def test_a_wrong_shape_or_dtype_raises_a_clear_error():
    fast = sw.compile(nn.Conv2d(3, 4, 3))
    with pytest.raises(RuntimeError, match="channel"):
        fast(image(1, 4, 8, 8))
    with pytest.raises(RuntimeError, match=r"(?i)float64|double"):
        fast(image(1, 3, 8, 8).double())


def test_a_tensor_without_memory_raises():
    x = image(4, 5)
    fast = sw.compile(lambda x: x.exp())
    fast(x)
    x.untyped_storage().resize_(0)
    with pytest.raises(sw.Error, match="no memory"):
        fast(x)


def test_unknown_operators_graph_breaks_and_mutation_fall_back():
    def function(x, total):
        y = (x * 2).cumprod(1).relu()
        torch._dynamo.graph_break()
        total.add_(y.sum())
        return y[y > 1].sin()

    totals = [torch.ones(()), torch.ones(())]
    torch.testing.assert_close(sw.compile(function)(image(4, 5), totals[0]), function(image(4, 5), totals[1]))
    torch.testing.assert_close(*totals)
    assert "aten.cumprod.default: stridewise has no kernel" in str(sw.explain(function, image(4, 5), totals[0]))
    with pytest.raises(sw.NoPlanError, match="cumprod"):
        sw.compile(function, STRICT)(image(4, 5), totals[0])


def test_work_that_was_not_captured_is_reported_or_refused():
    class Opaque(nn.Module):
        def forward(self, x):
            return torch.compiler.disable(torch.exp)(x + 1) * 2

    report = sw.explain(Opaque(), image(4, 5))
    assert [step.ops for step in report.steps if not step.captured] == [["aten.exp.default"]]
    with pytest.raises(sw.NoPlanError, match="did not capture"):
        sw.compile(Opaque(), STRICT)(image(4, 5))


def test_eval_mode_with_gradients_is_pointed_out():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU()).eval()
    with torch.enable_grad():
        with pytest.warns(sw.StridewiseWarning, match="no_grad"):
            report = sw.explain(model, image())
        assert_matches(sw.compile(model), model, image())
    assert "no_grad" in report.warnings[0]


def test_views_do_not_end_a_region():
    def function(x):
        a, b = (x + 1).permute(0, 2, 3, 1).split([1, 2], -1)
        c = (a * b).reshape(2, -1)[:, 3::2].exp()
        return c.as_strided((3, 4), (5, 2), 1).sqrt() + torch.where(c[0, :4] > 1, c[1, :4], 0.5)

    assert sw.explain(function, image(), policy=STRICT).regions == 1
    torch.testing.assert_close(sw.compile(function, STRICT)(image()), function(image()))


def test_half_precision_models_run_on_our_kernels():
    model, x = Net(), image()
    with torch.autocast("cpu", dtype=torch.bfloat16):
        cast = sw.compile(model, STRICT)(x)
    whole = sw.compile(Net().bfloat16(), STRICT)(x.bfloat16())
    for actual in (cast, whole):
        assert actual.dtype is torch.bfloat16
        assert (actual - model(x)).norm() <= 2e-2 * model(x).norm()


def test_a_platform_without_kernels_runs_on_aten(monkeypatch):
    monkeypatch.setenv("STRIDEWISE_TARGET", "none")
    with pytest.warns(sw.StridewiseWarning, match="no CPU kernels"):
        report = sw.explain(lambda x: x.exp() + 3, image())
    assert torch.equal(sw.compile(lambda x: x.exp() + 3)(image()), image().exp() + 3)
    assert report.native_share == 0
    assert "no kernels for this platform" in str(report)


def test_bad_arguments():
    with pytest.raises(ValueError, match="unknown option 'tun'"):
        sw.compile(Net(), options={"tun": True})
    with pytest.raises(ValueError, match="unknown mode"):
        sw.compile(Net(), mode="fast")
    with pytest.raises(TypeError, match="module or a function"):
        sw.compile("resnet18")


def test_producers_write_straight_into_a_cat():
    def dense_block(x, w):
        features = [x.relu()]
        for width in (4, 8, 12):
            features.append(F.conv2d(torch.cat(features, 1), w[:, :width], padding=1))
        return torch.cat([torch.cat(features, 1), x, F.max_pool2d(x, 3, 1, 1)], 1)

    inputs = image(2, 4, 9, 9).contiguous(memory_format=torch.channels_last), image(4, 12, 3, 3)
    steps = [step.ops[0] for step in sw.explain(dense_block, *inputs, policy=STRICT).steps]
    assert steps == ["relu", *["convolution"] * 3, "max_pool2d", "copy"]
    torch.testing.assert_close(sw.compile(dense_block)(*inputs), dense_block(*inputs), rtol=1e-4, atol=1e-3)


def test_a_compiled_function_can_be_explained_and_compiled_again():
    fast, x = sw.compile(lambda x: (x * 2).relu()), image()
    assert [step.engine for step in sw.explain(fast, x).steps] == ["cpu.pointwise"]
    assert torch.equal(sw.compile(fast)(x), (x * 2).relu())

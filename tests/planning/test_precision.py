"""`float32_precision`, and torch's switches that stand in for it, through each front end."""

import pickle

import numpy as np
import pytest
import torch
from onnx import helper
from torch import nn

import stridewise as sw
from stridewise import ort, system
from stridewise.planning.switches import of_cpu
from stridewise.tuning import reuse
from tests.engines.harness import needs_kernels
from tests.onnx.support import model_of, node, random
from tests.planning.planted import Case
from tests.saved.harness import assert_close, build_c, run_c, seeded

pytestmark = needs_kernels
on_x86 = pytest.mark.skipif(system.architecture() != "x86_64", reason="a file has the target's own machine code")
HIGH, HIGHEST = sw.Policy(float32_precision="high"), sw.Policy(float32_precision="highest")
BACKENDS = torch.backends
X = torch.from_numpy(random(1, 256, 4, 6))


@pytest.fixture
def cache_folder():
    """The kernels that all tests share."""


@pytest.fixture(autouse=True)
def _switches(monkeypatch):
    """A schedule that has the engine, on any processor; and torch's switches put back."""
    monkeypatch.setenv("STRIDEWISE_TARGET", "avx2")
    torch.compiler.reset()
    yield
    torch.set_float32_matmul_precision("highest")
    for switch in (BACKENDS, BACKENDS.mkldnn.matmul, BACKENDS.mkldnn.conv, BACKENDS.cuda.matmul):
        switch.fp32_precision = "none"


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.linear = nn.Conv2d(256, 128, 1), nn.Linear(256, 128)

    def forward(self, x):
        return self.conv(x), self.linear(x.permute(0, 2, 3, 1))


def is_rounded(actual, wanted):
    """Whether a result has the error of 16 bits. If not, it must have float32's."""
    actual, wanted = (np.asarray(x, np.float64) for x in (actual, wanted))
    error = np.linalg.norm(actual - wanted) / np.linalg.norm(wanted)
    assert error < 1e-6 or 2e-5 < error < 2.5e-4
    return bool(error > 1e-6)


@torch.no_grad()
def rounded(fast, model, x=X):
    """For the convolution, and for the linear layer."""
    wanted = pickle.loads(pickle.dumps(model)).double()(x.double())
    return tuple(map(is_rounded, fast(x), wanted))


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("pass", (False, False)),
        ("torch.set_float32_matmul_precision('high')", (False, True)),
        ("torch.set_float32_matmul_precision('medium')", (False, True)),
        ("BACKENDS.fp32_precision = 'tf32'", (True, True)),
        ("BACKENDS.fp32_precision = 'tf32'; BACKENDS.mkldnn.matmul.fp32_precision = 'ieee'", (True, False)),
        ("BACKENDS.mkldnn.conv.fp32_precision = 'bf16'", (True, False)),
        ("BACKENDS.cuda.matmul.allow_tf32 = True", (False, False)),
    ],
)
def test_which_switches_speak_for_a_cpu(statement, expected):
    assert BACKENDS.cudnn.conv.fp32_precision == "tf32"
    exec(statement)
    assert of_cpu() == expected


def test_a_compiled_model_follows_the_switches_and_its_weights_at_each_call(monkeypatch):
    monkeypatch.setattr(reuse, "SECOND_BYTES", 0)  # as for a large model, which has no room for second packings
    model = seeded(Net)
    fast = torch.compile(model, backend="stridewise")
    assert [rounded(fast, model) for _ in range(3)] == [(False, False)] * 3
    torch.set_float32_matmul_precision("high")
    assert [rounded(fast, model) for _ in range(3)] == [(False, True)] * 3
    BACKENDS.mkldnn.conv.fp32_precision = "tf32"
    assert rounded(fast, model) == (True, True)
    model.linear.weight.data[3] *= -2
    assert rounded(fast, model) == (True, True)
    with torch.no_grad():
        assert str(sw.explain(fast, X)).count("cpu.scaled  ") == 2
    BACKENDS.mkldnn.conv.fp32_precision = BACKENDS.mkldnn.matmul.fp32_precision = "ieee"
    assert rounded(fast, model) == (False, False)


@pytest.mark.parametrize(
    ("policy", "switch", "expected"),
    [
        (HIGH, "none", True),
        (HIGHEST, "tf32", False),
        (sw.Policy(allow_tf32=True), "none", False),
        (sw.Policy(allow_tf32=False), "tf32", False),
        (sw.Policy(float32_precision="high", exclude_notes="scaled_int16"), "tf32", False),
    ],
)
def test_the_policy_overrides_the_switches(policy, switch, expected):
    BACKENDS.fp32_precision = switch
    assert (Case(256, taps=1, constant=True, outputs=128).graph.build(policy).engine == "cpu.scaled") == expected


def test_a_choice_that_was_tuned_at_one_precision_does_not_hold_at_the_other(tmp_path, monkeypatch):
    monkeypatch.setenv("STRIDEWISE_CACHE_DIR", str(tmp_path))
    graph, tuned = Case(256, taps=1, constant=True, outputs=128).graph, {"tune": True, "benchmark_limit": 2}
    assert graph.build(sw.Policy(**tuned)).engine != "cpu.scaled"
    assert graph.build(HIGH).engine == "cpu.scaled"
    graph.build(sw.Policy(float32_precision="high", **tuned))  # it would warn if it found the results wrong
    assert graph.build().engine != "cpu.scaled"


def test_gradients_keep_the_accuracy():
    model, x = seeded(lambda: nn.Linear(256, 256)).train(), torch.from_numpy(random(2000, 256)).requires_grad_()
    fast, dy = sw.compile(model, HIGH), 1e-18 * torch.from_numpy(random(2000, 256))
    dx, dw = torch.autograd.grad(y := fast(x), (x, model.weight), dy)
    x, w, dy = (each.detach().double() for each in (x, model.weight, dy))
    assert is_rounded(y.detach(), x @ w.T + model.bias.detach()) and is_rounded(dx, dy @ w)
    is_rounded(dw, dy.T @ x)


@on_x86
def test_an_export_keeps_the_precision_that_it_was_made_at(tmp_path):
    model, path = seeded(Net), tmp_path / "net.stridewise"
    torch.set_float32_matmul_precision("high")
    sw.export(model, (X,), path, targets="avx2", c_name="net")
    torch.set_float32_matmul_precision("highest")
    saved = sw.load(path)
    assert rounded(lambda x: saved(x.numpy()), model) == (False, True)
    (x := X.numpy().copy())[0, 5, 1, 1] = np.inf
    assert_close(run_c(build_c(tmp_path), path, [x], saved(x)), saved(x), tolerance=0)


W = random(256, 128)


def product():
    model = model_of([node("MatMul", "x,w")], {"x": random(3, 256)}, w=W)
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("x", 1, ["batch", 256]))
    return model.SerializeToString()


def rounds(call):
    (found,) = {is_rounded(call(x), x.astype(np.float64) @ W) for x in (random(1, 256), random(50, 256))}
    return found


@on_x86
def test_an_onnx_model_is_cached_for_each_precision():
    exact = sw.load(product())
    assert rounds(sw.load(product(), policy=HIGH))
    torch.set_float32_matmul_precision("high")
    assert not rounds(exact) and not rounds(pickle.loads(pickle.dumps(exact)))
    assert rounds(sw.load(product())) and not rounds(sw.load(product(), policy=HIGHEST))


@on_x86
def test_a_session_takes_it_as_an_entry():
    options = ort.SessionOptions()
    options.add_session_config_entry("stridewise.float32_precision", "high")
    session = ort.InferenceSession(product(), options)
    assert rounds(lambda x: session.run(None, {"x": x})[0])

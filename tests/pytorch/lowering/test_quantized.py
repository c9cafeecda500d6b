"""Whole models as torchao quantises them."""

import re
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stridewise as sw
from tests.engines.harness import needs_kernels

flow = pytest.importorskip("torchao.quantization.pt2e.quantize_pt2e")
x86 = pytest.importorskip("torchao.quantization.pt2e.quantizer.x86_inductor_quantizer")
pytestmark = needs_kernels
PRODUCTS = 6


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(3, 1, 1))
        self.depthwise, self.mix = nn.Conv2d(16, 16, 3, padding=1, groups=16), nn.Conv2d(16, 16, 1)
        self.grouped, self.hidden, self.head = nn.Conv2d(32, 16, 3, groups=2), nn.Linear(16, 32), nn.Linear(32, 10)

    def forward(self, x):
        x = self.stem(x)
        y = F.relu(self.mix(F.silu(self.depthwise(x))) + x)
        y = F.avg_pool2d(self.grouped(torch.cat([x, y], 1)), 3)  # an even window gives ties, which may fall either way
        return self.head(F.gelu(self.hidden(y.flatten(2).transpose(1, 2))))


def for_x86(**options):
    return x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config(**options))


def for_xnnpack(**options):
    xnnpack = pytest.importorskip("torchao.testing.pt2e._xnnpack_quantizer")
    with warnings.catch_warnings(action="ignore"):  # its home is now ExecuTorch
        return xnnpack.XNNPACKQuantizer().set_global(xnnpack.get_symmetric_quantization_config(**options))


def quantized(quantizer, prepare=flow.prepare_pt2e, **options):
    torch.manual_seed(0)
    model, x = Net().eval(), torch.randn(3, 3, 16, 16)
    captured = torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim.AUTO}]).module()
    observed = prepare(captured, quantizer)
    with torch.no_grad():
        observed(x)
    return flow.convert_pt2e(observed, **options), x


def assert_near(got, want):
    """A step is about 1% of a tensor's spread, and few values may land a step apart."""
    assert (got.dtype, got.stride()) == (want.dtype, want.stride())
    assert got.dist(want) <= 2e-3 * want.norm()


def integer_products(report):
    return sum("int8" in step.problem.partition("->")[0] for step in report.steps if step.flops)


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("make", "products"),
    [
        (lambda: quantized(for_x86()), PRODUCTS),
        (lambda: quantized(for_x86(is_dynamic=True)), 2),
        pytest.param(lambda: quantized(for_x86(is_qat=True), flow.prepare_qat_pt2e), PRODUCTS, marks=pytest.mark.slow),
        (lambda: quantized(for_xnnpack()), PRODUCTS),
        pytest.param(
            lambda: quantized(for_x86(reduce_range=True), fold_quantize=False), PRODUCTS, marks=pytest.mark.slow
        ),
        pytest.param(lambda: quantized(for_xnnpack(is_per_channel=True, is_dynamic=True)), 2, marks=pytest.mark.slow),
    ],
    ids=["x86", "x86-dynamic", "x86-trained", "xnnpack", "unfolded", "xnnpack-dynamic"],
)
@torch.no_grad()
def test_every_quantised_product_sums_in_integers(make, products):
    model, x = make()
    fast = sw.compile(model, sw.Policy(fallback=False))
    assert_near(fast(x), model(x))
    assert integer_products(sw.explain(fast, x)) >= products


@torch.no_grad()
def test_other_batch_sizes_and_new_weights():
    model, x = quantized(for_x86())
    fast = sw.compile(model, sw.Policy(fallback=False), dynamic=True)
    assert_near(fast(x), model(x))
    for name, buffer in model.named_buffers():
        if buffer.dtype is torch.int8 or "scale" in name:
            buffer.copy_(buffer.flip(0))
    assert_near(fast(x[:2]), model(x[:2]))


@torch.no_grad()
def test_under_autocast_the_products_stay_in_integers():
    model, x = quantized(for_x86())
    fast, want = sw.compile(model, sw.Policy(fallback=False)), model(x)
    with torch.autocast("cpu"):
        got, eager = fast(x), model(x)
        assert integer_products(report := sw.explain(fast, x)) == PRODUCTS, str(report)
    assert got.dtype is torch.bfloat16
    assert got.dist(want) <= eager.dist(want)


@pytest.mark.filterwarnings("ignore::stridewise.StridewiseWarning", "ignore:.*autograd kernel")
@pytest.mark.parametrize(("target", "grad"), [("none", False), ("", True)])
def test_with_no_kernels_or_with_gradients_left_on(monkeypatch, target, grad):
    monkeypatch.setenv("STRIDEWISE_TARGET", target)
    model, x = quantized(for_x86())
    with torch.set_grad_enabled(grad):
        assert_near(torch.compile(model, backend="stridewise")(x), model(x))


def test_the_guide_runs_as_it_is_printed(capsys):
    text = (Path(__file__).parents[3] / "docs/guide/precision.md").read_text(encoding="utf-8")
    torch.manual_seed(0)
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), names := {})
    printed = capsys.readouterr().out
    assert float(re.search(r"distance from float: (.*)", printed)[1]) < 0.03
    assert "uint8" in printed and "in float:" not in printed and "100% of it outside ATen" in printed
    assert names["y"].dtype is torch.bfloat16
    assert all(p.grad.dtype is torch.float32 and p.grad.isfinite().all() for p in names["model"].parameters())

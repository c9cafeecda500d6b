import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stridewise as sw
from tests.engines.harness import needs_kernels

pytestmark = needs_kernels


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.depthwise, self.gate = nn.Conv2d(24, 24, 3, padding=1, groups=24), nn.Conv2d(24, 24, 1)
        self.norm, self.project, self.mix = nn.BatchNorm2d(32), nn.Conv2d(24, 8, 1), nn.Conv2d(32, 8, 1)

    def forward(self, x):
        y = F.silu(self.depthwise(x))
        y = self.project(y * self.gate(y.mean((2, 3), keepdim=True)).sigmoid())
        return self.mix(self.norm(torch.cat([x, y], 1)).relu())


def example(batch=2):
    torch.manual_seed(0)
    return Block().eval(), torch.randn(batch, 24, 9, 11).contiguous(memory_format=torch.channels_last)


@torch.no_grad()
@pytest.mark.parametrize("policy", [sw.Policy(fallback=False), sw.Policy(tune=True)], ids=["untuned", "tuned"])
def test_squeeze_and_excitation_and_a_norm_have_no_pass_of_their_own(policy, monkeypatch, tmp_path):
    monkeypatch.setenv("STRIDEWISE_CACHE_DIR", str(tmp_path))  # or other tests would find its tuned plans
    model, x = example()
    fast = sw.compile(model, policy)
    torch.testing.assert_close(fast(x), model(x), check_stride=True)
    if not policy.tune:
        steps = [step for step in sw.explain(fast, x).steps if step.ops != ["copy"]]
        assert [step.engine for step in steps] == ["cpu.depthwise", *["cpu.direct"] * 3]


@torch.no_grad()
def test_without_the_engines_that_take_them_they_are_steps_again():
    model, x = example()
    fast = sw.compile(model, sw.Policy(exclude_engines=("cpu.direct", "cpu.depthwise")))
    torch.testing.assert_close(fast(x), model(x), check_stride=True)
    steps = sw.explain(fast, x).steps
    assert [step.ops for step in steps if step.engine == "cpu.reduce"] == [["mean"]]
    assert ["batch_norm", "relu"] in [step.ops for step in steps]


@torch.no_grad()
def test_dynamic_sizes_and_autocast():
    model, _ = example()
    fast = sw.compile(model, sw.Policy(fallback=False), dynamic=True)
    for x in (torch.randn(2, 24, 9, 11), torch.randn(3, 24, 5, 20)):
        torch.testing.assert_close(fast(x), model(x), check_stride=True)
    with torch.autocast("cpu"):
        assert fast(x).float().dist(model(x).float()) < 0.02 * model(x).float().norm()


def test_a_config_says_whether_the_prologue_joined():
    x, w = torch.randn(2, 8, 9, 9).contiguous(memory_format=torch.channels_last), torch.randn(4, 8, 1, 1)
    g = sw.Graph()
    X, W = g.tensor_like(x), g.tensor_like(w)
    g.output(g.conv_fprop(g.relu(X), W))
    joined = json.loads(json.dumps(g.build().config))
    (step,) = joined["steps"]
    assert step.pop("prologue") is True
    relu = {"operation": "pointwise", "fused": False, "engine": "cpu.pointwise", "knobs": {}}
    apart = joined | {"steps": [relu, step | {"fused": False}]}  # as release 0.1.0 wrote it
    for config in (g.build().config, apart):
        plan = g.build(config=config)
        assert plan.config == config
        torch.testing.assert_close(plan.execute({X: x, W: w})[0], F.conv2d(x.relu(), w))

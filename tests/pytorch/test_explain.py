"""`explain` of a training step."""

import json

import pytest
import torch
from torch import nn

import stridewise as sw
from tests.engines.harness import needs_kernels

pytestmark = needs_kernels


def test_both_passes_are_reported_and_no_gradient_is_left():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 1))
    with torch.no_grad():
        report = sw.explain(model, torch.randn(2, 3, 8, 8), policy=sw.Policy(fallback=False), train=True)
    stages = [step["stage"] for step in json.loads(report.to_json())["steps"]]
    assert stages == sorted(stages, reverse=True)
    assert {step.stage for step in report.steps if "wgrad" in step.engine} == {"backward"}
    assert (report.native_share, report.warnings) == (1, [])
    assert str(report).index("The forward pass") < str(report).index("The backward pass")
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_function_with_a_fallback_leaves_its_inputs_graph_whole():
    x = torch.randn(4, 5, requires_grad=True)
    y = x.exp()
    report = sw.explain(lambda y: {"result": (y + 1).lgamma()}, y, train=True)
    on_aten = [(step.stage, *step.ops) for step in report.steps if step.engine == "aten"]
    assert on_aten == [("forward", "aten.lgamma.default"), ("backward", "aten.digamma.default")]
    y.sum().backward()
    assert torch.equal(x.grad, y)


def test_nothing_to_train():
    with pytest.raises(sw.Error, match="requires a gradient"):
        sw.explain(nn.ReLU(), torch.ones(3), train=True)


@pytest.mark.parametrize("train", [False, True])
def test_inputs_by_name(train):
    weight = torch.ones(4, requires_grad=train)
    report = sw.explain(lambda x, *, mask: x * mask, weight, mask=weight * 2, train=train)
    assert report.steps and report.native_share == 1


@pytest.mark.parametrize("fallback", [False, True])
def test_the_draw_of_dropouts_mask_is_shown(fallback):
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout())
    report = sw.explain(model, torch.ones(4, 8), policy=sw.Policy(fallback=fallback), train=True)
    (mask,) = (step for step in report.steps if "dropout_mask" in step.ops[0])
    assert mask.engine == ("aten" if mask.reason else "cpu.bernoulli")
    assert mask.stage == "forward" and not report.warnings

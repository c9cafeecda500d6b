"""What is not compiled is pointed out, once."""

import copy
import functools
import warnings

import pytest
import torch
from torch import nn

import stridewise as sw
from tests.engines.harness import needs_kernels

pytestmark = needs_kernels
X = torch.ones(1, 3, 8, 8)
front_ends = pytest.mark.parametrize("compiled", [sw.compile, lambda f: torch.compile(f, backend="stridewise")])


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*deprecated")
        yield


def said(compiled, model, inputs=(X, X)):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        fast = compiled(model)
        for x in inputs:
            torch.testing.assert_close(fast(x), model(x))
    return [str(warning.message) for warning in seen if warning.category is sw.StridewiseWarning]


def net():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU()).eval()


@front_ends
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.jit.trace(net(), X),
        lambda: nn.Sequential(torch.jit.script(net()), nn.Tanh()),
        lambda: (lambda part: lambda x: part(x + 1))(torch.jit.trace(net(), X)),
    ],
)
def test_torchscript(compiled, make):
    (message,) = said(compiled, make())
    assert "Sequential is TorchScript" in message


def test_a_function_that_dynamo_skips():
    (message,) = said(sw.compile, lambda x: torch.compiler.disable(torch.sin)(x))
    assert "nothing was compiled" in message


@front_ends
def test_a_model_quantised_in_eager_mode(compiled):
    (message,) = said(compiled, torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(8, 8), nn.ReLU())))
    assert "convert_pt2e" in message


@front_ends
def test_a_model_that_dynamo_skips(compiled):
    class Opaque(nn.Module):
        @torch.compiler.disable
        def forward(self, x):
            return x.sin()

    (message,) = said(compiled, Opaque())
    assert "nothing was compiled" in message


@front_ends
def test_the_recompile_limit(compiled):
    with torch._dynamo.config.patch(recompile_limit=1):
        (message,) = said(compiled, lambda x: x + 1, [X, X[0], X[0, 0]])
    assert "recompile_limit (1)" in message


@front_ends
def test_nothing_is_said_of_what_is_compiled_or_has_nothing_to_compile(compiled):
    def nested(model):
        inner = compiled(model)
        return compiled(lambda x: inner(x) * 1)

    for model in (net(), net(), nn.Identity(), lambda x: x.sin()):
        assert not said(compiled, model) + said(lambda f: copy.deepcopy(compiled(f)), model) + said(nested, model)


def test_nothing_is_said_for_other_backends():
    sw.compile(net())
    other = functools.partial(torch.compile, backend="eager")
    with torch._dynamo.config.patch(recompile_limit=1):
        assert not said(other, torch.jit.trace(net(), X)) + said(other, lambda x: x + 1, [X, X[0]])

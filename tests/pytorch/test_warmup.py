"""`warmup` captures the graph that will be used."""

import pytest
import torch
from torch import nn

import stridewise as sw
from tests.engines.harness import needs_kernels

pytestmark = needs_kernels
X = torch.ones(2, 4)


def exported(training=False):
    return torch.export.export(nn.Sequential(nn.Linear(4, 4), nn.Dropout()).train(training), (X,)).module()


def quantised():
    pt2e = pytest.importorskip("torchao.quantization.pt2e.quantize_pt2e")
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    quantizer = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config())
    observed = pt2e.prepare_pt2e(exported(), quantizer)
    observed(X)
    return pt2e.convert_pt2e(observed)


MODELS = {  # and whether each is used with gradients
    "eval": (lambda: nn.Linear(4, 4).eval(), False),
    "method": (lambda: nn.Linear(4, 4).eval().forward, False),
    "quantised": (quantised, False),
    "around an exported part": (lambda: nn.Sequential(exported(), nn.Tanh()), False),
    "training": (lambda: nn.Linear(4, 4), True),
    "exported in training": (lambda: exported(training=True), True),
    "a new head on an exported part": (lambda: nn.Sequential(exported(), nn.Linear(4, 4)), True),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_call_after_it_captures_nothing(name):
    torch.compiler.reset()
    make, gradients = MODELS[name]
    fast = sw.compile(make())
    sw.warmup(fast, X)
    with torch.compiler.set_stance("fail_on_recompile"), torch.set_grad_enabled(gradients):
        assert fast(X).requires_grad == gradients


def test_inputs_by_name():
    fast = sw.compile(nn.Linear(4, 4).eval())
    sw.warmup(fast, input=X)
    with torch.compiler.set_stance("fail_on_recompile"), torch.no_grad():
        torch.testing.assert_close(fast(input=X), X @ fast.weight.T + fast.bias)

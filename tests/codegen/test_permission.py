"""A process that may not make memory executable runs on ATen."""

import os
import subprocess
import sys

import pytest

from tests.engines.harness import needs_kernels

SERVER = """
import ctypes, sys, warnings, torch, torch.nn.functional as F, stridewise as sw

def serve(size):
    x, w = torch.randn(2, 3, size, size), torch.randn(4, 3, 3, 3, requires_grad=True)
    expected = F.conv2d(x, w)
    for actual in (fast(x, w), sw.functional.conv2d(x, w)):
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
        gradients = [torch.autograd.grad(y.mean(), w, retain_graph=True) for y in (actual, expected)]
        torch.testing.assert_close(*gradients)
    g = sw.Graph()
    source = g.tensor_like(x)
    g.output(g.relu(source))
    assert torch.equal(g.build().execute({source: x})[0], x.relu())
    kept = torch.zeros(x.shape)
    sw.distributed.dgc(x, torch.zeros(x.shape), kept, sparsity=[0.5])
    assert 0 < kept.count_nonzero() < x.numel()
    with torch.no_grad():
        torch.testing.assert_close(layer(x), layer._orig_mod(x))
        return sw.explain(layer, x).native_share

fast, layer = sw.compile(lambda x, w: F.conv2d(x, w), dynamic=True), sw.compile(torch.nn.Conv2d(3, 4, 1), dynamic=True)
torch.backends.mkldnn.enabled = False
if sys.argv[1] == "late":
    assert serve(8) == 1
if ctypes.CDLL(None).prctl(65, 1, 0, 0, 0):  # PR_SET_MDWE
    sys.exit(77)
with warnings.catch_warnings(record=True) as seen:
    warnings.simplefilter("always")
    assert serve(9) == 0
    serve(8)
(warning,) = [str(warning.message) for warning in seen if warning.category is sw.StridewiseWarning]
assert "may not make memory executable" in warning
"""


@needs_kernels
@pytest.mark.parametrize("when", ["early", pytest.param("late", marks=pytest.mark.slow)])
def test_denied(when):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", SERVER, when], env=environment, capture_output=True, text=True)
    if done.returncode == 77:
        pytest.skip("needs Linux 6.3")
    assert done.returncode == 0, done.stderr

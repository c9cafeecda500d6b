"""torch's `aot_compile`."""

import pytest
import torch
import torch.nn.functional as F

from tests.engines.harness import needs_kernels
from tests.pytorch.capture.support import aten_calls, noise

pytestmark = needs_kernels
pytest.importorskip("torch._dynamo.aot_compile_types")


def layer(x, weight):
    return F.interpolate(F.conv2d(x, weight).relu(), scale_factor=2, mode="bilinear")


@pytest.mark.parametrize(("dynamic", "train"), [(False, False), (True, True)])
def test_a_function_is_stored_and_loaded(tmp_path, dynamic, train):
    x, weight, path = noise(2, 3, 8, 9), noise(4, 3, 1, 1).requires_grad_(train), str(tmp_path / "layer.bin")
    compiled = torch.compile(layer, fullgraph=True, dynamic=dynamic, backend="stridewise", options={"fallback": False})
    made = compiled.aot_compile(((x, weight), {}))
    made.save_compiled_function(path)
    torch.compiler.reset()
    with open(path, "rb") as file:
        loaded = torch.compiler.load_compiled_function(file)
    x = noise(5, 3, 7, 6) if dynamic else x
    for run in (made, loaded):
        actual, expected = run(x, weight), layer(x, weight)
        torch.testing.assert_close(actual, expected)
        assert "convolution" not in aten_calls(run, x, weight)
        if train:
            gradients = [torch.autograd.grad(y.mean(), weight) for y in (actual, expected)]
            torch.testing.assert_close(*gradients)

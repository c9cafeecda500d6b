"""Layers whose weights have decayed to subnormal numbers."""

import numpy as np
import pytest
import torch
from torch import nn

import stridewise as sw
from tests.engines.harness import needs_kernels
from tests.saved.harness import assert_close, eager, noise, seeded

pytestmark = needs_kernels


@pytest.mark.parametrize(("decayed", "is_changed"), [(8, True), (0, False), (16, False)], ids=["half", "none", "all"])
def test_they_keep_their_values_and_infinities(decayed, is_changed, tmp_path):
    layer, x, path = seeded(lambda: nn.Conv2d(16, 24, 1)), noise(1, 16, 5, 5), tmp_path / "layer.stridewise"
    with torch.no_grad():
        layer.weight[:, :decayed] *= 1e-39
        layer.weight[3, 5] = 0
    x[0, 2], x[0, :, 0, 0], x[0, 5, 1, 1], x[0, 1, 2, 2] = 1e-41, 0, np.inf, np.nan
    sw.export(layer, (x,), path)
    y = sw.load(path)(x)
    assert_close(y, eager(layer, x), tolerance=1e-6)
    assert np.array_equal(y[0, :, 0, 0], layer.bias.detach())
    assert ("flush subnormals" in str(sw.explain(path))) == is_changed

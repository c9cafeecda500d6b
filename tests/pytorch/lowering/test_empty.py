"""Products of tensors without elements, whose reshapes say nothing about their rows."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.engines.harness import needs_kernels
from tests.pytorch.lowering.calls import compiled, normal
from tests.saved.harness import saved

pytestmark = needs_kernels

CASES = {
    "vector": (lambda x, w: x.repeat(1, 2) @ w, (6, 0), (0,)),
    "dot": (lambda x, w: x.repeat(2) @ w, (0,), (0,)),
    "batch": (lambda x, w: x.repeat(1, 1, 2) @ w.repeat(3, 1) + 1, (2, 3, 0), (0, 4)),
    "batches": (lambda x, w: x.repeat(1, 1, 2) @ w.repeat(1, 3, 1), (2, 3, 0), (2, 0, 4)),
    "einsum": (lambda x, w: torch.einsum("ij,kj->ik", x.repeat(1, 2), w), (6, 0), (3, 0)),
    "bias": (lambda x, w, b: F.linear(x.repeat(2, 3), w, b).relu(), (3, 0), (4, 0), (4,)),
    "other_rows": (lambda x, w, b: F.linear(x.reshape(5, 0), w, b), (2, 3, 0), (4, 0), (4,)),
    "no_columns": (lambda x, w: -F.linear(x, w).reshape(2, 7, 0), (6, 3), (0, 3)),
    "no_columns_permuted": (lambda x, w: -F.linear(x, w).transpose(0, 1).reshape(7, 0), (2, 3, 4), (0, 4)),
    "no_rows": (lambda x, w: x.repeat(2, 1) @ w, (0, 4), (4, 3)),
    "scores": (
        lambda q, k, v: (q.reshape(2, 3, 0) @ k.repeat(1, 2, 1)).softmax(-1) @ v,
        (5, 3, 0),
        (2, 0, 4),
        (2, 4, 5),
    ),
    "no_keys": (lambda q, k, v: (q @ k).softmax(-1) @ v.repeat(1, 2, 1), (2, 3, 4), (2, 4, 0), (2, 0, 5)),
    "no_images": (lambda x, w: F.conv2d(x.repeat(2, 1, 1, 1), w).relu(), (0, 3, 5, 5), (4, 3, 3, 3)),
    "no_channels": (lambda x, w: F.conv2d(x.repeat(1, 2, 1, 1), w), (2, 0, 5, 5), (4, 0, 3, 3)),
    "transposed": (lambda x, w: F.conv_transpose2d(x.repeat(2, 1, 1, 1), w), (0, 3, 4, 4), (3, 2, 3, 3)),
}


@pytest.mark.parametrize("name", CASES)
def test_compiled_and_saved(name, tmp_path):
    function, *shapes = CASES[name]
    inputs = tuple(normal(*shape) for shape in shapes)
    expected = function(*inputs)
    torch.testing.assert_close(compiled(function, *inputs)[0], expected, check_stride=True)
    got = saved(tmp_path, function, inputs)(*(x.numpy() for x in inputs))
    np.testing.assert_allclose(got, expected.numpy(), atol=1e-6, strict=True)

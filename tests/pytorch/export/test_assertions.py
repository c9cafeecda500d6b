"""What eager refuses for its values, a saved model refuses."""

import subprocess

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import stridewise as sw
from tests.engines.harness import needs_kernels
from tests.saved.harness import assert_close, build_c, eager, noise, saved

pytestmark = needs_kernels
LOGITS = torch.tensor(noise(2, 5))


def asserted(x):
    torch._assert_async((x < 5).all(), "too large")
    return x * 2


def not_zero(x):
    torch._assert_async(x.sum() - 8)
    return x * 2


def checked(x):
    torch._check(x[0].item() * 2 + x[1].item() < 9)
    return x * 2


def all_checked(x):
    torch._check_tensor_all(x < 5)
    return x * 2


CASES = {
    "smaller than num_classes": lambda x: F.one_hot(x, 5),
    "too large": asserted,
    "nonzero": not_zero,
    "Runtime assertion": checked,
    "Runtime assertion failed": all_checked,
    "out of bounds": lambda x: F.cross_entropy(LOGITS, x),
    "input should be between 0 and 1": lambda x: F.binary_cross_entropy(x / 5, LOGITS[:, 0].sigmoid()),
}


@pytest.mark.parametrize("message", CASES)
def test_an_assertion_raises_and_leaves_the_model_usable(tmp_path, message):
    function, good, bad = CASES[message], np.array([1, 2]), np.array([7, 1])
    model = saved(tmp_path, function, (good,))
    with pytest.raises((RuntimeError, IndexError)):
        eager(function, bad)
    with pytest.raises(sw.Error, match=message):
        model(bad)
    assert_close(model(good), eager(function, good))


def test_an_assertion_holds_in_every_piece_and_in_c(tmp_path):
    model = saved(tmp_path, lambda x: F.one_hot(x, 5), (np.array([1]),), batch_sizes=[2], c_name="net")
    np.testing.assert_array_equal(model(np.arange(5)), np.eye(5))
    with pytest.raises(RuntimeError, match="non-negative"):
        model(np.array([0, 1, 2, 3, -1]))
    done = subprocess.run([*build_c(tmp_path), model.path, "1"], input=np.array([5]).tobytes(), capture_output=True)
    assert done.returncode == 1
    assert b"an assertion of the model does not hold" in done.stderr


def test_a_model_that_cannot_be_captured_prints_no_graph(tmp_path, capfd):
    with pytest.raises(sw.Error, match="cannot capture"):
        saved(tmp_path, lambda x: x if x.sum() > 0 else -x, (noise(2),))
    assert "def forward" not in capfd.readouterr().err

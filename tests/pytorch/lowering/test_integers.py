"""Integer division at its edges. The database has the ordinary cases."""

import numpy as np
import pytest
import torch

import stridewise as sw
from stridewise.engines.aten import reference
from stridewise.errors import DivisionError
from stridewise.ir.ops.integers import Divisor
from tests.engines.harness import needs_kernels
from tests.pytorch.lowering.calls import compiled
from tests.saved.harness import saved

pytestmark = needs_kernels


def divisions(a, b):
    return a // b, torch.div(a, b, rounding_mode="trunc"), a % b, torch.fmod(a, b)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int8])
def test_the_least_integer_over_minus_one_wraps(dtype):
    least = torch.iinfo(dtype).min
    a = torch.full((19,), least, dtype=dtype)
    results = compiled(lambda a, b: (divisions(a, b), divisions(a, -1)), a, torch.full_like(a, -1))
    assert [y.unique().item() for y in results] == [least, least, 0, 0] * 2


def test_a_zero_is_found_wherever_it_lies():
    divide = torch.compile(lambda a, b: a // b, backend="stridewise")
    a = torch.full((3, 5001), 7, dtype=torch.int16)
    for place in ((0, 0), (1, 2500), (2, 5000)):
        b = torch.full_like(a, -2)
        assert divide(a, b).unique().item() == -4
        b[place] = 0
        with pytest.raises(DivisionError, match="ZeroDivisionError"):
            divide(a, b)


def test_a_zero_in_a_buffer_is_found():
    module = torch.nn.Module()
    module.register_buffer("steps", torch.tensor([2, 3]))
    divide = torch.compile(lambda a: a % (module.steps - 1), backend="stridewise")
    assert divide(torch.tensor([5, 5])).tolist() == [0, 1]
    module.steps[0] = 1
    for _ in range(2):
        with pytest.raises(DivisionError):
            divide(torch.tensor([5, 5]))


def test_a_small_divisor_survives_tuning():
    a, b = torch.arange(200, dtype=torch.uint8), torch.full((200,), 7, dtype=torch.uint8)
    assert torch.equal(sw.compile(lambda a, b: a % b, sw.Policy(tune=True))(a, b), a % b)


def test_a_saved_model_divides_exactly_and_raises(tmp_path):
    def function(a, b):
        return torch.stack([*divisions(a, b), a & b, a ^ 5, ~a | b, a << 3, a >> b])

    a, b = torch.tensor([2**62 + 1, -(2**53) - 1, 7, -7]), torch.tensor([3, 2, -2, 2**60])
    model = saved(tmp_path, function, (a, b))
    np.testing.assert_array_equal(model(a.numpy(), b.numpy()), function(a, b))
    with pytest.raises(ZeroDivisionError):
        model(a.numpy(), np.array([1, 1, 0, 1]))


@pytest.mark.parametrize("dtype", [torch.int64, torch.bfloat16])
def test_an_operator_without_a_reference_in_aten_is_evaluated(dtype):
    x = torch.arange(1, 7, dtype=dtype).view(2, 3).t()
    (y,) = reference(Divisor(), x)
    assert y.dtype is dtype and torch.equal(y, x)

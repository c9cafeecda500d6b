"""`fused_conv` against its formula in float64."""

import math

import pytest
import torch
import torch.nn.functional as F

import stridewise as sw
from stridewise.codegen import compile_count
from stridewise.errors import ArgumentError, DTypeError, ShapeError
from stridewise.ir.formula import ACTIVATIONS
from tests.engines.harness import TOLERANCE, make, needs_kernels

pytestmark = needs_kernels
fused_conv = sw.functional.fused_conv


@pytest.fixture(autouse=True)
def _on_our_kernels():
    with sw.use(sw.Policy(fallback=False)):
        yield


def operands(rank, dtype, bias_dtype=None, last=False):
    return (
        make(2, 4, *[5] * rank, dtype=dtype, last=last),
        make(6, 4, *[3] * rank, dtype=dtype),
        make(6, dtype=bias_dtype or dtype),
        make(2, 6, *[5] * rank, dtype=dtype),
    )


def formula(x, w, bias, side, conv_scale, side_scale, activation):
    rank = x.ndim - 2
    scale, bias = (torch.as_tensor(v, dtype=torch.float64).view(-1, *[1] * rank) for v in (conv_scale, bias))
    z = scale * getattr(F, f"conv{rank}d")(x.double(), w.double(), padding=1) + side_scale * side.double() + bias
    return getattr(F, activation)(z) if activation else z


@pytest.mark.parametrize(
    ("rank", "dtype", "bias_dtype", "activation"),
    [(2, torch.float32, None, activation) for activation in (None, *ACTIVATIONS)]
    + [(1, torch.float64, None, "gelu"), (3, torch.float16, None, "silu"), (2, torch.bfloat16, torch.float32, "relu")],
)
def test_floats(rank, dtype, bias_dtype, activation):
    args = (*operands(rank, dtype, bias_dtype, last=True), 0.3, -1.5, activation)
    y, expected = fused_conv(*args, padding=1), formula(*args)
    assert (y.dtype, y.stride()) == (dtype, getattr(F, f"conv{rank}d")(*args[:2], padding=1).stride())
    assert (y.double() - expected).norm() <= TOLERANCE[dtype] * expected.norm()


@pytest.mark.parametrize("dtype", [torch.int8, torch.float32])
def test_int8_is_exact(dtype):
    x, w, _, side = operands(2, torch.int8)
    args = (x, w, torch.arange(6.0) - 2.5, side.to(dtype), 2.0 ** -torch.arange(5.0, 11.0), 0.5, None)
    expected = formula(*args)
    assert expected.abs().max() > 128
    expected = expected.round().clamp(-128, 127) if dtype is torch.int8 else expected
    assert torch.equal(fused_conv(*args, padding=1, out_dtype=dtype), expected.to(dtype))


def test_int8_rounds_half_to_even_and_pads_unevenly():
    x, w = torch.tensor([[-5, -3, -1, 1, 3, 5]], dtype=torch.int8), torch.tensor([[[1, 0]]], dtype=torch.int8)
    assert fused_conv(x, w, conv_scale=0.5, padding="same").tolist() == [[-2, -2, 0, 0, 2, 2]]


@pytest.mark.parametrize("zero", [0, torch.tensor(0.0)])
def test_a_side_scale_of_zero_hides_the_side_input(zero):
    x, w, bias, side = operands(2, torch.float32)
    y = fused_conv(x, w, bias, side.fill_(math.nan), side_scale=zero, padding=1)
    torch.testing.assert_close(y, F.conv2d(x, w, bias, padding=1), rtol=1e-4, atol=1e-4)


def test_new_scales_need_no_new_kernel():
    args = operands(2, torch.float32)
    fused_conv(*args, 0.1, 0.2, padding=1)
    before = compile_count()
    torch.testing.assert_close(fused_conv(*args, 0.7, 3, padding=1), formula(*args, 0.7, 3, None).float())
    assert compile_count() == before


@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
def test_gradients(activation):
    given = (*operands(1, torch.float64), make(6, dtype=torch.float64, seed=1), torch.tensor(0.7, dtype=torch.float64))
    args = [x.clone().requires_grad_() for x in given]
    y, expected = fused_conv(*args, activation, padding=1), formula(*args, activation)
    torch.testing.assert_close(*(torch.autograd.grad(result.sin().sum(), args) for result in (y, expected)))


def test_second_derivatives():
    args = [x.clone().requires_grad_() for x in operands(1, torch.float64)]
    assert torch.autograd.gradgradcheck(lambda *a: fused_conv(*a, 0.2, 2, "silu", padding=1), args, fast_mode=True)


def test_inside_a_compiled_function():
    def block(*args):
        return fused_conv(*args, 0.3, 2.0, "relu", padding=1)

    args = operands(2, torch.float32)
    torch.testing.assert_close(sw.compile(block, sw.Policy(fallback=False), fullgraph=True)(*args), block(*args))


@pytest.mark.parametrize(
    ("error", "options"),
    [
        (ArgumentError, {"activation": "swish"}),
        (ShapeError, {"side_input": torch.zeros(2, 6, 1, 1)}),
        (DTypeError, {"side_input": torch.zeros(2, 6, 3, 3).double()}),
        (ShapeError, {"conv_scale": torch.ones(5)}),
        (ShapeError, {"bias": torch.ones(1)}),
        (DTypeError, {"bias": torch.ones(6).half()}),
        (DTypeError, {"out_dtype": torch.int8}),
    ],
)
def test_errors_name_the_argument(error, options):
    with pytest.raises(error, match=next(iter(options))):
        fused_conv(*operands(2, torch.float32)[:2], **options)

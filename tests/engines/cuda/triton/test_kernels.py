"""Triton's kernels at the edges of their tiles, in the interpreter, and what they compile to for sm_90."""

import math
import re

import pytest
import torch

from stridewise.engines import aten
from stridewise.engines.cuda.triton import builder
from stridewise.engines.dtypes import FROM_TORCH
from stridewise.ir.formula import PRIMITIVES, Formula
from stridewise.ir.ops import (
    Adaptive,
    AvgPool,
    AvgPoolGrad,
    ConvDgrad,
    ConvWgrad,
    Count,
    Linear,
    MaxPool,
    MaxPoolGrad,
    Normalize,
    Pointwise,
    Reduce,
    ResampleGrad,
    Upsample,
    Window,
)
from stridewise.ir.types import DType
from tests.engines import harness
from tests.engines.cuda.support import compile_for_hopper, conv, fused
from tests.engines.harness import check, make

pytestmark = pytest.mark.usefixtures("interpreter")
F32 = DType.float32


def formula(function, arity, dtype=F32):
    traced = Formula.trace(function, arity)
    return Pointwise(traced, (dtype,) * len(traced.results), dtype.accumulator)


def run(op, inputs, engine):
    problem = harness.problem_of(op, inputs)
    return harness.run(problem, harness.offers(problem, engine)[0], inputs)


_ARITY = dict.fromkeys(("add", "sub", "mul", "div", "maximum", "minimum", "copysign", "fmod", "pow"), 2)
_ARITY |= dict.fromkeys(("lt", "le", "gt", "ge", "eq", "ne", "logical_and", "logical_or"), 2) | {"fma": 3, "where": 3}
_SIZES = [0.0, 1e-20, 1e-4, 0.24, 0.26, 0.5, 1, 1.5, 2, 2.5, 3, 7.25, 30, 1e7 + 1, math.inf]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_every_primitive_agrees_with_torch_on_special_values(dtype, interpreter):
    values = torch.tensor([*_SIZES, *(-size for size in _SIZES), math.nan], dtype=dtype)
    names = [name for name in PRIMITIVES if not re.match("to_u?int", name)]  # an infinite integer is undefined
    op = formula(lambda a, b: [getattr(a, n)(*[b, a][: _ARITY.get(n, 1) - 1]) for n in names], 2, FROM_TORCH[dtype])
    inputs = [values[:, None], values]
    for name, actual, wanted in zip(names, run(op, inputs, "triton."), aten.reference(op, *inputs), strict=True):
        slack = 8 * torch.finfo(dtype).eps * (64 if name == "pow" and dtype is torch.float64 else 1)  # |y log x| ulps
        floor = slack if name == "normal_cdf" else torch.finfo(dtype).tiny
        torch.testing.assert_close(actual, wanted, rtol=slack, atol=floor, equal_nan=True, msg=f"{name}: {{}}".format)
        if name in ("neg", "round", "trunc", "copysign", "tanh"):
            assert torch.equal(actual.signbit() | actual.isnan(), wanted.signbit() | wanted.isnan()), name
    compile_for_hopper(_built(op, [values[:2], values[:2]], "triton.", interpreter))


def test_bfloat16_rounds_to_even_and_overflows_as_torch_does():
    x = torch.cat([make(2000), torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 3.4e38, -3.4e38, math.inf, math.nan, 1e-40])])
    check(Pointwise.copy(F32, DType.bfloat16), [x], "triton.", exact=True)


@pytest.mark.parametrize("shape", [(), (1,), (1023,), (1025,), (3, 31, 5, 7), (2, 96, 3, 4), (2, 130, 1, 9)])
@pytest.mark.parametrize("last", [False, True])
def test_pointwise_broadcasts_and_transposes(shape, last):
    vector = make(*shape[1:2], *[1] * (len(shape) - 2))
    op = formula(lambda a, b, c: (a * b + c, (a - c).relu()), 3)
    check(op, [make(*shape), vector, make(*shape, last=True, seed=1)], "triton.", last=last)


@pytest.mark.parametrize(
    ("x", "w", "settings"),
    [
        ((1, 32, 3, 9), (32, 1, 7, 7), {"padding": 3}),
        ((2, 19, 6, 16), (19, 1, 3, 3), {"stride": 2, "padding": (0, 1)}),
        ((2, 5, 23), (15, 1, 4), {"dilation": 2}),
        ((1, 8, 3, 4, 5), (8, 1, 2, 3, 3), {}),
        ((3, 4, 1, 1), (4, 1, 3, 3), {}),
    ],
)
@pytest.mark.parametrize("last", [False, True])
def test_depthwise_with_bias_and_epilogue(x, w, settings, last):
    op = conv(len(x) - 2, groups=x[1], **settings)
    inputs = [make(*x, last=last), make(*w), make(w[0])]
    side = make(x[0], w[0], *op.output_size(x[2:], w[2:]), last=last, seed=1)
    check(fused(op, lambda y, z: (y + z).relu6(), 1, arity=3), [*inputs, side], "triton.depthwise", last=last)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_general_products(dtype, interpreter):
    x, w, dy = make(2, 4, 5, 6, dtype=dtype), make(6, 2, 2, 3, dtype=dtype), make(2, 6, 3, 2, dtype=dtype, last=True)
    settings = {"stride": 2, "padding": (2, 0), "dilation": 2, "groups": 2}
    check(conv(**settings), [x, w, make(6, dtype=dtype)], "triton.general")
    check(conv(**settings, kind=ConvDgrad, size=(5, 6)), [dy, w, make(4, dtype=dtype)], "triton.general", last=False)
    check(conv(**settings, kind=ConvWgrad, taps=(2, 3)), [x, dy], "triton.general")
    check(Linear(), [x, make(6, 33, dtype=dtype).t(), make(33, dtype=dtype)], "triton.general")
    for source in interpreter if dtype is torch.bfloat16 else ():
        compile_for_hopper(source)


@pytest.mark.parametrize("how", ["sum", "mean", "max", "min"])
@pytest.mark.parametrize(("shape", "dims"), [((17001,), (0,)), ((3, 70, 9, 11), (0, 2, 3)), ((5, 3, 7), (1,))])
def test_reductions_split_and_whole(how, shape, dims):
    op = Reduce(how, dims, formula(lambda a: (a + 1, a * a), 1))
    check(op, [make(*shape, last=True)], "triton.reduce")


@pytest.mark.parametrize("shape", [(11, 96), (2, 3, 1), (2, 4096), (2, 4097)])
def test_layer_norm_with_affine_and_statistics(shape):
    op = fused(Normalize(1e-5, statistics=True), lambda y, w, b: y.fma(w, b), 2, arity=1)
    check(op, [make(*shape), make(shape[-1]), make(shape[-1], seed=1)], "triton.layer_norm", last=False)


def test_a_large_global_average_is_a_reduction():
    op = fused(AvgPool((Adaptive(1),) * 2), lambda y: y.sigmoid(), 0, arity=1)
    check(op, [make(2, 40, 23, 24, last=True)], "triton.pool", pick=lambda offered: offered[:2])


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("axis", [Window(3, 2, 1, ceil_mode=True), Window(2, 3), Adaptive(3), Adaptive(9)], ids=str)
@pytest.mark.parametrize("last", [False, True])
def test_pooling_gradients(rank, axis, last, interpreter):
    x = make(2, 3, *(7, 5, 6)[:rank], last=last)
    y, indices = aten.reference(MaxPool((axis,) * rank, indices=True), x)
    dy = make(*y.shape, last=last, seed=1)
    check(AvgPoolGrad(AvgPool((axis,) * rank), x.shape[2:]), [dy], "triton.", last=last)
    op = MaxPoolGrad(MaxPool((axis,) * rank, indices=True), x.shape[2:])
    torch.testing.assert_close(run(op, [dy, indices], "triton.")[0], aten.reference(op, dy, indices)[0])
    for source in interpreter if last and axis == Adaptive(9) else ():
        compile_for_hopper(source)


def test_the_gradient_of_upsampling():
    check(ResampleGrad(Upsample("linear", (7, 9), False, (None, None)), (4, 5)), [make(2, 3, 7, 9)], "triton.")


def test_count(interpreter):
    (y,) = run(Count(1500), [torch.tensor(2**40)], "triton.")
    assert torch.equal(y, torch.arange(1500) + 2**40)
    compile_for_hopper(*interpreter)


def test_positions_in_huge_tensors_are_counted_in_64_bits(interpreter, monkeypatch):
    monkeypatch.setattr(builder, "_NARROW", 0)
    x = make(2, 8, 6, 7, last=True)
    check(MaxPool((Window(4, 2, 1),) * 2, indices=True), [x], "triton.")
    check(conv(groups=8), [x, make(8, 1, 3, 3)], "triton.depthwise", pick=lambda offered: offered[1:2])
    check(Reduce("sum", (0, 2), Pointwise.copy(F32)), [x], "triton.")
    for source in interpreter:
        assert "int32" not in source.text
        compile_for_hopper(source)


def _built(op, inputs, engine, interpreter, **options):
    """The source of the last kernel of the engine's best candidate."""
    interpreter.clear()
    min(harness.offers(harness.problem_of(op, inputs, **options), engine), key=lambda c: c.cost).build()
    return list(interpreter)[-1]


@pytest.mark.parametrize("channels", [96, 384])
def test_the_hot_kernels_move_whole_vectors_and_use_no_shared_memory(channels, interpreter):
    x, vector = make(4, channels, 14, 14, dtype=torch.float16, last=True), make(channels, dtype=torch.float16)
    for op, inputs, engine in (
        (conv(padding=3, groups=channels), [x, make(channels, 1, 7, 7, dtype=x.dtype), vector], "triton.depthwise"),
        (formula(lambda y, s, z: (y * s + z).gelu(), 3, DType.float16), [x, vector[:, None, None], x], "triton."),
        (MaxPool((Window(3, 2, 1),) * 2), [x], "triton."),
    ):
        ptx = compile_for_hopper(_built(op, inputs, engine, interpreter))
        assert set(re.findall(r"\b(?:ld|st)\.(?:global|shared|local)\S*", ptx)) == {
            "ld.global.v4.b32",
            "st.global.v4.b32",
        }


def test_a_misaligned_pointer_gets_a_kernel_without_vector_loads(interpreter):
    source = _built(formula(lambda x: x + 1, 1), [make(4096)], "triton.", interpreter)
    assert "ld.global.v4" in compile_for_hopper(source)
    assert "ld.global.v" not in compile_for_hopper(source, misaligned=(0,))


def test_another_batch_size_needs_no_other_kernel(interpreter):
    op = MaxPool((Window(3, 2, 1),) * 2)
    assert len({_built(op, [make(batch, 64, 16, 16, last=True)], "triton.", interpreter) for batch in (2, 3, 8)}) == 1

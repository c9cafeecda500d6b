"""Each pooling kernel against the float64 reference, between guard zones."""

import math

import pytest
import torch

from stridewise.ir.formula import Formula
from stridewise.ir.ops import Adaptive, AvgPool, Fused, MaxPool, Pointwise, Window
from stridewise.ir.types import DType
from tests.engines.harness import check, make, needs_kernels, offers, problem_of, run

pytestmark = needs_kernels
W, A = Window, Adaptive

# The kernel, the input's shape, whether it is channels last, and the windows. They reach that kernel on any target.
CASES = {
    "channels, whole and part vectors": (
        "DirectPool",
        (2, 147, 7, 9),
        True,
        (W(3, 2, 1, 1, True), W(2, 2, 0, 1, True)),
    ),
    "channels, unrolled": ("DirectPool", (1, 16, 4, 6, 6), True, (W(2, 2),) * 3),
    "channels, adaptive and enlarging": ("DirectPool", (2, 24, 11, 3), True, (A(4), A(7))),
    "wide windows": ("DirectPool", (2, 3, 5, 700), False, (W(2, 2, 1, 1, True), W(301, 150, 17, 1, True))),
    "global": ("DirectPool", (3, 5, 7, 7), False, (A(1), A(1))),
    "rows, by taps": ("RowPool", (2, 3, 9, 76), False, (W(3, 2, 1, 1, True),) * 2),
    "rows, overlapping": ("RowPool", (1, 2, 5, 6, 21), False, (W(2, 1), W(5, 1, 2), W(5, 1, 2))),
    "rows, cut into blocks": ("RowPool", (1, 2, 9001), False, (W(4, 3, 2),)),
    "rows, by windows": ("RowPool", (2, 3, 11, 131), False, (W(5, 5), W(11, 6, 3))),
    "rows, adaptive": ("RowPool", (1, 3, 10, 4500), False, (A(3), A(1301))),
    "rows, narrow": ("RowPool", (2, 3, 5, 3), False, (W(2, 1), W(2, 2))),
    "three channels, by taps": ("RowPool", (2, 3, 9, 41), True, (W(3, 2, 1), W(3, 3, 1))),
    "three channels, adaptive": ("RowPool", (1, 3, 9, 50), True, (A(4), A(9))),
    "two channels, by windows": ("RowPool", (2, 2, 203), True, (W(13, 7, 2),)),
    "small planes": ("PlanePool", (3, 91, 7, 7), False, (A(3), A(3))),
    "small planes, padded": ("PlanePool", (1, 259, 3, 4, 5), False, (W(2, 1, 1), W(3, 2, 1), W(3, 2, 1))),
}


def kernels(op, x):
    (candidate,) = offers(problem_of(op, [x]), "cpu.pool")
    return {type(launch.kernel).__name__ for launch in candidate.procedure.run}


@pytest.mark.parametrize("case", CASES)
def test_average(case):
    kernel, shape, last, axes = CASES[case]
    x = make(*shape, last=last)
    assert kernel in kernels(AvgPool(axes), x)
    check(AvgPool(axes), [x], last=last)
    if isinstance(axes[0], Window):
        check(AvgPool(axes, count_include_pad=False), [x], last=last)
        check(AvgPool(axes, divisor=-3), [x], last=last)


@pytest.mark.parametrize("indices", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_maximum_with_ties_nan_and_infinities(case, indices):
    _, shape, last, axes = CASES[case]
    x = make(*shape, last=last).round_()
    check(MaxPool(axes, indices), [x], exact=True, last=last)
    x[x == 1], x[x == 2], x[x < 1] = -math.inf, math.nan, -math.inf
    check(MaxPool(axes, indices), [x], exact=True, last=last)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("case", ["channels, unrolled", "wide windows", "rows, by windows", "small planes"])
def test_other_dtypes(case, dtype):
    _, shape, last, axes = CASES[case]
    x = make(*shape, last=last, dtype=dtype)
    check(AvgPool(axes), [x], last=last)
    check(MaxPool(axes, indices=True), [x], exact=True, last=last)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("stride", [2, 5])
def test_dilation(stride, last):
    check(
        MaxPool((W(2, 1, 1, 3, True), W(3, stride, 1, 2, True)), True),
        [make(2, 16, 8, 47, last=last)],
        exact=True,
        last=last,
    )


@pytest.mark.parametrize("last", [False, True])
def test_gaps_in_the_input_and_the_other_format_for_the_result(last):
    x = make(2, 6, 9, 40, last=last)[:, :5, 1:, ::2]
    check(MaxPool((W(2, 2), W(3, 2, 1)), indices=True), [x], exact=True, last=not last)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("operand", [(16, 1, 1), (2, 16, 3, 10)])
def test_epilogue(operand, last):
    epilogue = Pointwise(Formula.trace(lambda y, z: (y + z).relu(), 2), (DType.float32,), DType.float32)
    check(Fused(AvgPool((W(2, 2),) * 2), 1, epilogue), [make(2, 16, 6, 20, last=last), make(*operand)], last=last)


@pytest.mark.parametrize("last", [False, True])
def test_no_staging_copy(last):
    for channels in (3, 64):
        op, inputs = MaxPool((W(3, 2, 1),) * 2, True), [make(2, channels, 40, 40, last=last)]
        (candidate,) = offers(problem_of(op, inputs, last=last), "cpu.pool")
        assert len(candidate.procedure.run) == 1 and not candidate.procedure.temps
        check(op, inputs, "cpu.pool", exact=True, last=last)


@pytest.mark.parametrize(
    ("shape", "last", "axes"),
    [
        ((1, 1, 3_000_000), False, (A(1),)),
        ((1, 1, 3_000_000), False, (W(2_000_000, 500_000),)),
        ((1, 1, 300_000, 4), False, (W(300_000, 1), W(2, 2))),
        ((1, 16, 200_001), True, (A(2),)),
    ],
)
def test_huge_windows_keep_their_digits(shape, last, axes):
    x = make(*shape, last=last).fill_(0.1)
    problem = problem_of(AvgPool(axes), [x], last=last)
    (y,) = run(problem, *offers(problem, "cpu.pool"), [x])
    torch.testing.assert_close(y, torch.full_like(y, 0.1), rtol=3e-6, atol=0)

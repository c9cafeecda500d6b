"""One row times constant weights, of which it reads only those that meet an input other than zero."""

import math

import pytest
import torch

from stridewise.ir.ops import Linear
from tests.engines.cpu.conv.test_convolution import conv, fused, schedule  # noqa: F401 (a fixture)
from tests.engines.harness import check, make, needs_kernels, offers, problem_of, run

pytestmark = needs_kernels


def result(x, w, threads=2):
    problem = problem_of(Linear(), [x, w], last=False, constant=(1,), threads=threads)
    return run(problem, offers(problem, "cpu.matvec")[0], [x, w])[0]


@pytest.mark.usefixtures("schedule")
@pytest.mark.parametrize(("inputs", "outputs"), [(7, 1201), (131, 67), (3001, 3), (4200, 32)])
def test_rows_and_columns_around_the_streams_and_the_panels(inputs, outputs):
    op = fused(conv(), 3, lambda y, side: y.silu() + side, 1)
    for x in (make(1, inputs, 1, 1), make(1, inputs, 1, 1).relu_()):
        given = [x, make(outputs, inputs, 1, 1), make(outputs), make(1, outputs, 1, 1)]
        check(op, given, "cpu.matvec", constant=(1, 2))


def test_a_row_that_is_a_column_of_something_else():
    check(Linear(), [make(100, 3)[:, 1], make(100, 90).T], "cpu.matvec", last=False, constant=(1,))


def test_zeros_give_zeros_and_still_meet_weights_that_are_not_finite():
    x, w = make(1, 100).relu_(), make(90, 100)
    assert not result(x * 0, w).any()
    x[0, 5], x[0, 6], w[70, 5], w[3, 6] = 0, 2, math.inf, -math.inf
    torch.testing.assert_close(result(x, w), (x * w).sum(1)[None], equal_nan=True, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("special", [math.nan, math.inf])
def test_an_input_that_is_not_finite_counts(special):
    x, w = make(1, 100).relu_(), make(90, 100)
    x[0, 99] = special
    torch.testing.assert_close(result(x, w), (x * w).sum(1)[None], equal_nan=True)


def test_a_long_sum_of_one_sign_does_not_drift():
    y = result(torch.full((1, 200_000), 0.1), torch.ones(2, 200_000))
    torch.testing.assert_close(y, torch.full((1, 2), 20_000.0), rtol=1e-6, atol=0)


def test_it_is_chosen_for_a_classifier_of_one_sample(every_target):
    for rows, engine in ((1, "cpu.matvec"), (2, "cpu.direct")):
        problem = problem_of(Linear(), [make(rows, 512), make(1000, 512)], last=False, constant=(1,))
        assert min(offers(problem), key=lambda c: (c.general, c.cost)).engine == engine

"""The softmax of long rows, and where it is used."""

import math

import pytest
import torch

from stridewise.codegen import TARGETS
from stridewise.ir.ops.reduce import Softmax
from tests.engines.harness import check, make, needs_kernels
from tests.engines.open_sizes import Input, check_open
from tests.ir.passes.unread.plans import Plan

pytestmark = needs_kernels


@pytest.mark.parametrize("columns", [1, 7, 32, 33, 64, 1057, 20011])
def test_any_length_of_row(columns):
    check(Softmax(), [make(3, 5, columns) * 9 + 100], last=False)


def test_open_sizes():
    describe = lambda rows, columns: (Softmax(), [Input((rows, columns))])  # noqa: E731
    check_open(describe, (20, 640), [(0, 1, 50), (0, 1, 5, 31, 32, 2000)], last=False)


def test_nan_and_infinity_land_where_eager_puts_them():
    x = make(6, 300)
    x[0, 0], x[1, 299], x[2, 7], x[3], x[4, 1:] = math.nan, math.nan, math.inf, -math.inf, -math.inf
    Plan(lambda x: x.softmax(-1) * 2, [], [x]).check(x, tolerance=1e-6)


def test_rows_that_are_not_contiguous():
    x = make(2, 200, 9)
    Plan(lambda x: x.mT.softmax(-1).mT, [], [x]).check(x, tolerance=1e-6)


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_only_long_last_dimensions_are_one_step(target):
    def steps(dim):
        return [problem.anchor.kind for problem in Plan(lambda x: x.softmax(dim), [], [x], target).problems]

    x = make(300, 300)
    assert steps(1) == ["softmax"] and steps(0) == ["reduce", "reduce", "pointwise"]


def test_without_its_engine_it_runs_in_parts():
    x = torch.ones(2, 300)
    plan = Plan(lambda x: x.softmax(-1), [], [x], exclude_engines=("cpu.softmax",), fallback=True)
    plan.check(x)
    assert len(plan.results("reduce")) == 2

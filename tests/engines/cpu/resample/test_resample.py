"""Upsampling, edge padding and regrouping against the float64 reference, between guard zones."""

import math

import numpy as np
import pytest
import torch

from stridewise.engines import aten
from stridewise.engines.taps import resampling_taps
from stridewise.ir.formula import Formula
from stridewise.ir.ops import EdgePad, Fused, Pointwise, Regroup, Upsample
from stridewise.ir.types import DType
from tests.engines.harness import check, make, needs_kernels, offers, problem_of, run

pytestmark = needs_kernels
formats = pytest.mark.parametrize("last", [False, True])


@formats
@pytest.mark.parametrize(
    ("space", "op"),
    [
        ((9000,), Upsample("linear", (40001,), False, (None,))),
        ((7, 9), Upsample("linear", (3, 20), True, (None, None))),
        ((3, 4, 5), Upsample("linear", (5, 4, 8), False, (1.7, None, 1.7))),
        ((6, 11), Upsample("cubic", (13, 5), False, (None, None))),
        ((5, 19), Upsample("nearest", (10, 57), False, (2.0, 3.0))),
        ((2, 3, 7), Upsample("nearest-exact", (5, 2, 3), False, (None,) * 3)),
    ],
)
def test_upsampling(space, op, last):
    check(op, [make(2, 3 if len(space) == 1 else 37, *space, last=last)], last=last)


@formats
@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
@pytest.mark.parametrize("padding", [((3, 20),), ((2, 0), (-4, 5)), ((1, 2), (0, -1), (1, 1))])
def test_padding(padding, mode, last):
    check(EdgePad(mode, padding), [make(2, 5, *(3, 4, 45)[-len(padding) :], last=last)], exact=True, last=last)


@formats
@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_other_dtypes_and_gaps(dtype, last):
    x = make(1, 5, 6, 40, dtype=dtype, last=last)[..., ::2]
    check(Upsample("linear", (9, 33), False, (None, None)), [x], last=not last)


@formats
def test_infinity_spreads_as_in_aten(last):
    x, op = make(1, 4, 5, 5, last=last), Upsample("linear", (9, 9), True, (None, None))
    x[0, 1, 2, 2] = math.inf
    problem = problem_of(op, [x], last=last)
    torch.testing.assert_close(run(problem, *offers(problem), [x]), aten.reference(op, x), equal_nan=True)


@formats
def test_epilogue(last):
    add = Pointwise(Formula.trace(lambda y, z, c: y + z * c, 3), (DType.float32,), DType.float32)
    inputs = [make(2, 8, 4, 5, last=last), make(2, 8, 8, 10, last=last), make(8, 1, 1)]
    check(Fused(Upsample("nearest", (8, 10), False, (None, None)), 1, add), inputs, last=last)


@formats
def test_regrouping(last):
    pixel_shuffle = Regroup(((2,), (3, 2, 2), (5,), (9,)), ((0,), (1,), (4, 2), (5, 3)))
    x = make(2, 12, 5, 9, last=last)
    assert torch.equal(*aten.reference(pixel_shuffle, x), torch.pixel_shuffle(x, 2))
    check(pixel_shuffle, [x], exact=True, last=last)


def test_transposed_table():
    def matrix(taps, columns):
        dense = np.zeros((len(taps.counts), columns))
        np.add.at(dense, (np.repeat(np.arange(len(dense)), taps.counts), taps.positions), taps.weights)
        return dense

    taps = resampling_taps(Upsample("linear", (4,), False, (None,)), 0, 13)
    np.testing.assert_array_equal(matrix(taps.transposed(13), 4), matrix(taps, 13).T)

"""Operators in NumPy. Nothing here needs torch."""

import numpy as np
import pytest

from stridewise import layout
from stridewise.errors import DivisionError, IndexRangeError, UnsupportedError
from stridewise.ir.builders import indexing
from stridewise.ir.builders.matmul import matmul
from stridewise.ir.folding import NeverComputed, array_of, evaluated
from stridewise.ir.graph import Graph
from stridewise.ir.ops import Gather, Scatter, integers
from stridewise.ir.ops.scans import cumsum
from stridewise.ir.types import DType


def folded(build, *arrays):
    g = Graph()
    known = {g.input(layout.contiguous(x.shape), DType(x.dtype.name)): x for x in arrays}
    return array_of(g, build(g, *known), known)


def test_a_chain_of_operators_is_folded():
    x = np.arange(12).reshape(3, 4)
    y = folded(lambda g, a: cumsum(g, indexing.flip(g, g.permute(a, (1, 0)), [0]), -1), x)
    np.testing.assert_array_equal(y, x.T[::-1].cumsum(-1))


def test_halves_are_summed_in_a_wider_type():
    y = folded(lambda g, a: cumsum(g, a, 0), np.ones(4096, np.float16))
    assert (y.dtype, y[-1]) == (np.float16, 4096)


def test_scattered_terms_are_combined():
    y, places = np.array([5, -2, 7]), np.array([2, 0, 2])
    assert evaluated(Scatter((3, 1)), y, places)[0].ravel().tolist() == [-2, 0, 12]
    assert evaluated(Scatter((3, 1), how="prod"), y, places)[0].ravel().tolist() == [-2, 1, 35]


def test_bad_values_raise_as_in_a_kernel():
    table = np.arange(3).reshape(3, 1)
    assert evaluated(Gather(wraps=True), table, np.array([-1]))[0].tolist() == [2]
    with pytest.raises(IndexRangeError):
        evaluated(Gather(), table, np.array([-1]))
    with pytest.raises(DivisionError):
        folded(integers.nonzero, table)


def test_what_cannot_be_folded_says_so():
    with pytest.raises(UnsupportedError, match="linear"):
        folded(matmul, np.ones((2, 2)), np.ones((2, 2)))
    with pytest.raises(NeverComputed):
        folded(lambda g: g.input(layout.contiguous((2,)), DType.int64))


@pytest.mark.parametrize(
    ("formula", "python"),
    [
        (integers.floor_quotient, lambda a, b: a // b),
        (lambda a, b: integers.floored(integers.rest(a, b), b), lambda a, b: a % b),
        (integers.shifted_left, lambda a, b: a << b if 0 <= b < 64 else 0),
        (integers.shifted_right, lambda a, b: a >> (b if 0 <= b < 64 else 63)),
    ],
)
def test_integer_formulas_agree_with_python(formula, python):
    numbers = [-(2**63), -(2**53) - 1, -7, -1, 1, 3, 63, 64, 2**53 + 1, 2**63 - 1]
    y = folded(lambda g, a, b: g.map(formula, a, b), np.array(numbers)[:, None], np.array(numbers))
    assert y.tolist() == [[(python(a, b) + 2**63) % 2**64 - 2**63 for b in numbers] for a in numbers]

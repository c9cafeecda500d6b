"""The lookup kernels against the reference, between guard zones."""

import pytest
import torch

import stridewise as sw
from stridewise.engines import aten
from stridewise.ir.ops import Gather, Scatter
from stridewise.ir.ops.scans import RunningSum
from tests.engines.harness import make, needs_kernels, offers, problem_of, run

pytestmark = needs_kernels


def indices(size, *shape, low=0, dtype=torch.int64):
    return torch.randint(low, size, shape, dtype=dtype, generator=torch.Generator().manual_seed(size))


def ours(op, *inputs):
    problem = problem_of(op, inputs, last=False)
    return run(problem, offers(problem)[0], inputs)[0]


def assert_agrees(op, x, *others):
    expected = aten.reference(op, x.double() if x.is_floating_point() else x, *others)[0]
    torch.testing.assert_close(ours(op, x, *others), expected.to(x.dtype))


CASES = {
    "rows": ((50, 1, 67), [indices(50, 300, 1)]),
    "long rows": ((3, 1, 9001), [indices(3, 4, 1, dtype=torch.int32)]),
    "many entries": ((3000, 1, 40), [indices(3000, 500, 1)]),
    "elements": ((7, 5, 1), [indices(7, 5, 19)]),
    "two indices": ((4, 5, 1, 1, 3), [indices(4, 6, 1, 1, low=-4), indices(5, 1, 7, 1, low=-5)]),
    "one element": ((4,), [indices(4)]),
}


@pytest.mark.parametrize("case", CASES)
def test_gather_and_scatter(case):
    shape, given = CASES[case]
    table = make(*shape)
    assert_agrees(Gather(True), table, *given)
    assert_agrees(Scatter(shape, True), make(*ours(Gather(True), table, *given).shape), *given)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_entry_that_takes_every_term_does_not_drift(dtype):
    assert_agrees(Scatter((2, 1, 3)), torch.full((200_000, 3), 0.1, dtype=dtype), indices(1, 200_000, 1))


@pytest.mark.parametrize(("bad", "wraps"), [(7, True), (-8, True), (-1, False), (2**32 + 1, False), (-(2**63), True)])
def test_an_index_outside_the_table_raises(bad, wraps):
    index = torch.tensor([[0], [bad], [3]])
    for op, x in ((Gather(wraps), make(7, 1, 20)), (Scatter((7, 1, 20), wraps), make(3, 20))):
        for compute in (ours, aten.reference):
            with pytest.raises(IndexError, match="index out of range") as caught:
                compute(op, x, index)
            assert isinstance(caught.value, sw.Error)


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_running_sums(dim):
    assert_agrees(RunningSum(dim), make(3, 500, 19))
    assert_agrees(RunningSum(dim), indices(2**50, 2, 5, 3))

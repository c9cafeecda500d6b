"""`stack` and its relatives, on random layouts, through the backend."""

import pytest
import torch

from stridewise import Policy
from stridewise.testing.native import Native, compile_call
from tests.layout.cases import Maker

JOINS = {
    "stack": lambda a, b, dim: torch.stack([a, b], dim),
    "stack of results": lambda a, b, dim: torch.stack([-a, b * 2], dim) + 1,
    "hstack": lambda a, b, dim: torch.hstack([a, b]),
    "vstack": lambda a, b, dim: torch.vstack([a, b]),
    "dstack": lambda a, b, dim: torch.dstack([a, b]),
    "column_stack": lambda a, b, dim: torch.column_stack([a, b]),
    "cat of new dimensions": lambda a, b, dim: torch.cat([a.unsqueeze(dim), b.unsqueeze(dim)], dim),
    "cat of slices": lambda a, b, dim: torch.cat([a[None][..., :1], b[None]], -1),
}


def assert_agrees(join, compile, count):
    make = Maker(0)
    for _ in range(count):
        a = make.tensor(make.shape(3, 5, zero=0))
        arguments = a, a if make.coin() else make.like(a), make.dim([0, *a.shape])
        (ours,), eager = compile(lambda *given: [join(*given)])(*arguments), join(*arguments)
        assert ours.stride() == eager.stride(), [(x.shape, x.stride()) for x in arguments[:2]] + [arguments[2]]
        assert torch.equal(ours, eager)


@pytest.mark.parametrize("name", JOINS)
def test_traced_joins_have_eagers_strides(name):
    assert_agrees(JOINS[name], lambda join: Native(join, captured=True), 8)


@pytest.mark.slow
@pytest.mark.parametrize("name", JOINS)
def test_compiled_joins_have_eagers_strides(name):
    assert_agrees(JOINS[name], lambda join: compile_call(join, Policy()), 25)


@pytest.mark.parametrize("dim", range(5))
def test_stack_of_channels_last(dim):
    x = torch.randn(2, 8, 4, 5).contiguous(memory_format=torch.channels_last)
    assert compile_call(JOINS["stack"], Policy())(x, x, dim).stride() == torch.stack([x, x], dim).stride()

"""No pass takes a Python frame for each operator of a chain."""

import inspect
import sys

import pytest
import torch

from tests.engines.harness import needs_kernels
from tests.pytorch.capture.support import assert_trains_like_eager, noise

pytestmark = needs_kernels
LENGTH = 250


@pytest.fixture
def _shallow_stack():
    """Short chains then tell as much as long ones, and torch captures them faster."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack(0)) + LENGTH)
    yield
    sys.setrecursionlimit(limit)


def views(x):
    y = x.exp()
    for _ in range(LENGTH // 2):
        y = y.t()[None][0]
    return y.sin(), y.lgamma()


def activations(x):
    for _ in range(LENGTH):
        x = torch.nn.functional.leaky_relu(x, 0.99)
    return x


def cats(x):
    y = x.sin()
    for _ in range(LENGTH):
        y = torch.cat([y, x])
    return y.sin()


@pytest.mark.parametrize("chain", [views, *(pytest.param(f, marks=pytest.mark.slow) for f in (activations, cats))])
def test_a_long_chain(chain, request):
    assert_trains_like_eager(lambda x: x.sin(), (noise(4, 5),))  # imports go deep, too
    request.getfixturevalue("_shallow_stack")
    assert_trains_like_eager(chain, (noise(4, 5),))

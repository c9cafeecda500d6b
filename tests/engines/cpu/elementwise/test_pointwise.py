import random

import pytest
import torch

from stridewise.ir.formula import Formula
from stridewise.ir.ops import Cat, Fused, Normalize, Pad, Pointwise, Reduce
from stridewise.ir.types import DType
from tests.engines.harness import check, make, needs_kernels

pytestmark = needs_kernels


def formula(function, arity, dtype=DType.float32):
    traced = Formula.trace(function, arity)
    return Pointwise(traced, (dtype,) * len(traced.results), dtype.accumulator)


def scrambled(rng, shape, seed):
    """A tensor that broadcasts to `shape`, with its dimensions in any order and perhaps gaps between elements."""
    sizes = [1 if seed and rng.random() < 0.3 else size for size in shape]
    order, step = rng.sample(range(len(shape)), len(shape)), rng.choice([1, 1, 2])
    stored = make(*(sizes[dim] for dim in order), step, seed=seed)[..., 0]
    return stored.permute([order.index(dim) for dim in range(len(shape))])


@pytest.mark.parametrize("seed", range(24))
def test_maps_and_reductions_over_any_strides(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setenv("STRIDEWISE_TARGET", ["avx2", "avx512", "neon"][seed % 3])
    shape = [rng.choice([1, 3, 7, 8, 17, 33]) for _ in range(rng.randint(0, 3))] + [rng.choice([2, 49, 300])]
    rng.shuffle(shape)
    inputs = [scrambled(rng, shape, index) for index in range(2)]
    op = formula(lambda a, b: [(a * b).abs(), (a > b).where(a, b * b) + 2], 2)
    check(op, inputs, last=seed % 2 == 0)
    dims = tuple(dim for dim in range(len(shape)) if rng.random() < 0.5)
    check(Reduce(rng.choice(["sum", "mean", "max", "min"]), dims, op), inputs, last=seed % 2 == 0)


@pytest.mark.parametrize("shape", [(2, 3, 9, 11), (1, 2, 50), (3, 19, 5, 7), (2, 70, 13, 13), (1, 4, 3)])
def test_changes_of_memory_format_are_exact(shape):
    for last in (False, True):
        check(Pointwise.copy(DType.float32), [make(*shape, last=not last)], last=last, exact=True)


@pytest.mark.parametrize("shape", [(3_000_000, 1), (400_000, 8)])
def test_a_long_sum_keeps_its_digits(shape):
    check(Reduce("mean", (0,), Pointwise.copy(DType.float32)), [torch.full(shape, 0.1)], last=False)


def test_an_empty_sum_is_zero():
    check(Reduce("sum", (0, 2), Pointwise.copy(DType.float32)), [make(4, 3, 0)], exact=True, last=False)


@pytest.mark.parametrize("columns", [1, 7, 16, 37, 96, 9000])
def test_layer_norm_under_a_large_mean(columns):
    op = Fused(Normalize(1e-5, statistics=True), 1, formula(lambda y, w, b: y.fma(w, b), 3))
    check(op, [make(3, 5, columns) + 20, make(columns), make(columns, seed=1)], last=False)


def test_cat_and_pad():
    check(Cat(1), [make(2, 3, 5, 9), make(2, 0, 5, 9), make(2, 17, 5, 9, last=True)], exact=True)
    check(Pad(((0, 0), (1, 0), (2, 3), (0, 1)), -1.5), [make(2, 3, 5, 9)], exact=True)

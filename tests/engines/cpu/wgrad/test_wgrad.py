import pytest
import torch

from stridewise.engines import aten
from stridewise.ir.ops import ConvWgrad
from tests.engines.harness import best_of_each, check, make, needs_kernels, offers, problem_of, run

pytestmark = needs_kernels


def case(batch, inputs, outputs, size, taps, stride=1, padding=0, dilation=1, groups=1, last=True, dtype=torch.float32):
    rank = len(size)
    pairs = (padding if isinstance(padding, tuple) else (padding, padding),) * rank
    op = ConvWgrad((stride,) * rank, pairs, (dilation,) * rank, groups, taps)
    x = make(batch, inputs, *size, last=last, dtype=dtype)
    return op, [x, make(batch, outputs, *op.output_size(size, taps), last=last, dtype=dtype, seed=1)]


@pytest.mark.parametrize(
    "arguments",
    [
        (2, 32, 16, (9, 7), (1, 1)),
        (1, 277, 199, (131,), (1,)),  # more than one block both ways, with ragged ends
        (3, 19, 21, (9, 8), (3, 2), 2, 1),
        (2, 3, 21, (17, 19), (7, 7), 2, 3),  # few channels: a filter row is one tap
        (2, 38, 10, (11, 9), (3, 3), 1, (2, 0), 2, 2),
        (2, 1, 1, (5, 6, 7), (2, 3, 3), 1, 1),
        (5, 3, 5, (1201,), (5,), 1, 2),  # several splits and chunks
    ],
    ids=str,
)
def test_every_engine_matches_float64(arguments):
    check(*case(*arguments))


@pytest.mark.parametrize(
    "arguments",
    [
        (3, 48, 37, (9, 14), (3, 3), 1, 1),
        (2, 16, 16, (29,), (5,), 1, (3, 1)),
        (1, 16, 16, (4, 5, 3), (3, 1, 3)),
    ],
    ids=str,
)
def test_winograd(arguments):
    check(*case(*arguments), engine="cpu.wgrad_winograd")


def test_winograd_adds_up_portions(monkeypatch):
    monkeypatch.setattr("stridewise.engines.cpu.wgrad.winograd._PORTION_BYTES", 1_300_000)
    check(*case(5, 16, 16, (42, 45), (3, 3), 1, 1), engine="cpu.wgrad_winograd", pick=best_of_each)


@pytest.mark.parametrize(
    "arguments",
    [
        (2, 19, 19, (9, 23), (3, 3), 1, 1, 1, 19),
        (2, 16, 16, (7, 7), (7, 7), 1, 3, 1, 16),
        (3, 8, 8, (10, 13), (3, 3), 2, 1, 1, 8),
        (2, 3, 6, (4, 5, 9), (2, 3, 3), 1, 1, 1, 3),  # a depth multiplier
        (1, 4, 4, (2000,), (15,), 1, 40, 5, 4),  # padded in memory; several segments and groups of taps
    ],
    ids=str,
)
def test_depthwise(arguments):
    check(*case(*arguments), engine="cpu.wgrad_depthwise")


@pytest.mark.parametrize("target", ["avx512", "avx2"])
@pytest.mark.parametrize(
    "arguments",
    [
        (3, 50, 19, (9, 23), (1, 1)),  # ragged both ways, and in pixels
        (2, 3, 35, (9, 141), (3, 5), 2, 2),  # rows of two chunks
        (2, 2, 16, (4, 5, 6), (2, 3, 3), 1, 1, 1, 1, False),
    ],
    ids=str,
)
def test_unpacked(arguments, target, monkeypatch):
    monkeypatch.setenv("STRIDEWISE_TARGET", target)
    check(*case(*arguments), engine="cpu.wgrad_unpacked")


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("groups", [1, 16])
def test_other_dtypes_and_contiguous_tensors(dtype, groups):
    check(*case(2, 16, 16, (6, 5), (3, 3), 1, 1, 1, groups, last=False, dtype=dtype), last=False, pick=best_of_each)


def test_an_empty_batch_gives_zeros():
    op, inputs = case(0, 3, 4, (5, 5), (3, 3))
    problem = problem_of(op, inputs)
    (candidate,) = offers(problem)
    assert candidate.workspace_size == 0
    assert run(problem, candidate, inputs)[0].eq(0).all()


def test_long_sums_keep_their_digits_and_their_order():
    """Positive terms, whose rounding errors do not cancel."""
    op, inputs = case(4, 16, 16, (200, 200), (1, 1))
    inputs = [x.abs() for x in inputs]
    problem = problem_of(op, inputs)
    best = min(offers(problem), key=lambda candidate: (candidate.general, candidate.cost))
    (first,), (second,) = run(problem, best, inputs), run(problem, best, inputs)
    (expected,) = aten.reference(op, *(x.double() for x in inputs))
    assert torch.equal(first, second)
    assert (first - expected).norm() < 1e-6 * expected.norm()

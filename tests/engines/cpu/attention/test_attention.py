"""The attention and batched-product kernels against the float64 reference, between guard zones."""

import math

import pytest
import torch

from stridewise.codegen import TARGETS, assembly, compile_count
from stridewise.engines import aten
from stridewise.ir.formula import Formula
from stridewise.ir.ops import Attention, AttentionGrad, Fused, MatMul, Pointwise
from stridewise.ir.ops.attention import ADD_MASK
from stridewise.ir.types import DType
from tests.engines.cpu.test_assembly import VECTOR_ON_STACK, product_loops
from tests.engines.harness import best_of_each, check, make, needs_kernels, offers, problem_of, run

pytestmark = needs_kernels
# Queries, keys, and the widths of a key and of a value: below, at and above vectors, panels and blocks.
SIZES = [(2, 3, 4, 4), (16, 6, 16, 16), (49, 49, 32, 32), (65, 131, 36, 20), (197, 197, 64, 64), (33, 300, 80, 72)]
SIZES += [(460, 21, 16, 20)]  # so many queries that keys and values are packed


def heads(queries, keys, depth, width, dtype=torch.float32):
    """As slices of projections."""
    shapes = ((queries, depth), (keys, depth), (keys, width))
    return [make(2, n, 3, size, dtype=dtype, seed=i).transpose(1, 2) for i, (n, size) in enumerate(shapes)]


def check_both_ways(qkv, *masks, causal=False, dropout=0.0):
    settings = (0.2, causal, ADD_MASK) if masks else (0.2, causal)
    masks += (make(*qkv[0].shape[:-1], qkv[1].shape[-2], seed=7) > -0.5,) * (dropout > 0)
    forward = Attention(*settings, statistics=True, dropout=dropout)
    check(forward, [*qkv, *masks], last=False, pick=best_of_each)
    y, statistics = aten.reference(forward, *qkv, *masks)
    dy = make(*y.shape, dtype=y.dtype, seed=5)
    check(AttentionGrad(*settings, dropout=dropout), [*qkv, dy, y, statistics.contiguous(), *masks], last=False)


@pytest.mark.parametrize("sizes", SIZES)
def test_sizes(sizes):
    check_both_ways(heads(*sizes))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_dtypes(dtype):
    check_both_ways(heads(65, 131, 36, 20, dtype))


@pytest.mark.parametrize("target", ["avx2", "neon"])
def test_other_schedules(target, monkeypatch):
    monkeypatch.setenv("STRIDEWISE_TARGET", target)
    check_both_ways(heads(37, 300, 36, 20))


def test_bfloat16_in_pairs(monkeypatch):
    monkeypatch.setenv("STRIDEWISE_TARGET", "avx512-bf16")

    def in_pairs(candidates):
        return best_of_each([c for c in candidates if c.knobs["pairs"]]) or pytest.fail("none is offered")

    q, k, v = heads(65, 131, 36, 21, torch.bfloat16)
    check(Attention(0.2), [q, k, v], last=False, pick=in_pairs)
    check(Attention(0.2, True), [q.mT.contiguous().mT, k, v], last=False, pick=in_pairs)


@pytest.mark.parametrize(("target", "dtype"), [("avx2", torch.float32), ("avx512-bf16", torch.bfloat16)])
def test_dropout(target, dtype, monkeypatch):
    monkeypatch.setenv("STRIDEWISE_TARGET", target)
    qkv = heads(65, 131, 36, 20, dtype)
    check_both_ways(qkv, make(2, 1, 1, 131), dropout=0.3)
    check(Attention(0.2, dropout=0.3), [*qkv, make(2, 3, 65, 131) > 0], last=False, pick=lambda found: found[::4])


def test_every_block_size():
    check(Attention(0.2), heads(70, 600, 16, 16), last=False)


@pytest.mark.parametrize("shape", [(2, 1, 1, 131), (3, 65, 131)])
def test_masks(shape):
    mask = make(*shape)
    mask[..., :100].masked_fill_(mask[..., :100] < 0, -math.inf)
    mask[0, ..., :1, :] = -math.inf
    check_both_ways(heads(65, 131, 36, 20), mask)


def test_causal():
    for queries, keys in ((130, 130), (5, 131), (131, 5)):
        check_both_ways(heads(queries, keys, 16, 16), causal=True)


def test_a_query_that_sees_no_key_gives_zero_or_nan():
    inputs = [*heads(65, 131, 36, 20), torch.zeros(3, 65, 131)]
    inputs[3][:, 7] = -math.inf
    for safe, expected in ((True, 0.0), (False, math.nan)):
        problem = problem_of(Attention(0.2, False, ADD_MASK, safe), inputs, last=False)
        (y,) = run(problem, offers(problem)[0], inputs)
        torch.testing.assert_close(y[:, :, 7], torch.full((2, 3, 20), expected), equal_nan=True)
        assert y[:, :, 8:].isfinite().all()


def test_a_long_sum_does_not_drift():
    q, k, v = make(1, 3, 16) * 0.01, make(1, 300_000, 16), make(1, 300_000, 16, seed=1) + 3
    check(Attention(0.2), [q, k, v], last=False, pick=best_of_each)
    check(MatMul(), [v.mT.abs(), k.abs()], last=False)


def test_a_new_length_needs_no_new_code_and_workspace_does_not_follow_its_square():
    check_both_ways(heads(49, 49, 32, 32))
    before = compile_count()
    for tokens in (5, 64, 333):
        check_both_ways(heads(tokens, tokens, 32, 32))
    assert compile_count() == before
    sizes = []
    for tokens in (1500, 15000):
        x = torch.empty(1, 2, tokens, 64, device="meta")
        problems = [problem_of(Attention(0.2), [x] * 3), problem_of(AttentionGrad(0.2), [x] * 5 + [x[..., :1]])]
        sizes.append([offers(problem)[0].workspace_size for problem in problems])
    assert sizes[1][0] < 2 * sizes[0][0]
    assert sizes[1][1] < 10 * sizes[0][1]


@pytest.mark.parametrize(("m", "k", "n"), [(1, 1, 1), (7, 0, 5), (5, 3, 15), (49, 32, 49), (400, 131, 67)])
def test_products(m, k, n):
    check(MatMul(), [make(2, 3, m, k), make(2, 1, k, n)], last=False)
    check(MatMul(), [make(2, 3, k, m).mT, make(2, 3, n, k).mT], last=False)


def test_product_with_an_epilogue_and_any_strides():
    epilogue = Pointwise(Formula.trace(lambda y, c: (y + c).relu(), 2), (DType.float32,), DType.float32)
    check(Fused(MatMul(), 2, epilogue), [make(2, 3, 19, 40)[..., ::2], make(3, 20, 66)[..., ::2], make(33)], last=True)


@pytest.mark.parametrize("name", ["avx2", "avx512", "neon"])
def test_inner_loops_do_not_spill(name, monkeypatch):
    monkeypatch.setenv("STRIDEWISE_TARGET", name)
    launch = offers(problem_of(Attention(0.2), heads(197, 197, 48, 48), last=False))[0].procedure.run[-1]
    loops = list(product_loops(assembly(launch.kernel, launch.signature, TARGETS[name])))
    assert loops
    for loop in loops:
        assert not VECTOR_ON_STACK.search(loop), loop

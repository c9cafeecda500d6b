"""Padded tokens are skipped where no output can tell, for any mask, and only there."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stridewise as sw
from stridewise.codegen import TARGETS
from tests.engines.harness import make, needs_kernels
from tests.ir.passes.unread.plans import Plan
from tests.saved.harness import HERE

pytestmark = needs_kernels
B, L, C = 4, 83, 64
WEIGHTS = [make(3 * C, C, seed=1) / 8, make(3 * C, seed=2), make(2 * C, C, seed=3) / 8, make(C, 2 * C, seed=4) / 8]
LEAST = torch.finfo(torch.float32).min


def runs(*bounds, length=L):
    return torch.stack([(torch.arange(length) >= start) & (torch.arange(length) < stop) for start, stop in bounds])


MASKS = {
    "full": runs(*[(0, L)] * B),
    "on the right": runs((0, L), (0, 40), (0, 1), (0, 17)),
    "on the left": runs((0, L), (41, L), (L - 1, L), (18, L)),
    "on both sides": runs((1, 2), (33, 50), (70, 81), (5, 78)),
    "holes": runs((0, 9), (0, 3), (2, 30), (0, 0)) | runs((60, 70), (5, 6), (31, 33), (44, 45)),
    "all hidden": runs((0, 0), (0, 20), (0, 0), (0, L)),
}


def fused(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, mask[:, None, None])


def adding(number, cap=None):
    def attend(q, k, v, mask):
        scores = q @ k.mT / 4 if cap is None else (q @ k.mT / cap).tanh() * cap
        return (scores + torch.where(mask, 0, number)[:, None, None]).softmax(-1) @ v

    return attend


def filling(q, k, v, mask):
    """Padded queries see nothing."""
    return (q @ k.mT / 4).masked_fill(~(mask[:, None, None] & mask[:, None, :, None]), LEAST).softmax(-1) @ v


def causal(number):
    def attend(q, k, v, mask):
        seen = mask[:, None, None] & (torch.arange(L)[:, None] >= torch.arange(L))
        return (q @ k.mT / 4 + torch.where(seen, 0, number)).softmax(-1) @ v

    return attend


def encoder(attend, read, norm=lambda x: F.layer_norm(x, (C,))):
    def function(joint, bias, up, down, x, mask):
        for _ in range(3):
            q, k, v = F.linear(norm(x), joint, bias).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
            x = x + attend(q, k, v, mask).transpose(1, 2).flatten(2)
            x = x + F.linear(F.gelu(F.linear(norm(x), up)), down)
        return read(x, mask)

    return function


def first(x, _):
    return x[:, 0]


def mean(x, mask):
    weights = mask[..., None].expand(x.shape).to(x.dtype)
    return (x * weights).sum(1) / weights.sum(1).clamp(min=1e-9)


def greatest(x, mask):
    return x.masked_fill(~mask[..., None], -1e9).amax(1)


def last(x, mask):
    return x[torch.arange(B), (mask * torch.arange(L)).argmax(1)]


def rms(x):
    return x * (x.square().mean(-1, True) + 1e-6).rsqrt()


def plan_of(function, weights=WEIGHTS, **options):
    return Plan(function, weights, [make(B, L, C).to(weights[0].dtype), MASKS["full"]], **options)


def skipping(plan, what="wanted_rows"):
    """The kinds of the steps that take such flags."""
    return sorted(problem.anchor.kind for problem in plan.problems if what in problem.wanted)


CASES = {
    "a class token": (encoder(fused, first), 7),
    "the least number": (encoder(adding(LEAST), first), 7),
    "minus infinity, capped": (encoder(adding(-math.inf, cap=20), first), 7),
    "masked queries": (encoder(filling, mean), 9),
    "a mean": (encoder(fused, mean), 9),
    "a maximum": (encoder(fused, greatest), 9),
    "a decoder": (encoder(causal(LEAST), lambda x, _: x[:, -1], rms), 7),
    "a decoder that gives NaN": (encoder(causal(-math.inf), lambda x, _: x[:, -1]), 7),
    "the last real token": (encoder(causal(LEAST), last), 7),
    "a token that may be padding": (encoder(fused, lambda x, mask: x[torch.arange(B), mask.sum(1) - 2]), 7),
    "-10000": (encoder(adding(-1e4), first), 7),
    "every row": (encoder(fused, lambda x, _: x), 0),
    "a plain mean": (encoder(adding(LEAST), lambda x, _: x.mean(1)), 0),
}


@pytest.mark.parametrize("name", CASES)
def test_every_mask_gives_eagers_result(name):
    function, linear = CASES[name]
    plan = plan_of(function)
    assert skipping(plan).count("linear") == linear and skipping(plan, "wanted_keys") == ["attention"] * 3
    for mask in MASKS.values():
        plan.check(make(B, L, C), mask, tolerance=1e-3)


@pytest.mark.parametrize("name", ["a class token", "a mean", "every row"])
@pytest.mark.parametrize("number", [math.nan, math.inf, 1e30])
def test_a_bad_number_in_a_padded_token_spoils_what_it_spoils_in_eager(name, number):
    x = make(B, L, C)
    x[1, 70, 5] = number
    plan = plan_of(CASES[name][0])
    expected = plan.function(*WEIGHTS, x, MASKS["on the right"])
    if math.isfinite(number):  # kernels differ in where it overflows, so it is enough that the token is computed
        assert wanted(plan, x, MASKS["on the right"])[1, 70]
    else:
        assert expected[1].isnan().all() and not expected[0].isnan().any()
        plan.check(x, MASKS["on the right"], tolerance=1e-3)


def wanted(plan, *inputs):
    """The flags that a call works out."""
    return plan.value_of(lambda node: node.inputs[-1] if getattr(node.op, "wanted_keys", False) else None, *inputs)[
        :, 0, :, 0
    ]


def test_a_sample_is_cut_to_the_run_that_is_read():
    x, mask = make(B, L, C), runs((0, 40), (33, 50), (0, 0), (0, 17))
    assert wanted(plan_of(encoder(fused, first)), x, mask).equal(runs((0, 40), (0, 50), (0, L), (0, 18)))
    assert wanted(plan_of(encoder(fused, mean)), x, mask).equal(runs((0, 40), (32, 50), (0, 0), (0, 18)))
    assert wanted(plan_of(encoder(adding(-1e4), first)), x, mask).all()


def test_a_row_that_could_turn_to_nan_by_itself_is_computed():
    plan = plan_of(encoder(fused, first, lambda x: x / x.square().mean(-1, True).sqrt()))
    x = make(B, L, C) * MASKS["on the right"][..., None]
    assert plan.check(x, MASKS["on the right"], tolerance=1e-3)[1].isnan().all()


def test_an_epsilon_that_is_a_tensor_is_checked_at_each_call():
    def function(*tensors):
        return encoder(fused, first, lambda x: x * (x.square().mean(-1, True) + tensors[-1]).rsqrt())(*tensors[:-1])

    mask = MASKS["on the right"]
    x = make(B, L, C) * mask[..., None]
    plan = Plan(function, WEIGHTS, [x, mask, torch.tensor(1e-6)])
    assert not wanted(plan, x, mask, torch.tensor(1e-6)).all()
    assert plan.check(x, mask, torch.tensor(0.0), tolerance=1e-3)[1].isnan().all()


def test_tokens_that_mix_outside_attention_are_computed():
    plan = plan_of(encoder(fused, first, lambda x: F.layer_norm(x + x.flip(1), (C,))))
    assert not skipping(plan)
    plan.check(make(B, L, C), MASKS["on the right"], tolerance=1e-3)


@pytest.mark.parametrize("engine", ["cpu.direct", "cpu.attention"])
def test_other_engines_compute_every_row(engine):
    plan = plan_of(encoder(fused, first), exclude_engines=(engine,), fallback=True)
    plan.check(make(B, L, C), MASKS["on both sides"], tolerance=1e-3)


def test_high_precision():
    plan = plan_of(encoder(fused, first), float32_precision="high")
    plan.check(make(B, L, C), MASKS["on both sides"], tolerance=2e-2)
    unmasked = plan_of(
        encoder(lambda q, k, v, _: fused(q, k, v, torch.ones(1, L) > 0), first), float32_precision="high"
    )
    assert ("cpu.scaled" in plan.executable.describe()) == ("cpu.scaled" in unmasked.executable.describe())


def test_tuning_accepts_the_kernels():
    plan = plan_of(encoder(fused, first), tune=True, benchmark_limit=1)
    assert skipping(plan) == ["attention"] * 2 + ["linear"] * 7
    plan.check(make(B, L, C), MASKS["holes"], tolerance=1e-3)


def test_bfloat16():
    plan = plan_of(encoder(fused, mean), [w.bfloat16() for w in WEIGHTS])
    x, mask = make(B, L, C).bfloat16(), MASKS["on both sides"]
    expected = plan.function(*(w.float() for w in plan.weights), x.float(), mask)
    assert skipping(plan) and (plan(x, mask) - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_every_target_skips(target):
    assert skipping(plan_of(encoder(fused, first), target=target)) == ["attention"] * 2 + ["linear"] * 7


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(WEIGHTS)

    def forward(self, x, mask):
        return encoder(fused, first)(*self.weights, x, mask).tanh()


def test_open_sizes_in_a_saved_model(tmp_path):
    model, path = Classifier().eval(), tmp_path / "classifier.stridewise"
    sizes = {0: torch.export.Dim("batch", min=1), 1: torch.export.Dim("length", min=1)}
    sw.export(model, (make(B, L, C), MASKS["full"]), path, dynamic_shapes=(sizes, sizes), targets=[HERE])
    assert any("wanted tokens" in step.ops for step in sw.explain(path).steps)
    saved = sw.load(path)
    for mask in (runs((0, 1), length=1), runs((0, 2), (1, 3), length=3), runs((0, 150), (0, 9), (70, 99), length=150)):
        x = make(*mask.shape, C)
        np.testing.assert_allclose(saved(x.numpy(), mask.numpy()), model(x, mask).detach(), atol=1e-3)

"""Attention is found where it is written out, and only there; and windows and patches cost few copies."""

import math

import pytest
import torch
import torch.nn.functional as F

from stridewise import Policy
from stridewise.ir.passes.pipeline import optimized
from stridewise.runtime import WeightSet
from stridewise.tuning.executable import Executable
from tests.engines.harness import make, needs_kernels
from tests.ir.passes.unread.plans import lowered

pytestmark = needs_kernels


def steps_of(function, *inputs, weights=()):
    """The kinds of the steps that run at each call, once the results are known to be eager's."""
    g, result = lowered(function, weights, inputs)
    g.output(*result)
    executable = Executable(optimized(g), Policy(fallback=False))
    (y,) = executable.run(inputs, WeightSet(list(weights)))
    torch.testing.assert_close(y, function(*weights, *inputs), equal_nan=True, rtol=1e-4, atol=1e-4)
    return [p.problem.anchor.kind for p in executable.planned if not p.step.outputs[0].storage.constant]


def hiding_a_row(scores):
    return scores.masked_fill(torch.arange(19)[:, None] == 3, -math.inf)


SPELLINGS = {
    "scaled queries": lambda q, k, v: ((q * 0.25) @ k.mT).softmax(-1) @ v,
    "divided scores": lambda q, k, v: F.dropout((q @ k.mT / 4).softmax(3), 0.5, training=False) @ v,
    "einsum": lambda q, k, v: torch.einsum("bhij,bhjd->bhid", torch.einsum("bhid,bhjd->bhij", q, k).softmax(-1), v),
    "capped": lambda q, k, v: ((q @ k.mT / 9).tanh() * 9).softmax(-1) @ v,
    "a hidden row is NaN": lambda q, k, v: hiding_a_row(q @ k.mT).softmax(-1) @ v,
    "one head": lambda q, k, v: (q[0, 0] @ k[0, 0].T).softmax(-1) @ v[0, 0],
    "torch's own": lambda q, k, v: F.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=True),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_becomes_one_step(name):
    steps = steps_of(lambda x: SPELLINGS[name](*x.permute(2, 0, 3, 1, 4)), make(2, 19, 3, 4, 16))
    assert steps == ["attention"]


OTHERS = {
    "over the queries": lambda q, k, v: (q @ k.mT).softmax(-2) @ v,
    "weights used again": lambda q, k, v: (w := (q @ k.mT).softmax(-1)) @ v + w[..., :16],
    "scores used again": lambda q, k, v: (s := q @ k.mT).softmax(-1) @ v + s[..., :16],
    "weights transposed": lambda q, k, v: (q @ k.mT).softmax(-1).mT @ v,
    "weights scaled": lambda q, k, v: ((q @ k.mT).softmax(-1) * 2) @ v,
}


@pytest.mark.parametrize("name", OTHERS)
def test_what_only_resembles_it_is_left_alone(name):
    assert "attention" not in steps_of(lambda x: OTHERS[name](*x), make(3, 2, 4, 19, 16))


def window_block(shift):
    def block(qkv, out, table, places, mask, x):
        y = x.roll((-shift, -shift), (1, 2)) if shift else x
        windows = y.view(2, 2, 3, 2, 3, 16).transpose(2, 3).reshape(8, 9, 16)
        q, k, v = F.linear(windows, qkv).view(8, 9, 3, 2, 8).permute(2, 0, 3, 1, 4)
        scores = (q * 0.3) @ k.mT + table[places].permute(2, 0, 1)
        weights = (scores.view(2, 4, 2, 9, 9) + mask[:, None]).view(8, 2, 9, 9).softmax(-1)
        y = F.linear((weights @ v).transpose(1, 2).reshape(8, 9, 16), out)
        y = y.view(2, 2, 2, 3, 3, 16).transpose(2, 3).reshape(2, 6, 6, 16)
        return x + (y.roll((shift, shift), (1, 2)) if shift else y)

    return block


def test_a_window_block_folds_its_position_table_and_copies_only_to_shift():
    weights = make(48, 16) / 4, make(16, 16), make(25, 2), torch.arange(81).view(9, 9) % 25, make(4, 9, 9)
    core = ["linear", "attention", "linear"]
    assert steps_of(window_block(0), make(2, 6, 6, 16), weights=weights) == core
    assert steps_of(window_block(1), make(2, 6, 6, 16), weights=weights) == ["gather", *core, "gather"]


def test_a_map_is_cut_into_patches_by_one_copy():
    def patches(x):
        y = x.reshape(2 * 16 * 3, 2, 3, 2).transpose(1, 2).reshape(2, 16, 9, 4).transpose(1, 3)
        return F.layer_norm(y.reshape(8, 9, 16), (16,))

    assert steps_of(patches, make(2, 16, 6, 6, last=True)) == ["pointwise", "layer_norm"]

"""Products compute only the rows that are read, and the results stay eager's."""

import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stridewise as sw
from tests.engines.harness import make, needs_kernels
from tests.ir.passes.unread.plans import Plan
from tests.saved.harness import HERE

pytestmark = needs_kernels
B, L, C = 2, 50, 64
WEIGHTS = [make(3 * C, C, seed=1) / 8, make(3 * C, seed=2), make(2 * C, C, seed=3) / 8, make(C, 2 * C, seed=4) / 8]


def block(joint, bias, up, down, x, **options):
    q, k, v = F.linear(F.layer_norm(x, (C,)), joint, bias).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
    x = x + F.scaled_dot_product_attention(q, k, v, **options).transpose(1, 2).flatten(2)
    return x + F.linear(F.gelu(F.linear(x * x.square().mean(-1, True).rsqrt(), up)), down)


def plan_of(read, **options):
    x = make(B, L, C)
    plan = Plan(lambda *tensors: read(block(*tensors, **options)), WEIGHTS, [x])
    plan.check(x)
    return plan


@pytest.mark.parametrize(
    "read, rows, options",
    [
        (lambda y: y[:, 0], 1, {}),
        (lambda y: y[:, 0] + y[:, 1], 2, {}),
        (lambda y: y[:, -1], 1, {"is_causal": True}),
        (lambda y: y[:, :3], 3, {"is_causal": True}),
        (lambda y: y[:, 20:23], 3, {"is_causal": True}),
        (lambda y: y[:, 7], 1, {"attn_mask": make(B, 1, L, L)}),
    ],
)
def test_a_last_block_computes_its_keys_and_values_and_the_rows_that_are_read(read, rows, options):
    x, weights = make(B, L, C), [*WEIGHTS, options.get("attn_mask", make(1))]
    masked = lambda mask: options | {"attn_mask": mask} if "attn_mask" in options else options  # noqa: E731
    plan = Plan(lambda *t: read(block(*t[:4], t[5], **masked(t[4]))), weights, [x])
    plan.check(x)
    assert sorted(plan.results("linear")) == sorted([(B, L, 2 * C), (B, rows, 2 * C), *[(B, rows, C)] * 2])
    assert plan.results("attention") == [(B, 4, rows, C // 4)]


def test_rows_that_lie_apart_are_computed_apart():
    assert plan_of(lambda y: y[:, 0] * y[:, -1]).results("attention") == [(B, 4, 1, C // 4)] * 2


@pytest.mark.parametrize("read", [lambda y: y[:, 0] + y.mean(1), lambda y: y[:, 1:], lambda y: y.cumsum(1)[:, -1]])
def test_nothing_changes_where_nearly_all_is_read(read):
    assert plan_of(read).results("linear") == [(B, L, 3 * C), (B, L, 2 * C), (B, L, C)]


def test_an_index_out_of_range_in_an_unread_row_still_raises():
    ids = torch.zeros(B, L, dtype=torch.int64)
    plan = Plan(lambda table, w, i: F.linear(F.embedding(i, table), w)[:, 0], [make(5, C), WEIGHTS[0]], [ids])
    assert plan.results("linear") == [(B, 1, 3 * C)]
    ids[1, 30] = 5
    with pytest.raises(IndexError):
        plan(ids)


PICKS = {
    "one of each sample": (lambda y, i: y[torch.arange(B), i], (B,)),
    "the same of all samples": (lambda y, i: y[:, i], (B, 2)),
    "index_select": (lambda y, i: y.transpose(0, 1).index_select(0, i.abs()), (2, B)),
    "gather": (lambda y, i: y.gather(1, i.abs()[:, None, None].expand(B, 1, C)), (B, 1)),
}


@pytest.mark.parametrize("name", PICKS)
def test_rows_that_are_looked_up_are_the_only_ones_after_attention(name):
    (pick, rows), x, places = PICKS[name], make(B, L, C), torch.tensor([31, -2])
    plan = Plan(lambda *tensors: pick(block(*tensors[:-1]), tensors[-1]), WEIGHTS, [x, places])
    plan.check(x, places)
    assert [math.prod(shape[:-1]) for shape in plan.results("linear")] == [B * L, *[math.prod(rows)] * 2]
    with pytest.raises(IndexError):
        plan(x, torch.tensor([0, L]))


def test_a_lookup_of_single_elements_stays_where_it_is():
    x, places = make(B, L, C), torch.arange(C).expand(B, 1, C) % L
    plan = Plan(lambda *tensors: block(*tensors[:-1]).gather(1, tensors[-1]), WEIGHTS, [x, places])
    plan.check(x, places)


def random_reader(seed):
    """Views and row-wise operators in any order, and then slices."""

    def read(y):
        draw = random.Random(seed)

        def sliced(y):
            dim = draw.randrange(y.ndim)
            start = draw.randrange(y.shape[dim])
            return y[(slice(None),) * dim + (slice(start, start + draw.choice([1, 2, 9]), draw.choice([1, 1, 2])),)]

        steps = [
            sliced,
            lambda y: y.movedim(draw.randrange(y.ndim), draw.randrange(y.ndim)),
            lambda y: y.flatten(dim := draw.randrange(y.ndim), min(dim + 1, y.ndim - 1)),
            lambda y: y.unflatten(dim := draw.randrange(y.ndim), (2 - y.shape[dim] % 2, -1)),
            lambda y: y[None].expand(2, *y.shape),
            lambda y: y - y.amax(draw.randrange(y.ndim), True),
            lambda y: torch.cat([y, -y], draw.randrange(y.ndim)),
            lambda y: y @ y.mT / 64 if y.ndim > 1 and y.shape[-2] < 200 else y,
        ]
        for _ in range(draw.randrange(4)):
            y = draw.choice(steps)(y)
        return torch.cat([sliced(sliced(y)).flatten() for _ in range(draw.choice([1, 1, 2, 3]))])

    return read


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 60))])
def test_any_slices_of_any_views(seed):
    plan_of(random_reader(seed), is_causal=seed % 2 == 1)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(WEIGHTS)

    def forward(self, x):
        return block(*self.weights, x, is_causal=True)[:, -1].tanh()


def test_open_sizes_in_a_saved_model(tmp_path):
    model, path = Decoder().eval(), tmp_path / "decoder.stridewise"
    shapes = ({0: torch.export.Dim("batch", min=1), 1: torch.export.Dim("length", min=1)},)
    sw.export(model, (make(B, L, C),), path, dynamic_shapes=shapes, targets=[HERE])
    saved = sw.load(path)
    for shape in ((1, 1), (3, 2), (2, 71)):
        x = make(*shape, C)
        np.testing.assert_allclose(saved(x.numpy()), model(x).detach(), atol=1e-4)
    flops = sum(step.flops for step in sw.explain(path).steps)
    assert flops < 1.2 * 2 * B * L * 2 * C * C

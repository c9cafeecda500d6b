import pytest
import torch

import stridewise as sw
from tests.engines.harness import make, needs_kernels

pytestmark = needs_kernels
STRICT = sw.Policy(fallback=False)


def by_halves(x):
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


def by_turns(x):
    return torch.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape)


def embedding(rotated):
    def embed(projection, cos, sin):
        q = projection[:, :, 1].transpose(1, 2)
        return q * cos + rotated(q) * sin

    return embed


@pytest.mark.parametrize("rotated", [by_halves, by_turns])
@pytest.mark.parametrize(
    ("width", "dtype"), [(64, torch.float32), (22, torch.float32), (2, torch.float64), (48, torch.bfloat16)]
)
def test_a_rotation_is_one_step(rotated, width, dtype):
    torch.compiler.reset()
    embed = embedding(rotated)
    inputs = [make(2, 9, 2, 3, width, dtype=dtype), *(make(9, width, dtype=dtype, seed=seed) for seed in (1, 2))]
    y, wanted = sw.compile(embed, STRICT)(*inputs), embed(*inputs)
    torch.testing.assert_close(y, embed(*(x.double() for x in inputs)).to(dtype))
    assert y.stride() == wanted.stride()
    assert len(sw.explain(embed, *inputs).steps) == 1 or width == 2


@pytest.mark.parametrize("rotated", [by_halves, by_turns])
def test_gradients_and_new_lengths(rotated):
    embed = embedding(rotated)
    fast = sw.compile(embed, STRICT, dynamic=True)
    for tokens in (9, 20):
        x, cos, sin = torch.randn(2, tokens, 2, 3, 16, requires_grad=True), *torch.randn(2, tokens, 16)
        torch.testing.assert_close(*(torch.autograd.grad(f(x, cos, sin).square().sum(), x) for f in (fast, embed)))


def test_a_join_that_is_read_again_or_has_unequal_parts_is_left_alone():
    def f(x):
        rotated = by_halves(x)
        return rotated * x, rotated.sum(-1), torch.cat([-x[..., 3:], x[..., :3]], -1) * x

    x = make(3, 8)
    torch.testing.assert_close(sw.compile(f, STRICT)(x), f(x), check_stride=True)

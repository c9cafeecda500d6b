"""Branches, loops and sizes that depend on data, from torch."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import stridewise as sw
from tests.engines.harness import needs_kernels
from tests.saved.harness import assert_close, eager, noise, saved, seeded

pytestmark = needs_kernels
ROWS = {0: Dim("rows")}


def test_cond_runs_one_side_with_its_weights_and_its_assertions(tmp_path):
    linear = seeded(lambda: nn.Linear(4, 4))

    def checked(x):
        torch._assert_async((x > -50).all(), "too low")
        return x.sin()

    def model(x):
        return torch.cond(x.sum() > 0, linear, checked, (x,)) + 1

    net = saved(tmp_path, model, (noise(3, 4),), dynamic_shapes=[ROWS])
    for x in (abs(noise(3, 4)), -abs(noise(5, 4)), np.float32([[-60, 70, 0, 0]])):
        assert_close(net(x), eager(lambda x: (linear(x) if x.sum() > 0 else x.sin()) + 1, x))
    with pytest.raises(sw.errors.CheckError, match="too low"):
        net(np.float32([[-60, 0, 0, 0]]))


def test_the_sides_of_cond_may_differ_in_shape(tmp_path):
    def model(x, flag):
        return torch.cond(flag, lambda: x[:2] + 1, lambda: torch.cat([x, x])) * 2

    net, x = saved(tmp_path, model, (noise(3, 4), np.array(True))), noise(3, 4)
    assert_close(net(x, np.array(True)), [2 * (x[:2] + 1)])
    assert_close(net(x, np.array(False)), [2 * np.concatenate([x, x])])


def test_while_loop(tmp_path):
    def model(x):
        return torch.while_loop(
            lambda n, y: y.max() < 100, lambda n, y: (n + 1, y * 2 + x), (torch.tensor(0), x.clone())
        )

    net = saved(tmp_path, model, (noise(3, 4),), dynamic_shapes=[ROWS])
    for first, turns in (1, 6), (40, 1), (100, 0):
        count, y = net(np.full((2, 4), first, np.float32))
        assert count == turns and (y == first * (2 ** (turns + 1) - 1)).all()


def test_item_gives_a_size_or_a_number(tmp_path):
    def model(x, count):
        n = count.item()
        torch._check(n >= 0)
        torch._check(n <= x.shape[0])
        return x[:n] * n, torch.arange(n) + x.shape[0], x / x.max().item()

    net = saved(tmp_path, model, (noise(5, 4), np.array(2)), dynamic_shapes=[ROWS, None])
    for rows, n in (5, 2), (9, 9), (1, 0), (3, 1):
        assert_close(net(noise(rows, 4), np.array(n)), eager(model, noise(rows, 4), np.array(n)))
    for n in (-1, 6):
        with pytest.raises(sw.Error):
            net(noise(5, 4), np.array(n))

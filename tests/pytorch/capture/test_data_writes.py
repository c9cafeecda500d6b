"""Writes through `.data` inside `forward`."""

import copy

import pytest
import torch
from torch import nn

import stridewise as sw


def mask_in_place(net):
    net.conv.weight.data *= net.mask


def mask_and_assign(net):
    net.conv.weight.data = net.conv.weight.data * net.mask


def clamp_and_assign(net):
    net.conv.weight.data = net.conv.weight.data.clamp_(-0.1, 0.1)


def max_norm(net):
    net.head.weight.data = torch.renorm(net.head.weight.data, 2, 0, 0.1)


def shift_one_filter(net):
    net.conv.weight.data[0] += 0.1


def decay_a_buffer(net):
    net.mask.data = 0.5 * net.mask.data + net.conv.weight.detach()


class Net(nn.Module):
    def __init__(self, write, after):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.Linear(4, 3)
        self.register_buffer("mask", (torch.randn(4, 4, 3, 3) > 0).float())
        self.write, self.after = write, after

    def forward(self, x):
        if not self.after:
            self.write(self)
        y = self.head(self.norm(self.conv(x)).square().mean((2, 3))) + self.mask.sum()
        if self.after:
            self.write(self)
        return y


WRITES = [mask_in_place, mask_and_assign, clamp_and_assign, max_norm, shift_one_filter, decay_a_buffer]


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize(("training", "after"), [(False, False), (False, True), (True, False)])
def test_results_weights_and_gradients_are_eagers(write, training, after):
    torch.manual_seed(0)
    net, x = Net(write, after).train(training), torch.randn(2, 4, 6, 6)
    eager, fast = copy.deepcopy(net), sw.compile(net, fullgraph=True)
    for _ in range(3):
        with torch.set_grad_enabled(training):
            results = fast(x), eager(x)
        torch.testing.assert_close(*results)
        torch.testing.assert_close(net.state_dict(), eager.state_dict())
        if training:
            sum(result.square().sum() for result in results).backward()
            gradients = [[weight.grad for weight in each.parameters()] for each in (net, eager)]
            torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-3)

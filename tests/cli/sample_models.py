"""Factories that the tests name on the command line."""

import os
import sys

import torch
from torch import nn


def classifier():
    print("a factory may print")
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Dropout(0.5),
        nn.Linear(8, 10),
    )


def deep():
    layers = [nn.Conv2d(3, 16, 1)]
    for _ in range(20):
        layers += [nn.Conv2d(16, 16, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU()]
    return nn.Sequential(*layers)


class Pair(nn.Module):
    """Two inputs, two outputs, and a `view` that fails in channels last."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 4, 1)

    def forward(self, x, y):
        z = self.conv(x) + y
        return {"map": z, "flat": z.view(len(z), -1) * 2}


def pair():
    return Pair(), (torch.randn(2, 4, 5, 5), torch.randn(2, 4, 5, 5))


def _in_worker(name):
    return sys.argv[-1:] == [name]


def crashes_in_our_worker():
    if _in_worker("stridewise"):
        os._exit(3)
    return nn.Conv2d(3, 4, 1)


def differs_in_our_worker():
    return nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU() if _in_worker("stridewise") else nn.Identity())


def not_a_model():
    return 7


def broken():
    raise KeyError("no such layer")

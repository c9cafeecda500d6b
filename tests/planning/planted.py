"""Engines made to order, and a small convolution to offer them."""

import time
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F

import stridewise as sw
from stridewise import engines
from stridewise.ir.ops import Conv


def right(problem, inputs, outputs, workspace):
    for output, result in zip(outputs, engines.aten.reference(problem.op, *inputs), strict=True):
        output.copy_(result)


def slow(seconds):
    def run(*arguments):
        time.sleep(seconds)
        right(*arguments)

    return run


@dataclass
class Planted:
    """With the default cost, the heuristics put it first."""

    name: str = "planted"
    run: object = right
    notes: tuple = ()
    workspace: int = 0
    cost: float = 0.0
    variants: int = 1
    version: str = "1.0"
    ran: list = field(default_factory=list)  # the variant of each run
    api_version = engines.API_VERSION
    devices = ("cpu",)
    ops = (Conv,)

    def offer(self, problem):
        def candidate(variant):
            def run(*arguments):
                self.ran.append(variant)
                self.run(problem, *arguments)

            host = engines.Host(run, self.workspace)
            return engines.Candidate(lambda: host, {"variant": variant}, self.cost, frozenset(self.notes))

        return list(map(candidate, range(self.variants)))


def only(*names, **fields):
    """A policy that leaves a convolution to the named engines."""
    others = [engine.name for engine in engines.registered() if engine.name not in names]
    return sw.Policy(exclude_engines=others, **fields)


class Case:
    """relu(conv(x, w) + b)."""

    def __init__(self, channels=8, size=10, taps=3, constant=False, activation="relu", dtype=torch.float32, outputs=16):
        generator = torch.Generator().manual_seed(0)
        shapes = (1, channels, size, size), (outputs, channels, taps, taps), (outputs,)
        self.x, self.w, self.b = tensors = [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]
        self.graph = g = sw.Graph()
        X, W, B = g.tensor_like(self.x), g.tensor_like(self.w, constant), g.tensor_like(self.b, constant)
        y = g.bias(g.conv_fprop(X, W, padding=taps // 2), B)
        g.output(getattr(g, activation)(y) if activation else y)
        self.arrays, self._activation = dict(zip((X, W, B), tensors, strict=True)), activation

    def expected(self):
        y = F.conv2d(self.x.double(), self.w.double(), self.b.double(), padding=self.w.shape[-1] // 2)
        return getattr(F, self._activation)(y) if self._activation else y

    def assert_right(self, plan, **arguments):
        (y,), expected = plan.execute(self.arrays, **arguments), self.expected()
        assert (y - expected).norm() <= 1e-5 * expected.norm()
        return y

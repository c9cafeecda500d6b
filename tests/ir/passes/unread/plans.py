"""Functions of tensors as plans, with no capture by Dynamo."""

import copy

import torch

from stridewise import Policy, layout
from stridewise.compat.tracing import trace
from stridewise.engines.dtypes import FROM_TORCH
from stridewise.ir.passes.pipeline import optimized
from stridewise.ir.passes.simplify import live
from stridewise.pytorch.lowering import Lowered, Lowering
from stridewise.pytorch.lowering.nodes import lower_nodes
from stridewise.runtime import WeightSet
from stridewise.tuning.executable import Executable


def lowered(function, weights, inputs):
    """A graph with no output yet, and the result of `function(*weights, *inputs)` in it."""
    module, g = trace(lambda *tensors: [function(*tensors)], [*weights, *inputs]), Lowering()
    known = {}
    for index, (node, x) in enumerate(zip(module.graph.nodes, [*weights, *inputs], strict=False)):
        given = layout.Layout(x.shape, x.stride())
        known[node] = Lowered(g.input(given, FROM_TORCH[x.dtype], index < len(weights)), given)
    lower_nodes(g, module.graph.nodes, known)
    return g, known[module.graph.output_node().args[0][0]]


class Plan:
    """Of `function(*weights, *inputs)`, which gives one tensor."""

    def __init__(self, function, weights, inputs, target=None, **policy):
        self.function, self.weights = function, list(weights)
        g, (y, _) = lowered(function, weights, inputs)
        g.output(y, layout.contiguous(y.shape))
        self.executable = Executable(optimized(g), Policy(**{"fallback": False} | policy), target=target)
        self.problems = [p.problem for p in self.executable.planned if not p.step.outputs[0].storage.constant]

    def results(self, kind):
        """The shape of each step of that kind."""
        return [problem.outputs[0].shape for problem in self.problems if problem.anchor.kind == kind]

    def __call__(self, *inputs):
        return self.executable.run(inputs, WeightSet(self.weights))[0]

    def value_of(self, pick, *inputs):
        """The first value that `pick` finds at a node of the fused graph."""
        g = copy.copy(self.executable.graph)
        y = next(filter(None, map(pick, g.nodes)))
        g.outputs = [(y, layout.contiguous(y.shape))]
        g.nodes = live(g)[0]
        return Executable(g, Policy()).run(inputs, WeightSet(self.weights))[0]

    def check(self, *inputs, tolerance=1e-4):
        expected = self.function(*self.weights, *inputs)
        torch.testing.assert_close(self(*inputs), expected, equal_nan=True, rtol=tolerance, atol=tolerance)
        return expected

"""Builds candidates once for open sizes, and runs them at many, between guard zones, against the float64 reference."""

import itertools
from array import array
from typing import NamedTuple

import torch

from stridewise import layout
from stridewise.engines import Problem, TensorSpec, aten
from stridewise.engines.dtypes import FROM_TORCH, TO_TORCH
from stridewise.engines.procedure import Operand, temps_of
from stridewise.layout.sizes import Open, real_of
from stridewise.layout.space import Given, Kind, Space
from stridewise.layout.symbolic import substituted, typical
from stridewise.linking.link import Located, Sizes
from stridewise.runtime.launches import load
from tests.engines.harness import GUARD, TOLERANCE, _in_float64, guarded, make, offers


class Input(NamedTuple):
    shape: tuple
    dtype: torch.dtype = torch.float32
    last: bool = False
    constant: bool = False

    @property
    def spec(self):
        dense = (layout.channels_last if self.last else layout.contiguous)(self.shape)
        return TensorSpec(layout.canonical(dense), FROM_TORCH[self.dtype], self.constant)


def _at(space, sizes, thing):
    value = space.values(sizes)
    return substituted(thing, lambda x: value(x) if isinstance(x, Open) else real_of(value(x.bits)))


def _fences(memories):
    return torch.cat([edge.view(torch.uint8) for memory in memories for edge in (memory[:GUARD], memory[-GUARD:])])


class Built:
    """A candidate's launches as one image, in which each tensor and each temp has memory of its own."""

    def __init__(self, space, problem, candidate):
        self.space, self.problem, self.name = space, problem, f"{candidate.engine} {candidate.knobs}"
        self.native = candidate.build_open(problem)
        kept, usual = (sum(temp.size for temp in native.kept) for native in (self.native, candidate.procedure))
        assert kept <= usual + 4096, f"{self.name} packs its weights more than once"
        launches = self.native.prepare + self.native.run
        temps = list(temps_of(launches))
        buffers = [*map(Operand, range(len(problem.inputs + problem.outputs))), *temps]
        located = [Located(launch, lambda ref: (buffers.index(ref.buffer), ref.offset)) for launch in launches]
        self._bound = load(located, problem.threads, Sizes(space, 0, [temp.size for temp in temps]))

    def run(self, sizes, inputs):
        sized = self._bound.sized(array("q", sizes))
        specs = _at(self.space, sizes, self.problem.outputs)
        outputs = [guarded(spec.shape, spec.layout.strides, TO_TORCH[spec.dtype]) for spec in specs]
        spaces = [guarded((size,), (1,), torch.uint8) for size in (*sized.results, sized.scratch_size)]
        for workspace, _ in spaces:
            workspace.fill_(255)  # NaN in every float type
        memories = [memory for _, memory in outputs + spaces]
        *bases, scratch = (memory[GUARD:].data_ptr() for memory in memories)
        before = _fences(memories)
        self._bound.run(array("q", [*(x.data_ptr() for x in inputs), *bases]), scratch, sized=sized).raise_errors()
        assert torch.equal(_fences(memories), before), f"{self.name} wrote outside at {sizes}"
        return [y for y, _ in outputs]


def check_open(
    describe, usual, grid, engine=None, *, exact=False, pick=None, last=True, data=None, expect=None, tolerance=None
):
    """`describe(*sizes)` gives an operator and its `Input`s. Each candidate for the `usual` sizes is built once.

    It must leave no choice and no pin, and be right at every combination of `grid` that the operator takes.
    `data(op, tensors)` may change the inputs, and `expect(op, *tensors)` stands in for the reference.
    """
    space = Space([Given(f"n{index}", size) for index, size in enumerate(usual)], usual)

    def trace(sizes):
        op, inputs = describe(*sizes)
        specs = tuple(x.spec for x in inputs)
        results = [Input(shape, TO_TORCH[dtype], last).spec for shape, dtype in op.infer(*(s.type for s in specs))]
        return Problem(op, specs, tuple(results), threads=2, dynamic=True)

    problem = space.traced(trace)
    candidates = offers(typical(problem), engine)
    built = [Built(space, problem, candidate) for candidate in (pick(candidates) if pick else candidates)]
    assert not [str(guard) for guard in space.guards if guard.kind is not Kind.RULE]
    taken = [sizes for sizes in (usual, *itertools.product(*grid)) if not space.first_broken(sizes)]
    assert built and len(taken) > 1
    for sizes in taken:
        op, described = describe(*sizes)
        inputs = [make(*x.shape, dtype=x.dtype, last=x.last, seed=seed) for seed, x in enumerate(described)]
        if data:
            data(op, inputs)
        wide = [x.double() if x.dtype not in (torch.int64, torch.bool) else x for x in inputs]
        expected = (expect or aten.reference)(_in_float64(op), *wide)
        for each in built:
            for actual, wanted in zip(each.run(sizes, inputs), expected, strict=True):
                name = f"{each.name} at {sizes}"
                if exact or not actual.is_floating_point():
                    wanted = wanted.to(actual.dtype)
                    torch.testing.assert_close(actual, wanted, rtol=0, atol=0, equal_nan=True, msg=name)
                else:
                    limit = (tolerance or TOLERANCE[actual.dtype]) * wanted.norm() + 1e-6
                    assert (actual.double() - wanted).norm() <= limit, name

"""Runs candidates directly, between guard zones, against the float64 reference."""

import math
import zlib
from dataclasses import replace

import pytest
import torch

from stridewise import layout
from stridewise.codegen import host_target
from stridewise.engines import Declined, Problem, TensorSpec, aten, registered
from stridewise.engines.cpu.conv.border import Border
from stridewise.engines.dtypes import FROM_TORCH, TO_TORCH
from stridewise.ir.ops import Fused, Pointwise, Reduce
from stridewise.ir.types import FLOATS, DType
from stridewise.layout import Layout
from stridewise.linking.steps import Placed, Role, Step, Storage
from stridewise.runtime import Program, WeightSet

needs_kernels = pytest.mark.skipif(host_target() is None, reason="no kernels on this platform")
TOLERANCE = {torch.float64: 1e-13, torch.float32: 1e-5, torch.float16: 6e-4, torch.bfloat16: 4e-3}
GUARD = 256


def guarded(shape, strides, dtype):
    """A tensor full of a marker, with more of it on both sides; and the memory that holds it."""
    marker = math.nan if dtype.is_floating_point else 1 if dtype is torch.bool else 85
    memory = torch.full((layout.span(Layout(shape, strides)) + 2 * GUARD,), marker, dtype=dtype)
    return memory.as_strided(shape, strides, GUARD), memory


def make(*shape, dtype=torch.float32, last=False, seed=0):
    """Seeded signed data with NaN all round, so that a read outside shows in the result."""
    generator = torch.Generator().manual_seed(zlib.crc32(repr((shape, seed)).encode()))
    if dtype.is_floating_point:
        data = torch.randn(shape, generator=generator)
    else:
        data = torch.randint(-160, 160, shape, generator=generator).clamp(-128, 127)
    return guarded(shape, (layout.channels_last if last else layout.contiguous)(shape).strides, dtype)[0].copy_(data)


def problem_of(op, inputs, last=True, constant=(), threads=2):
    specs = tuple(
        TensorSpec(layout.canonical(Layout(x.shape, x.stride())), FROM_TORCH[x.dtype], index in constant)
        for index, x in enumerate(inputs)
    )
    dense = layout.channels_last if last else layout.contiguous
    results = op.infer(*(spec.type for spec in specs))
    return Problem(
        op, specs, tuple(TensorSpec(layout.canonical(dense(shape)), dtype) for shape, dtype in results), threads=threads
    )


def offers(problem, engine=None):
    """`cpu.scaled` is less exact than the others, so it must be asked for by name."""
    found = []
    for each in registered():
        takes = isinstance(problem.anchor, each.ops) and {*problem.neighbours} <= {
            *getattr(each, "takes_neighbours", ())
        }
        if each.name.startswith(engine or "cpu.") and takes and (each.name != "cpu.scaled" or engine == each.name):
            try:
                found += [replace(candidate, engine=each.name) for candidate in each.offer(problem)]
            except Declined:
                continue
    return found


def main_launch(candidate):
    return [launch for launch in candidate.procedure.run if not isinstance(launch.kernel, Border)][-1]


def run(problem, candidate, inputs):
    live = [x for x, spec in zip(inputs, problem.inputs, strict=True) if not spec.constant]
    weights = [x for x, spec in zip(inputs, problem.inputs, strict=True) if spec.constant]
    sources = []
    for index, spec in enumerate(problem.inputs):
        number = sum(other.constant == spec.constant for other in problem.inputs[:index])
        sources.append(
            Placed(Storage(Role.WEIGHT if spec.constant else Role.INPUT, index=number), 0, spec.layout, spec.dtype)
        )
    results = [
        Placed(Storage(Role.RESULT, index=i), 0, spec.layout, spec.dtype) for i, spec in enumerate(problem.outputs)
    ]
    step = Step(candidate.procedure, tuple(sources), tuple(results), object())
    program = Program(
        [step], [p.storage for p in sources if p.storage.role is Role.INPUT], results, problem.threads, "cpu"
    )
    outputs = [guarded(spec.shape, spec.layout.strides, TO_TORCH[spec.dtype]) for spec in problem.outputs]
    workspace, around = guarded((program.workspace_size,), (1,), torch.uint8)
    workspace.fill_(255)  # NaN in every float type
    fences = [memory for _, memory in outputs] + [around]
    before = [torch.cat([memory[:GUARD], memory[-GUARD:]]).view(torch.uint8) for memory in fences]
    program.run(live, WeightSet(weights), [y for y, _ in outputs], workspace)
    for memory, expected in zip(fences, before, strict=True):
        assert torch.equal(torch.cat([memory[:GUARD], memory[-GUARD:]]).view(torch.uint8), expected), "wrote outside"
    return [y for y, _ in outputs]


def _in_float64(op):
    if isinstance(op, Pointwise):
        return replace(op, compute=DType.float64, dtypes=tuple(DType.float64 if d in FLOATS else d for d in op.dtypes))
    if isinstance(op, Fused):
        return replace(op, epilogue=_in_float64(op.epilogue), prologue=_in_float64(op.prologue))
    return replace(op, prologue=_in_float64(op.prologue)) if isinstance(op, Reduce) else op


def check(op, inputs, engine=None, exact=False, pick=None, **options):
    """Every candidate of the engine, or those that `pick` selects from them, gives the reference's results."""
    problem = problem_of(op, inputs, **options)
    expected = aten.reference(_in_float64(op), *(x.double() for x in inputs))
    candidates = offers(problem, engine)
    assert candidates
    for candidate in pick(candidates) if pick else candidates:
        for actual, wanted in zip(run(problem, candidate, inputs), expected, strict=True):
            name = f"{candidate.engine} {candidate.knobs}"
            if exact or not actual.is_floating_point():
                torch.testing.assert_close(actual, wanted.to(actual.dtype), rtol=0, atol=0, equal_nan=True, msg=name)
            else:
                assert (actual.double() - wanted).norm() <= TOLERANCE[actual.dtype] * wanted.norm(), name


def best_of_each(candidates):
    return list({c.engine: c for c in sorted(candidates, key=lambda c: -c.cost)}.values())

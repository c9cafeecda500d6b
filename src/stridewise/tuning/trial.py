"""Runs candidates for one problem on scratch tensors, to check them and to time them."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from stridewise import layout
from stridewise.codegen import Address, Int, Kernel, host_target
from stridewise.codegen.kernel import VOID
from stridewise.engines import Call, Candidate, Problem, TensorSpec
from stridewise.engines.dtypes import TO_TORCH
from stridewise.engines.procedure import Launch
from stridewise.ir.ops import Pointwise
from stridewise.ir.ops.integers import Divisor
from stridewise.ir.types import FLOATS, DType
from stridewise.linking.steps import Placed, Role, Step, Storage
from stridewise.native.arena import ALIGNMENT, aligned
from stridewise.runtime import Program, WeightSet, run_launches
from stridewise.runtime.launches import address_of
from stridewise.runtime.memory import allocate_bytes
from stridewise.tuning.agreement import Reference

GUARD_BYTES = 64 << 10
_POISON = 0xFF  # a NaN in every floating-point type, so a value that is read from a guard or never written shows


def can_try(problem: Problem) -> bool:
    """Random numbers are no stand-in for indices, or for a divisor."""
    if isinstance(problem.op, Divisor):
        return False
    indexed = any(spec.dtype in (DType.int64, DType.int32) for spec in problem.inputs[: problem.arity])
    return not indexed or isinstance(problem.anchor, Pointwise)


@contextlib.contextmanager
def plain_torch(device: str) -> Iterator[None]:
    """Planning happens inside the caller's modes."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.partition(":")[0], enabled=False):
        with contextlib.nullcontext() if device == "cpu" else torch.cuda.device(device):
            yield


class Guarded:
    """Poisoned bytes between two guard zones."""

    def __init__(self, size: int, device: str) -> None:
        self.size, self.memory = size, allocate_bytes(size + 2 * GUARD_BYTES, device).fill_(_POISON)
        self.inner = self.memory[GUARD_BYTES : GUARD_BYTES + aligned(size)]

    @staticmethod
    def holding(spec: TensorSpec, device: str) -> "Guarded":
        return Guarded(layout.span(spec.layout) * spec.dtype.size, device)

    def elements(self, spec: TensorSpec) -> torch.Tensor:
        return self.inner[: self.size].view(TO_TORCH[spec.dtype])

    def tensor(self, spec: TensorSpec) -> torch.Tensor:
        return self.elements(spec).as_strided(spec.shape, spec.layout.strides)

    def guards_intact(self) -> bool:
        return _is_poison(self.memory[:GUARD_BYTES]) and _is_poison(self.memory[GUARD_BYTES + self.size :])

    def gaps_intact(self, spec: TensorSpec) -> bool:
        """Whether the memory between a strided tensor's elements is untouched."""
        if layout.is_dense(spec.layout):
            return True
        rest, size = self.inner.clone(), spec.dtype.size
        rest.as_strided((*spec.shape, size), (*(stride * size for stride in spec.layout.strides), 1)).fill_(_POISON)
        return _is_poison(rest)


def _is_poison(memory: torch.Tensor) -> bool:
    return memory.min().item() == _POISON


def _fill(elements: torch.Tensor, problem: Problem, position: int, generator: torch.Generator) -> None:
    """Signed data, scaled so that a product's results are near 1, where no activation hides an error."""
    dtype = problem.inputs[position].dtype
    if position in problem.wanted.values():
        elements.fill_(True)
    elif dtype in FLOATS:
        terms = problem.flops / (2 * problem.outputs[0].layout.numel) if position == 1 else 1
        bound = math.sqrt(3 / max(terms, 1))
        elements.uniform_(-bound, bound, generator=generator)
    elif dtype is DType.int8 and problem.outputs[0].dtype is not DType.int8:
        elements.random_(-128, 128, generator=generator)
    else:  # small, or an int8 result would saturate everywhere
        elements.random_(*{DType.bool: (0, 2), DType.uint8: (0, 4)}.get(dtype, (-3, 4)), generator=generator)


class _Memory(NamedTuple):
    start: Address
    size: Int


@dataclass(frozen=True)
class _Evict:
    """Removes `size` bytes at `start` from every level of cache."""

    def emit(self, k: Kernel) -> None:
        a = k.read(_Memory)
        start = a.start
        with k.loop(0, a.size, ALIGNMENT) as offset:
            k.call("llvm.x86.clflushopt", VOID, (start + offset).address)
        k.call("llvm.x86.sse2.mfence", VOID)


class Trial:
    """Scratch inputs and outputs for a problem. Use it under `plain_torch`."""

    def __init__(self, problem: Problem) -> None:
        self._problem, device = problem, problem.device
        generator = torch.Generator(device).manual_seed(0)
        self._inputs = [Guarded.holding(spec, device) for spec in problem.inputs]
        for position, (guarded, spec) in enumerate(zip(self._inputs, problem.inputs, strict=True)):
            _fill(guarded.elements(spec), problem, position, generator)
        self._pristine = [guarded.memory.clone() for guarded in self._inputs]
        self._outputs = [Guarded.holding(spec, device) for spec in problem.outputs]
        self._out = [guarded.tensor(spec) for guarded, spec in zip(self._outputs, problem.outputs, strict=True)]
        tensors = [guarded.tensor(spec) for guarded, spec in zip(self._inputs, problem.inputs, strict=True)]
        self._live = [x for x, spec in zip(tensors, problem.inputs, strict=True) if not spec.constant]
        self._weights = WeightSet([x for x, spec in zip(tensors, problem.inputs, strict=True) if spec.constant])
        self._reference = Reference(problem, tensors, [y.dtype for y in self._out])

    def link(self, candidate: Candidate) -> Program:
        problem = self._problem
        inputs: list[Placed] = []
        for spec in problem.inputs:
            role = Role.WEIGHT if spec.constant else Role.INPUT
            index = sum(placed.storage.role is role for placed in inputs)
            inputs.append(Placed(Storage(role, index=index), 0, spec.layout, spec.dtype))
        results = [
            Placed(Storage(Role.RESULT, guarded.size, index), 0, spec.layout, spec.dtype)
            for index, (guarded, spec) in enumerate(zip(self._outputs, problem.outputs, strict=True))
        ]
        step = Step(candidate.procedure, tuple(inputs), tuple(results), candidate)
        live = [placed.storage for placed in inputs if placed.storage.role is Role.INPUT]
        return Program([step], live, results, problem.threads, problem.device)

    def check(self, candidate: Candidate, program: Program) -> tuple[str | None, float]:
        """Run it once. Returns its fault, if it has one, and the seconds that it took."""
        workspace = Guarded(candidate.workspace_size, self._problem.device)
        for guarded in self._outputs:
            guarded.memory.fill_(_POISON)
        seconds: dict[Step, float] = {}
        try:
            program.run(self._live, self._weights, self._out, workspace.inner, seconds)
        finally:
            inputs_changed = self._restore_inputs()
        outputs = zip(self._outputs, self._problem.outputs, strict=True)
        if not all(guarded.guards_intact() and guarded.gaps_intact(spec) for guarded, spec in outputs):
            fault: str | None = "it writes outside its outputs"
        elif not workspace.guards_intact():
            fault = "it writes outside its workspace"
        elif inputs_changed:
            fault = "it writes to its inputs, or beside them"
        else:
            fault = self._reference.complaint(self._out, candidate.notes)
        return fault, sum(seconds.values())

    def _restore_inputs(self) -> bool:
        changed = False
        for guarded, pristine in zip(self._inputs, self._pristine, strict=True):
            if not torch.equal(guarded.memory.view(torch.int64), pristine.view(torch.int64)):
                guarded.memory.copy_(pristine)
                changed = True
        return changed

    def seconds(self, program: Program) -> float:
        """The time of one run as inside a model: the activations in cache, and the constant weights not."""
        # A `Call` allocates its results, and is not charged for a copy that a plan of one step would not make.
        out = None if isinstance(program.steps[0].procedure, Call) else self._out
        if self._problem.device != "cpu":
            start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            program.run(self._live, self._weights, out)
            stop.record()
            stop.synchronize()
            return start.elapsed_time(stop) / 1e3
        self._evict_weights(program)
        seconds: dict[Step, float] = {}
        program.run(self._live, self._weights, out, seconds=seconds)
        return sum(seconds.values())

    def _evict_weights(self, program: Program) -> None:
        """Where there is no instruction for it, the other candidates' turns at least empty the nearer caches."""
        target = host_target()
        if target is not None and "clflushopt" in target.machine.features:
            kept = [x for x in program.bind(self._weights)[0] if layout.is_dense(layout.Layout(x.shape, x.stride()))]
            run_launches([Launch(_Evict(), _Memory(address_of(x), x.nbytes), 1) for x in kept])

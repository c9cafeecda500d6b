"""What the CPU engines share: the list of launches under construction, and how work is cut into items."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from stridewise.codegen import Target, host_target
from stridewise.codegen.compiler import Generator
from stridewise.engines.arrays import Array, ceil_div
from stridewise.engines.procedure import Launch, Native, Operand, Ref, Temp
from stridewise.engines.protocol import API_VERSION, Candidate, Problem
from stridewise.errors import AllocationError
from stridewise.ir.ops import Op
from stridewise.ir.types import DType
from stridewise.layout import Layout, span

ITEM_ELEMENTS = 8192  # for a kernel that memory bounds: enough to hide the claiming of an item, few enough to balance
# A nominal core, and what each thread adds to a launch: its turn at the counters, and lines fetched from other cores.
_FLOPS_PER_SECOND, _BYTES_PER_SECOND, SECONDS_PER_THREAD = 100e9, 20e9, 0.15e-6


def threads_paid_for(problem: Problem) -> int:
    """On n threads a step takes about work / n + n * SECONDS_PER_THREAD, which is least at this n."""
    moved = sum(spec.layout.numel * spec.dtype.size for spec in problem.inputs + problem.outputs)
    work = problem.flops / _FLOPS_PER_SECOND + moved / _BYTES_PER_SECOND
    return max(round(math.sqrt(work / SECONDS_PER_THREAD)), 1)


def even_block(extent: int, limit: int, multiple: int = 1) -> int:
    """A block size of about `limit` at most, in whole multiples, that cuts `extent` into nearly equal parts."""
    units = max(ceil_div(extent, multiple), 1)
    return ceil_div(units, ceil_div(units, max(limit // multiple, 1))) * multiple


def target_of(problem: Problem) -> Target:
    assert problem.target is not None, "a CPU engine serves no device on this platform"
    return problem.target


class Builder:
    """Collects a step's launches. Those that `defer` is given run after all others."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.target = problem, target_of(problem)
        self._paid = threads_paid_for(problem)
        self.threads = min(problem.threads, self._paid)  # how many to cut the work for
        arrays = [Array(Ref(Operand(i)), *spec) for i, spec in enumerate(problem.inputs + problem.outputs)]
        self.inputs = arrays[: len(problem.inputs)]
        self.outputs = [array._replace(constant=False) for array in arrays[len(problem.inputs) :]]
        self._run: list[Launch] = []
        self._prepare: list[Launch] = []
        self._deferred: list[Callable[[], None]] = []

    def temp(self, layout: Layout, dtype: DType, constant: bool = False) -> Array:
        """Workspace, or with `constant` memory that launches with `ahead` fill."""
        return Array(Ref(Temp(span(layout) * dtype.size)), layout, dtype, constant)

    def launch(
        self, kernel: Generator, arguments: tuple[Any, ...], items: int, scratch: int = 0, ahead: bool = False
    ) -> None:
        """With `ahead` the launch reads only constants, and runs only when they change."""
        if items:
            launch = Launch(kernel, arguments, items, scratch, 0 if ahead else self._paid)
            (self._prepare if ahead else self._run).append(launch)

    def defer(self, add_launches: Callable[[], None], last: bool = False) -> None:
        """What is deferred later runs sooner, unless it must be the `last`."""
        self._deferred.insert(0 if last else len(self._deferred), add_launches)

    def finish(self) -> Native:
        for add_launches in reversed(self._deferred):
            add_launches()
        return Native(tuple(self._run), self.problem.threads, tuple(self._prepare))


def check_result_fits(b: Builder) -> None:
    """Tables grow with the result, so one that could never be allocated is refused before they are built."""
    result = b.outputs[0]
    if max(result.shape) * 64 > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise AllocationError(
            f"{b.problem.anchor.kind}: a result of shape {list(result.shape)} is too large for memory"
        )


def candidate(
    problem: Problem, add_launches: Callable[..., None], knobs: Mapping[str, Any] | None = None, **fields: Any
) -> Candidate:
    """A candidate that `add_launches(builder, **knobs)` builds."""

    def build() -> Native:
        builder = Builder(problem)
        add_launches(builder, **(knobs or {}))
        return builder.finish()

    return Candidate(build, knobs or {}, **fields)


class CpuEngine:
    """An engine with one way to do things defines `add_launches`; one with knobs or limits overrides `offer`."""

    name: str
    ops: tuple[type[Op], ...]
    api_version = API_VERSION
    takes_zero_point = True
    revision = 1  # an engine raises its own when its kernels or knobs change so much that old timings mislead

    @property
    def devices(self) -> tuple[str, ...]:
        return ("cpu",) if host_target() else ()

    def add_launches(self, b: Builder) -> None:
        raise NotImplementedError

    def offer(self, problem: Problem) -> Sequence[Candidate]:
        return [candidate(problem, self.add_launches)]

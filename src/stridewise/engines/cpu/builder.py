"""What the CPU engines share: the list of launches under construction, and how work is cut into items."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from stridewise.codegen import Target, host_target
from stridewise.codegen.compiler import Generator
from stridewise.engines.arrays import Array, ceil_div
from stridewise.engines.procedure import Launch, Native, Operand, Ref, Table, Temp
from stridewise.engines.protocol import API_VERSION, Candidate, Problem
from stridewise.errors import AllocationError
from stridewise.ir.ops import Op
from stridewise.ir.types import DType
from stridewise.layout import Layout, span
from stridewise.layout.symbolic import Size, has_elements, is_open, known, maximum, pinned, space_of, typical
from stridewise.system import host

ITEM_ELEMENTS = 8192  # for a kernel that memory bounds: enough to hide the claiming of an item, few enough to balance
# A nominal core, and what each thread adds to a launch: its turn at the counters, and lines fetched from other cores.
_FLOPS_PER_SECOND, _BYTES_PER_SECOND, SECONDS_PER_THREAD = 100e9, 20e9, 0.15e-6


def rounded_root(size: Size) -> Size:
    """Of a quarter of `size`, which spares a fraction."""
    return ((size.space.apply("isqrt", size) if is_open(size) else math.isqrt(size)) + 1) // 2


def threads_paid_for(problem: Problem) -> int:
    """On n threads a step takes about work / n + n * SECONDS_PER_THREAD, which is least at this n."""
    moved = sum(spec.layout.numel * spec.dtype.size for spec in problem.inputs + problem.outputs)
    flops = problem.flops + moved * round(_FLOPS_PER_SECOND / _BYTES_PER_SECOND)
    return maximum(rounded_root(flops // round(_FLOPS_PER_SECOND * SECONDS_PER_THREAD / 4)), 1)


def even_block(extent: int, limit: int, multiple: int = 1) -> int:
    """A block size of about `limit` at most, in whole multiples, that cuts `extent` into nearly equal parts."""
    units = maximum(ceil_div(extent, multiple), 1)
    return maximum(ceil_div(units, ceil_div(units, maximum(limit // multiple, 1))), 1) * multiple


def target_of(problem: Problem) -> Target:
    assert problem.target is not None, "a CPU engine serves no device on this platform"
    return problem.target


class Builder:
    """Collects a step's launches. Those that `defer` is given run after all others of their case.

    With open sizes, the code that adds launches runs once for each case of its branches on them, and a call skips the
    launches of the cases that do not apply. Each case costs a kernel, so a heuristic should look at `typical`.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem, self.target = problem, target_of(problem)
        self._space = space_of((problem.op, problem.inputs, problem.outputs)) if problem.dynamic else None
        self.typical: Problem = typical(problem) if self._space else problem
        self._paid = threads_paid_for(problem)
        self.threads = problem.threads if self._space else min(problem.threads, self._paid)  # to cut the work for
        arrays = [Array(Ref(Operand(i)), *spec) for i, spec in enumerate(problem.inputs + problem.outputs)]
        self.wanted = {name: arrays[position] for name, position in problem.wanted.items()}
        self.inputs = arrays[: len(problem.inputs) - len(self.wanted)]
        self.outputs = [array._replace(constant=False) for array in arrays[len(problem.inputs) :]]
        self._run: list[Launch] = []
        self._prepare: list[Launch] = []
        self._temps: list[Temp] = []
        self._deferred: list[Callable[[], None]] = []

    def temp(self, layout: Layout, dtype: DType, constant: bool = False) -> Array:
        """Workspace, or with `constant` memory that launches with `ahead` fill."""
        self._temps.append(temp := Temp(span(layout) * dtype.size))
        return Array(Ref(temp), layout, dtype, constant and not is_open(temp.size))

    def in_cases(self, add_launches: Callable[[], None], shape: Sequence[Size]) -> None:
        """For work on this shape, unless it is empty. Its cases do not multiply with those of what comes after."""
        self._cases(lambda: self._case(add_launches), has_elements(shape))

    def _cases(self, add_case: Callable[[], None], wanted: Any) -> None:
        if not known(wanted == 0):
            self._space.cases(add_case, wanted) if self._space else add_case()

    def _case(self, add_launches: Callable[[], None]) -> None:
        """Where the case does not apply, its launches have no items and its temps no bytes."""
        launches, temps, deferred = len(self._run), len(self._temps), len(self._deferred)
        add_launches()
        while len(self._deferred) > deferred:
            self._deferred.pop()()
        if self._space:
            applies = self._space.case
            sized = {temp: Temp(temp.size * applies) for temp in self._temps[temps:] if is_open(temp.size)}
            self._run[launches:] = (launch.on(sized, applies) for launch in self._run[launches:])
            self._temps[temps:] = sized.values()

    def launch(
        self, kernel: Generator, arguments: tuple[Any, ...], items: int, scratch: int = 0, ahead: bool = False
    ) -> None:
        """With `ahead` the launch reads only constants, and runs only when they change."""
        if not known(items == 0):
            kernel = pinned(kernel) if self._space else kernel
            launch = Launch(kernel, arguments, items, scratch, 0 if ahead else self._paid)
            (self._prepare if ahead else self._run).append(launch)

    def defer(self, add_launches: Callable[[], None], last: bool = False) -> None:
        """What is deferred later runs sooner, unless it must be the `last`."""
        self._deferred.insert(0 if last else len(self._deferred), add_launches)

    def finish(self) -> Native:
        while self._deferred:
            self._deferred.pop()()
        return Native(tuple(self._run), self.problem.threads, tuple(self._prepare))

    def built(self, add_launches: Callable[["Builder"], None]) -> Native:
        """The step with all its cases. Those that prepare the same share it, so that weights are packed once."""
        prepared: dict[Hashable, tuple[Temp, ...]] = {}
        run: list[Launch] = []
        prepare: list[Launch] = []

        def add_case() -> None:
            self._run, self._prepare = [], []
            self._case(lambda: add_launches(self))
            case = self.finish()
            kept = prepared.setdefault(self._space and _recipe(case), case.kept)
            prepare.extend(case.prepare if kept is case.kept else ())
            run.extend(
                case.run if kept is case.kept else (x.on(dict(zip(case.kept, kept, strict=True))) for x in case.run)
            )

        self._cases(add_case, maximum(0, *(has_elements(y.shape) for y in self.outputs)))
        return Native(tuple(run), self.problem.threads, tuple(prepare))


def _recipe(case: Native) -> Hashable:
    def spelled(word: Any) -> Hashable:
        if not isinstance(word, Ref):
            return repr(word)
        buffer = word.buffer
        if isinstance(buffer, Temp):
            return case.kept.index(buffer), buffer.size, word.offset
        return buffer.array.tobytes() if isinstance(buffer, Table) else buffer, word.offset

    return tuple((x.kernel, x.signature, x.items, *map(spelled, x.words)) for x in case.prepare)


def check_result_fits(b: Builder) -> None:
    """Tables grow with the result, so one that could never be allocated is refused before they are built."""
    result = b.outputs[0]
    if max(typical(result.shape)) * 64 > host.memory_bytes():
        raise AllocationError(
            f"{b.problem.anchor.kind}: a result of shape {list(result.shape)} is too large for memory"
        )


def candidate(
    problem: Problem, add_launches: Callable[..., None], knobs: Mapping[str, Any] | None = None, **fields: Any
) -> Candidate:
    """A candidate that `add_launches(builder, **knobs)` builds."""

    def build(problem: Problem = problem) -> Native:
        return Builder(problem).built(lambda b: add_launches(b, **(knobs or {})))

    if knobs and knobs.get("pairs") and target_of(problem).slow_half_dot:
        fields["general"] = True
    return Candidate(build, knobs or {}, build_open=build, **fields)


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

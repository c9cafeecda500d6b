"""What the CPU engines share: arrays, the list of launches under construction, and how work is cut into items."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from stridewise import codegen
from stridewise.codegen import Target, Type, host_target
from stridewise.codegen.compiler import Generator
from stridewise.engines.procedure import Launch, Native, Operand, Ref, Temp
from stridewise.engines.protocol import API_VERSION, Candidate, Problem
from stridewise.ir.ops import Op, View
from stridewise.ir.types import DType, Shape
from stridewise.layout import Layout, span

TYPES: dict[DType, Type] = {
    DType.float64: codegen.F64,
    DType.float32: codegen.F32,
    DType.float16: codegen.F16,
    DType.bfloat16: codegen.BF16,
    DType.int64: codegen.I64,
    DType.int32: codegen.I32,
    DType.int16: codegen.I16,
    DType.int8: codegen.I8,
    DType.uint8: codegen.U8,
    DType.bool: codegen.BOOL,
}
ITEM_ELEMENTS = 8192  # for a kernel that memory bounds: enough to hide the claiming of an item, few enough to balance


def ceil_div(a: Any, b: Any) -> Any:
    return (a + (b - 1)) // b


def even_block(extent: int, limit: int, multiple: int = 1) -> int:
    """A block size of about `limit` at most, in whole multiples, that cuts `extent` into nearly equal parts."""
    units = max(ceil_div(extent, multiple), 1)
    return ceil_div(units, ceil_div(units, max(limit // multiple, 1))) * multiple


def numbered(name: str, values: Iterable[Any]) -> dict[str, Any]:
    """Arguments name0, name1, ..."""
    return {f"{name}{index}": value for index, value in enumerate(values)}


def current_target() -> Target:
    target = host_target()
    assert target is not None, "a CPU engine serves no device on this platform"
    return target


class Array(NamedTuple):
    """A tensor that launches can point to."""

    ref: Ref
    layout: Layout
    dtype: DType
    constant: bool = False

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def strides(self) -> Shape:
        return self.layout.strides

    @property
    def type(self) -> Type:
        return TYPES[self.dtype]

    def at(self, offset: int, shape: Iterable[int], strides: Iterable[int]) -> "Array":
        """Another view of the same memory, `offset` elements on."""
        return self._replace(ref=self.ref.moved(offset * self.dtype.size), layout=Layout(shape, strides))

    def viewed(self, op: View) -> "Array":
        viewed = op.view(self.layout)
        assert viewed is not None, (op, self.layout)
        return self.at(viewed[1], viewed[0].shape, viewed[0].strides)


class Builder:
    """Collects a step's launches. Those that `defer` is given run after all others."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.target, self.threads = problem, current_target(), problem.threads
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
        self, kernel: Generator, arguments: Mapping[str, Any], items: int, scratch: int = 0, ahead: bool = False
    ) -> None:
        """With `ahead` the launch reads only constants, and runs only when they change."""
        if items:
            (self._prepare if ahead else self._run).append(Launch(kernel, arguments, items, scratch))

    def defer(self, add_launches: Callable[[], None]) -> None:
        self._deferred.append(add_launches)

    def finish(self) -> Native:
        for add_launches in reversed(self._deferred):
            add_launches()
        return Native(tuple(self._run), self.threads, tuple(self._prepare))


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

    @property
    def devices(self) -> tuple[str, ...]:
        return ("cpu",) if host_target() else ()

    def add_launches(self, b: Builder) -> None:
        raise NotImplementedError

    def offer(self, problem: Problem) -> Sequence[Candidate]:
        return [candidate(problem, self.add_launches)]

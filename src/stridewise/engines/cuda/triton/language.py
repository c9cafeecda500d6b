"""Triton kernels, traced from Python.

A kernel's formula and its operands differ from step to step, so its source is recorded from ordinary Python: operators
on a `Var` add a line, a Python loop unrolls, and `Kernel.range` emits a loop. Every block has two dimensions.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from stridewise.engines.arrays import Array
from stridewise.engines.procedure import Ref
from stridewise.ir.types import DType

Action = Callable[[list[int]], None]  # queues work on the current stream, given the addresses that it asked for

# How each dtype lies in memory. bfloat16 is converted by its bits, because the interpreter's own conversion truncates.
STORED = {dtype: dtype.value for dtype in DType} | {DType.bfloat16: "int16", DType.bool: "uint8"}


@dataclass(frozen=True)
class Source:
    """A Triton function. It takes pointers to `pointers`, then `bounds` integers of type `index`."""

    name: str
    text: str
    pointers: tuple[str, ...]
    bounds: int
    index: str
    warps: int


class Launch(NamedTuple):
    source: Source
    refs: tuple[Ref, ...]
    bounds: tuple[int, ...]
    programs: int


def _spell(operand: Any) -> str:
    return f'float("{operand}")' if isinstance(operand, float) and not math.isfinite(operand) else str(operand)


def _operator(symbol: str, neutral: int | None = None, swap: bool = False) -> Callable[[Var, Any], Var]:
    def apply(a: Var, b: Any) -> Var:
        if type(b) is int and b == neutral:
            return a
        return a.kernel.let(f"{_spell(b)} {symbol} {a}" if swap else f"{a} {symbol} {_spell(b)}")

    return apply


class Var:
    """A value in a kernel. Integer `//` and `%` round towards zero, so they are used on non-negative values only."""

    def __init__(self, kernel: Kernel, name: str) -> None:
        self.kernel, self.name = kernel, name

    def __str__(self) -> str:
        return self.name

    __add__, __sub__, __mul__, __floordiv__ = map(_operator, ("+", "-", "*", "//"), (0, 0, 1, 1))
    __radd__, __rsub__, __rmul__ = _operator("+", 0, True), _operator("-", None, True), _operator("*", 1, True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", None, True)
    __mod__, __and__, __or__, __lshift__, __rshift__ = map(_operator, ("%", "&", "|", "<<", ">>"))
    __lt__, __le__, __gt__, __ge__, eq, ne = map(_operator, ("<", "<=", ">", ">=", "==", "!="))

    def __neg__(self) -> Var:
        return self * -1  # Triton's own is 0 - x, which loses the sign of a zero

    def to(self, name: str) -> Var:
        return self.kernel.let(f"{self}.to(tl.{name})")

    def bits(self, name: str) -> Var:
        return self.kernel.let(f"{self}.to(tl.{name}, bitcast=True)")

    def where(self, then: Any, otherwise: Any) -> Var:
        return self.kernel.call("where", self, then, otherwise)

    def sum(self, axis: int) -> Var:
        return self.kernel.let(f"block_sum({self}, {axis}, keep_dims=True)")

    def max(self, axis: int) -> Var:
        """It passes over NaN."""
        return self.kernel.let(f"block_max({self}, {axis}, keep_dims=True)")

    def fmod(self, divisor: Var) -> Var:
        return self.kernel.let(f"fmod({self}, {divisor})")

    def assign(self, value: Var) -> None:
        """Change a `Kernel.variable`. The value has its shape and type."""
        self.kernel.emit(f"{self} = {value}")


def all_of(*conditions: Var | None) -> Var | None:
    """The conjunction of conditions, of which None always holds."""
    result = None
    for condition in conditions:
        if condition is not None:
            result = condition if result is None else result & condition
    return result


def unravel(flat: Any, sizes: Sequence[int]) -> list[Any]:
    """The coordinates of a row-major position."""
    return [flat // math.prod(sizes[dim + 1 :]) % size for dim, size in enumerate(sizes)]


def flat_position(coordinates: Sequence[Any], sizes: Sequence[int]) -> Any:
    """The reverse of `unravel`."""
    return sum(position * math.prod(sizes[dim + 1 :]) for dim, position in enumerate(coordinates))


class Kernel:
    """A kernel being traced. With `wide`, positions are counted in 64 bits."""

    def __init__(self, name: str, wide: bool) -> None:
        self.name, self.index = name, "int64" if wide else "int32"
        self._lines: list[str] = []
        self._depth = 1
        self._pointers: dict[tuple[Ref, DType], Var] = {}
        self._bounds: list[int] = []
        self.program = self.call("program_id", 0).to(self.index)
        self._origin = self.full(0, self.index)

    def emit(self, line: str) -> None:
        self._lines.append("    " * self._depth + line)

    def let(self, expression: str) -> Var:
        result = Var(self, f"v{len(self._lines)}")
        self.emit(f"{result} = {expression}")
        return result

    def call(self, function: str, *operands: Any) -> Var:
        """A function of `triton.language`."""
        return self.let(f"tl.{function}({', '.join(map(_spell, operands))})")

    def full(self, number: float, name: str, shape: tuple[int, int] = (1, 1)) -> Var:
        block = self.call("full", list(shape), number, f"tl.{name}")
        return -block if number == 0 and math.copysign(1, number) < 0 else block

    def variable(self, first: Var, shape: tuple[int, int]) -> Var:
        """A block that `assign` may change, in a loop too."""
        return self.call("broadcast_to", first, list(shape))

    def lanes(self, count: int, axis: int) -> Var:
        """0 to `count`, a power of two, along an axis of the block."""
        return self.let(f"tl.arange(0, {count}).to(tl.{self.index})[{'None, :' if axis else ':, None'}]")

    def bound(self, size: int) -> Var:
        """A size that is passed at the launch, so that one kernel serves many.

        Its power of two stays in the source: Triton only uses vectors under a mask that it knows to fall between them.
        """
        factor = math.gcd(size, 16)
        self._bounds.append(size // factor)
        return Var(self, f"n{len(self._bounds) - 1}").to(self.index) * factor

    def range(self, count: int, unroll: bool = False) -> Iterator[Any]:
        """The counter of a loop, which is emitted around the body of the `for` statement that takes it."""
        if unroll or count == 1:
            yield from range(count)
            return
        counter = f"i{len(self._lines)}"
        self.emit(f"for {counter} in range({count}):")
        self._depth += 1
        yield self._origin + Var(self, counter)
        self._depth -= 1

    def _address(self, array: Array, offset: Var | int) -> Var:
        pointer = self._pointers.setdefault((array.ref, array.dtype), Var(self, f"p{len(self._pointers)}"))
        return pointer + (self._origin + offset)

    def load(self, array: Array, offset: Var | int, mask: Var | None) -> Var:
        """Elements as they are stored, and zeros where the mask is off."""
        return self.call("load", self._address(array, offset), *(() if mask is None else (mask, 0)))

    def store(self, array: Array, offset: Var | int, value: Var, mask: Var | None) -> None:
        self.emit(f"tl.store({self._address(array, offset)}, {value}, {mask})")

    def finish(self, programs: int, warps: int = 4) -> Launch:
        parameters = [*map(str, self._pointers.values()), *(f"n{i}" for i in range(len(self._bounds)))]
        text = "\n".join([f"def {self.name}({', '.join(parameters)}):", *self._lines, ""])
        types = tuple(STORED[dtype] for _, dtype in self._pointers)
        source = Source(self.name, text, types, len(self._bounds), self.index, warps)
        return Launch(source, tuple(ref for ref, _ in self._pointers), tuple(self._bounds), programs)

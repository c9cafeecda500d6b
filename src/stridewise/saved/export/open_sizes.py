"""Which sizes of a model's inputs stay open, and the programs that serve them."""

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from stridewise.errors import ArgumentError, ArgumentTypeError, ShapeError, UnsupportedError
from stridewise.ir.traced import Traced
from stridewise.ir.types import Shape, TensorType
from stridewise.layout.coverage import Coverage, Sizes
from stridewise.layout.space import LARGEST, Given, Kind, Space
from stridewise.saved.export.examples import Example

# With no example: the side of an image and any other length, and then what is tried if the model refuses those.
_GUESSES = (256, 64), (512, 512), (64, 16384), (32, 8), (1024, 1 << 17), (2, 2), (1, 1)
T = TypeVar("T")


class Range(NamedTuple):
    """An open size of an input. Those of one name are equal, and one without is free."""

    name: str | None = None
    low: int = 0
    high: int = LARGEST
    typical: int | None = None  # where there is no example

    @staticmethod
    def of(name: str, given: Any) -> "Range":
        """From a size; or from the least, the greatest and perhaps a typical one, of which any may be None."""
        try:
            low, high, *usual = (given, given) if hasattr(given, "__index__") else given or (None, None)
            low, high = operator.index(low or 0), LARGEST if high is None else operator.index(high)
            (typical,) = [size if size is None else operator.index(size) for size in usual] or [None]
        except (TypeError, ValueError):
            raise ArgumentTypeError(f"export: the range of {name!r} must be like (1, 512), not {given!r}") from None
        if not 0 <= low <= (low if typical is None else typical) <= high <= LARGEST:
            raise ArgumentError(
                f"export: the range of {name!r} must rise from low to typical to high, within 0 to {LARGEST}, "
                f"but is {given!r}"
            )
        return Range(name, low, high, typical)


class Inputs:
    """The shapes that a model is to take, as one list of all their sizes."""

    def __init__(self, names: Sequence[str], shapes: Sequence[Sequence[int | Range]]) -> None:
        self._ranks = [len(shape) for shape in shapes]
        self._places = [(dim, len(shape)) for shape in shapes for dim in range(len(shape))]
        self._ranges = [x if isinstance(x, Range) else Range(None, x, x) for shape in shapes for x in shape]
        self._names = [f"{name}:{dim}" for name, shape in zip(names, shapes, strict=True) for dim in range(len(shape))]
        firsts: dict[str, int] = {}
        self._first = [firsts.setdefault(x.name, n) if x.name else n for n, x in enumerate(self._ranges)]
        for name, first in firsts.items():
            self._names[first] = name
        self._names = [repr(name)[1:-1] for name in self._names]  # messages show them

    def fixed(self) -> Space:
        """For shapes with no open size."""
        sizes = tuple(x.low for x in self._ranges)
        return Space(self._given(sizes), sizes)

    def declared(self) -> list[Shape] | None:
        """With a name in place of each open size; None if there is none."""
        if all(x.low == x.high for x in self._ranges):
            return None
        sizes = zip(self._ranges, self._first, strict=True)
        return self.shapes(x.low if x.low == x.high else self._names[first] for x, first in sizes)

    def _given(self, typical: Sizes) -> list[Given]:
        sizes = zip(self._names, typical, self._ranges, strict=True)
        return [Given(name, size, x.low, x.high) for name, size, x in sizes]

    def _within(self, sizes: Iterable[int]) -> Sizes:
        return tuple(min(max(size, x.low), x.high) for size, x in zip(sizes, self._ranges, strict=True))

    def shapes(self, sizes: Iterable[Any]) -> list[Shape]:
        rest = iter(sizes)
        return [tuple(itertools.islice(rest, rank)) for rank in self._ranks]

    def sizes_of(self, example: Example) -> Sizes:
        if [len(x.shape) for x in example.types] != self._ranks:
            shapes = [list(x.shape) for x in example.types]
            raise ShapeError(f"export: the example has the shapes {shapes}, but the ranks must be {self._ranks}")
        return tuple(size for x in example.types for size in x.shape)

    def _guesses(self) -> list[Sizes]:
        """Sizes of different names differ at first, so that no guard holds by accident."""
        named = list(dict.fromkeys(x.name for x in self._ranges if x.name))
        found = []
        for (side, length), spread in itertools.product(_GUESSES, (1, 0)):
            sizes = []
            for (dim, rank), x in zip(self._places, self._ranges, strict=True):
                usual = 2 if dim == 0 and rank > 1 else side if rank > 3 else length
                usual += spread * (usual // 8) * (named.index(x.name) if x.name else 0)
                sizes.append(usual if x.typical is None else max(x.typical, 2))
            found.append(self._within(sizes[first] for first in self._first))
        return found

    def coverage(
        self, examples: Sequence[Sizes], trace: Callable[[list[Shape]], Traced], plan: Callable[[Traced, Space], T]
    ) -> Coverage[T]:
        """Programs for the examples, of which the middle one is typical; or with none, for a guess."""

        def build(space: Space) -> T:
            space.place = "the sizes that share a name"
            for place, first in enumerate(self._first):
                is_kept = all(example[place] == example[first] for example in examples)  # files use names loosely
                if is_kept and not space.require(space.raw[place] == space.raw[first]):
                    raise ShapeError(f"export: sizes of one name differ in {space.described()}")
            space.place = ""
            return plan(space.traced(lambda sizes: trace(self.shapes(sizes))), space)

        if examples:
            typical = sorted(examples, key=sum)[(len(examples) - 1) // 2]
            # A size of 0 or 1 would get a program that takes no other.
            guesses = [self._within(max(size, 2) for size in typical), typical]
        else:
            guesses = self._guesses()
            usual = [1 if size == 2 else size for size in guesses[0]]
            typical = self._within(self._ranges[first].typical or usual[first] for first in self._first)
        if examples and (outside := [e for e in examples if self._within(e) != e]):
            Coverage(self._given(typical), build).add(outside[0])
        coverage = Coverage(self._given(typical), build)
        coverage.add_any(guesses)
        for example in examples:
            coverage.add(example)
        return coverage


def with_shapes(example: Example, shapes: Sequence[Shape]) -> Example:
    types = tuple(TensorType(shape, x.dtype) for shape, x in zip(shapes, example.types, strict=True))
    return example._replace(types=types)


def refuse_pins(space: Space) -> None:
    """A file cannot plan again, so it would take little but the example."""
    if pin := next((guard for guard in space.guards if guard.kind is Kind.PIN), None):
        raise UnsupportedError(
            f"export: stridewise cannot keep every size open, for it needs {pin}. "
            "Give that size one value, and list an example for each shape that you need"
        )

"""Operators whose every result is one input element, or a fixed blend of a few."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from stridewise.errors import ShapeError
from stridewise.ir.arrays import on_arrays
from stridewise.ir.formula import Expr, Formula
from stridewise.ir.ops.pool import Spatial
from stridewise.ir.types import DType, Shape, TensorType
from stridewise.layout.symbolic import Size, has_elements, is_open, known, minimum, must, must_equal, pinned


@dataclass(frozen=True)
class Blend:
    """Along one dimension, the `width` inputs that each of `size` outputs reads, and their weights.

    `rule(output, tap, *numbers)` is worked out in float64. It gives a whole position, which is clamped to the input;
    then a weight, unless that is always 1; and then whether the tap is read, unless all are.
    """

    size: Size
    width: Size
    rule: Formula
    numbers: tuple[Any, ...] = ()  # the open sizes in the rule, and floats that follow from them
    normalised: bool = False  # is each output divided by the sum of its weights?

    @staticmethod
    def of(size: Size, width: Size, rule: Callable[[Expr, Expr], Any], normalised: bool = False) -> "Blend":
        """`rule(output, tap)` may compute with open sizes as with any number."""
        arguments = Expr("argument"), Expr("argument")
        results, numbers = rule(*arguments), dict[int, Any]()

        def traced(*given: Expr) -> list[Any]:
            copies = dict(zip((*map(id, arguments), *numbers), given, strict=True))

            def copied(term: Any) -> Any:
                if is_open(term):
                    numbers[id(term)] = term
                elif isinstance(term, Expr) and id(term) not in copies:
                    copies[id(term)] = Expr(term.name, *map(copied, term.operands))
                return copies.get(id(term), term)

            return list(map(copied, results))

        traced(*arguments)  # it finds the numbers
        return Blend(size, width, Formula.trace(traced, 2 + len(numbers)), tuple(numbers.values()), normalised)

    @staticmethod
    def picking(size: Size, position: Callable[[Expr], Any]) -> "Blend":
        return Blend.of(size, 1, lambda output, _: [position(output)])

    def unless(self, stays: Any) -> "Blend":
        """The same, but each output is the input in its own place where a condition on open sizes holds."""

        def rule(output: Expr, tap: Expr) -> list[Expr]:
            pairs = zip((output, 1, tap.eq(0)), self.rule(output, tap, *self.numbers), strict=False)
            return [Expr("where", stays, plain, result) for plain, result in pairs]

        assert len(self.rule.results) != 2, "it could not leave out its other taps"
        return self if known(stays == 0) else Blend.of(self.size, self.width, rule, self.normalised)

    def tabulated(self, extent: int) -> tuple[np.ndarray, np.ndarray]:
        """Positions and weights, with a row for each output. A position of -1 is not read."""
        inputs = [np.arange(self.size)[:, None], np.arange(self.width), *map(np.array, pinned(self.numbers))]
        with np.errstate(all="ignore"):  # in the branch of a `where` that is not taken
            positions, *others = on_arrays(self.rule, DType.float64, inputs)
        weights, is_read = (*others, *[np.ones(positions.shape)] * 2)[:2]
        weights = np.where(is_read, weights, 0)
        if self.normalised:
            totals = weights.sum(1, keepdims=True)
            weights = weights / np.where(totals == 0, 1, totals)
        return np.where(is_read, np.fmax(positions, 0).clip(0, extent - 1), -1).astype(np.int64), weights


@dataclass(frozen=True)
class Upsample(Spatial):
    """Interpolation to the spatial `size`, larger or smaller. A scale, where given, places the samples instead.

    The named modes are torch's. Any other rule is "tabulated" in `blends`, with one for each spatial dimension.
    """

    kind = "upsample"
    mode: Literal["nearest", "nearest-exact", "linear", "cubic", "tabulated"]
    size: Shape
    align_corners: bool
    scales: tuple[float | None, ...]
    exact_step: bool = False  # the nearest modes step through the input by a float64, and not by a float32
    centred: bool = False  # nearest-exact rounds the centre's position, which is half an element less, to float32
    blends: tuple[Blend, ...] = ()

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        shape = inputs[0].shape
        if self.mode == "tabulated":
            fits = must(has_elements(shape[2:]) >= has_elements((*shape[:2], *self.size)))
        else:
            fits = all(must(n >= 1) for n in (*shape[1:], *self.size))
        if len(shape) != len(self.size) + 2 or not fits:
            raise ShapeError(f"interpolate: cannot resample input {list(shape)} to size {list(self.size)}")
        return (TensorType((*shape[:2], *self.size), inputs[0].dtype),)


@dataclass(frozen=True)
class EdgePad(Spatial):
    """A border taken from the input: (before, after) elements in each spatial dimension. A negative amount crops."""

    kind = "edge_pad"
    mode: Literal["reflect", "replicate", "circular"]
    padding: tuple[tuple[int, int], ...]

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        shape = inputs[0].shape
        what = f"{self.mode} padding of {list(self.padding)} on input {list(shape)}"
        if len(shape) != len(self.padding) + 2 or not all(must(n >= 1) for n in shape[2:]):
            raise ShapeError(f"pad: {what} needs {len(self.padding)} spatial sizes above zero")
        axes = list(zip(shape[2:], self.padding, strict=True))
        limits = [n - 1 if self.mode == "reflect" else n + minimum(*pair, 0) for n, pair in axes]
        fits = (must(amount <= n) for n, pair in zip(limits, self.padding, strict=True) for amount in pair)
        if self.mode != "replicate" and not all(fits):
            raise ShapeError(f"pad: {what} is wider than the input allows")
        size = tuple(n + sum(pair) for n, pair in axes)
        if not all(must(n >= 0) for n in size):
            raise ShapeError(f"pad: {what} gives size {list(size)}")
        return (TensorType((*shape[:2], *size), inputs[0].dtype),)


@dataclass(frozen=True)
class Regroup(Spatial):
    """Splits each dimension into `parts`, and joins those, numbered through, into the dimensions of `groups`.

    Unlike a reshape of a permutation, it is one copy whatever the layouts, and keeps the memory format.
    """

    kind = "regroup"
    takes_epilogue = False
    parts: tuple[Shape, ...]
    groups: tuple[tuple[int, ...], ...]

    @property
    def sizes(self) -> Shape:
        return sum(self.parts, ())

    @property
    def order(self) -> tuple[int, ...]:
        return sum(self.groups, ())

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        (x,) = inputs
        whole = tuple(map(math.prod, self.parts))
        if not must_equal(x.shape, whole) or sorted(self.order) != list(range(len(self.sizes))):
            raise ShapeError(f"{self} does not fit input {list(x.shape)}")
        return (TensorType(tuple(math.prod(self.sizes[part] for part in group) for group in self.groups), x.dtype),)

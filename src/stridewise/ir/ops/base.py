"""What every operator defines, and the two that all others combine with."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from stridewise import layout
from stridewise.errors import UnsupportedError
from stridewise.ir.arrays import Arrays, on_arrays
from stridewise.ir.formula import IDENTITY, Formula
from stridewise.ir.types import DType, Shape, TensorType
from stridewise.layout import Layout
from stridewise.layout.symbolic import (
    at_least_one,
    known,
    same,
    when_large,
)

WANTED = ("wanted_rows", "wanted_keys")
NEIGHBOURS = ("prologue", "mean", "sums", *WANTED)  # what may join a `Fused`, by the name of its field


@dataclass(frozen=True)
class Op:
    """An operator and its attributes."""

    kind: ClassVar[str]
    takes_epilogue: ClassVar[bool] = False  # may a pointwise chain on the first result fuse into it?
    varies: ClassVar[bool] = False  # may equal inputs give other results, so that it is never computed ahead?
    # Why rounding error may not pass between results. It narrows the choice of candidates, and is no part of a key.
    exact: str | None = field(default=None, kw_only=True, compare=False, repr=False)

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        """Check the inputs, and give the results' types."""
        raise NotImplementedError

    def preferred_layout(self, inputs: Sequence[Layout], shape: Shape) -> Layout:
        """The dense layout for a result that stays inside a region."""
        return layout.contiguous(shape)

    def flops(self, inputs: Sequence[TensorType], result: TensorType) -> int:
        """Twice the multiply-adds of the plain algorithm; 0 for an operator that memory bounds."""
        return 0

    def first_only(self) -> Op:
        """The operator to use when only the first result is read."""
        return self

    def evaluate(self, *inputs: np.ndarray) -> Arrays:
        """The results in NumPy, for folding constants, and as the reference where `engines/aten/` has none.

        Call it through `ir.folding.evaluated`, which converts them to the dtypes that `infer` gives.
        """
        raise UnsupportedError(f"it needs numbers that come from a {self.kind}, which only a kernel computes")


def ordered_like(source: Layout, shape: Shape) -> Layout:
    """A dense layout whose dimensions lie in the same order as those of `source`, of the same rank."""
    order = sorted(
        range(len(shape)), key=lambda d: (1 << 62 if known(source.shape[d] <= 1) else when_large(source.strides[d]), -d)
    )
    strides, step = [0] * len(shape), 1
    for dimension in order:
        strides[dimension] = step
        step *= at_least_one(shape[dimension])
    return Layout(shape, tuple(strides))


def is_channels_inner(source: Layout) -> bool:
    """Whether neighbouring channels are neighbours in memory."""
    return source.ndim > 1 and not known(source.shape[1] <= 1) and known(source.strides[1] == 1)


@dataclass(frozen=True)
class Pointwise(Op):
    """A formula over broadcast inputs. Inputs convert to `compute`, and results to `dtypes`."""

    kind = "pointwise"
    formula: Formula
    dtypes: tuple[DType, ...]
    compute: DType

    @staticmethod
    def copy(source: DType, result: DType | None = None) -> Pointwise:
        return Pointwise(IDENTITY, (result or source,), source.accumulator)

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        shape = tuple(layout.broadcast_shapes(*(tensor.shape for tensor in inputs)))
        return tuple(TensorType(shape, dtype) for dtype in self.dtypes)

    def preferred_layout(self, inputs: Sequence[Layout], shape: Shape) -> Layout:
        full = [
            source
            for source in inputs
            if same(source.shape, shape)
            and all(
                not known(stride == 0) or known(size == 1) for size, stride in zip(shape, source.strides, strict=True)
            )
        ]
        if not full:
            return layout.elementwise(*inputs)
        return ordered_like(next(filter(is_channels_inner, full), full[0]), shape)

    def evaluate(self, *inputs: np.ndarray) -> Arrays:
        return on_arrays(self.formula, self.compute, inputs)


@dataclass(frozen=True)
class Fused(Op):
    """An operator whose first result goes, unrounded, through a pointwise epilogue.

    The inputs are the anchor's `arity`, then the epilogue's arguments after its first. The results are the
    epilogue's, then the anchor's after its first.

    Neighbours may join it, for the engines that say so. A `prologue` turns the first input into the anchor's, of the
    same shape and dtype, and its other arguments are the next inputs. With `mean`, one more result is the first one's
    mean over space. With `sums`, the last results are that formula's, each summed over all but the channels. Its
    arguments are the epilogue's after the first, then the epilogue's results.

    `wanted_rows` and `wanted_keys` each add a last input, bool [..., rows, 1]. The anchor's result may hold anything
    in a row that is not wanted, but still goes through the epilogue. Keys that are not wanted are hidden by the mask,
    and they and their values must not be used. An attention's wanted rows and keys are each one run, which starts at an
    even position, and ends at one or with the last.
    """

    kind = "fused"
    anchor: Op
    arity: int
    epilogue: Pointwise
    prologue: Pointwise | None = None
    mean: bool = False
    wanted_rows: bool = False
    wanted_keys: bool = False
    sums: Pointwise | None = None

    @property
    def neighbours(self) -> tuple[str, ...]:
        """Which have joined it."""
        return tuple(name for name in NEIGHBOURS if getattr(self, name))

    @property
    def wanted(self) -> dict[str, int]:
        """The position of each input that says what is wanted, from the end."""
        names = [name for name in WANTED if getattr(self, name)]
        return {name: position for position, name in enumerate(names, -len(names))}

    @property
    def prologue_stop(self) -> int:
        return self.prologue_start + (self.prologue.formula.arity - 1 if self.prologue else 0)

    @property
    def prologue_start(self) -> int:
        """Where the epilogue's arguments end among the inputs."""
        return self.arity + self.epilogue.formula.arity - 1

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        first, *rest = self.anchor.infer(*inputs[: self.arity])
        y, *others = self.epilogue.infer(first, *inputs[self.arity : self.prologue_start])
        mean = TensorType((*y.shape[:2], *[1] * (len(y.shape) - 2)), y.dtype)
        sums = [TensorType((1, *mean.shape[1:]), dtype) for dtype in (self.sums.dtypes if self.sums else ())]
        return (y, *others, *rest, *[mean] * self.mean, *sums)

    def preferred_layout(self, inputs: Sequence[Layout], shape: Shape) -> Layout:
        return self.anchor.preferred_layout(inputs[: self.arity], shape)

    def flops(self, inputs: Sequence[TensorType], result: TensorType) -> int:
        return self.anchor.flops(inputs[: self.arity], result)


def anchor_of(op: Op) -> Op:
    """The operator without what has been fused to it."""
    return op.anchor if isinstance(op, Fused) else op

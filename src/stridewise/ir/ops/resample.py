"""Operators whose every result is one input element, or a fixed blend of a few."""

import hashlib
import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from stridewise.errors import ShapeError
from stridewise.ir.ops.pool import Spatial
from stridewise.ir.types import Shape, TensorType


class Blend(NamedTuple):
    """Along one dimension, the inputs that each output reads and their weights: two matrices, with a row for each.

    A negative position is not read. They are held as bytes, so that an operator can be hashed.
    """

    width: int
    position_bytes: bytes
    weight_bytes: bytes

    @staticmethod
    def of(positions: np.ndarray, weights: np.ndarray) -> "Blend":
        spread = np.broadcast_to(weights, positions.shape)
        return Blend(positions.shape[1], positions.astype(np.int64).tobytes(), spread.astype(np.float64).tobytes())

    @staticmethod
    def picking(positions: np.ndarray) -> "Blend":
        return Blend.of(positions[:, None], np.ones(1))

    @property
    def positions(self) -> np.ndarray:
        return np.frombuffer(self.position_bytes, np.int64).reshape(-1, self.width)

    @property
    def weights(self) -> np.ndarray:
        return np.frombuffer(self.weight_bytes, np.float64).reshape(-1, self.width)

    def __repr__(self) -> str:
        return f"Blend({self.width}, {hashlib.sha256(self.position_bytes + self.weight_bytes).hexdigest()[:16]})"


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
        if len(shape) != len(self.size) + 2 or min(*shape[1:], *self.size) < 1:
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
        if len(shape) != len(self.padding) + 2 or 0 in shape[2:]:
            raise ShapeError(f"pad: {what} needs {len(self.padding)} spatial sizes above zero")
        axes = list(zip(shape[2:], self.padding, strict=True))
        limits = [n - 1 if self.mode == "reflect" else n + min(*pair, 0) for n, pair in axes]
        if self.mode != "replicate" and any(max(pair) > n for n, pair in zip(limits, self.padding, strict=True)):
            raise ShapeError(f"pad: {what} is wider than the input allows")
        size = tuple(n + sum(pair) for n, pair in axes)
        if min(size) < 0:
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
        if x.shape != tuple(map(math.prod, self.parts)) or sorted(self.order) != list(range(len(self.sizes))):
            raise ShapeError(f"{self} does not fit input {list(x.shape)}")
        return (TensorType(tuple(math.prod(self.sizes[part] for part in group) for group in self.groups), x.dtype),)

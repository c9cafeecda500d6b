"""The gradients of operators that treat every channel alike. Each holds the operator that it is the gradient of."""

from dataclasses import dataclass

from stridewise.errors import DTypeError, ShapeError
from stridewise.ir.ops.pool import AvgPool, MaxPool, Spatial
from stridewise.ir.ops.resample import EdgePad, Upsample
from stridewise.ir.types import DType, Shape, TensorType
from stridewise.layout.symbolic import must_equal


@dataclass(frozen=True)
class SpatialGrad(Spatial):
    """dy → dx, where x had the spatial extent `size`."""

    forward: Spatial
    size: Shape

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        dy = inputs[0]
        dx = TensorType((*dy.shape[:2], *self.size), dy.dtype)
        expected = self.forward.infer(dx)[0].shape
        for given in inputs:
            if not must_equal(given.shape, expected):
                raise ShapeError(
                    f"{self.kind}: input {list(dx.shape)} expects shape {list(expected)}, not {list(given.shape)}"
                )
        return (dx,)


@dataclass(frozen=True)
class AvgPoolGrad(SpatialGrad):
    kind = "avg_pool_grad"
    forward: AvgPool


@dataclass(frozen=True)
class MaxPoolGrad(SpatialGrad):
    """(dy, indices) → dx. Each index lies in its own window, as the forward pass leaves it."""

    kind = "max_pool_grad"
    forward: MaxPool

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        if inputs[1].dtype is not DType.int64:
            raise DTypeError(f"max_pool_grad: expected int64 indices, but got {inputs[1].dtype}")
        return super().infer(*inputs)


@dataclass(frozen=True)
class ResampleGrad(SpatialGrad):
    kind = "resample_grad"
    forward: Upsample | EdgePad

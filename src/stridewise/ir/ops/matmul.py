"""Products of two batches of matrices."""

from collections.abc import Sequence
from dataclasses import dataclass

from stridewise import layout
from stridewise.errors import DTypeError, ShapeError
from stridewise.ir.ops.base import Op
from stridewise.ir.types import FLOATS, Shape, TensorType
from stridewise.layout.symbolic import must


def batch_shape(name: str, *operands: TensorType) -> Shape:
    """What the leading dimensions of batches of matrices broadcast to. They must have one floating-point dtype."""
    if len({x.dtype for x in operands}) > 1 or operands[0].dtype not in FLOATS:
        dtypes = ", ".join(x.dtype for x in operands)
        raise DTypeError(f"{name}: expected floating-point tensors of one dtype, but got {dtypes}")
    shapes = " and ".join(str(list(x.shape)) for x in operands)
    if min(len(x.shape) for x in operands) < 2:
        raise ShapeError(f"{name}: expected tensors of at least 2 dimensions, but got {shapes}")
    try:
        return tuple(layout.broadcast_shapes(*(x.shape[:-2] for x in operands)))
    except ShapeError:
        raise ShapeError(f"{name}: the batch dimensions of {shapes} do not broadcast") from None


@dataclass(frozen=True)
class MatMul(Op):
    """(a [..., m, k], b [..., k, n]) → [..., m, n]. The leading dimensions broadcast."""

    kind = "matmul"
    takes_epilogue = True

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        a, b = inputs
        batch = batch_shape("matmul", a, b)
        if not must(a.shape[-1] == b.shape[-2]):
            raise ShapeError(f"matmul: {list(a.shape)} and {list(b.shape)} cannot be multiplied")
        return (TensorType((*batch, a.shape[-2], b.shape[-1]), a.dtype),)

    def flops(self, inputs: Sequence[TensorType], result: TensorType) -> int:
        return 2 * result.numel * inputs[0].shape[-1]

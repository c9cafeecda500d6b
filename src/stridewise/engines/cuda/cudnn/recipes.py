"""The ways to run a convolution and its epilogue around one call of cuDNN.

cuDNN sees only dense tensors, all in one memory format, with that format's standard strides. Triton kernels copy what
lies otherwise, and do the arithmetic that cuDNN's precompiled kernels lack. Nothing here needs cuDNN itself.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from stridewise import layout
from stridewise.engines.arrays import Array, broadcast_strides
from stridewise.engines.cuda.cudnn.folding import fold
from stridewise.engines.cuda.triton.builder import BYTES_PER_SECOND, LAUNCH_SECONDS, Builder
from stridewise.engines.cuda.triton.pointwise import add_copy, pointwise
from stridewise.engines.protocol import Declined, Problem, TensorSpec
from stridewise.ir.formula import IDENTITY, Formula
from stridewise.ir.ops import Conv, ConvDgrad, Convolution, Fused, Pointwise
from stridewise.ir.types import DType, Shape, TensorType
from stridewise.layout import Layout


@dataclass(frozen=True)
class Pattern:
    """One cuDNN graph: result = relu(op(a, b) + side + bias), where each of the last three steps may be absent.

    Its tensors are a, b, the side input, the bias and the result, in that order.
    """

    op: Convolution
    a: TensorType
    b: TensorType
    result: TensorType
    channels_last: bool
    side: bool = False
    bias: bool = False
    relu: bool = False

    @property
    def tensors(self) -> list[TensorType]:
        bias = TensorType((1, self.result.shape[1], *[1] * self.op.rank), self.result.dtype)
        return [self.a, self.b, *[self.result] * self.side, *[bias] * self.bias, self.result]

    def layout(self, shape: Shape) -> Layout:
        """Made from the shape alone, since cuDNN reads the format from the strides, those of size-1 dimensions too."""
        return layout.channels_last(shape) if self.channels_last else layout.contiguous(shape)

    def fits(self, tensor: TensorSpec | Array) -> bool:
        return layout.canonical(tensor.layout) == layout.canonical(self.layout(tensor.shape))


Convolve = Callable[[Builder, Sequence[Array]], None]  # adds the pattern, given its tensors


class Recipe(NamedTuple):
    fusion: str
    pattern: Pattern
    add: Callable[[Builder, Convolve], None]
    overhead: float  # estimated seconds of the launches that only this recipe has
    notes: frozenset[str] = frozenset()


def _pass_over(tensor: TensorType) -> float:
    return LAUNCH_SECONDS + 2 * tensor.numel * tensor.dtype.size / BYTES_PER_SECOND


def _staged(b: Builder, pattern: Pattern, array: Array) -> Array:
    if pattern.fits(array):
        return array
    copy = b.temp(pattern.layout(array.shape), array.dtype, array.constant)
    add_copy(b, array, copy)
    return copy


def _destination(b: Builder, pattern: Pattern) -> Array:
    """The first output if cuDNN can write it. An epilogue with one result then works in place."""
    y = b.outputs[0]
    direct = len(b.outputs) == 1 and y.dtype is pattern.result.dtype and pattern.fits(y)
    return y if direct else b.temp(pattern.layout(y.shape), pattern.result.dtype)


def _with_bias(problem: Problem) -> Formula:
    """The epilogue, with the convolution's own bias as its first operand."""
    formula = problem.epilogue.formula
    if problem.arity == 2:
        return formula
    return Formula.trace(lambda y, bias, *rest: formula(y + bias, *rest), formula.arity + 1)


def _operands(b: Builder) -> list[Array]:
    """The operands of `_with_bias`, shaped to broadcast against the result."""
    ones = [1] * (len(b.outputs[0].shape) - 2)
    bias = [v.at(0, (*v.shape, *ones), (*v.strides, *ones)) for v in b.inputs[2 : b.problem.arity]]
    return bias + b.inputs[b.problem.arity :]


def _separate(problem: Problem, pattern: Pattern) -> Recipe:
    """cuDNN's plain convolution, then the whole epilogue in one pass."""
    epilogue = replace(problem.epilogue, formula=_with_bias(problem))

    def add(b: Builder, convolve: Convolve) -> None:
        y = _destination(b, pattern)
        convolve(b, [*(_staged(b, pattern, array) for array in b.inputs[:2]), y])
        if y is not b.outputs[0] or epilogue.formula != IDENTITY:
            b.launch(pointwise(b, epilogue, [y, *_operands(b)], b.outputs))

    return Recipe("separate", pattern, add, _pass_over(pattern.result) * (epilogue.formula != IDENTITY))


def _folded(problem: Problem, pattern: Pattern) -> Recipe:
    """The epilogue inside cuDNN's kernel. One small launch first scales the filters and sums the shifts.

    Unless the weights are constant that is done at every call, so a change is seen, in the replay of a CUDA graph too.
    """
    formula, (y, *_), dtype = _with_bias(problem), problem.outputs, pattern.result.dtype
    if not isinstance(pattern.op, Conv) or formula == IDENTITY or not pattern.a.dtype is dtype is y.dtype:
        raise Declined("there is nothing that cuDNN could fuse")
    rank, others = len(y.shape), problem.inputs[problem.arity :]
    per_channel = [True] * (problem.arity - 2)
    per_channel += [all(n == 1 for dim, n in enumerate(x.shape, rank - len(x.shape)) if dim != 1) for x in others]
    folded = fold(formula, per_channel)
    if folded.side is not None:
        side = problem.inputs[2 + folded.side]
        if side.type != pattern.result or not pattern.fits(side):
            raise Declined("the side input is not laid out like the result")
    pattern = replace(pattern, side=folded.side is not None, bias=True, relu=folded.relu)
    constants, compute = folded.constants, problem.epilogue.compute

    def scaled(w: object, *vectors: object) -> list[object]:
        scale, shift = constants(*vectors)
        return [scale * w, shift]

    def add(b: Builder, convolve: Convolve) -> None:
        (x, w), operands, ones = b.inputs[:2], _operands(b), [1] * (rank - 1)
        vectors = [  # along the filters' first dimension
            v.at(0, (y.shape[1], *ones), (broadcast_strides(v, y.shape)[1], *ones))
            for v, small in zip(operands, per_channel, strict=True)
            if small
        ]
        shift = Formula.trace(lambda *each: constants(*each)[1], len(vectors))
        column, once = layout.contiguous((w.shape[0], *ones)), w.constant and all(v.constant for v in vectors)
        if not folded.scaled and shift == IDENTITY and vectors[0].dtype is dtype and pattern.fits(vectors[0]):
            filters, bias = _staged(b, pattern, w), vectors[0]
        elif folded.scaled:
            filters, bias = b.temp(pattern.layout(w.shape), dtype, once), b.temp(column, dtype, once)
            both = Pointwise(Formula.trace(scaled, len(vectors) + 1), (dtype, dtype), compute)
            b.launch(pointwise(b, both, [w, *vectors], [filters, bias]), ahead=once)
        else:
            filters, bias = _staged(b, pattern, w), b.temp(column, dtype, once)
            b.launch(pointwise(b, Pointwise(shift, (dtype,), compute), vectors, [bias]), ahead=once)
        result = _destination(b, pattern)
        sides = [] if folded.side is None else [operands[folded.side]]
        convolve(b, [_staged(b, pattern, x), filters, *sides, bias, result])
        if result is not b.outputs[0]:
            add_copy(b, result, b.outputs[0])

    constant = [spec.constant for spec, small in zip(problem.inputs[1:], [True, *per_channel], strict=True) if small]
    overhead = _pass_over(pattern.b) if folded.scaled and not all(constant) else 0
    overhead += _pass_over(pattern.result) * (not pattern.fits(y))
    # float16's range is narrower than the scale's, so a filter can vanish or overflow where no result would.
    notes = {"folded_scale", "down_convert_inputs"} if dtype is DType.float16 else {"folded_scale"}
    return Recipe("folded", pattern, add, overhead, frozenset(notes if folded.scaled else ()))


def as_convolution(problem: Problem) -> Problem:
    """A linear layer as a 1 × 1 convolution of the same memory, in which each row is an image of one pixel."""
    if isinstance(problem.op, Fused):
        raise Declined("it takes a linear layer without its epilogue only")

    def pixels(spec: TensorSpec) -> TensorSpec:
        viewed = layout.try_view(spec.layout, (math.prod(spec.shape[:-1]), spec.shape[-1], 1, 1))
        if viewed is None:
            raise Declined("the rows are not evenly spaced in memory")
        return spec._replace(layout=layout.canonical(viewed))

    inputs = (*map(pixels, problem.inputs[:2]), *problem.inputs[2:])
    op = Conv((1, 1), ((0, 0), (0, 0)), (1, 1), 1)
    return replace(problem, op=op, inputs=inputs, outputs=(pixels(problem.outputs[0]),))


def _check(problem: Problem, op: Convolution, result: TensorType) -> None:
    a, b = (spec.shape for spec in problem.inputs[:2])
    x, w, y = (a, b, result.shape) if isinstance(op, Conv) else (a, result.shape, b)
    if isinstance(op, ConvDgrad):
        x, w, y = result.shape, b, a
    if op.rank > 3:
        raise Declined("cuDNN takes up to three spatial dimensions")
    if min(map(min, op.padding)) < 0 or op.output_size(x[2:], w[2:]) != y[2:]:
        raise Declined("cuDNN takes only the gradient of a convolution that has exactly these sizes")
    if problem.inputs[0].dtype is DType.int8 and not isinstance(op, Conv):
        raise Declined("cuDNN has no int8 gradients")


def recipes(problem: Problem) -> list[Recipe]:
    op, (a, b) = problem.anchor, problem.inputs[:2]
    assert isinstance(op, Convolution)
    (result,) = op.infer(*(spec.type for spec in problem.inputs[: problem.arity]))
    _check(problem, op, result)
    # Tensor cores want channels last. Tensors that are all contiguous are left to cuDNN, which may not need to copy.
    given = [spec.layout for spec in (a, b, problem.outputs[0])]
    contiguous = all(map(layout.is_contiguous, given)) and not all(map(layout.is_channels_last, given))
    pattern = Pattern(op, a.type, b.type, result, channels_last=not contiguous or a.dtype is DType.int8)
    try:
        return [_folded(problem, pattern), _separate(problem, pattern)]
    except Declined:
        return [_separate(problem, pattern)]

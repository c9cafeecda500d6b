"""Recipes for elementwise operators and reductions. One that jumps, or has a pole, gets only exact numbers."""

import numpy as np
from onnx import helper

from tests.onnx.graphs.draft import FLOAT32, TYPES, is_float
from tests.onnx.graphs.table import recipe

recipe("Exp Expm1 Sin Cos Tanh Sigmoid Erf HardSwish Softplus Softsign Mish")(lambda d: d.node(d.tensor()))
recipe("Abs Neg Relu Not Identity BitwiseNot")(lambda d: d.node(d.tensor(), exact=True))
recipe("Log Log1p Sqrt Reciprocal Tan")(lambda d: d.node(d.tensor(exact=True)))
recipe("Asin Acos Atan Sinh Cosh Asinh Acosh Atanh")(lambda d: d.node(d.tensor(exact=True)))
recipe("Shrink")(lambda d: d.node(d.tensor(exact=True), bias=d.maybe(0.0, 1.5), lambd=d.maybe(0.3, 1.0), exact=True))
recipe("Floor Ceil Round Sign")(lambda d: d.node(d.tensor(exact=True), exact=True))
recipe("Gelu")(lambda d: d.node(d.tensor(), approximate=d.maybe("none", "tanh")))
recipe("ThresholdedRelu")(lambda d: d.node(d.tensor(exact=True), alpha=d.maybe(-0.5, 0.3, 2.0), exact=True))


@recipe("LeakyRelu Elu Selu Celu HardSigmoid Swish")
def _activation(d):
    d.node(d.tensor(), alpha=d.maybe(1 / 6, 0.5, 2.0), beta=d.maybe(0.5, 0.25), gamma=d.maybe(1.5))


@recipe("GeGLU SwiGLU")
def _gated(d):
    x = d.tensor()
    d.node(x, d.new(x.shape, x.dtype), alpha=d.maybe(0.5), approximate=d.maybe("tanh"))


@recipe("IsNaN IsInf")
def _special(d):
    x = d.tensor(exact=True)
    d.node(d.node(x, d.beside(x, True), op="Div"), detect_negative=d.maybe(0, 1), detect_positive=d.maybe(0, 1))


@recipe("Add Sub Mul And Or Xor BitwiseAnd BitwiseOr BitwiseXor")
def _binary(d):
    x = d.tensor()
    d.node(*d.sample([x, d.beside(x)], 2), exact=True)


@recipe("BitShift")
def _shift(d):
    x = d.tensor()
    d.node(x, d.new(d.broadcasting(x.shape), x.dtype, 0, 7), direction=d.choice(["LEFT", "RIGHT"]))


@recipe("Less LessOrEqual Greater GreaterOrEqual Equal")
def _comparison(d):
    x = d.tensor(exact=True)
    d.node(*d.sample([x, d.beside(x, exact=True)], 2))


@recipe("Sum Mean Max Min")
def _variadic(d):
    x = d.tensor()
    operands = [x, *(d.beside(x) if d.opset >= 8 else x for _ in range(d.randint(0, 3)))]
    d.node(*d.sample(operands, len(operands)), exact=d.op != "Mean")


@recipe("PRelu")
def _prelu(d):
    x = d.tensor()
    d.node(x, d.beside(x), exact=True)


@recipe("Div Mod")
def _division(d):
    """No integer is divided by 0 or -1, which can end the judge's process."""
    x = d.tensor(exact=True)
    ends = (1, 7) if d.chance() or x.dtype == np.uint8 else (-7, -2)
    fmod = 1 if is_float(x.dtype) else d.maybe(0, 1)
    d.node(x, d.new(d.broadcasting(x.shape), x.dtype, *ends), fmod=fmod)


@recipe("Pow")
def _pow(d):
    x = d.tensor(exact=True)
    dtype = d.dtype(1) if d.opset >= 12 and d.chance(0.3) and is_float(x.dtype) else x.dtype
    d.node(x, d.new(d.broadcasting(x.shape), dtype, -2 * is_float(x.dtype), 3, stored=0.7))


@recipe("Where")
def _where(d):
    x = d.tensor(dtype=d.dtype(1))
    d.node(d.new(d.broadcasting(x.shape), bool), *d.sample([x, d.beside(x)], 2), exact=True)


@recipe("Clip")
def _clip(d):
    x = d.tensor()
    low, high = ((d.new((), x.dtype, stored=0.7) if d.opset >= 11 else d.randint(-8, 8) / 4) for _ in range(2))
    d.node(x, min=d.maybe(low, low), max=d.maybe(high, high), exact=True)


@recipe("Cast CastLike")
def _cast(d):
    x, dtype = d.tensor(exact=True), d.choice(list(TYPES.values()))
    if is_float(x.dtype) and dtype == np.uint8:  # a float out of range gives no particular integer
        x = d.node(x, op="Abs", exact=True)
    like = d.new((2,), dtype) if d.op == "CastLike" else None
    d.node(x, like, to=helper.np_dtype_to_tensor_dtype(dtype), exact=True)


@recipe("Dropout")
def _dropout(d):
    outputs = d.choice([(True,), (True, False), (True, d.opset >= 12)])
    d.node(d.tensor(), ratio=d.maybe(FLOAT32.type(0.5)), training_mode=d.maybe(np.False_), outputs=outputs, exact=True)


@recipe("ReduceSum ReduceSumSquare ReduceL1 ReduceL2 ReduceMean ReduceProd ReduceMax ReduceMin")
@recipe("ReduceLogSum ReduceLogSumExp")
def _reduction(d):
    x = d.tensor(exact=d.op in ("ReduceLogSum", "ReduceProd"))
    if d.op == "ReduceProd":  # nothing overflows
        x = d.new(x.shape, x.dtype, -1, 1)
    d.node(x, axes=d.maybe(*[d.axes(x.ndim) or None] * 3), keepdims=d.maybe(0, 1), noop_with_empty_axes=d.maybe(0, 1))


@recipe("ArgMax ArgMin")
def _position(d):
    x = d.tensor(range(1, 5), exact=True)
    d.node(x, axis=d.maybe(*[d.axis(x.ndim)] * 3), keepdims=d.maybe(0, 1), select_last_index=d.maybe(0, 1))


@recipe("Softmax LogSoftmax Hardmax")
def _softmax(d):
    """The reference knows only the meaning of opset 13, so older ones get a type that ONNX Runtime has."""
    x = d.tensor(range(2, 5), exact=d.op == "Hardmax", dtype=FLOAT32 if d.opset < 13 else None)
    d.node(x, axis=d.maybe(*[d.axis(x.ndim)] * 3))


@recipe("CumSum")
def _cumsum(d):
    x = d.tensor(range(1, 5))
    d.node(x, axis=np.int64(d.axis(x.ndim)), exclusive=d.maybe(0, 1), reverse=d.maybe(0, 1))

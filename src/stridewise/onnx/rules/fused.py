"""What ONNX Runtime's optimiser writes, in terms of the standard operators. Its attention is in `fused_attention`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import TensorProto

from stridewise.errors import ShapeError, UnsupportedError
from stridewise.ir.builders import indexing, reductions
from stridewise.ir.builders.matmul import transposed
from stridewise.ir.graph import Value
from stridewise.ir.types import DType
from stridewise.layout.symbolic import must, must_equal
from stridewise.onnx.reading import Reading
from stridewise.onnx.rules.pools import AUTO_PAD
from stridewise.onnx.rules.products import convolution
from stridewise.onnx.rules.quantized import with_attributes_of
from stridewise.onnx.table import MICROSOFT, RULES, rule

_OPSET = 23  # in which the standard operators are spelled here
# Each activation that a product may end in, with the names of its parameters.
_ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    **{"HardSigmoid": ("alpha", "beta"), "Selu": ("alpha", "gamma"), "Clip": ("min", "max")},
}
_ACTIVATION = {"activation": ("", *_ACTIVATIONS)}


def standard(g: Reading, name: str, *inputs: Value | None, **attributes: Any) -> Any:
    """The results of a standard operator."""
    outer, g.opset, g.results = (g.opset, g.results), _OPSET, [True]
    try:
        return RULES["", name].build(g, *inputs, **attributes)
    finally:
        g.opset, g.results = outer


def plus(g: Reading, x: Value, *others: Value | None) -> Value:
    for other in filter(None, others):
        x = standard(g, "Add", x, other)
    return x


@rule("Gelu", domain=MICROSOFT)
@rule("BiasGelu", domain=MICROSOFT)
def _bias_gelu(g: Reading, x: Value, bias: Value | None = None) -> Value:
    return standard(g, "Gelu", plus(g, x, bias))


@rule("FastGelu", domain=MICROSOFT)
def _fast_gelu(g: Reading, x: Value, bias: Value | None = None) -> Value:
    return standard(g, "Gelu", plus(g, x, bias), approximate="tanh")


@rule("QuickGelu", domain=MICROSOFT)
def _quick_gelu(g: Reading, x: Value, *, alpha: float = 1.702) -> Value:
    return standard(g, "Swish", x, alpha=alpha)


# Norms. The optimiser writes the first two with no domain, even in an opset that lacks them.


@rule("LayerNormalization", domain=MICROSOFT, choices={"stash_type": (1,)})
def _layer_norm(g: Reading, *inputs: Value, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> list[Value]:
    return standard(g, "LayerNormalization", *inputs, axis=axis, epsilon=epsilon)


@rule("SimplifiedLayerNormalization", domain=MICROSOFT, limits="only its first output")
def _rms_norm(
    g: Reading, x: Value, weight: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    return standard(g, "RMSNormalization", x, weight, axis=axis, epsilon=epsilon)


def _without_statistics(g: Reading, y: Value, total: Value) -> list[Value]:
    if any(g.results[1:3]):
        raise UnsupportedError("its mean and its inverse deviation are for training, and are not computed")
    return [y, y, y, total]


@rule("SkipLayerNormalization", domain=MICROSOFT, limits="no mean or inverse deviation")
def _skip_layer_norm(
    g: Reading,
    x: Value,
    skip: Value,
    weight: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Value]:
    total = plus(g, x, bias, skip)
    return _without_statistics(g, standard(g, "LayerNormalization", total, weight, shift, epsilon=epsilon)[0], total)


@rule("SkipSimplifiedLayerNormalization", domain=MICROSOFT, limits="no mean or inverse deviation")
def _skip_rms_norm(
    g: Reading, x: Value, skip: Value, weight: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> list[Value]:
    total = plus(g, x, bias, skip)
    return _without_statistics(g, standard(g, "RMSNormalization", total, weight, epsilon=epsilon), total)


def _embedded(
    g: Reading, ids: Value, kinds: Value | None, positions: Value | None, tables: Sequence[Value | None]
) -> list[Value | None]:
    """The rows of the words, the positions and the segments."""
    words, places, segments = tables
    if ids.ndim != 2 or words is None or places is None or (kinds is None) != (segments is None):
        raise ShapeError("it takes ids of two dimensions, and the segments' ids together with their table")
    if positions is None and not must(ids.shape[1] <= places.shape[0]):
        raise ShapeError(f"{ids.shape[1]} tokens are more than the {places.shape[0]} positions of its table")
    return [
        indexing.take(g, words, 0, ids),
        indexing.take(g, places, 0, positions) if positions else g.slice(places, 0, 0, ids.shape[1]),
        segments and kinds and indexing.take(g, segments, 0, kinds),
    ]


def _normalized_embedding(
    g: Reading, rows: Sequence[Any], weight: Value, shift: Value, mask: Value | None, epsilon: float
) -> list[Value]:
    """With how many tokens each sample's mask keeps, and the sum before the norm."""
    total = plus(g, *rows)
    batch = total.shape[0]
    kept = g.full((batch,), 0, DType.int32)
    if mask and any(g.results[1:2]):
        ones = g.map(lambda m: m.eq(1), mask, dtype=DType.int64, compute=DType.int64)
        kept = g.cast(reductions.reduction(g, "sum", ones, [1]), DType.int32)
    return [standard(g, "LayerNormalization", total, weight, shift, epsilon=epsilon)[0], kept, total]


@rule("EmbedLayerNormalization", domain=MICROSOFT)
def _embed_layer_norm(
    g: Reading,
    ids: Value,
    kinds: Value | None,
    words: Value,
    places: Value,
    segments: Value | None,
    weight: Value,
    shift: Value,
    mask: Value | None = None,
    positions: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Value]:
    rows = _embedded(g, ids, kinds, positions, (words, places, segments))
    return _normalized_embedding(g, rows, weight, shift, mask, epsilon)


@rule("QEmbedLayerNormalization", domain=MICROSOFT)
def _quantized_embed_layer_norm(g: Reading, *inputs: Any, epsilon: float = 1e-12) -> list[Value]:
    ids, kinds, *stored, mask = inputs[:8]
    parts = zip([*_embedded(g, ids, kinds, None, stored[:3]), *stored[3:]], inputs[8:13], inputs[13:], strict=True)
    reals: list[Any] = [q and standard(g, "DequantizeLinear", q, scale, zero) for q, scale, zero in parts]
    *rows, weight, shift = reals
    return _normalized_embedding(g, rows, weight, shift, mask, epsilon)[:2]


# Products


def _activated(g: Reading, y: Value, activation: str, parameters: Sequence[float | None]) -> Value:
    given = zip(_ACTIVATIONS.get(activation, ()), parameters, strict=False)
    return standard(g, activation, y, **{name: x for name, x in given if x is not None}) if activation else y


@rule("FusedConv", domain=MICROSOFT, choices=AUTO_PAD | _ACTIVATION)
@with_attributes_of(convolution)
def _fused_conv(
    g: Reading, *inputs: Any, activation: str = "", activation_params: Sequence[float] = (), **attributes: Any
) -> Value:
    return _activated(g, plus(g, convolution(g, *inputs[:3], **attributes), *inputs[3:]), activation, activation_params)


@rule("FusedGemm", domain=MICROSOFT, choices=_ACTIVATION)
def _fused_gemm(
    g: Reading,
    *inputs: Value,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
) -> Value:
    y = standard(g, "Gemm", *inputs, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return _activated(
        g, y, activation, (activation_alpha, activation_gamma if activation == "Selu" else activation_beta)
    )


@rule("FusedMatMul", "TransposeMatMul", domain=MICROSOFT)
def _fused_matmul(
    g: Reading,
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def operand(x: Value, swaps: int, turns: int) -> Value:
        x = g.permute(x, (*range(1, x.ndim - 1), 0, x.ndim - 1)) if turns and x.ndim > 2 else x
        return transposed(g, x) if swaps and x.ndim > 1 else x

    y = standard(g, "MatMul", operand(a, transA, transBatchA), operand(b, transB, transBatchB))
    return y if alpha == 1 else g.map(lambda s: s * alpha, y)


@rule("MatMulIntegerToFloat", domain=MICROSOFT)
def scaled_integer_product(
    g: Reading,
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    sums = standard(g, "Cast", standard(g, "MatMulInteger", a, b, a_zero, b_zero), to=TensorProto.FLOAT)
    scale = standard(g, "Mul", *(g.cast(x, DType.float32) for x in (a_scale, b_scale)))
    return plus(g, g.cast(standard(g, "Mul", sums, scale), a_scale.dtype), bias)


@rule("DynamicQuantizeMatMul", domain=MICROSOFT)
def _dynamic_product(
    g: Reading, a: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None
) -> Value:
    steps, scale, zero = standard(g, "DynamicQuantizeLinear", a)
    return scaled_integer_product(g, steps, b, scale, b_scale, zero, b_zero, bias)


def _unpacked(g: Reading, packed: Value, bits: int, rows: int, count: int) -> Value:
    """[rows, count] of float32, from rows of bytes that each hold several numbers, the lowest bits first."""
    places = g.constant(np.exp2(-np.arange(0, 8, bits), dtype=np.float32))

    def digit(byte: Any, place: Any) -> Any:
        whole = (byte * place).floor()
        return whole - (whole * 2.0**-bits).floor() * 2**bits

    digits = g.map(digit, g.reshape(packed, (rows, packed.numel // rows, 1)), places, dtype=DType.float32)
    return g.slice(g.reshape(digits, (rows, digits.numel // rows)), 1, 0, count)


@rule("MatMulNBits", domain=MICROSOFT, choices={"bits": (2, 4, 8)}, limits="the weights are widened; no `g_idx`")
def _matmul_n_bits(
    g: Reading,
    a: Value,
    b: Value,
    scales: Value,
    zeros: Value | None = None,
    g_idx: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Value:
    if g_idx:
        raise UnsupportedError("its blocks are reordered by g_idx")
    blocks = -(-K // block_size)
    if not must_equal((b.numel * 8, scales.numel), (N * blocks * block_size * bits, N * blocks)):
        raise ShapeError(f"the weights and the scales do not make {N} columns of {blocks} blocks of {block_size}")
    steps = g.reshape(_unpacked(g, b, bits, N, blocks * block_size), (N, blocks, block_size))
    if zeros and zeros.dtype is DType.uint8:
        zeros = _unpacked(g, zeros, bits, N, blocks)
    centre = g.reshape(zeros, (N, blocks, 1)) if zeros else 1 << bits - 1
    wide = g.map(lambda q, z, s: (q - z) * s, steps, centre, g.reshape(scales, (N, blocks, 1)), dtype=a.dtype)
    w = g.slice(g.reshape(wide, (N, blocks * block_size)), 1, 0, K)
    return plus(g, standard(g, "MatMul", a, transposed(g, w)), bias)

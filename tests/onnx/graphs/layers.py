"""Recipes for products, pools, norms, attention and recurrent layers, in floating point and quantised."""

import numpy as np
from onnx import helper

from stridewise.onnx.table import MICROSOFT
from tests.onnx.graphs.draft import FLOAT32, INT64, Open, Unfit, least
from tests.onnx.graphs.table import recipe

_IMAGES = [3, 4, 4, 4, 5]
_BYTES = (np.uint8, np.int8)


def _image(d, dtype=None):
    x = d.tensor(_IMAGES, fixed=[1], exact=d.op == "MaxPool", dtype=dtype)
    if max(array.size for array in x.arrays) > 1500:  # the reference slides its windows in Python
        raise Unfit
    return x


def _window(d, x, dilates=True):
    """One that fits. Dilated windows get explicit padding: the judges each get the automatic kind wrong."""
    dilations = [d.randint(1, 2) for _ in x.shape[2:]] if dilates and d.chance(0.3) else None
    gaps = dilations or [1] * (x.ndim - 2)
    if 0 in map(least, x.shape[2:]):
        raise Unfit
    taps = [d.randint(1, min((least(size) - 1) // gap + 1, 4)) for size, gap in zip(x.shape[2:], gaps, strict=True)]
    auto_pad = d.maybe(None, None, "VALID", *["SAME_UPPER", "SAME_LOWER"] * (not dilations))
    strides = [d.randint(1, n if auto_pad else 3) for n in taps]
    pads = None if auto_pad else d.maybe(*[[d.randrange(n) for n in taps * 2]] * 2)
    return {"kernel_shape": taps, "strides": strides, "dilations": dilations, "pads": pads, "auto_pad": auto_pad}


def _filters(d, x, dtype):
    """A weight, and the settings of its convolution."""
    channels, window = x.shape[1], _window(d, x)
    if not channels:
        raise Unfit
    group = d.choice([1, *(n for n in range(1, channels + 1) if channels % n == 0)])
    outputs = d.choice([1, 1, 2, 3, 8])
    sizes = (channels, outputs) if d.op == "ConvTranspose" else (group * outputs, channels // group)
    return d.new((*sizes, *window["kernel_shape"]), dtype, stored=0.8), {"group": group, **window}


@recipe("Conv")
def _conv(d):
    x = _image(d)
    w, settings = _filters(d, x, x.dtype)
    d.node(x, w, d.maybe(d.new(w.shape[:1], x.dtype)), **settings)


@recipe("ConvTranspose")
def _conv_transpose(d):
    x = _image(d)
    w, settings = _filters(d, x, x.dtype)
    extra = None if settings["auto_pad"] else d.maybe([d.randrange(stride) for stride in settings["strides"]])
    d.node(x, w, d.maybe(d.new([w.shape[1] * settings["group"]], x.dtype)), output_padding=extra, **settings)


@recipe("MaxPool AveragePool LpPool")
def _pool(d):
    outputs = d.choice([(True,), (True, False), (True, True)]) if d.op == "MaxPool" and d.opset >= 8 else (True,)
    x = _image(d, FLOAT32 if outputs[-1] and outputs[1:] else None)  # the reference's indices are wrong
    settings = {"ceil_mode": d.maybe(0, 1), "count_include_pad": d.maybe(1), "storage_order": d.maybe(0, 1)}
    d.node(x, p=d.maybe(1, 3), outputs=outputs, **settings, **_window(d, x))


recipe("GlobalAveragePool GlobalMaxPool GlobalLpPool")(lambda d: d.node(d.tensor(_IMAGES), p=d.maybe(1, 3)))


def _right_operand(d, a, dtype):
    shape = (*d.broadcasting(a.shape[:-2]), a.shape[-1], d.size()) if d.chance(0.85) else a.shape[-1:]
    return d.new(shape, dtype, stored=0.7)


@recipe("MatMul")
def _matmul(d):
    a = d.tensor(range(1, 5))
    d.node(a, _right_operand(d, a, a.dtype))


@recipe("Gemm")
def _gemm(d):
    a, columns, swaps = d.tensor([2]), d.size(), [d.choice([1, -1]) for _ in range(2)]
    rows, depth = a.shape[:: swaps[0]]
    b, c = d.new((depth, columns)[:: swaps[1]], a.dtype), d.new(d.broadcasting((rows, columns)), a.dtype)
    settings = {"transA": int(swaps[0] < 0), "transB": int(swaps[1] < 0), "alpha": d.maybe(2.0)}
    d.node(a, b, c if d.opset < 11 else d.maybe(c, c), beta=d.maybe(None, 0.0, -1.0), **settings)


@recipe("Einsum")
def _einsum(d):
    dtype, sizes = d.dtype(), dict(zip("ijkl", d.shape(4), strict=True))
    terms = ["".join(d.choices("ijkl", k=d.randint(1, 3))) for _ in range(d.randint(1, 3))]
    labels, batch = sorted(set("".join(terms))), d.shape(d.randint(0, 1))
    dots, result = "..." * len(batch), "".join(d.sample(labels, d.randint(0, len(labels))))
    equation = ",".join(dots + term for term in terms) + d.choice(["", f"->{dots}{result}"])
    d.node(*(d.new((*batch, *map(sizes.get, term)), dtype) for term in terms), equation=equation)


def _epsilon(d):
    """So large that the rounding error of equal numbers is not magnified."""
    return d.choice([0.01, 0.5])


@recipe("BatchNormalization")
def _batch_norm(d):
    x, trains = d.tensor(range(1, 6), fixed=[1]), d.opset >= 14 and d.chance(0.2)
    parameters = [d.new(x.shape[1:2] or (1,), x.dtype, low, stored=0.8) for low in (None, None, None, 0)]
    outputs = [True] * 3 if trains else d.choice([[True], [True, *[False] * (2 if d.opset >= 14 else 4)]])
    d.node(x, *parameters, epsilon=_epsilon(d), training_mode=int(trains), momentum=d.maybe(0.5), outputs=outputs)


@recipe("InstanceNormalization GroupNormalization")
def _group_norm(d):
    x = d.tensor(_IMAGES, fixed=[1])
    groups = d.choice([n for n in range(1, 18) if x.shape[1] % n == 0 and n <= max(x.shape[1], 1)])
    count = groups if d.op == "GroupNormalization" and d.opset < 21 else x.shape[1]
    d.node(x, *(d.new([count], x.dtype, stored=0.8) for _ in range(2)), num_groups=groups, epsilon=_epsilon(d))


@recipe("LayerNormalization RMSNormalization")
def _layer_norm(d):
    x, is_layer = d.tensor(range(1, 5)), d.op == "LayerNormalization"
    axis = d.axis(x.ndim)
    parameters = [d.new(x.shape[axis:], x.dtype) for _ in range(1 + (is_layer and d.chance()))]
    outputs = [True, *(d.chance() for _ in range(d.randint(0, 2) * is_layer))]
    d.node(x, *parameters, axis=axis, epsilon=_epsilon(d), outputs=outputs)


@recipe("LpNormalization")
def _lp_norm(d):
    x = d.tensor(range(1, 5), exact=True)
    d.node(x, axis=d.axis(x.ndim), p=d.maybe(1, 2))


recipe("LRN")(lambda d: d.node(d.tensor([4]), size=d.choice([1, 3, 5]), alpha=d.maybe(0.5), beta=d.maybe(0.5, 0.6)))


@recipe("Attention")
def _attention(d):
    dtype, (batch, _, queries, keys) = d.dtype(), d.shape(4)
    groups, depth, width = d.randint(1, 2), d.choice([1, 4, 5]), d.choice([1, 4, 9])
    heads, is_flat, cache = groups * d.randint(1, 2), d.chance(), d.maybe("past", *["lengths"] * (d.opset >= 24))
    if not least(keys) or not least(queries):
        raise Unfit

    def projection(count, tokens, size):
        return d.new((batch, tokens, count * size) if is_flat else (batch, count, tokens, size), dtype, -1, 1, 0.1)

    settings = {"q_num_heads": heads, "kv_num_heads": groups} if is_flat else {}
    if cache == "past":
        past = d.size()
        settings |= {f"past_{n}": d.new((batch, groups, past, s), dtype) for n, s in (("key", depth), ("value", width))}
    elif cache == "lengths":
        settings["nonpad_kv_seqlen"] = d.new([batch], INT64, 1, least(keys))
    if cache != "past" and d.chance():
        settings["attn_mask"] = d.new((*d.broadcasting((batch, heads)), queries, keys), d.choice([dtype, bool]))
    settings |= {"is_causal": d.maybe(1), "scale": d.maybe(0.5), "softcap": d.maybe(None, 1.5)}
    settings |= {"left_window_size": d.maybe(None, 0, 2), "right_window_size": d.maybe(None, None, 1)}
    outputs = [True, *[cache == "past"] * 2, d.chance(0.3)]
    operands = projection(heads, queries, depth), projection(groups, keys, depth), projection(groups, keys, width)
    d.node(*operands, qk_matmul_output_mode=d.maybe(1, 2, 3), outputs=outputs, **settings)


@recipe("RotaryEmbedding")
def _rotary(d):
    dtype, (batch, _, tokens, _) = d.dtype(), d.shape(4)
    heads, width, rotated = d.randint(1, 3), d.choice([4, 8]), d.maybe(2, 4)
    x = d.new(d.choice([(batch, heads, tokens, width), (batch, tokens, heads * width)]), dtype)
    positions = d.maybe(d.new((batch, tokens), INT64, 0, 29))
    tables = [d.new((*((30,) if positions else (batch, tokens)), (rotated or width) // 2), dtype) for _ in range(2)]
    d.node(x, *tables, positions, interleaved=d.maybe(1), num_heads=heads, rotary_embedding_dim=rotated)


def _grid(d, dtype, shape=(), scales=(0.25, 0.03, 0.5)):
    """A scale and a zero point."""
    scale = d.constant(d.numbers.choice(np.float32(scales), shape))
    return scale, d.new(shape, dtype, *d.choice([(), (), (0, 0)]), stored=0.9)


@recipe("QuantizeLinear DequantizeLinear")
@recipe("QuantizeLinear DequantizeLinear", MICROSOFT)
def _conversion(d):
    dtype, quantizes = np.dtype(d.choice([*_BYTES, *[np.int16] * (d.opset >= 21)])), d.op == "QuantizeLinear"
    x, shape, settings = d.tensor(range(1, 5), exact=True, dtype=FLOAT32 if quantizes else dtype), (), {}
    axis = d.axis(x.ndim)
    if d.opset >= 13 and d.chance() and not isinstance(x.shape[axis], Open):
        shape, settings = (x.shape[axis],), {"axis": axis}
        if d.opset >= 21 and not d.domain and d.chance() and not any(isinstance(size, Open) for size in x.shape):
            shape = [-(-size // 2) if dim == axis % x.ndim else size for dim, size in enumerate(x.shape)]
            settings["block_size"] = 2
    scale, zero = _grid(d, dtype, shape, (0.5, 0.125, 1 / 64))
    d.node(x, scale, d.maybe(zero, zero), exact=True, **settings)


recipe("DynamicQuantizeLinear")(lambda d: d.node(d.tensor(range(1, 5), exact=True), outputs=[True] * 3, slack=1))


def _perhaps_cast(d, sums):
    if d.chance():
        d.node(sums, op="Cast", to=helper.TensorProto.FLOAT, exact=True)


@recipe("MatMulInteger QLinearMatMul")
def _byte_matmul(d):
    a = d.tensor(range(2, 5), dtype=d.choice(_BYTES))
    b = _right_operand(d, a, d.choice(_BYTES))
    first, second = _grid(d, a.dtype), _grid(d, b.dtype, d.choice([(), b.shape[1:] if b.ndim == 2 else ()]))
    if d.op == "MatMulInteger":
        return _perhaps_cast(d, d.node(a, b, d.maybe(first[1]), d.maybe(second[1])))
    return d.node(a, *first, b, *second, *_grid(d, a.dtype, scales=[8, 30]), slack=1)


@recipe("ConvInteger QLinearConv")
def _byte_conv(d):
    x = _image(d, d.choice(_BYTES))
    w, settings = _filters(d, x, d.choice(_BYTES))
    scales = [(), w.shape[:1] if len(w.shape) < 5 else ()]  # the reference spreads a channel's scale along the depth
    first, (scale, _), (_, zero) = _grid(d, x.dtype), _grid(d, w.dtype, d.choice(scales)), _grid(d, w.dtype)
    if d.op == "ConvInteger":
        return _perhaps_cast(d, d.node(x, w, d.maybe(first[1]), d.maybe(zero), **settings))
    bias = d.maybe(d.new(w.shape[:1], np.int32, -9000, 9000))
    return d.node(x, *first, w, scale, zero, *_grid(d, x.dtype, scales=[8, 30]), bias, slack=1, **settings)


@recipe("QGemm", MICROSOFT)
def _qgemm(d):
    """Weights have 7 bits, as the only judge's sums saturate on AVX2."""
    a, columns, swaps = d.tensor([2], dtype=np.uint8), d.randint(1, 9), d.chance()
    if not least(a.shape[1]):  # it would leave its result unwritten
        raise Unfit
    b = d.new((columns, a.shape[1]) if swaps else (a.shape[1], columns), d.choice(_BYTES), -64, 63, stored=0.8)
    operands = a, *_grid(d, a.dtype), b, *_grid(d, b.dtype, d.choice([(), (columns,)]))
    bias, result = d.maybe(d.new([columns], np.int32, -9000, 9000)), d.choice([(), _grid(d, a.dtype, scales=[30])])
    d.node(*operands, bias, *result, transB=int(swaps), alpha=d.maybe(0.5), slack=1)


@recipe("QLinearAdd QLinearMul QLinearSigmoid QLinearLeakyRelu QLinearGlobalAveragePool", MICROSOFT)
@recipe("QLinearAveragePool QLinearSoftmax QLinearConcat", MICROSOFT)
def _qlinear(d):
    x = _image(d, d.choice(_BYTES))
    operands, result, settings = [x, *_grid(d, x.dtype)], _grid(d, x.dtype), {}
    if d.op == "QLinearConcat":
        return d.node(*result, *operands, d.new(x.shape, x.dtype), *_grid(d, x.dtype), axis=d.axis(x.ndim), slack=1)
    if d.op in ("QLinearAdd", "QLinearMul"):
        operands += [d.beside(x), *_grid(d, x.dtype)]
    elif d.op == "QLinearSoftmax":  # ONNX Runtime takes the grid of the result to be this one
        result = d.constant(np.float32(1 / 256)), d.constant(np.array(np.iinfo(x.dtype).min, x.dtype))
        settings = {"opset": d.choice([11, 13]), "axis": d.axis(x.ndim)}
    elif d.op == "QLinearAveragePool":
        settings = {"count_include_pad": d.maybe(1), **_window(d, x, dilates=False)}
    elif d.op == "QLinearGlobalAveragePool":
        settings = {"channels_last": d.maybe(1)}
    elif d.op == "QLinearLeakyRelu":
        settings = {"alpha": 0.25}
    return d.node(*operands, *result, slack=1, **settings)


def _sequences(d):
    """ONNX Runtime, the only judge of most settings, takes float32 alone and may end the process on an empty tensor."""
    x = d.tensor([3], fixed=[2], exact=True, dtype=FLOAT32)
    if 0 in map(least, x.shape) or not all((abs(array) < 50).all() for array in x.arrays):
        raise Unfit
    return x


@recipe("RNN GRU LSTM")
def _recurrent(d):
    x, hidden, direction = _sequences(d), d.choice([1, 2, 5, 9]), d.maybe("forward", "reverse", "bidirectional")
    (steps, batch, inputs), count, rows = (
        x.shape,
        1 + (direction == "bidirectional"),
        {"RNN": 1, "GRU": 3, "LSTM": 4}[d.op] * hidden,
    )

    def small(*shape):
        """So that rounding errors fade from step to step."""
        return d.new((count, *shape), FLOAT32, -0.25, 0.25, stored=0.8)

    operands = [x, small(rows, inputs), small(rows, hidden), d.maybe(small(2 * rows))]
    operands += [d.maybe(d.new([batch], np.int32, 1, least(steps))), d.maybe(small(batch, hidden))]
    operands += [d.maybe(small(batch, hidden)), d.maybe(small(3 * hidden))] if d.op == "LSTM" else []
    settings = {"clip": d.maybe(None, 0.5), "linear_before_reset": d.maybe(1), "input_forget": d.maybe(None, 1)}
    outputs = [d.chance(0.8), True, True][: 2 + (d.op == "LSTM")]
    d.node(*operands, hidden_size=hidden, direction=direction, outputs=outputs, **settings)


@recipe("DynamicQuantizeLSTM", MICROSOFT)
def _quantized_lstm(d):
    """One step of one sample, on numbers that round alike everywhere. Weights have 7 bits, as for QGemm."""
    inputs, hidden, count = d.randint(1, 9), d.randint(1, 9), d.randint(1, 2)

    def on_grid(*shape):
        steps = d.numbers.integers(0, 256, shape)
        steps[..., 0] = 255
        return d.constant(np.float32(steps / 256))

    weights = [d.new((count, depth, 4 * hidden), np.int8, -64, 63, stored=0.8) for depth in (inputs, hidden)]
    shape = d.choice([(count,), (count, 4 * hidden)])
    grid = d.constant(d.numbers.choice(np.float32([0.01, 0.03]), shape)), d.constant(np.zeros(shape, np.int8))
    bias, memory = (d.maybe(d.new((count, *rest), FLOAT32, -1, 1)) for rest in ((8 * hidden,), (1, hidden)))
    operands = on_grid(1, 1, inputs), *weights, bias, None, on_grid(count, 1, hidden), memory, None, *grid, *grid
    d.node(*operands, hidden_size=hidden, direction=("forward", "bidirectional")[count - 1], outputs=[True] * 3)

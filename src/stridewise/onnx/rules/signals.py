"""Fourier transforms, windows, mel matrices and random numbers."""

import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto

from stridewise.errors import ShapeError
from stridewise.ir.arrays import NUMPY
from stridewise.ir.builders import indexing, random, reductions
from stridewise.ir.graph import Value
from stridewise.ir.ops import fourier
from stridewise.ir.ops.scans import cumsum
from stridewise.ir.types import FLOATS, DType
from stridewise.layout.symbolic import Size, must
from stridewise.onnx.reading import Reading
from stridewise.onnx.rules.shapes import concat
from stridewise.onnx.table import Ints, dim_of, ints, require_floats, rule
from stridewise.onnx.tensors import dtype_of


def _parts(g: Reading, x: Value) -> fourier.Complex:
    """The last dimension holds a real number, or the two parts of a complex one."""
    require_floats(x)
    if x.ndim < 2 or x.shape[-1] not in (1, 2):
        raise ShapeError("the last dimension must be 1 for a real signal, or 2 for a complex one")
    real, *other = (g.reshape(g.slice(x, x.ndim - 1, n, 1), x.shape[:-1]) for n in range(x.shape[-1]))
    return fourier.Complex(real, other[0] if other else g.full(real.shape, 0, x.dtype))


def _joined(g: Reading, parts: Sequence[Value], count: Size) -> Value:
    """The first so many points."""
    heads = (g.slice(part, part.ndim - 1, 0, count) for part in parts)
    return concat(g, *(g.reshape(head, (*head.shape, 1)) for head in heads), axis=-1)


@rule("DFT", sizes="length=256", known="axis", limits=f"up to {fourier.LONGEST} points")
def _dft(
    g: Reading, x: Value, length: Ints | None = None, axis: Any = None, *, inverse: int = 0, onesided: int = 0
) -> Value:
    dim = dim_of((1 if g.opset < 20 else -2) if axis is None else ints(axis)[0], x.ndim)
    if dim == x.ndim - 1:
        raise ShapeError("the last dimension holds the parts of each number, and cannot be transformed")
    order = [*(d for d in range(x.ndim - 1) if d != dim), dim, x.ndim - 1]
    signal, from_half = _parts(g, g.permute(x, order)), inverse and onesided
    points = ints(length)[0] if length is not None else 2 * (x.shape[dim] - 1) if from_half else x.shape[dim]
    signal = fourier.whole_spectrum(g, signal, points) if from_half else signal
    y = fourier.transform(g, signal, points, bool(inverse))
    joined = _joined(g, y[:1] if from_half else y, points // 2 + 1 if onesided and not inverse else points)
    return g.permute(joined, [order.index(d) for d in range(x.ndim)])


@rule("STFT", sizes="hop=160 length=256")
def _stft(
    g: Reading, x: Value, hop: Ints, window: Value | None = None, length: Ints | None = None, *, onesided: int = 1
) -> Value:
    signal, (step,) = _parts(g, g.reshape(x, (*x.shape, 1)) if x.ndim == 2 else x), ints(hop)
    samples = signal.real.shape[-1]
    points = window.shape[0] if window else samples if length is None else ints(length)[0]
    if not (must(step >= 1) and must(points <= samples) and (length is None or must(ints(length)[0] == points))):
        raise ShapeError(f"{samples} samples cannot be cut into frames of {points}, {step} apart")
    frames = (samples - points) // step + 1
    starts = g.reshape(indexing.arange(g, frames), (frames, 1))
    places = g.map(lambda frame, n, s: frame * s + n, starts, indexing.arange(g, points), step)
    framed = [indexing.take(g, part, part.ndim - 1, places) for part in signal]
    framed = [g.map(lambda a, w: a * w, part, window) for part in framed] if window else framed
    return _joined(g, fourier.transform(g, fourier.Complex(*framed), points), points // 2 + 1 if onesided else points)


def _cosine_window(g: Reading, size: Ints, periodic: int, code: int, *terms: float) -> Value:
    def cosines(n: Any, period: Any) -> Any:
        return sum((n / period * (2 * math.pi * k)).cos() * term for k, term in enumerate(terms))

    (count,) = ints(size)
    if not must(count >= 0):
        raise ShapeError(f"a window cannot have {count} points")
    return g.cast(
        g.map(cosines, indexing.arange(g, count), count - (not periodic), dtype=DType.float64), dtype_of(code)
    )


@rule("HannWindow", sizes="size=256")
def _hann(g: Reading, size: Ints, *, periodic: int = 1, output_datatype: int = TensorProto.FLOAT) -> Value:
    return _cosine_window(g, size, periodic, output_datatype, 0.5, -0.5)


@rule("BlackmanWindow", sizes="size=256")
def _blackman(g: Reading, size: Ints, *, periodic: int = 1, output_datatype: int = TensorProto.FLOAT) -> Value:
    return _cosine_window(g, size, periodic, output_datatype, 0.42, -0.5, 0.08)


@rule("HammingWindow", sizes="size=256")
def _hamming(
    g: Reading,
    size: Ints,
    *,
    alpha: float = 0.54,
    beta: float = 0.46,
    periodic: int = 1,
    output_datatype: int = TensorProto.FLOAT,
) -> Value:
    terms = (alpha, -beta) if g.opset >= 29 else (25 / 46, -21 / 46)
    return _cosine_window(g, size, periodic, output_datatype, *terms)


@rule("MelWeightMatrix", known="bands length rate low high")
def _mel(
    g: Reading, bands: Any, length: Any, rate: Any, low: Any, high: Any, *, output_datatype: int = TensorProto.FLOAT
) -> Value:
    count, points = int(bands.item()), int(length.item())
    if min(count, points) < 0 or rate.item() <= 0:
        raise ShapeError("the counts of bands and points must not be negative, and the rate must be positive")
    g.reserve((count + 2) * (points // 2 + 1))
    lowest, highest = (2595 * np.log10(1 + float(hertz.item()) / 700) for hertz in (low, high))
    mels = np.linspace(lowest, highest, count + 2, False)
    edges = (points + 1) * 700 * (10 ** (mels / 2595) - 1) // rate.item()
    (left, centre, right), bins = (edges[n : n + count] for n in range(3)), np.arange(points // 2 + 1)[:, None]
    rising, falling = (bins - left) / np.maximum(centre - left, 1), (right - bins) / np.maximum(right - centre, 1)
    weights = np.where(bins == centre, 1, np.maximum(np.where(bins < centre, rising, falling), 0))
    return g.constant(weights.astype(NUMPY[dtype_of(output_datatype)]))


_SEED = "`seed` only picks another stream; a model's `seed` method makes its draws repeat"


def _drawn(g: Reading, draw: Callable[..., Value], shape: Sequence[Size], dtype: DType, seed: float | None) -> Value:
    if dtype not in FLOATS:
        raise ShapeError(f"it cannot draw numbers of {dtype}")
    return draw(g, shape, dtype, zlib.crc32(repr((g.key, seed)).encode()))


def _shape_and_type(x: Value | None, shape: Ints, dtype: int | None) -> tuple[Sequence[Size], DType]:
    if x is None and min(ints(shape), default=0) < 0:
        raise ShapeError(f"the shape {ints(shape)} has a negative size")
    return x.shape if x else ints(shape), dtype_of(dtype) if dtype else x.dtype if x else DType.float32


@rule("RandomUniform", "RandomUniformLike", limits=_SEED)
def _uniform(
    g: Reading,
    x: Value | None = None,
    *,
    shape: Ints = (),
    dtype: int | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Value:
    return g.map(lambda u: u * (high - low) + low, _drawn(g, random.uniform, *_shape_and_type(x, shape, dtype), seed))


@rule("RandomNormal", "RandomNormalLike", limits=_SEED)
def _normal(
    g: Reading,
    x: Value | None = None,
    *,
    shape: Ints = (),
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Value:
    return g.map(lambda z: z * scale + mean, _drawn(g, random.normal, *_shape_and_type(x, shape, dtype), seed))


@rule("Bernoulli", limits=_SEED)
def _bernoulli(g: Reading, x: Value, *, dtype: int | None = None, seed: float | None = None) -> Value:
    drawn = _drawn(g, random.uniform, x.shape, x.dtype.accumulator, seed)
    hits = g.map(lambda u, p: u < p, drawn, x, dtype=DType.bool, compute=drawn.dtype)
    return g.cast(hits, dtype_of(dtype) if dtype else x.dtype)


@rule("Multinomial", limits=_SEED)
def _multinomial(
    g: Reading, x: Value, *, dtype: int = TensorProto.INT32, sample_size: int = 1, seed: float | None = None
) -> Value:
    """A sample's class is how many of the running sums of the chances lie at or below its draw."""
    batch, classes = x.shape
    sums = g.reshape(cumsum(g, reductions.softmax(g, g.cast(x, DType.float64), [1]), 1), (batch, 1, classes))
    drawn = _drawn(g, random.uniform, (batch, sample_size, 1), DType.float64, seed)
    total = g.slice(sums, 2, classes - 1, 1)
    passed = g.map(lambda s, u, whole: s <= u * whole, sums, drawn, total, dtype=DType.int64, compute=DType.float64)
    return g.cast(reductions.reduction(g, "sum", passed, [2]), dtype_of(dtype))

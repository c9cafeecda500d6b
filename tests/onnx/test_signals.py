"""Fourier transforms against NumPy's in float64, random numbers by their moments, and the rarer pointwise functions."""

import numpy as np
import pytest

import stridewise as sw
from stridewise.codegen import host_target
from tests.onnx.support import agrees, assert_close, model_of, node, random

pytestmark = pytest.mark.skipif(host_target() is None, reason="no kernels for this platform")
OPERATORS = {
    *("DFT", "STFT", "HannWindow", "HammingWindow", "BlackmanWindow", "MelWeightMatrix", "Bernoulli", "Multinomial"),
    *("RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike"),
}


def loaded(nodes, x, open_dims=(), opset=20, **constants):
    model = model_of(nodes, {"x": x}, opset, **constants)
    for dim in open_dims:
        model.graph.input[0].type.tensor_type.shape.dim[dim].dim_param = f"size{dim}"
    return sw.load(model)


def parts(z, dtype=np.float32):
    return np.stack([z.real, z.imag], -1).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_one_plan_transforms_any_length_and_back(dtype):
    nodes = [node("DFT", "x", "f"), node("DFT", "f", "back", inverse=1), node("Identity", "f", "y")]
    model = loaded(nodes, random(2, 8, 2, dtype=dtype), (0, 1))
    for rows, length in (3, 1), (1, 2), (9, 7), (17, 64), (2, 97), (0, 5), (1, 10007):
        x = random(rows, length, 2, dtype=dtype)
        wanted = parts(np.fft.fft(x.astype(np.float64) @ [1, 1j]), dtype)
        assert_close(model(x), [x, wanted], 1e-6 if dtype is np.float32 else 1e-13)


@pytest.mark.parametrize("length", [8, 9, 12, 32])
def test_half_spectra_of_cut_and_padded_signals_along_any_axis(length):
    x = random(11, 3, 1)
    nodes = [node("DFT", "x,n,axis", "f", onesided=1), node("DFT", "f,n,axis", "back", onesided=1, inverse=1)]
    half = np.fft.rfft(x[..., 0].astype(np.float64), length, 0)
    results = loaded([*nodes, node("Identity", "f", "y")], x, n=length, axis=0)(x)
    assert_close(results, [np.fft.irfft(half, length, 0)[..., None].astype("f"), parts(half)], 1e-6)


def test_a_mel_spectrogram_of_any_length():
    nodes = [node("HannWindow", "size", "window"), node("STFT", "x,hop,window")]
    model = loaded(nodes, random(1, 800, 1), (0, 1), size=400, hop=160)
    for batch, length in (1, 400), (2, 1999):
        x = random(batch, length, 1)
        frames = np.lib.stride_tricks.sliding_window_view(x[..., 0], 400, 1)[:, ::160] * np.hanning(401)[:-1]
        assert_close([model(x)], [parts(np.fft.rfft(frames))], 1e-6)
    with pytest.raises(sw.errors.ShapeError, match="400"):
        model(random(1, 399, 1))


@pytest.mark.parametrize("periodic", [0, 1])
def test_windows_and_mel_matrices(periodic, tmp_path):
    nodes = [node(f"{name}Window", "size", name, periodic=periodic) for name in ("Hann", "Hamming", "Blackman")]
    nodes += [node("MelWeightMatrix", "bands,size,rate,low,high", "mel"), node("Neg", "x")]
    agrees(
        model_of(nodes, {"x": random(2)}, size=400, bands=40, rate=16000, low=20.0, high=7600.0),
        {"x": random(2)},
        tmp_path,
    )


def test_draws_have_their_distributions_and_repeat_once_seeded():
    nodes = [
        node("RandomUniformLike", "x", "uniform", low=-1.0, high=3.0),
        node("RandomNormalLike", "x", "normal", mean=2.0, scale=3.0),
        node("RandomUniform", "", "other", shape=[40000]),
        node("RandomNormal", "", "wide", shape=[40000], dtype=11),
        node("Bernoulli", "x", "coins"),
        node("Multinomial", "logits", "classes", sample_size=40000),
    ]
    x = np.full(40000, 0.3, np.float32)
    model = loaded(nodes, x, (0,), logits=np.log(np.float32([[0.1, 0.6, 0.3]])))
    model.seed(7)
    first, second = model(x), model(x)
    moments = (1, 4 / 12**0.5), (2, 3), (0.5, 12**-0.5), (0, 1), (0.3, 0.21**0.5), (1.2, 0.6)
    for y, (mean, deviation) in zip(first, moments, strict=True):
        assert abs(y.mean() - mean) < 0.02 * deviation and abs(y.std() / deviation - 1) < 0.02
    assert -1 <= first[0].min() <= first[0].max() < 3 and set(first[5].flat) == {0, 1, 2}
    related = np.corrcoef([np.ravel(y) for y in (*first, *second)] + [np.roll(first[0], 1)])
    assert np.abs(related - np.eye(len(related))).max() < 0.02
    model.seed(7)
    assert all(map(np.array_equal, model(x), first))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_inverse_and_hyperbolic_functions_are_close_everywhere(dtype):
    names = "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh"
    sizes = np.concatenate(
        [np.geomspace(1e-30, 1e30, 601), 1 + np.linspace(-1, 1, 201) ** 3, [0, 1, 89, np.inf, np.nan]]
    )
    x = np.concatenate([sizes, -sizes]).astype(dtype)
    for name, y in zip(names, loaded([node(name, "x", name) for name in names], x)(x), strict=True):
        with np.errstate(all="ignore"):
            wanted = getattr(np, name.lower().replace("a", "arc", name[0] == "A"))(x.astype(np.float64)).astype(dtype)
        np.testing.assert_allclose(y, wanted, rtol=8 * np.finfo(dtype).eps, err_msg=name)

import numpy as np
import pytest
import torch

import stridewise as sw
from stridewise.codegen import host_target
from tests.engines.harness import needs_kernels

pytestmark = needs_kernels


def saved(function, x, folder, **settings):
    sw.export(function, (x,), folder / "m.stridewise", targets=host_target().name, **settings)
    return sw.load(folder / "m.stridewise")


def assert_close(got, wanted):
    assert got.shape == wanted.shape and np.linalg.norm(got - wanted.numpy()) <= 1e-5 * wanted.norm()


def test_a_spectrogram_of_any_length(tmp_path):
    window = torch.hann_window(400)

    def spectrogram(x):
        return torch.stft(x, 400, 160, window=window, return_complex=True)[..., :-1].abs() ** 2

    model = saved(spectrogram, torch.zeros(2, 4000), tmp_path, dynamic_shapes=({1: torch.export.Dim.AUTO},))
    for length in 4000, 1777:
        assert_close(model(x := torch.randn(2, length)), spectrogram(x))


def test_transforms_in_several_dimensions_with_each_norm(tmp_path):
    def transforms(x):
        z = torch.fft.rfft2(x, norm="ortho")
        whole = torch.fft.ifft(torch.complex(x, -2 * x), dim=0, norm="forward")
        return torch.fft.irfft2(z * z + 0.5 * z, (6, 9)), whole.imag, torch.view_as_real(torch.fft.fft(x, 16) - 1j)

    x = torch.randn(3, 6, 9)
    for got, wanted in zip(saved(transforms, x, tmp_path)(x), transforms(x), strict=True):
        assert_close(got, wanted)
    with pytest.raises(sw.Error, match="complex"):
        saved(torch.fft.fft, x, tmp_path)


def test_noise_is_drawn_anew_unless_it_is_seeded(tmp_path):
    x = torch.zeros(30000)
    model = saved(lambda x: (x + torch.randn_like(x), torch.rand(30000)), x, tmp_path)
    model.seed(3)
    (normal, uniform), (again, _) = model(x), model(x)
    assert abs(normal.std() - 1) < 0.02 and abs(uniform.mean() - 0.5) < 0.01 and not np.array_equal(normal, again)
    model.seed(3)
    assert np.array_equal(model(x)[0], normal)

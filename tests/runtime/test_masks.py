"""The kernel that draws dropout's masks, against ATen's `bernoulli_`."""

import math

import pytest
import torch

from stridewise.runtime import masks
from tests.engines.harness import needs_kernels

pytestmark = needs_kernels


@pytest.fixture(autouse=True)
def _needs_the_twister():
    state = torch.manual_seed(0).get_state()
    torch.empty(1000).bernoulli_(0.5)
    drawn = torch.get_rng_state()
    torch.set_rng_state(state)
    torch.rand(1000, dtype=torch.float64)
    if not drawn.equal(torch.get_rng_state()):
        pytest.skip("this build of torch draws with MKL")
    assert masks.obstacle() is None


def assert_as_aten(count, probability):
    atens = torch.Generator().set_state(torch.get_rng_state())
    expected = torch.empty(count, dtype=torch.bool).bernoulli_(probability, generator=atens)
    assert masks.draw(count, probability).view(torch.uint8).equal(expected.view(torch.uint8))
    assert torch.get_rng_state().equal(atens.get_state())


@pytest.fixture(params=[None, "avx2", "neon"])
def _any_schedule(request, monkeypatch):
    if request.param:
        monkeypatch.setenv("STRIDEWISE_TARGET", request.param)
    masks._kernel.cache_clear()


@pytest.mark.usefixtures("_any_schedule")
def test_masks_and_states_from_any_place_in_the_stream():
    for used in (0, 1, 2, 623, 624, 625):
        for count in (0, 1, 15, 16, 311, 312, 313, 1559, 1560, 1561, 20011):
            torch.manual_seed(count)
            torch.rand(used)
            assert_as_aten(count, 0.9)
            assert_as_aten(count, 0.3)


def test_probabilities_that_only_the_last_bit_of_a_fraction_passes():
    torch.manual_seed(0)
    for fraction in torch.rand(100, dtype=torch.float64)[::9].tolist():
        for probability in (fraction, math.nextafter(fraction, 1), 0.0, 1.0):
            torch.manual_seed(0)
            assert_as_aten(100, probability)


def test_a_normal_number_that_is_in_store_stays():
    torch.randn(1, dtype=torch.float64)
    assert_as_aten(5_000_000, 0.5)


def test_numbers_that_another_thread_takes_meanwhile_are_not_used_again(monkeypatch):
    kernel, start = masks._kernel(), torch.get_rng_state()
    run = kernel.run
    monkeypatch.setattr(kernel, "run", lambda *args: (torch.rand(3), run(*args)))
    drawn = masks.draw(1000, 0.5)
    torch.set_rng_state(start)
    torch.rand(3)
    assert drawn.equal(torch.empty(1000, dtype=torch.bool).bernoulli_(0.5))

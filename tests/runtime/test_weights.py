"""Live weights: which writes are followed, and when."""

import functools
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import stridewise as sw
from stridewise.codegen import host_target
from stridewise.compat import tensor_memory
from stridewise.runtime import WeightCache, constants
from stridewise.runtime.checksums import TURNS, Checksums
from stridewise.runtime.weights import SMALL_IN_ALL
from tests.engines.harness import needs_kernels

pytestmark = needs_kernels
LARGE = 600  # a square float32 weight of this side is past the limit for small weights


@pytest.fixture(autouse=True)
def _no_grad():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(params=["native", "plain"])
def either_path(request, monkeypatch):
    """With torch's tensors read in place, and through Python as on a torch whose layout is unknown."""
    if request.param == "plain":
        monkeypatch.setattr(tensor_memory, "_offsets", lambda: None)


def large_weights():
    return [
        nn.Parameter(torch.randn(LARGE, LARGE)),
        nn.Parameter(torch.randn(LARGE)),
        torch.randn(3000),
        torch.empty(0),
    ]


def step_one_entry(weight, **kind):
    weight.grad = torch.zeros_like(weight)
    weight.grad[7, 7] = 1
    torch.optim.Adam([weight], lr=1, **kind).step()


class ThroughData(torch.optim.Optimizer):
    def step(self):
        self.param_groups[0]["params"][0].data[7, 7] = 5


def test_this_torch_can_be_read_in_place():
    assert tensor_memory._offsets() is not None


WRITES = {
    "one entry in place": lambda w: w[0][7, 7].add_(1),
    "through a detached alias": lambda w: w[0].detach()[7, 7].add_(1),
    "fused step": lambda w: step_one_entry(w[0], fused=True),
    "foreach step": lambda w: step_one_entry(w[0], foreach=True),
    "a step through data": lambda w: ThroughData([w[0]], {}).step(),
    "all of it through data": lambda w: w[0].data.mul_(2),
    "all of it through NumPy": lambda w: np.negative(w[2].numpy(), out=w[2].numpy()),
    "one entry of a bias": lambda w: w[1].data[77].add_(1),
    "other memory": lambda w: setattr(w[0], "data", w[0].clone()),
    "other strides": lambda w: setattr(w[0], "data", w[0].data.t()),
    "another dtype": lambda w: setattr(w[2], "data", w[2].data.view(torch.int32)),
    "swapped": lambda w: torch.utils.swap_tensors(w[0], nn.Parameter(w[0].clone())),
    "moved to shared memory": lambda w: w[0].share_memory_(),
    "written, then wrapped anew": lambda w: (w[0][7, 7].add_(1), w.__setitem__(0, nn.Parameter(w[0].data))),
    "refreshed": lambda w: (w[0].data[7, 7].add_(1), sw.refresh(len)),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_large_weights_shows_at_the_next_call(write, either_path):
    weights, cache = large_weights(), WeightCache()
    before = cache.current(weights)
    assert all(cache.current(weights) is before for _ in range(TURNS + 3))
    WRITES[write](weights)
    after = cache.current(weights)
    assert after is not before
    assert all(torch.equal(a, b) for a, b in zip(after.tensors, weights, strict=True))
    assert cache.current(weights) is after


@pytest.mark.parametrize("dense", [True, False])
def test_scaling_a_pruned_weight_shows_at_the_next_call(dense):
    weight, cache = torch.full((LARGE, LARGE), -0.0)[:, : LARGE if dense else 500], WeightCache()
    weight[5, 5] = 1
    before = cache.current([weight])
    weight.data.mul_(3)
    assert cache.current([weight]) is not before


def test_what_changes_no_value_packs_nothing_again(either_path):
    weights, cache = large_weights(), WeightCache()
    before = cache.current(weights)
    step_one_entry(nn.Parameter(torch.ones(9, 9)), fused=True)
    assert cache.current(weights) is before
    weights[0].mul_(1)
    assert cache.current(weights) is before
    assert cache.current([weight.detach() for weight in weights]) is before


@pytest.mark.parametrize(("mode", "size"), [("live", SMALL_IN_ALL // 4 - 3), ("checked", 3 * SMALL_IN_ALL // 4)])
def test_every_byte_is_compared_in_small_weights_and_when_checked(mode, size):
    weights, cache = [torch.randn(size), torch.randn(3)], WeightCache(mode)
    for weight, index in [(1, 2), *((0, index) for index in (0, 4095, 4096, 77_777, size - 1))]:
        before = cache.current(weights)
        weights[weight].numpy().view(np.uint8)[4 * index] ^= 1
        assert cache.current(weights) is not before


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("index", [(0, 9), (301, 17), (LARGE - 1, LARGE - 1)])
def test_any_other_write_is_found_within_100_calls_and_warned_of(index, inference):
    with torch.inference_mode(inference):
        weights, cache = [torch.randn(LARGE, LARGE)], WeightCache()
        before = [cache.current(weights) for _ in range(37)][-1]
        (weights[0] if inference else weights[0].data)[index] = 9
        with pytest.warns(sw.StridewiseWarning, match="weights='checked'") as seen:
            sets = [cache.current(weights) for _ in range(100)]
        assert len(seen) == 1 and sets[-1] is not before


@pytest.mark.parametrize("size", [1, 7, 63, 64, 65, 128, 200, 16384, 16385, 40000])
def test_a_checksum_sees_each_bit_of_its_range_and_nothing_beside_it(size):
    memory = np.random.default_rng(size).integers(0, 256, size + 130, np.uint8)
    sums = Checksums([(memory.ctypes.data + 65, size)], always=1)
    for index in {*range(min(size + 130, 300)), *range(max(size - 70, 0), size + 130), *range(0, size, 61)}:
        memory[index] ^= 1 << index % 8
        assert sums.first_agree() == sums.all_agree() == (not 65 <= index < 65 + size)
        memory[index] ^= 1 << index % 8


@pytest.mark.parametrize("distance", [1, 2, 16, 32, 4096, 8192])
def test_a_checksum_sees_swaps_and_pairs_of_flipped_signs(distance):
    values = np.random.default_rng(0).standard_normal(20_000, np.float32)
    sums = Checksums([(values.ctypes.data, values.nbytes)], always=1)
    for first in range(0, 300, 7):
        pair, saved = [first, first + distance], values.copy()
        for changed in (saved[pair[::-1]], -saved[pair]):
            values[pair] = changed
            assert not sums.all_agree()
        values[:] = saved
    assert sums.all_agree()


def test_weights_that_share_one_storage_are_each_followed(either_path):
    flat, cache = torch.randn(2, LARGE, LARGE), WeightCache()
    first, second = [flat[0]], [flat[1]]
    sets = cache.current(first), cache.current(second)
    assert sets[0] is not sets[1] and (cache.current(first), cache.current(second)) == sets
    flat[1, 7, 7] = 3
    assert cache.current(first) is sets[0] and cache.current(second) is not sets[1]


def test_a_set_goes_with_its_memory_and_a_lease_holds_that():
    weights, cache = tuple(large_weights()), WeightCache()
    cache.current(weights)
    current, held = cache.lease(weights)
    expected, watched = weights[0].clone(), weakref.ref(current)
    weights[0].data = torch.zeros(1)
    assert torch.equal(current.tensors[0], expected)
    del current, held
    assert watched() is None


def test_replacing_a_small_weight_again_and_again_leaves_no_sets_behind():
    weights, cache, sets = large_weights(), WeightCache(), weakref.WeakSet()
    for _ in range(5):
        weights[1] = torch.randn(LARGE)
        sets.add(cache.current(weights))
    assert len(sets) == 1


def test_with_no_kernels_nothing_is_kept_unless_frozen(monkeypatch):
    monkeypatch.setenv("STRIDEWISE_TARGET", "none")
    assert host_target() is None
    weights, live, frozen = large_weights(), WeightCache(), WeightCache("frozen")
    assert live.current(weights) is not live.current(weights)
    assert frozen.current(weights) is frozen.current(weights)


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_frozen_weights_are_read_again_only_after_a_refresh():
    model, other, x = nn.Linear(LARGE, LARGE), nn.Linear(LARGE, LARGE), torch.randn(2, LARGE)
    fast = sw.compile(model, sw.Policy(weights="frozen"))
    before = fast(x)
    close(sw.compile(other, sw.Policy(weights="frozen"))(x), other(x))
    model.load_state_dict(other.state_dict())
    assert torch.equal(fast(x), before)
    sw.refresh(fast)
    close(fast(x), other(x))


def test_a_checked_model_follows_one_entry_and_a_live_one_follows_a_fused_step():
    model, x = nn.Linear(LARGE, LARGE), torch.randn(2, LARGE)
    checked, live = sw.compile(model, options={"weights": "checked"}), sw.compile(model)
    checked(x), live(x)
    model.weight.data[301, 17] = 9
    close(checked(x), model(x))
    step_one_entry(model.weight, fused=True)
    close(live(x), model(x))


def test_a_write_that_is_packed_unseen_and_then_undone_leaves_no_trace():
    model = nn.Linear(LARGE, LARGE)
    fast, saved = sw.compile(model, dynamic=True), model.weight[301, 17].item()
    fast(torch.randn(2, LARGE))
    model.weight.data[301, 17] = 9
    x = torch.randn(40, LARGE)
    close(fast(x), model(x))  # a new plan packs what it finds
    model.weight.data[301, 17] = saved
    with pytest.warns(sw.StridewiseWarning, match="does not record"):
        close(fast(x), model(x))


@pytest.mark.parametrize("compiler", [sw.compile, lambda model: torch.compile(model, backend="stridewise")])
def test_parameters_can_be_swapped(compiler):
    def build():
        return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(2)).eval()

    model, x = build(), torch.randn(1, 3, 8, 8)
    fast = compiler(model)
    fast(x)
    torch.utils.swap_tensors(model[0].weight, nn.Parameter(torch.randn(4, 3, 3, 3)))
    close(fast(x), model(x))
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model.load_state_dict(build().state_dict())
        close(fast(x), model(x))
        model.to(torch.float64)
        close(fast(x.double()), model(x.double()))
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


def test_a_compiled_optimizer_is_followed_and_not_compiled_again():
    model, x = nn.Linear(LARGE, LARGE), torch.randn(2, LARGE)
    fast, optimizer = sw.compile(model), torch.optim.SGD(model.parameters(), lr=1)
    fast(x)
    graphs = []
    step = torch.compile(lambda: optimizer.step(), backend=lambda graph, _: graphs.append(graph) or graph)
    for parameter in model.parameters():
        parameter.grad = torch.full_like(parameter, 0.01)
    for _ in range(3):
        step()
        close(fast(x), model(x))
    assert len(graphs) == 1


def test_calls_overlap_while_the_weights_are_replaced():
    model, x = nn.Linear(LARGE, LARGE, bias=False), torch.randn(2, LARGE)
    versions = [model.weight.clone(), torch.randn(LARGE, LARGE) / 30]
    fast, stop, expected = sw.compile(model), threading.Event(), [x @ version.t() for version in versions]
    fast(x)

    @torch.no_grad()
    def serve(_):
        results = [fast(x)]
        while not stop.is_set():
            results.append(fast(x))
        return all(any(torch.allclose(y, each, atol=1e-4) for each in expected) for y in results)

    with ThreadPoolExecutor(3) as pool:
        served = pool.map(serve, range(3))
        for turn in range(20):
            model.weight = nn.Parameter(versions[turn % 2].clone())
            close(fast(x), expected[turn % 2])
        stop.set()
        assert all(served)


def test_a_long_chain_of_steps_on_weights_can_be_compared():
    def chain():
        return functools.reduce(constants._recipe, range(5000), "weight")

    assert chain() == chain()

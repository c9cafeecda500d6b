"""Live weights: which writes are followed, and when."""

import ctypes
import functools
import mmap
import os
import tempfile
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
from stridewise.linking.constants import _recipe
from stridewise.runtime import WeightCache, checksums, constants, page_writes
from stridewise.runtime import weights as weight_sets
from stridewise.runtime.checksums import Checksums
from tests.engines.harness import needs_kernels

pytestmark = needs_kernels
LARGE = 600  # a square float32 weight of this side has hundreds of pages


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


@pytest.fixture(params=["tracked", "read"])
def either_way(request, monkeypatch):
    """With the system's tracking of writes, and as on a system that has none."""
    if request.param == "read":
        monkeypatch.setattr(page_writes, "_refused", True)
    else:
        request.getfixturevalue("tracking")


@pytest.fixture
def tracking():
    if page_writes._this_process() is None:
        pytest.skip("this system does not track writes")


@pytest.fixture
def bytes_read(monkeypatch):
    """The size of each pass of the checksum."""
    sizes, agree = [], checksums._Pieces.agree
    monkeypatch.setattr(
        checksums._Pieces, "agree", lambda pieces, **how: sizes.append(pieces._size) or agree(pieces, **how)
    )
    return sizes


def settled(cache, weights):
    """The current set, as after a few calls of a model that packs all its weights."""
    current = cache.current(weights)
    current.tokens(range(len(weights)))
    assert all(cache.current(weights) is current for _ in range(9))
    return current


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


def read_into(array):
    with tempfile.TemporaryFile(buffering=0) as file:
        file.truncate(array.nbytes)
        file.readinto(array)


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
    "one entry through data": lambda w: w[0].data[301, 17].add_(1),
    "the first entry": lambda w: w[0].data[0, 0].add_(1),
    "the last entry": lambda w: w[0].data[-1, -1].add_(1),
    "two rows swapped": lambda w: w[0].data.__setitem__([300, 301], w[0].data[[301, 300]]),
    "a raw pointer": lambda w: ctypes.memset(w[0].data_ptr() + 500_001, 0x5A, 3),
    "readinto": lambda w: read_into(w[0].detach().numpy()[300]),
    "another thread": lambda w: ThreadPoolExecutor(1).submit(w[0].data[301, 17].add_, 1).result(),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_large_weights_shows_at_the_next_call(write, either_path, either_way):
    weights, cache = large_weights(), WeightCache()
    before = settled(cache, weights)
    WRITES[write](weights)
    after = cache.current(weights)
    assert after is not before
    assert all(torch.equal(a, b) for a, b in zip(after.tensors, weights, strict=True))
    assert cache.current(weights) is after


def test_what_changes_no_value_packs_nothing_again(either_path, either_way):
    weights, cache = large_weights(), WeightCache()
    before = settled(cache, weights)
    step_one_entry(nn.Parameter(torch.ones(9, 9)), fused=True)
    assert cache.current(weights) is before
    weights[0].mul_(1)
    assert cache.current(weights) is before
    assert cache.current([weight.detach() for weight in weights]) is before


def test_tracked_weights_are_not_read_unless_checked(tracking, bytes_read):
    weights = [torch.randn(LARGE, LARGE)]
    settled(WeightCache(), weights)
    assert bytes_read[-1] < 2 * mmap.PAGESIZE
    settled(WeightCache("checked"), weights)
    assert bytes_read[-1] == weights[0].nbytes


def test_a_table_that_is_read_in_place_needs_no_checksum(bytes_read):
    model, tokens = nn.Sequential(nn.Embedding(5000, 16), nn.Linear(16, 16)), torch.tensor([[7, 4000]])
    fast = sw.compile(model, sw.Policy(weights="checked"))
    fast(tokens)
    model[0].weight.data[4000] = 1
    close(fast(tokens), model(tokens))
    assert 0 < max(bytes_read) < model[0].weight.nbytes


def test_pinned_memory_is_always_read(tracking, bytes_read, monkeypatch):
    weights = [torch.randn(LARGE, LARGE)]
    for owner, name in (weight_sets, "_is_pinned"), (page_writes, "_has_pinned_memory"):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, lambda *_: True)
            settled(WeightCache(), weights)
            assert bytes_read[-1] == weights[0].nbytes


def test_trackers_of_the_same_pages_each_see_every_write(tracking, bytes_read):
    memory, random = np.ones(1 << 20, np.uint8), np.random.default_rng(0)
    parts = [(0, 1 << 20), (0, 1 << 20), (100, 500_000), (500_100, 400_000), (250_000, 500_000)]

    def watch(start, size):
        return Checksums([(memory.ctypes.data + start, size)]), memory[start : start + size].copy()

    watches = [watch(*part) for part in parts]
    for _ in range(1500):
        if random.random() < 0.1:
            memory[random.integers(len(memory))] += random.integers(2, dtype=np.uint8)
        index = random.integers(len(parts))
        (start, size), (sums, before) = parts[index], watches[index]
        same = np.array_equal(before, memory[start : start + size])
        assert sums.agree() == same
        if not same or random.random() < 0.02:
            watches[index] = watch(start, size)
    assert sum(size < 2 * mmap.PAGESIZE for size in bytes_read) > 100


def mapped(*arguments, **how):
    memory = mmap.mmap(*arguments, **how)
    return memory, [torch.frombuffer(memory, dtype=torch.float32)]


def in_child(action):
    """Whether `action` returns something true in a forked process."""
    if (child := os.fork()) == 0:
        try:
            os._exit(0 if action() else 1)
        finally:
            os._exit(2)
    return os.waitpid(child, 0)[1] == 0


forks = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@forks
def test_another_process_writes_to_shared_memory(either_way):
    weights, cache = [torch.randn(LARGE, LARGE).share_memory_()], WeightCache()
    before = settled(cache, weights)
    assert in_child(lambda: ctypes.memset(weights[0].data_ptr() + 500_000, 0x5A, 4))
    assert cache.current(weights) is not before


@pytest.mark.parametrize("access", [mmap.ACCESS_WRITE, mmap.ACCESS_COPY])
def test_a_mapped_file_is_written(access, either_way, tmp_path):
    with open(tmp_path / "weights", "w+b", buffering=0) as file:
        file.write(bytes(1 << 20))
        (_, weights), cache = mapped(file.fileno(), 0, access=access), WeightCache()
        before = settled(cache, weights)
        file.seek(500_000)
        file.write(b"1234")
        assert weights[0].any() and cache.current(weights) is not before


@pytest.mark.parametrize("read_first", [False, True])
@pytest.mark.parametrize("size", [mmap.PAGESIZE, 4 << 20])
@pytest.mark.parametrize("how", ["madvise", "remap"])
def test_pages_are_replaced_without_a_write(how, size, read_first, tracking):
    (memory, weights), cache = mapped(-1, 8 << 20, mmap.MAP_PRIVATE), WeightCache()
    weights[0].fill_(1)
    before, start = settled(cache, weights), 2 << 20
    if how == "madvise":
        memory.madvise(mmap.MADV_DONTNEED, start, size)
    else:
        address, fixed = ctypes.c_void_p(weights[0].data_ptr() + start), 0x10
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | fixed
        ctypes.CDLL(None).mmap(address, ctypes.c_size_t(size), 3, flags, -1, ctypes.c_long(0))
    assert not (read_first and weights[0].all())
    assert cache.current(weights) is not before


@forks
def test_a_forked_child_and_its_parent_each_follow_their_own(tracking, bytes_read):
    weights, cache = [torch.randn(LARGE, LARGE)], WeightCache()
    before = settled(cache, weights)

    def follows_writes():
        current = before
        for row in (100, 300):
            weights[0].numpy()[row, 7] += 1
            assert cache.current(weights) is not current
            current = settled(cache, weights)
        return bytes_read[-1] < 2 * mmap.PAGESIZE

    assert in_child(follows_writes)
    assert cache.current(weights) is before and bytes_read[-1] < 2 * mmap.PAGESIZE
    assert follows_writes()


def test_weights_on_another_device_serve_one_call_unless_frozen():
    weights, live, frozen = [torch.empty(0, device="meta")], WeightCache(), WeightCache("frozen")
    assert live.current(weights) is not live.current(weights)
    assert frozen.current(weights) is frozen.current(weights)


@pytest.mark.parametrize("size", [1, 7, 63, 64, 65, 128, 200, 16384, 16385, 40000])
def test_a_checksum_sees_each_bit_of_its_range_and_nothing_beside_it(size):
    memory = np.random.default_rng(size).integers(0, 256, size + 130, np.uint8)
    sums = Checksums([(memory.ctypes.data + 65, size)])
    for index in {*range(min(size + 130, 300)), *range(max(size - 70, 0), size + 130), *range(0, size, 61)}:
        memory[index] ^= 1 << index % 8
        assert sums.agree() == (not 65 <= index < 65 + size)
        memory[index] ^= 1 << index % 8


@pytest.mark.parametrize("distance", [1, 2, 16, 32, 4096, 8192])
def test_a_checksum_sees_swaps_and_pairs_of_flipped_signs(distance):
    values = np.random.default_rng(0).standard_normal(20_000, np.float32)
    sums = Checksums([(values.ctypes.data, values.nbytes)])
    for first in range(0, 300, 7):
        pair, saved = [first, first + distance], values.copy()
        for changed in (saved[pair[::-1]], -saved[pair]):
            values[pair] = changed
            assert not sums.agree()
        values[:] = saved
    assert sums.agree()


def test_weights_that_share_one_storage_are_each_followed(either_path):
    flat, cache = torch.randn(2, LARGE, LARGE), WeightCache()
    first, second = [flat[0]], [flat[1]]
    sets = settled(cache, first), settled(cache, second)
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


def test_models_that_share_weights_each_follow_one_entry(either_way):
    model, x = nn.Linear(LARGE, LARGE), torch.randn(2, LARGE)
    alias, models = model.weight.detach().numpy(), [model, nn.Sequential(model, nn.ReLU())]
    compiled = [sw.compile(each) for each in models]
    for row in range(3):
        for fast, each in zip(compiled, models, strict=True):
            for _ in range(3):
                close(fast(x), each(x))
        alias[300 + row, 17] = 9


def test_training_follows_one_entry():
    model, x = nn.Linear(LARGE, LARGE), torch.randn(2, LARGE, requires_grad=True)
    fast = sw.compile(model)
    with torch.enable_grad():
        for row in range(3):
            model.weight.data[300 + row, 17] = 9
            results = fast(x), model(x)
            close(*results)
            close(*(torch.autograd.grad(y.sum(), x) for y in results))


@pytest.mark.parametrize("moment", ["before the copy", "after the copy"])
def test_a_write_that_is_undone_during_the_packing_leaves_no_trace(moment, monkeypatch):
    model, x = nn.Linear(LARGE, LARGE), torch.randn(40, LARGE)
    fast, run, copied = sw.compile(model), constants._run, weight_sets.copied

    def disturbed_copy(tensor):
        copy = copied(tensor)
        model.weight.data[301, 17] = 9
        return copy if moment == "after the copy" else copied(tensor)

    def disturbed_run(*arguments):
        saved = model.weight[301, 17].item()
        faithful = run(*arguments)
        assert model.weight[301, 17] == 9
        model.weight.data[301, 17] = saved
        return faithful

    with monkeypatch.context() as patch:
        patch.setattr(weight_sets, "copied", disturbed_copy)
        patch.setattr(constants, "_run", disturbed_run)
        fast(x)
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
        return functools.reduce(_recipe, range(5000), "weight")

    assert chain() == chain()

"""Planned graphs, linked into images."""

import functools
from array import array
from dataclasses import dataclass, field

import pytest
import torch

import stridewise as sw
from stridewise.codegen import I64, TARGETS, compile_kernel, compiler, host_target
from stridewise.codegen.compiler import generate
from stridewise.linking.link import link
from stridewise.linking.placement import Placement, arrange
from stridewise.native import driver
from stridewise.native.image import NO_FAULTS, Bound
from stridewise.planning.schedule import Schedule
from stridewise.runtime.memory import allocate_bytes
from stridewise.runtime.openmp import OpenMP
from stridewise.tuning.executable import Executable
from stridewise.tuning.planner import planner_for
from tests.engines.harness import make, needs_kernels

pytestmark = needs_kernels


def net(x, w):
    return torch.nn.functional.max_pool2d(torch.conv2d(x, w, padding=1).relu(), 2)


@pytest.fixture(scope="module")
def captured():
    """An executable for `net`, with the inputs and the weights of one call."""
    calls, run = [], Executable.run
    x, w = make(2, 32, 24, 24, last=True), torch.nn.Parameter(make(32, 32, 3, 3).clone() / 17)
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(Executable, "run", lambda *call, **more: (calls.append(call[:3]), run(*call, **more))[1])
        sw.compile(net, sw.Policy(fallback=False))(x, w)
        return *calls[0], net(x.double(), w.double())


def linked(graph, target, build):
    schedule = Schedule(graph, planner_for(sw.Policy(fallback=False)), 2, target)
    tasks, _, slots = arrange([planned.step for planned in schedule.planned], schedule.inputs, schedule.results)
    placement = Placement(tasks, slots)
    image, code = link(placement.launches(tasks), functools.partial(build, target=target))
    return image, code, placement.arena_size, schedule.results


@pytest.mark.parametrize("threads", [1, 3, 64])
def test_an_image_gives_the_same_values_on_any_threads(captured, threads):
    executable, inputs, weights, expected = captured
    image, functions, arena_size, (result,) = linked(executable.graph, host_target(), compile_kernel)
    assert array("q", image.words)[driver.SCRATCH_SIZE] and image.tables
    addresses = {function.symbol: function.address for function in functions}
    bound = Bound(image, [addresses[symbol] for symbol in image.kernels], OpenMP(), threads)
    arena, scratch = (allocate_bytes(size, "cpu").fill_(255) for size in (arena_size, bound.scratch_size))
    y = torch.empty_strided(result.layout.shape, result.layout.strides).fill_(torch.nan)
    tensors = [arena, *inputs, y, *executable.program.bind(weights)[0]]
    assert bound.run(array("q", [tensor.data_ptr() for tensor in tensors]), scratch.data_ptr()) is NO_FAULTS
    assert torch.equal(y, executable.run(inputs, weights)[0])
    assert (y - expected).norm() < 1e-5 * expected.norm()


def test_an_image_holds_no_address(captured):
    graph = captured[0].graph
    image = linked(graph, host_target(), compile_kernel)[0]
    assert image == linked(graph, host_target(), generate)[0]  # whose code is nowhere in memory
    words = array("q", image.words)
    assert all(abs(words[word]) < 1 << 24 for word, _ in image.offsets)


def test_linking_for_other_targets_loads_nothing_and_shares_no_symbol(captured, monkeypatch):
    monkeypatch.setattr(compiler, "Function", None)
    symbols = []
    for name in ("avx2", "avx512", "neon"):
        image, sources, *_ = linked(captured[0].graph, TARGETS[name], generate)
        assert image.kernels == tuple(source.symbol for source in sources)
        assert all(f"@{symbol}(" in text and machine == TARGETS[name].machine for symbol, text, machine in sources)
        symbols += image.kernels
    assert len(set(symbols)) == len(symbols)


def test_kernels_that_print_alike_have_different_symbols():
    @dataclass(frozen=True)
    class Store:
        number: int = field(repr=False)

        def emit(self, k):
            k.scratch(I64).store(self.number)

    first, again, other = (generate(Store(number), (), TARGETS["avx2"]).symbol for number in (1, 1, 2))
    assert first == again != other

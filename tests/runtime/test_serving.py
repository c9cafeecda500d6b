"""A compiled model as a server uses it."""

import copy
import functools
import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import stridewise as sw
from stridewise.codegen import compiler
from stridewise.runtime import openmp
from stridewise.runtime.openmp import OpenMP
from tests.engines.harness import needs_kernels
from tests.pytorch.test_backend import STRICT, Net, assert_matches, image

pytestmark = needs_kernels


@pytest.fixture
def served():
    model, before = Net(), torch.get_num_threads()
    with torch.no_grad():
        yield model, sw.compile(model, STRICT)
    torch.set_num_threads(before)


def test_eight_threads_share_one_model(served):
    _, fast = served
    inputs = [image() + shift for shift in range(8)]
    expected = [fast(x) for x in inputs]

    @torch.no_grad()
    def worker(index):
        return all(torch.allclose(fast(inputs[index]), expected[index], atol=1e-5) for _ in range(20))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(worker, range(8)))


def test_the_thread_count_may_change_between_calls(served, monkeypatch):
    model, fast = served
    asked, run = [], OpenMP.run_on_threads
    monkeypatch.setattr(OpenMP, "run_on_threads", lambda *call: (asked.append(call[3]), run(*call)))
    for count in (1, 3, 1):
        torch.set_num_threads(count)
        assert_matches(fast, model, image())
        assert asked[-1] == count


def test_fewer_threads_than_asked_for_do_all_the_work(served, monkeypatch):
    model, fast = served
    torch.set_num_threads(3)
    run = OpenMP.run_on_threads
    monkeypatch.setattr(OpenMP, "run_on_threads", lambda pool, function, table, _: run(pool, function, table, 1))
    assert_matches(fast, model, image())


def test_an_interrupt_while_compiling_leaves_a_working_model(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    fast = sw.compile(lambda x: (x * 1.2345).cos())
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(compiler, "Function", interrupt)
        fast(image())
    torch.testing.assert_close(fast(image()), (image() * 1.2345).cos())


def test_forked_workers_and_a_second_process_compile_nothing(served):
    served[1](image())
    script = """
        import os, torch, stridewise as sw
        from stridewise.codegen import compile_count
        from tests.pytorch.test_backend import Net, image
        torch.set_grad_enabled(False)
        fast = sw.compile(Net())
        expected = fast(image())
        for _ in range(2):
            if (child := os.fork()) == 0:
                os._exit(0 if torch.equal(fast(image()), expected) and compile_count() == 0 else 1)
            assert os.waitpid(child, 0)[1] == 0
        assert torch.equal(fast(image()), expected)
    """
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], env=environment, check=True, timeout=120)


@pytest.mark.parametrize("train", [False, True])
def test_a_whole_net_is_right_on_64_threads(served, train):
    model, fast = served
    torch.set_num_threads(64)
    x, plain = image(4, 3, 96, 96), copy.deepcopy(model).double()
    if not train:
        assert_matches(fast, model, x)
        return
    with torch.enable_grad():
        fast.train()(x).square().sum().backward()
        plain.train()(x.double()).square().sum().backward()
    actual, expected = (torch.cat([p.grad.flatten() for p in net.parameters()]) for net in (model, plain))
    assert (actual - expected).norm() <= 1e-4 * expected.norm()


def test_a_step_gets_only_the_threads_that_its_work_pays_for(served, monkeypatch):
    asked, run = [], OpenMP.run_on_threads
    monkeypatch.setattr(OpenMP, "run_on_threads", lambda *call: (asked.append(call[3]), run(*call)))
    torch.set_num_threads(64)
    fast, counts = sw.compile(F.conv2d, dynamic=False), []
    for channels, side in ((8, 4), (32, 28), (256, 56)):
        x, w = image(1, channels, side, side), image(channels, channels, 3, 3)
        torch.testing.assert_close(fast(x, w), F.conv2d(x, w), rtol=1e-3, atol=1e-2)
        counts.append(asked[-1])
    assert counts[0] <= 2 < counts[1] < counts[2] == 64


@pytest.mark.parametrize("flush", [True, False])
def test_every_thread_treats_subnormals_as_the_caller_does(served, flush):
    torch.set_num_threads(4)
    fast, x = sw.compile(lambda x: x * 0.5), torch.full((1 << 21,), 2e-38)
    fast(x)  # the pool's threads exist by now
    torch.set_flush_denormal(flush)
    try:
        y = fast(x)
    finally:
        torch.set_flush_denormal(False)
    assert torch.equal(y, torch.zeros_like(x) if flush else x * 0.5)


def test_steps_have_rows_in_the_profiler(served):
    _, fast = served
    expected = fast(image())
    with torch.profiler.profile() as profile:
        assert torch.equal(fast(image()), expected)
    rows = [event for event in profile.events() if event.name.startswith("stridewise::")]
    assert len(rows) == len(sw.explain(fast, image()).steps)
    assert "stridewise::convolution+batch_norm+add+relu (cpu.winograd)" in {row.name for row in rows}
    assert all(row.cpu_time_total > 0 for row in rows)


def test_a_torch_without_openmp_runs_on_one_thread_and_says_so_once(served, monkeypatch):
    model, fast = served
    torch.set_num_threads(2)
    monkeypatch.setattr(torch.backends.openmp, "is_available", lambda: False)
    monkeypatch.setattr(openmp, "_parallel", functools.cache(openmp._parallel.__wrapped__))
    with pytest.warns(sw.StridewiseWarning, match="one thread") as seen:
        assert_matches(fast, model, image())
        assert_matches(fast, model, image())
    assert len(seen) == 1


def test_a_preloaded_openmp_is_the_one_that_is_used(tmp_path):
    """A copy of the runtime in use stands in for Intel's. To the dynamic linker it is another library."""
    loaded = next((Path(torch.__file__).parent / "lib").glob("libgomp*"), None)
    if loaded is None:
        pytest.skip("this torch brings no libgomp")
    other = tmp_path / "libother.so"
    other.write_bytes(loaded.read_bytes().replace(b"libgomp", b"libGOMP"))
    script = """
        import os, torch
        from stridewise.engines.cpu.peaks import arithmetic_probe
        from stridewise.codegen import host_target
        from stridewise.runtime import run_launches
        torch.set_num_threads(4)
        torch.ones(1 << 22).exp()
        threads = len(os.listdir("/proc/self/task"))
        run_launches([arithmetic_probe(host_target(), 4)[0]])
        assert len(os.listdir("/proc/self/task")) == threads
    """
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "LD_PRELOAD": str(other)}
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], env=environment, check=True, timeout=120)

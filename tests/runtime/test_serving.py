"""A compiled model as a server uses it."""

import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import stridewise as sw
from stridewise.codegen import compiler
from stridewise.runtime.openmp import OpenMP
from tests.engines.harness import needs_kernels
from tests.frontend.test_backend import STRICT, Net, assert_matches, image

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
        from tests.frontend.test_backend import Net, image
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

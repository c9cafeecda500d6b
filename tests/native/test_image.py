"""The runner and the driver, on images written by hand."""

import ctypes
import os
import subprocess
import sys
import threading
from array import array
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest

from stridewise.codegen import I64, TARGETS, assembly, compile_kernel, host_target
from stridewise.codegen.loader import caller
from stridewise.engines.procedure import Launch, Ref, Status, Table
from stridewise.errors import ArgumentError
from stridewise.linking.link import Located, link
from stridewise.native import driver
from stridewise.native.arena import aligned
from stridewise.native.image import NO_FAULTS, WORD, Bound, Faults

pytestmark = pytest.mark.skipif(host_target() is None, reason="no kernels on this platform")
ITEMS = (200, 1, 0, 3, 67, 2, 64, 200, 5, 131)  # below, at and above the thread counts; more than a line of counters
WIDTH = max(ITEMS)


@dataclass(frozen=True)
class Stage:
    """row[item] += table[item] + the sum of the row before, by way of the scratch. A negative sum is a fault."""

    def emit(self, k):
        before, row, table, fault = ((k.arguments + word).load_pointer(I64) for word in range(4))
        total = k.scratch(I64)
        total.store(0)
        with k.loop(WIDTH) as index:
            total.store(total.load() + (before + index).load())
        with k.when(total.load() < 0):
            fault.store(1)
        (row + k.item).atomic_add((total.load() & 0xFFFF) + (table + k.item).load())


class Threads:
    """A pool that starts `most` of the threads asked for: together, or each when the last has ended."""

    def __init__(self, most=64, together=True):
        self.most, self.together = most, together

    def run_on_threads(self, function, argument, threads):
        call = caller(function, ctypes.c_void_p)
        count = min(threads, self.most)
        gate = threading.Barrier(count if self.together else 1)
        workers = [threading.Thread(target=lambda: (gate.wait(), call(argument))) for _ in range(count)]
        for worker in workers:
            worker.start()
            if not self.together:
                worker.join()
        for worker in workers:
            worker.join()


@pytest.fixture(scope="module")
def functions():
    return [compile_kernel(kernel, (), host_target()) for kernel in (driver.Driver(), Stage())]


def linked(functions, most_threads=lambda index: 0):
    table, launches = Ref(Table(np.arange(WIDTH))), []
    for index, items in enumerate(ITEMS):
        rows = [Ref(None, WORD * WIDTH * row) for row in (index, index + 1)]
        launch = Launch(Stage(), (*rows, table, Ref(Status(Faults._fields[0]))), items, 64, most_threads(index))
        launches.append(Located(launch, lambda ref: (0, ref.offset)))
    return link(launches, lambda kernel, _: functions[isinstance(kernel, Stage)])[0]


@pytest.fixture(scope="module")
def image(functions):
    return linked(functions)


def bind(image, functions, threads, pool=None):
    return Bound(image, [function.address for function in functions], pool or Threads(), threads)


def check(bound, first=7, seconds=None):
    """Every item ran once, after all those of the launch before. Returns the faults."""
    rows = np.zeros((len(ITEMS) + 1, WIDTH), np.int64)
    rows[0] = first
    expected = rows.copy()
    for index, items in enumerate(ITEMS):
        expected[index + 1, :items] = (expected[index].sum() & 0xFFFF) + np.arange(items)
    scratch = np.full(bound.scratch_size + 128, 255, np.uint8)
    start = aligned(scratch.ctypes.data)
    faults = bound.run(array("q", [rows.ctypes.data]), start, seconds)
    np.testing.assert_array_equal(rows, expected)
    assert (scratch[start - scratch.ctypes.data + bound.scratch_size :] == 255).all()
    return faults


@pytest.mark.parametrize("threads", [1, 3, 64])
def test_one_image_runs_on_any_number_of_threads_again_and_again(image, functions, threads):
    bound = bind(image, functions, threads)
    assert (bound.threads, bound.scratch_size) == (threads, 64 * threads)
    for first in range(5):
        assert check(bound, first) is NO_FAULTS


@pytest.mark.parametrize("pool", [Threads(most=1), Threads(most=5), Threads(together=False)])
def test_threads_that_come_late_or_never_are_not_waited_for(image, functions, pool):
    check(bind(image, functions, 64, pool))


def test_no_more_threads_are_asked_for_than_a_launch_has_items(image, functions):
    assert bind(image, functions, 1000).threads == WIDTH


def test_a_launch_may_limit_its_threads(image, functions):
    bound = bind(linked(functions, lambda index: 1 + index % 5), functions, 64)
    assert bound.threads == 5
    check(bound)


@pytest.mark.parametrize(("target", "register"), [("avx2", "ldmxcsr"), ("neon", "fpcr")])
def test_the_driver_sets_the_floating_point_mode_on_each_architecture(target, register):
    assert register in assembly(driver.Driver(), (), TARGETS[target]).lower()


def test_a_fault_belongs_to_its_own_call_even_when_calls_overlap(image, functions):
    bound = bind(image, functions, 3)
    firsts = [-1 if index % 3 == 0 else index for index in range(60)]
    with ThreadPoolExecutor(6) as callers:
        faults = list(callers.map(lambda first: check(bound, first), firsts))
    assert faults == [Faults(first < 0) for first in firsts]


def test_each_launch_is_timed(image, functions):
    bound = bind(image, functions, 3)
    for _ in range(2):
        check(bound, seconds=(seconds := []))
        assert len(seconds) == len(ITEMS) and min(seconds) >= 0 and 0 < sum(seconds) < 60
        assert seconds[ITEMS.index(0)] == 0


def test_too_few_functions_or_bases_are_refused(image, functions):
    with pytest.raises(ArgumentError, match="2 kernels"):
        bind(image, functions[:1], 1)
    with pytest.raises(ArgumentError, match="takes 1 base"):
        bind(image, functions, 1).run(array("q"), 0)


def test_it_imports_without_torch():
    script = "import sys, stridewise.native.image; sys.exit('torch' in sys.modules)"
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}, check=True
    )

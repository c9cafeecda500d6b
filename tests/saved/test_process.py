"""What a loaded model does to its process. Each test has a new one, in which only NumPy can be imported."""

import subprocess
import sys
import textwrap

import numpy as np

from tests.saved.harness import assert_close, eager, inputs_of_net

PRELUDE = """
import os, sys, time
sys.modules.update(dict.fromkeys(["torch", "llvmlite", "platformdirs", "typer", "rich"]))
import numpy as np
import stridewise as sw

def count(what):
    return len(os.listdir(f"/proc/self/{what}"))

path = sys.argv[1]
inputs = np.random.default_rng(0).standard_normal((4, 32, 24, 24), np.float32), np.arange(4)
"""


def run(script, *arguments):
    subprocess.run([sys.executable, "-c", PRELUDE + textwrap.dedent(script), *arguments], check=True, timeout=120)


def test_it_runs_with_numpy_alone(net, path, tmp_path):
    run("np.savez(sys.argv[2], *sw.load(path)(*inputs))", path, tmp_path / "outputs.npz")
    assert_close(list(np.load(tmp_path / "outputs.npz").values()), eager(net, *inputs_of_net(4)))


def test_dropping_a_model_frees_its_threads_memory_and_file(path):
    script = """
    def mapped():
        return int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGE_SIZE")

    def use():
        model = sw.load(path, threads=3)
        model(inputs[0] * np.nan, inputs[1])
        assert count("task") >= threads + 2

    threads, files = count("task"), count("fd")
    use(), use()
    before = mapped()
    for _ in range(50):
        use()
    time.sleep(0.05)  # a thread that has been joined leaves /proc a moment later
    assert (count("task"), count("fd")) == (threads, files)
    assert mapped() - before < 2 << 20
    """
    run(script, path)


def test_idle_threads_sleep(path):
    script = """
    others = set(os.listdir("/proc/self/task"))
    model = sw.load(path, threads=4)
    model(*inputs)
    ours = set(os.listdir("/proc/self/task")) - others
    assert len(ours) == 3
    while any(open(f"/proc/self/task/{task}/stat").read().rpartition(") ")[2][0] != "S" for task in ours):
        time.sleep(0.01)
    before = [open(f"/proc/self/task/{task}/schedstat").read() for task in ours]
    time.sleep(0.1)
    assert before == [open(f"/proc/self/task/{task}/schedstat").read() for task in ours]
    """
    run(script, path)


def test_a_child_that_is_forked_in_the_middle_of_a_call_has_a_working_model(path):
    script = """
    import threading

    model = sw.load(path, threads=3)
    expected = model(*inputs)[1]

    def keep_busy():
        while True:
            model(*inputs)

    threading.Thread(target=keep_busy, daemon=True).start()  # and the interpreter exits under its feet
    for turn in range(10):
        if (child := os.fork()) == 0:
            right = turn % 2 or (np.array_equal(model(*inputs)[1], expected) and count("task") == 3)
            del model
            os._exit(0 if right else 1)
        assert os.waitpid(child, 0)[1] == 0
    assert np.array_equal(model(*inputs)[1], expected)
    """
    run(script, path)


def test_a_call_releases_the_gil(path):
    script = """
    import threading

    model, many, log = sw.load(path, threads=1), [x.repeat(100, axis=0) for x in inputs], []
    sys.setswitchinterval(100)  # so only a call that gives the GIL up lets the other thread on
    caller = threading.Thread(target=lambda: (model(*many), log.append("returned")))
    caller.start()
    log.append("ran meanwhile")
    caller.join()
    assert log == ["ran meanwhile", "returned"]
    """
    run(script, path)


def test_a_lack_of_memory_is_an_error(path):
    script = """
    import resource

    model, many = sw.load(path, threads=1), [x.repeat(100, axis=0) for x in inputs]
    mapped = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
    resource.setrlimit(resource.RLIMIT_AS, (mapped + (1 << 20), -1))
    for attempt in (lambda: sw.load(path), lambda: model(*inputs), lambda: model(*many)):
        try:
            attempt()
        except sw.Error as error:
            assert isinstance(error, MemoryError), error
        else:
            raise AssertionError("it had memory after all")
    resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
    model(*inputs)
    """
    run(script, path)


def test_a_thousand_damaged_files_are_each_refused_or_right(path, tmp_path):
    script = """
    import random, resource, signal

    good, expected, outcomes = open(path, "rb").read(), sw.load(path)(*inputs), []
    header = 8 + int.from_bytes(good[:8], "little")
    mapped = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
    resource.setrlimit(resource.RLIMIT_AS, (mapped + (256 << 20), -1))
    for seed in range(1000):
        draw, data = random.Random(seed), bytearray(good)
        stop = draw.choice([8, header, len(good), len(good)])
        if seed % 4 == 0:
            del data[draw.randrange(stop) :]
        else:
            for _ in range(draw.choice([1, 1, 2, 16])):
                data[draw.randrange(stop)] ^= draw.choice([1 << draw.randrange(8), draw.randrange(1, 256)])
        with open(sys.argv[2], "wb") as file:
            file.write(data)
        signal.alarm(10)
        try:
            got = sw.load(sys.argv[2], threads=2)(*inputs)
        except sw.Error as error:
            assert isinstance(error, ValueError), (seed, error)
            outcomes.append("refused")
        else:
            assert all(map(np.array_equal, got, expected)), seed
            outcomes.append("right")
    print({outcome: outcomes.count(outcome) for outcome in set(outcomes)})
    """
    run(script, path, tmp_path / "damaged.stridewise")

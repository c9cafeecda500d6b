"""cuDNN within a process: torch's switches, the frontend's version, and what is left at exit."""

import gc
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import pytest

from stridewise import Policy
from stridewise.ir.ops import ConvWgrad, Linear
from stridewise.ir.types import DType
from stridewise.planning import cache, hardware, offers
from stridewise.planning.offers import Identity
from stridewise.planning.record import Key, Record, Timing
from stridewise.tuning import tuner
from stridewise.tuning.planner import candidates, choose, settings
from tests.engines.cuda.support import conv, gpu_problem

pytestmark = pytest.mark.usefixtures("h100")
X, W = (8, 64, 28, 28), (128, 64, 3, 3)
FORWARD = gpu_problem(conv(), X, W)
FILTERS = gpu_problem(conv(kind=ConvWgrad, taps=(3, 3)), X, (8, 128, 28, 28), dtype=DType.float32)


@pytest.fixture(autouse=True)
def _no_tuned_plans(monkeypatch, tmp_path):
    monkeypatch.setenv("STRIDEWISE_CACHE_DIR", str(tmp_path))


@pytest.mark.parametrize(("name", "value"), [("enabled", False), ("deterministic", True), ("benchmark", True)])
def test_a_flipped_switch_makes_plans_stale(name, value, cudnn_switches):
    before = settings()
    cudnn_switches(**{name: value})
    assert settings() != before


def test_disabled_cudnn_is_not_used(cudnn_switches):
    assert choose(FORWARD, Policy()).candidate.engine == "cudnn"
    cudnn_switches(enabled=False)
    choice = choose(FORWARD, Policy())
    assert choice.candidate.engine == "aten" and "cudnn.enabled" in choice.declined["cudnn"]
    assert choose(FORWARD, Policy(fallback=False)).candidate.engine == "triton.general"


def test_the_deterministic_switch_holds_unless_the_policy_speaks(cudnn_switches):
    def adds_atomically(policy):
        return any("nondeterministic" in c.notes for c in candidates(FILTERS, policy))

    assert adds_atomically(Policy())
    cudnn_switches(deterministic=True)
    assert not adds_atomically(Policy()) and adds_atomically(Policy(deterministic=False))


def test_the_frontends_version_is_checked_and_is_in_the_key(monkeypatch):
    before = Key.of(FORWARD)
    monkeypatch.setattr("cudnn.__version__", "1.36.0")
    offers.offers.cache_clear()
    choice = choose(FORWARD, Policy())
    assert choice.candidate.engine == "aten" and "1.36.0 is installed" in choice.declined["cudnn"]
    assert Key.of(FORWARD).name != before.name and "1.36.0" in Key.of(FORWARD).hardware


def test_a_choice_stored_without_the_frontends_version_holds_for_1_35_only(monkeypatch):
    key = Key.of(FORWARD)
    stored = replace(key, hardware=key.hardware.partition(", cudnn-frontend")[0])
    assert stored != key
    record = Record(stored, "", (Timing(Identity.of("aten", "1", {}), 1.0),), {}, frozenset())
    cache.current().put(record)
    cache.forget()
    assert cache.current().get(FORWARD) == record
    monkeypatch.setattr("cudnn.__version__", "1.36.0")
    assert cache.current().get(FORWARD) is None and hardware.former(Key.of(FORWARD).hardware) != stored.hardware


def test_threads_pass_handles_on_and_all_are_destroyed(monkeypatch):
    from stridewise.engines.cuda.cudnn import _library

    made, destroyed = [], []
    monkeypatch.setattr("cudnn.create_handle", lambda: made.append(object()) or made[-1])
    monkeypatch.setattr("cudnn.destroy_handle", destroyed.append)
    monkeypatch.setattr("cudnn.set_stream", lambda *_: None)
    monkeypatch.setattr(_library, "current_stream", lambda _: 0)
    ours, theirs = _library._handle(0), []
    for _ in range(3):
        thread = threading.Thread(target=lambda: theirs.append(_library._handle(0)))
        thread.start()
        thread.join()
        gc.collect(0)
    assert len(made) == 2 and set(theirs) == {made[1]} and ours is made[0]
    _library.release()
    assert set(destroyed) == set(made) and len(destroyed) == 2
    assert _library._handle(0) not in destroyed
    _library.release()


def test_a_process_that_keeps_its_plans_ends_quietly():
    code = """if True:
        import ctypes
        from stridewise import Policy
        from stridewise.engines.cuda import device
        from stridewise.tuning import planner
        from tests.engines.cuda.conftest import PROFILE
        from tests.engines.cuda.support import conv, gpu_problem

        planner.always_checked = lambda _: False
        with device.described(PROFILE):
            kept = planner.choose(gpu_problem(conv(), (8, 64, 28, 28), (128, 64, 3, 3)), Policy()).candidate
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(kept.procedure))  # as Dynamo's cache outlives the interpreter
        print(kept.engine)
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=Path(__file__).parents[4])
    assert (done.returncode, done.stdout, done.stderr) == (0, "cudnn\n", "")


def test_benchmark_tunes_convolutions_unless_they_must_be_deterministic(cudnn_switches, monkeypatch):
    tuned = []

    def last_is_fastest(problem, shortlist, _):
        tuned.append(problem)
        ours = [offer for offer in shortlist if offer.candidate.engine == "cudnn"]
        return tuple(Timing(offer.identity, 1.0 + place) for place, offer in enumerate(reversed(ours)))

    monkeypatch.setattr(tuner, "tune", last_is_fastest)
    untuned = choose(FORWARD, Policy())
    cudnn_switches(benchmark=True)
    choose(gpu_problem(Linear(), (8, 96), (384, 96), last=False), Policy())
    choice = choose(FORWARD, Policy())
    assert tuned == [FORWARD] and choice.source == "tuned" and choice.candidate.knobs != untuned.candidate.knobs
    cudnn_switches(deterministic=True)
    assert choose(FORWARD, Policy()).source == "heuristic"

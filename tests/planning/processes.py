"""What the cache's tests run in other processes: `python -m tests.planning.processes SCENARIO`."""

import hashlib
import json
import multiprocessing
import os
import resource
import signal
import sys
import warnings

import stridewise as sw
from stridewise.system import host
from stridewise.tuning import tuner
from tests.planning.planted import Case


def build(case=None, **fields):
    case = case or Case()
    with warnings.catch_warnings(record=True, action="always") as caught:
        plan = case.graph.build(sw.Policy(**{"tune": True, "benchmark_limit": 2} | fields))
        bits = hashlib.sha256(case.assert_right(plan).numpy().tobytes()).hexdigest()
    said = [str(warning.message) for warning in caught]
    return {
        "source": plan.source,
        "config": plan.config,
        "measured": tuner.measured_count(),
        "bits": bits,
        "said": said,
    }


def second():
    return {"plain": build(), "deterministic": build(deterministic=True)}


def full():
    """A write fails part of the way, as on a full disk."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
    return [build(), build()]


def killed():
    replace = host.replace

    def write_half(partial, path):
        if path.parent.name != "plans":
            return replace(partial, path)
        os.truncate(partial, partial.stat().st_size // 2)
        os.kill(os.getpid(), signal.SIGKILL)

    host.replace = write_half
    build()


def _one_of_many(index):
    import torch

    torch.set_num_threads(1)
    return [build(Case(size=size, taps=1), benchmark_limit=1) for size in (4, 5 + index % 2)]


def crowd():
    with multiprocessing.get_context("fork").Pool(8, maxtasksperchild=1) as pool:
        return [outcome for outcomes in pool.map(_one_of_many, range(8), chunksize=1) for outcome in outcomes]


if __name__ == "__main__":
    tuner._MAX_ROUNDS = 2
    print(json.dumps(globals()[sys.argv[1]]()))

"""Runs a test on real processes, joined by gloo over loopback and a file store.

The processes are forked from a server that has imported torch once, so a fresh group costs a fraction of a second.
"""

import functools
import importlib
import inspect
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
import warnings
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from stridewise import StridewiseWarning

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
LIMIT = 300  # seconds; a hang must fail, even on a busy machine

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["pytest", "torch", "torch._dynamo", "stridewise.distributed"])


def _main(module, name, rank, world_size, folder, environment, kwargs):
    os.environ.update(environment, GLOO_SOCKET_IFNAME=LOOPBACK)
    torch.set_num_threads(1)
    warnings.simplefilter("error", StridewiseWarning)  # pytest's filters do not reach this process
    try:
        store = dist.FileStore(f"{folder}/store", world_size)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size, timeout=timedelta(seconds=600))
        getattr(importlib.import_module(module), name).body(**kwargs)
        if dist.is_initialized():
            dist.barrier()
    except BaseException:
        Path(folder, f"failure{rank}").write_text(f"rank {rank}: {traceback.format_exc()}")
        sys.exit(1)


def _run(body, world_size, kwargs):
    with tempfile.TemporaryDirectory() as folder:
        shared = (world_size, folder, dict(os.environ), kwargs)
        processes = [
            _context.Process(target=_main, args=(body.__module__, body.__name__, rank, *shared))
            for rank in range(world_size)
        ]
        for process in processes:
            process.start()
        deadline = time.monotonic() + LIMIT
        while (running := [p.sentinel for p in processes if p.is_alive()]) and time.monotonic() < deadline:
            wait(running, timeout=1)
        codes = [process.exitcode for process in processes]
        for process in processes:
            process.kill()
            process.join()
        failures = [path.read_text() for path in sorted(Path(folder).glob("failure*"))]
        if codes != [0] * world_size:
            pytest.fail("\n".join([f"exit codes {codes} (None: still running)", *failures]), pytrace=False)


def on_ranks(*world_sizes):
    """Run the decorated test on every rank of a new process group, once for each world size."""

    def decorate(body):
        @functools.wraps(body)
        def test(world_size, **kwargs):
            _run(body, world_size, kwargs)

        test.body = body
        size = inspect.Parameter("world_size", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        test.__signature__ = inspect.Signature([size, *inspect.signature(body).parameters.values()])
        return pytest.mark.parametrize("world_size", world_sizes)(test)

    return decorate

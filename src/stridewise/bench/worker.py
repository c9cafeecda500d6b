"""A contender's process. Requests and replies are pickles on its standard input and output."""

import gc
import os
import pickle
import subprocess
import sys
import threading
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from stridewise.bench.case import Case, CaseFiles
from stridewise.bench.contenders import CONTENDERS
from stridewise.bench.runners.onnx_runners import silence_telemetry
from stridewise.bench.terminal import one_line
from stridewise.bench.timing import Allocator, Runner, fastest, quiet_turn, retain_freed_memory, wait_until_idle
from stridewise.errors import Error
from stridewise.optional import require


class WorkerError(Error, RuntimeError):
    """A request raised in the worker, or the worker died."""


class Worker:
    """The parent's end. A worker serves one case after another, and is started again if it dies."""

    def __init__(self, name: str, log: Path | None, environment: Mapping[str, str], allocator: Allocator) -> None:
        self.name = name
        self._allocator = allocator
        self._log = log
        self._environment = {**os.environ, **CONTENDERS[name].environment, **environment}
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._closed = False

    def ask(self, method: str, *arguments: Any) -> Any:
        """Call a method of the worker's `Server`, and return its result."""
        with self._lock:
            if self._closed:
                raise WorkerError("the benchmark has ended")
            process = self._process = self._process or self._start()
            assert process.stdin and process.stdout
            try:
                process.stdin.write(pickle.dumps((method, arguments)))
                process.stdin.flush()
                failure, result = pickle.load(process.stdout)
            except (OSError, EOFError, pickle.UnpicklingError):  # on Windows a broken pipe is an invalid argument
                self._process = None
                process.communicate()
                raise WorkerError(f"its process ended with status {process.returncode}") from None
        if failure:
            raise WorkerError(failure)
        return result

    def close(self) -> None:
        """End the process at once, even in the middle of a request."""
        self._closed = True
        if process := self._process:
            process.kill()
            with self._lock:
                if self._process:
                    self._process = None
                    process.communicate()

    def _start(self) -> "subprocess.Popen[bytes]":
        command = [sys.executable, "-P", "-m", __name__, self._allocator, self.name]
        with open(self._log or os.devnull, "ab") as log:
            stderr = log if self._log else None
            pipe = subprocess.PIPE
            return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=stderr, env=self._environment)


def _runners(module: str) -> Any:
    return require(f"{__package__}.runners.{module}", "timing a model that is not a file", "torch")


class Server:
    """The worker's end."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._variants: dict[str, Runner] = {}

    def run(self, location: str, *arguments: Any) -> Any:
        """Call "module:function" of `runners`."""
        module, function = location.split(":")
        return getattr(_runners(module), function)(*arguments)

    def load(self) -> None:
        """Import what the contender needs, while eager's process builds the model."""
        _runners(CONTENDERS[self._name].setup.partition(":")[0])

    def set_up(self, case: Case, files: CaseFiles, threads: int, setup: str | None = None) -> list[str]:
        """Make the variants, by default in the contender's usual way, write their outputs, and return their names."""
        self._variants = self.run(setup or CONTENDERS[self._name].setup, case, files, threads)
        for index, runner in enumerate(self._variants.values()):
            np.savez(files.outputs(self._name, index), *runner.outputs)
        gc.collect()  # now, and not in the middle of a round
        wait_until_idle()
        return list(self._variants)

    def settle(self, names: Sequence[str]) -> dict[str, Any]:
        """Keep the fastest of the named variants, and describe it."""
        name = fastest({name: self._variants[name] for name in names})
        runner = self._variants[name]
        self._variants = {name: runner}
        return {"settings": name, "first_call_s": runner.first_call, "warm_cache": runner.warm}

    def time_round(self, seconds: float) -> float:
        (runner,) = self._variants.values()
        return quiet_turn(runner.call, seconds)

    def release(self) -> None:
        self._variants = {}


def serve(allocator: str, name: str) -> None:
    if allocator == "retaining":
        retain_freed_memory()
    silence_telemetry()
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a model or a runtime prints goes to the log
    server = Server(name)
    while requests.peek(1):
        method, arguments = pickle.load(requests)
        reply: tuple[str | None, Any]
        try:
            reply = None, getattr(server, method)(*arguments)
        except Exception as error:  # the parent reports it
            traceback.print_exc()
            reply = str(error) if isinstance(error, Error) else one_line(error), None
        replies.write(pickle.dumps(reply))
        replies.flush()


if __name__ == "__main__":
    serve(*sys.argv[1:])

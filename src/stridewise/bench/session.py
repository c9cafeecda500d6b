"""Measures cases: sets the contenders up, checks their outputs, then times them in alternating rounds."""

import contextlib
import dataclasses
import functools
import math
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Self

import numpy as np

from stridewise.bench.case import Case, CaseFiles
from stridewise.bench.contenders import CONTENDERS, EAGER, OURS, PEERS, SAVED, TUNED, Contender
from stridewise.bench.kept import Shelf
from stridewise.bench.results import CaseResult, Entry
from stridewise.bench.timing import Allocator, alternate
from stridewise.bench.worker import Worker, WorkerError

# The relative L2 error allowed: this, or ten times eager's own where that is more (as it is for gradients).
TOLERANCES = {"float64": 1e-10, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2, "int8": 1e-2}
FILE_REFERENCE = "onnxruntime"
_TIMES_EAGER_ERROR = 10
_TIMES_WHEN_HIGH = 40  # for us at "high" precision: 4e-3 in float32, as the tuner allows TF32
_TIMES_EAGER_INT8_ERROR = 2  # the error of quantising is large already, and the same for all who run eager's model


class Session:
    """One worker for each contender, kept from case to case."""

    def __init__(
        self,
        contenders: Sequence[Contender],
        *,
        threads: int | None,
        rounds: int,
        round_seconds: float,
        jobs: int,
        allocator: Allocator = "retaining",
        keep: Path | None = None,
        verbose: bool = False,
    ) -> None:
        self._contenders, self._keep = contenders, keep
        self._threads, self._rounds, self._round_seconds = threads, rounds, round_seconds
        self._stack = contextlib.ExitStack()
        # On Windows, a worker that has just been ended may still hold its log.
        folder = tempfile.TemporaryDirectory(prefix="stridewise-bench-", ignore_cleanup_errors=True)
        self._folder = Path(self._stack.enter_context(folder))
        self._pool = self._stack.enter_context(ThreadPoolExecutor(jobs))
        self._workers: dict[str, Worker] = {}
        for name in (contender.name for contender in contenders):
            # With a cache of its own, the tuned contender's plans cannot leak into the untuned one beside it.
            environment = {"STRIDEWISE_CACHE_DIR": str(self._folder / "tuned-cache")} if name == TUNED else {}
            worker = Worker(name, None if verbose else self._folder / f"{name}.log", environment, allocator)
            self._workers[name] = self._stack.enter_context(contextlib.closing(worker))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def measure(self, case: Case, announce: Callable[[str], None] = lambda stage: None) -> CaseResult:
        """Time one case. A contender that fails is marked so; a model that eager cannot run raises `WorkerError`."""
        with tempfile.TemporaryDirectory(dir=self._folder, ignore_cleanup_errors=True) as folder:
            files = CaseFiles(Path(folder), Shelf(Path(folder), ""))
            announce("loading")
            self._pool.submit(self._workers[OURS].ask, "load")  # if this fails, so does its set-up, which is reported
            facts, digest = self._workers[EAGER].ask(
                "run", "state:prepare", case, files, self._threads, bool(self._keep)
            )
            if self._keep:
                files = dataclasses.replace(files, shelf=Shelf(self._keep, digest))
            spec = case.spec
            result = CaseResult(spec.name, case.mode, spec.dtype, spec.device, **facts, autocast=spec.autocast)
            result.precision, result.entries = case.precision, self._entries(case)
            announce("compiling")
            variants = self._set_up(case, files, result)
            announce("checking")
            self._check(case, files, result, variants, functools.partial(_tolerance, case))
        return self._timed(result, announce)

    def measure_file(
        self, case: Case, result: CaseResult, export: str, feeds: Sequence[Mapping[str, np.ndarray]], tolerance: float
    ) -> CaseResult:
        """Time an ONNX file, and our `export` of it. Raises `WorkerError` if the reference cannot run the file."""
        files = CaseFiles(self._folder, Shelf(self._folder, ""), Path(case.spec.name).absolute(), len(feeds))
        for call, inputs in enumerate(feeds):
            with zipfile.ZipFile(files.inputs_of(call), "w") as archive:  # `numpy.savez` cannot take every name
                for name, array in inputs.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, array)
        self._workers[FILE_REFERENCE].ask("run", "onnx_runners:reference", files)
        threads, result.reference = result.threads, FILE_REFERENCE
        result.entries, variants = self._entries(case), {}
        ours = dataclasses.replace(files, source=Path(export)), threads, "onnx_runners:exported"
        for name, entry in result.running().items():
            with recording_failure(entry):
                variants[name] = self._workers[name].ask("set_up", case, *ours if name == OURS else (files, threads))
        self._check(case, files, result, variants, lambda *_: tolerance)
        return self._timed(result)

    def _entries(self, case: Case) -> dict[str, Entry]:
        obstacles = {contender.name: contender.obstacle(case) for contender in self._contenders}
        return {name: Entry("skipped", obstacle) if obstacle else Entry() for name, obstacle in obstacles.items()}

    def _timed(self, result: CaseResult, announce: Callable[[str], None] = lambda stage: None) -> CaseResult:
        def turn(name: str, entry: Entry) -> None:
            if entry.status == "ok":
                announce(f"round {len(entry.rounds_ms) + 1} of {self._rounds}")
                with recording_failure(entry):
                    seconds = self._workers[name].ask("time_round", self._round_seconds)
                    entry.rounds_ms.append(1e3 * seconds / (result.stream["calls"] if result.stream else 1))

        alternate([functools.partial(turn, *item) for item in result.entries.items()], self._rounds)
        for name, entry in result.running().items():
            with recording_failure(entry):
                self._workers[name].ask("release")
        return result

    def _set_up(self, case: Case, files: CaseFiles, result: CaseResult) -> dict[str, list[str]]:
        """Returns the names of each contender's variants."""
        host = self._workers[EAGER]
        variants = {}

        def set_up(contender: Contender) -> None:
            with recording_failure(result.entries[contender.name]):
                source = sources.get(contender.source(case))
                if source and (failure := source.exception()):
                    raise WorkerError(f"converting the model failed: {failure}")
                own = dataclasses.replace(files, source=source.result()) if source else files
                variants[contender.name] = self._workers[contender.name].ask("set_up", case, own, result.threads)

        running = [contender for contender in self._contenders if contender.name in result.running()]
        # Whoever measures while setting up (our tuner; cuDNN's, on a GPU) must have the machine to itself.
        measuring = {TUNED, OURS, SAVED} if case.tune else {TUNED}
        alone = [c for c in running if c.name in measuring or case.spec.device != "cpu"]
        together = [c for c in running if c not in alone]
        sources: dict[str | None, Future[Path]] = {}
        jobs = [self._pool.submit(set_up, c) for c in reversed(together) if not c.source(case) and c.name != EAGER]
        # The pool starts jobs in order, so a conversion is under way before anyone waits for it.
        for contender in running:
            if (conversion := contender.source(case)) and conversion not in sources:
                sources[conversion] = self._pool.submit(host.ask, "run", conversion, case, files)
            if conversion and contender in together and contender.name != EAGER:
                jobs.append(self._pool.submit(set_up, contender))
        result.reference = self._pool.submit(host.ask, "run", "torch_runners:reference", case, files).result()
        jobs += [self._pool.submit(set_up, c) for c in together if c.name == EAGER]
        for job in jobs:
            job.result()
        for contender in alone:
            set_up(contender)
        return variants

    def _check(
        self,
        case: Case,
        files: CaseFiles,
        result: CaseResult,
        variants: dict[str, list[str]],
        allowed: Callable[[Contender, float], float],
    ) -> None:
        """Leave each contender with the fastest of its variants that are right. `allowed` is given eager's error."""
        expected = list(np.load(files.outputs("reference")).values())
        errors = {
            name: {
                variant: relative_error(list(np.load(files.outputs(name, index)).values()), expected)
                for index, variant in enumerate(variants[name])
            }
            for name in result.running()
        }
        eager_error = max(filter(math.isfinite, errors.get(EAGER, {}).values()), default=0.0)
        for name, entry in result.running().items():
            tolerance = allowed(CONTENDERS[name], eager_error)
            if result.is_high and name not in PEERS and case.spec.dtype == "float32":
                tolerance *= _TIMES_WHEN_HIGH
            right = [variant for variant, error in errors[name].items() if error <= tolerance and error < math.inf]
            with recording_failure(entry):
                vars(entry).update(self._workers[name].ask("settle", right or variants[name][:1]))
                index = variants[name].index(entry.settings or "")
                error = errors[name][variants[name][index]]
                entry.error = error if math.isfinite(error) else None
                if case.spec.image and name in (OURS, EAGER):
                    entry.top_five = self._workers[EAGER].ask("run", "torch_runners:classify", files, name, index)
                if not right:
                    fault = f"error {error:.1e} exceeds {tolerance:.1e}"
                    fault = fault if math.isfinite(error) else "its shapes, NaNs or infinities are not the reference's"
                    entry.status, entry.reason = "wrong", f"{fault}, so it was not timed"


def _tolerance(case: Case, contender: Contender, eager_error: float) -> float:
    if case.spec.quantized and contender.conversion:
        return math.inf  # its own quantiser chose what to give up: the reader weighs that error against its time
    if case.dropout and contender.name == "inductor":
        return math.inf  # it draws other masks than eager, and sooner
    factor = _TIMES_EAGER_INT8_ERROR if case.spec.quantized else _TIMES_EAGER_ERROR
    return max(TOLERANCES[case.spec.dtype], factor * eager_error)


@contextlib.contextmanager
def recording_failure(entry: Entry) -> Iterator[None]:
    try:
        yield
    except WorkerError as error:
        entry.status, entry.reason, entry.rounds_ms = "failed", str(error), []


def relative_error(actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """The worst relative L2 error of any output; infinite if the shapes, or the NaNs and infinities, differ."""
    if [array.shape for array in actual] != [array.shape for array in expected]:
        return math.inf
    worst = 0.0
    for got, wanted in zip(actual, expected, strict=True):
        finite = np.isfinite(wanted)
        if not np.isfinite(got[finite]).all() or not np.array_equal(got[~finite], wanted[~finite], equal_nan=True):
            return math.inf
        wanted = wanted[finite].astype(np.float64)
        # Not linalg.norm: that would leave BLAS threads spinning as the first round starts.
        distance, length = np.square(got[finite] - wanted).sum(), np.square(wanted).sum()
        worst = max(worst, math.sqrt(distance / (length or 1.0)))
    return worst

"""Times an ONNX file on stridewise and on the runtimes that read it too. ONNX Runtime gives the reference."""

import dataclasses
import math
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from rich.console import RenderableType
from rich.text import Text

import stridewise as sw
from stridewise.cli.bench import contenders, tables
from stridewise.cli.bench.case import Case, CaseFiles
from stridewise.cli.bench.contenders import CONTENDERS, OURS, Contender
from stridewise.cli.bench.results import CaseResult, Entry
from stridewise.cli.bench.session import TOLERANCES, Session, recording_failure
from stridewise.cli.bench.worker import WorkerError
from stridewise.cli.kept import Shelf
from stridewise.cli.saved.explain import plans_of
from stridewise.cli.saved.files import draw_inputs, is_onnx
from stridewise.cli.spec import ModelSpec
from stridewise.cli.terminal import console

_REFERENCE = "onnxruntime"
_READERS = (_REFERENCE, "openvino")


def peers_for(name: str, against: str) -> list[Contender]:
    """Those named that read the file. There are none without the reference, which runs if any does."""
    chosen = {contender.name for contender in contenders.choose(against)}.intersection(_READERS)
    if not chosen or not is_onnx(name):
        return []
    if find_spec(_REFERENCE) is None:
        console(stderr=True).print(Text(f"{name} is timed alone; the `bench` extra brings ONNX Runtime and OpenVINO"))
        return []
    return [CONTENDERS[peer] for peer in _READERS if peer in chosen or peer == _REFERENCE]


def write_inputs(path: Path, inputs: Mapping[str, np.ndarray]) -> None:
    """As `numpy.savez`, which cannot take every name."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in inputs.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


class _FileSession(Session):
    tolerance = TOLERANCES["float32"]

    def _allowed_error(self, case: Case, contender: Contender, eager_error: float) -> float:
        return self.tolerance

    def measure_file(self, case: Case, export: str, inputs: Mapping[str, np.ndarray], threads: int) -> CaseResult:
        files = CaseFiles(self._folder, Shelf(self._folder, ""), Path(case.spec.name).absolute())
        write_inputs(files.inputs, inputs)
        self._workers[_REFERENCE].ask("run", "onnx_runners:reference", files)
        shapes = [list(x.shape) for x in inputs.values()]
        result = CaseResult(case.spec.name, case.mode, "as saved", "cpu", threads, shapes, reference=_REFERENCE)
        ours = dataclasses.replace(files, source=Path(export)), threads, "onnx_runners:loaded"
        variants = {}
        for contender in self._contenders:
            name, obstacle = contender.name, contender.obstacle(case)
            result.entries[name] = Entry("skipped", obstacle) if obstacle else Entry()
            if not obstacle:
                with recording_failure(result.entries[name]):
                    arguments = ours if name == OURS else (files, threads)
                    variants[name] = self._workers[name].ask("set_up", case, *arguments)
        self._check(case, files, result, variants)
        return self._timed(result)


def _tolerance(export: str, target: str) -> float:
    """By the narrowest type that is computed in. Runtimes round 8-bit steps differently, so there any error passes."""
    problems = " ".join(step["problem"] for piece in plans_of(export)[target][0] for step in piece["steps"])
    limits = {"int8[": math.inf, "bfloat16[": TOLERANCES["bfloat16"], "float16[": TOLERANCES["float16"]}
    return next((limit for dtype, limit in limits.items() if dtype in problems), TOLERANCES["float32"])


def measure(
    name: str,
    export: str,
    peers: Sequence[Contender],
    batches: Sequence[int] | None,
    threads: int | None,
    rounds: int,
    seconds: float,
    tune: bool,
    verbose: bool,
) -> list[CaseResult]:
    """A case for each batch size; none if there are no peers, or if the reference cannot run the file."""
    if not peers:
        return []
    model, results = sw.load(export, threads), []
    case, everyone = Case(ModelSpec(name), tune=tune), [CONTENDERS[OURS], *peers]
    with _FileSession(
        everyone, threads=threads, rounds=rounds, round_seconds=seconds, jobs=1, allocator="system", verbose=verbose
    ) as session:
        session.tolerance = _tolerance(export, model.target)
        for batch in [*batches] if batches else [None]:
            drawn = zip((port.name for port in model.inputs), draw_inputs(model, 0, batch), strict=True)
            # A mask of zeros would hide every token, and with them any wrong answer.
            inputs = {port: np.ones_like(x) if "mask" in port and x.dtype.kind != "f" else x for port, x in drawn}
            try:
                results.append(session.measure_file(case, export, inputs, model.threads))
            except WorkerError as error:
                console(stderr=True).print(Text(f"{name} is timed alone, since ONNX Runtime cannot run it: {error}"))
                return []
    return results


def described(cases: Sequence[CaseResult]) -> Iterator[RenderableType]:
    for case in cases:
        yield from tables.describe_case(case)
    yield Text(
        '"we are": how many times as fast stridewise is. Error: relative L2 distance from ONNX Runtime without its '
        "optimisations. Our first call is from the exported file.",
        style="dim",
    )

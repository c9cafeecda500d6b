"""The figures of a run, their statistics and their JSON form."""

import dataclasses
import json
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from stridewise.bench.contenders import EAGER, OURS, PEERS
from stridewise.errors import FormatError

FORMAT_VERSION = 1
FASTEST_PEER = "fastest peer"


def spread(values: Sequence[float]) -> float:
    """The interquartile range as a fraction of the median."""
    if len(values) < 2:
        return 0.0
    low, median, high = statistics.quantiles(values, n=4, method="inclusive")
    return (high - low) / median


@dataclass
class Entry:
    """One contender on one case."""

    status: Literal["ok", "skipped", "failed", "wrong"] = "ok"
    reason: str | None = None
    settings: str | None = None
    error: float | None = None
    first_call_s: float | None = None
    warm_cache: bool | None = None
    top_five: list[tuple[str, float]] | None = None
    rounds_ms: list[float] = field(default_factory=list)

    @property
    def median_ms(self) -> float:
        return statistics.median(self.rounds_ms)


@dataclass
class CaseResult:
    model: str
    mode: str
    dtype: str
    device: str
    threads: int
    shapes: list[list[int]]
    gpu: str | None = None
    reference: str | None = None  # the dtype of the eager run that errors are measured against
    entries: dict[str, Entry] = field(default_factory=dict)
    autocast: bool = False
    precision: str = "highest"  # of our float32; a peer's is always full
    open_sizes: Mapping[str, Any] = field(default_factory=dict)
    stream: dict[str, Any] | None = (
        None  # its `calls` and `ranges`. The shapes are the first call's, and times the mean
    )

    @property
    def batch(self) -> int:
        return next((shape[0] for shape in self.shapes if shape), 1)

    @property
    def label(self) -> str:
        if self.stream:
            ranges = ", ".join(f"{name!r} {low} to {high}" for name, (low, high) in self.stream["ranges"].items())
            return f"{self.model} {self.stream['calls']} shapes of {ranges}, from {'x'.join(map(str, self.shapes[0]))}"
        return f"{self.model} {', '.join('x'.join(map(str, shape)) for shape in self.shapes)}"

    @property
    def conditions(self) -> str:
        threads = f"{self.threads} thread{'s' * (self.threads != 1)}"
        dtype = self.dtype + " autocast" * self.autocast + ', stridewise alone at "high" precision' * self.is_high
        return f"{self.mode}, {dtype}, {threads if self.device == 'cpu' else self.gpu}"

    @property
    def is_high(self) -> bool:
        return self.precision == "high"

    def running(self) -> dict[str, Entry]:
        return {name: entry for name, entry in self.entries.items() if entry.status == "ok"}

    def fastest_peer(self) -> str | None:
        peers = {name: entry.median_ms for name, entry in self.running().items() if name in PEERS}
        return min(peers, key=peers.__getitem__, default=None)

    def speedups(self, of: str = OURS) -> dict[str, float]:
        """How many times faster one contender is than each other, and than the fastest peer."""
        medians = {name: entry.median_ms for name, entry in self.running().items()}
        if of not in medians:
            return {}
        ratios = {name: median / medians[of] for name, median in medians.items() if name != of}
        if peers := [ratio for name, ratio in ratios.items() if name in PEERS]:
            ratios[FASTEST_PEER] = min(peers)
        return ratios

    def speedup_spread(self) -> float:
        """The spread of our ratio to eager, round by round."""
        pairs = zip(self.entries[EAGER].rounds_ms, self.entries[OURS].rounds_ms, strict=True)
        return spread([eager / ours for eager, ours in pairs])


@dataclass
class Results:
    environment: dict[str, Any]
    cases: list[CaseResult] = field(default_factory=list)

    def by_batch(self) -> dict[int, "Results"]:
        batches = sorted({case.batch for case in self.cases})
        return {n: Results(self.environment, [case for case in self.cases if case.batch == n]) for n in batches}

    def geometric_means(self, of: str = OURS) -> dict[str, float]:
        """The mean speedup over each contender that was timed beside `of` in every case."""
        speedups = [case.speedups(of) for case in self.cases]
        names = [name for name in speedups[0] if all(name in row for row in speedups)] if speedups else []
        return {name: statistics.geometric_mean(row[name] for row in speedups) for name in names}

    def to_json(self) -> str:
        data = dataclasses.asdict(self)
        for case, stored in zip(self.cases, data["cases"], strict=True):
            stored |= {"batch": case.batch, "speedups": case.speedups(), "fastest_peer": case.fastest_peer()}
            for name, entry in case.running().items():
                stored["entries"][name] |= {"median_ms": entry.median_ms, "spread": spread(entry.rounds_ms)}
        data["geometric_means"] = self.geometric_means()
        data["geometric_means_by_batch"] = {n: part.geometric_means() for n, part in self.by_batch().items()}
        return json.dumps({"format_version": FORMAT_VERSION, **data}, indent=2)

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            data = json.loads(path.read_bytes())
            if (version := data["format_version"]) == FORMAT_VERSION:
                return cls({**data["environment"]}, [_read_case(case) for case in data["cases"]])
        except (OSError, ValueError, KeyError, TypeError, AttributeError, ZeroDivisionError) as error:
            raise FormatError(f"{path} does not hold the JSON of `stridewise bench`: {error!r}") from error
        raise FormatError(f"{path} has format version {version!r}, but this stridewise reads version {FORMAT_VERSION}")


@dataclass(frozen=True)
class Change:
    """One case's speedup over eager, then and now. Ratios carry over between runs better than times do."""

    label: str
    before: float
    after: float
    spread: float  # the wider of the two runs'

    @property
    def regressed(self) -> bool:
        return self.after < self.before * (1 - self.spread)

    def __str__(self) -> str:
        return (
            f"{self.label}: {self.before:.2f}x eager before, {self.after:.2f}x now "
            f"({self.after / self.before - 1:+.1%}, spread {self.spread:.1%}): {'SLOWER' if self.regressed else 'ok'}"
        )


def compare(case: CaseResult, baseline: Results) -> Change | None:
    """None unless both runs timed this model, at this shape and under these conditions."""
    for earlier in baseline.cases:
        same = (earlier.label, earlier.conditions) == (case.label, case.conditions)
        if same and EAGER in earlier.speedups() and EAGER in case.speedups():
            spread = max(earlier.speedup_spread(), case.speedup_spread())
            return Change(case.label, earlier.speedups()[EAGER], case.speedups()[EAGER], spread)
    return None


def _read_case(stored: dict[str, Any]) -> CaseResult:
    case = CaseResult(**_fields_of(CaseResult, stored))
    case.entries = {name: Entry(**_fields_of(Entry, entry)) for name, entry in stored["entries"].items()}
    if not all(0 < time < math.inf for entry in case.entries.values() for time in entry.rounds_ms):
        raise ValueError("rounds_ms must hold positive times")  # against NaN nothing would ever be slower
    if case.label and EAGER in case.speedups():  # damaged figures raise here, and not after a long run
        case.speedup_spread()
    return case


def _fields_of(kind: type, stored: dict[str, Any]) -> dict[str, Any]:
    """The stored values without those that are derived from the others. Earlier releases stored fewer."""
    return {item.name: stored[item.name] for item in dataclasses.fields(kind) if item.name in stored}

"""What the tuner found out about one problem, in the form in which it is stored and exported."""

import functools
import hashlib
import json
from dataclasses import dataclass
from typing import Any, NamedTuple

from stridewise.engines import Problem
from stridewise.planning import hardware, names
from stridewise.planning.documents import Fields
from stridewise.planning.offers import Identity


def _digest(text: str, length: int) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:length]


@dataclass(frozen=True)
class Key:
    device: str  # "cpu" or "cuda", with no index
    hardware: str
    threads: int  # 0 on a GPU
    problem: str

    @staticmethod
    def of(problem: Problem) -> "Key":
        """It leaves out `dynamic`, which changes at most what is on offer, and that is matched by name anyway."""
        return _key(problem, hardware.describe(problem.device, problem.target))

    @functools.cached_property
    def task(self) -> str:
        """A digest of all but the hardware."""
        return _digest(f"{self.device} {self.threads} {self.problem}", 32)

    @functools.cached_property
    def name(self) -> str:
        return f"{self.task}-{_digest(self.hardware, 12)}"


@functools.lru_cache(maxsize=4096)
def _key(problem: Problem, described: str) -> Key:
    inputs, outputs = (
        ", ".join(f"{'constant ' * t.constant}{t.dtype}{list(t.shape)}{list(t.layout.strides)}" for t in tensors)
        for tensors in (problem.inputs, problem.outputs)
    )
    device = problem.device.partition(":")[0]
    threads = problem.threads if device == "cpu" else 0
    return Key(device, described, threads, f"{names.spelled(problem.op)}: {inputs} -> {outputs}")


class Timing(NamedTuple):
    identity: Identity
    milliseconds: float


def _spell(identity: Identity, **more: Any) -> dict[str, Any]:
    return {"engine": identity.engine, "engine_version": identity.version, "knobs": json.loads(identity.knobs), **more}


def _identity(item: Fields) -> Identity:
    return Identity.of(item.required("engine", str), item.required("engine_version", str), item.required("knobs", dict))


def _timing(item: Fields) -> Timing:
    milliseconds = item.required("milliseconds", float, int)
    if not 0 <= milliseconds < 1e12:
        item.fail("milliseconds", f"must be a time, not {milliseconds}")
    return Timing(_identity(item), float(milliseconds))


@dataclass(frozen=True)
class Record:
    """The whole ranking is kept, so that a policy or an erratum that rules out the winner gets the runner-up."""

    key: Key
    summary: str
    ranking: tuple[Timing, ...]  # the best first
    rejected: dict[Identity, str]  # with the fault
    passed_over: frozenset[Identity]  # allowed, but not measured

    def knows(self, identity: Identity) -> bool:
        return identity in self.places or identity in self.rejected or identity in self.passed_over

    @functools.cached_property
    def places(self) -> dict[Identity, int]:
        return {timing.identity: place for place, timing in enumerate(self.ranking)}

    def seconds(self, identity: Identity) -> float:
        return self.ranking[self.places[identity]].milliseconds / 1e3

    def over(self, older: "Record | None") -> "Record":
        """This, with what only an older record says: about candidates that today's policy kept from being measured."""
        older = older or Record(self.key, self.summary, (), {}, frozenset())
        ranking = list(self.ranking)
        for old in older.ranking:
            if old.identity not in self.places and old.identity not in self.rejected:
                slower = (place for place, new in enumerate(ranking) if new.milliseconds > old.milliseconds)
                ranking.insert(next(slower, len(ranking)), old)
        rejected = older.rejected | self.rejected
        passed_over = (self.passed_over | older.passed_over) - {timing.identity for timing in ranking} - set(rejected)
        return Record(self.key, self.summary, tuple(ranking), rejected, passed_over)

    def to_json(self) -> dict[str, Any]:
        return {
            "summary": self.summary,
            "device": self.key.device,
            "hardware": self.key.hardware,
            "threads": self.key.threads,
            "problem": self.key.problem,
            "problem_digest": _digest(self.key.problem, 8),
            "ranking": [_spell(identity, milliseconds=milliseconds) for identity, milliseconds in self.ranking],
            "rejected": [_spell(identity, fault=fault) for identity, fault in self.rejected.items()],
            "passed_over": [_spell(identity) for identity in sorted(self.passed_over)],
        }

    @staticmethod
    def from_json(item: Fields) -> "Record":
        device, described, problem = (item.required(name, str) for name in ("device", "hardware", "problem"))
        if device not in ("cpu", "cuda"):
            item.fail("device", f"must be cpu or cuda, not {device!r}")
        if item.required("problem_digest", str) != _digest(problem, 8):  # altered, it would match nothing, in silence
            item.fail("problem", "does not match problem_digest: one of them has been changed")
        return Record(
            Key(device, described, item.required("threads", int), problem),
            item.required("summary", str),
            tuple(map(_timing, item.objects("ranking"))),
            {_identity(entry): entry.required("fault", str) for entry in item.objects("rejected")},
            frozenset(map(_identity, item.objects("passed_over"))),
        )

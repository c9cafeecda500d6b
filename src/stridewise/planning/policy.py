"""What the user allows and asks for."""

import contextlib
import contextvars
import dataclasses
import difflib
import numbers
import os
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from stridewise.errors import ArgumentError, ArgumentTypeError, StridewiseWarning

# A third party's engine may add notes of its own.
NOTES = (
    *("winograd", "fft", "nondeterministic", "tensor_core", "tf32"),
    *("down_convert_inputs", "reduced_precision_reduction", "folded_scale", "flushes_subnormals", "scaled_int16"),
)
OFF_BY_DEFAULT = frozenset({"down_convert_inputs"})
WEIGHTS = ("live", "checked", "frozen")
PRECISIONS = ("highest", "high")


def warn_of_misspellings(source: str, what: str, names: Iterable[str], known: Collection[str]) -> None:
    """An unknown name may belong to an engine that is installed elsewhere, so only a near miss is suspect."""
    for name in names:
        if name not in known:
            close = [other for other in known if other.endswith(f".{name}")]
            if close := close or difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.85):
                message = f"{source}: there is no {what} {name!r}; did you mean {close[0]!r}?"
                warnings.warn(message, StridewiseWarning, stacklevel=2)


def _names(field: str, given: Any) -> tuple[str, ...]:
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(name, str) for name in names):
        raise ArgumentTypeError(f"Policy: {field} must be a name or a collection of names, not {given!r}")
    return tuple(sorted(names)) if isinstance(given, set | frozenset) else names


def _count(field: str, given: Any) -> int:
    if isinstance(given, bool) or not isinstance(given, numbers.Integral):
        raise ArgumentTypeError(f"Policy: {field} must be an integer, not {given!r}")
    if given < 0:
        raise ArgumentError(f"Policy: {field} must not be negative, but is {given}")
    return int(given)


@dataclass(frozen=True, kw_only=True)
class Policy:
    """Which plans may be used, and how one is chosen among them.

    Attributes:
        tune: Measure the candidates and store the winner. Otherwise use a stored choice, or else heuristics.
        benchmark_limit: How many candidates to measure for a step, besides ATen; 0 is all.
        deterministic: Give the same bits in every run, and so ignore tuning. None follows torch's switch.
        float32_precision: "high" lets products of float32 be as inexact as TF32: in scaled 16-bit integers on a CPU,
            and in TF32 on a GPU. "highest" does not. None follows torch's switches, and is "highest" without torch.
        allow_tf32: Allow candidates with the note "tf32". None follows `float32_precision`.
        exclude_notes: Drop candidates that have any of these notes.
        allow_notes: Allow notes that are off by default: "down_convert_inputs".
        exclude_engines: Drop the candidates of these engines.
        workspace_limit: The most bytes of workspace that one step may use.
        errata: The path of a JSON file of blocked engines.
        fallback: Let ATen run a step. If False, a step that no other engine takes raises `NoPlanError`.
        weights: How a compiled model follows its weights. "live" follows every write at the next call. So does
            "checked", which reads the weights and never asks the system to track them. "frozen" waits for `refresh`.
        cuda_graphs: Replay a compiled model's inference on a GPU as CUDA graphs, as `mode="reduce-overhead"` does.
    """

    tune: bool = False
    benchmark_limit: int = 10
    deterministic: bool | None = None
    float32_precision: Literal["highest", "high"] | None = None
    allow_tf32: bool | None = None
    exclude_notes: tuple[str, ...] = ()
    allow_notes: tuple[str, ...] = ()
    exclude_engines: tuple[str, ...] = ()
    workspace_limit: int | None = None
    errata: str | os.PathLike[str] | None = None
    fallback: bool = True
    weights: Literal["live", "checked", "frozen"] = "live"
    cuda_graphs: bool = False

    def __post_init__(self) -> None:
        for name in ("tune", "fallback", "cuda_graphs", "deterministic", "allow_tf32"):
            value, optional = getattr(self, name), name in ("deterministic", "allow_tf32")
            if not (isinstance(value, bool) or (optional and value is None)):
                raise ArgumentTypeError(f"Policy: {name} must be {'None, ' * optional}True or False, not {value!r}")
        for name in ("exclude_notes", "allow_notes", "exclude_engines"):
            object.__setattr__(self, name, _names(name, getattr(self, name)))
        object.__setattr__(self, "benchmark_limit", _count("benchmark_limit", self.benchmark_limit))
        if self.workspace_limit is not None:
            object.__setattr__(self, "workspace_limit", _count("workspace_limit", self.workspace_limit))
        if not isinstance(self.errata, str | os.PathLike | None):
            raise ArgumentTypeError(f"Policy: errata must be the path of a JSON file, not {self.errata!r}")
        if self.weights not in WEIGHTS:
            error = ArgumentError if isinstance(self.weights, str) else ArgumentTypeError
            raise error(f"Policy: weights must be 'live', 'checked' or 'frozen', not {self.weights!r}")
        if (precision := self.float32_precision) is not None and not (
            isinstance(precision, str) and precision in PRECISIONS
        ):
            error = ArgumentError if isinstance(precision, str) else ArgumentTypeError
            raise error(f"Policy: float32_precision must be None, 'highest' or 'high', not {precision!r}")
        warn_of_misspellings("Policy", "note", self.exclude_notes + self.allow_notes, NOTES)

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> "Policy":
        known = [field.name for field in dataclasses.fields(cls)]
        if unknown := [name for name in options if name not in known]:
            raise ArgumentError(f"unknown option {unknown[0]!r}; the options are {', '.join(known)}")
        return cls(**options)

    def as_options(self) -> dict[str, Any]:
        """The fields that differ from their defaults."""
        return {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if getattr(self, f.name) != f.default}


_current = contextvars.ContextVar("stridewise_policy", default=Policy())  # noqa: B039 (a Policy is immutable)


def current() -> Policy:
    return _current.get()


@contextlib.contextmanager
def use(policy: Policy) -> Iterator[Policy]:
    """Apply a policy to `stridewise.functional` in this thread."""
    if not isinstance(policy, Policy):
        raise ArgumentTypeError(f"use: expected a Policy, but got {type(policy).__name__}")
    token = _current.set(policy)
    try:
        yield policy
    finally:
        _current.reset(token)

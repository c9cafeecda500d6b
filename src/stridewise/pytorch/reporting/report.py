"""What `explain` returns."""

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any

FORMAT_VERSION = 1
_INEXACT = frozenset({"scaled_int16", "tf32"})


@dataclass
class StepReport:
    ops: list[str]
    engine: str
    milliseconds: float
    problem: str = ""
    knobs: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    source: str = ""
    declined: dict[str, str] = field(default_factory=dict)
    reason: str = ""  # why it runs on ATen, if no engine was asked
    captured: bool = True
    flops: int = 0  # of the plain algorithm, so Winograd can exceed the machine's peak
    bytes: int = 0  # each input and output once
    stage: str = "inference"  # or, in a training step, "forward" or "backward"

    @property
    def gflops(self) -> float:
        return self.flops / 1e6 / self.milliseconds if self.milliseconds else 0.0

    @property
    def gbytes(self) -> float:
        return self.bytes / 1e6 / self.milliseconds if self.milliseconds else 0.0


@dataclass
class Report:
    steps: list[StepReport] = field(default_factory=list)
    regions: int = 0
    arena_bytes: int = 0
    warnings: list[str] = field(default_factory=list)
    peak_gflops: float | None = None
    peak_gbytes: float | None = None
    open_sizes: dict[str, int] = field(default_factory=dict)  # their values in this call

    @property
    def milliseconds(self) -> float:
        return sum(step.milliseconds for step in self.steps)

    @property
    def native_share(self) -> float:
        """The share of the time spent in engines other than ATen."""
        return sum(step.milliseconds for step in self.steps if step.engine != "aten") / (self.milliseconds or 1)

    def to_json(self) -> str:
        summary = {"version": FORMAT_VERSION, "milliseconds": self.milliseconds, "native_share": self.native_share}
        return json.dumps(summary | dataclasses.asdict(self), indent=2)

    def _row(self, step: StepReport) -> str:
        def rate(value: float, peak: float | None) -> str:
            return " " * 12 if not value else f"{value:6.1f} {value / peak:5.0%}" if peak else f"{value:6.1f}      "

        share = step.milliseconds / (self.milliseconds or 1)
        rates = f"{rate(step.gflops, self.peak_gflops)} {rate(step.gbytes, self.peak_gbytes)}"
        what = f"{step.engine:<14} {' + '.join(step.ops)}  {step.problem}"
        return f"{step.milliseconds:8.3f} {share:6.1%} {rates}  {what}".rstrip()

    def __str__(self) -> str:
        lines = [f"{'ms':>8} {'share':>6} {'GFLOP/s':>12} {'GB/s':>12}  {'engine':<14} operators"]
        reasons: dict[str, list[int]] = {}
        for number, step in enumerate(self.steps, 1):
            lines.append(self._row(step))
            if step.reason:
                reasons.setdefault(f"ATen runs {step.ops[0]}: {step.reason}", []).append(number)
            if not _INEXACT.isdisjoint(step.notes):
                reasons.setdefault('float32 is multiplied at "high" precision, as exactly as in TF32', []).append(
                    number
                )
            for name, reason in step.declined.items():
                reasons.setdefault(f"{name} declined: {reason}", []).append(number)
        lines = [f"{number or '':>4} {line}" for number, line in enumerate(lines)]
        for stage in ("backward", "forward"):  # the later heading first, so that positions hold
            if steps := {number: step for number, step in enumerate(self.steps, 1) if step.stage == stage}:
                lines.insert(min(steps), f"The {stage} pass: {sum(s.milliseconds for s in steps.values()):.2f} ms")
        lines.append(
            f"\n{len(self.steps)} steps in {self.regions} region(s): {self.milliseconds:.2f} ms, "
            f"{self.native_share:.0%} of it outside ATen; arena {self.arena_bytes / 2**20:.1f} MiB"
        )
        if self.open_sizes:
            lines.append(f"Open sizes in this call: {', '.join(f'{n}={size}' for n, size in self.open_sizes.items())}")
        if self.peak_gflops and self.peak_gbytes:
            lines.append(
                f"Percentages are of this machine's measured peaks: {self.peak_gflops:.0f} GFLOP/s, "
                f"and {self.peak_gbytes:.0f} GB/s from memory. Winograd and the caches can exceed them"
            )
        for reason, numbers in reasons.items():
            lines.append(f"{reason} (step {', '.join(map(str, numbers[:8]))}{', ...' * (len(numbers) > 8)})")
        return "\n".join([*lines, *(f"Warning: {warning}" for warning in self.warnings)])

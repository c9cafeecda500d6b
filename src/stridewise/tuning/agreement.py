"""Decides whether a candidate's outputs agree with the reference."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

from stridewise.engines import Problem, aten
from stridewise.engines.aten.reference import anchor_inputs, fused_results
from stridewise.ir.ops import Fused
from stridewise.planning.switches import of_cpu

# For one element, relative to its size plus the tensor's RMS. The worst of millions must pass, Winograd's too.
_SLACK = {torch.float64: 1e-10, torch.float32: 2e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_SLACK_OF_NOTE = {"tf32": 4e-3, "scaled_int16": 4e-3, "down_convert_inputs": 3e-2, "reduced_precision_reduction": 3e-2}
_RMS_SHARE = 0.15  # of the slack: what the error of a whole tensor may be


class Band(NamedTuple):
    """The values that an output may take. An epilogue with jumps, such as rounding, makes it wide in places."""

    low: torch.Tensor
    high: torch.Tensor
    exact: torch.Tensor
    unsure: torch.Tensor | None  # where a result is finite or not according to the rounding

    def complaint(self, found: torch.Tensor) -> str | None:
        found = found.to(self.exact.dtype)
        right = (found >= self.low) & (found <= self.high)
        if right.all():
            return None
        right |= (found == self.exact) | (found.isnan() & self.exact.isnan())
        if self.unsure is not None:
            right |= self.unsure
        if right.all():
            return None
        first = tuple((~right).nonzero()[0].tolist())
        return (
            f"{right.numel() - int(right.sum())} of {right.numel()} values are wrong: at {list(first)} it gives "
            f"{found[first].item():.7g}, and the reference {self.exact[first].item():.7g}"
        )


def _widened(x: torch.Tensor) -> torch.Tensor:
    """ATen rounds more often than our kernels do in half types, and in float32 on a GPU or if a switch lets it."""
    if x.dtype in (torch.float16, torch.bfloat16):
        return x.float()
    return x.double() if x.dtype is torch.float32 and (not x.is_cpu or any(of_cpu())) else x


def _finite(x: torch.Tensor) -> torch.Tensor:
    return x.nan_to_num(0, 0, 0)


def _rms(x: torch.Tensor) -> float:
    return torch.linalg.vector_norm(_finite(x), dtype=torch.float64).item() / math.sqrt(x.numel())


def _margin(x: torch.Tensor, slack: float) -> torch.Tensor:
    return _finite(x).abs_().add_(_rms(x)).mul_(slack)


class Reference:
    """ATen's answer to a problem on given inputs."""

    def __init__(self, problem: Problem, inputs: Sequence[torch.Tensor], dtypes: Sequence[torch.dtype]) -> None:
        self._problem, self._dtypes = problem, dtypes
        self._inputs = list(map(_widened, inputs))
        operands = anchor_inputs(problem.op, self._inputs) if isinstance(problem.op, Fused) else self._inputs
        self._anchor = aten.reference(problem.anchor, *map(_widened, operands))
        self._slack = _SLACK.get(inputs[0].dtype, _SLACK[torch.float32])
        self._bands: dict[float, list[Band]] = {}
        self._banded(self._slack)

    def _results(self, first: torch.Tensor) -> Sequence[torch.Tensor]:
        op = self._problem.op
        if not isinstance(op, Fused):
            return [first, *self._anchor[1:]]
        return fused_results(op, first, self._anchor[1:], self._inputs)

    def _banded(self, slack: float) -> list[Band]:
        """Each output for the anchor's result as it is, a little lower and a little higher."""
        if slack not in self._bands:
            first, variants = self._anchor[0], []
            if isinstance(self._problem.op, Fused) and first.is_floating_point():
                margin = _margin(first, slack)
                variants = [self._results(first - margin), self._results(first + margin)]
            outputs = zip(self._dtypes, self._results(first), *variants, strict=True)
            self._bands[slack] = [_band(max(slack, _SLACK.get(dtype, 0)), *values) for dtype, *values in outputs]
        return self._bands[slack]

    def complaint(self, outputs: Sequence[torch.Tensor], notes: Collection[str]) -> str | None:
        """What is wrong with a candidate's outputs, if anything."""
        slack = max([self._slack, *(_SLACK_OF_NOTE.get(note, 0) for note in notes)])
        for band, found in zip(self._banded(slack), outputs, strict=True):
            if complaint := band.complaint(found):
                return complaint
        if not isinstance(self._problem.op, Fused) and outputs[0].is_floating_point() and self._problem.flops:
            exact = self._anchor[0]
            error = _rms(outputs[0] - exact) / (_rms(exact) or 1)
            if error > _RMS_SHARE * max(slack, _SLACK[outputs[0].dtype]) and exact.numel() >= 64:
                return f"its relative error is {error:.1e}"
        return None


def _band(slack: float, exact: torch.Tensor, *variants: torch.Tensor) -> Band:
    low = high = exact = _widened(exact)
    unsure = None
    for variant in map(_widened, variants):
        low, high = torch.minimum(low, variant), torch.maximum(high, variant)
    if exact.is_floating_point():
        if variants:
            finite = [x.isfinite() for x in (exact, *variants)]
            unsure = (finite[0] != finite[1]) | (finite[0] != finite[2])
        margin = _margin(exact, slack)
        low, high = low - margin, high + margin
    return Band(low, high, exact, unsure)

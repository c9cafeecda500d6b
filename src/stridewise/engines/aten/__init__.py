"""ATen as an engine: the fallback, and the reference that other engines are checked against."""

import math
from collections.abc import Sequence

import torch

from stridewise import layout
from stridewise.engines.aten import attention, gradients, indexing, resample  # noqa: F401 (they register their references)
from stridewise.engines.aten.reference import reference
from stridewise.engines.procedure import Call, Host
from stridewise.engines.protocol import API_VERSION, ATEN, Candidate, Problem
from stridewise.engines.registry import register
from stridewise.ir.ops import Linear, Op
from stridewise.ir.ops.base import NEIGHBOURS, WANTED

__all__ = ["reference"]


def _is_one_product(problem: Problem) -> bool:
    """Whether it is a linear layer on a GPU that cuBLAS can write in place. A copy would double its traffic."""
    if problem.device == "cpu" or not isinstance(problem.op, Linear):
        return False
    (y,) = problem.outputs
    return layout.is_contiguous(y.layout) and all(spec.dtype is y.dtype for spec in problem.inputs)


def linear_into(inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], _: torch.Tensor) -> None:
    (x, w, *bias), y = inputs, outputs[0].view(-1, inputs[1].shape[0])
    with torch.no_grad():  # autocast leaves a call with `out` alone
        rows = x.reshape(y.shape[0], w.shape[1])
        if bias:
            torch.addmm(bias[0], rows, w.t(), out=y)
        else:
            torch.mm(rows, w.t(), out=y)


@register
class Aten:
    name = ATEN
    api_version = API_VERSION
    devices = ("cpu", "cuda")
    ops = (Op,)
    takes_zero_point = True
    takes_neighbours = tuple(name for name in NEIGHBOURS if name not in WANTED)

    def offer(self, problem: Problem) -> Sequence[Candidate]:
        def run(*inputs: torch.Tensor) -> Sequence[torch.Tensor]:
            with torch.no_grad(), torch.autocast(problem.device.partition(":")[0], enabled=False):
                return reference(problem.op, *inputs)

        procedure = Host(linear_into) if _is_one_product(problem) else Call(run)
        return [Candidate(lambda: procedure, cost=math.inf, general=True)]

"""The kernel that turns a model's assertion into a status."""

from dataclasses import dataclass
from typing import NamedTuple

from stridewise.codegen import I64, Address, Int, Kernel
from stridewise.engines.procedure import Launch, Native, Operand, Ref, Status
from stridewise.linking.steps import Placed, Step, Task


class CheckArguments(NamedTuple):
    truths: Address
    size: Int
    code: Int
    fault: Address = Ref(Status("assertion"))


@dataclass(frozen=True)
class Check:
    """Stores its code if a truth is false, unless an earlier assertion has failed."""

    def emit(self, k: Kernel) -> None:
        a = k.read(CheckArguments)
        fault = a.fault.cast(I64)
        with k.loop(a.size) as index, k.when((a.truths + index).load().eq(0) & fault.load().eq(0)):
            fault.store(a.code)


def checked(truths: Placed, number: int) -> Task:
    launches = (Launch(Check(), CheckArguments(Ref(Operand(0)), truths.layout.numel, number + 1), 1),)
    return Task(Step(Native(launches, 1), (truths,), (), None), launches)

"""The kernel that turns a model's assertion into a status."""

from dataclasses import dataclass
from typing import NamedTuple

from stridewise.codegen import I64, Address, Int, Kernel
from stridewise.engines.procedure import Launch, Operand, Ref, Status
from stridewise.linking.link import Located, Location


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


def checked(truths: Location, count: int, number: int) -> Located:
    return Located(Launch(Check(), CheckArguments(Ref(Operand(0)), count, number + 1), 1), lambda _: truths)

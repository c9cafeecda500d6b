"""Takes the work on constant weights out of a host step, so that it runs once like any other step on constants."""

from stridewise.engines.staged import Staged
from stridewise.ir.types import DType
from stridewise.layout import contiguous
from stridewise.linking.steps import Placed, Role, Step, Storage


def in_stages(step: Step) -> list[Step]:
    """Steps that do the same. The last one writes the outputs."""
    staged = step.procedure
    if not isinstance(staged, Staged) or step.outputs[0].storage.constant:
        return [step]
    kept = Placed(Storage(Role.KEPT, staged.size), 0, contiguous((staged.size,)), DType.uint8)
    return [
        Step(staged.prepare, tuple(step.inputs[position] for position in staged.reads), (kept,), staged.identity),
        Step(staged.rest, (*step.inputs, kept), step.outputs, step.identity),
    ]

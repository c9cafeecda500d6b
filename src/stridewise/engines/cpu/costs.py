"""A nominal core, to rank candidates by. Only the ratios matter. Its cycle is the time of a whole vector's turn."""

from stridewise.engines.cpu.builder import target_of
from stridewise.engines.protocol import Problem
from stridewise.ir.ops import Conv, ConvDgrad

_CYCLES_PER_SECOND = 3e9
_COLD_BYTES_PER_CYCLE = 5  # for one core, from memory
_COPIED_BYTES_PER_CYCLE = 6
_TRANSPOSED_BYTES_PER_CYCLE = 2


def seconds_of(problem: Problem, cycles: float) -> float:
    return cycles / _CYCLES_PER_SECOND / problem.threads


def _transposed_bytes(problem: Problem) -> int:
    """A kernel with channels in its lanes goes through copies of a planar input and result, and of live weights."""
    if not isinstance(problem.anchor, Conv | ConvDgrad):
        return 0
    planar = [x for x in (problem.inputs[0], problem.outputs[0]) if x.shape[1] > 1 and x.layout.strides[1] != 1]
    live = [w for w in problem.inputs[1:2] if not w.constant]
    return sum(x.layout.numel * x.dtype.size for x in planar + live)


def seconds(problem: Problem, cycles: float, weight_bytes: float, copied_bytes: float = 0) -> float:
    """Arithmetic overlaps with the streaming of packed weights, though never wholly; copies add to both."""
    stream = weight_bytes / (_COLD_BYTES_PER_CYCLE * target_of(problem).vector_passes)
    if not problem.inputs[1].constant:
        copied_bytes += 2 * weight_bytes
    total = max(cycles, stream) + 0.25 * min(cycles, stream) + copied_bytes / _COPIED_BYTES_PER_CYCLE
    return seconds_of(problem, total + _transposed_bytes(problem) / _TRANSPOSED_BYTES_PER_CYCLE)

"""One row times a matrix of weights, as in a classifier or a squeeze-and-excitation: all its time is their streaming.

Several streams draw more from memory than one does. And after a ReLU half of the inputs are zero, whose weights need
not be read at all if they are all finite.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stridewise.codegen import F32, F64, I64, Address, Index, Int, Kernel, Pointer, Type, Value
from stridewise.engines.arrays import ceil_div
from stridewise.engines.cpu import costs
from stridewise.engines.cpu.builder import Builder, CpuEngine, candidate
from stridewise.engines.cpu.conv.border import scanned
from stridewise.engines.cpu.elementwise.epilogue import Epilogue, Matrices, bind_epilogue
from stridewise.engines.cpu.loops import fitting_lanes
from stridewise.engines.cpu.product import packing
from stridewise.engines.cpu.product.form import form_of, operands
from stridewise.engines.cpu.product.long_sums import most_terms
from stridewise.engines.protocol import Candidate, Declined, Problem
from stridewise.engines.registry import register
from stridewise.ir.ops import Conv, Linear
from stridewise.ir.types import DType

_STREAMS = 8
_LINE, _MOST_COLUMNS = 16, 512  # floats. The longer a row of a panel, the less is prefetched of one that is skipped
_LEAST_WEIGHTS = 1 << 13
_STREAMED_SHARE = 0.8  # of the time that one stream takes


class MatVecArguments(NamedTuple):
    x: Address
    x_stride: Int
    panels: Address
    found: Address  # by `border.Scan`
    scans: Int
    depth: Int
    width: Int
    columns: Int
    epilogue: Matrices


@dataclass(frozen=True)
class MatVec:
    """An item is one panel. Scratch holds its sums, of type `total`, and then the list of the inputs that count."""

    total: Type
    lanes: int  # for the epilogue
    epilogue: Epilogue

    def emit(self, k: Kernel) -> None:
        a = k.read(MatVecArguments)
        lanes, sums = k.target.lanes(F32), k.scratch(self.total)
        listed, panel = (sums + a.width).cast(I64), a.panels.cast(F32) + k.item * a.depth * a.width
        count, first = self._list(k, a, listed), k.item * a.width
        columns, run = k.min(a.width, a.columns - first), count // _STREAMS

        def add(places: Sequence[Index]) -> None:
            inputs = [(listed + place).load() for place in places]
            values = [(a.x.cast(F32) + c * a.x_stride).broadcast(lanes) for c in inputs]
            rows = [panel + c * a.width for c in inputs]
            with k.loop(0, columns, lanes) as v:
                part = values[0] * (rows[0] + v).load(lanes)
                for value, row in zip(values[1:], rows[1:], strict=True):
                    part = k.fma(value, (row + v).load(lanes), part)
                (sums + v).store((sums + v).load(lanes) + part.to(self.total))

        with k.loop(0, columns, lanes) as v:
            (sums + v).store(k.constant(0, self.total, lanes))
        with k.loop(run) as step:
            add([step + stream * run for stream in range(_STREAMS)])
        with k.loop(run * _STREAMS, count) as place:
            add([place])
        with k.loop(0, columns, self.lanes) as start:
            v = k.min(start, columns - self.lanes)
            result = (sums + v).load(self.lanes).to(self.epilogue.compute)
            self.epilogue.at(k, a.epilogue, first + v, self.lanes)(result, 0)

    def _list(self, k: Kernel, a: MatVecArguments, listed: Pointer) -> Value:
        """Zero times a weight that is not finite is NaN, so then every input counts."""
        found, count = k.var(k.constant(0, F64)), k.var(0)
        with k.loop(a.scans) as scan:
            found.value += (a.found.cast(F64) + scan).load()
        with k.loop(a.depth) as c:
            (listed + count.value).store(c)
            count.value += (a.x.cast(F32) + c * a.x_stride).load().ne(found.value.to(F32)).to(I64)
        return count.value


def add_matvec(b: Builder) -> None:
    form = form_of(b.problem)
    x, w, bias = operands(b, form)
    parts = ceil_div(form.outputs, _MOST_COLUMNS * b.threads) * b.threads
    width = ceil_div(form.outputs, parts * _LINE) * _LINE
    panels = packing.panels(b, w, width, DType.float32)
    found, (epilogue, matrices) = scanned(b, panels, DType.float32), bind_epilogue(b, form.channel, bias)
    total = F32 if form.inputs <= _STREAMS * most_terms(DType.float32) else F64
    arguments = MatVecArguments(
        x.ref, x.strides[1], panels.ref, found.ref, found.shape[0], form.inputs, width, form.outputs, matrices
    )
    kernel = MatVec(total, fitting_lanes(form.outputs % width or width, b.target.lanes(F32)), epilogue)
    b.launch(kernel, arguments, ceil_div(form.outputs, width), width * total.size + form.inputs * I64.size)


@register
class MatVecEngine(CpuEngine):
    name = "cpu.matvec"
    ops = (Conv, Linear)

    def offer(self, problem: Problem) -> Sequence[Candidate]:
        form, (x, w) = form_of(problem), problem.inputs[:2]
        (sweeps,), size = form.parts, form.inputs * form.outputs
        if (
            problem.dynamic
            or form.rows(sweeps) > 1
            or form.groups > 1
            or any(s.taps > 1 or s.is_padded for s in sweeps)
        ):
            raise Declined("it takes a single row, whose number is not open, with one tap and no groups")
        if x.dtype is not DType.float32 or x.constant or not w.constant or size < _LEAST_WEIGHTS:
            raise Declined(f"it needs at least {_LEAST_WEIGHTS} constant weights, in float32")
        cost = costs.seconds(problem, 0, size * F32.size * _STREAMED_SHARE)
        return [candidate(problem, add_matvec, cost=cost, one_shape=True)]

"""Average, maximum and adaptive pooling in any number of dimensions."""

import math

import numpy as np

from stridewise.codegen import F32, F64, I32, I64, Fixed
from stridewise.engines.arrays import Array, ceil_div
from stridewise.engines.cpu.builder import ITEM_ELEMENTS, Builder, CpuEngine, check_result_fits, even_block
from stridewise.engines.cpu.elementwise.epilogue import Epilogue, Rows
from stridewise.engines.cpu.elementwise.line_epilogue import bind_lines, written_lines
from stridewise.engines.cpu.elementwise.pointwise import add_map
from stridewise.engines.cpu.elementwise.reduce import add_reduce
from stridewise.engines.cpu.loops import fixed_among
from stridewise.engines.cpu.pool.by_plane import SIDE, PlaneArguments, PlanePool
from stridewise.engines.cpu.pool.by_row import AdaptiveWindows, RowArguments, RowPool
from stridewise.engines.cpu.pool.by_window import CACHE_LINE, DirectPool, Lines
from stridewise.engines.cpu.pool.combine import Combine, Results
from stridewise.engines.cpu.pool.windows import Slide, slides_of
from stridewise.engines.procedure import Ref, Table
from stridewise.engines.registry import register
from stridewise.engines.taps import adaptive_windows
from stridewise.ir.ops import Adaptive, AvgPool, MaxPool, Pointwise, Pool
from stridewise.layout import contiguous, is_contiguous
from stridewise.layout.symbolic import Size, is_open, known, maximum, minimum, space_of, typical
from stridewise.native.arena import aligned

_CHAIN = 256  # the most terms that one float32 accumulator takes; longer sums are made in float64
_PREFETCH_BYTES = 1024
_SCRATCH_ELEMENTS = 4096  # of combined rows, which should stay in L1 between the two passes


def _power_of_two(limit: Size) -> int:
    """The largest up to the typical `limit`, and at least one."""
    return 1 << max(typical(limit), 1).bit_length() - 1


def _lay_out(start: int, combine: Combine, elements: int) -> tuple[tuple[int, ...], int]:
    """Place a buffer for each part of a state in scratch, after `start` bytes. Gives their words, and its size."""
    buffers = []
    for element in combine.types:
        buffers.append(aligned(start) // I64.size)
        start = aligned(start) + elements * element.size
    return tuple(buffers), start


class _Plan:
    """Chooses a kernel by the input's layout and the windows' shape, and cuts the work into items.

    Open sizes get the kernel that suits the typical ones. Where that cannot run, they go by single windows.
    """

    def __init__(self, b: Builder, op: Pool, x: Array) -> None:
        self.b, self.op, self.x = b, op, x
        self.slides = slides_of(op, x.shape[2:], x.strides[2:])
        self.planar = is_open(x.shape[1]) or x.shape[1] == 1 or not known(x.strides[1] == 1)
        self.planes, self.channels = (x.shape[1], 1) if self.planar else (1, x.shape[1])
        self.last = self.slides[-1]
        self.lines = x.shape[0] * self.planes * math.prod(slide.outputs for slide in self.slides[:-1])
        self.height = math.prod(minimum(slide.taps, slide.extent) for slide in self.slides[:-1])  # rows in a window
        self.indices = b.outputs[-1] if isinstance(op, MaxPool) and op.indices else None
        self.how = "max" if isinstance(op, MaxPool) else "sum"
        self.computed = x.type.computed if x.type.is_float or self.how == "max" else F32
        self.vector = b.target.lanes(x.type if x.type.is_float else F32)
        self.vectors = 2 if self.indices else 4  # that a state may take, and leave registers to work in

    def add_launches(self) -> None:
        last, channels = self.last, self.channels
        few = typical(self.lines) < 4 * self.b.threads and typical(self.x.layout.numel) > 8 * ITEM_ELEMENTS
        is_wide = typical(minimum(last.taps, last.extent)) >= self._wide_window()
        if few and self.indices is None and all(slide.is_whole for slide in self.slides):
            self._add_reduction()
        elif channels >= self.vector or (channels > 1 and not known(last.step == channels)):
            self._add_direct(along=False)
        elif self.planar and known(last.step == 1) and last.dilation == 1 and is_wide:
            self._add_direct(along=True)
        elif self._has_small_planes():
            self._add_planes()
        elif typical(last.reach(2)) * channels > 4 * _SCRATCH_ELEMENTS:
            self._add_direct(along=False)
        else:
            self._add_rows()

    def _wide_window(self) -> int:
        """From this many taps on, folding one vector for each result costs less than the pass through scratch."""
        return self.vector * (2 if typical((self.height, self.last.outputs)) == (1, 1) else 8)

    def _has_small_planes(self) -> bool:
        if space_of((self.x.shape[2:], self.op)):
            return False
        planes, area = math.prod(self.x.shape[:2]), math.prod(self.x.shape[2:])
        short = self.last.outputs < self.vector and self.last.extent <= 2 * self.vector
        small = area >= SIDE and max(area, math.prod(self.b.outputs[0].shape[2:])) <= _SCRATCH_ELEMENTS // 8
        return short and small and is_contiguous(self.x.layout) and bool(planes >= 16 * self.vector)

    def _combine(self, terms: int) -> Combine:
        total = F64 if self.how == "sum" and (typical(terms) > _CHAIN or terms > _CHAIN) else self.computed
        rank = None if self.indices is None else I32 if math.prod(self.x.shape[2:]) < 2**31 else I64
        return Combine(self.how, total, rank)

    def _add_reduction(self) -> None:
        """A few windows that each cover a large image are shared among the threads like any other reduction."""
        b, epilogue = self.b, self.b.problem.epilogue
        total = b.temp(contiguous(b.outputs[0].shape), epilogue.compute)
        divisor = self.op.divisor or math.prod(self.x.shape[2:]) if isinstance(self.op, AvgPool) else None
        add_reduce(b, self.how, Pointwise.copy(self.x.dtype, total.dtype), [self.x], [total], divisor)
        add_map(b, epilogue, [total, *b.inputs[1:]], b.outputs)

    def _results(self, planar: bool, columns: int) -> tuple[Epilogue, Results]:
        """For results seen as a matrix with so many columns."""
        epilogue, matrices = bind_lines(self.b, planar, columns)
        written = self.indices and written_lines(self.b, self.indices, self.planar, columns)
        indices = Rows(written.ref, written.strides[0]) if written else None
        return epilogue, Results(matrices, indices, self.op.divisor if isinstance(self.op, AvgPool) else None)

    def _lines(self, results: Results, line_block: int, column_block: int) -> tuple[Lines, int]:
        """What the kernels that go by lines take, and the number of items."""
        x, blocks = self.x, ceil_div(self.last.outputs, column_block)
        slides, ahead = tuple(slide.arguments(self.op) for slide in self.slides), _PREFETCH_BYTES // x.type.size
        sizes = (self.planes, self.lines, line_block, column_block, blocks)
        lines = Lines(x.ref, x.strides[0], x.strides[1], slides, results, Fixed(self.channels), ahead, *sizes)
        return lines, ceil_div(self.lines, line_block) * blocks

    def _add_planes(self) -> None:
        x, vector = self.x, self.vector
        planes, area = math.prod(x.shape[:2]), math.prod(x.shape[2:])
        results = math.prod(slide.outputs for slide in self.slides)
        lanes = max(min(self.vectors * vector, _power_of_two(2 * _SCRATCH_ELEMENTS // area)), SIDE)
        combine = self._combine(self.height * self.last.taps)
        block = even_block(planes, 4 * ITEM_ELEMENTS // area, lanes)
        epilogue, written = self._results(True, results)
        slides = tuple(slide._replace(step=slide.step * lanes).arguments(self.op) for slide in self.slides)
        buffers, scratch = _lay_out(area * lanes * x.type.computed.size, combine, results * lanes)
        arguments = PlaneArguments(x.ref, slides, written, planes, area, results, block, buffers)
        kernel = PlanePool(x.type, lanes, _power_of_two(min(results, SIDE)), combine, epilogue)
        self.b.launch(kernel, arguments, ceil_div(planes, block), scratch)

    def _add_direct(self, along: bool) -> None:
        last, taps = self.last, minimum(self.last.taps, self.last.extent)
        lanes = min(self.vector * self.vectors, max(_power_of_two(taps // 8), self.vector))
        along = along and bool(last.extent >= lanes)
        combine = self._combine(self.height * ceil_div(taps, lanes if along else 1))
        if not along:
            lanes = self.vector * self.vectors * (2 if combine.types == (self.computed,) else 1)
        windows = 4 * ITEM_ELEMENTS // (self.height * taps * self.channels)
        column_block = even_block(last.outputs, windows)
        epilogue, results = self._results(self.planar, self.channels)
        lines, items = self._lines(results, even_block(self.lines, windows // column_block), column_block)
        if not along and self.channels <= lines.ahead and typical(last.outputs) > 1:  # the next window's tap
            lines = lines._replace(ahead=maximum(lines.ahead, last.stride * last.step))
        kernel = DirectPool(self.x.type, lanes, along, combine, epilogue)
        self.b.launch(kernel, lines, items)

    def _add_rows(self) -> None:
        last, channels, vector = self.last, self.channels, self.vector
        regular = not isinstance(last.window, Adaptive)
        stride = last.stride if regular and not is_open(last.stride) and last.stride <= 4 else None
        in_runs = not stride and last.dilation == 1 and channels == _power_of_two(channels)
        run = _power_of_two(minimum(2 * last.taps - 1, vector // channels)) if in_runs else 1
        runs = ceil_div(last.taps, run)
        room = 2 * self.vectors * vector // ((stride or run) * channels)
        most = min(vector, room, 4 * _SCRATCH_ELEMENTS // (typical(last.stride) * channels))
        pixels = _power_of_two(min(typical(last.outputs), most))
        unit = channels if self.indices else 1
        lanes = unit * _power_of_two(min(typical(last.extent) * channels, self.vectors * vector) // unit)
        if minimum(last.outputs - pixels, last.extent * channels - lanes, 2**31 - 1 - last.extent) < 0:  # as one case
            self._add_direct(along=False)
            return
        combine = self._combine(self.height + runs)

        column_block = even_block(last.outputs, _SCRATCH_ELEMENTS // (last.stride * channels), pixels)
        pitch = last.reach(minimum(column_block, last.outputs)) * channels + 2 * lanes
        rows = minimum(_SCRATCH_ELEMENTS // pitch, 4 * ITEM_ELEMENTS // (pitch * self.height))
        line_block = even_block(self.lines, rows)
        epilogue, results = self._results(self.planar, last.outputs * channels)
        lines, items = self._lines(results, line_block, column_block)
        elements = line_block * pitch + 4 * channels + vector  # the second pass reads past the last row
        buffers, scratch = _lay_out(line_block * combine.total.size, combine, elements)
        adaptive = None if regular or space_of((last.extent, last.outputs)) else _adaptive_tables(self.b, last)
        arguments = RowArguments(lines, pitch, last.reach(), fixed_among(runs, (1, 2)), adaptive, buffers)
        ragged = not regular or not known(last.taps % run == 0)
        consumed = pixels * channels * math.prod(slide.stride for slide in self.slides) * self.x.type.size
        schedule = (channels, lanes, pixels, stride, run, ragged, min(_power_of_two(consumed // CACHE_LINE), 4))
        kernel = RowPool(self.x.type, *schedule, combine, epilogue)
        self.b.launch(kernel, arguments, items, scratch)


def _adaptive_tables(b: Builder, slide: Slide) -> AdaptiveWindows:
    check_result_fits(b)
    tables = adaptive_windows(slide.extent, slide.outputs)
    return AdaptiveWindows(*(Ref(Table(table.astype(np.int32))) for table in tables))


@register
class PoolEngine(CpuEngine):
    name = "cpu.pool"
    ops = (AvgPool, MaxPool)

    def add_launches(self, b: Builder) -> None:
        assert isinstance(b.problem.anchor, Pool)
        _Plan(b, b.problem.anchor, b.inputs[0]).add_launches()

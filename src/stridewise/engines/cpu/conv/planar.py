"""Convolution from planar (NCHW) tensors to planar tensors, with vectors along the pixels.

Nothing is transposed and the weights are read where they lie, so it wins where the other engines' copies would outweigh
the arithmetic: few channels, small filters, depthwise layers, and weights that change between calls.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from stridewise import layout
from stridewise.codegen import Fixed, Target
from stridewise.engines.arrays import TYPES, Array, broadcast_strides, ceil_div
from stridewise.engines.cpu import costs
from stridewise.engines.cpu.builder import Builder, CpuEngine, candidate, even_block, target_of
from stridewise.engines.cpu.conv.border import add_border
from stridewise.engines.cpu.conv.planar_kernel import UNROLL, BandAxis, Places, Planar, PlanarArguments, Planes
from stridewise.engines.cpu.elementwise.epilogue import biased_epilogue
from stridewise.engines.cpu.elementwise.pointwise import add_map, copied
from stridewise.engines.cpu.product.form import Form, Sweep, form_of, tap_count
from stridewise.engines.cpu.product.long_sums import bound_of
from stridewise.engines.procedure import Ref, Table
from stridewise.engines.protocol import Candidate, Declined, Problem
from stridewise.engines.registry import register
from stridewise.ir.ops import Conv, ConvDgrad, Pointwise
from stridewise.ir.types import DType, Shape
from stridewise.layout import Layout

_MAX_STEP = 16  # a row is split into phases by shuffles
_L1_BYTES = 24 << 10  # of it, for the band
_ITEM_CYCLES = 30_000
_WORTH_A_KERNEL = 1 << 20  # FLOP; smaller problems share the kernels of the other engines


def _pixel_stride(source: Layout) -> int | None:
    """The stride of a [batch, channels, *space] layout along its flattened space, if it has one."""
    flat = layout.try_view(source, (*source.shape[:2], math.prod(source.shape[2:])))
    return None if flat is None else flat.strides[2]


def _as_image(shape: Shape) -> Layout:
    """A dense tensor of either format as one image, with a channel for each index of its first dimension."""
    return layout.contiguous((1, shape[0], math.prod(shape[1:])))


def _is_outer_product(problem: Problem) -> bool:
    """A transposed convolution of single pixels is a 1×1 convolution of its weight, with the input for filters."""
    op, x, w = problem.anchor, *problem.inputs[:2]
    assert isinstance(op, ConvDgrad)
    plain = op.groups == 1 and set(op.dilation) == {1} and not any(before for before, _ in op.padding)
    dense = w.layout in [layout.canonical(form(w.shape)) for form in (layout.contiguous, layout.channels_last)]
    return plain and set(x.shape[2:]) == {1} and op.size == w.shape[2:] and dense


def _flat_sweep(space: Shape) -> tuple[Sweep, ...]:
    return (Sweep(math.prod(space), math.prod(space), 1),)


def _planar_form(problem: Problem) -> Form:
    """With one part. A 1×1 convolution of dense images has one spatial dimension."""
    x, w, y = (spec.layout for spec in (*problem.inputs[:2], problem.outputs[0]))
    if problem.dynamic:
        raise Declined("it needs fixed sizes")
    if problem.inputs[0].dtype not in (DType.float32, DType.float64):
        raise Declined("it needs float32 or float64")
    if isinstance(problem.anchor, ConvDgrad):
        if not _is_outer_product(problem):
            raise Declined("it takes a transposed convolution only of single pixels")
        return Form(1, 1, x.shape[1], x.shape[0], [_flat_sweep(w.shape[1:])], 1, (math.prod(w.shape[1:]),))
    if x.strides[-1] != 1 or x.shape[-1] == 1 or any(_pixel_stride(spec.layout) != 1 for spec in problem.outputs):
        raise Declined("it needs a planar input and result")
    form = form_of(problem)
    (sweeps,) = form.parts
    if x.shape[2:] == y.shape[2:] and all(s.taps == s.step == 1 and not s.origin for s in sweeps) and _pixel_stride(x):
        sweeps = _flat_sweep(x.shape[2:])
    if sweeps[-1].step > _MAX_STEP or sweeps[-1].extent + sum(sweeps[-1].margins) >= 2**30:
        raise Declined(f"it needs a stride of at most {_MAX_STEP}, and rows shorter than 2**30")
    return form._replace(parts=[sweeps])


class Band(NamedTuple):
    """The outputs that one unit of work makes, along each dimension; and how their input lies in scratch."""

    sweeps: Sequence[Sweep]
    sizes: Shape
    lanes: int

    @property
    def spacings(self) -> list[int]:
        """Between the input rows that are read, in each dimension but the last."""
        return [sweep.step if sweep.taps == 1 else math.gcd(sweep.step, sweep.gap) for sweep in self.sweeps[:-1]]

    @property
    def phases(self) -> tuple[int, ...]:
        last = self.sweeps[-1]
        return tuple(sorted({tap * last.gap % last.step for tap in range(min(last.taps, last.step))}))

    @property
    def staged(self) -> Shape:
        """The shape of one channel in scratch."""
        reach = [(size - 1) * s.step + (s.taps - 1) * s.gap for size, s in zip(self.sizes, self.sweeps, strict=True)]
        rows = [distance // spacing + 1 for distance, spacing in zip(reach, self.spacings, strict=False)]
        return (*rows, len(self.phases), ceil_div(reach[-1] // self.sweeps[-1].step + 1, self.lanes) * self.lanes)

    @property
    def vectors(self) -> int:
        return math.prod(self.sizes[:-1]) * ceil_div(self.sizes[-1], self.lanes)

    @property
    def counts(self) -> list[int]:
        return [ceil_div(sweep.outputs, size) for sweep, size in zip(self.sweeps, self.sizes, strict=True)]


class Schedule(NamedTuple):
    cycles: float  # in all
    band: Band
    run: int  # output channels in a unit
    units: int


@functools.lru_cache(maxsize=64)
def _bands(sweeps: tuple[Sweep, ...], lanes: int, vectors: int) -> list[Band]:
    """Pieces of one row, and then whole rows, in sizes that double."""
    *outer, last = (sweep.outputs for sweep in sweeps)
    tile = lanes * vectors
    widths = [min(even_block(last, tile << shift, tile), last) for shift in range(8)]
    heights = [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64] if outer else []
    sizes = [(*[1] * len(outer), width) for width in widths]
    sizes += [(*[1] * (len(outer) - 1), even_block(outer[-1], height), widths[-1]) for height in heights]
    return [Band(sweeps, size, lanes) for size in dict.fromkeys(sizes)]


def _schedule(form: Form, target: Target, size: int, threads: int, rows: int, vectors: int) -> Schedule:
    """The band with the least estimated time. Small ones stay in L1; large ones copy less twice and run longer."""
    (sweeps,), found = form.parts, []
    depth, tiles = form.inputs * tap_count(sweeps), ceil_div(form.outputs, rows)
    loads = rows + vectors * (1.4 if sweeps[-1].taps > sweeps[-1].step else 1)  # a shifted load may span two lines
    per_tap = max(rows * vectors, loads, 8.5) / 2 + 0.3
    for band in _bands(sweeps, target.vector_bytes // size, vectors):
        staged, bands = band.staged, form.batch * form.groups * math.prod(band.counts)
        held = form.inputs * math.prod(staged) * size
        spill = 1.0 if held <= _L1_BYTES else 1.05 if held <= target.l2_bytes * 2 // 3 else 1.6
        per_vector = 3 if target.machine.is_x86 else 12  # elsewhere a masked load goes lane by lane
        row_cycles = 12 + per_vector * sweeps[-1].step * staged[-1] / band.lanes
        copying = 100 + form.inputs * (40 + math.prod(staged[:-2]) * row_cycles)
        per_tile = ceil_div(band.vectors, vectors) * (depth * per_tap * spill + 2 * rows * vectors + 10)
        per_tile += rows * (15 + depth * size / 16)  # a new stream of results, and the filter from L2 or beyond
        run = ceil_div(tiles, ceil_div(2 * threads, bands))
        units = bands * ceil_div(tiles, run)
        found.append(Schedule(ceil_div(units, threads) * threads * (copying + run * per_tile), band, run * rows, units))
    return min(found, key=lambda schedule: schedule.cycles)


def _grid(terms: Sequence[np.ndarray]) -> np.ndarray:
    """Every sum of one term from each array, in row-major order."""
    return functools.reduce(np.add.outer, terms).ravel().astype(np.int64)


def _tables(band: Band, inputs: int, plane: int, y_strides: Shape, vectors: int) -> Places:
    *outer, last = band.sweeps
    *steps, phase_step, _ = layout.contiguous(band.staged).strides
    axes = list(zip(outer, band.sizes, band.spacings, steps, strict=False))
    shift, phase = np.divmod(np.arange(last.taps) * last.gap, last.step)
    taps = [np.arange(s.taps) * s.gap // spacing * step for s, _, spacing, step in axes]
    columns = np.arange(0, band.sizes[-1], band.lanes).clip(0, max(band.sizes[-1] - band.lanes, 0))
    sources = _grid([*(np.arange(size) * s.step // spacing * step for s, size, spacing, step in axes), columns])
    targets = _grid([*(np.arange(n) * stride for n, stride in zip(band.sizes[:-1], y_strides, strict=False)), columns])
    sources, targets = (np.pad(table, (0, -len(table) % vectors), "edge") for table in (sources, targets))
    offsets = _grid([np.arange(inputs) * plane, *taps, np.searchsorted(band.phases, phase) * phase_step + shift])
    return Places(Ref(Table(sources)), Ref(Table(targets)), Ref(Table(offsets)), len(sources))


def _epilogue_arguments(b: Builder, operands: Sequence[Array], outputs: Sequence[Array]) -> Iterator[Planes]:
    shape = outputs[0].shape
    for index, array in enumerate((*operands, *outputs)):
        spread = array._replace(layout=Layout(shape, broadcast_strides(array, shape)))
        if _pixel_stride(spread.layout) not in (0, 1):
            spread = copied(b, spread._replace(constant=False), layout.contiguous(shape))
        pixel = Fixed(int(any(spread.strides[2:]) or index >= len(operands)))
        yield Planes(spread.ref, spread.strides[0], spread.strides[1], pixel)


def _operands(b: Builder) -> tuple[Array, Array, Pointwise, list[Array], list[Array]]:
    """x, the filters, and the epilogue with its operands and its outputs."""
    x, w, *bias = b.inputs[: b.problem.arity]
    op, operands, outputs = biased_epilogue(b, 1, bias[0] if bias else None)
    if isinstance(b.problem.anchor, Conv):
        return x, w, op, operands, outputs
    same_format = layout.contiguous if layout.is_contiguous(w.layout) else layout.channels_last
    raw = b.temp(same_format(outputs[0].shape), x.dtype)
    b.defer(lambda: add_map(b, op, [raw, *operands], outputs))
    image, result = (array._replace(layout=_as_image(array.shape)) for array in (w, raw))
    return image, x, Pointwise.copy(x.dtype), [], [result]


def add_planar(b: Builder, rows: int, vectors: int) -> None:
    form = _planar_form(b.problem)
    x, w, op, operands, outputs = _operands(b)
    w = w if layout.is_contiguous(w.layout) else copied(b, w, layout.contiguous(w.shape))
    if isinstance(b.problem.anchor, Conv):
        add_border(b, 0, w, w.dtype)
    cycles, band, run, units = _schedule(form, b.target, x.dtype.size, b.threads, rows, vectors)
    sweeps, staged, line = band.sweeps, band.staged, 64 // x.dtype.size
    plane = (ceil_div(math.prod(staged), line) | 1) * line  # an odd number of cache lines, so that planes share no sets
    y_strides = layout.contiguous([sweep.outputs for sweep in sweeps]).strides
    depth, block = form.inputs * tap_count(sweeps), even_block(units, int(_ITEM_CYCLES * units / cycles))
    steps, axes = x.strides[-len(sweeps) :], []
    for d, s in enumerate(sweeps):
        outer = (staged[d], band.spacings[d], steps[d]) if d < len(sweeps) - 1 else ()
        axes.append(
            BandAxis(s.outputs, s.extent, s.origin, s.step, band.sizes[d], band.counts[d], y_strides[d], *outer)
        )
    moves = [
        n * s.step * step for n, s, step, count in zip(band.sizes, sweeps, steps, band.counts, strict=True) if count > 1
    ]
    arguments = PlanarArguments(
        *(x.ref, x.strides[0], x.strides[1], w.ref, form.inputs, form.groups, form.outputs),
        *(run, ceil_div(form.outputs, run), depth, Fixed(depth % UNROLL), plane, staged[-1]),
        axes=tuple(axes),
        places=_tables(band, form.inputs, plane, y_strides, vectors),
        arrays=tuple(_epilogue_arguments(b, operands, outputs)),
        ahead=moves[-1] if moves else form.inputs * x.strides[1],
        units=units,
        block=block,
    )
    types = tuple(array.type for array in (*operands, *outputs))
    shape = (min(band.sizes[-1], band.lanes), len(sweeps), sweeps[-1].step, band.phases)
    kernel = Planar(TYPES[x.dtype], rows, vectors, *shape, types, op.formula, bound_of(depth, x.dtype))
    b.launch(kernel, arguments, ceil_div(units, block), (form.inputs * plane + band.lanes) * x.dtype.size)


@register
class PlanarEngine(CpuEngine):
    name = "cpu.planar"
    ops = (Conv, ConvDgrad)

    def offer(self, problem: Problem) -> Sequence[Candidate]:
        form, target, size = _planar_form(problem), target_of(problem), problem.inputs[0].dtype.size
        if problem.flops < _WORTH_A_KERNEL:
            raise Declined("the convolution is too small to be worth a kernel of its own")
        found = []
        for rows in dict.fromkeys(min(rows, form.outputs) for rows in (4, 6)):
            vectors = min((target.registers - 1) // (rows + 1), 7)
            cycles = _schedule(form, target, size, problem.threads, rows, vectors).cycles
            knobs = {"rows": rows, "vectors": vectors}
            found.append(candidate(problem, add_planar, knobs, cost=costs.seconds_of(problem, cycles)))
        return found

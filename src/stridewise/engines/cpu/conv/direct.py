"""Direct convolution, 1×1 convolution and the linear layer, as one matrix product over rows of pixels.

Pixels are read where they lie if their channels are adjacent and the micro-kernel multiplies their dtype.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from stridewise import layout
from stridewise.codegen import I64, Fixed, Target, Type
from stridewise.engines.arrays import Array, ceil_div
from stridewise.engines.cpu import costs, loops
from stridewise.engines.cpu.builder import Builder, CpuEngine, candidate, even_block, rounded_root, target_of
from stridewise.engines.cpu.conv.border import add_border
from stridewise.engines.cpu.conv.direct_kernel import MOST_TILES, Blocking, Direct, DirectArguments, Slabs
from stridewise.engines.cpu.elementwise.channel_sums import add_totals, summing_of
from stridewise.engines.cpu.elementwise.epilogue import bind_epilogue, matrix_layout, matrix_strides, with_fixed_strides
from stridewise.engines.cpu.elementwise.pointwise import add_map, copied
from stridewise.engines.cpu.product import packing, saturation, staging
from stridewise.engines.cpu.product.form import (
    PRODUCTS,
    Form,
    Sweep,
    Walk,
    channels_second,
    form_of,
    operands,
    tap_count,
    taps_of,
    walk_of,
    zero_point,
)
from stridewise.engines.cpu.product.long_sums import most_terms, total_type
from stridewise.engines.cpu.product.microkernel import PAIRS_DEFAULT, Arithmetic, Lookahead, tile_cycles
from stridewise.engines.cpu.product.staging import Stage, Staging
from stridewise.engines.procedure import Ref
from stridewise.engines.protocol import Candidate, Declined, Problem
from stridewise.engines.registry import register
from stridewise.ir.ops import Conv, Linear, Slice
from stridewise.ir.types import DType
from stridewise.layout.symbolic import known, maximum, minimum, same, select, typical

_ITEM_CYCLES = 30_000
# For AVX-512, whose usual panels leave much over of 48, 80, 96 or 160 columns, and whose usual narrow tiles are tall.
_ODD_TILES = ((8, 3), (7, 3), (5, 5), (8, 2), (7, 2))
_MOST_POINTERS, _SPILT = 8, 1.4  # to a tile's pixels, that stay in registers; and how much slower it is with more
_LEAST_TILES = 8  # that use a slab of weights, once it has been brought to L1
_L1_BYTES = 32 << 10
_WORTH_SPECIALISING = 1 << 20  # FLOP; smaller problems share kernels that take their strides at run time


def _arithmetic(problem: Problem, pairs: bool, mend: bool = False) -> Arithmetic:
    narrow = isinstance(problem.anchor, Conv | Linear) and problem.anchor.narrow
    return Arithmetic.of(problem.inputs[0].dtype, target_of(problem), pairs, narrow or mend)


def _may_mend(problem: Problem, form: Form) -> bool:
    """Whether 8-bit pixels that would be widened can be multiplied as bytes, with few sums to mend."""
    op, is_deep = problem.anchor, form.inputs >= saturation.LEAST_CHANNELS and form.inputs % 4 == 0
    gains = _arithmetic(problem, False, mend=True) != _arithmetic(problem, False)
    return isinstance(op, Conv | Linear) and op.low_zero and is_deep and gains


def _waits_for_weights(target: Target, rows: int, threads: int) -> bool:
    """Whether a thread's share of the rows would use a weight for less time than it takes to come from memory."""
    return rows * target.vector_passes < threads * target.vector_bytes // 2


def blocking_of(
    b: Builder, count: int, rows: int, panels: int, row_bytes: int, panel_bytes: int, tile_time: float, staged: bool
) -> tuple[Blocking, int]:
    """The blocks, and the number of items.

    A block of rows stays in L2 while panels stream past it; if all panels fit there too, a strip stays in L1.
    """
    threads, l2 = b.threads, b.target.l2_bytes
    weights, pixels = panels * panel_bytes, maximum(count * row_bytes, 1)
    # Threads that split the columns each read every pixel, and those that split the rows each read every weight.
    # A pixel counts four times: it comes from another core's cache, where a weight is prefetched in time.
    urgency = 4 if _waits_for_weights(b.target, typical(count), threads) else 1
    parts = minimum(threads, panels, maximum(rounded_root(urgency * threads * weights // pixels), 1))
    parts = 1 if staged else parts  # each part would stage the same rows
    shares = ceil_div(threads, parts)
    limit = max(l2 // 2 // max(row_bytes, 1), 4 * rows)
    small, tiles = weights <= l2 // 2, int(_ITEM_CYCLES / tile_time)  # so many make an item
    weights_stream = b.target.slab_bytes > _L1_BYTES  # or else they stay in L1, and the pixels stream past them
    least = 1 if weights_stream or staged else _LEAST_TILES
    if small:
        limit = minimum(limit, maximum(tiles // ceil_div(panels, parts) + 1, least) * rows)
    blocks = ceil_div(ceil_div(count, minimum(limit, MOST_TILES * rows)), shares) * shares
    block = ceil_div(ceil_div(count, blocks), rows) * rows
    per_part = ceil_div(panels, parts)
    is_light = small and (weights_stream or panels * least <= 2 * tiles)  # a block with all panels is no large item
    run = select(staged or (is_light and blocks >= 8 * shares), per_part, even_block(per_part, tiles * rows // block))
    runs = ceil_div(per_part, run)
    strip = even_block(block, _L1_BYTES * 3 // 8 // max(row_bytes, 1), rows) if small and weights_stream else block
    is_warm = weights <= l2 // (10 if b.target.slow_l3 else 2) and typical(count) > 64 * rows
    sparsity = 0 if is_warm else Lookahead.sparsity(max(typical(strip) // rows, 1))
    blocking = Blocking(count, block, ceil_div(count, block), strip, panels, run, runs, Fixed(sparsity))
    return blocking, ceil_div(panels, run * runs) * blocking.row_blocks * runs


def _slabs(
    b: Builder, arithmetic: Arithmetic, taps: int, depth: int, width: int
) -> tuple[Slabs, Type] | tuple[None, None]:
    """With the type of their totals."""
    limit = min(b.target.slab_bytes // (width * arithmetic.word.size), most_terms(b.problem.inputs[1].dtype))
    if taps * depth <= limit:
        return None, None
    whole_taps, words = even_block(taps, limit // depth), even_block(depth, limit, arithmetic.unroll(b.target))
    count = ceil_div(taps, whole_taps) * ceil_div(depth, words)
    return Slabs(whole_taps, words), total_type(arithmetic.total, count)


def _without_skipped_rows(x: Array, form: Form) -> tuple[Array, Form]:
    """Before x is transposed: a stride over one tap never reads most of its rows."""
    sweeps = list(form.parts[0])
    for axis, sweep in enumerate(sweeps[:-1]):
        if sweep.taps == 1 < sweep.step and not sweep.is_padded:
            x = x.viewed(Slice(2 + axis, sweep.origin, sweep.outputs, sweep.step))
            sweeps[axis] = sweep._replace(extent=sweep.outputs, origin=0, step=1)
    return x, form._replace(parts=[tuple(sweeps)])


def needed_share(problem: Problem, sweeps: Sequence[Sweep]) -> float:
    """The share of the taps that tiles multiply: whole rows in the padding are skipped, where that is worth a test."""
    if problem.flops < _WORTH_SPECIALISING:
        return 1.0
    share = math.prod(sweep.inside_share for sweep in sweeps[:-1])
    return share if share < 0.96 else 1.0


def is_dense_walk(sweep: Sweep) -> bool:
    return same((sweep.taps, sweep.outputs, sweep.origin, sweep.step, sweep.spacing), (1, sweep.extent, 0, 1, 1))


def walk_over(x: Array, sweeps: Sequence[Sweep], form: Form, rows: int, merged: bool) -> tuple[Walk, int, int]:
    """How the kernel finds its rows: the walk, with no axes if they are evenly spaced; its `span`; and their stride."""
    strides = matrix_strides(x, x.shape, 1) if all(map(is_dense_walk, sweeps)) else None
    if strides:
        return Walk(x.ref, None, None, None, ()), 1, strides[0]
    last = sweeps[-1]
    spans = merged and typical(last.outputs) >= 4 * rows and last.outputs >= rows
    return walk_of(x, sweeps, form), rows if spans else 1, last.step * x.strides[-1]


def _may_stage(b: Builder) -> bool:
    """Whether rows are read once each, and are so many that the threads need not share them by columns."""
    form = form_of(b.problem)
    sweeps, *others = form.parts
    if others or form.groups > 1 or not form.inputs or not all(map(is_dense_walk, sweeps)):
        return False
    return 2 * typical(form.rows(sweeps)) >= b.threads * form.outputs


def _pixels(b: Builder, form: Form, x: Array, dtype: DType) -> tuple[Array, Staging | None, Stage | None]:
    """x after any prologue, in that dtype and with adjacent channels. Of a staged one only the strides count."""
    formula = staging.formula_of(b, zero_point(b), dtype)
    if formula and _may_stage(b) and (staged := staging.bind(b, *formula, form.channel)):
        spaced = layout.channels_last((x.shape[0], staging.row_stride(form.inputs, dtype), *x.shape[2:]))
        return x.at(0, x.shape, spaced.strides), *staged
    if formula and "prologue" in b.problem.neighbours:
        made = b.temp(matrix_layout(b.inputs[0].shape, form.channel), dtype)
        add_map(b, *formula, [made])
        return made if isinstance(b.problem.anchor, Conv) else channels_second(made), None, None
    return packing.pixels(b, x, dtype, zero_point(b)), None, None


def wanted_rows(b: Builder) -> Ref | None:
    """The step's flags, if it has any, side by side."""
    flags = b.wanted.get("wanted_rows")
    if flags and not same(matrix_strides(flags, flags.shape, len(flags.shape) - 1) or (), (1, 1)):
        flags = copied(b, flags, layout.contiguous(flags.shape))
    return flags.ref if flags else None


def add_direct(
    b: Builder,
    rows: int,
    vectors: int,
    merge: bool,
    pairs: bool = False,
    packed: Array | None = None,
    mend: bool = False,
) -> None:
    """`packed` has the weights' panels, if another engine has made them already."""
    form = form_of(b.problem)
    (x, w, bias), zero = operands(b, form), zero_point(b)
    arithmetic = _arithmetic(b.problem, pairs, mend)
    word, width = arithmetic.word, vectors * b.target.lanes(arithmetic.word)
    if len(form.parts) == 1 and not known(x.strides[1] == 1):
        x, form = _without_skipped_rows(x, form)
    x, stager, stage = (x, None, None) if merge else _pixels(b, form, x, arithmetic.pixel)
    epilogue, matrices = bind_epilogue(b, form.channel, bias)
    epilogue = replace(epilogue, flush=arithmetic.flushes)
    special = b.typical.flops >= _WORTH_SPECIALISING or b.problem.dynamic
    group_panels = ceil_div(form.outputs, width)
    matrices = with_fixed_strides(matrices) if special else matrices
    wanted, summing = wanted_rows(b), summing_of(b, epilogue)

    def add_part(part: int, x: Array, sweeps: Sequence[Sweep]) -> None:
        panels, starts = packed or packing.word_panels(b, taps_of(w, sweeps), width, arithmetic, merge), None
        add_border(b, part, panels, arithmetic.weight, width if arithmetic.per_word == 1 else None)
        if zero is not None and arithmetic.pixel.size == 1:
            starts = packing.first_sums(b, taps_of(w, sweeps), zero, arithmetic.pixel, width).ref
        whole, short = divmod(form.inputs * (sweeps[-1].taps if merge else 1), arithmetic.per_word)
        depth = whole + (short > 0)
        if merge:
            x, sweeps = packing.merged(b, x, sweeps, arithmetic.pixel, zero)

        def add_rows() -> None:
            is_short = isinstance(b.problem.anchor, Linear) or typical(form.rows(sweeps)) < 4 * rows
            taps, height = tap_count(sweeps), loops.fitting(form.rows(sweeps), rows, *[3] * (is_short and rows > 4))
            walk, span, x_rows = walk_over(x, sweeps, form, height, merge)
            rank, padded = len(walk.axes), any(sweep.is_padded for sweep in sweeps)
            entries = form.rows(sweeps[:-1]) * ceil_div(sweeps[-1].outputs, span)
            touched = span * depth * math.prod(min(sweep.taps, sweep.step) for sweep in sweeps) * word.size
            tile_time, panel_bytes = (taps * depth + 8) * tile_cycles(height, vectors), taps * depth * width * word.size
            blocking, items = blocking_of(
                b, entries, height // span, form.groups * group_panels, touched, panel_bytes, tile_time, bool(stage)
            )
            slabs, total = _slabs(b, arithmetic, taps, depth, width)
            arguments = DirectArguments(
                walk=walk,
                x_rows=Fixed(0) if rank and span == 1 else Fixed(x_rows) if special else x_rows,
                x_group=form.inputs if form.groups > 1 else None,
                tap_count=taps if rank else Fixed(1),
                zeros=packing.padding(b, x.shape[1], arithmetic.pixel, zero) if padded else None,
                panels=panels.ref,
                starts=starts,
                depth=Fixed(whole) if special and whole < 32 else whole,
                depth_rest=Fixed(whole % arithmetic.unroll(b.target)),
                short=Fixed(short),
                columns=form.outputs,
                group_panels=group_panels if form.groups > 1 else None,
                blocking=blocking,
                slabs=slabs,
                stage=stage,
                wanted=wanted,
                epilogue=matrices,
                has_whole=form.outputs >= width,
                skips_padding=padded and needed_share(b.typical, typical(sweeps)) < 1,
                scattered=rank > 0 and len(form.parts) > 1,
                sums=add_totals(b, summing, [blocking.row_blocks])[0] if summing else None,
            )
            kernel = Direct(
                arithmetic, height, width, form.outputs % width, rank, span, epilogue, total, stager, mend, summing
            )
            table = blocking.row_block * (taps + 1) * I64.size if rank else 0
            b.launch(
                kernel, arguments, items, blocking.strip * x.strides[-1] * arithmetic.pixel.size if stage else table
            )

        b.in_cases(add_rows, [sweep.outputs for sweep in sweeps])

    for part, sweeps in enumerate(form.parts):
        add_part(part, x, sweeps)


def tiles_for(target: Target, form: Form, arithmetic: Arithmetic, lanes: int) -> list[tuple[int, int]]:
    """The target's tiles, narrowed to the columns that there are; and short ones for very few rows."""
    needed, count = ceil_div(form.outputs, lanes), max(map(form.rows, form.parts))
    tiles = [(rows, min(vectors, needed)) for rows, vectors in target.tiles]
    if arithmetic.per_word == 1 and target.vector_bytes == 64:
        tiles += [(rows, vectors) for rows, vectors in _ODD_TILES if vectors <= needed]
    tiles += [(8, 1)] if needed == 1 or (needed % 2 and needed < 6) else []
    tiles += [(count, vectors) for vectors in {tiles[0][1], min(needed, 2 * tiles[0][1])}] if count <= 2 else []
    return [tile for tile in dict.fromkeys(tiles) if arithmetic.fits(target, *tile)]


def is_one_shape(target: Target, rows: int, vectors: int) -> bool:
    """Whether a tile's panels are too wide for the tiles of more rows."""
    return rows <= 2 and vectors > target.tiles[0][1]


def _cost(problem: Problem, form: Form, arithmetic: Arithmetic, rows: int, vectors: int, merge: bool) -> float:
    cycles, weights = 0.0, 0
    whole, rest = divmod(ceil_div(form.outputs, target_of(problem).lanes(arithmetic.word)), vectors)
    per_word = whole * tile_cycles(rows, vectors) + (tile_cycles(rows, rest) if rest else 0)
    per_word *= arithmetic.slowness(target_of(problem)) * (1.02 if (rows, vectors) in _ODD_TILES else 1)
    has_table = not (merge or all(map(is_dense_walk, form.parts[0])))
    per_word *= _SPILT if has_table and rows > _MOST_POINTERS and arithmetic.per_word == 1 else 1
    is_few = _waits_for_weights(target_of(problem), form.rows(form.parts[0]), problem.threads)
    if is_few and form.groups == 1 and not problem.dynamic and (panels := whole + (rest > 0)) >= problem.threads:
        per_word *= ceil_div(panels, problem.threads) * problem.threads / (whole + rest / vectors)  # the busiest one's
    for sweeps in form.parts:
        taps, count = tap_count(sweeps), form.rows(sweeps)
        runs = taps // sweeps[-1].taps if merge else taps
        words = runs * ceil_div(form.inputs * (sweeps[-1].taps if merge else 1), arithmetic.per_word)
        # Open sizes leave any remainder, and a single row today may be several tomorrow.
        tiles = (max(count, 6) + (rows - 1) / 2) / rows if problem.dynamic else ceil_div(count, rows)
        needed = words if merge else words * needed_share(problem, sweeps)
        cycles += form.groups * tiles * per_word * (needed + runs + 4) + 3 * count * runs
        weights += form.groups * form.outputs * words * arithmetic.word.size
    x = problem.inputs[0]
    copied = merge or x.layout.strides[form.channel] != 1 or x.dtype is not arithmetic.pixel
    return costs.seconds(problem, cycles, weights, copied * x.layout.numel * arithmetic.pixel.size)


@register
class DirectEngine(CpuEngine):
    name = "cpu.direct"
    ops = PRODUCTS
    knob_defaults = PAIRS_DEFAULT | {"mend": False}
    takes_neighbours = ("prologue", "sums", "wanted_rows")

    def offer(self, problem: Problem) -> Sequence[Candidate]:
        form, target, dtype = form_of(problem), target_of(problem), problem.inputs[0].dtype
        last, offers = form.parts[0][-1], []
        if "sums" in problem.neighbours and (form.groups > 1 or not all(map(is_dense_walk, form.parts[0]))):
            raise Declined("it takes sums only in a 1×1 layer of one group")
        mergeable = len(form.parts) == form.groups == last.gap == 1 < last.taps and form.inputs < 32
        for pairs, merge, mend in itertools.product(
            Arithmetic.pair_choices(dtype, target), {False, mergeable}, {False, _may_mend(problem, form)}
        ):
            arithmetic = _arithmetic(problem, pairs, mend)
            for rows, vectors in tiles_for(target, form, arithmetic, target.lanes(arithmetic.word)):
                knobs = {"rows": rows, "vectors": vectors, "merge": merge, "pairs": pairs, "mend": mend}
                cost = _cost(problem, form, arithmetic, rows, vectors, merge) * (saturation.SLOWNESS if mend else 1)
                fields = {"notes": arithmetic.notes, "one_shape": is_one_shape(target, rows, vectors)}
                offers.append(candidate(problem, add_direct, knobs, cost=cost, **fields))
        return offers

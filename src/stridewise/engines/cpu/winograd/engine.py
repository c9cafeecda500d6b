"""Winograd convolution: fewer multiplications for filters of 3, 5 or 7 taps, at the price of larger weights.

A tile's results share their rounding errors, and any infinity. Where that would show, the same launch computes plain
sums in their place. 8-bit operands give exact sums.
"""

import itertools
import math
from collections.abc import Callable, Sequence

from stridewise import layout
from stridewise.codegen import F32, F64, I16, I64, Fixed, Target
from stridewise.engines.arrays import TYPES, Array, ceil_div
from stridewise.engines.cpu import costs
from stridewise.engines.cpu.builder import Builder, CpuEngine, candidate, even_block, target_of
from stridewise.engines.cpu.conv.border import add_scan
from stridewise.engines.cpu.conv.direct import add_direct
from stridewise.engines.cpu.elementwise.copy import add_pad
from stridewise.engines.cpu.elementwise.epilogue import bind_epilogue
from stridewise.engines.cpu.elementwise.pointwise import with_inner_channels
from stridewise.engines.cpu.product import packing
from stridewise.engines.cpu.product.form import Form, form_of, operands, tap_count, walk_of, zero_point
from stridewise.engines.cpu.product.long_sums import bound_of, most_terms
from stridewise.engines.cpu.product.microkernel import INT16_PAIRS, Arithmetic, Lookahead, tile_cycles
from stridewise.engines.cpu.winograd import redo
from stridewise.engines.cpu.winograd.kernels import (
    DataTransform,
    FilterArguments,
    FilterTransform,
    Product,
    ProductArguments,
)
from stridewise.engines.cpu.winograd.matrices import Filtering
from stridewise.engines.cpu.winograd.tiles import CHUNK, SPAN, Scheme, Tiles
from stridewise.engines.cpu.winograd.verdicts import Screen, ScreenArguments
from stridewise.engines.procedure import Ref
from stridewise.engines.protocol import Candidate, Declined, Problem
from stridewise.engines.registry import register
from stridewise.ir.ops import Conv, ConvDgrad
from stridewise.ir.types import FLOATS, DType
from stridewise.layout.symbolic import Size, is_open, known, maximum, minimum, typical

_MIN_CHANNELS = 12
_MAX_POSITIONS = 144  # F(4, 3) in all three dimensions would lose too many digits
_REREAD_TILES = 6  # that take as long as one more reading of the weights
_STREAMED_ROWS = 13  # that a weight is multiplied by in the time that it takes to come from memory
_LOCAL_SHARE = 0.85  # of the time, if no transformed tile passes between cores
_MOST_ROWS = 8  # of a narrow product tile
_MOST_SLABS = 64  # whose sums are added in float32
_SKEW = 16  # floats between positions, so that they do not all fall into one cache set


def _vectors(target: Target, form: Form) -> int:
    """In a panel. Threads share out wide ones singly, so three of those would be a poor number."""
    needed, most = ceil_div(form.outputs, target.lanes(F32)), target.tiles[0][1]
    return most - 1 if target.vector_bytes == 64 and needed in (3 * most - 1, 3 * most) else even_block(needed, most)


def _scheme(problem: Problem, form: Form, tile: str, rows: int) -> Scheme:
    target, dtype, (sweeps,) = target_of(problem), problem.inputs[0].dtype, form.parts
    whole = dtype not in FLOATS
    width = _vectors(target, form) * target.lanes(F32)
    axes = (Filtering(int(m), s.taps, s.step, whole) for m, s in zip(tile.split("x"), sweeps, strict=True))
    arithmetic = INT16_PAIRS if whole else Arithmetic.of(dtype, target)
    return Scheme(tuple(axes), rows, width, width * max(32 // width, 1), TYPES[dtype], arithmetic)


def _tile_counts(form: Form, scheme: Scheme) -> list[int]:
    counts = []
    for sweep, m in zip(form.parts[0], scheme.outputs, strict=True):
        runs, rest = divmod(sweep.outputs, m * abs(sweep.gap))
        counts.append(runs * abs(sweep.gap) + minimum(rest, abs(sweep.gap)))
    return counts


def _weights(
    b: Builder, w: Array, panels: Array, scheme: Scheme, flipped: bool, read_once: bool
) -> tuple[FilterTransform | None, FilterArguments]:
    """The product's `filters`, and its arguments for the weights. Those that last are worth transforming in float64.

    Those that change, and that one item alone reads, are left to that item, so that they never go out to memory.
    """
    outputs, channels = w.shape[1], scheme.words(w.shape[2])
    compute = I16 if w.dtype not in FLOATS else F64 if w.constant else F32
    kernel = FilterTransform(scheme.axes, scheme.width, flipped, scheme.arithmetic, compute)
    stride = scheme.columns * channels + _SKEW
    if read_once and not w.constant:
        return kernel, FilterArguments(panels.ref, channels, None, stride, None, None)
    shape = (ceil_div(outputs, scheme.columns), scheme.positions, stride)
    result = b.temp(layout.contiguous(shape), DType.float32, w.constant).ref
    arguments = FilterArguments(
        panels.ref, channels, result, stride, scheme.columns // scheme.width, scheme.positions * stride
    )
    b.launch(kernel, arguments, ceil_div(outputs, scheme.width) * ceil_div(channels, SPAN), ahead=w.constant)
    return None, FilterArguments(None, None, result, stride, None, None)


def _screened(b: Builder, w: Array, panels: Array, scheme: Scheme) -> Ref:
    """The word that says whether these weights must do without the transform."""
    flag = b.temp(layout.contiguous((1,)), DType.int64, w.constant).ref
    arguments = ScreenArguments(panels.ref, ceil_div(w.shape[1], scheme.width), w.shape[2], flag)
    b.launch(Screen(math.prod(w.shape[3:]), scheme.width), arguments, 1, ahead=w.constant)
    return flag


def _redo_arguments(w: Array, width: int, flipped: bool) -> redo.Arguments:
    strides = w.strides[3:]
    last = sum((taps - 1) * stride for taps, stride in zip(w.shape[3:], strides, strict=True))
    first = w.ref.moved(last * w.dtype.size) if flipped else w.ref
    tap_strides = tuple(-stride if flipped else stride for stride in strides)
    return redo.Arguments(first, width * w.strides[1], w.strides[1], w.strides[2], tap_strides, 0)


def _whole_chunks(b: Builder, x: Array, chunk: int) -> Array:
    if x.shape[1] % chunk == 0:
        return with_inner_channels(b, x)
    copy = b.temp(layout.channels_last((x.shape[0], ceil_div(x.shape[1], chunk) * chunk, *x.shape[2:])), x.dtype)
    add_pad(b, x, copy, [0] * len(x.shape), 0)
    return copy


def _block(problem: Problem, form: Form, scheme: Scheme, threads: int) -> tuple[int, bool]:
    """Tiles in a block, and whether each block transforms its own.

    Every block reads all the weights, so few tiles with large weights are better shared out by columns.
    They are cut further only where the columns would leave threads idle.
    """
    target, count = target_of(problem), form.batch * math.prod(_tile_counts(form, scheme))
    weights = scheme.positions * scheme.words(form.inputs) * form.outputs * F32.size
    fitting = target.l2_bytes * 5 // 8 // (scheme.positions * (scheme.words(form.inputs) + scheme.columns) * F32.size)
    limit = max(fitting, 4 * scheme.rows)
    if weights <= 8 * target.l2_bytes and count >= 4 * threads * limit * (weights > target.l2_bytes):
        return even_block(count, minimum(limit, ceil_div(count, 4 * threads)), scheme.rows), True
    most = max(target.l2_bytes // 2 // (scheme.positions * scheme.columns * F32.size), 4 * scheme.rows)
    if not problem.inputs[1].constant:  # one block alone may transform live weights for itself
        return even_block(count, most, scheme.rows), False
    fewest, columns = ceil_div(count, most), min(scheme.columns, form.outputs)
    if is_open(count):  # the way that suits the typical size, in blocks that keep every thread busy
        usual = typical(problem)
        if _block(usual, form_of(usual), scheme, threads)[1] and count >= threads * scheme.rows:
            blocks = ceil_div(count, threads * (fitting + scheme.rows)) * threads
            return ceil_div(count, blocks * scheme.rows) * scheme.rows, True
        shares = ceil_div(threads, ceil_div(form.outputs, columns))
        return even_block(count, minimum(most, ceil_div(count, shares) + scheme.rows - 1), scheme.rows), False

    def items(choice: tuple[int, bool]) -> int:
        return ceil_div(count, choice[0]) * (1 if choice[1] else ceil_div(form.outputs, columns))

    reread = _REREAD_TILES * (4 if target.slow_l3 else 1)

    def time(choice: tuple[int, bool]) -> float:
        (block, local), blocks = choice, ceil_div(count, choice[0])
        if local:
            return (block + reread) * ceil_div(blocks, threads) * form.outputs * _LOCAL_SHARE
        waves = ceil_div(blocks * (form.outputs // columns), threads)
        return (block + reread) * max(waves * columns, blocks * form.outputs / threads)

    sizes = [ceil_div(count, blocks * scheme.rows) * scheme.rows for blocks in range(fewest, fewest + threads)]
    choices = [(block, False) for block in sizes] + [(block, True) for block in sizes if block <= fitting + scheme.rows]
    # Whole rows of tiles may round the blocks up until there are too few. Then take the largest that will do.
    enough = max((count - 1) // max(threads - 1, 1) // scheme.rows, 1) * scheme.rows
    busy = [choice for choice in choices if items(choice) >= threads]
    return min(busy or [(enough, False)], key=time)


def _has_few_pixels(b: Builder, form: Form, scheme: Scheme) -> Size:
    """Whether plain sums are faster at a call's open sizes: large transformed weights stream slowly past few tiles."""
    (sweeps,), (x, w) = form.parts, b.inputs[:2]
    pixels, tiles = form.rows(sweeps), ceil_div(form.batch * math.prod(_tile_counts(form, scheme)), scheme.rows)
    is_large = scheme.positions * form.inputs * form.outputs * F32.size > b.target.l2_bytes
    if not (is_open(pixels) and is_large and w.constant and x.dtype is DType.float32):
        return False

    def time(rows: Size) -> Size:
        """For each weight. Arithmetic overlaps with streaming, though never wholly."""
        return 4 * maximum(rows, _STREAMED_ROWS) + minimum(rows, _STREAMED_ROWS)

    return tap_count(sweeps) * time(pixels) < scheme.positions * time(tiles * scheme.rows * 9 // 8)


def _plain_tile(b: Builder, form: Form, scheme: Scheme) -> tuple[int, int]:
    """Rows and vectors for those plain sums. The likeliest small map has half the typical sides."""
    count, vectors = math.prod(ceil_div(n, 2) for n in typical(form.space)), scheme.width // b.target.lanes(F32)
    heights = range(b.target.tiles[0][0], 3, -1)
    return min(heights, key=lambda rows: ceil_div(count, rows) * tile_cycles(rows, vectors)), vectors


def add_winograd(b: Builder, tile: str, rows: int) -> None:
    form = form_of(b.problem)
    scheme, w, zero = _scheme(b.problem, form, tile, rows), operands(b, form)[1], zero_point(b)
    flipped = isinstance(b.problem.anchor, ConvDgrad)
    panels = packing.word_panels(b, w, scheme.width, scheme.arithmetic)
    untransformed = None if zero else _screened(b, w, panels, scheme)
    made = _weights(b, w, panels, scheme, flipped, read_once=False) if w.constant else None

    def add_tiles(plain: redo.Arguments) -> None:
        _add_tiles(b, scheme, lambda once: made or _weights(b, w, panels, scheme, flipped, once), plain, untransformed)

    if flipped or known((few := _has_few_pixels(b, form, scheme)) == 0):
        if not flipped and w.constant and w.dtype is DType.float32:  # as below, so that all plans share one packing
            add_scan(b, panels, w.dtype)
        add_tiles(_redo_arguments(w, scheme.width, flipped))
        return
    # The panels then stand in for the weights as they came, so that no more is kept.
    panel, *taps, channel, output = layout.contiguous((1, *w.shape[3:], form.inputs, scheme.width)).strides
    b.in_cases(lambda: add_direct(b, *_plain_tile(b, form, scheme), merge=False, packed=panels), [few])
    b.in_cases(lambda: add_tiles(redo.Arguments(panels.ref, panel, output, channel, tuple(taps), 0)), [1 - few])


def _add_tiles(
    b: Builder,
    scheme: Scheme,
    weights_for: Callable[[bool], tuple[FilterTransform | None, FilterArguments]],
    plain: redo.Arguments,
    untransformed: Ref | None,
) -> None:
    """`weights_for(read_once)` is `_weights`."""
    form, rows, flipped = form_of(b.problem), scheme.rows, isinstance(b.problem.anchor, ConvDgrad)
    (x, w, bias), zero = operands(b, form), zero_point(b)
    sweeps = [s._replace(origin=s.origin + (s.taps - 1) * s.gap, gap=-s.gap) if flipped else s for s in form.parts[0]]
    x, counts = _whole_chunks(b, x, CHUNK * scheme.arithmetic.per_word), _tile_counts(form, scheme)
    words = scheme.words(form.inputs)
    epilogue, matrices = bind_epilogue(b, 1, bias)
    count, (block, local) = form.batch * math.prod(counts), _block(b.problem, form, scheme, b.threads)
    blocks, block_stride, product_stride = (
        ceil_div(count, block),
        block * scheme.words(x.shape[1]) + _SKEW,
        block * scheme.columns + _SKEW,
    )
    filters, weights = weights_for(typical(blocks) == 1 and not local)
    walk = walk_of(x, sweeps, form)
    if len(sweeps) > 1:  # it spares the inner loops of the transforms some arithmetic
        walk = walk._replace(axes=tuple(axis._replace(gap=Fixed(1)) if axis.gap == 1 else axis for axis in walk.axes))
    zeros = packing.padding(b, x.shape[1], x.dtype, zero)
    transformed = None if local else b.temp(layout.contiguous((blocks, scheme.slabs, block_stride)), DType.float32).ref
    tiles = Tiles(walk, zeros, words, tuple(counts), count, block, block_stride, transformed, untransformed)
    if not local:
        b.launch(DataTransform(scheme), tiles, ceil_div(count, rows) * rows)
    column_blocks = ceil_div(form.outputs, scheme.columns)
    own = scheme.positions * weights.weight_stride if filters else local * scheme.slabs * block_stride
    scratch = (scheme.positions * product_stride + own) * F32.size
    listed = 0 if zero else block * scheme.tile_outputs * redo.entry_words(scheme) * I64.size
    limit = min(b.target.slab_bytes // (scheme.width * F32.size), most_terms(w.dtype))
    slab = even_block(words, max(limit, words // _MOST_SLABS + CHUNK), CHUNK) if 3 * words > 4 * limit else words
    arguments = ProductArguments(
        tiles=tiles,
        filters=weights,
        channel_rest=Fixed(words % CHUNK),
        columns=form.outputs,
        run=column_blocks if local else 1,
        blocks=blocks,
        product_stride=product_stride,
        slab=slab if slab < words else None,
        lookahead=max(slab * scheme.width, 2048),
        sparsity=Fixed(Lookahead.sparsity(typical(block) // rows)),
        redo=None if zero else plain._replace(start=scratch),
        starts=zero and packing.first_sums(b, w, zero, DType.int8, 1).ref,
        epilogue=matrices,
    )
    kernel = Product(scheme, form.outputs % scheme.columns, filters, epilogue, bound_of(slab, w.dtype))
    b.launch(kernel, arguments, blocks * (1 if local else column_blocks), scratch + listed)


def _cost(problem: Problem, target: Target, form: Form, scheme: Scheme) -> float:
    count, lanes = form.batch * math.prod(_tile_counts(form, scheme)), target.lanes(F32)
    groups = ceil_div(count, scheme.rows)
    words = scheme.words(form.inputs)
    whole, rest = divmod(ceil_div(form.outputs, lanes), scheme.width // lanes)
    per_word = whole * tile_cycles(scheme.rows, scheme.width // lanes) + (tile_cycles(scheme.rows, rest) if rest else 0)
    product = groups * (words * scheme.arithmetic.slowness(target) + 4) * per_word
    transforms = count * (words + form.outputs) / lanes * (2 * len(scheme.axes) + 1)
    transforms *= 1 if scheme.element.is_float else 1.7  # integers have no fused multiply-add, and bytes are widened
    transforms *= 2 if target.slow_l3 and scheme.element.is_float else 1  # they go at the pace of L2
    columns, x = ceil_div(form.outputs, scheme.width) * scheme.width, problem.inputs[0]
    weights = scheme.positions * words * columns * F32.size
    copied = (x.layout.strides[1] != 1 or words % CHUNK != 0) * x.layout.numel * x.dtype.size
    if not problem.inputs[1].constant and weights > 8 * target.l2_bytes:  # each further block reads them from memory
        copied += weights * (ceil_div(count, _block(problem, form, scheme, problem.threads)[0]) - 1)
    if target.slow_l3 and problem.inputs[1].constant:
        if _block(problem, form, scheme, problem.threads)[1]:
            weights *= problem.threads  # each waits for all of them
        elif (shared := scheme.positions * count * words * F32.size) > target.l2_bytes:
            copied += 3 * shared  # the transformed tiles go out to L3, and come back to several threads
    return costs.seconds(problem, scheme.positions * (product + transforms), weights, copied)


@register
class WinogradEngine(CpuEngine):
    name = "cpu.winograd"
    ops = (Conv, ConvDgrad)

    def offer(self, problem: Problem) -> Sequence[Candidate]:
        form, target, op = form_of(problem), target_of(problem), problem.anchor
        assert isinstance(op, Conv | ConvDgrad)
        choices = list(map(Filtering.choices, problem.inputs[1].shape[2:], op.stride))
        if not all(choices) or max(problem.inputs[1].shape[2:]) == 1:
            raise Declined("it needs filters of 3, 5 or 7 taps, or of 3 taps at stride 2")
        if op.groups > 1:
            raise Declined("it takes no groups")
        if any(min(pair) > 1 for pair in zip(op.stride, op.dilation, strict=True)):
            raise Declined("it takes a stride or a dilation, but not both")
        if isinstance(op, ConvDgrad) and max(op.stride) > 1:
            raise Declined("it needs a transposed convolution to have stride 1")
        if problem.inputs[0].dtype is DType.float64:
            raise Declined("it computes in float32")
        whole = problem.inputs[0].dtype not in FLOATS
        if 7 in (taps := problem.inputs[1].shape[2:]) and (whole or math.prod(taps) > 7):
            raise Declined("it takes 7 taps only in floats, and along one dimension alone")
        if whole and max(op.stride) > 1:
            raise Declined("it needs integers to have stride 1")
        if min(form.inputs, form.outputs) < _MIN_CHANNELS:
            raise Declined(f"it needs at least {_MIN_CHANNELS} channels")
        if problem.inputs[0].constant:
            raise Declined("the input is a constant")
        tallest = min(math.prod(target.tiles[0]) // _vectors(target, form), _MOST_ROWS if target.registers > 16 else 6)
        schedules = itertools.product(itertools.product(*choices), range(tallest, 3, -1))
        offers = []
        for axes, rows in schedules:
            tile = "x".join(str(axis.outputs) for axis in axes)
            scheme = _scheme(problem, form, tile, rows)
            fits = scheme.arithmetic.fits(target, rows, scheme.width // target.lanes(F32))
            if scheme.positions <= _MAX_POSITIONS and (not whole or (fits and scheme.is_exact(form.inputs))):
                knobs, cost = {"tile": tile, "rows": rows}, _cost(problem, target, form, scheme)
                offers.append(candidate(problem, add_winograd, knobs, cost=cost, notes=frozenset({"winograd"})))
        if whole and not offers:
            raise Declined("its integer sums could overflow, or its tile the registers")
        return offers

"""Linear layers and convolutions of float32, multiplied as pairs of int16. `blocks` has the method and its error.

One instruction multiplies twice as many of those as of floats. Pixels are rounded on their way into the product if one
thread alone reads each, and otherwise in a launch before it.
"""

import math
from collections.abc import Sequence
from typing import Any

from stridewise.codegen import F32, I64, Fixed
from stridewise.engines.arrays import Array, ceil_div
from stridewise.engines.cpu import costs, loops
from stridewise.engines.cpu.builder import Builder, CpuEngine, candidate, target_of
from stridewise.engines.cpu.conv.direct import (
    blocking_of,
    is_dense_walk,
    is_one_shape,
    needed_share,
    tiles_for,
    walk_over,
    wanted_rows,
)
from stridewise.engines.cpu.conv.direct_kernel import DirectArguments
from stridewise.engines.cpu.elementwise.epilogue import bind_epilogue, matrix_strides, with_fixed_strides
from stridewise.engines.cpu.product import packing
from stridewise.engines.cpu.product.form import PRODUCTS, Form, Sweep, form_of, operands, tap_count, taps_of, walk_of
from stridewise.engines.cpu.product.microkernel import INT16_PAIRS, tile_cycles
from stridewise.engines.cpu.scaled import pixels, weights
from stridewise.engines.cpu.scaled.blocks import RUN, Blocks
from stridewise.engines.cpu.scaled.kernel import Scaled, ScaledArguments
from stridewise.engines.protocol import Candidate, Declined, Problem
from stridewise.engines.registry import register
from stridewise.ir.ops import Linear, Slice
from stridewise.ir.types import DType
from stridewise.layout.symbolic import same, typical

_NOTES = frozenset({"scaled_int16"})
_BLOCK_WORDS = 3  # what the scaling of a tile's sums costs, in words of depth
_RUN_CYCLES, _BLOCK_CYCLES = 6, 15  # to round a pixel
_WEIGHT_CYCLES = 1.5  # to round a weight, if that is done at each call
_SETUP_CYCLES = 2000


def _without_skipped(x: Array, sweeps: Sequence[Sweep]) -> tuple[Array, tuple[Sweep, ...]]:
    """A stride over one tap never reads most pixels, which then need no rounding."""
    kept = list(sweeps)
    for axis, sweep in enumerate(sweeps):
        if sweep.taps == 1 < sweep.step and not sweep.is_padded:
            x = x.viewed(Slice(2 + axis, sweep.origin, sweep.outputs, sweep.step))
            kept[axis] = sweep._replace(extent=sweep.outputs, origin=0, step=1)
    return x, tuple(kept)


def _add_scaled(b: Builder, rows: int, vectors: int) -> None:
    form, width = form_of(b.problem), vectors * b.target.lanes(F32)
    x, w, bias = operands(b, form)
    x, sweeps = _without_skipped(x, form.parts[0])
    x = packing.pixels(b, x, DType.float32)
    packed, balance = weights.pack(b, taps_of(w, sweeps), width)
    source, stride, count = pixels.source_of(x, balance), pixels.row_stride(packed.blocks), form.rows(sweeps)
    staged = all(map(is_dense_walk, sweeps)) and 2 * typical(count) >= b.threads * form.outputs
    integers = x._replace(layout=pixels.spaced(x)) if staged else pixels.rounded(b, x, source)
    epilogue, matrices = bind_epilogue(b, form.channel, bias)
    wanted = wanted_rows(b)

    def add_rows() -> None:
        is_short = isinstance(b.problem.anchor, Linear) or typical(count) < 4 * rows
        taps, height = tap_count(sweeps), loops.fitting(count, rows, *[3] * (is_short and rows > 4))
        walk, _, x_rows = walk_over(integers, sweeps, form, height, merged=False)
        rank, padded, depth = len(walk.axes), any(sweep.is_padded for sweep in sweeps), packed.blocks.words
        touched = 4 * depth * math.prod(min(sweep.taps, sweep.step) for sweep in sweeps)
        # Panels count as floats. Otherwise blocks of a few rows would be chosen, which wait for cold weights.
        tile_time, panel_bytes = (taps * depth + 8) * tile_cycles(height, vectors), 8 * taps * depth * width
        panels = ceil_div(form.outputs, width)
        blocking, items = blocking_of(b, count, height, panels, touched, panel_bytes, tile_time, staged)
        unused: Any = dict.fromkeys(
            ("x_group", "panels", "starts", "depth", "depth_rest", "short", "group_panels", "slabs")
        )
        stage: Any = source if staged else None
        direct = DirectArguments(
            walk=walk,
            x_rows=Fixed(0 if rank else x_rows),
            tap_count=taps if rank else Fixed(1),
            zeros=packing.padding(b, stride, DType.int16) if padded else None,
            columns=form.outputs,
            blocking=blocking,
            stage=stage,
            wanted=wanted,
            epilogue=with_fixed_strides(matrices),
            has_whole=form.outputs >= width,
            skips_padding=padded and needed_share(b.typical, typical(sweeps)) < 1,
            scattered=False,
            **unused,
        )
        rounding: Any = pixels.Rounding() if staged else None
        kernel = Scaled(INT16_PAIRS, height, width, form.outputs % width, rank, 1, epilogue, F32, rounding)
        scratch = blocking.strip * stride * 2 if staged else blocking.row_block * (taps + 1) * I64.size if rank else 0
        is_dense = same(matrix_strides(x, x.shape, 1) or (), (form.inputs, 1))
        sparsity = Fixed(min(panels, ceil_div(height, 2)) if staged and is_dense else 0)
        b.launch(kernel, ScaledArguments(direct, packed, walk_of(x, sweeps, form), sparsity), items, scratch)

    b.in_cases(add_rows, [sweep.outputs for sweep in sweeps])


def _cost(problem: Problem, form: Form, rows: int, vectors: int) -> float:
    target, blocks, (sweeps,) = target_of(problem), Blocks.of(form.inputs), form.parts
    whole, rest = divmod(ceil_div(form.outputs, target.lanes(F32)), vectors)
    per_word = whole * tile_cycles(rows, vectors) + (tile_cycles(rows, rest) if rest else 0)
    taps, count = tap_count(sweeps), form.rows(sweeps)
    tiles = (max(count, 6) + (rows - 1) / 2) / rows if problem.dynamic else ceil_div(count, rows)
    per_tap = blocks.words * INT16_PAIRS.slowness(target) * needed_share(problem, sweeps) + _BLOCK_WORDS * blocks.number
    read = form.batch * math.prod(min(sweep.extent, sweep.outputs * sweep.taps) for sweep in sweeps)
    rounding = read * (_RUN_CYCLES * form.inputs / RUN + _BLOCK_CYCLES * blocks.number)
    cycles = tiles * per_word * (taps * per_tap + 4) + 3 * count * taps + rounding + _SETUP_CYCLES
    x, w = problem.inputs[:2]
    cycles += 0 if w.constant else _WEIGHT_CYCLES * w.layout.numel
    copied = (x.layout.strides[form.channel] != 1) * x.layout.numel * x.dtype.size
    copied += 0 if w.constant else w.layout.numel * w.dtype.size
    return costs.seconds(problem, cycles, form.outputs * taps * blocks.words * 4, copied)


@register
class ScaledEngine(CpuEngine):
    name = "cpu.scaled"
    ops = PRODUCTS
    takes_neighbours = ("wanted_rows",)

    def offer(self, problem: Problem) -> Sequence[Candidate]:
        form, target, x = form_of(problem), target_of(problem), problem.inputs[0]
        if x.dtype is not DType.float32:
            raise Declined("it takes only float32")
        # Without VNNI the product and the sum are two instructions, and 512-bit vectors have only two units for both.
        if not target.pair_dot or (INT16_PAIRS.adds_apart(target) and target.vector_bytes > 32):
            raise Declined(f"{target.name} multiplies int16 no faster than float32")
        if form.groups > 1 or len(form.parts) > 1 or math.prod(sweep.spacing for sweep in form.parts[0]) > 1:
            raise Declined("it takes no groups, and no transposed convolution with a stride")
        if form.inputs < RUN:
            raise Declined(f"it needs {RUN} input channels or more")
        tiles = tiles_for(target, form, INT16_PAIRS, target.lanes(F32))
        return [
            candidate(
                problem,
                _add_scaled,
                {"rows": r, "vectors": v},
                cost=_cost(problem, form, r, v),
                notes=_NOTES,
                one_shape=is_one_shape(target, r, v),
            )
            for r, v in tiles
        ]

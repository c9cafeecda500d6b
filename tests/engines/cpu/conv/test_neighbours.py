"""Products that take the pass before or after them, groups that turn, and panels cut into slabs."""

from dataclasses import replace

import pytest
import torch

from stridewise.ir.formula import Formula
from stridewise.ir.ops import ConvDgrad, Fused, Linear, Pointwise
from stridewise.ir.types import DType
from tests.engines.cpu.conv.test_convolution import conv, fused, schedule  # noqa: F401 (a fixture)
from tests.engines.harness import best_of_each, check, make, needs_kernels, offers, problem_of, run

pytestmark = needs_kernels
each_schedule = pytest.mark.usefixtures("schedule")


def after(function, operands, op, dtype=DType.float32):
    return replace(op, prologue=Pointwise(Formula.trace(function, operands + 1), (dtype,), dtype.accumulator))


@each_schedule
@pytest.mark.parametrize(
    ("channels", "outputs", "last"), [(37, 19, True), (256, 70, True), (3, 5, True), (20, 8, False)]
)
def test_a_gate_for_each_sample_before_a_convolution(channels, outputs, last):
    op = after(lambda x, gate: x * gate.sigmoid(), 1, fused(conv(), 3, lambda y, side: y + side, 1))
    x, side = make(3, channels, 7, 9, last=last), make(3, outputs, 7, 9, last=True)
    check(op, [x, make(outputs, channels, 1, 1), make(outputs), side, make(3, channels, 1, 1)], pick=best_of_each)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("rows", [(), (1,), (50,), (3, 41)])
def test_a_prologue_with_operands_by_row_and_by_column(rows, dtype):
    kind = DType(str(dtype).removeprefix("torch."))
    op = after(lambda x, row, column: (x * row + column).relu(), 2, fused(Linear(), 2, lambda y: y, 0, kind), kind)
    inputs = [make(*shape, dtype=dtype) for shape in ((*rows, 33), (9, 33), (*rows, 1), (33,))]
    check(op, inputs, last=False, pick=best_of_each)


def test_a_prologue_takes_no_workspace_beside_scratch_unless_its_rows_are_few(every_target):
    op = after(lambda x: x.relu(), 0, fused(Linear(), 2, lambda y: y, 0))
    many, few = (offers(problem_of(op, [make(rows, 64), make(128, 64)], last=False))[0] for rows in (500, 4))
    assert (len(many.procedure.temps), len(few.procedure.temps)) == (1, 2)  # one is for the weights


@each_schedule
@pytest.mark.parametrize(("channels", "groups", "width"), [(32, 32, 14), (19, 19, 17), (3, 3, 5), (20, 5, 31)])
def test_the_mean_of_a_depthwise_result_counts_each_pixel_once(channels, groups, width):
    op = replace(fused(conv(pad=1, groups=groups), 3, lambda y: y.silu() + 1, 0), mean=True)
    inputs = [make(2, channels, 5, width, last=True), make(channels, channels // groups, 3, 3), make(channels)]
    check(op, inputs, pick=lambda candidates: candidates[:2])


def summed(anchor):
    """As in the backward pass of a batch norm: the sums read one of two results, and an operand of their own."""
    epilogue = Pointwise(Formula.trace(lambda y, x, mean: (y + 1, y * x), 3), (DType.float32,) * 2, DType.float32)
    terms = Formula.trace(lambda x, mean, first, second: (first, second * (x - mean)), 4)
    return Fused(anchor, 2, epilogue, sums=Pointwise(terms, (DType.float32,) * 2, DType.float32))


@each_schedule
@pytest.mark.parametrize(("inputs", "outputs", "size"), [(300, 77, (11, 35)), (8, 3, (1, 2)), (1100, 264, (5, 13))])
def test_sums_of_a_product_count_each_pixel_once(inputs, outputs, size):
    operands = [make(2, outputs, *size, last=True, seed=1), make(1, outputs, 1, 1)]
    given = [make(2, inputs, *size, last=True), make(outputs, inputs, 1, 1), *operands]
    check(summed(conv()), given, "cpu.direct", pick=lambda candidates: candidates[:1])


@pytest.mark.parametrize(("stride", "size"), [(1, (3, 301)), (2, (6, 30)), (2, (5, 17)), (3, (6, 6))])
def test_sums_of_a_depthwise_gradient_count_each_pixel_of_each_phase_once(stride, size):
    forward = conv(2, stride, 1, groups=83)
    op = summed(ConvDgrad(forward.stride, forward.padding, forward.dilation, 83, size))
    dy, w = make(2, 83, *forward.output_size(size, (3, 3)), last=True), make(83, 1, 3, 3)
    check(op, [dy, w, make(2, 83, *size, last=True, seed=1), make(1, 83, 1, 1)], pick=lambda found: found[:1])


@each_schedule
@pytest.mark.parametrize(("size", "stride"), [(2, 1), (4, 2), (8, 1), (16, 2), (24, 1), (32, 1)])
def test_groups_that_fit_a_vector_or_fill_several(size, stride, request):
    x, w = make(2, 5 * size, 6, 17, last=True), make(5 * size, size, 3, 3)
    forward = conv(2, stride, 1, groups=5)
    fits = size != 24 or request.getfixturevalue("schedule").vector_bytes < 64
    assert bool(offers(problem_of(forward, [x, w]), "cpu.depthwise")) == fits
    if fits:
        check(forward, [x, w], "cpu.depthwise", pick=best_of_each)
        backward = conv(2, stride, 1, groups=5, size=(6 * stride, 17 * stride))
        check(backward, [x, w], "cpu.depthwise", pick=best_of_each)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_wide_groups_whose_pixels_would_share_a_set_of_the_cache(dtype):
    inputs = [make(1, 1024, 3, 9, last=True, dtype=dtype), make(1024, 32, 3, 3, dtype=dtype)]
    check(conv(stride=2, pad=1, groups=32), inputs, "cpu.depthwise", pick=best_of_each)


def test_an_infinity_stays_in_its_group():
    x, w = make(1, 16, 4, 4, last=True), make(16, 4, 1, 1)
    x[0, 5, 2, 2] = torch.inf
    problem = problem_of(conv(groups=4), [x, w])
    (y,) = run(problem, offers(problem, "cpu.depthwise")[0], [x, w])
    assert (~y.isfinite()).nonzero().tolist() == [[0, channel, 2, 2] for channel in range(4, 8)]


@each_schedule
@pytest.mark.parametrize(
    ("channels", "taps", "dtype"), [(1031, 1, torch.float32), (70, 3, torch.float32), (2053, 3, torch.int8)]
)
def test_slabs_of_words_and_of_taps(channels, taps, dtype):
    inputs = [make(1, channels, 4, 5, dtype=dtype, last=True), make(70, channels, taps, taps, dtype=dtype)]
    check(conv(pad=taps // 2), inputs, "cpu.direct", exact=dtype is torch.int8, pick=best_of_each)

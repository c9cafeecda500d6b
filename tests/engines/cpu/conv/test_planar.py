"""The planar convolution against the float64 reference, between guard zones."""

import pytest
import torch

from stridewise.ir.formula import Formula
from stridewise.ir.ops import Conv, ConvDgrad, Fused, Pointwise
from stridewise.ir.types import DType
from tests.engines.harness import check, make, needs_kernels, offers, problem_of

pytestmark = needs_kernels


def conv(stride, padding, dilation=None, groups=1):
    pairs = tuple(pad if isinstance(pad, tuple) else (pad, pad) for pad in padding)
    return Conv(stride, pairs, dilation or (1,) * len(stride), groups)


CASES = {
    "1x1": (conv((1, 1), (0, 0)), (2, 37, 23, 29), (13, 37, 1, 1)),
    "1x1, strided and padded": (conv((2, 3), (1, 1)), (2, 50, 31, 45), (22, 50, 1, 1)),
    "stem": (conv((2, 2), (3, 3)), (2, 3, 45, 61), (10, 3, 7, 7)),
    "patches": (conv((16, 16), (0, 0)), (1, 3, 64, 150), (24, 3, 16, 16)),
    "depthwise": (conv((1, 1), (1, (0, 2)), groups=40), (2, 40, 30, 27), (40, 1, 3, 3)),
    "multiplier, dilated": (conv((2, 2), (4, 4), (4, 3), groups=16), (2, 16, 50, 41), (48, 1, 3, 5)),
    "short rows": (conv((1, 1), (1, 1), groups=2), (1, 128, 7, 3), (66, 64, 3, 3)),
    "long row": (conv((5,), (7,)), (1, 1, 100_003), (5, 1, 10)),
    "volume": (conv((2, 1, 2), (1, 2, 0), (1, 2, 1)), (1, 4, 7, 20, 37), (7, 4, 3, 3, 2)),
    "transposed single pixels": (ConvDgrad((2, 2), ((0, 0),) * 2, (1, 1), 1, (4, 3)), (9, 70, 1, 1), (70, 75, 4, 3)),
}


@pytest.mark.parametrize("case", CASES)
def test_shapes(case):
    op, x, w = CASES[case]
    check(op, [make(*x), make(*w), make(w[isinstance(op, ConvDgrad)])], "cpu.planar", last=False)


def test_transposed_single_pixels_in_channels_last():
    op, x, w = CASES["transposed single pixels"]
    check(op, [make(*x, last=True), make(*w, last=True), make(w[1])], "cpu.planar", last=True)


def test_float64_with_gaps_in_the_input_and_channels_last_weights():
    x = make(2, 12, 40, 50, dtype=torch.float64)[:, 1:10, 3:, :-5]
    check(conv((1, 2), (1, 1)), [x, make(8, 9, 3, 3, dtype=torch.float64, last=True)], "cpu.planar", last=False)


@pytest.mark.parametrize("last", [False, True])
def test_epilogue_with_two_results(last):
    formula = Formula.trace(lambda y, z, c: [(y * c + z).relu(), y], 3)
    op = Fused(conv((1, 1), (1, 1)), 2, Pointwise(formula, (DType.float32,) * 2, DType.float32))
    inputs = [make(2, 8, 30, 21), make(8, 8, 3, 3), make(2, 8, 30, 21, last=last), make(2, 8, 1, 1)]
    check(op, inputs, "cpu.planar", last=False)


def test_it_is_preferred_only_between_planar_tensors(every_target):
    op, x, w = CASES["depthwise"]
    best = min(offers(problem_of(op, [make(*x), make(*w)], last=False)), key=lambda c: (c.general, c.cost))
    assert best.engine == "cpu.planar"
    assert not offers(problem_of(op, [make(*x), make(*w)], last=True), "cpu.planar")

"""The work around cuDNN's call: Triton's kernels run in the interpreter, and ATen works out what the pattern means."""

import ctypes

import pytest
import torch

from stridewise.engines import Candidate, Declined, aten
from stridewise.engines.cuda.cudnn.engine import realigned
from stridewise.engines.cuda.cudnn.folding import fold
from stridewise.engines.cuda.cudnn.recipes import as_convolution, recipes
from stridewise.engines.cuda.triton.builder import Builder
from stridewise.engines.dtypes import FROM_TORCH, TO_TORCH
from stridewise.ir.formula import Formula
from stridewise.ir.ops import ConvDgrad, ConvWgrad, Linear
from stridewise.ir.types import DType
from tests.engines import harness
from tests.engines.cuda.support import conv, fused
from tests.engines.harness import make

pytestmark = pytest.mark.usefixtures("interpreter")


def meaning(pattern):
    """The pattern's definition, on memory that is read exactly as cuDNN is told to read it."""

    def tensor(address, spec):
        assert address % 16 == 0
        memory = (ctypes.c_char * (spec.numel * spec.dtype.size)).from_address(address)
        return torch.frombuffer(memory, dtype=TO_TORCH[spec.dtype]).as_strided(
            spec.shape, pattern.layout(spec.shape).strides
        )

    def run(addresses):
        a, b, *addends, y = map(tensor, addresses, pattern.tensors)
        total = sum(addends, aten.reference(pattern.op, a.double(), b.double())[0])
        y.copy_(total.relu() if pattern.relu else total)

    return run


def results(problem, inputs, planned=None):
    """What each recipe gives."""
    planned, found = planned or problem, {}
    for recipe in recipes(planned):
        builder, pattern = Builder(planned), recipe.pattern
        action = realigned(builder, meaning(pattern), pattern.tensors)
        recipe.add(builder, lambda b, arrays, action=action: b.add(action, [array.ref for array in arrays]))
        found[recipe.fusion] = harness.run(problem, Candidate(builder.finish), inputs)
    return found


def check(op, inputs, fusions, last=True):
    found = results(harness.problem_of(op, inputs, last=last), inputs)
    assert list(found) == fusions
    for outputs in found.values():
        for actual, wanted in zip(outputs, aten.reference(op, *(x.double() for x in inputs)), strict=True):
            roundings = 1 if actual.dtype is torch.float32 else 2  # ours, and the reference's
            assert (actual.double() - wanted).norm() <= roundings * harness.TOLERANCE[actual.dtype] * wanted.norm()


BOTH, SEPARATE = ["folded", "separate"], ["separate"]
CHANNEL, WHOLE = (6, 1, 1), (2, 6, 5, 7)
EPILOGUES = {
    "norm": (lambda y, s, t: y.fma(s, t), [CHANNEL, CHANNEL], BOTH),
    "residual": (lambda y, s, t, z: (z + y.fma(s, t)).relu(), [CHANNEL, CHANNEL, WHOLE], BOTH),
    "relu": (lambda y: y.relu(), [], BOTH),
    "scalars": (lambda y, s, t: (t - y * 0.5) * s.exp(), [(), CHANNEL], BOTH),
    "side alone": (lambda y, z: y + z, [WHOLE], BOTH),
    "scaled side": (lambda y, z: y + z * 0.5, [WHOLE], SEPARATE),
    "gelu": (lambda y, t: (y + t).gelu(), [CHANNEL], SEPARATE),
    "after relu": (lambda y, t: y.relu() + t, [CHANNEL], SEPARATE),
    "along the width": (lambda y, t: y + t, [(7,)], SEPARATE),
}


@pytest.mark.parametrize("name", EPILOGUES)
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(("dtype", "last"), [(torch.float32, False), (torch.float16, True)])
def test_epilogues(name, bias, dtype, last):
    function, shapes, fusions = EPILOGUES[name]
    inputs = [make(2, 4, 5, 7, dtype=dtype, last=last), make(6, 4, 3, 3, dtype=dtype), *[make(6, dtype=dtype)] * bias]
    inputs += [make(*shape, dtype=dtype, last=last, seed=seed) for seed, shape in enumerate(shapes)]
    check(fused(conv(), function, len(shapes), (FROM_TORCH[dtype],), arity=2 + bias), inputs, fusions, last)


@pytest.mark.parametrize("last", [False, True])
def test_layouts_that_cudnn_cannot_take_are_copied(last):
    x, w, bias = make(2, 9, 11, 14)[:, 1:5, ::2, ::2], make(4, 6, 3, 3).transpose(0, 1), make(12)[::2]
    check(conv(), [x, w, bias], BOTH, last)
    check(conv(), [x, w], SEPARATE, last)
    check(conv(kind=ConvDgrad, size=(6, 7)), [x, w.transpose(0, 1), bias], SEPARATE, last)
    check(conv(kind=ConvWgrad, taps=(3, 3)), [x, make(2, 6, 6, 7, last=True)], SEPARATE, last)


def test_a_side_input_in_another_format_is_added_afterwards():
    inputs = [make(2, 4, 5, 7, last=True), make(6, 4, 3, 3), make(*WHOLE)]
    check(fused(conv(), lambda y, z: y + z, 1), inputs, SEPARATE)


def test_two_results():
    op = fused(conv(rank=1), lambda y: (y, y.relu()), 0, (DType.float32, DType.float32))
    check(op, [make(2, 4, 9), make(6, 4, 3)], SEPARATE)


def test_misaligned_tensors_go_through_copies():
    inputs = [make(281)[1:].view(2, 4, 5, 7), make(219)[3:].view(6, 4, 3, 3), make(7)[1:]]
    check(conv(), inputs, BOTH, last=False)

    problem = harness.problem_of(conv(), inputs[:2], last=False)
    (recipe,), y = recipes(problem), torch.zeros(422)
    action = realigned(Builder(problem), meaning(recipe.pattern), recipe.pattern.tensors)
    action([inputs[0].data_ptr(), inputs[1].data_ptr(), y[1:].data_ptr()])
    torch.testing.assert_close(y[1:-1].view(WHOLE), aten.reference(conv(), *inputs[:2])[0])
    assert y[0] == y[-1] == 0


def test_int8_is_scaled_rounded_and_saturated_afterwards():
    op = fused(conv(), lambda y: (y * 2.0**-8).round().clamp(-128, 127), 0, (DType.int8,))
    inputs = [make(2, 4, 5, 7, dtype=torch.int8), make(8, 4, 3, 3, dtype=torch.int8)]
    ((y,),) = results(harness.problem_of(op, inputs, last=False), inputs).values()
    assert torch.equal(y, aten.reference(op, *inputs)[0])


def test_a_linear_layer_is_a_convolution_of_the_same_memory():
    inputs = [make(2, 5, 8), make(8, 12).t(), make(12)]
    problem = harness.problem_of(Linear(), inputs, last=False)
    for (y,) in results(problem, inputs, as_convolution(problem)).values():
        torch.testing.assert_close(y, torch.nn.functional.linear(*inputs))


@pytest.mark.parametrize("bias", [False, True])
def test_aten_writes_a_linear_layer_in_place(bias):
    inputs, y = [make(5, 2, 8).transpose(0, 1), make(12, 8), *[make(12)] * bias], torch.empty(2, 5, 12)
    with torch.autocast("cpu"):
        aten.linear_into(inputs, [y], torch.empty(0))
    torch.testing.assert_close(y, torch.nn.functional.linear(*inputs))


@pytest.mark.parametrize("function", [lambda y, z: y - y, lambda y, z: y * z, lambda y, z: y + z + z, lambda y, z: z])
def test_what_does_not_fold(function):
    with pytest.raises(Declined):
        fold(Formula.trace(function, 2), [False])

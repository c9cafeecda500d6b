"""Every target's own machine code can be emitted on any host, and its inner loops stay in registers."""

import re

import pytest
import torch

from stridewise.codegen import TARGETS, assembly
from stridewise.ir.ops import Linear
from tests.engines.cpu.conv.test_convolution import conv, fused
from tests.engines.harness import needs_kernels, offers, problem_of

pytestmark = needs_kernels
MULTIPLY_ADD = re.compile(r"\b(vfmadd\w+|fmla|vpmaddwd|vpdpbusd|sdot)\b")
VECTOR_ON_STACK = re.compile(r"%[xyz]mm.*\(%rsp\)|\(%rsp\).*%[xyz]mm|\b(ldr|str|ldp|stp|ldur|stur)\s+q\d+.*\[sp")
CASES = {
    "1x1": ("cpu.direct", conv(), (1, 256, 28, 28), (192, 256, 1, 1)),
    "strided": ("cpu.direct", conv(stride=2, pad=1), (1, 64, 56, 56), (128, 64, 3, 3)),
    "stem": ("cpu.direct", conv(stride=2, pad=3), (1, 3, 224, 224), (64, 3, 7, 7)),
    "linear": ("cpu.direct", Linear(), (200, 384), (1536, 384)),
    "winograd": ("cpu.winograd", conv(pad=1), (1, 128, 28, 28), (128, 128, 3, 3)),
    "depthwise3": ("cpu.depthwise", conv(pad=1, groups=96), (1, 96, 56, 56), (96, 1, 3, 3)),
    "depthwise7": ("cpu.depthwise", conv(pad=3, groups=96), (1, 96, 28, 28), (96, 1, 7, 7)),
}


def product_loops(text):
    """The loops of one basic block that are mostly multiply-adds on a tile of accumulators."""
    for label, body in re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)+)", text, re.MULTILINE):
        closing = re.search(rf"{re.escape(label)}\n", body)
        loop = body[: closing.end()] if closing else ""
        if len(MULTIPLY_ADD.findall(loop)) >= 12 and not re.search(r"vpslld|\bshl\s+v", loop):  # not an exponential
            yield loop


def emitted(name, case, dtype, monkeypatch):
    monkeypatch.setenv("STRIDEWISE_TARGET", name)
    engine, op, x, w = CASES[case]
    inputs = [torch.empty(x, dtype=dtype), torch.empty(w, dtype=dtype)]
    if len(x) == 4:
        inputs[0] = inputs[0].contiguous(memory_format=torch.channels_last)
    activation = (lambda y: y.gelu()) if case == "linear" else (lambda y: y.relu())
    problem = problem_of(fused(op, 2, activation, 0), inputs, last=len(x) == 4, constant=(1,))
    launch = min(offers(problem, engine), key=lambda candidate: candidate.cost).procedure.run[-1]
    return assembly(launch.kernel, launch.signature, TARGETS[name])


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("name", "register"), [("avx2", "%ymm"), ("avx512", "%zmm"), ("neon", ".4s")])
def test_inner_loops_do_not_spill(name, register, case, monkeypatch):
    loops = list(product_loops(emitted(name, case, torch.float32, monkeypatch)))
    assert loops
    for loop in loops:
        assert register in loop
        assert not VECTOR_ON_STACK.search(loop), loop


@pytest.mark.parametrize(
    ("name", "instruction"),
    [("avx2", "vpmaddwd"), ("avx2-vnni", "vpdpbusd"), ("avx512-vnni", "vpdpbusd"), ("neon-dot", "sdot")],
)
def test_int8_uses_the_dot_product_instruction(name, instruction, monkeypatch):
    loops = list(product_loops(emitted(name, "1x1", torch.int8, monkeypatch)))
    assert loops
    for loop in loops:
        assert instruction in loop
        assert not VECTOR_ON_STACK.search(loop), loop

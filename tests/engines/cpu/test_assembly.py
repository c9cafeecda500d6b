"""Every target's own machine code can be emitted on any host, and its inner loops stay in registers."""

import re
from dataclasses import replace

import pytest
import torch

from stridewise.codegen import TARGETS, assembly
from stridewise.engines.dtypes import FROM_TORCH
from stridewise.ir.ops import Linear
from stridewise.ir.types import DType
from tests.engines.cpu.conv.test_convolution import conv, fused
from tests.engines.harness import main_launch, needs_kernels, offers, problem_of

pytestmark = needs_kernels
MULTIPLY_ADD = re.compile(r"\b(vfmadd\w+|fmla|vpmaddwd|vpdpbusd|vpdpwssd|sdot|smlal2?|vdpbf16ps|bfdot)\b")
ACTIVATION = re.compile(r"vpslld|\bshl\s+v|vandps|vpmovd2m|\bfabs")  # an exponential, or GELU
VECTOR_ON_STACK = re.compile(r"%[xyz]mm.*\(%rsp\)|\(%rsp\).*%[xyz]mm|\b(ldr|str|ldp|stp|ldur|stur)\s+q\d+.*\[sp")
CASES = {
    "1x1": ("cpu.direct", conv(), (1, 256, 28, 28), (192, 256, 1, 1)),
    "strided": ("cpu.direct", conv(stride=2, pad=1), (1, 64, 56, 56), (128, 64, 3, 3)),
    "few rows": ("cpu.direct", conv(stride=2), (1, 320, 14, 14), (768, 320, 1, 1)),
    "grouped": ("cpu.depthwise", conv(pad=1, groups=20), (1, 320, 14, 14), (320, 16, 3, 3)),
    "stem": ("cpu.direct", conv(stride=2, pad=3), (1, 3, 224, 224), (64, 3, 7, 7)),
    "linear": ("cpu.direct", Linear(), (200, 384), (1536, 384)),
    "narrow": ("cpu.direct", Linear(narrow=True), (200, 384), (1536, 384)),
    "mended": ("cpu.direct", Linear(low_zero=True), (200, 384), (1536, 384)),
    "winograd": ("cpu.winograd", conv(pad=1), (1, 128, 28, 28), (128, 128, 3, 3)),
    "depthwise3": ("cpu.depthwise", conv(pad=1, groups=96), (1, 96, 56, 56), (96, 1, 3, 3)),
    "depthwise7": ("cpu.depthwise", conv(pad=3, groups=96), (1, 96, 28, 28), (96, 1, 7, 7)),
}


def product_loops(text):
    """The innermost loops that are mostly multiply-adds on a tile of accumulators: those of one block, and of one more
    that prefetches.
    """
    text = re.sub(r"\t(#|//)(NO_)?APP\n", "", text)  # what `Kernel.pinned` leaves
    blocks = dict(re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)+)", text, re.MULTILINE))
    for (label, body), following in zip(blocks.items(), [*list(blocks)[1:], ""], strict=True):
        heads = [label, *(head for head, code in blocks.items() if f"{label}\n" in code and is_prefetching(code))]
        jumps = [found.end() for head in heads for found in re.finditer(rf"{re.escape(head)}\n", body)]
        loop = body[: max(jumps)] if jumps else body if following in heads else ""
        if len(MULTIPLY_ADD.findall(loop)) >= 10 and not ACTIVATION.search(loop):
            yield loop


def is_prefetching(block):
    return re.search("prefetch|prfm", block) and not MULTIPLY_ADD.search(block)


def emitted(name, case, dtype, monkeypatch):
    monkeypatch.setenv("STRIDEWISE_TARGET", name)
    engine, op, x, w = CASES[case]
    inputs = [torch.empty(x, dtype=dtype), torch.empty(w, dtype=dtype if dtype.is_floating_point else torch.int8)]
    if len(x) == 4:
        inputs[0] = inputs[0].contiguous(memory_format=torch.channels_last)
    activation = (lambda y: y.gelu()) if case == "linear" else (lambda y: y.relu())
    if dtype.is_floating_point:
        op = fused(op, 2, activation, 0, FROM_TORCH[dtype])
    else:
        op = fused(replace(op, zero_point=True), 3, lambda y: activation(y).quantize(0, 0, 255), 0, DType.uint8)
        inputs.append(torch.empty((), dtype=dtype))
    problem = problem_of(op, inputs, last=len(x) == 4, constant=(1, 2))
    launch = main_launch(min(offers(problem, engine), key=lambda candidate: candidate.cost))
    return assembly(launch.kernel, launch.signature, TARGETS[name])


@pytest.mark.parametrize("case", [case for case in CASES if case not in ("narrow", "mended")])
@pytest.mark.parametrize(("name", "register"), [("avx2", "%ymm"), ("avx512", "%zmm"), ("neon", ".4s")])
def test_inner_loops_do_not_spill(name, register, case, monkeypatch):
    loops = list(product_loops(emitted(name, case, torch.float32, monkeypatch)))
    assert loops
    for loop in loops:
        assert register in loop
        assert not VECTOR_ON_STACK.search(loop), loop


LOW_PRECISION = [
    ("avx2", torch.uint8, "vpmaddwd", ("1x1", "winograd")),
    ("avx2", torch.uint8, "vpmaddubsw", ("narrow", "mended")),
    ("avx512", torch.uint8, "vpmaddubsw", ("narrow", "mended")),
    ("avx2-vnni", torch.int8, "vpdpbusd", ("1x1", "stem")),
    ("avx2-vnni", torch.uint8, "vpdpwssd", ("winograd",)),
    ("avx512", torch.uint8, "vpmaddwd", ("strided",)),
    ("avx512-vnni", torch.uint8, "vpdpbusd", ("1x1", "strided", "stem", "depthwise3")),
    ("avx512-vnni", torch.uint8, "vpdpwssd", ("winograd",)),
    ("avx512-bf16", torch.bfloat16, "vdpbf16ps", ("strided", "linear", "depthwise7")),
    ("neon", torch.uint8, "smlal", ("1x1",)),
    ("neon-dot", torch.int8, "sdot", ("1x1", "strided", "depthwise3")),
    ("neon-bf16", torch.bfloat16, "bfdot", ("1x1", "strided", "depthwise7")),
]


@pytest.mark.parametrize(
    ("name", "dtype", "instruction", "case"), [(*row, case) for *row, cases in LOW_PRECISION for case in cases]
)
def test_low_precision_uses_the_dot_product_instruction(name, dtype, instruction, case, monkeypatch):
    loops = list(product_loops(emitted(name, case, dtype, monkeypatch)))
    assert loops
    for loop in loops:
        assert instruction in loop
        assert not VECTOR_ON_STACK.search(loop), loop

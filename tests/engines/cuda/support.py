"""Problems for a GPU, made without one."""

from stridewise import Policy, layout
from stridewise.engines import Problem, TensorSpec, registered
from stridewise.engines.cuda import device
from stridewise.ir.formula import Formula
from stridewise.ir.ops import Conv, Fused, Pointwise
from stridewise.ir.types import DType


def only_triton(**fields):
    others = [engine.name for engine in registered() if not engine.name.startswith("triton.")]
    return Policy(exclude_engines=others, **fields)


def conv(rank=2, stride=1, padding=1, dilation=1, groups=1, kind=Conv, **sizes):
    pair = padding if isinstance(padding, tuple) else (padding, padding)
    return kind((stride,) * rank, (pair,) * rank, (dilation,) * rank, groups, **sizes)


def fused(anchor, function, operands, dtypes=(DType.float32,), arity=2):
    return Fused(anchor, arity, Pointwise(Formula.trace(function, operands + 1), dtypes, dtypes[0].accumulator))


def gpu_problem(op, *shapes, dtype=DType.float16, last=True):
    dense = layout.channels_last if last else layout.contiguous

    def spec(shape, dtype):
        return TensorSpec(layout.canonical(dense(shape)), dtype)

    inputs = tuple(spec(shape, dtype) for shape in shapes)
    return Problem(op, inputs, tuple(spec(*y) for y in op.infer(*(x.type for x in inputs))), "cuda:0")


def compile_for_hopper(source, misaligned=()):
    """The kernel's PTX, after ptxas has made machine code of it."""
    from stridewise.engines.cuda.triton import _launch

    kernel = _launch.compiled(source, device.Device("H100", 90, 132), misaligned)
    assert kernel.asm["cubin"].startswith(b"\x7fELF") and ".target sm_90" in kernel.asm["ptx"]
    return kernel.asm["ptx"]

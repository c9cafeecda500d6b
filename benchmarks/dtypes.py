"""Convolution + bias + ReLU in int8 against our float32, and in the half types against eager in the same type.

    python benchmarks/dtypes.py [--batch 1] [--rounds 7]

Ours is an untuned `Graph` plan with constant weights, on our own kernels. All are channels last but eager, which gets
the faster of its two formats. Exits with 1 if int8 or a half type is the slower in the geometric mean.
"""

import argparse
import statistics
import sys
from collections.abc import Callable

import torch
import torch.nn.functional as F

import stridewise as sw
from stridewise.bench.timing import race
from stridewise.codegen import host_target

# (input channels, output channels, size, taps, stride, groups)
Layer = tuple[int, int, int, int, int, int]
RESNET50_1X1 = [
    *[
        (a, b, size, 1, 1, 1)
        for c, size in [(64, 56), (128, 28), (256, 14), (512, 7)]
        for a, b in [(c, 4 * c), (4 * c, c)]
    ],
    (64, 64, 56, 1, 1, 1),
    *[(c, c // 2, size, 1, 1, 1) for c, size in [(256, 56), (512, 28), (1024, 14)]],
    *[(c, 2 * c, size, 1, 2, 1) for c, size in [(256, 56), (512, 28), (1024, 14)]],
]
MIXED = [
    (3, 64, 224, 7, 2, 1),
    (64, 64, 56, 3, 1, 1),
    (256, 256, 14, 3, 1, 1),
    (64, 256, 56, 1, 1, 1),
    (1024, 256, 14, 1, 1, 1),
    (144, 144, 56, 3, 1, 144),
    (384, 384, 14, 7, 1, 384),
]


def operands(layer: Layer, batch: int, dtype: torch.dtype) -> list[torch.Tensor]:
    inputs, outputs, size, taps, _, groups = layer
    shapes = (batch, inputs, size, size), (outputs, inputs // groups, taps, taps)
    if dtype is torch.int8:
        x, w, bias = *(torch.randint(-128, 128, shape, dtype=dtype) for shape in shapes), torch.randn(outputs)
    else:
        x, w, bias = (torch.randn(shape).to(dtype) for shape in (*shapes, (outputs,)))
    return [x.to(memory_format=torch.channels_last), w.to(memory_format=torch.channels_last), bias]


def ours(layer: Layer, tensors: list[torch.Tensor]) -> Callable[[], object]:
    (x, w, bias), (*_, taps, stride, groups) = tensors, layer
    g, scale = sw.Graph(), 2**-10 if x.dtype is torch.int8 else 1
    X, W, B = g.tensor_like(x), g.tensor_like(w, constant=True), g.tensor_like(bias, constant=True)
    y = g.conv_fprop(X, W, taps // 2, stride, groups=groups)
    g.output(g.relu(g.bias(y if scale == 1 else g.scale(y, scale), B)), dtype=x.dtype)
    plan, arrays = g.build(sw.Policy(fallback=False)), {X: x, W: w, B: bias}

    sums = F.conv2d(x.double(), w.double(), None, stride, taps // 2, groups=groups)
    exact, (found,) = (sums * scale + bias.view(-1, 1, 1)).relu(), plan.execute(arrays)
    if x.dtype is torch.int8:
        assert torch.equal(found, (sums.float() * scale + bias.view(-1, 1, 1)).relu().round().clamp(max=127).char())
    else:
        assert (found - exact).norm() <= max(torch.finfo(x.dtype).eps, 1e-5) * exact.norm()
    return lambda: plan.execute(arrays)


def eager(layer: Layer, tensors: list[torch.Tensor], memory_format: torch.memory_format) -> Callable[[], object]:
    (x, w, bias), (*_, taps, stride, groups) = tensors, layer
    x, w = x.contiguous(memory_format=memory_format), w.contiguous(memory_format=memory_format)
    return lambda: F.conv2d(x, w, bias, stride, taps // 2, groups=groups).relu_()


def table(headings: tuple[str, str], rows: dict[Layer, tuple[float, float]]) -> float:
    print(f"\n| Layer | {headings[0]}, ms | {headings[1]}, ms | Speed-up |\n|---|--:|--:|--:|")
    for (inputs, outputs, size, taps, stride, groups), (mine, theirs) in rows.items():
        name = f"{taps}×{taps}{' depthwise' * (groups > 1)}{'/2' * (stride > 1)}, {inputs} → {outputs} at {size}²"
        print(f"| {name} | {mine:.3f} | {theirs:.3f} | {theirs / mine:.2f} |")
    mean = statistics.geometric_mean(theirs / mine for mine, theirs in rows.values())
    print(f"| geometric mean | | | {mean:.2f} |")
    return mean


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", choices=["int8", "bfloat16", "float16"])
    options, target = parser.parse_args(), host_target()
    torch.manual_seed(0)
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {target.name}, batch {options.batch}")
    met = True
    for name in [options.only] if options.only else ["int8", "bfloat16", "float16"]:
        rows = {}
        for layer in RESNET50_1X1 if name == "int8" else MIXED:
            tensors = operands(layer, options.batch, getattr(torch, name))
            if name == "int8":
                rivals = [ours(layer, operands(layer, options.batch, torch.float32))]
            else:
                rivals = [eager(layer, tensors, form) for form in (torch.channels_last, torch.contiguous_format)]
            mine, *theirs = race([ours(layer, tensors), *rivals], options.rounds, seconds=0.002)
            rows[layer] = 1e3 * mine, 1e3 * min(theirs)
        mean = table((name, "our float32" if name == "int8" else f"eager {name}"), rows)
        met &= mean >= (2 if name == "int8" and target.byte_dot else 1)
    return not met


if __name__ == "__main__":
    sys.exit(main())

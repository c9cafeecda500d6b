"""Convolutions of every kind through `sw.functional`, with fallback=False, against eager on the same tensors.

    python benchmarks/convolutions.py [--channels-last] [--dtype float32] [--only TEXT]

Both read their weights at every call. Exits with 1 if any shape runs at less than 0.95 times eager's speed.
"""

import argparse
import functools
import statistics
import sys
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

import stridewise as sw
from stridewise.bench.timing import race

LIMIT = 0.95


class Case(NamedTuple):
    shape: tuple[int, ...]
    outputs: int
    taps: tuple[int, ...]
    transposed: bool
    options: dict[str, Any]

    @property
    def function(self) -> str:
        return f"conv{'_transpose' * self.transposed}{len(self.taps)}d"

    @property
    def weight_shape(self) -> tuple[int, ...]:
        first, second = (self.shape[1], self.outputs) if self.transposed else (self.outputs, self.shape[1])
        return (first, second // self.options.get("groups", 1), *self.taps)

    def __str__(self) -> str:
        shape, taps = ("×".join(map(str, sizes)) for sizes in (self.shape, self.taps))
        options = "".join(f", {name} {value}" for name, value in self.options.items())
        return f"{self.function} | {shape} | {self.outputs} of {taps}{options}"


def conv(shape: tuple[int, ...], outputs: int, taps: Any, transposed: bool = False, **options: Any) -> Case:
    return Case(shape, outputs, (taps,) * (len(shape) - 2) if isinstance(taps, int) else taps, transposed, options)


up = functools.partial(conv, transposed=True)
CASES = [
    # Speech encoders, vocoders and temporal convolution networks
    conv((1, 1, 80000), 512, 10, stride=5),
    conv((1, 512, 8000), 512, 3, stride=2),
    conv((1, 512, 500), 512, 2, stride=2),
    conv((1, 768, 250), 768, 128, padding=64, groups=16),
    conv((1, 80, 3000), 384, 3, padding=1),
    conv((4, 128, 2000), 128, 7, padding="same", dilation=3),
    conv((1, 64, 16000), 64, 11, padding=25, dilation=5),
    conv((8, 256, 400), 256, 31, padding=15, groups=256),
    conv((4, 512, 3000), 512, 3, padding=16, dilation=16, groups=512),
    conv((4, 128, 3000), 512, 1),
    conv((1, 32, 40000), 1, 7, padding=3),
    conv((16, 12, 1000), 64, 16, padding="same"),
    conv((2, 128, 2000), 256, 41, stride=4, padding=20, groups=16),
    up((1, 512, 200), 256, 16, stride=8, padding=4),
    up((1, 128, 8000), 64, 4, stride=2, padding=1),
    up((2, 256, 2000), 1, 16, stride=8),
    up((4, 128, 1000), 128, 4, stride=2, padding=1, groups=128),
    # Image classifiers
    conv((1, 3, 224, 224), 64, 7, stride=2, padding=3),
    conv((8, 3, 224, 224), 32, 3, stride=2, padding=1),
    conv((4, 3, 224, 224), 96, 4, stride=4),
    conv((2, 3, 224, 224), 384, 16, stride=16),
    conv((1, 64, 56, 56), 64, 3, padding=1),
    conv((8, 128, 28, 28), 128, 3, padding=1),
    conv((1, 256, 14, 14), 256, 3, padding=1),
    conv((1, 512, 7, 7), 512, 3, padding=1),
    conv((4, 128, 56, 56), 128, 3, stride=2, padding=1),
    conv((1, 64, 56, 56), 256, 1),
    conv((8, 1024, 14, 14), 256, 1),
    conv((1, 2048, 7, 7), 512, 1),
    conv((4, 256, 56, 56), 512, 1, stride=2),
    conv((4, 128, 56, 56), 128, 3, padding=1, groups=32),
    conv((4, 336, 14, 14), 336, 3, padding=1, groups=14),
    conv((4, 240, 28, 28), 240, 1, groups=3),
    conv((4, 144, 56, 56), 144, 3, padding=1, groups=144),
    conv((4, 240, 28, 28), 240, 5, stride=2, padding=2, groups=240),
    conv((4, 96, 56, 56), 96, 7, padding=3, groups=96),
    conv((4, 32, 56, 56), 128, 3, padding=1, groups=32),
    conv((4, 128, 17, 17), 192, (1, 7), padding=(0, 3)),
    conv((4, 48, 35, 35), 64, 5, padding="same"),
    conv((64, 1, 28, 28), 32, 3, padding="valid"),
    # Segmentation, restoration and generation
    conv((1, 32, 256, 256), 32, 3, padding=1),
    conv((1, 256, 64, 64), 256, 3, padding=2, dilation=2),
    conv((1, 512, 33, 33), 256, 3, padding=12, dilation=12),
    conv((1, 320, 64, 64), 320, 3, padding=6, dilation=6, groups=320),
    conv((1, 64, 256, 256), 3, 3, padding=1),
    conv((1, 64, 256, 256), 2, 1),
    conv((2, 64, 64, 64), 64, 4, padding="same"),
    conv((4, 3, 256, 256), 3, 11, groups=3),
    up((1, 256, 32, 32), 128, 2, stride=2),
    up((1, 64, 128, 128), 32, 2, stride=2),
    up((16, 256, 8, 8), 128, 4, stride=2, padding=1),
    up((16, 64, 32, 32), 3, 4, stride=2, padding=1),
    up((16, 100, 1, 1), 512, 4),
    up((1, 128, 64, 64), 64, 3, stride=2, padding=1, output_padding=1),
    up((1, 64, 64, 64), 64, 3, padding=2, dilation=2),
    up((2, 64, 64, 64), 64, 4, stride=2, padding=1, groups=64),
    up((2, 128, 32, 32), 128, 3, stride=2, groups=4),
    # Video and volumes
    conv((1, 3, 16, 112, 112), 64, (3, 7, 7), stride=(1, 2, 2), padding=(1, 3, 3)),
    conv((1, 64, 8, 56, 56), 64, 3, padding=1),
    conv((1, 64, 16, 28, 28), 128, 3, stride=2, padding=1),
    conv((1, 512, 2, 7, 7), 512, 3, padding=1),
    conv((1, 64, 8, 28, 28), 144, (1, 3, 3), padding=(0, 1, 1)),
    conv((1, 144, 8, 28, 28), 64, (3, 1, 1), padding=(1, 0, 0)),
    conv((1, 64, 16, 28, 28), 256, 1),
    conv((1, 108, 16, 28, 28), 108, 3, padding=1, groups=108),
    conv((1, 1, 64, 64, 64), 16, 3, padding="same"),
    conv((1, 32, 24, 24, 24), 32, 3, padding=2, dilation=2),
    conv((1, 64, 16, 16, 16), 64, 3, padding=1, groups=8),
    up((1, 128, 12, 12, 12), 64, 2, stride=2),
    up((1, 32, 16, 16, 16), 32, 3, stride=2, padding=1, output_padding=1),
    up((2, 128, 8, 8, 8), 64, 4, stride=2, padding=1),
]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--channels-last", action="store_true", help="for inputs and weights; else both are contiguous")
    parser.add_argument("--dtype", default="float32", choices=("float32", "float64", "float16", "bfloat16"))
    parser.add_argument("--only", default="", help="run the cases whose row contains this text")
    parser.add_argument("--rounds", type=int, default=7, help="for each case")
    options = parser.parse_args()
    dtype = getattr(torch, options.dtype)
    torch.manual_seed(0)

    def make(*shape: int) -> torch.Tensor:
        x = torch.randn(shape, dtype=dtype)
        return x.movedim(1, -1).contiguous().movedim(-1, 1) if options.channels_last and x.ndim > 1 else x

    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {options.dtype}\n")
    print("| Function | Input | Filters | Eager, ms | stridewise, ms | Speed |\n|---|---|---|--:|--:|--:|")
    speeds = []
    for case in (case for case in CASES if options.only in str(case)):
        tensors = make(*case.shape), make(*case.weight_shape), make(case.outputs)
        eager, ours = (
            functools.partial(getattr(m, case.function), *tensors, **case.options) for m in (F, sw.functional)
        )
        with sw.use(sw.Policy(fallback=False)):
            expected, actual = eager().float(), ours().float()
            assert (actual - expected).norm() <= max(2e-5, 4 * torch.finfo(dtype).eps) * expected.norm(), case
            theirs, mine = race([eager, ours], options.rounds, seconds=0.02)
        speeds.append(theirs / mine)
        print(f"| {case} | {1e3 * theirs:.2f} | {1e3 * mine:.2f} | {speeds[-1]:.2f} |", flush=True)
    reached, mean = sum(speed >= LIMIT for speed in speeds), statistics.geometric_mean(speeds)
    print(f"\n{reached} of {len(speeds)} reach {LIMIT}; the geometric mean is {mean:.2f}, the worst {min(speeds):.2f}")
    return 0 if reached == len(speeds) else 1


if __name__ == "__main__":
    sys.exit(main())

"""Pooling on inputs of over 50 MB, against the floor of one `x.sum()` plus filling a fresh output.

    python benchmarks/pooling.py [--dtype float32] [--only TEXT] [--eager]

Exits with 1 if any case takes more than twice its floor.
"""

import argparse
import functools
import sys

import torch
import torch.nn.functional as F

import stridewise as sw
from stridewise.bench.timing import race

LIMIT = 2.0
# The function, the input's shape in float32, and the arguments after the input.
CASES = [
    ("avg_pool1d", (16, 64, 13000), (2,)),
    ("avg_pool1d", (16, 64, 13000), (10,)),
    ("avg_pool1d", (1, 2, 6600000), (400, 160)),
    ("max_pool1d", (16, 64, 13000), (3, 2, 1)),
    ("max_pool1d", (16, 64, 13000), (4,)),
    ("adaptive_avg_pool1d", (16, 64, 13000), (4000,)),
    ("adaptive_avg_pool1d", (16, 64, 13000), (1,)),
    ("adaptive_max_pool1d", (16, 64, 13000), (300,)),
    ("avg_pool2d", (17, 64, 112, 112), (2,)),
    ("avg_pool2d", (17, 64, 112, 112), (3, 2, 1)),
    ("avg_pool2d", (17, 64, 112, 112), (7,)),
    ("avg_pool2d", (4, 3, 1080, 1024), (2,)),
    ("avg_pool2d", (4, 3, 1080, 1024), (32,)),
    ("avg_pool2d", (132, 512, 14, 14), (2,)),
    ("max_pool2d", (17, 64, 112, 112), (2,)),
    ("max_pool2d", (17, 64, 112, 112), (3, 2, 1)),
    ("max_pool2d", (17, 64, 112, 112), (2, 2, 0, 1, False, True)),
    ("max_pool2d", (4, 3, 1080, 1024), (3, 2, 1)),
    ("max_pool2d", (132, 512, 14, 14), (3, 2, 1)),
    ("max_pool2d", (1600, 512, 4, 4), (2,)),
    ("adaptive_avg_pool2d", (132, 2048, 7, 7), (1,)),
    ("adaptive_avg_pool2d", (132, 2048, 7, 7), (3,)),
    ("adaptive_avg_pool2d", (2, 2048, 60, 60), (6,)),
    ("adaptive_avg_pool2d", (4, 3, 1080, 1024), (224,)),
    ("adaptive_avg_pool2d", (1, 3, 2100, 2100), (1,)),
    ("adaptive_max_pool2d", (17, 64, 112, 112), (25,)),
    ("adaptive_max_pool2d", (132, 2048, 7, 7), (1,)),
    ("avg_pool3d", (5, 64, 16, 56, 56), (2,)),
    ("avg_pool3d", (5, 64, 16, 56, 56), (3, 2, 1)),
    ("max_pool3d", (5, 64, 16, 56, 56), (2,)),
    ("max_pool3d", (5, 64, 16, 56, 56), (3, 2, 1)),
    ("max_pool3d", (1, 4, 150, 150, 150), (2,)),
    ("adaptive_avg_pool3d", (5, 64, 16, 56, 56), ((3, 10, 10),)),
    ("adaptive_avg_pool3d", (5, 64, 16, 56, 56), (1,)),
    ("adaptive_max_pool3d", (5, 64, 16, 56, 56), ((4, 7, 7),)),
]


def floor(x: torch.Tensor, results: tuple[torch.Tensor, ...]) -> None:
    x.sum()
    for y in results:
        torch.empty_like(y).fill_(1)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dtype", default="float32", choices=("float32", "float64", "float16", "bfloat16"))
    parser.add_argument("--only", default="", help="run the cases whose row contains this text")
    parser.add_argument("--eager", action="store_true", help="time eager too, and compare the results with it")
    parser.add_argument("--rounds", type=int, default=15, help="for each case")
    options = parser.parse_args()
    dtype = getattr(torch, options.dtype)
    data = torch.randn(1 << 20, dtype=dtype).repeat(40)
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {options.dtype}; times over the floor\n")
    columns = ["Planar", "Channels last"] + ["Eager, planar", "Eager, channels last"] * options.eager
    print(f"| Pool | Input | {' | '.join(columns)} |\n|---|---|{'--:|' * len(columns)}")
    ratios = []
    for name, (batch, channels, *space), args in CASES:
        shape = torch.Size((batch * max(4 // dtype.itemsize, 1), channels, *space))
        label = f"{name}({', '.join(map(str, args))}) | {'×'.join(map(str, shape))}"
        if options.only not in label:
            continue
        flat, row = data[: shape.numel()], []
        for x in (flat.view(shape), flat.view(shape[0], *space, channels).movedim(-1, 1)):
            contenders = [functools.partial(getattr(module, name), x, *args) for module in (sw.functional, F)]
            with sw.use(sw.Policy(fallback=False)):
                y = contenders[0]()
                if options.eager and dtype.itemsize > 2:  # eager sums the half types in their own precision
                    torch.testing.assert_close(y, contenders[1](), rtol=1e-4, atol=1e-4)
                bound = functools.partial(floor, x, y if isinstance(y, tuple) else (y,))
                least, *times = race([bound, *contenders[: 1 + options.eager]], options.rounds, seconds=0)
            row.append([seconds / least for seconds in times])
        ratios += [ours for ours, *_ in row]
        print(f"| {label} | {' | '.join(f'{r:.2f}' for pair in zip(*row, strict=True) for r in pair)} |", flush=True)
    missed = sum(ratio > LIMIT for ratio in ratios)
    print(f"\n{len(ratios) - missed} of {len(ratios)} within {LIMIT:g} times the floor; the worst is {max(ratios):.2f}")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())

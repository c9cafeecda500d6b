"""The attention kernel alone against ATen's flash attention, and its memory at 15,000 tokens.

    python benchmarks/attention.py [--dtype float32] [--memory]

Heads are 64 wide, and lie in a joint projection. Exits with 1 if a speed-up is below its goal, or if memory grows
faster than the tokens.
"""

import argparse
import functools
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from memory import resident_mib, status_mib

import stridewise as sw
from stridewise.bench.timing import race

GOALS = {197: 1.5, 1500: 1.2}  # for the forward pass, by the number of tokens
LENGTHS = (3750, 7500, 15000)


def heads(tokens: int, count: int, dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
    return torch.randn(1, tokens, 3, count, 64, dtype=dtype).permute(2, 0, 3, 1, 4).unbind()


def both_ways(attend, qkv) -> None:
    y = attend(*qkv)
    torch.autograd.grad(y, qkv, y)


def speed(dtype: torch.dtype) -> bool:
    met, contenders = True, (sw.functional.scaled_dot_product_attention, F.scaled_dot_product_attention)
    print(f"{'tokens':>6} {'pass':>18} {'ours, ms':>9} {'ATen, ms':>9} {'ratio':>6}")
    for tokens, goal in GOALS.items():
        qkv = heads(tokens, 6, dtype)
        torch.testing.assert_close(*(attend(*qkv) for attend in contenders), rtol=0, atol=100 * torch.finfo(dtype).eps)
        leaves = [x.detach().requires_grad_() for x in qkv]
        for name, calls in (
            ("forward", [functools.partial(attend, *qkv) for attend in contenders]),
            ("forward, backward", [functools.partial(both_ways, attend, leaves) for attend in contenders]),
        ):
            ours, theirs = race(calls, rounds=11)
            print(f"{tokens:>6} {name:>18} {1e3 * ours:>9.3f} {1e3 * theirs:>9.3f} {theirs / ours:>6.2f}")
            met &= name != "forward" or theirs / ours >= goal
    return met


def peak_mib(function) -> float:
    """How far the resident memory rises above where it was."""
    before = resident_mib()
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    function()
    return status_mib("VmHWM") - before


def memory(dtype: torch.dtype) -> bool:
    attend, peaks = sw.functional.scaled_dot_product_attention, []
    both_ways(attend, [x.requires_grad_() for x in heads(100, 2, dtype)])  # compiles
    attend(*heads(100, 2, dtype))
    print(f"{'tokens':>6} {'forward, MiB':>13} {'with backward':>14} {'all scores':>11}")
    for tokens in LENGTHS:
        qkv = heads(tokens, 2, dtype)
        forward = peak_mib(functools.partial(attend, *qkv))
        peaks.append(peak_mib(functools.partial(both_ways, attend, [x.requires_grad_() for x in qkv])))
        print(f"{tokens:>6} {forward:>13.1f} {peaks[-1]:>14.1f} {2 * tokens**2 * dtype.itemsize / 2**20:>11.0f}")
    return peaks[-1] <= 1.5 * peaks[0] * LENGTHS[-1] / LENGTHS[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16", "float64"])
    parser.add_argument("--memory", action="store_true", help="measure memory instead of speed")
    options = parser.parse_args()
    return int(not (memory if options.memory else speed)(getattr(torch, options.dtype)))


if __name__ == "__main__":
    sys.exit(main())

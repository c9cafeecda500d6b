"""Compare our output strides, and FakeTensor's, with real eager's on seeded random operator calls.

    python benchmarks/strides.py [--cases 100000] [--seed 0]

Exits with 1 if any of ours differs.
"""

import argparse
import itertools
import logging
import sys
from collections import Counter
from pathlib import Path

import torch
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils._pytree import tree_map_only

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.layout.cases import FAMILIES, Case, cases, layout_of

BLOCK = 250 * len(FAMILIES)  # each block has the next seed, so that a long run can be made in parts


def fake_layouts(mode: FakeTensorMode, case: Case) -> list | None:
    """FakeTensor's answer, or None if it refuses a call that eager takes."""

    def fake(tensor: torch.Tensor) -> FakeTensor:
        meta = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        return FakeTensor(mode, meta, tensor.device)

    args, kwargs = tree_map_only(torch.Tensor, fake, (case.args, case.kwargs))
    with mode:
        try:
            return [layout_of(result) for result in Case(case.op, args, kwargs).run()]
        except (RuntimeError, IndexError, ValueError, AssertionError, TypeError, ZeroDivisionError):
            return None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    logging.disable(logging.ERROR)  # FakeTensor logs each call that it refuses
    mode, counts = FakeTensorMode(), {family: Counter() for family in FAMILIES}
    mode.cache_enabled = False  # no call comes twice
    families = list(FAMILIES)
    starts = range(0, options.cases, BLOCK)
    blocks = (cases(seed, min(BLOCK, options.cases - start)) for seed, start in enumerate(starts, options.seed))
    for index, (case, results) in enumerate(itertools.chain.from_iterable(blocks)):
        eager = [layout_of(result) for result in results]
        ours, fake = case.inferred(results), fake_layouts(mode, case)
        if ours != eager:
            print(f"{case}: eager {eager}, ours {ours}")
        # Only the strides of results that eager also returns count against FakeTensor.
        pairs = zip(fake or [], eager, strict=False)
        differs = any(f and e and f.shape == e.shape and f.strides != e.strides for f, e in pairs)
        counts[families[index % len(families)]].update(cases=1, ours=ours != eager, fake=differs, refused=fake is None)
    counts["all"] = sum(counts.values(), Counter())
    print(f"torch {torch.__version__}\n")
    print("| Family | Cases | stridewise differs | FakeTensor differs | FakeTensor raises |\n|---|--:|--:|--:|--:|")
    for family, count in counts.items():
        print(f"| {family} | " + " | ".join(f"{count[key]:,}" for key in ("cases", "ours", "fake", "refused")) + " |")
    return 1 if counts["all"]["ours"] else 0


if __name__ == "__main__":
    sys.exit(main())

"""How close the heuristics come to the tuner.

    python benchmarks/tuning.py [MODEL...] [--verbose]

It tunes each distinct convolution of the models, then times the heuristic choice, the tuned one and ATen afresh, in
turns and with cold weights. It exits with 1 on a miss.
"""

import argparse
import functools
import statistics
import sys
import tempfile
from collections.abc import Sequence

import torch
from zoo import HEADLINE

import stridewise as sw
from stridewise import engines
from stridewise.bench.models.loading import load_model
from stridewise.bench.models.spec import ModelSpec
from stridewise.bench.timing import alternate
from stridewise.engines import Candidate, Problem
from stridewise.ir.ops import Conv
from stridewise.planning import cache
from stridewise.tuning.planner import candidates, choose
from stridewise.tuning.trial import Trial, plain_torch

MAX_GAP, MIN_CANDIDATES = 1.10, 4
ROUNDS = 15


class Listener:
    """An engine that only notes what it is asked."""

    name, api_version, devices, ops = "listener", engines.API_VERSION, ("cpu",), (Conv,)

    def __init__(self) -> None:
        self.problems: dict[Problem, None] = {}

    def offer(self, problem: Problem) -> Sequence[Candidate]:
        self.problems[problem] = None
        return []


def convolutions(name: str, batch: int) -> list[Problem]:
    model, inputs = load_model(ModelSpec(name, batch), calibrate=False)
    listener = engines.register(Listener())
    torch.compiler.reset()
    sw.warmup(sw.compile(model), *inputs)
    engines.unregister(listener.name)
    return list(listener.problems)


def retime(problem: Problem, contenders: Sequence[Candidate]) -> list[float]:
    """The tuner's own times would flatter its winner, who was partly lucky."""
    with plain_torch(problem.device):
        trial = Trial(problem)
        turns = [functools.partial(trial.seconds, trial.link(candidate)) for candidate in contenders]
        return [statistics.median(times[1:]) for times in alternate(turns, 1 + ROUNDS)]


def spell(candidate: Candidate) -> str:
    return " ".join([candidate.engine, *(f"{name}={value}" for name, value in candidate.knobs.items())])


def compare(problem: Problem, verbose: bool) -> tuple[int, float, float]:
    """How many candidates are ours, heuristic / tuned, and ATen / tuned."""
    *ours, aten = candidates(problem, sw.Policy(deterministic=True))
    winner = choose(problem, sw.Policy(tune=True)).candidate
    heuristic, tuned, fallback = retime(problem, [ours[0], winner, aten])
    if verbose:
        shapes = " * ".join(str(list(spec.shape)) for spec in problem.inputs[:2])
        print(
            f"{heuristic / tuned:5.2f} {fallback / tuned:5.2f} {1e3 * tuned:7.3f} ms {len(ours):3}  {shapes} "
            f"/{problem.anchor.stride[0]}  {spell(ours[0])} -> {spell(winner)}",
            file=sys.stderr,
        )
    return len(ours), heuristic / tuned, fallback / tuned


def choices(models: Sequence[str], batch: int, verbose: bool) -> bool:
    results: dict[Problem, tuple[int, float, float]] = {}
    rows = {}
    for name in models:
        problems = convolutions(name, batch)
        results |= {problem: compare(problem, verbose) for problem in problems if problem not in results}
        rows[name] = [results[problem] for problem in problems]
    print("| Model | Convolutions | Fewest candidates | Heuristic / tuned | Worst | ATen / tuned | Least |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name, row in (rows | {"all": list(results.values())}).items():
        counts, gaps, gains = zip(*row, strict=True)
        gap, gain = statistics.geometric_mean(gaps), statistics.geometric_mean(gains)
        print(f"| {name} | {len(row)} | {min(counts)} | {gap:.3f} | {max(gaps):.2f} | {gain:.2f} | {min(gains):.2f} |")
    return gap <= MAX_GAP and min(counts) >= MIN_CANDIDATES


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--verbose", action="store_true", help="show each convolution")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        cache.store.subfolder = folder  # no stored choices, but the usual compiled kernels
        return not choices(options.models or HEADLINE, options.batch, options.verbose)


if __name__ == "__main__":
    sys.exit(main())

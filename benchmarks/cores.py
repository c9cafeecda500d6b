"""An ESTIMATE of a model's speed on many cores, from a machine that has few. Nothing here runs on more than one thread.

python benchmarks/cores.py [MODEL ...] [--batch 1]

The model is planned for each number of cores, and every launch of that plan is timed on one thread, which counts the
work that a finer cut adds. A launch is then given the time of its fullest share of items, plus a barrier, and no less
than its weights take to stream from memory. The barrier and the bandwidth are assumed. Traffic of activations between
cores, lower clocks under load and NUMA are left out, so a real machine will be slower.
"""

import math
import statistics
from typing import Annotated, Any

import torch
import typer

import stridewise as sw
from stridewise.bench.models.loading import ModelSpec, load_model
from stridewise.bench.timing import alternate, time_calls
from stridewise.engines.cpu.builder import SECONDS_PER_THREAD
from stridewise.engines.procedure import Native
from stridewise.linking.constants import is_constant
from stridewise.native.image import Bound
from stridewise.runtime import Program
from stridewise.runtime.openmp import OpenMP

CORES, RUNS = (1, 16, 64), 7
BARRIER_SECONDS = 0.5e-6  # and SECONDS_PER_THREAD for each thread that takes part


class Call:
    """What the latest call ran: its programs, and the seconds of each launch."""

    def __init__(self) -> None:
        self.programs: list[Program] = []
        self.seconds: list[float] = []
        run_program, run_image, run_on_threads = Program.run, Bound.run, OpenMP.run_on_threads

        def noted(program: Program, *arguments: Any) -> Any:
            self.programs.append(program)
            return run_program(program, *arguments)

        Program.run = noted
        Bound.run = lambda image, bases, scratch, _=None: run_image(image, bases, scratch, self.seconds)
        OpenMP.run_on_threads = lambda pool, function, argument, _: run_on_threads(pool, function, argument, 1)

    def measure(self, fast: Any, inputs: Any) -> tuple[list[float], float]:
        """Each launch's median seconds, and the median seconds of the rest of the call."""

        def turn() -> tuple[list[float], float]:
            self.programs, self.seconds = [], []
            whole = time_calls(lambda: fast(*inputs), 0)
            return self.seconds, whole - sum(self.seconds)

        runs, rest = zip(*alternate([turn], 1 + RUNS)[0][1:], strict=True)
        return [statistics.median(each) for each in zip(*runs, strict=True)], statistics.median(rest)


def estimate(programs: list[Program], seconds: list[float], cores: int, bytes_per_second: float) -> tuple[float, float]:
    """Seconds in kernels, and in barriers."""
    timings, work, barriers = iter(seconds), 0.0, 0.0
    for step in (step for program in programs for step in program.steps if not is_constant(step)):
        if not isinstance(step.procedure, Native):
            continue
        shared = alone = 0.0
        for launch in step.procedure.run:
            threads, spent = min(cores, launch.items, launch.threads or cores), next(timings)
            alone += spent
            shared += spent * math.ceil(launch.items / threads) / launch.items
            barriers += (cores > 1) * (BARRIER_SECONDS + threads * SECONDS_PER_THREAD)
        work += max(shared, min(alone, sum(temp.size for temp in step.procedure.kept) / bytes_per_second))
    return work, barriers


@torch.no_grad()
def main(
    names: Annotated[list[str] | None, typer.Argument(metavar="[MODEL]...")] = None,
    batch: int = 1,
    gigabytes_per_second: float = 200,
) -> None:
    """Without MODEL it takes MobileNetV2 and ResNet-50."""
    call = Call()
    print("ESTIMATES in ms, not measurements\n")
    print("| Model | Cores | Launches | Work, on one thread | Kernels | Barriers | Python | Call | Speed-up |")
    print("|---" * 9 + "|")
    for name in names or ["mobilenetv2_100", "resnet50"]:
        model, inputs = load_model(ModelSpec(name, batch), calibrate=False)
        fast, calls = sw.compile(model), []
        for cores in CORES:
            torch.set_num_threads(cores)
            seconds, rest = call.measure(fast, inputs)
            work, barriers = estimate(call.programs, seconds, cores, 1e9 * gigabytes_per_second)
            calls.append(work + barriers + rest)
            times = " | ".join(f"{1e3 * each:.2f}" for each in (sum(seconds), work, barriers, rest, calls[-1]))
            print(f"| {name} | {cores} | {len(seconds)} | {times} | {calls[0] / calls[-1]:.1f}x |", flush=True)


if __name__ == "__main__":
    typer.run(main)

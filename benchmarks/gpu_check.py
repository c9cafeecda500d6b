"""Checks values on an NVIDIA GPU, then times stridewise beside eager and Inductor, and prints one table.

    python benchmarks/gpu_check.py

It needs timm and no network, and stops within 10 minutes. Each part runs in processes of its own, so one that fails or
overruns costs its rows and not the table. The status is 1 if any row fails. `--device cpu` tries the script itself.
"""

import argparse
import contextlib
import copy
import fcntl
import functools
import multiprocessing
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from rich.console import Console
from rich.table import Table

import stridewise as sw
from stridewise.bench.models.loading import load_model
from stridewise.bench.models.spec import ModelSpec
from stridewise.bench.timing import alternate, time_calls
from stridewise.engines.cuda.device import has_extra
from stridewise.errors import StridewiseWarning
from stridewise.planning import hardware
from stridewise.testing import check, op_db
from stridewise.tuning import tuner

# Seconds from the start by which each part must be done.
VALUES_BY, COMPILED_BY, TIMED_BY, ALL_BY = 140, 400, 535, 580
DATABASE_SECONDS = 110
CONVOLUTIONAL = ("resnet50", "convnext_tiny", "mobilenetv2_100", "efficientnet_b0")
OVER_INDUCTOR = 1.2  # the geometric mean of those, at the large batch
# Entries whose strides or indices follow rules of CUDA's own. They get more samples.
BY_DEVICE = ("max_pool", "conv_transpose", "batch_norm", "group_norm", "shuffle", "roll", "pad", "interpolate", "leaky")
JUDGED = "stridewise"  # the contender whose settings are Inductor's


class Row(NamedTuple):
    what: str
    result: str
    passed: bool | None = None  # None for a figure that has no target
    over_inductor: float | None = None  # if it counts towards the geometric mean


class Race(NamedTuple):
    spec: ModelSpec
    training: bool = False
    tuned: bool = False

    @property
    def name(self) -> str:
        return f"{self.spec.name}, {'training, ' * self.training}batch {self.spec.batch}"


def error(actual: torch.Tensor, wanted: torch.Tensor) -> float:
    return ((actual.double() - wanted.double()).norm() / wanted.double().norm()).item()


def flat(tensors: Any) -> torch.Tensor:
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def database(device: str, share: int, shares: int, until: float) -> tuple[int, int, list[str]]:
    """A share of the operator database: the entries and cases that there was time for, and the failures."""
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    mine, entries, cases, failures = op_db[share::shares], 0, 0, []
    again = [(info, 12) for info in mine if any(name in info.name for name in BY_DEVICE)]
    for info, limit in [(info, 2) for info in mine] + again:
        if time.time() > until:
            break
        report = check(
            info, device=device, dtypes=[torch.float32, torch.float16], checks=["values", "strides"], limit=limit
        )
        entries, cases = entries + (limit == 2), cases + sum(result.cases for result in report.results)
        failures += [failure.summary for failure in report.first_failures]
    return entries, cases, failures


def small_model(device: str) -> tuple[torch.nn.Module, torch.Tensor]:
    torch.backends.cudnn.allow_tf32 = False
    model, (x,) = load_model(ModelSpec("resnet18", 4, (3, 64, 64), device=device, channels_last=True))
    return model, x


def agreement(what: str, actual: torch.Tensor, wanted: torch.Tensor, limit: float = 1e-4) -> Row:
    found = error(actual, wanted)
    return Row(what, f"error {found:.1e}", found <= limit)


def behaviour(device: str) -> list[Row]:
    """Streams, synchronisation, the caller's CUDA graph, live weights, NaN and gradients."""
    model, x = small_model(device)
    fast = sw.compile(model)
    with torch.no_grad():
        rows = [agreement("float32 without TF32", fast(x), model(x))]
        model.bn1.weight.data.mul_(1.5)
        rows.append(agreement("a write through .data is seen", fast(x), model(x)))
        poisoned = x.clone()
        poisoned[0, 0, 0, 0] = torch.nan
        rows.append(Row("NaN lands as in eager", "", torch.equal(fast(poisoned).isnan(), model(poisoned).isnan())))
        if x.is_cuda:
            torch.cuda.synchronize()
            with torch.cuda.stream(torch.cuda.Stream()):
                torch.cuda.set_sync_debug_mode("error")
                y = fast(x)
                torch.cuda.set_sync_debug_mode("default")
            torch.cuda.synchronize()
            rows.append(agreement("another stream, with no synchronisation", y, model(x)))
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                y = fast(x)
            x.normal_()
            model.bn1.bias.data.add_(0.5)
            graph.replay()
            rows.append(agreement("the caller's CUDA graph, on new inputs and weights", y, model(x)))
    ours, eager = (flat(torch.autograd.grad(f(x).square().sum(), list(model.parameters()))) for f in (fast, model))
    return [*rows, agreement("gradients", ours, eager, 1e-3)]  # a ReLU at its kink may go either way


@torch.no_grad()
def replay(device: str) -> list[Row]:
    """`mode="reduce-overhead"`: a later call spoils no result, and weights are followed as the policy says."""
    warnings.simplefilter("error", StridewiseWarning)  # as of a capture that failed
    (model, x), rows = small_model(device), []
    for weights in ("live", "frozen"):
        fast, ours, eager = sw.compile(model, sw.Policy(weights=weights), mode="reduce-overhead"), [], []
        for call in range(8):
            if call == 4:
                model.bn1.weight.data.mul_(1.5)
                if weights == "frozen":
                    sw.refresh(fast)
            ours.append(fast(x := torch.randn_like(x)))
            eager.append(model(x))
        rows.append(agreement(f"reduce-overhead, {weights} weights that change", flat(ours), flat(eager)))
    return rows


@torch.no_grad()
def switches(device: str) -> list[Row]:
    """`torch.backends.cudnn`, and attention within a region."""
    (model, x), cudnn = small_model(device), torch.backends.cudnn
    stem = torch.nn.Sequential(model.conv1, model.bn1)
    fast = sw.compile(stem)
    cudnn.enabled = False
    rows = [Row("cudnn.enabled = False", "", all(step.engine != "cudnn" for step in sw.explain(stem, x).steps))]
    cudnn.enabled = cudnn.deterministic = cudnn.benchmark = True
    rows.append(Row("cudnn.deterministic", "", torch.equal(fast(x), fast(x)) and not tuner.measured_count()))
    cudnn.deterministic = False
    rows.append(agreement("cudnn.benchmark", fast(x), stem(x)))
    rows.append(Row("cudnn.benchmark tunes", f"{tuner.measured_count()} timed", tuner.measured_count() >= x.is_cuda))

    def attend(q: torch.Tensor) -> torch.Tensor:
        return (F.scaled_dot_product_attention(q * 2, q, q) + q) @ q.mT

    q = torch.randn(2, 4, 64, 32, device=device, dtype=torch.float16)
    regions = sw.explain(attend, q).regions
    rows.append(agreement("attention and a batched product", sw.compile(attend)(q), attend(q.float()), 2e-3))
    return [*rows, Row("they cut no region", f"{regions} region(s)", regions == 1)]


def quiet_exit(device: str) -> list[Row]:
    code = (
        f"import torch, stridewise as sw; torch.set_default_device({device!r}); torch.set_grad_enabled(False);"
        "fast = sw.compile(torch.nn.Conv2d(8, 8, 3)); fast(torch.ones(2, 8, 9, 9))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    quiet = done.returncode == 0 and "leaked" not in done.stderr
    return [Row("a process ends with nothing leaked", "" if quiet else done.stderr[-200:], quiet)]


def compression(device: str, rank: int, ranks: int, folder: str) -> list[Row]:
    """Deep Gradient Compression over NCCL, against the same steps on the CPU over gloo."""
    if device != "cpu":
        torch.cuda.set_device(device := f"cuda:{rank}")
    backend = "gloo" if device == "cpu" else "nccl"
    dist.init_process_group(backend, f"file://{folder}/ranks", rank=rank, world_size=ranks)
    changes = []
    for place, group in ((device, None), ("cpu", dist.new_group(backend="gloo"))):
        torch.manual_seed(0)
        net = torch.nn.Sequential(torch.nn.Linear(128, 256), torch.nn.Tanh(), torch.nn.Linear(256, 10))
        net.to(place, torch.float64)  # so that rounding does not change which entries are the largest
        model = torch.nn.parallel.DistributedDataParallel(net, process_group=group)
        optimizer, before = sw.distributed.DGCMomentum(model, lr=0.01, sparsity=[0.99]), flat(net.parameters())
        for batch in torch.randn(ranks, 5, 16, 128, dtype=torch.float64)[rank]:
            optimizer.zero_grad()
            model(batch.to(place)).square().mean().backward()
            optimizer.step()
        changes.append((flat(net.parameters()) - before).cpu())
    dist.destroy_process_group()
    return [agreement(f"DGC on {backend}, rank {rank} of {ranks}", *changes, 1e-9)]


def milliseconds(contenders: dict[str, Callable[[], torch.Tensor]], calls: int) -> dict[str, float]:
    """The median of 5 rounds. The contenders take turns, and a round ends when the card is idle."""

    def turn(function: Callable[[], torch.Tensor]) -> float:
        def several() -> None:
            for _ in range(calls):
                y = function()
            y.flatten()[0].item()

        function().flatten()[0].item()
        return 1e3 * time_calls(several, 0) / calls

    rounds = alternate([functools.partial(turn, function) for function in contenders.values()], 5)
    return dict(zip(contenders, map(statistics.median, rounds), strict=True))


@contextlib.contextmanager
def holding_card(folder: str, how: int) -> Iterator[None]:
    """Races compile side by side, and each is tuned and timed while no other runs. A crash frees the lock."""
    with Path(folder, "card").open("a") as lock:
        fcntl.flock(lock, how)
        yield


@contextlib.contextmanager
def done_by(deadline: float) -> Iterator[None]:
    def give_up(*_: Any) -> None:
        raise TimeoutError("it did not compile in time")

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(max(int(deadline - time.time()), 1))
    try:
        yield
    finally:
        signal.alarm(0)


def inference(race: Race) -> tuple[dict[str, Callable[[], torch.Tensor]], torch.Tensor]:
    """Each contender's call, and the result in float32. At batch 1 both compilers replay CUDA graphs."""
    torch.set_grad_enabled(False)
    model, (x,) = load_model(race.spec)
    graphs = race.spec.batch == 1 and x.is_cuda
    inductor = torch.compile(model, mode="reduce-overhead" if graphs else None)

    def frozen_inductor(x: torch.Tensor) -> torch.Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        return inductor(x)

    models = {
        "eager": model,
        "Inductor": frozen_inductor,
        JUDGED: sw.compile(model, sw.Policy(weights="frozen", cuda_graphs=graphs)),
        "with defaults": sw.compile(model),
    }
    if race.tuned:
        models["tuned"] = sw.compile(model, sw.Policy(weights="frozen", tune=True))
    return {name: functools.partial(f, x) for name, f in models.items()}, copy.deepcopy(model).float()(x.float())


def training(race: Race) -> tuple[dict[str, Callable[[], torch.Tensor]], torch.Tensor]:
    """Each contender's step under autocast, which gives the first layer's gradient, and that gradient in float32."""
    model, (x,) = load_model(race.spec)
    with torch.no_grad():
        labels = model(x).argmin(1)

    def stepper(compile: Callable[[Any], Any], autocast: bool = True) -> Callable[[], torch.Tensor]:
        net = copy.deepcopy(model).train()
        fast, optimizer = compile(net), torch.optim.SGD(net.parameters(), lr=1e-6, momentum=0.9)

        def step() -> torch.Tensor:
            optimizer.zero_grad()
            with torch.autocast(x.device.type, getattr(torch, race.spec.dtype), enabled=autocast):
                loss = F.cross_entropy(fast(x), labels)
            loss.backward()
            optimizer.step()
            return next(net.parameters()).grad

        return step

    steps = {"eager": stepper(lambda net: net), "Inductor": stepper(torch.compile), JUDGED: stepper(sw.compile)}
    return steps, stepper(lambda net: net, autocast=False)()


def own_cache(race: Race, folder: str) -> None:
    """So that no untuned contender finds another race's tuned plans."""
    os.environ["STRIDEWISE_CACHE_DIR"] = f"{folder}/{race.name}"
    torch.backends.cudnn.allow_tf32 = False


def run_race(race: Race, folder: str, compiled_by: float, calls: int) -> list[Row]:
    from torch._inductor import config

    own_cache(race, folder)
    errors = {}

    def warm_up(name: str) -> None:
        torch.backends.cudnn.benchmark = name in ("eager", "Inductor")  # it would tune ours
        with config.patch(freezing=name == "Inductor" and not race.training):
            errors[name] = error(contenders[name](), exact)
            for _ in range(3):  # a CUDA graph is captured at the second call
                y = contenders[name]()
        torch.backends.cudnn.benchmark = False
        if not race.training:
            errors[name] = max(errors[name], error(y, exact))

    with holding_card(folder, fcntl.LOCK_SH), done_by(compiled_by):
        contenders, exact = (training if race.training else inference)(race)
        for name in contenders:
            if name != "tuned":
                warm_up(name)
    with holding_card(folder, fcntl.LOCK_EX):
        if race.tuned:
            warm_up("tuned")
        times = milliseconds(contenders, calls)

    worst = max(found for name, found in errors.items() if name not in ("eager", "Inductor"))
    right = worst <= max(2 * errors["eager"], 1e-4) and all(found == found for found in errors.values())
    speed, counts = times["Inductor"] / times[JUDGED], race.spec.batch != 1 and not race.training
    spent = ", ".join(f"{name} {time:.2f}" for name, time in times.items())
    counts = counts and race.spec.name in CONVOLUTIONAL
    return [
        Row(f"{race.name}: error", f"{worst:.1e}; eager's is {errors['eager']:.1e}", right),
        Row(f"{race.name}: ms", f"{spent}; {speed:.2f}× Inductor", speed >= 1, speed if counts else None),
    ]


def second_process(race: Race, folder: str) -> list[Row]:
    own_cache(race, folder)
    inference(race)[0]["tuned"]()
    count = tuner.measured_count()
    return [Row(f"{race.name}: a second process tunes nothing", f"{count} candidates timed", count == 0)]


def _show_warnings() -> None:
    warnings.simplefilter("always", StridewiseWarning)  # a dropped plan is reported as one


def in_processes(jobs: list[tuple[Any, ...]], until: float) -> Iterator[Any]:
    """The result of each `(function, *arguments)`, all run at once, or a failed row in its place."""
    if not jobs:
        return
    with multiprocessing.get_context("spawn").Pool(len(jobs), _show_warnings, maxtasksperchild=1) as pool:
        pending = [pool.apply_async(function, arguments) for function, *arguments in jobs]
        for (function, first, *_), result in zip(jobs, pending, strict=True):
            name = f"{function.__name__} on {getattr(first, 'name', first)}"
            try:
                yield result.get(max(until - time.time(), 0))
            except multiprocessing.TimeoutError:
                yield [Row(name, "it crashed or ran out of time", False)]
            except Exception as failure:  # it is reported, and the other parts still run
                traceback.print_exception(failure)
                yield [Row(name, repr(failure)[:200], False)]


def values(device: str, folder: str, database_by: float, until: float) -> list[Row]:
    shares, ranks = max(1, min(12, (os.cpu_count() or 1) - 4)), 2 if torch.cuda.device_count() > 1 else 1
    jobs = [(part, device) for part in (behaviour, replay, switches, quiet_exit)]
    jobs += [(compression, device, rank, ranks, folder) for rank in range(ranks)]
    jobs += [(database, device, share, shares, database_by) for share in range(shares)]
    outcomes = list(in_processes(jobs, until))
    done = [outcome for outcome in outcomes if isinstance(outcome, tuple)]
    entries, cases = sum(part[0] for part in done), sum(part[1] for part in done)
    failures = [failure for part in done for failure in part[2]]
    print(*failures, sep="\n", file=sys.stderr)
    summary = f"{entries} of {len(op_db)} entries, {cases} cases, {len(failures)} failures"
    rows = [row for outcome in outcomes if isinstance(outcome, list) for row in outcome]
    return [Row("operator database, a seeded subset", summary, entries == len(op_db) and not failures), *rows]


def races_of(args: argparse.Namespace) -> list[Race]:
    def spec(name: str, batch: int, **fields: Any) -> ModelSpec:
        return ModelSpec(name, batch, None, args.dtype, args.device, channels_last=True, **fields)

    races = [Race(spec(name, args.batch), tuned=place < args.tune) for place, name in enumerate(args.models)]
    races += [Race(spec(name, 1)) for name in args.models if args.batch != 1]
    return [*races, Race(spec(args.models[0], args.batch, autocast=args.dtype != "float32"), training=True)]


def speeds(args: argparse.Namespace, folder: str, start: float) -> list[Row]:
    races = races_of(args)
    jobs = [(run_race, race, folder, start + COMPILED_BY, args.calls) for race in races]
    rows = [row for found in in_processes(jobs, start + TIMED_BY) for row in found]
    if len(ratios := [row.over_inductor for row in rows if row.over_inductor]) == len(CONVOLUTIONAL):
        mean = statistics.geometric_mean(ratios)
        rows.append(Row("geometric mean of the convolutional nets", f"{mean:.2f}× Inductor", mean >= OVER_INDUCTOR))
    jobs = [(second_process, race, folder) for race in races if race.tuned]
    return rows + [row for found in in_processes(jobs, start + ALL_BY) for row in found]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=[*CONVOLUTIONAL, "vit_small_patch16_224"], help="timm's names")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--batch", type=int, default=64, help="besides 1")
    parser.add_argument("--dtype", default="float16")
    parser.add_argument("--tune", type=int, default=2, help="how many of the models are also tuned")
    parser.add_argument("--calls", type=int, default=20, help="in a timed round")
    parser.add_argument("--only", choices=["values", "speed"])
    parser.add_argument("--database-seconds", type=float, default=DATABASE_SECONDS)
    args = parser.parse_args()
    if args.device != "cpu" and not torch.cuda.is_available():
        parser.exit(2, "gpu_check: torch sees no NVIDIA GPU\n")
    if args.device != "cpu" and not has_extra():
        parser.exit(2, "gpu_check: it needs the cuda extra: pip install '.[cuda]'\n")

    start, rows = time.time(), []
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "2")  # the races already fill the cores
    with tempfile.TemporaryDirectory() as folder:
        os.environ["STRIDEWISE_CACHE_DIR"] = folder
        if args.only != "speed":
            until = start + (ALL_BY if args.only else VALUES_BY)
            rows += values(args.device, folder, start + args.database_seconds, until)
        if args.only != "values":
            rows += speeds(args, folder, start)

    setting = f"torch {torch.__version__}; {args.dtype}, channels last; {time.time() - start:.0f} s"
    table = Table("check", "result", "", title=f"{hardware.describe(args.device)}; {setting}")
    for row in rows:
        table.add_row(row.what, row.result, {True: "ok", False: "FAILED", None: ""}[row.passed])
    Console(width=160, markup=False).print(table)
    return int(any(row.passed is False for row in rows))


if __name__ == "__main__":
    sys.exit(main())

"""Time a training step on two ranks over a slow link: no communication, DGC, dense all-reduce, fp16 and PowerSGD.

    python benchmarks/dgc/link.py --mbit 100

The link is a rate-limited veth pair between two network namespaces, which this script creates and removes. Without
the right to do so (root, and iproute2) it measures over loopback, with no limit, and says so.
"""

import argparse
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

INTERFACE = "link0"  # exists only inside the namespaces
TARGET = 1.15
# The methods share a heap, and glibc's returning of memory would charge one of them for another's page faults.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}


def run(command: str) -> None:
    subprocess.run(command.split(), check=True, capture_output=True, text=True)


@contextmanager
def namespaces() -> Iterator[list[str]]:
    """Two new network namespaces, joined by a veth pair that disappears with them."""
    names = [f"stridewise-{os.getpid()}-{rank}" for rank in range(2)]
    with ExitStack() as undo:
        for name in names:
            run(f"ip netns add {name}")
            undo.callback(run, f"ip netns delete {name}")
        run(f"ip -n {names[0]} link add {INTERFACE} type veth peer name {INTERFACE} netns {names[1]}")
        for rank, name in enumerate(names):
            run(f"ip -n {name} address add 10.0.0.{rank + 1}/24 dev {INTERFACE}")
            run(f"ip -n {name} link set {INTERFACE} up")
            run(f"ip -n {name} link set lo up")
        yield names


def launch() -> int:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the namespaces are removed then too
    with ExitStack() as stack:
        store = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "store")
        try:
            prefixes = [["ip", "netns", "exec", name] for name in stack.enter_context(namespaces())]
            interface = INTERFACE
        except (FileNotFoundError, subprocess.CalledProcessError) as error:
            reason = str(getattr(error, "stderr", error)).strip()
            print(f"Cannot create network namespaces ({reason}): measuring over loopback, with NO rate limit.")
            prefixes, interface = [[], []], "lo"
        ranks = []
        for rank, prefix in enumerate(prefixes):
            command = [*prefix, sys.executable, __file__, *sys.argv[1:], "--rank", str(rank), "--store", store]
            process = subprocess.Popen(command, env=os.environ | KEEP_MEMORY | {"GLOO_SOCKET_IFNAME": interface})
            stack.callback(process.wait)
            stack.callback(process.kill)
            ranks.append(process)
        while None in (codes := [process.poll() for process in ranks]) and not any(codes):
            time.sleep(0.5)
        return int(any(codes))


class Stopwatch:
    """Adds up the part of a step that is not the model's own arithmetic, which a busy machine blurs far less.

    That is the time in gradient accumulators, where DDP and its hook run, and all that follows the last of them.
    """

    def __init__(self, accumulators: list) -> None:
        self._accumulators = accumulators
        self._inside = self._mark = 0.0
        for accumulator in accumulators:
            accumulator.register_prehook(self._enter)
            accumulator.register_hook(self._leave)

    def _enter(self, *_) -> None:
        self._mark = time.perf_counter()

    def _leave(self, *_) -> None:
        self._inside, self._mark = self.elapsed(), time.perf_counter()

    def elapsed(self) -> float:
        return self._inside + time.perf_counter() - self._mark

    def reset(self) -> None:
        self._inside = 0.0


def contenders(args: argparse.Namespace) -> dict[str, Callable[[], float]]:
    """One training step of each method, each on its own copy of the model. A step returns its stopwatch's time."""
    import timm
    import torch
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
    from torch.nn.parallel import DistributedDataParallel

    import stridewise as sw

    torch.manual_seed(args.rank)
    images, labels = torch.randn(args.batch, 3, args.size, args.size), torch.randint(1000, (args.batch,))
    settings = {"lr": 0.001, "momentum": 0.9}

    def stepper(name: str) -> Callable[[], float]:
        model = timm.create_model(args.model)
        if name != "no communication":
            # PowerSGD starts collectives from callbacks, which gloo survives only with a single bucket.
            model = DistributedDataParallel(model, bucket_cap_mb=1000 if name == "PowerSGD" else None)
        if name == "fp16 hook":
            model.register_comm_hook(None, default_hooks.fp16_compress_hook)
        elif name == "PowerSGD":
            state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=1, start_powerSGD_iter=2)
            model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        if name == "DGC":
            optimizer = sw.distributed.DGCMomentum(model, **settings, sparsity=[args.sparsity])
        else:
            optimizer = torch.optim.SGD(model.parameters(), **settings)

        stopwatch = Stopwatch([torch.autograd.graph.get_gradient_edge(param).node for param in model.parameters()])

        def step() -> float:
            stopwatch.reset()
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
            return stopwatch.elapsed()

        return step

    return {name: stepper(name) for name in ("no communication", "DGC", "PowerSGD", "fp16 hook", "dense all-reduce")}


def measure(args: argparse.Namespace) -> None:
    import torch
    import torch.distributed as dist

    cores = sorted(os.sched_getaffinity(0))
    own = cores[args.rank :: 2] or cores
    os.sched_setaffinity(0, own)
    torch.set_num_threads(len(own))
    dist.init_process_group("gloo", init_method=f"file://{args.store}", rank=args.rank, world_size=2)
    steps = contenders(args)
    for name, step in steps.items():
        for _ in range(3 if name == "PowerSGD" else 2):  # past the rebuilding of buckets and PowerSGD's dense start
            step()
    limited = os.environ["GLOO_SOCKET_IFNAME"] == INTERFACE
    if limited:
        burst = max(int(args.mbit * 125), 16384)  # a millisecond's worth, so that small messages get no free ride
        run(f"tc qdisc add dev {INTERFACE} root tbf rate {args.mbit}mbit burst {burst} latency 400ms")

    times: dict[str, list[float]] = {name: [] for name in steps}
    overheads: dict[str, list[float]] = {name: [] for name in steps}
    for turn in range(args.rounds):
        for name, step in list(steps.items())[:: -1 if turn % 2 else 1]:
            if turn < args.dense_rounds or name not in ("fp16 hook", "dense all-reduce"):
                dist.barrier()
                start = time.perf_counter()
                overhead = step()
                # The slower rank sets the step's time, and has the overhead that holds no waiting for the other.
                seconds = torch.tensor([time.perf_counter() - start, -overhead])
                dist.all_reduce(seconds, dist.ReduceOp.MAX)
                times[name].append(seconds[0].item())
                overheads[name].append(-seconds[1].item())
                if args.rank == 0:
                    print(f"round {turn + 1}, {name}: {1e3 * times[name][-1]:.0f} ms", file=sys.stderr, flush=True)
    dist.destroy_process_group()
    if args.rank == 0:
        print(f"{args.model}, batch {args.batch} per rank, {f'{args.mbit:g} Mbit/s' if limited else 'loopback'}")
        report(times, overheads)


def cells(seconds: list[float]) -> str:
    return f"{1e3 * statistics.median(seconds):.0f} | {1e3 * min(seconds):.0f}–{1e3 * max(seconds):.0f}"


def report(times: dict[str, list[float]], overheads: dict[str, list[float]]) -> None:
    """Print the table. A ratio is the median over rounds of the ratio within a round."""
    print("| Method | Step, ms | Range | × no communication | Exchange and update, ms | Range |")
    print("|---" * 6 + "|")
    ratios = {}
    for name, seconds in times.items():
        ratios[name] = statistics.median(a / b for a, b in zip(seconds, times["no communication"], strict=False))
        print(f"| {name} | {cells(seconds)} | {ratios[name]:.2f} | {cells(overheads[name])} |")
    print(f"DGC within {TARGET}× of no communication: {'met' if ratios['DGC'] <= TARGET else 'missed'}")
    for name in ("PowerSGD", "fp16 hook", "dense all-reduce"):
        whole, part = (sum(a < b for a, b in zip(t["DGC"], t[name], strict=False)) for t in (times, overheads))
        print(f"DGC was faster than {name} in {whole} of {len(times[name])} steps, and in {part} exchanges and updates")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--mbit", type=float, default=100, help="the link's rate in each direction")
    parser.add_argument("--model", default="resnet18", help="a timm model")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--sparsity", type=float, default=0.999)
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--dense-rounds", type=int, default=2, help="how many rounds include the two slow methods")
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--store", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if min(args.mbit, args.rounds, args.dense_rounds) <= 0:
        parser.error("--mbit, --rounds and --dense-rounds must be positive")
    if args.rank is None:
        sys.exit(launch())
    measure(args)


if __name__ == "__main__":
    main()

"""The peak memory of a training step, against eager.

    python benchmarks/training.py [MODEL...]

For a step's time, and the first step's: stridewise bench MODEL... --train --batch 8 --against inductor
"""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Annotated

import torch
import typer
from memory import status_mib, tensor_bytes
from torch import Tensor, nn

import stridewise as sw
from stridewise.bench.models.loading import ModelSpec, load_model, to_channels_last
from stridewise.runtime.memory import ArenaPool

MODELS = ["resnet18", "resnet50", "convnext_tiny", "mobilenetv2_100"]
STRICT = sw.Policy(fallback=False)

Names = Annotated[list[str] | None, typer.Argument(metavar="[MODEL]...")]
Batch = Annotated[int, typer.Option(min=2)]
FreezeNorm = Annotated[bool, typer.Option("--freeze-norm", help="Keep batch norm in eval mode.")]


def load(name: str, batch: int, freeze_norm: bool) -> tuple[nn.Module, Tensor]:
    model, (x,) = load_model(ModelSpec(name, batch), calibrate=False)
    for module in model.train().modules():
        if freeze_norm and hasattr(module, "running_mean"):
            module.eval()
    return model, x


def step(model: nn.Module, forward: Callable[[Tensor], Tensor], x: Tensor) -> None:
    model.zero_grad()
    y = forward(x)
    y.backward(torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).to(y))


def peak_bytes(name: str, batch: int, freeze_norm: bool, contender: str) -> tuple[int, int]:
    """The most that a step's tensors and workspace take at once, and the largest resident size of this process."""
    model, x = load(name, batch, freeze_norm)
    if contender == "channels last":
        model, (x,) = to_channels_last(model, (x,))
    forward = sw.compile(model, STRICT) if contender == "ours" else model
    for _ in range(2):
        step(model, forward, x)
    resident = int(2**20 * status_mib("VmHWM"))
    model.zero_grad()
    allocated = tensor_bytes(lambda: step(model, forward, x))
    return allocated + ArenaPool.shared().take(0).nbytes, resident  # the arena outlasts a step


def main(names: Names = None, batch: Batch = 8, freeze_norm: FreezeNorm = False) -> None:
    """Peak MB in tensors and in the whole process. Each contender has a process, and eager its better format."""
    print(f"{'model':<18} {'tensors':>8} {'eager':>6} {'ratio':>6} {'process':>9} {'eager':>6} {'ratio':>6}")
    failed = False
    for name in names or MODELS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
            contenders = ("ours", "contiguous", "channels last")
            ours, *eager = (pool.submit(peak_bytes, name, batch, freeze_norm, c).result() for c in contenders)
        pairs = [(mine / 1e6, min(theirs) / 1e6) for mine, *theirs in zip(ours, *eager, strict=True)]
        print(f"{name:<18}", "  ".join(f"{a:8.0f} {b:6.0f} {a / b:6.2f}" for a, b in pairs), flush=True)
        failed |= pairs[0][0] > pairs[0][1]
    raise typer.Exit(failed)


if __name__ == "__main__":
    typer.run(main)

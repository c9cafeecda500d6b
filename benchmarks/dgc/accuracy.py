"""Test accuracy on Fashion-MNIST with DGC and with dense training, over three seeds on two ranks.

python benchmarks/dgc/accuracy.py [arguments of examples/dgc_fashion_mnist.py]
"""

import re
import statistics
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "dgc_fashion_mnist.py"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]


def accuracy(seed: int, flags: list[str]) -> float:
    command = [*TORCHRUN, str(EXAMPLE), "--seed", str(seed), *flags, *sys.argv[1:]]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return float(re.findall(r"test accuracy ([\d.]+)%", output)[-1])


def main() -> None:
    print("| Training | Seed 0 | Seed 1 | Seed 2 | Mean |\n|---|---|---|---|---|")
    means = {}
    for name, flags in (("dense", ["--dense"]), ("DGC", [])):
        results = [accuracy(seed, flags) for seed in range(3)]
        means[name] = statistics.mean(results)
        print(f"| {name} | {' | '.join(f'{result:.2f}' for result in (*results, means[name]))} |", flush=True)
    print(f"DGC − dense: {means['DGC'] - means['dense']:+.2f} points (target: within 0.5)")


if __name__ == "__main__":
    main()

"""DGC's cost and its saving: the operator against one `add_`, and the bytes that a ResNet-50 step sends.

python benchmarks/dgc/cost.py [speed] [bytes]
"""

import argparse
import itertools

import torch
import torch.distributed as dist

import stridewise as sw
from stridewise.bench.timing import race


def speed(numel: int = 25_000_000, rounds: int = 15) -> None:
    torch.manual_seed(0)
    noise, sink = torch.randn(numel + 64 * rounds), torch.zeros(numel)
    uneven = noise * torch.randn(len(noise) // 5000 + 1).exp().repeat_interleave(5000)[: len(noise)]
    cases = {
        "normal gradients": (noise, {}),
        "rows of very different scale": (uneven, {}),
        "all-zero gradients": (torch.zeros_like(noise), {}),
        "Nesterov and weight decay": (noise, {"param": torch.randn(numel), "nesterov": True, "weight_decay": 1e-4}),
        "clipping": (noise, {"clip_norm": 1.0}),
    }
    print(f"{numel:,} floats at 99.9%, {torch.get_num_threads()} threads (target: 3× add_)")
    print("| Case | ms | `add_`, ms | × `add_` |\n|---|---|---|---|")

    def row(name, run, source, count):
        grads = itertools.cycle(source[64 * turn :][:numel] for turn in range(rounds))  # a new one in each step
        ours, add = race([lambda: run(next(grads)), lambda: sink.add_(next(grads))], count, seconds=0)
        print(f"| {name} | {1e3 * ours:.1f} | {1e3 * add:.1f} | {ours / add:.2f} |")

    for name, (source, options) in cases.items():
        u, v = torch.zeros(numel), torch.zeros(numel)
        row(name, lambda grad, u=u, v=v, options=options: sw.distributed.dgc(grad, u, v, **options), source, rounds)
    row("`torch.topk` alone", lambda grad: grad.topk(numel // 1000, sorted=False), noise, 3)


def sent_bytes() -> None:
    """A rank's messages have the same size in any world in which gathering pays, so one rank can count them."""
    import timm

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    print("ResNet-50 at 99.9%, one step")
    print("| `dense_below` | Dense bytes | Bytes sent | Ratio | Target |\n|---|---|---|---|---|")
    for dense_below, target in ((16384, 230), (0, 600)):
        model = torch.nn.parallel.DistributedDataParallel(timm.create_model("resnet50"))
        optimizer = sw.distributed.DGCMomentum(model, dense_below=dense_below)
        model(torch.randn(2, 3, 32, 32)).square().mean().backward()
        traffic = optimizer.last_traffic
        print(f"| {dense_below} | {traffic.dense:,} | {traffic.sent:,} | {traffic.ratio:.0f}× | {target}× |")
    dist.destroy_process_group()


def main() -> None:
    parts = {"speed": speed, "bytes": sent_bytes}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="speed|bytes")
    chosen = parser.parse_args().parts or list(parts)
    if not set(chosen) <= set(parts):
        parser.error("the parts are speed and bytes")
    for name in chosen:
        parts[name]()


if __name__ == "__main__":
    main()

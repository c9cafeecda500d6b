"""Calculate (not measure) where DGC pays: the table in docs/guide/dgc.md.

A step costs its computation plus the time its bytes take to leave a rank in ring collectives. Nothing overlaps, and
latency is ignored.
"""

import argparse

import timm
import torch

from stridewise.distributed import Traffic
from stridewise.distributed.packet import packet_bytes
from stridewise.distributed.settings import entries_sent
from stridewise.distributed.transport import gathering_pays

RANKS = (2, 4, 8, 16, 64, 256)
GBITS = (0.1, 1, 10, 25)
DENSE_BELOW = 16384


def traffic(sizes: list[int], sparsity: float, world_size: int) -> Traffic:
    total = Traffic()
    for numel in sizes:
        k = entries_sent(numel, sparsity)
        if numel >= DENSE_BELOW and gathering_pays(numel, k, torch.float32, world_size):
            total += Traffic(gathered=packet_bytes(numel, k, torch.float32))
        else:
            total += Traffic(reduced=4 * numel)
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="resnet50", help="a timm model")
    parser.add_argument("--sparsity", type=float, default=0.999)
    parser.add_argument("--compute-ms", type=float, default=250, help="a step without communication")
    parser.add_argument("--compress-ms", type=float, default=50, help="what compressing and decoding add to it")
    args = parser.parse_args()
    sizes = [param.numel() for param in timm.create_model(args.model).parameters()]

    print(f"| Ranks | Dense, MB | DGC, MB | {' | '.join(f'{rate} Gbit/s' for rate in GBITS)} |")
    print("|---" * (3 + len(GBITS)) + "|")
    for ranks in RANKS:
        dense, sparse = (
            t.on_wire(ranks) for t in (Traffic(reduced=4 * sum(sizes)), traffic(sizes, args.sparsity, ranks))
        )
        gains = [
            (args.compute_ms + 8e-6 * dense / rate) / (args.compute_ms + args.compress_ms + 8e-6 * sparse / rate)
            for rate in GBITS
        ]
        print(f"| {ranks} | {dense / 1e6:.0f} | {sparse / 1e6:.2f} | {' | '.join(f'{gain:.1f}×' for gain in gains)} |")


if __name__ == "__main__":
    main()

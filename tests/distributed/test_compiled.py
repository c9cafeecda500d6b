import torch
from torch import nn

import stridewise as sw
from tests.distributed.ranks import on_ranks
from tests.distributed.training import assert_replicas_equal, distributed, flat, from_all_ranks, loss, train


class Network(nn.Sequential):
    def forward(self, x):  # inside DDP, Dynamo skips a `forward` that is torch's own
        return super().forward(x)


def network():
    """Over a megabyte, the smallest bucket at which Dynamo splits a graph."""
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 16, 3, padding=1), nn.SiLU(), nn.Flatten(), nn.Linear(256, 520), nn.Linear(520, 520)]
    return Network(*layers, nn.Linear(520, 3))


@on_ranks(2)
def test_training_with_the_compile_backend():
    """Compiled outside DDP and inside it. Rounding may change what is selected, but not sent plus residual."""
    outside = torch.compile(distributed(network(), bucket_cap_mb=1), backend="stridewise")
    for model in (outside, distributed(sw.compile(network()), bucket_cap_mb=None)):
        optimizer = sw.distributed.DGCMomentum(model, lr=0.5, momentum=0.0, sparsity=[0.99], dense_below=0)
        eager, applied = network(), 0
        for step in range(4):
            for twin, param in zip(eager.parameters(), model.parameters(), strict=True):
                twin.detach().copy_(param)
            loss(eager, step).backward()
            train(model, optimizer, [step])
            applied = applied + flat(param.grad for param in model.parameters())
        assert_replicas_equal(model)
        held = from_all_ranks(flat(optimizer.state[param]["residual"] for param in model.parameters())).mean(0)
        produced = from_all_ranks(flat(twin.grad for twin in eager.parameters())).mean(0)
        assert (applied + held - produced).norm() <= 1e-4 * produced.norm()
        assert optimizer.compression_ratio > 60

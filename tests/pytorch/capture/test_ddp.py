"""DistributedDataParallel, for which Dynamo cuts a graph into a piece for each bucket."""

import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import stridewise as sw
from tests.distributed.ranks import on_ranks
from tests.engines.harness import needs_kernels

pytestmark = needs_kernels


def block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(True))


class UNet(nn.Module):
    """Its middle is wide enough to fill DDP's first bucket, which is 1 MB at least."""

    def __init__(self):
        super().__init__()
        self.down, self.up, self.head = block(1, 8), block(16, 8), nn.Conv2d(8, 2, 1)
        self.middle = nn.Sequential(nn.Linear(8, 512), nn.GELU(), nn.Linear(512, 512), nn.GELU(), nn.Linear(512, 8))

    def forward(self, x):
        skip = self.down(x)
        low = self.middle(F.max_pool2d(skip, 2).permute(0, 2, 3, 1)).permute(0, 3, 1, 2).contiguous()
        return self.head(self.up(torch.cat([skip, F.interpolate(low, scale_factor=2, mode="bilinear")], 1)))


def losses_of(forward, model):
    images = torch.randn(11, 1, 16, 16, generator=torch.Generator().manual_seed(dist.get_rank()))
    labels = (F.avg_pool2d(images, 3, 1, 1)[:, 0] > 0).long()
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9), []
    for x, y in list(zip(images.split(4), labels.split(4), strict=True)) * 2:
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = F.cross_entropy(forward(x), y)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses)


@on_ranks(2)
def test_a_unet_follows_eager_for_two_epochs_under_autocast_with_a_smaller_last_batch():
    torch.manual_seed(0)
    model = UNet()
    ours, eager = (DistributedDataParallel(net, bucket_cap_mb=1) for net in (model, copy.deepcopy(model)))
    actual, expected = losses_of(sw.compile(ours), ours), losses_of(eager, eager)
    print(f"rank {dist.get_rank()}: losses {actual.tolist()}, and in eager {expected.tolist()}")
    torch.testing.assert_close(actual, expected, rtol=0.01, atol=0)
    assert actual[-1] < 0.75 * actual[0]
    assert torch._dynamo.utils.counters["aot_autograd"]["total"] >= 4  # two captures, each in pieces
    mine = model.head.weight.detach()
    dist.broadcast(first := mine.clone(), 0)
    assert torch.equal(mine, first)

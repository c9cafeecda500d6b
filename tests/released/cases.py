"""What the files in data/ were made from. It runs on release 0.1.0 as well, and must not change."""

import contextlib
import os
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import stridewise as sw
from stridewise.codegen.target import Machine
from stridewise.ir import ops
from stridewise.ir.formula import Formula
from stridewise.ir.ops.count import Count
from stridewise.ir.ops.gradients import AvgPoolGrad, MaxPoolGrad, ResampleGrad
from stridewise.ir.ops.resample import EdgePad, Regroup, Upsample
from stridewise.ir.types import DType
from stridewise.planning import hardware

DATA = Path(__file__).parent / "data"
BENCH = ["bench", "tests.released.cases:small", "--size=8", "--against=eager", "--threads=1"]
BENCH += ["--rounds=2", "--round-seconds=0"]


@contextlib.contextmanager
def the_same_machine():
    """Any processor can run the AVX2 schedule, and passes here for the one that the plans were tuned on."""
    machine, threads = Machine("x86_64-unknown-linux-gnu", "haswell", frozenset({"avx2"})), torch.get_num_threads()
    with (
        mock.patch.dict(os.environ, STRIDEWISE_TARGET="avx2"),
        mock.patch.multiple(hardware, cpu_name=lambda: "Any CPU", host_machine=lambda: machine),
    ):
        hardware._cpu.cache_clear()
        torch.set_num_threads(2)
        try:
            yield
        finally:
            torch.set_num_threads(threads)
            hardware._cpu.cache_clear()


def small():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.MaxPool2d(2)).eval()


class Assorted(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.depthwise = nn.Conv2d(8, 16, 3, padding=1), nn.Conv2d(16, 16, 3, groups=16)
        self.norm, self.linear = nn.LayerNorm(16), nn.Linear(16, 4)

    def forward(self, x):
        x = F.max_pool2d(self.conv(x).relu(), 2)
        x = F.interpolate(x, scale_factor=2.0, mode="bilinear")
        x = F.avg_pool2d(self.depthwise(x), 2)
        return self.linear(self.norm(x.amax((2, 3))))


def workloads():
    """Each model, its input, and whether it is trained."""
    torch.manual_seed(0)
    trained = nn.Sequential(nn.Conv2d(8, 8, 3), nn.AvgPool2d(2), nn.Upsample(scale_factor=2.0), nn.Tanh())
    return [(Assorted().eval(), torch.randn(2, 8, 8, 8), False), (trained, torch.randn(2, 8, 8, 8), True)]


def results(model, x, train):
    with torch.set_grad_enabled(train):
        y = model(x.requires_grad_(train))
        return [y, *torch.autograd.grad(y, [x, *model.parameters()], torch.ones_like(y))] if train else [y]


def convolution():
    """The graph of relu(conv(x, w) + b), its arrays, and its result."""
    generator = torch.Generator().manual_seed(0)
    x, w, b = (torch.randn(shape, generator=generator) for shape in ((1, 16, 12, 12), (16, 16, 3, 3), (16,)))
    g = sw.Graph()
    X, W, B = g.tensor_like(x), g.tensor_like(w, constant=True), g.tensor_like(b, constant=True)
    g.output(g.relu(g.bias(g.conv_fprop(X, W, padding=1), B)))
    return g, {X: x, W: w, B: b}, F.conv2d(x.double(), w.double(), b.double(), padding=1).relu()


def operators():
    """One of every operator that can be a step, with and without its optional attributes."""
    geometry = (1, 2), ((0, 1), (2, 2)), (1, 3), 4
    formula = Formula.trace(lambda a, b: [(a * 0.5 + b).relu(), a], 2)
    pointwise = ops.Pointwise(formula, (DType.float32, DType.bfloat16), DType.float32)
    axes = ops.Window(3, 2), ops.Window(3, 2, 1, 2, True), ops.Adaptive(7)
    upsample, edge = Upsample("linear", (8,), False, (None,)), EdgePad("reflect", ((1, 2),))
    return [
        *(ops.Conv(*geometry), ops.ConvDgrad(*geometry, (5, 6)), ops.ConvWgrad(*geometry, (3, 3)), ops.Linear()),
        *(pointwise, ops.Fused(ops.Linear(), 2, pointwise), ops.Reduce("sum", (0,), pointwise)),
        *(ops.Normalize(1e-5), ops.Normalize(0.1, True), Count(5), ops.Cat(1)),
        *(ops.Pad(((0, 1),)), ops.Pad(((0, 1),), 0), ops.Pad(((0, 1),), -float("inf"))),
        *(ops.AvgPool(axes), ops.AvgPool(axes, False, 2), ops.MaxPool(axes), ops.MaxPool(axes, True)),
        *(upsample, Upsample("nearest", (8, 4), True, (2.0, 1.5), True, True), edge),
        *(Regroup(((2,), (2, 3)), ((0, 2), (1,))), ResampleGrad(upsample, (4,)), ResampleGrad(edge, (4,))),
        *(AvgPoolGrad(ops.AvgPool(axes), (9, 9, 9)), MaxPoolGrad(ops.MaxPool(axes, True), (9, 9, 9))),
    ]


def compressed(hooked):
    """A DDP model, what holds its DGC state, and its optimizer."""
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2)).double())
    settings = dict(sparsity=[0.5, 0.9], rampup_begin_step=1, rampup_step=4, dense_below=32)
    if not hooked:
        optimizer = sw.distributed.DGCMomentum(model, **settings)
        return model, optimizer, optimizer
    state = sw.distributed.DGCState(model, **settings)
    model.register_comm_hook(state, sw.distributed.dgc_hook)
    return model, state, torch.optim.SGD(model.parameters(), 0.1)


def train(model, optimizer, steps):
    for step in steps:
        x = (torch.arange(32.0, dtype=torch.float64).square() + 2 * step + dist.get_rank()).sin().view(4, 8)
        optimizer.zero_grad()
        (model(x) - x[:, :2]).square().mean().backward()
        optimizer.step()

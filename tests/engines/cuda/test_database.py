"""The operator database as a card meets it, on fake CUDA tensors and with CUDA's quirks played on the CPU."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import stridewise as sw
from stridewise.compat.tracing import fake_mode, trace
from stridewise.functional import pools
from stridewise.pytorch.capture.host_rewrites import prepare
from stridewise.pytorch.capture.partition import REASON, partition
from stridewise.pytorch.capture.whole_ops import UPSAMPLE, keep_whole
from stridewise.pytorch.reporting.bookkeeping import is_bookkeeping
from stridewise.testing import op_db
from stridewise.testing.native import Native
from stridewise.testing.runner import _Cases
from tests.engines.cuda.support import compile_for_hopper, only_triton
from tests.engines.cuda.test_conformance import conform

CARD = torch.device("cuda", 0)
CAPTURED = [info for info in op_db if isinstance(info.op, Native) and info.op.captured]
ONCE_WITHOUT_A_PLAN = ("binary_cross_entropy", "nll_loss", "cross_entropy", "fill", "mul.scalar_tensor", "interpolate")


def left_to_aten(info, count):
    left = set()
    for sample in _Cases(info, torch.float32, torch.device("cpu"), 0).samples[:count]:
        with fake_mode():
            sample = sample.map(lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=CARD))
        module = info.op.graph(sample)
        prepare(module.graph)
        nodes = partition(module, (), sw.Policy()).graph.nodes
        left |= {(str(n.target), n.meta[REASON]) for n in nodes if n.meta.get(REASON) and not is_bookkeeping(n.target)}
    return left


@pytest.mark.parametrize(
    "info",
    [pytest.param(info, marks=() if info.name in ONCE_WITHOUT_A_PLAN else pytest.mark.slow) for info in CAPTURED],
    ids=lambda info: info.name,
)
def test_an_entry_runs_on_our_engines_or_says_why_not(info):
    if torch.float32 not in info.dtypes_on(CARD):
        pytest.skip("it does not claim float32 on a GPU")
    marked = any(mark.covers("values", torch.float32, CARD) and mark.devices for mark in info.skips)
    left = left_to_aten(info, 2)
    assert bool(left) == marked, left


def test_indices_are_not_judged_by_cudas_channels_last_kernel(interpreter, monkeypatch):
    """That kernel starts each window at index 0, and keeps it where all is -inf. Ours stays within the window."""
    eager = F.max_pool2d

    def as_on_cuda(x, *args, **kwargs):
        y, indices = eager(x, *args, **kwargs)
        return y, indices.masked_fill(y == -torch.inf, 0) if x.stride(1) == 1 else indices

    def samples(make):
        return [sample for sample in info.samples(make) if sample.args[0].isinf().any()]

    info = op_db["max_pool2d"]
    x = torch.full((1, 2, 9, 20), -torch.inf).contiguous(memory_format=torch.channels_last)
    wrong, right = (pool(x, 3, 2, 1, return_indices=True)[1] for pool in (as_on_cuda, eager))
    assert (int((wrong != right).sum()), right.numel()) == (98, 100)  # as an H100 reported
    monkeypatch.setattr(F, "max_pool2d", as_on_cuda)
    report = conform(replace(info, samples=samples), dtypes=torch.float16, checks="values", layouts="cropped")
    assert [result.cases for result in report.results] == [1]


def test_max_pool1d_keeps_channels_last_on_a_gpu():
    """Only the CPU has a 1-D kernel. Eager gave these strides on an H100."""

    class Elsewhere(torch.Tensor):
        is_cpu = False

    x = torch.randn(2, 37, 3).transpose(1, 2)
    y = pools._max_pool(1, x.as_subclass(Elsewhere), 2, 2, 1, 1, False, False)
    assert y.stride() == (57, 1, 3) and torch.equal(y, F.max_pool1d(x, 2, 2, 1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_norm_of_a_constant_is_zero(dtype, interpreter):
    x = torch.full((2, 4, 5, 7), 777.7, dtype=dtype)
    with sw.use(only_triton()):
        assert not Native(F.layer_norm, captured=True)(x, (5, 7))[0].any() and not sw.functional.instance_norm(x).any()
    for source in interpreter:
        compile_for_hopper(source)


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_dynamos_interpolation_of_a_cuda_tensor_stays_whole(mode):
    module = torch.fx.symbolic_trace(lambda x: F.interpolate(x, scale_factor=2.0, mode=mode))
    with fake_mode():
        x = torch.empty(2, 3, 4, 4, device=CARD)
    for node in module.graph.nodes:
        node.meta["example_value"] = x
    keep_whole(module)
    traced = trace(lambda x: [module(x)], [x])
    assert [node.target for node in traced.graph.nodes if node.op == "call_function"] == [UPSAMPLE]

"""Changing shapes run on our kernels, without a capture, a compilation or a packing of weights for each."""

import concurrent.futures
import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters

import stridewise as sw
from stridewise.pytorch.capture import region
from stridewise.tuning.executable import Executable
from tests.pytorch.programs import assert_like_eager

STRICT = sw.Policy(fallback=False)
SHAPES = [(2, 3, 12, 10), (3, 3, 14, 17), (5, 3, 9, 21), (4, 3, 23, 11), (2, 3, 12, 10)]


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    torch.manual_seed(0)
    counters.clear()
    with torch.no_grad():
        yield


def captures():
    return counters["stats"]["unique_graphs"]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2))
        self.head = nn.Linear(8, 5)

    def forward(self, x):
        features = self.stem(x)
        return features, self.head(F.adaptive_avg_pool2d(features, 1).flatten(1))


def run(compiled, function, shapes):
    for shape in shapes:
        x = torch.randn(shape)
        assert_like_eager(compiled(x), function(x), [x])


@pytest.mark.parametrize(("dynamic", "graphs"), [(True, 1), (None, 2)], ids=["dynamic", "automatic"])
def test_batch_and_resolution(dynamic, graphs):
    model = Net().eval()
    run(sw.compile(model, STRICT, dynamic=dynamic), model, SHAPES)
    assert captures() == graphs


def test_marked_sequence_length():
    model = nn.Sequential(nn.Conv1d(4, 8, 5, padding=2), nn.GELU(), nn.Conv1d(8, 8, 3, stride=2)).eval()
    compiled = sw.compile(model, STRICT, fullgraph=True)
    for length in (20, 33, 7, 150):
        x = torch.randn(2, 4, length)
        torch._dynamo.mark_dynamic(x, 2)
        assert_like_eager(compiled(x), model(x))
    assert captures() == 1


def test_sizes_as_operands_and_results():
    def function(x):
        rows = x.relu().transpose(1, 3).reshape(x.shape[0] * x.shape[3], -1)
        return rows / x.shape[2], x[:, :, x.shape[2] // 2 :], (x + 1)[..., 1 : x.shape[3] - 2 : 2]

    run(sw.compile(function, STRICT, dynamic=True, fullgraph=True), function, SHAPES)


def test_data_dependent_sizes():
    def function(x):
        return (x[x[:, 0] > 0] * 2).t().sigmoid()

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = sw.compile(function, fullgraph=True)
        for positive in (3, 5, 0, 1):
            x = torch.rand(6, 4) + 0.1
            x[positive:, 0] = -1
            assert_like_eager(compiled(x), function(x))
    assert captures() == 1


def test_more_than_eight_kinds_of_shape_stay_compiled_in_every_thread():
    def function(x):
        return x.relu()

    compiled = sw.compile(function, STRICT, dynamic=False)
    compiled(torch.randn(1))
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(run, compiled, function, range(2, 12)).result()
    assert captures() == 11


def test_a_limit_that_the_user_set_is_kept():
    def function(x):
        return x.relu()

    with torch._dynamo.config.patch(recompile_limit=2), pytest.raises(sw.NoPlanError, match="recompile limit"):
        run(sw.compile(function, STRICT, dynamic=False), function, [2, 3, 4])


def test_plans_are_bounded(monkeypatch):
    def alive():
        gc.collect()
        return sum(type(item) is Executable for item in gc.get_objects())

    monkeypatch.setattr(region, "MAX_PLANS", 3)
    model, before = nn.Sequential(nn.Conv1d(4, 8, 3)).eval(), alive()
    compiled = sw.compile(model, STRICT, dynamic=True)
    run(compiled, model, [(2, 4, length) for length in (*range(20, 30), 20)])
    assert alive() - before <= 3

"""Sorting, masks and boxes from torch: exported with open sizes, and compiled."""

import numpy as np
import pytest
import torch
from torch.export import Dim

import stridewise as sw
from stridewise.testing.native import compile_call
from tests.engines.harness import needs_kernels
from tests.saved.harness import assert_close, eager, noise, saved

pytestmark = needs_kernels
STRICT = sw.Policy(fallback=False)


def assigned(x):
    y = x.clone()
    y[x > 0] = x[x > 0].cumsum(0)
    return y


FROM_DATA = {
    "masks": lambda x: (
        x.nonzero(),
        *torch.where(x > 0),
        x.masked_select(x[:, :1] > 0),
        x[x[:, 0] > 0] * 2,
        x[:, x[0] < 1],
    ),
    "assigned": assigned,
    "unique": lambda x: (x.unique(), *x.unique(True, True, True), *x.unique(dim=0, return_counts=True)),
    "runs": lambda x: (*x.unique_consecutive(True, True), x.unique_consecutive(dim=0)),
    "sorted": lambda x: (*x[x > 0].sort(descending=True, stable=True), x.argsort(dim=0, stable=True), x.topk(2).values),
}


@pytest.mark.parametrize("name", FROM_DATA)
def test_a_saved_model_follows_sizes_from_data(tmp_path, name):
    function = FROM_DATA[name]
    model = saved(tmp_path, function, (noise(6, 3),), dynamic_shapes=({0: Dim("n", min=1)},))
    for x in (noise(6, 3).round(), noise(1, 3).round(), noise(90, 3).round(), np.zeros((4, 3), np.float32)):
        assert_close(model(x), eager(function, x), 0)


def test_each_nan_is_unique(tmp_path):
    x = np.float32([np.nan, 1, np.nan, -0.0, 0, 1])
    function = lambda x: x.unique(return_counts=True)  # noqa: E731
    assert_close(saved(tmp_path, function, (x,))(x), eager(function, x), 0)


def test_a_compiled_model_leaves_sizes_from_data_to_aten():
    x = torch.tensor(noise(6, 3)).round()
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        for function in (FROM_DATA["masks"], assigned):
            torch.testing.assert_close(compile_call(function, sw.Policy())(x), function(x))
        with pytest.raises(sw.NoPlanError, match="depends on the values"):
            compile_call(torch.nonzero, STRICT)(x)


def test_a_compiled_model_breaks_ties_as_eager_does_and_trains():
    def function(x):
        return *x.topk(9), *x.sort(), *x.sort(stable=True), x.topk(3).values

    x, results = torch.tensor(noise(4, 300)).round().requires_grad_(), []
    for each in (function, compile_call(function, sw.Policy())):
        ys = each(x)
        loss = sum((y * torch.arange(y.shape[1])).sum() for y in ys if y.requires_grad)
        results.append([*ys, *torch.autograd.grad(loss, x)])
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_samples_stay_apart_unless_they_are_sorted_or_scattered_among_each_other(tmp_path):
    def function(x, dim=1):
        return x.scatter(dim, x.argsort(dim), x)

    x = noise(5, 5)
    assert_close(saved(tmp_path, function, (x,), batch_sizes=(1, 4))(x), eager(function, x), 0)
    for mixing in (lambda x: x.sort(0).values, lambda x: x.scatter(1, torch.zeros(1, 2, dtype=torch.long), 7.0)):
        with pytest.raises(sw.errors.ShapeError, match="independent samples"):
            saved(tmp_path, mixing, (x,), batch_sizes=(1, 4))


def boxes(count):
    low = np.abs(noise(count, 2)) * 6 - 2
    return np.concatenate([low, low + np.abs(noise(count, 2, seed=1)) * 6], 1)


def test_suppression_and_pooling_of_what_is_left(tmp_path):
    ops = pytest.importorskip("torchvision.ops")

    def function(x, places, scores):
        kept = ops.nms(places, scores, 0.1)
        return kept, ops.roi_align(x, [places[kept]], (2, 3), 0.5, aligned=True)

    n, x = Dim("n"), noise(1, 5, 9, 8)
    model = saved(tmp_path, function, (x, boxes(9), noise(9)), dynamic_shapes=(None, {0: n}, {0: n}))
    a_tenth = np.float32([[0, 0, 10, 1], [0, 0, 1, 1], [5, 5, 6, 6]])  # in float32 that is just above 0.1
    for places in (boxes(0), boxes(1), boxes(200), a_tenth):
        arrays = x, places, noise(len(places)).round(1)
        assert_close(model(*arrays), eager(function, *arrays), 1e-5)


@pytest.mark.parametrize(("count", "samples", "aligned"), [(1, 2, False), (40, -1, True)])
def test_compiled_roi_align(count, samples, aligned):
    ops = pytest.importorskip("torchvision.ops")
    x, rois = torch.tensor(noise(2, 70, 12, 9)), torch.tensor(np.c_[np.arange(count, dtype="f") % 2, boxes(count)])
    compiled, settings = compile_call(ops.roi_align, STRICT), ((3, 2), 0.8, samples, aligned)
    torch.testing.assert_close(compiled(x, rois, *settings), ops.roi_align(x, rois, *settings), check_stride=True)
    with pytest.raises(sw.errors.IndexRangeError):
        compiled(x, rois + 2, *settings)

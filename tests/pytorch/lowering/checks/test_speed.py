import torch
import torch.nn.functional as F

import stridewise as sw
from stridewise.compat.tracing import trace
from stridewise.pytorch.capture.partition import REASON, partition


def _warp(x, grid, places):
    y = F.grid_sample(x, grid, align_corners=False).scatter(1, places, 2.0)
    return [
        y.argmax(1),
        places.amax(1) + places.prod(1),
        F.pad(places, (1, 2), value=-100),
        F.pad(places > 1, (1, 0), value=True),
    ]


def _inputs():
    torch.manual_seed(0)
    return torch.randn(2, 3, 4, 5), torch.randn(2, 3, 3, 2), torch.randint(1, 3, (2, 1, 3, 3))


def test_a_compiled_model_leaves_to_aten_what_is_faster_there():
    def left(policy):
        nodes = partition(trace(_warp, _inputs()), (), policy).graph.nodes
        return [str(node.target) for node in nodes if node.meta.get(REASON)]

    assert left(sw.Policy()) == ["aten.grid_sampler_2d.default"]
    assert left(sw.Policy(fallback=False)) == []


def test_a_saved_model_runs_it_on_our_kernels(tmp_path):
    sw.export(_warp, _inputs(), tmp_path / "net.stridewise")
    results = sw.load(tmp_path / "net.stridewise")(*_inputs())
    torch.testing.assert_close(list(map(torch.from_numpy, results)), _warp(*_inputs()))

"""What a policy makes of a region on a GPU: planned on fake tensors for a described H100, and never run."""

import pytest
import torch
import torch.nn.functional as F

from stridewise import Policy
from stridewise.compat.tracing import fake_mode, trace
from stridewise.engines.staged import Staged
from stridewise.ir.ops import Attention, MatMul, Pointwise
from stridewise.linking.constants import is_constant
from stridewise.pytorch.backend import policy_of
from stridewise.pytorch.capture.partition import REASON, partition
from stridewise.pytorch.lowering.table import fake
from stridewise.runtime import Program, WeightSet

pytestmark = pytest.mark.usefixtures("h100")


def block(x, w, *statistics):
    return [F.batch_norm(F.conv2d(x, w, padding=1), *statistics).relu()]


def plan(function, shapes, policy, monkeypatch, stage="inference"):
    """The only region's plan. All tensors but the first are weights."""
    monkeypatch.setattr(Program, "bind", lambda *_: None)
    with fake_mode():
        tensors = [torch.empty(shape, dtype=torch.float16, device="cuda:0") for shape in shapes]
    module = trace(function, tensors)
    parts = partition(module, module.graph.find_nodes(op="placeholder")[1:], policy, stage)
    assert not [node.meta[REASON] for node in parts.graph.nodes if node.meta.get(REASON)]
    (region,) = parts.children()
    given, count = [fake(node) for node in region.inputs], region.weight_count
    return region._fixed(WeightSet(given[:count]), given[count:], ())


SHAPES = [(8, 64, 28, 28), (64, 64, 3, 3), *[(64,)] * 4]


def test_frozen_weights_leave_a_block_as_one_call_of_cudnn(monkeypatch):
    live, frozen = (
        plan(block, SHAPES, Policy(weights=mode, allow_notes=["down_convert_inputs"]), monkeypatch)
        for mode in ("live", "frozen")
    )
    assert not any(isinstance(p.choice.candidate.procedure, Staged) or is_constant(p.step) for p in live.planned)
    (each_call,) = (p for p in frozen.planned if not is_constant(p.step))
    staged = each_call.choice.candidate.procedure
    assert each_call.choice.candidate.knobs["fusion"] == "folded" and each_call.step.procedure is staged.rest
    assert [step.procedure for step in frozen.program.steps[-2:]] == [staged.prepare, staged.rest]


@pytest.mark.parametrize(
    ("mode", "weights", "stage", "in_place"),
    [
        ("reduce-overhead", "live", "inference", [1, 2, 3, 4, 5]),
        ("reduce-overhead", "frozen", "inference", []),
        ("reduce-overhead", "live", "forward", None),
        ("default", "live", "inference", None),
    ],
)
def test_reduce_overhead_replays_inference_and_copies_no_weight(mode, weights, stage, in_place, monkeypatch):
    replayed = plan(block, SHAPES, policy_of({"weights": weights}, mode), monkeypatch, stage).replayed
    assert (replayed and replayed._in_place) == in_place


@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn", None])
def test_attention_and_batched_products_run_on_aten_within_one_region(kernel, monkeypatch):
    def layer(x, w):
        q = F.linear(x, w)
        if kernel is None:
            y = (q @ q.mT * 0.125).softmax(-1) @ q
        else:
            rest = () if kernel == "flash" else (None, False)
            y = getattr(torch.ops.aten, f"_scaled_dot_product_{kernel}_attention")(q, q, q, *rest)[0]
        return [((y + x) @ x.mT).relu()]

    planned = plan(layer, [(2, 4, 64, 32), (32, 32)], Policy(), monkeypatch).planned
    heavy = [p for p in planned if isinstance(p.problem.anchor, Attention | MatMul)]
    assert [type(p.problem.anchor) for p in heavy] == [Attention, MatMul]
    assert {p.choice.candidate.engine for p in heavy} == {"aten"}
    assert all(p.choice.candidate.engine.startswith("triton") for p in planned if isinstance(p.problem.op, Pointwise))

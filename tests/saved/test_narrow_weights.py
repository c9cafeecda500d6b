"""Saved int8 products take the byte multiply-add only where it cannot saturate."""

import numpy as np
import pytest
from onnx import TensorProto

import stridewise as sw
from stridewise.codegen import host_target
from stridewise.ir.ops.base import anchor_of
from stridewise.saved.export import plans
from tests.onnx.support import model_of, node, saved


@pytest.mark.parametrize(("extreme", "narrow"), [(64, True), (-64, True), (65, False), (-65, False)])
def test_weights_are_narrow_only_if_all_are(extreme, narrow, tmp_path, monkeypatch):
    rng, graphs, schedule_of = np.random.default_rng(0), [], plans.schedule_of
    monkeypatch.setattr(plans, "schedule_of", lambda g, *rest: graphs.append(g) or schedule_of(g, *rest))
    w = rng.integers(-64, 65, (70, 19), np.int8)
    w[4:6, 18] = extreme
    nodes = [node("MatMulInteger", "x,w,zero", "sums"), node("Cast", "sums", to=TensorProto.FLOAT)]
    path = saved(model_of(nodes, {"x": np.zeros((9, 70), np.uint8)}, w=w, zero=np.array(7, np.uint8)), tmp_path)
    sw.export(path, np.zeros((9, 70), np.uint8), tmp_path / "model.stridewise", targets=host_target().name)
    x = rng.integers(0, 256, (9, 70), np.uint8)
    x[0] = 255
    assert [op.narrow for n in graphs[-1].nodes if (op := anchor_of(n.op)).kind == "linear"] == [narrow]
    np.testing.assert_array_equal(sw.load(tmp_path / "model.stridewise")(x), (x.astype(int) - 7) @ w)

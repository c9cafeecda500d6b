"""`sw.explain` on files."""

import numpy as np
import onnx.parser
import pytest

import stridewise as sw
from stridewise.codegen import host_target

pytestmark = pytest.mark.skipif(host_target() is None, reason="no kernels on this platform")


def write_net(folder, shape="1, 8, height, 12"):
    """relu(conv(file, w)). `numpy.savez` cannot take the input's name."""
    graph = f"(float[{shape}] file) => (float[{shape}] y) {{ a = Conv(file, w) y = Relu(a) }}"
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> g {graph}')
    weight = np.random.default_rng(0).standard_normal((8, 8, 1, 1), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    onnx.save(model, folder / "net.onnx")
    return folder / "net.onnx"


def ones(batch, height):
    return np.ones((batch, 8, height, 12), np.float32)


def test_an_onnx_file_needs_no_inputs(tmp_path):
    (step,) = sw.explain(write_net(tmp_path, "1, 8, 5, 12")).steps
    assert step.ops == ["Conv", "Relu"] and step.engine.startswith("cpu.") and step.milliseconds > 0
    assert "[1, 8, 7, 12]" in str(sw.explain(str(write_net(tmp_path)), file=ones(1, 7)))


def test_open_sizes_are_shown_with_their_ranges(tmp_path):
    assert "Open size height: from 0 up, planned for 256" in str(sw.explain(write_net(tmp_path)))
    path, ranges = tmp_path / "net.stridewise", {"height": (3, 40)}
    sw.export(write_net(tmp_path), (ones(1, 9),), path, dynamic_shapes=ranges, targets=host_target().name)
    usual, other = sw.explain(path), sw.explain(sw.load(path), ones(1, 30))
    assert (other.open_sizes, other.ranges) == ({"height": 30}, {"height": {"low": 3, "high": 40, "typical": 9}})
    assert "[1, 8, height, 12]" in other.steps[0].problem and other.milliseconds > 0
    assert (usual.steps[0].flops, other.steps[0].flops) == (2 * 8 * 8 * 9 * 12, 0)
    with pytest.raises(sw.errors.ShapeError, match="height <= 40"):
        sw.explain(path, ones(1, 41))


def test_a_loaded_onnx_model_is_explained_at_the_sizes_of_a_call(tmp_path):
    report = sw.explain(sw.load(write_net(tmp_path).read_bytes()), ones(1, 7))
    assert report.steps[0].ops == ["Conv", "Relu"] and report.open_sizes == {"height": 7}


def test_the_policy_applies_to_an_onnx_file(tmp_path):
    usual = sw.explain(write_net(tmp_path), ones(1, 5)).steps[0].engine
    report = sw.explain(write_net(tmp_path), ones(1, 5), policy=sw.Policy(exclude_engines=usual))
    assert usual not in [step.engine for step in report.steps]


def test_the_inputs_choose_a_saved_models_plan(tmp_path):
    source, path = write_net(tmp_path, "n, 8, height, 12"), tmp_path / "net.stridewise"
    sw.export(source, [(ones(1, 5),), (ones(1, 7),)], path, batch_sizes=(1, 2), targets=host_target().name)
    assert "[1, 8, 5, 12]" in str(sw.explain(path))
    assert "[2, 8, 7, 12]" in str(sw.explain(sw.load(path), ones(2, 7)))
    for inputs, options, message in [
        ([ones(3, 7)], {}, "batches of 1, 2"),
        ([ones(1, 6)], {}, "no program for"),
        ([], {"train": True}, "is for inference"),
        ([], {"policy": sw.Policy()}, "takes no policy"),
    ]:
        with pytest.raises(sw.Error, match=message):
            sw.explain(path, *inputs, **options)


def test_a_model_is_not_explained_by_the_file_that_replaced_its_own(tmp_path):
    source, path = write_net(tmp_path), tmp_path / "net.stridewise"
    sw.export(source, (ones(1, 5),), path, targets=host_target().name)
    model = sw.load(path)
    sw.export(source, (ones(1, 7),), path, targets=host_target().name)
    with pytest.raises(sw.Error, match="has been replaced"):
        sw.explain(model)

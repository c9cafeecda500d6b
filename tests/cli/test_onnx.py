import json

import pytest

from tests.onnx.support import model_of, node, random, saved


@pytest.fixture
def path(tmp_path):
    nodes = [node("Conv", "file,w", "a"), node("Relu", "a")]
    model = model_of(nodes, {"file": random(1, 8, 12, 12)}, w=random(8, 8, 1, 1))
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_param = "height"
    return saved(model, tmp_path)


def test_a_missing_size_names_the_dimension_and_the_flag(run, path):
    outcome = run("explain", path)
    assert outcome.status == 1 and "--dim height=" in outcome.err


def test_tune_then_explain(run, path):
    assert "1 steps" in run("tune", path, "--dim", "height=5", "--benchmark-limit", 1).out
    (step,) = json.loads(run("explain", path, "--dim", "height=5", "--json").out)["steps"]
    assert (step["ops"], step["source"]) == (["Conv", "Relu"], "cache")


def test_bench_checks_against_onnxruntime_and_times_it(run, path, tmp_path):
    quick = "--rounds", 2, "--round-seconds", 0, "--output", tmp_path / "out.json"
    outcome = run("bench", path, "--dim", "height=5", "--against", "onnxruntime", *quick)
    assert outcome.status == 0 and "we are" in outcome.out, outcome.err
    (case,) = json.loads((tmp_path / "out.json").read_text())["cases"]
    assert case["shapes"] == [[1, 8, 5, 12]] and case["fastest_peer"] == "onnxruntime"
    assert case["entries"]["stridewise"]["error"] < 1e-6


def test_bench_without_peers(run, path):
    outcome = run("bench", path, "--dim", "height=5", "--against", "", "--rounds", 1, "--round-seconds", 0, "--json")
    assert list(json.loads(outcome.out)["cases"][0]["entries"]) == ["stridewise"]

"""Whole runs, with real worker processes. They check what is reported, never how long it took."""

import json
import platform
import subprocess
import sys

import pytest

QUICK = ("--rounds", 2, "--round-seconds", 0, "--threads", 1)


def require(*modules):
    """Skip without importing: the runtimes are imported only where their telemetry is off."""
    from importlib.util import find_spec

    if missing := [module for module in modules if not find_spec(module)]:
        pytest.skip(f"needs {missing}")


def test_inference_beside_the_onnx_runtimes(run, tmp_path):
    require("onnx", "onnxruntime", "openvino", "matplotlib")
    peers = ("--against", "onnxruntime,openvino,saved")
    outcome = run("bench", "sample_models:pair", "-b1", "-b3", *peers, *QUICK, "--json", "--plot", tmp_path / "p.png")
    assert (outcome.status, outcome.err) == (0, "")
    report = json.loads(outcome.out)
    assert report["format_version"] == 1
    assert [case["shapes"] for case in report["cases"]] == [[[1, 4, 5, 5]] * 2, [[3, 4, 5, 5]] * 2]
    for case in report["cases"]:
        assert case["threads"] == 1
        assert list(case["entries"]) == ["stridewise", "saved", "eager", "onnxruntime", "openvino"]
        for entry in case["entries"].values():
            assert (entry["status"], len(entry["rounds_ms"])) == ("ok", 2)
            assert entry["error"] < 1e-5
    assert set(report["geometric_means"]) == {"saved", "eager", "onnxruntime", "openvino", "fastest peer"}
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


def test_failures_are_reported_and_the_run_goes_on(run, tmp_path):
    require("timm")
    from PIL import Image

    Image.effect_mandelbrot((32, 32), (-2, -1, 1, 1), 20).save(tmp_path / "photo.png")
    factories = ("crashes_in_our_worker", "missing", "differs_in_our_worker", "classifier")
    options = ("--size", 16, "--image", tmp_path / "photo.png", "--against", "eager", "-o", tmp_path / "run.json")
    outcome = run("bench", *(f"sample_models:{name}" for name in factories), *options, *QUICK)
    assert outcome.status == 1
    (line,) = outcome.err.splitlines()
    assert "has no attribute 'missing'" in line

    crashed, wrong, good = (case["entries"] for case in json.loads((tmp_path / "run.json").read_text())["cases"])
    assert (crashed["stridewise"]["status"], crashed["eager"]["status"]) == ("failed", "ok")
    assert "stridewise failed: its process ended with status 3" in outcome.out
    assert (wrong["stridewise"]["status"], wrong["stridewise"]["rounds_ms"]) == ("wrong", [])
    assert good["stridewise"]["status"] == "ok"
    assert [name for name, _ in good["stridewise"]["top_five"]] == [name for name, _ in good["eager"]["top_five"]]
    assert "top five" in outcome.out
    assert "\x1b" not in outcome.out


@pytest.mark.parametrize("name", ["net.onnx", pytest.param("sample_models:classifier", marks=pytest.mark.slow)])
def test_high_precision_is_named_beside_the_peers(run, name, tmp_path, monkeypatch):
    require("onnx", "onnxruntime")
    from tests.onnx.support import model_of, node, random

    if platform.machine() != "x86_64":
        pytest.skip("only x86 multiplies in 16-bit integers")
    monkeypatch.setenv("STRIDEWISE_TARGET", "avx2")
    model = model_of([node("MatMul", "x,w")], {"x": random(24, 256)}, w=random(256, 128))
    if name == "net.onnx":
        monkeypatch.chdir(tmp_path)
        (tmp_path / name).write_bytes(model.SerializeToString())
    outcome = run("bench", name, "--precision=high", "--against=onnxruntime", "-o", tmp_path / "run.json", *QUICK)
    assert outcome.status == 0, outcome.err
    assert "The peers ran in full float32" in " ".join(outcome.out.split())
    (case,) = json.loads((tmp_path / "run.json").read_text())["cases"]
    assert (case["precision"], case["entries"]["stridewise"]["status"]) == ("high", "ok")
    if name == "net.onnx":
        assert 1e-5 < case["entries"]["stridewise"]["error"] < 3e-4
        assert run("export", name, "--precision=high", "--target=avx2", "--no-c").status == 0
        assert '"high" precision' in run("explain", "net.stridewise").out
        assert '"high" precision' in run("explain", name, "--precision=high").out
        assert '"high" precision' not in run("explain", name).out
        assert "does not apply" in run("explain", "net.stridewise", "--precision=high").err


def test_training_checks_gradients_against_float64(run):
    outcome = run(
        "bench", "sample_models:classifier", "-b4", "--size=8", "--train", "--against=openvino", "--json", *QUICK
    )
    assert outcome.status == 0, outcome.err
    (case,) = json.loads(outcome.out)["cases"]
    assert (case["mode"], case["reference"]) == ("training", "float64")
    assert 0 < case["entries"]["stridewise"]["error"] < 1e-4
    assert case["entries"]["openvino"]["status"] == "skipped"


def test_int8_is_quantised_once_by_each_tool(run, tmp_path):
    require("torchao", "onnx", "onnxruntime")
    arguments = ("sample_models:classifier", "--size=8", "--dtype=int8", "--keep", tmp_path, "--json")
    outcome = run("bench", *arguments, "--against=onnxruntime", *QUICK)
    assert outcome.status == 0, outcome.err
    (case,) = json.loads(outcome.out)["cases"]
    assert case["reference"] == "float32"
    assert [1e-5 < entry["error"] < 0.05 for entry in case["entries"].values()] == [True] * 3
    kept = set(tmp_path.iterdir())
    assert {path.name.rpartition("-")[0] for path in kept} >= {"torchao", "onnx", "ort-QDQ", "ort-QOperator"}
    assert "int8[" in run("explain", *arguments).out
    assert set(tmp_path.iterdir()) == kept


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "peers", "error"),
    [
        ("--dtype=float32", "ncnn", 1e-5),
        ("--dtype=bfloat16", "openvino,ncnn", 0.05),
        ("--dtype=bfloat16 --autocast --train", "eager", 0.1),
        ("--train --dropout", "eager", 1e-4),
        ("--dtype=int8", "openvino,inductor", 0.05),
    ],
)
def test_each_precision_beside_its_peers(run, options, peers, error):
    require("onnx", "openvino", "nncf", "ncnn", "pnnx", "torchao")
    arguments = ("sample_models:classifier", "-b3", "--size=16", *options.split(), "--against", peers)
    (case,) = json.loads(run("bench", *arguments, "--json", *QUICK).out)["cases"]
    assert {name: entry["reason"] for name, entry in case["entries"].items() if entry["status"] != "ok"} == {}
    assert all(entry["error"] < error for entry in case["entries"].values())


@pytest.mark.slow
@pytest.mark.parametrize("options", ["--dtype=float32", "--dtype=int8", "--train"])
def test_a_text_encoder(run, tmp_path, options):
    require("transformers", "onnx", "onnxruntime", "torchao")
    from transformers import DistilBertConfig

    DistilBertConfig(dim=32, n_layers=1, n_heads=2, hidden_dim=64, vocab_size=50).save_pretrained(tmp_path)
    outcome = run("bench", tmp_path, "-b2", "--seq-len=9", options, "--against=onnxruntime", "--json", *QUICK)
    assert outcome.status == 0, outcome.err
    (case,) = json.loads(outcome.out)["cases"]
    assert case["shapes"] == [[2, 9], [2, 9]]
    assert case["entries"]["onnxruntime"]["status"] == ("skipped" if options == "--train" else "ok")


@pytest.mark.slow
def test_inductor_and_the_tuned_contender(run):
    outcome = run("bench", "sample_models:classifier", "--size=16", "--against=inductor,tuned", "--json", *QUICK)
    (case,) = json.loads(outcome.out)["cases"]
    assert {entry["status"] for entry in case["entries"].values()} == {"ok"}
    assert case["entries"]["inductor"]["settings"] == "channels last, frozen"


def test_openvino_loads_without_its_telemetry():
    require("openvino")
    script = (
        "import sys; from stridewise.bench.runners.onnx_runners import silence_telemetry; silence_telemetry();"
        "import openvino; openvino.Core();"
        "print([name for name, module in sys.modules.items() if module and 'telemetry' in name])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"

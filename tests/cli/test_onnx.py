"""The commands on ONNX files, none of which needs torch."""

import json

import pytest

import stridewise as sw
from tests.test_explaining import ones, pytestmark, write_net  # noqa: F401


@pytest.fixture
def path(tmp_path):
    return write_net(tmp_path)


def test_sizes_that_are_not_given_stay_open(run, path, tmp_path):
    assert "Open size height: from 0 up" in run("explain", path).out
    assert "'file' float32[1, 8, height, 12] -> 'y'" in run("export", path, "-o", tmp_path / "net").out
    assert [sw.load(tmp_path / "net")(ones(1, height)).shape[2] for height in (1, 77)] == [1, 77]


def test_a_range_and_a_typical_size(run, tmp_path, monkeypatch):
    path, saved = write_net(tmp_path, "n, 8, height, 12"), tmp_path / "net.stridewise"
    shown = run("export", path, "--dim", "height=4:40", "--dim", "height=9", "--dim", "file:0=:6", "-o", saved).out
    assert "n: from 0 to 6, planned for 1" in shown and "height: from 4 to 40, planned for 9" in shown
    assert json.loads(run("info", saved, "--json").out)["open"]["inputs"] == [["n", 8, "height", 12]]
    sizes = json.loads(run("explain", saved, "--dim", "height=30", "-b", 3, "--json").out)["open_sizes"]
    assert sizes == {"n": 3, "height": 30}
    assert "n: from 0 up, planned for 3" in run("explain", path, "-b", 3).out
    assert "[n, 8, 5, 12]" in run("explain", path, "--dim", "height=5").out
    monkeypatch.chdir(tmp_path)  # a long path would wrap the row's label
    shown = run("bench", saved.name, "--dim", "height=5:30", "--stream", 3, "--rounds", 1, "--round-seconds", 0).out
    assert "3 shapes" in shown and "height: from 4 to 40" in shown
    for command, file, arguments, message in [
        ("explain", saved, "--dim height=41", "height <= 40"),
        ("explain", saved, "--dim depth=4", "no open size 'depth'"),
        ("explain", saved, "--dim height=4:9", "plans are fixed"),
        ("bench", saved, "--dim height=5:", "needs an upper end"),
        ("bench", saved, "--dim height=50:60 --stream 1", "hardly any shape"),
        ("export", path, "--dim height=9:4", "from low to high"),
        ("export", path, "--dim height=4:9 --dim height=10", "must rise"),
        ("export", path, "--dim depth=4:9", "no open dimension 'depth'"),
        ("export", path, "--dim height=4:9 -b 2", "--batch is for fixed shapes"),
        ("export", path, "-b 2", "--dim height=SIZE"),
    ]:
        outcome = run(command, file, *arguments.split(), *("-o", saved) * (command == "export"))
        assert outcome.status == 1 and message in outcome.err, (arguments, outcome.err)


def test_explain(run, path):
    (step,) = json.loads(run("explain", path, "--dim", "height=5", "--json").out)["steps"]
    assert step["ops"] == ["Conv", "Relu"] and "[1, 8, 5, 12]" in step["problem"]


def test_a_repeated_dim_gives_a_program_for_each_size(run, path, tmp_path):
    dims, saved = ("--dim", "height=5", "--dim", "height=7"), tmp_path / "net.stridewise"
    assert run("export", path, *dims, "--threads", 3, "-o", saved).status == 0
    assert [sw.load(saved)(ones(1, height)).shape[2] for height in (5, 7)] == [5, 7]
    assert "planned for 3" in run("info", saved).out
    assert "[1, 8, 7, 12]" in run("explain", saved, "--program", 1).out
    assert "load and first call" in run("bench", saved, "--rounds", 1, "--round-seconds", 0).out
    for command in ("explain", "bench"):
        assert "only export takes" in run(command, path, *dims).err


def test_info_and_cache(run):
    assert "cpu.direct" in run("info").out
    assert json.loads(run("cache", "list", "--json").out)["version"] == 1


def test_bench_checks_against_onnxruntime_and_times_it(run, path, tmp_path):
    quick = "--rounds", 2, "--round-seconds", 0, "--output", tmp_path / "out.json"
    outcome = run("bench", path, "--dim", "height=5", "--against", "onnxruntime", *quick)
    assert outcome.status == 0 and "we are" in outcome.out, outcome.err
    (case,) = json.loads((tmp_path / "out.json").read_text())["cases"]
    assert case["shapes"] == [[1, 8, 5, 12]] and case["fastest_peer"] == "onnxruntime"
    assert case["entries"]["stridewise"]["error"] < 1e-6


def test_bench_checks_and_times_a_stream_of_shapes(run, path):
    quick = "--rounds", 1, "--round-seconds", 0, "--json"
    outcome = run("bench", path, "--dim", "height=2:20", "--stream", 5, "--against", "onnxruntime", *quick)
    (case,) = json.loads(outcome.out)["cases"]
    assert case["stream"] == {"calls": 5, "ranges": {"height": [2, 20]}} and case["fastest_peer"] == "onnxruntime"
    assert case["open_sizes"] == {"height": {"low": 2, "high": 20, "typical": 11}}
    assert case["entries"]["stridewise"]["error"] < 1e-6


def test_bench_without_peers(run, path):
    outcome = run("bench", path, "--dim", "height=5", "--against", "", "--rounds", 1, "--round-seconds", 0, "--json")
    assert list(json.loads(outcome.out)["cases"][0]["entries"]) == ["stridewise"]

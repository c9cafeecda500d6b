"""The commands on ONNX files, none of which needs torch."""

import json

import pytest

import stridewise as sw
from tests.test_explaining import ones, pytestmark, write_net  # noqa: F401


@pytest.fixture
def path(tmp_path):
    return write_net(tmp_path)


def test_a_missing_size_names_the_dimension_and_the_flag(run, path):
    outcome = run("explain", path)
    assert outcome.status == 1 and "--dim height=" in outcome.err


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


def test_bench_without_peers(run, path):
    outcome = run("bench", path, "--dim", "height=5", "--against", "", "--rounds", 1, "--round-seconds", 0, "--json")
    assert list(json.loads(outcome.out)["cases"][0]["entries"]) == ["stridewise"]

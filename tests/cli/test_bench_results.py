import json
import math
import subprocess
import sys

import numpy as np
import pytest

from stridewise.bench import contenders, tables, timing
from stridewise.bench.case import Case
from stridewise.bench.models.spec import ModelSpec
from stridewise.bench.results import CaseResult, Entry, Results, compare, spread
from stridewise.bench.session import Session, _tolerance, relative_error
from stridewise.bench.terminal import console
from stridewise.errors import FormatError


def case(model="net", threads=2, batch=1, **rounds):
    entries = {name: Entry(rounds_ms=times, error=1e-7, first_call_s=1.0) for name, times in rounds.items()}
    return CaseResult(model, "inference", "float32", "cpu", threads, [[batch, 3, 8, 8]], entries=entries)


def results(*cases):
    return Results({"cpu": "a CPU", "setup_jobs": 1}, list(cases))


def test_spread_ignores_a_stray_round():
    assert spread([9, 10, 10, 11, 50]) == pytest.approx(0.1)
    assert spread([3]) == 0


def test_speedups_and_their_means(capsys):
    run = results(
        case("a", stridewise=[1], tuned=[0.5], eager=[8], openvino=[2]),
        case("b", stridewise=[2], tuned=[2], eager=[4]),
    )
    assert run.cases[0].speedups() == {"tuned": 0.5, "eager": 8, "openvino": 2, "fastest peer": 2}
    assert run.geometric_means() == pytest.approx({"tuned": math.sqrt(0.5), "eager": 4, "fastest peer": 2})
    console().print(*tables.summarize(run), sep="\n")
    means = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("geometric mean"))
    assert means.split()[2:] == ["0.71x", "4.00x", "-", "2.00x"]


def test_batch_sizes_are_reported_apart(capsys):
    run = results(
        case("a", stridewise=[1], eager=[8], ncnn=[2], openvino=[3]),
        case("a", batch=8, stridewise=[1], eager=[8], ncnn=[9], openvino=[3]),
        case("b", stridewise=[1], eager=[8], ncnn=[9], openvino=[9]),
    )
    report = json.loads(run.to_json())
    assert [stored["fastest_peer"] for stored in report["cases"]] == ["ncnn", "openvino", "eager"]
    means = {batch: row["fastest peer"] for batch, row in report["geometric_means_by_batch"].items()}
    assert means == pytest.approx({"1": 4, "8": 3})
    console().print(*tables.summarize(run), sep="\n")
    one, eight = capsys.readouterr().out.split("batch 8:")
    assert "4.00x" in one
    assert "8x3x8x8" in eight
    assert "8x3x8x8" not in one


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_json_round_trip(tmp_path, encoding):
    run = results(case(stridewise=[1, 2], eager=[3, 4]))
    run.cases[0].entries["openvino"] = Entry("failed", "no luck")
    (tmp_path / "run.json").write_text(run.to_json(), encoding, newline="\r\n")
    assert Results.read(tmp_path / "run.json") == run


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "does not hold"),
        ("[]", "does not hold"),
        (json.dumps({"format_version": 99}), "version 99"),
        (results(case(stridewise=[1], eager=[2])).to_json().replace("[\n            1\n", "[0"), "does not hold"),
        (results(case(stridewise=[math.nan], eager=[2])).to_json(), "positive times"),
    ],
    ids=["truncated", "foreign", "newer", "damaged", "nan"],
)
def test_a_bad_baseline_is_refused(tmp_path, text, message):
    (tmp_path / "run.json").write_text(text)
    with pytest.raises(FormatError, match=message):
        Results.read(tmp_path / "run.json")


def test_only_a_fall_beyond_the_spread_is_a_regression():
    before = results(case(stridewise=[10] * 3, eager=[18, 20, 22]))  # 2x, with a spread of 10%
    assert not compare(case(stridewise=[10] * 3, eager=[19] * 3), before).regressed
    assert not compare(case(stridewise=[30] * 3, eager=[60] * 3), before).regressed  # a slower machine
    assert compare(case(stridewise=[10] * 3, eager=[17] * 3), before).regressed
    assert compare(case(threads=1, stridewise=[10] * 3, eager=[17] * 3), before) is None


@pytest.mark.parametrize(("ours", "status", "verdict"), [(10, 0, "ok"), (20, 1, "SLOWER")])
def test_the_baseline_decides_the_exit_status(run, tmp_path, monkeypatch, ours, status, verdict):
    (tmp_path / "before.json").write_text(results(case(stridewise=[10], eager=[30])).to_json())
    monkeypatch.setattr(Session, "measure", lambda *arguments: case(stridewise=[ours], eager=[30]))
    outcome = run("bench", "net", "--baseline", tmp_path / "before.json")
    assert outcome.status == status
    assert outcome.out.rstrip().endswith(verdict)


@pytest.mark.parametrize("stored", [{}, {"allocator": "system"}, {"allocator": "retaining"}])
def test_a_run_uses_the_allocator_of_its_baseline(run, tmp_path, monkeypatch, stored):
    before = results(case(stridewise=[10], eager=[30]))
    before.environment |= stored
    (tmp_path / "before.json").write_text(before.to_json())
    monkeypatch.setattr(Session, "measure", lambda *arguments: case(stridewise=[10], eager=[30]))
    monkeypatch.setattr(timing, "default_allocator", lambda: "retaining")
    report = json.loads(run("bench", "net", "--json", "--baseline", tmp_path / "before.json").out)
    assert report["environment"]["allocator"] == stored.get("allocator", "system")


@pytest.mark.skipif(timing.default_allocator() != "retaining", reason="needs glibc")
def test_retained_memory_is_not_faulted_in_again():
    script = """
import resource
from stridewise.bench.timing import retain_freed_memory
retain_freed_memory()
bytearray(40 << 20)  # above the size at which glibc always maps afresh
before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
bytearray(40 << 20)
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""
    assert int(subprocess.check_output([sys.executable, "-c", script])) < 10


def test_only_a_peer_with_its_own_quantiser_may_be_far_from_eager():
    int8 = Case(ModelSpec("net", dtype="int8"))
    tolerances = {name: _tolerance(int8, contender, 0.05) for name, contender in contenders.CONTENDERS.items()}
    assert (tolerances["stridewise"], tolerances["inductor"], tolerances["openvino"]) == (0.1, 0.1, math.inf)


def test_the_baseline_is_never_overwritten(run, tmp_path):
    path = tmp_path / "before.json"
    path.write_text(results().to_json())
    assert "would overwrite" in run("bench", "net", "--baseline", path, "--output", path).err


def test_relative_error():
    x = np.array([3.0, 4.0, np.nan, np.inf])
    assert relative_error([x, x * 1.1], [x, x]) == pytest.approx(0.1)
    assert relative_error([np.zeros(2)], [np.zeros(2)]) == 0
    assert relative_error([np.nan_to_num(x)], [x]) == math.inf
    assert relative_error([x * np.nan], [x]) == math.inf
    assert relative_error([x[None]], [x]) == math.inf


def test_a_missing_peer_is_skipped_with_a_reason(monkeypatch):
    monkeypatch.setattr(contenders, "find_spec", lambda name: None)
    assert "openvino is not installed" in contenders.CONTENDERS["openvino"].obstacle(Case(ModelSpec("net")))

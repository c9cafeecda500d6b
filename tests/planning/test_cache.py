import dataclasses
import errno
import json
import os
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

import stridewise as sw
from stridewise.planning import cache, hardware
from stridewise.planning.record import Key
from stridewise.tuning import tuner
from tests.planning.planted import Case, only
from tests.planning.processes import build

TUNE = sw.Policy(tune=True, benchmark_limit=2)


def in_another_process(scenario, status=0):
    command = [sys.executable, "-B", "-m", "tests.planning.processes", scenario]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=600)
    assert done.returncode == status, done.stderr
    return done.stdout and json.loads(done.stdout)


def problem_of(graph):
    return graph.build()._built.planned[0].problem


def test_a_second_process_measures_nothing_and_determinism_ignores_the_cache(case, monkeypatch):
    with_no_cache = build(deterministic=True)
    assert not cache.records()
    case.graph.build(sw.Policy(tune=True, benchmark_limit=3))
    (record,) = cache.records()
    heuristic = with_no_cache["config"]["steps"][0]["engine"]
    other = sorted(record.ranking, key=lambda timing: timing.identity.engine in (heuristic, "aten"))
    cache.current().put(dataclasses.replace(record, ranking=tuple(other)))

    second = in_another_process("second")
    assert (second["plain"]["source"], second["plain"]["measured"]) == ("cache", 0)
    assert second["plain"]["config"]["steps"][0]["engine"] == other[0].identity.engine != heuristic
    assert second["deterministic"] | {"measured": 0} == with_no_cache | {"measured": 0}


def test_the_key_omits_tune_and_the_limit(case):
    assert case.graph.build().source == "heuristic"
    tuned, before = case.graph.build(TUNE), tuner.measured_count()
    cache.forget()
    for policy in (sw.Policy(), sw.Policy(tune=True, benchmark_limit=0)):
        plan = case.graph.build(policy)
        assert (plan.source, plan.config) == ("cache", tuned.config)
    assert (tuned.source, tuner.measured_count()) == ("tuned", before)


def test_what_the_key_holds(case):
    problem = problem_of(case.graph)
    assert Key.of(dataclasses.replace(problem, dynamic=True)) == Key.of(problem)
    others = [Case(size=11), Case(dtype=torch.float64), Case(constant=True), Case(activation="silu")]
    problems = [problem, dataclasses.replace(problem, threads=99), *(problem_of(other.graph) for other in others)]
    assert len({Key.of(problem).name for problem in problems}) == len(problems)


def test_both_spellings_of_a_depthwise_weight_share_a_plan():
    graphs = []
    for strides in [(49, 49, 7, 1), (49, 1, 7, 1)]:
        graphs.append(g := sw.Graph())
        x = g.tensor_like(torch.empty(1, 16, 9, 9).to(memory_format=torch.channels_last))
        g.output(g.conv_fprop(x, g.tensor((16, 1, 7, 7), strides), padding=3, groups=16))
    assert Key.of(problem_of(graphs[0])) == Key.of(problem_of(graphs[1]))
    first, second = (g.build(TUNE) for g in graphs)
    assert (second.source, second.config) == ("cache", first.config)


def test_a_graph_and_a_compiled_model_share_choices():
    case = Case(constant=True)
    tuned = case.graph.build(TUNE)
    model = torch.nn.Sequential(torch.nn.Conv2d(8, 16, 3, padding=1), torch.nn.ReLU())
    torch.compiler.reset()
    with torch.no_grad():
        (step,) = sw.explain(model, case.x).steps
    assert (step.source, step.engine, step.knobs) == ("cache", tuned.engine, tuned.knobs)


def test_filters_apply_again_and_what_they_hid_is_measured_later(plant, case):
    plant("a")
    plant("b", notes=["fft"])
    assert case.graph.build(only("a", "b", tune=True, exclude_notes="fft")).source == "tuned"
    assert case.graph.build(only("a", "b")).engine == "a"
    assert case.graph.build(only("a", "b", tune=True)).source == "tuned"
    for name in "ab":
        plan = case.graph.build(only(name, tune=True))
        assert (plan.engine, plan.source) == (name, "cache")


def test_untuned_planning_reads_no_file(case, monkeypatch):
    Case(size=5).graph.build(TUNE)
    cache.forget()
    monkeypatch.setattr(cache.store, "get", lambda name: pytest.fail(f"read {name}"))
    assert case.graph.build().source == "heuristic"


DAMAGE = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:200]),
    "empty": lambda path: path.write_bytes(b""),
    "flipped": lambda path: path.write_bytes(path.read_bytes().replace(b"ranking", b"rankinf")),
    "newer": lambda path: cache.store.put(path.name, b'{"version": 2}'),
    "malformed": lambda path: cache.store.put(path.name, b'{"version": 1, "ranking": 3}'),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_costs_one_warning_and_heals(cache_folder, damage):
    build()
    (path,) = (cache_folder / "plans").iterdir()
    DAMAGE[damage](path)
    cache.forget()
    untuned, tuned = build(tune=False), build()
    cache.forget()
    assert [untuned["source"], tuned["source"], build()["source"]] == ["heuristic", "tuned", "cache"]
    assert (len(untuned["said"]), tuned["said"]) == (1, [])


def test_another_cpus_choices_are_kept_and_not_used(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(hardware, "describe", lambda device, target: "Another CPU")
        build()
    cache.forget()
    untuned = build(tune=False)
    assert untuned["source"] == "heuristic"
    assert ["other hardware" in message for message in untuned["said"]] == [True]
    assert build()["source"] == "tuned"
    assert len(cache.records()) == 2


def test_a_read_only_cache_still_hits(monkeypatch):
    def refuse(*args, **kwargs):  # permissions would not stop root
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    build()
    cache.forget()
    monkeypatch.setattr(Path, "mkdir", refuse)  # each write starts with it
    monkeypatch.setattr(os, "utime", refuse)
    outcomes = [build(), build(Case(size=5)), build(Case(size=5)), build(Case(size=6))]
    assert [outcome["source"] for outcome in outcomes] == ["cache", "tuned", "cache", "tuned"]
    assert [len(outcome["said"]) for outcome in outcomes] == [0, 1, 0, 0]


def test_a_file_in_place_of_the_folder(cache_folder):
    cache_folder.write_text("not a folder")
    assert len(build()["said"]) == 1


def test_a_full_disk(cache_folder):
    first, second = in_another_process("full")
    assert (first["source"], second["source"], len(first["said"] + second["said"])) == ("tuned", "cache", 1)
    assert not list((cache_folder / "plans").iterdir())


def test_a_kill_during_a_write(cache_folder):
    in_another_process("killed", status=-signal.SIGKILL)
    assert len(list((cache_folder / "plans").iterdir())) == 1
    outcome = build()
    assert (outcome["source"], outcome["said"]) == ("tuned", [])


def test_eight_processes_fill_one_cache():
    outcomes = in_another_process("crowd")
    assert [outcome["said"] for outcome in outcomes] == [[]] * 16
    with warnings.catch_warnings(action="error"):
        assert len(cache.records()) == 3


def test_memory_and_disk_are_bounded(case, monkeypatch):
    case.graph.build(TUNE)
    (record,), plans = cache.records(), cache.current()
    monkeypatch.setattr(cache, "MAX_IN_MEMORY", 4)
    monkeypatch.setattr(cache.store, "max_bytes", 10_000)
    for threads in range(100, 140):
        plans.put(dataclasses.replace(record, key=dataclasses.replace(record.key, threads=threads)))
    assert [kept.key.threads for kept in plans._memory.values()] == [136, 137, 138, 139]
    assert 0 < sum(cache.store.sizes().values()) <= 10_000

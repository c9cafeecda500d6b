"""Everything that release 0.1.0 stored opens, and is used."""

import json
import os
import shutil

import pytest
import torch
import torch.distributed as dist

import stridewise as sw
from stridewise.cli import main
from stridewise.codegen import host_target
from stridewise.planning import cache, names, offers
from stridewise.planning.choice import Planner
from stridewise.planning.offers import Identity
from stridewise.planning.record import Key
from stridewise.tuning import tuner
from tests.distributed.ranks import on_ranks
from tests.released import cases
from tests.released.cases import DATA

pytestmark = pytest.mark.skipif(host_target() is None, reason="no kernels on this platform")


def stored(name):
    return json.loads((DATA / name).read_text())


def command(*arguments):
    with pytest.raises(SystemExit) as exit:
        main(list(map(str, arguments)))
    return exit.value.code


def assert_close(found, expected):
    assert (found - expected).norm() <= 1e-5 * expected.norm()


def key_paths(value, path=""):
    """Every key of a JSON value, with the type of what it holds. Knobs and engines' names are data."""
    if isinstance(value, dict) and not path.endswith((".knobs", ".declined")):
        return {found for key, item in value.items() for found in key_paths(item, f"{path}.{key}")}
    if isinstance(value, list):
        return {found for item in value for found in key_paths(item, f"{path}[]")}
    return {(path, "number" if type(value) in (int, float) else type(value).__name__)}


@pytest.fixture
def machine(monkeypatch):
    """The machine of the release, under a later version of the package."""
    monkeypatch.setattr(offers, "__version__", "7.0.0")
    with cases.the_same_machine():
        yield


@pytest.fixture
def plans_folder(tmp_path, monkeypatch):
    """Plans of this test's own, beside the kernels that all tests share."""
    monkeypatch.setattr(cache.store, "subfolder", str(tmp_path / "plans"))
    return tmp_path / "plans"


def test_operators_keep_their_spelling():
    assert list(map(names.spelled, cases.operators())) == (DATA / "operators.txt").read_text().splitlines()


def test_every_tuned_choice_is_a_hit(machine, plans_folder, monkeypatch):
    shutil.copytree(DATA / "cache" / "plans", plans_folder)
    monkeypatch.setattr(cache.store, "put", lambda name, _: pytest.fail("a read-only cache must do"))
    chosen, choose, measured = {}, Planner.__call__, tuner.measured_count()

    def spy(planner, problem):
        chosen[Key.of(problem).problem] = choice = choose(planner, problem)
        return choice

    monkeypatch.setattr(Planner, "__call__", spy)
    for model, x, train in cases.workloads():
        found, expected = cases.results(sw.compile(model), x, train), cases.results(model, x, train)
        for pair in zip(found, expected, strict=True):
            assert_close(*pair)
    assert tuner.measured_count() == measured
    for record in stored("export.json")["choices"]:
        choice, best = chosen[record["problem"]], record["ranking"][0]
        assert (choice.source, choice.candidate.engine) == ("cache", best["engine"]), record["summary"]
        assert best["knobs"].items() <= choice.candidate.knobs.items()


def test_an_export_is_imported_whole_as_the_cache_that_it_came_from(machine, plans_folder, capsys):
    assert command("cache", "import", DATA / "export.json") == 0
    assert "other hardware" not in capsys.readouterr().out
    imported = cache.records()
    assert sorted(os.listdir(plans_folder)) == sorted(os.listdir(DATA / "cache" / "plans"))
    shutil.copytree(DATA / "cache" / "plans", plans_folder, dirs_exist_ok=True)
    assert imported == cache.records()
    assert [record.ranking[0].identity for record in imported] == [
        Identity.of(best["engine"], best["engine_version"], best["knobs"])
        for best in (choice["ranking"][0] for choice in stored("export.json")["choices"])
    ]


def test_every_config_replays(machine):
    graph, arrays, expected = cases.convolution()
    run = set()
    for config in stored("configs.json").values():
        plan = graph.build(config=config)
        for step, old in zip(plan.config["steps"], config["steps"], strict=True):
            assert step | {"knobs": None} == old | {"knobs": None}
            assert old["knobs"].items() <= step["knobs"].items()
        if (kind := (plan.engine, len(config["steps"]))) not in run:  # one of each engine, as compiling takes time
            run.add(kind)
            assert_close(plan.execute(arrays)[0], expected)


def test_an_erratum_still_blocks(machine):
    graph, _, _ = cases.convolution()
    (rule,) = stored("errata.json")["rules"]

    def is_offered(policy):
        plans = graph.plans(policy)
        return any(plan.engine == rule["engine"] and rule["knob"].items() <= plan.knobs.items() for plan in plans)

    assert is_offered(sw.Policy())
    assert not is_offered(sw.Policy(errata=DATA / "errata.json"))


@on_ranks(2)
def test_a_dgc_checkpoint_resumes_to_the_same_weights():
    for name, saved in torch.load(DATA / f"dgc-rank{dist.get_rank()}.pt", weights_only=True).items():
        for scope in ("rank", "all"):
            model, owner, optimizer = cases.compressed(name == "hook")
            model.load_state_dict(saved["model"])
            owner.load_state_dict(saved[scope])
            cases.train(model, optimizer, range(3, 7))
            torch.testing.assert_close(model.state_dict(), saved["final"], rtol=1e-10, atol=1e-12)


def test_explain_keeps_every_key(machine):
    with torch.no_grad():
        report = json.loads(sw.explain(cases.small(), torch.ones(1, 3, 8, 8)).to_json())
    assert key_paths(stored("explain.json")) <= key_paths(report)
    assert report["version"] == 1


def test_an_old_bench_is_a_baseline_and_a_new_one_keeps_every_key(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(DATA.parents[2])
    status = command(*cases.BENCH, "--baseline", DATA / "bench.json", "-o", tmp_path / "now.json")
    out, err = capfd.readouterr()
    assert "x eager before" in out
    assert status == 0 or "is slower than in the baseline" in err  # two calls on another machine may well be
    old, new = stored("bench.json"), json.loads((tmp_path / "now.json").read_text())
    assert {path for path, _ in key_paths(old)} <= {path for path, _ in key_paths(new)}

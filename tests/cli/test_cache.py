import json

import pytest

import stridewise as sw
from stridewise.engines import registered
from stridewise.planning import cache
from tests.planning.planted import Case


@pytest.fixture
def exported(run, tmp_path, monkeypatch):
    """A file with one tuned choice; the cache is then a new, empty one."""
    monkeypatch.setenv("STRIDEWISE_CACHE_DIR", str(tmp_path / "first"))
    Case().graph.build(sw.Policy(tune=True, benchmark_limit=2))
    assert "Exported 1 choice" in run("cache", "export", tmp_path / "plans.json").out
    monkeypatch.setenv("STRIDEWISE_CACHE_DIR", str(tmp_path / "second"))
    return tmp_path / "plans.json"


def edit(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def test_import_list_and_clear(run, exported):
    case, winner = Case(), json.loads(exported.read_text())["choices"][0]["ranking"][0]
    assert "0 choices" in run("cache", "list").out
    exported.write_text(exported.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert "Imported 1 choice" in run("cache", "import", exported).out
    cache.forget()
    plan = case.graph.build()
    assert (plan.source, plan.engine) == ("cache", winner["engine"])
    (engine,) = (engine for engine in registered() if engine.name == plan.engine)
    assert plan.knobs == getattr(engine, "knob_defaults", {}) | winner["knobs"]  # a knob at its default is not stored
    assert all(part in run("cache", "list").out for part in ("conv_fprop", plan.engine, "1 choice"))
    assert json.loads(run("cache", "list", "--json").out)["choices"][0]["for_this_machine"]
    assert "Deleted 1 choice" in run("cache", "clear").out
    assert case.graph.build().source == "heuristic"


def test_a_choice_for_other_hardware_is_kept_reported_and_not_used(run, exported):
    edit(exported, lambda document: document["choices"][0].update(hardware="Another CPU"))
    for arguments in (["import", exported], ["list"]):
        assert "1 choice for other hardware, kept but not used: Another CPU" in run("cache", *arguments).out
    with pytest.warns(sw.StridewiseWarning, match="other hardware"):
        assert Case().graph.build().source == "heuristic"
    assert "Exported 1 choice" in run("cache", "export", exported).out


def test_imported_knobs_that_no_engine_offers_never_run(run, exported):
    edit(exported, lambda document: [item["knobs"].update(rows=10**9) for item in document["choices"][0]["ranking"]])
    assert run("cache", "import", exported).status == 0
    case = Case()
    plan = case.graph.build()
    assert plan.source == "heuristic"
    case.assert_right(plan)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda document: document.update(version=7), "version is 7"),
        (lambda document: document["choices"][0].update(problem="edited"), "problem does not match"),
        (lambda document: document["choices"].append({}), "choices[1].device is missing"),
        (lambda document: document["choices"][0]["ranking"][0].update(milliseconds=-1), "ranking[0].milliseconds"),
    ],
)
def test_a_wrong_export_imports_nothing(run, exported, change, message):
    edit(exported, change)
    outcome = run("cache", "import", exported)
    assert outcome.status == 1
    assert "plans.json" in outcome.err
    assert message in outcome.err
    assert not cache.records()


def test_files_that_cannot_be_used(run, exported, tmp_path):
    (tmp_path / "second").write_text("not a folder")
    for arguments, message in [
        (["export", tmp_path / "absent" / "plans.json"], "cannot be written"),
        (["export", tmp_path], "cannot be written"),
        (["import", tmp_path / "absent.json"], "cannot be read"),
    ]:
        outcome = run("cache", *arguments)
        assert (outcome.status, message in outcome.err) == (1, True), outcome.err
    with pytest.warns(sw.StridewiseWarning, match="cannot be written"):
        outcome = run("cache", "import", exported)
    assert (outcome.status, "0 of 1 choices were imported" in outcome.err) == (1, True), outcome.err

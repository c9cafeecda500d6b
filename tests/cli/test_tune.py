import json
import re

import pytest

import stridewise as sw

TUNE = ("tune", "sample_models:classifier", "--size", "8", "--benchmark-limit", "1")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("STRIDEWISE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_the_second_run_measures_nothing(run, folder):
    first, second = run(*TUNE, "-b", "1", "-b", "2"), run(*TUNE, "-b", "2")
    assert (first.status, second.status) == (0, 0)
    assert re.findall(r"batch (\d): \d+ steps, [1-9]\d* tuned", first.out) == ["1", "2"]
    assert re.search(r" 0 tuned and [1-9]\d* from the cache; 0 candidates measured", second.out)
    assert str(folder) in second.out


def test_training_tunes_more_than_inference_stored(run):
    assert run(*TUNE, "-b2").status == 0
    first, second = run(*TUNE, "-b2", "--train"), run(*TUNE, "-b2", "--train")
    assert re.search(r"steps, [1-9]\d* tuned", first.out)
    assert "; 0 candidates measured" in second.out


def test_a_wrong_errata_file(run, tmp_path):
    (tmp_path / "errata.json").write_text('{"version": 1}')
    outcome = run(*TUNE, "--errata", tmp_path / "errata.json")
    assert outcome.status == 1
    assert "errata.json: rules is missing" in outcome.err


def test_choices_that_cannot_be_stored_are_an_error(run, folder):
    folder.write_text("not a folder")
    with pytest.warns(sw.StridewiseWarning, match="cannot be written"):
        outcome = run(*TUNE)
    assert outcome.status == 1
    assert "cannot be written" in outcome.err


def test_an_onnx_file_is_tuned_then_explained(run, tmp_path):
    from tests.test_explaining import write_net

    path = write_net(tmp_path)
    assert "1 steps" in run("tune", path, "--dim", "height=5", "--benchmark-limit", 1).out
    (step,) = json.loads(run("explain", path, "--dim", "height=5", "--json").out)["steps"]
    assert (step["ops"], step["source"]) == (["Conv", "Relu"], "cache")

import json


def test_explain_prints_the_plan(run):
    outcome = run("explain", "sample_models:classifier", "--size", 16)
    assert outcome.status == 0
    assert "convolution + batch_norm + relu  conv_fprop(float32[1, 3, 16, 16]" in outcome.out


def test_json_is_all_that_reaches_stdout(run):
    outcome = run("explain", "sample_models:classifier", "--size", 16, "--json", "--tune")
    first = json.loads(outcome.out)["steps"][0]
    assert first["ops"] == ["convolution", "batch_norm", "relu"]
    assert first["source"] in ("tuned", "cache")
    assert "a factory may print" in outcome.err


def test_training_under_autocast_shows_both_passes(run):
    outcome = run("explain", "sample_models:pair", "--train", "--dtype=bfloat16", "--autocast", "--json")
    assert outcome.status == 0, outcome.err
    assert {step["stage"] for step in json.loads(outcome.out)["steps"]} == {"forward", "backward"}
    assert "bfloat16[2, 4, 5, 5]" in outcome.out

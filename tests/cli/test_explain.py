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

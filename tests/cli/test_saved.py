"""`export`, and the other commands on files."""

import json

import numpy as np
import pytest
import torch
from torch import nn

import stridewise as sw
from tests.engines.harness import needs_kernels
from tests.saved.harness import HERE, assert_close, eager, noise, seeded

pytestmark = needs_kernels
QUICK = ("--rounds", 2, "--round-seconds", 0)


def small():
    return nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One net as a saved model of two programs, and as a .pt2 file with an open batch and width."""
    folder, sizes = tmp_path_factory.mktemp("files"), {0: torch.export.Dim("batch"), 3: torch.export.Dim("width")}
    examples = [(noise(1, 3, 4, 4),), (noise(1, 3, 4, 6),)]
    sw.export(seeded(small), examples, folder / "net.stridewise", batch_sizes=(1, 2), targets=HERE)
    program = torch.export.export(seeded(small), (torch.randn(2, 3, 4, 5),), dynamic_shapes=[sizes])
    torch.export.save(program, folder / "net.pt2")
    return folder


def test_export_writes_the_weights_that_the_factory_made_and_the_c_files(run, tmp_path):
    from tests.cli.sample_models import classifier

    path = tmp_path / "my-net.stridewise"
    outcome = run(
        "export", "sample_models:classifier", "--size", 8, "--size", "6x9", "-b", 2, "--target", HERE, "-o", path
    )
    assert outcome.status == 0
    assert "a factory may print" not in outcome.out
    assert "program 1  'input' float32[N, 3, 6, 9] -> 'output' float32[N, 10]" in outcome.out
    written = {file.name for file in tmp_path.iterdir()} - {"my-net.windows.o"}  # which only x86-64 has
    assert written == {"my-net.h", "my-net.o", "my-net.stridewise"}
    assert "my_net_create" in (tmp_path / "my-net.h").read_text()
    torch.manual_seed(0)
    assert_close(sw.load(path)(noise(3, 3, 6, 9)), eager(classifier().eval(), noise(3, 3, 6, 9)))


def test_export_opens_the_sizes_of_a_built_model(run, tmp_path):
    from tests.cli.sample_models import classifier

    dims = ("--dim", "batch=1:4", "--dim", "width=4:", "--size", 8)
    outcome = run("export", "sample_models:classifier", *dims, "--target", HERE, "-o", tmp_path / "net")
    assert "float32[batch, 3, 8, width] -> 'output' float32[batch, 10]" in outcome.out
    assert "width: from 4 up, planned for 8" in outcome.out and "net_run_allocating" in outcome.out
    torch.manual_seed(0)
    assert_close(sw.load(tmp_path / "net")(noise(3, 3, 8, 21)), eager(classifier().eval(), noise(3, 3, 8, 21)))
    assert (
        "have no 'length'"
        in run("export", "sample_models:classifier", "--dim", "length=1:", "-o", tmp_path / "net").err
    )


def test_export_quantises_for_several_batch_sizes(run, tmp_path):
    pytest.importorskip("torchao")
    from tests.cli.sample_models import classifier

    options = ("--size", 8, "--dtype", "int8", "-b", 1, "-b", 2, "--target", HERE, "--no-c", "-o", tmp_path / "net")
    assert run("export", "sample_models:classifier", *options).status == 0
    torch.manual_seed(0)
    assert_close(sw.load(tmp_path / "net")(noise(3, 3, 8, 8)), eager(classifier().eval(), noise(3, 3, 8, 8)), 2e-2)


def test_export_gives_an_encoder_its_own_names(run, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.DistilBertConfig(vocab_size=9, n_layers=1, n_heads=2, dim=16, hidden_dim=16)
    encoder = seeded(lambda: transformers.DistilBertModel(config))
    encoder.save_pretrained(tmp_path / "encoder")
    options = ("--pretrained", "--seq-len", 5, "--target", HERE, "--no-c", "-o", tmp_path / "net")
    assert "'attention_mask' int64[1, 5] -> 'last_hidden_state'" in run("export", tmp_path / "encoder", *options).out
    ids, mask = np.array([[3, 1, 4, 1, 5]]), np.array([[1, 1, 1, 0, 0]])
    assert_close(sw.load(tmp_path / "net")(input_ids=ids, attention_mask=mask), eager(encoder, ids, mask))


@pytest.mark.slow
def test_export_opens_the_length_of_an_encoder(run, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.DistilBertConfig(vocab_size=9, n_layers=1, n_heads=2, dim=16, hidden_dim=16)
    encoder = seeded(lambda: transformers.DistilBertModel(config))
    encoder.save_pretrained(tmp_path / "encoder")
    options = ("--pretrained", "--dim", "length=2:512", "--target", HERE, "--no-c", "-o", tmp_path / "net")
    assert "'attention_mask' int64[1, length]" in run("export", tmp_path / "encoder", *options).out
    ids, mask = np.array([[3, 1, 4, 1, 5]]), np.array([[1, 1, 1, 0, 0]])
    assert_close(sw.load(tmp_path / "net")(input_ids=ids, attention_mask=mask), eager(encoder, ids, mask))


def test_export_reads_a_pt2_file_with_open_sizes(run, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run("export", folder / "net.pt2", "-b", 2, "--dim", "input:3=6", "--target", HERE, "--no-c").status == 0
    assert [file.name for file in tmp_path.iterdir()] == ["net.stridewise"]
    assert_close(sw.load("net.stridewise")(noise(3, 3, 4, 6)), eager(seeded(small), noise(3, 3, 4, 6)))


def test_info(run, folder):
    facts = json.loads(run("info", folder / "net.stridewise", "--json").out)
    assert (facts["weight_bytes"], facts["batch_sizes"], *facts["targets"].values()) == (64, [1, 2], [HERE])
    assert facts["programs"][1] == {"inputs": [[3, 4, 6]], "outputs": [[4, 4, 6]]}


@pytest.mark.parametrize("arguments", ["net.stridewise --program 1", "net.pt2 --dim input:3=6"])
def test_explain(run, folder, monkeypatch, arguments):
    monkeypatch.chdir(folder)
    (step,) = json.loads(run("explain", *arguments.split(), "-b", 2, "--json").out)["steps"]
    assert step["ops"] == ["convolution", "relu"]
    assert "[2, 3, 4, 6]" in step["problem"]
    assert step["milliseconds"] > 0


def test_bench_times_every_program_and_batch_size(run, folder):
    cases = json.loads(run("bench", folder / "net.stridewise", *QUICK, "--json").out)["cases"]
    assert [case["shapes"] for case in cases] == [[[n, 3, 4, width]] for width in (4, 6) for n in (1, 2)]
    assert all(case["entries"]["stridewise"]["median_ms"] > 0 for case in cases)


def test_tune_stores_choices_that_export_then_uses(run, folder, tmp_path, monkeypatch):
    monkeypatch.setenv("STRIDEWISE_CACHE_DIR", str(tmp_path))
    model = (folder / "net.pt2", "-b", 2, "--dim", "input:3=6")
    assert "1 steps, 1 tuned" in run("tune", *model, "--benchmark-limit", 1).out
    assert json.loads(run("explain", *model, "--json").out)["steps"][0]["source"] == "cache"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("info missing.stridewise", "cannot read missing.stridewise"),
        ("info net.pt2", "must go through"),
        ("explain missing.stridewise", "cannot read missing.stridewise"),
        ("explain net.stridewise --dtype int8", "--dtype does not apply to net.stridewise"),
        ("explain net.stridewise --batch 3", "batches of 1, 2"),
        ("explain net.stridewise --program 2", "has 2, numbered from 0"),
        ("export net.pt2 --batch 1 -o other", "leaves dimension 3 of 'input' open"),
        ("explain net.pt2 --batch 1 --dim input:3=4 --dim depth=2", "no open dimension 'depth'"),
        ("explain net.pt2 --dim width", "NAME=SIZE"),
        ("explain net.stridewise --dim width=4", "has no open size"),
        ("explain resnet18 --dim a=1", "--dim does not apply"),
        ("bench net.stridewise resnet18", "separate runs"),
        ("bench net.stridewise --against eager", "--against does not apply"),
        ("tune net.stridewise", "export it again"),
        ("export net.stridewise", "is neither"),
        ("export net.pt2 -o nowhere/net", "there is no folder"),
        ("export net.pt2 -b 1 --dim input:3=4 --target sse", "must be among"),
    ],
)
def test_a_mistake_with_a_file_is_one_line(run, folder, monkeypatch, arguments, message):
    monkeypatch.chdir(folder)
    outcome = run(*arguments.split())
    assert (outcome.status, outcome.out) == (1, "")
    (line,) = outcome.err.splitlines()
    assert message in line


@pytest.mark.slow
@pytest.mark.parametrize("options", ["--dtype=float32", "--dtype=bfloat16 --autocast", "--dtype=int8"])
def test_bench_checks_and_times_a_model_from_its_file(run, options):
    pytest.importorskip("torchao")
    outcome = run(
        "bench", "sample_models:classifier", "--size=8", *options.split(), "--against=saved", "--json", *QUICK
    )
    (case,) = json.loads(outcome.out)["cases"]
    assert (case["entries"]["saved"]["status"], case["entries"]["saved"]["settings"]) == ("ok", "sw.load")

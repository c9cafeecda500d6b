import subprocess
import sys

import pytest

import stridewise as sw
from stridewise.cli import COMMANDS


def test_help_lists_every_command_without_importing_torch():
    command = [sys.executable, "-X", "importtime", "-m", "stridewise.cli", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(name in done.stdout for name in COMMANDS)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "llvmlite"}


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_help(run, name):
    outcome = run(name, "--help")
    assert outcome.status == 0
    assert f"stridewise {name}" in outcome.out


@pytest.mark.parametrize("command", ["", *COMMANDS, "cache list"])
def test_a_flag_shows_no_value_in_the_help(run, command):
    text = run(*command.split(), "--help").out
    assert "--help" in text
    assert "<bool>" not in text


def test_version(run):
    assert run("--version").out == f"stridewise {sw.__version__}\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("explain resnet188", "did you mean resnet18"),
        ("explain nowhere:model", "No module named 'nowhere'"),
        ("explain sample_models:missing", "has no attribute 'missing'"),
        ("explain sample_models:broken", "raised KeyError: 'no such layer'"),
        ("explain sample_models:not_a_model", "returned int"),
        ("explain sample_models:differs_in_our_worker --shape 5x8x8", "on input [1, 5, 8, 8]"),
        ("explain sample_models:pair --size 8", "replace one input"),
        ("explain resnet18 --size 0", "positive sizes"),
        ("explain resnet18 --size 3x8x8", "use --shape"),
        ("explain resnet18 --size 8 --shape 3x8x8", "not both"),
        ("explain resnet18 --device tpu", "cpu, cuda or cuda:N"),
        ("explain resnet18 --device cuda:99", "CUDA devices"),
        ("bench resnet18 --against tvm", "but got 'tvm'"),
        ("bench resnet18 --autocast", "needs --dtype bfloat16"),
        ("bench resnet18 --dtype int8 --train", "no gradients"),
        ("tune resnet18 --dtype int8 --train", "no gradients"),
        ("explain resnet18 --dtype int8 --device cuda", "CPU only"),
        ("explain sample_models:pair --sequence-length 8", "text and speech encoders"),
        ("explain ./nowhere", "not a folder with a config.json"),
        ("explain torch.nn:ReLU --train", "no parameter"),
        ("bench resnet18 --keep conftest.py", "cannot make the folder"),
        ("bench resnet18 --freeze-norm", "only with --train"),
        ("bench resnet18 --dropout", "only with --train"),
        ("bench resnet18 --baseline nothing.json", "nothing.json"),
        ("bench resnet18 --output nowhere/run.json", "cannot write"),
    ],
)
def test_a_mistake_is_one_line(run, arguments, message):
    outcome = run(*arguments.split())
    assert outcome.status == 1
    assert outcome.out == ""
    (line,) = outcome.err.splitlines()
    assert line.startswith("error: ")
    assert message in line

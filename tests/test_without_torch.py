"""What needs torch says so where there is none, or where it is another release."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from stridewise import torch_version
from tests.test_explaining import pytestmark, write_net  # noqa: F401

TESTS = Path(__file__).parent
REFUSED = """
import contextlib, importlib, io, pytest, stridewise as sw
from stridewise.cli import main
for name in ("Graph", "Plan", "compile", "refresh", "warmup", "distributed", "functional", "testing"):
    with pytest.raises(sw.Error, match="extra `torch`"):
        getattr(sw, name)
for name in ("distributed", "functional", "testing"):
    with pytest.raises(sw.Error, match="extra `torch`"):
        importlib.import_module(f"stridewise.{name}")
for call in (lambda: sw.explain(abs, 1), lambda: sw.export(abs, (1,), "a"), lambda: sw.export("a.pt2", None, "a")):
    with pytest.raises(sw.Error, match="extra `torch`"):
        call()
commands = [f"{command} resnet18" for command in ("bench", "explain", "export", "tune")]
for command in (*commands, "conform", "tune net.onnx", "explain net.onnx --tune", "bench a.pt2"):
    with contextlib.redirect_stderr(io.StringIO()) as said, pytest.raises(SystemExit, match="1"):
        main(command.split())
    assert "extra `torch`" in said.getvalue(), (command, said.getvalue())
"""
ANOTHER_RELEASE = """
import importlib, sys, types, pytest, stridewise as sw
sys.modules["torch"] = types.SimpleNamespace(__version__="2.9.1+cpu", Tensor=type("Tensor", (), {}))
assert sw.explain("net.onnx").steps
with pytest.raises(sw.Error, match=r"needs torch 2.14, but this is torch 2.9.1"):
    importlib.import_module("stridewise.compat.capture")
"""


@pytest.mark.parametrize("script", [REFUSED, ANOTHER_RELEASE], ids=["missing", "another release"])
def test_the_error_names_the_extra(tmp_path, script):
    write_net(tmp_path, "1, 8, 5, 12")
    path = os.pathsep.join([str(TESTS / "no_torch"), *sys.path])
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}, check=True)


@pytest.mark.parametrize(
    ("version", "any_torch", "taken"),
    [
        ("2.14.1+cpu", "", True),
        ("2.14.0a0", "", True),
        ("2.140.0", "", False),
        ("2.11.0", "0", False),
        ("2.11.0", "1", True),
    ],
)
def test_which_torch_is_taken(monkeypatch, version, any_torch, taken):
    monkeypatch.setitem(sys.modules, "torch", type("torch", (), {"__version__": version}))
    monkeypatch.setenv("STRIDEWISE_ANY_TORCH", any_torch)
    assert (torch_version.obstacle() is None) == taken


def test_the_extra_brings_the_torch_that_is_checked_for():
    project = tomllib.loads((TESTS.parent / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"]["torch"][0].startswith(f"torch>={torch_version.SERIES},")
    assert not [name for name in project["dependencies"] if "torch" in name]

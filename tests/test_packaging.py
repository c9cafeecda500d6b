"""The built wheel, installed outside the checkout, gives a working backend and command."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.test_explaining import write_net

ROOT = Path(__file__).parents[1]

USE_THE_BACKEND = """
import sys, torch
assert "stridewise" not in sys.modules
model, x = torch.nn.Conv2d(3, 8, 3), torch.randn(1, 3, 8, 8)
with torch.no_grad():
    torch.testing.assert_close(torch.compile(model, backend="stridewise")(x), model(x))
print(sys.modules["stridewise"].__file__)
"""
USE_AN_ONNX_FILE = """
import importlib.util, numpy as np, stridewise as sw
from onnx.reference import ReferenceEvaluator
assert importlib.util.find_spec("torch") is None
x = np.random.default_rng(0).standard_normal((1, 8, 5, 12), np.float32)
(expected,) = ReferenceEvaluator("net.onnx").run(None, {"file": x})
np.testing.assert_allclose(sw.load("net.stridewise")(x), expected, atol=1e-5)
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the source archive, as a release's is."""
    pytest.importorskip("build")
    pytest.importorskip("hatchling")
    folder = tmp_path_factory.mktemp("packaging")
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT], check=True)
    (wheel,) = folder.glob("*-py3-none-any.whl")
    return wheel


@pytest.fixture(scope="module")
def site(wheel):
    """A folder that holds the wheel's contents."""
    folder = wheel.parent
    install = ["pip", "install", "--no-index", "--no-deps", "--no-compile", "--target", folder / "site", wheel]
    subprocess.run([sys.executable, "-m", *install], check=True)
    return folder / "site"


def output_of(site, *command):
    return subprocess.check_output(command, cwd=site.parent, env={**os.environ, "PYTHONPATH": str(site)}, text=True)


def test_the_wheel_holds_every_source_file(site):
    def files(package):
        return {path.relative_to(package) for path in package.rglob("*.py")}

    assert files(site / "stridewise") == files(ROOT / "src/stridewise")
    assert (site / "stridewise/py.typed").exists()
    assert list(site.glob("stridewise-*.dist-info/licenses/LICENSE"))


def test_torch_finds_the_backend_without_an_import(site):
    assert Path(output_of(site, sys.executable, "-c", USE_THE_BACKEND).strip()).is_relative_to(site)


def test_the_command_runs(site):
    assert "aten" in json.loads(output_of(site, site / "bin/stridewise", "info", "--json"))["engines"]


@pytest.mark.slow
def test_the_onnx_extra_needs_no_torch(wheel, tmp_path):
    """In a new environment, which pip fills from its index."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*command):
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    run(sys.executable, "-m", "venv", "venv")
    run("venv/bin/pip", "install", "--no-compile", f"{wheel}[onnx]")
    write_net(tmp_path, "1, 8, 5, 12")
    run("venv/bin/stridewise", "export", "net.onnx")
    run("venv/bin/python", "-c", USE_AN_ONNX_FILE)
    assert "Conv + Relu" in run("venv/bin/stridewise", "explain", "net.onnx")
    assert "load and first call" in run("venv/bin/stridewise", "bench", "net.onnx", "--rounds=1")
    assert json.loads(run("venv/bin/stridewise", "info", "--json"))["versions"]["torch"] is None

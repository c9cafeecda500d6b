"""Linux and Windows in one test. `make test-windows` sets Wine up and runs these."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

import stridewise as sw
from tests.system.nets import assert_right, image, net

ROOT = Path(__file__).parents[2]
MINGW = "x86_64-w64-mingw32-gcc"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("wine"), reason="needs Wine"),
]

ON_WINDOWS = """
import numpy as np, stridewise as sw
np.savez("outputs.npz", *sw.load("linux.stridewise")(np.load("x.npy")))
sw.export("net.onnx", None, "windows.stridewise", targets="avx2", threads=2)
"""


def test_a_file_from_either_system_runs_on_the_other(tmp_path):
    onnx.save(net(), tmp_path / "net.onnx")
    np.save(tmp_path / "x.npy", image())
    sw.export(tmp_path / "net.onnx", None, tmp_path / "linux.stridewise", targets="avx2", threads=2)
    subprocess.run([ROOT / ".ci/wine", "-c", ON_WINDOWS], cwd=tmp_path, check=True)
    assert_right(list(np.load(tmp_path / "outputs.npz").values()), image())
    assert_right(sw.load(tmp_path / "windows.stridewise")(image()), image())


@pytest.mark.skipif(not shutil.which(MINGW), reason="needs MinGW")
def test_mingw_links_the_object(tmp_path):
    onnx.save(net(batch=3), tmp_path / "net.onnx")
    for _ in range(2):  # the second replaces the first
        sw.export(tmp_path / "net.onnx", None, tmp_path / "net.stridewise", targets="avx2", c_name="net")
    flags = "-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror", "-I."
    command = [MINGW, *flags, ROOT / "examples/run_saved.c", "net.windows.o", "-lsynchronization", "-o", "run.exe"]
    subprocess.run(command, cwd=tmp_path, check=True)
    (tmp_path / "net.stridewise").rename(tmp_path / "un modèle")

    def run(name):
        settings = {"WINEPREFIX": str(wine_folder() / "prefix"), "WINEDEBUG": "-all", "LC_ALL": "C.UTF-8"}
        command, given = ["wine", "run.exe", name, "1"], image().tobytes()
        return subprocess.run(command, cwd=tmp_path, env=os.environ | settings, input=given, capture_output=True)

    data, shape = run("un modèle").stdout, image().shape
    y, z = np.frombuffer(data[: image().nbytes], np.float32), np.frombuffer(data[image().nbytes :], np.float64)
    assert_right([y.reshape(shape), z.reshape(shape)], image())
    assert b"cannot be opened" in run("absent").stderr
    assert b"damaged" in run("net.onnx").stderr


def wine_folder():
    return Path(
        os.getenv("STRIDEWISE_WINE") or Path(os.getenv("XDG_CACHE_HOME", Path.home() / ".cache"), "stridewise-wine")
    )

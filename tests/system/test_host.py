"""What differs between systems, on whichever this is."""

import io
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import pytest

import stridewise as sw
from stridewise import ort, system
from stridewise.cli import main
from stridewise.codegen import I64, TARGETS, assembly, compile_kernel, host_target, target
from stridewise.codegen.loader import caller
from stridewise.errors import UnsupportedError
from stridewise.store import cache_dir
from stridewise.system import host
from tests.system.nets import assert_right, image, net

pytestmark = pytest.mark.skipif(host_target() is None, reason="needs kernels")


def export(path, seed=0):
    onnx.save(net(seed), path.with_suffix(".onnx"))
    sw.export(path.with_suffix(".onnx"), None, path, targets=host_target().name)
    return path


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("host") / "мои модели 模型"
    folder.mkdir()
    return export(folder / "a сеть.stridewise")


def test_paths_may_have_spaces_and_any_alphabet(path):
    assert_right(sw.load(path)(image()), image())
    assert_right(sw.load(path.with_suffix(".onnx"))(image()), image())


def test_workers_wake_after_a_sleep(path):
    model = sw.load(path, threads=4)
    for _ in range(3):
        assert_right(model(image(16)), image(16))
        time.sleep(0.05)


def test_a_spawned_process_runs_a_pickled_model(path):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert_right(pool.submit(sw.load(path), image()).result(), image())


def test_an_open_file_is_replaced_and_its_reader_keeps_the_old_one(tmp_path):
    (tmp_path / "file").write_bytes(b"old\r\n\x1a.")
    (tmp_path / "new").write_bytes(b"new")
    descriptor = host.open_to_read(tmp_path / "file")
    host.replace(tmp_path / "new", tmp_path / "file")
    assert [system.read_at(descriptor, 9, offset) for offset in (1, 7, 1 << 33)] == [b"ld\r\n\x1a.", b"", b""]
    os.close(descriptor)
    assert {file.name: system.read_file(file) for file in tmp_path.iterdir()} == {"file": b"new"}


def test_the_name_of_an_open_file_is_free_once_it_is_removed(tmp_path):
    (tmp_path / "file").write_bytes(b"old")
    descriptor = host.open_to_read(tmp_path / "file")
    host.remove(tmp_path / "file")
    (tmp_path / "file").write_bytes(b"new")
    assert system.read_at(descriptor, 9, 0) == b"old"
    os.close(descriptor)
    assert os.listdir(tmp_path) == ["file"]


def test_a_console_that_lacks_a_letter_gets_an_escape(path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", console := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    with pytest.raises(SystemExit, match="0"):
        main(["export", str(path.with_suffix(".onnx")), "-o", str(path.with_name("ж.stridewise")), "--target", "avx2"])
    console.flush()
    assert rb"\u0436" in console.buffer.getvalue()


def test_the_cache_is_in_the_users_folder(monkeypatch):
    monkeypatch.delenv("STRIDEWISE_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    windows = Path(os.getenv("LOCALAPPDATA", ""), "stridewise/Cache")
    assert cache_dir() == (windows if sys.platform == "win32" else Path.home() / ".cache/stridewise")


@dataclass(frozen=True)
class Deep:
    """Touches the far end of a large frame first."""

    def emit(self, k):
        words = k.stack(I64, 1 << 16)
        (words + k.arguments.load()).store(7)
        (k.arguments + 1).store((words + (k.arguments + 1).load()).load())


def test_a_kernel_with_a_large_frame_grows_the_stack():
    words, kernel = np.zeros(2, np.int64), compile_kernel(Deep(), (), host_target())
    caller(kernel.address, np.ctypeslib.ndpointer())(words)
    assert words[1] == 7
    assert "$4096, %rsp" in assembly(Deep(), (), TARGETS["avx2"])


def test_a_system_without_a_port_is_told_so(path, monkeypatch):
    source = path.with_suffix(".onnx")
    monkeypatch.setattr(sys, "platform", "darwin")
    for entry in (sw.load, sw.explain, ort.InferenceSession, lambda given: sw.export(given, None, path)):
        with pytest.raises(sw.Error, match=r"does not run here: there are ports to .* this is macOS on"):
            entry(source)
    with pytest.raises(UnsupportedError, match="this is macOS on"):
        sw.load(path)
    assert target._host_target.__wrapped__("") is None

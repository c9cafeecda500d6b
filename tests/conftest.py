import importlib.util
import os
import runpy
import sys
from pathlib import Path

import pytest

# Read when torch loads. Test processes run side by side, and idle threads that spin would take each other's cores.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

TESTS = Path(__file__).parent
NEED_NO_TORCH = [
    "bench/test_timing.py",
    "cli/test_bench_results.py",
    "cli/test_onnx.py",
    "codegen/test_store.py",
    "codegen/test_target.py",
    "ir/passes/test_fusion.py",
    "native/test_arena.py",
    "native/test_image.py",
    "native/test_pool.py",
    "ort/test_install.py",
    "ort/test_session.py",
    "saved/test_compiled.py",
    "saved/test_onnx_source.py",
    "system/test_groups.py",
    "system/test_host.py",
    "system/test_wine.py",
    "test_explaining.py",
    "test_without_torch.py",
]


def pytest_addoption(parser):
    text = "blocked: only the tests that need no torch, in processes that cannot import it; needed: only the others"
    parser.addoption("--torch", choices=["blocked", "needed"], help=text)


def pytest_configure(config):
    if config.getoption("torch") == "blocked":
        runpy.run_path(str(TESTS / "no_torch/sitecustomize.py"))
        assert not importlib.util.find_spec("torch"), "a plugin has imported torch"
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(TESTS / "no_torch"), os.getenv("PYTHONPATH")]))


def pytest_ignore_collect(collection_path, config):
    listed = [TESTS / name for name in NEED_NO_TORCH]
    if config.getoption("torch") == "blocked":
        return not any(path.is_relative_to(collection_path) for path in listed) or None
    return (config.getoption("torch") == "needed" and collection_path in listed) or None


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Keep the user's cache out of the tests. `STRIDEWISE_TEST_CACHE_DIR` names one to keep between runs."""
    with pytest.MonkeyPatch.context() as patch:
        folder = os.environ.get("STRIDEWISE_TEST_CACHE_DIR") or tmp_path_factory.mktemp("cache")
        patch.setenv("STRIDEWISE_CACHE_DIR", str(folder))
        yield


@pytest.fixture(autouse=True)
def _nothing_said_yet():
    """Some warnings are given once in a process. A test that expects one must not hide it from the tests after it."""
    if backend := sys.modules.get("stridewise.pytorch.backend"):
        backend._warn_once.cache_clear()
    if store := sys.modules.get("stridewise.store"):
        store._warned.clear()

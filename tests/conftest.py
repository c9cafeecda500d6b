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

NOT_ON_WINDOWS = {  # why, and parts of the tests' names
    "needs fork, signals or resource limits": [
        "another_process_writes_to_shared_memory",
        "forked",
        "lack_of_memory_is_an_error",
        "test_a_thousand_damaged_files",
    ],
    "reads Linux's /proc or /sys": ["frees_its_threads_memory_and_file", "idle_threads_sleep", "two_cpus_of_one_core"],
    "needs symbolic links": ["own_weights_are_never_replaced", "writing_keeps_a_link"],
    "a file that is open stays in its folder": ["source_and_the_cache_have_gone", "entry_used_least_recently_goes"],
    "runs a file of version 1": ["test_saved_model.py::test_it_is_described_and_explained"],
}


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


def pytest_collection_modifyitems(items):
    for reason, parts in NOT_ON_WINDOWS.items() if sys.platform == "win32" else ():
        for item in items:
            if any(part in item.nodeid for part in parts):
                item.add_marker(pytest.mark.skip(reason))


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

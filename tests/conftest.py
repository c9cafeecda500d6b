import os
import sys

import pytest

# Read when torch loads. Test processes run side by side, and idle threads that spin would take each other's cores.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")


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
    if store := sys.modules.get("stridewise.codegen.store"):
        store._warned.clear()

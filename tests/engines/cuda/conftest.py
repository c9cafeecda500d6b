import json
import platform
import sys
from pathlib import Path

import pytest
import torch

from stridewise.engines.cuda import device
from stridewise.planning import offers

PROFILE = json.dumps(json.loads((Path(__file__).parent / "h100.json").read_text())["profile"])


@pytest.fixture(scope="session", autouse=True)
def _extra(tmp_path_factory):
    """Where `dev` installs the extra, its absence fails these tests rather than skips them."""
    if not device.has_extra() and (sys.platform, platform.machine()) != ("linux", "x86_64"):
        pytest.skip("the cuda extra is not installed on this platform")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
        yield


@pytest.fixture
def h100(monkeypatch):
    """CUDA problems are planned for a described H100, whether or not there is a card."""
    monkeypatch.setattr("stridewise.tuning.planner.always_checked", lambda _: False)
    with device.described(PROFILE) as card:
        yield card
    offers.offers.cache_clear()


@pytest.fixture
def interpreter(monkeypatch):
    """Triton's engines run CPU problems. The value gathers the source of every kernel that they build."""
    from stridewise.engines.cuda.triton import _launch

    sources, interpret = {}, _launch.interpret

    def recorded(launch):
        sources[launch.source] = None
        return interpret(launch)

    monkeypatch.setattr(_launch, "interpret", recorded)
    with device.interpreted():
        yield sources
    offers.offers.cache_clear()


@pytest.fixture
def cudnn_switches(monkeypatch):
    """Sets `torch.backends.cudnn`'s switches, and has them read as in a process that has used a card."""
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)

    def set_switches(**switches):
        for name, value in switches.items():
            monkeypatch.setattr(torch.backends.cudnn, name, value)

    return set_switches

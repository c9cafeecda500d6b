import pytest

from stridewise.codegen import TARGETS


@pytest.fixture(params=TARGETS)
def every_target(request, monkeypatch):
    """For a test of what is planned, so that it cannot pass on one processor alone."""
    monkeypatch.setenv("STRIDEWISE_TARGET", request.param)
    return TARGETS[request.param]

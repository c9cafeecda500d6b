import pytest

from stridewise import engines
from stridewise.tuning import tuner
from tests.engines.conftest import every_target  # noqa: F401
from tests.planning.planted import Case, Planted


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    """An empty cache, and short races."""
    monkeypatch.setenv("STRIDEWISE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(tuner, "_MAX_ROUNDS", 5)
    return tmp_path / "cache"


@pytest.fixture
def plant():
    """Register an engine for this test: a `Planted` with the given fields, or any other."""
    names = []

    def plant(name="planted", kind=Planted, **fields):
        names.append(name)
        return engines.register(kind(name, **fields))

    yield plant
    for name in {engine.name for engine in engines.registered()}.intersection(names):
        engines.unregister(name)


@pytest.fixture
def case():
    return Case()

"""The manual's examples, run as they are printed."""

import re
import sys
import tomllib
import warnings
from pathlib import Path

import numpy as np
import pytest

import stridewise as sw
from stridewise import engines
from stridewise.engines import registry

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", next(DOCS.rglob(page)).read_text(encoding="utf-8"), re.DOTALL)


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """The example engine as an installed package, beside an entry point that cannot be loaded."""
    (tmp_path / "my_package").mkdir()
    (tmp_path / "my_package" / "engine.py").write_text(blocks("engines.md", "python")[0], encoding="utf-8")
    ((group, entries),) = tomllib.loads(blocks("engines.md", "toml")[0])["project"]["entry-points"].items()
    metadata = tmp_path / "my_package-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: my-package\nVersion: 1.0\n")
    lines = [f"[{group}]", *(f"{name} = {target}" for name, target in entries.items()), "broken = my_package.absent:X"]
    (metadata / "entry_points.txt").write_text("\n".join(lines))
    monkeypatch.syspath_prepend(tmp_path)
    registry._load_others.cache_clear()
    yield
    engines.unregister("example.matmul")
    for module in ("my_package.engine", "my_package"):
        del sys.modules[module]


def test_the_example_engine_loads_through_its_entry_point_and_passes_the_tuner(installed):
    with pytest.warns(sw.StridewiseWarning, match=r"broken.*not loaded"):
        assert "example.matmul" in [engine.name for engine in engines.registered()]
    with warnings.catch_warnings(action="error"):
        exec(blocks("engines.md", "python")[1], names := {})
    assert names["plan"].source == "tuned"


def test_the_graph_examples_and_the_errata_example(tmp_path):
    exec("\n".join(blocks("graph.md", "python")), names := {})
    assert np.array_equal(names["out"], names["y"].numpy())

    (tmp_path / "errata.json").write_text(blocks("tuning.md", "json")[0])
    policies = sw.Policy(), sw.Policy(errata=tmp_path / "errata.json")
    tiles = [{plan.knobs.get("tile") for plan in names["g"].plans(policy)} for policy in policies]
    assert tiles[0] - tiles[1] == {"4x4"}

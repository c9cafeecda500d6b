"""A program or a command line that follows the last release's manual still means the same. Additions are allowed."""

import json

import pytest

from tests.released import surface
from tests.released.cases import DATA


def keeps(old, new):
    """Whether every call that the old arguments took binds in the same way to the new."""
    now = {name: (position, kind, default) for position, (name, kind, default) in enumerate(new)}
    for position, (name, kind, default) in enumerate(old):
        place, new_kind, new_default = now.pop(name, (None, None, None))
        if new_kind != kind and not (new_kind == "POSITIONAL_OR_KEYWORD" and kind.endswith("_ONLY")):
            return False
        if (kind.startswith("POSITIONAL") and place != position) or default not in (None, new_default):
            return False
    return all(default is not None or kind.startswith("VAR_") for _, kind, default in now.values())


@pytest.mark.parametrize(
    ("new", "kept"),
    [
        (lambda x, y=1, *, z=2: 0, True),
        (lambda x=0, y=1, more=3, z=2, **rest: 0, True),
        (lambda x, more=3, y=1, *, z=2: 0, False),
        (lambda x, y=5, *, z=2: 0, False),
        (lambda x, y=1, *, z=2, more: 0, False),
        (lambda x, *, y=1, z=2: 0, False),
        (lambda x, y=1: 0, False),
    ],
)
def test_what_counts_as_a_break(new, kept):
    assert keeps(surface.arguments(lambda x, y=1, *, z=2: 0), surface.arguments(new)) == kept


def test_the_public_names_and_their_arguments():
    released = json.loads((DATA / "names.json").read_text())
    now = {name: surface.arguments_of(name) for name in released}
    assert not {name: (old, now[name]) for name, old in released.items() if old and not keeps(old, now[name])}


def test_the_commands_flags():
    released, now = json.loads((DATA / "flags.json").read_text()), surface.flags()
    assert not released.keys() - now.keys()
    assert not {flag: (old, now[flag]) for flag, old in released.items() if old not in (None, now[flag])}

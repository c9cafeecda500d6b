"""The lists in docs/reference/operators.md. `python -m stridewise.testing.manual PAGE` writes them anew."""

import sys
from pathlib import Path

import torch

from stridewise.pytorch.lowering.table import RULES
from stridewise.testing.db import families
from stridewise.testing.native import Native
from stridewise.testing.opinfo import FLOATS

_START = "## By family"


def _spelled(dtypes: set[torch.dtype]) -> str:
    floats = ["floats"] if dtypes.issuperset(FLOATS) else []
    return ", ".join(floats + sorted(str(x).removeprefix("torch.") for x in dtypes if not (floats and x in FLOATS)))


def _listed(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(set(names)))


def updated(page: str) -> str:
    """The page, with all that follows its introduction made from the database and the table of lowerings."""
    sections = [page.partition(_START)[0] + _START]
    for family in families:
        checked: dict[str, set[torch.dtype]] = {}
        for info in family.ENTRIES:
            if isinstance(info.op, Native) and info.op.captured:
                checked.setdefault(info.name.removesuffix(".compiled"), set()).update(info.dtypes_on("cpu"))
        rows: dict[str, list[str]] = {}
        for name, dtypes in checked.items():
            rows.setdefault(_spelled(dtypes), []).append(name)
        if rows:
            lines = [f"| {_listed(names)} | {dtypes} |" for dtypes, names in rows.items()]
            title = str(family.__doc__).partition("\n")[0].removesuffix(".").removesuffix(", under the compile backend")
            sections += [f"### {title}", "\n".join(["| Entries | Checked in |", "|---|---|", *lines])]
    lowered = [name.partition(".")[0] for name in RULES if "::" not in name]
    return "\n\n".join([*sections, "## By ATen's name", _listed(lowered)]) + "\n"


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(updated(path.read_text(encoding="utf-8")), encoding="utf-8")

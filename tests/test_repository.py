"""The tree stays small enough to read, and the manual points at things that exist."""

import re
from pathlib import Path

import pytest
import torch

from tests.engines.harness import needs_kernels

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
MOST_FILES = 18
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def links(page):
    """Each relative link's file and heading."""
    found = (link.partition("#") for link in re.findall(r"\]\((?!\w+:)([^)]+)\)", prose(page)))
    return [((page.parent / path).resolve() if path else page, heading) for path, _, heading in found]


def headings(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("top", ["src", "tests", "docs", "benchmarks"])
def test_no_folder_is_crowded(top):
    folders = [ROOT / top, *(path for path in (ROOT / top).rglob("*") if path.is_dir() and path.name != "__pycache__")]
    counts = {str(folder.relative_to(ROOT)): sum(map(Path.is_file, folder.glob("[!.]*"))) for folder in folders}
    assert {folder: count for folder, count in counts.items() if count > MOST_FILES} == {}


@each_page
def test_links_resolve(page):
    broken = [(to, at) for to, at in links(page) if not to.exists() or (at and at not in headings(to))]
    assert broken == []


@each_page
def test_the_paths_that_a_page_names_exist(page):
    """A path starts at the repository's root or at the package's."""
    text, homes = page.read_text(encoding="utf-8"), (ROOT, ROOT / "src/stridewise")
    tops = {path.name for home in homes for path in home.iterdir() if path.is_dir()}
    named = [path for path in re.findall(r"[` ](\w+/[\w/]*(?:\.py)?)[`\s]", text) if path.split("/")[0] in tops]
    assert [path for path in named if not any((home / path).exists() for home in homes)] == []


def test_the_readme_lists_every_page():
    assert set(PAGES[1:]) - {to for to, _ in links(PAGES[0])} == set()


@needs_kernels
def test_the_tutorial_runs_as_it_is_printed(capsys):
    text = (ROOT / "docs/contributing/tutorial.md").read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), names := {})
    assert [line.split(":")[0].strip() for line in capsys.readouterr().out.splitlines()] == ["ours", "a copy", "eager"]

    x, weight, y = torch.tensor([[3.0, -3.0], [1.0, 7.0]]), torch.tensor([1.0, 2.0]), torch.empty(2, 2)
    names["rms_norm"](x, weight, y, eps=0)
    torch.testing.assert_close(y, torch.tensor([[1.0, -2.0], [0.2, 2.8]]))
    for arguments in ((x.t(), weight, y), (x, weight[:1], y), (x, weight, x)):
        with pytest.raises(ValueError, match="rms_norm"):
            names["rms_norm"](*arguments)

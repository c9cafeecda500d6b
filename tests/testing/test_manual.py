from pathlib import Path

from stridewise.testing.manual import updated


def test_the_page_of_operators_is_current():
    page = (Path(__file__).parents[2] / "docs/reference/operators.md").read_text(encoding="utf-8")
    assert "`cumsum`" in page
    assert page == updated(page), "run: python -m stridewise.testing.manual docs/reference/operators.md"

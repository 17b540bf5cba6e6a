import re
from pathlib import Path

import pytest

from fleetlens_core.model.dimensions import BUILT_IN_DIMENSIONS, LABELS
from scripts.settings_reference import reference

PROJECT = Path(__file__).parents[1]
PAGES = [PROJECT / "README.md", *sorted((PROJECT / "docs").rglob("*.md"))]


def test_the_settings_reference_is_current():
    assert (PROJECT / "docs/reference/settings.md").read_text() == reference(), "run `make docs`"


def test_the_dimensions_page_gives_each_ones_attributes_in_order():
    page = (PROJECT / "docs/getting-started/dimensions.md").read_text()
    for name, keys in (BUILT_IN_DIMENSIONS | LABELS).items():
        row = f"| `{name}` | {', '.join(f'`{key}`' for key in keys)} |"
        assert (row if keys else f"`{name}`") in page


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(PROJECT)))
def test_links_lead_to_files_and_headings_that_exist(page):
    prose = re.sub(r"`+[^`]*`+", "", page.read_text())
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)", prose):
        assert anchor in anchors(page.parent / (target or page.name))


def test_the_readme_lists_every_page():
    readme = (PROJECT / "README.md").read_text()
    assert [page.name for page in (PROJECT / "docs").glob("*.md") if f"docs/{page.name}" not in readme] == []

import re
from pathlib import Path

import pytest

from fleetlens_core.conventions import genai
from fleetlens_core.model.dimensions import BUILT_IN_DIMENSIONS, LABELS
from scripts.settings_reference import reference

PROJECT = Path(__file__).parents[1]
PAGES = [*sorted(PROJECT.glob("*.md")), *sorted((PROJECT / "docs").rglob("*.md"))]


def test_the_settings_reference_is_current():
    assert (PROJECT / "docs/reference/settings.md").read_text() == reference(), "run `make docs`"


def test_the_dimensions_page_gives_each_ones_attributes_in_order():
    page = (PROJECT / "docs/getting-started/dimensions.md").read_text()
    for name, keys in (BUILT_IN_DIMENSIONS | LABELS).items():
        keys += genai.CONVENTION.labels.get(name, ())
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


def test_the_readme_or_the_frameworks_page_links_to_every_page():
    indexes = PROJECT / "README.md", PROJECT / "docs/getting-started/frameworks/README.md"
    linked = {
        (index.parent / target).resolve()
        for index in indexes
        for target in re.findall(r"\]\(([^)#]+)", index.read_text())
    }
    assert [page for page in PAGES if page not in {*linked, *indexes}] == []

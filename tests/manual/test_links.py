"""Every relative link and anchor of the manual leads somewhere, and the index lists every page."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
INDEX = ROOT / "docs/README.md"
PAGES = sorted(ROOT.glob("docs/**/*.md"))


def prose(page):
    return re.sub(r"(?ms)^```.*?^```$", "", page.read_text())


def links(page):
    """The file and the anchor, which may be empty, of each relative link."""
    for target in re.findall(r"\]\(([^):]+)\)", prose(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path if path else page).resolve(), anchor


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *PAGES], ids=lambda page: str(page.relative_to(ROOT))
)
def test_links_lead_somewhere(page):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_index_lists_every_page():
    listed = {file for file, _ in links(INDEX)}
    assert [page for page in PAGES if page != INDEX and page.resolve() not in listed] == []

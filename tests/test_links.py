"""Every relative link in the Markdown files, and every page that the code names, leads somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [
    *ROOT.glob("*.md"),
    *(page for folder in ("docs", "experiments", "qforge") for page in (ROOT / folder).rglob("*.md")),
]


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(link, page):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_no_link_is_broken(page):
    links = re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page))
    assert [link for link in links if not leads_somewhere(link, page)] == []


def test_the_pages_that_the_code_names_exist():
    sources = [path for folder in ("qforge", "scripts", "examples") for path in (ROOT / folder).rglob("*.py")]
    named = {
        link
        for path in sources
        for link in re.findall(r"docs/[\w/-]+\.md(?:#[\w-]+)?", path.read_text("utf-8"))
    }
    assert named and [link for link in named if not leads_somewhere(link, ROOT / "README.md")] == []


def test_the_index_lists_every_reference_page():
    folder = ROOT / "docs/reference"
    listed = re.findall(r"\]\(([\w-]+\.md)", prose(folder / "README.md"))
    assert {page.name for page in folder.glob("*.md")} == {"README.md", *listed}

"""Every link in the manual leads somewhere, and so does every mention of a page in the code."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]
DOCS = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "tests/conformance/README.md", *DOCS]
FENCED = re.compile(r"^```.*?^```$", re.MULTILINE | re.DOTALL)


def prose(page: Path) -> str:
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def anchors(page: Path) -> set[str]:
    """The names that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page: Path) -> list[str]:
    return re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))


def leads_somewhere(page: Path, link: str) -> bool:
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    assert [link for link in links(page) if not leads_somewhere(page, link)] == []


def test_the_readme_lists_every_page():
    listed = {ROOT / link for link in links(ROOT / "README.md")}
    assert [page for page in DOCS if page not in listed] == []


def test_the_code_names_only_pages_that_exist():
    files = [file for pattern in ("src/**/*.rs", "perf/**/*.py", "scripts/*") for file in ROOT.glob(pattern)]
    texts = (file.read_text(encoding="utf-8") for file in files if file.is_file())
    names = {name for text in texts for name in re.findall(r"\bdocs/[\w/-]+\.md", text)}
    assert names
    assert [name for name in names if not (ROOT / name).exists()] == []

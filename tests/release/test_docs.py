"""Every file and link that the docs name exists."""

import re

import pytest

from tests.release.surface import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FOLDERS = sorted(p.name for p in ROOT.iterdir() if p.is_dir() and not p.name.startswith("."))
# In code or in a command. A name with capitals after the folder is a pattern, not a file.
PATH = re.compile(rf"(?<![\w./:-])(?:{'|'.join(FOLDERS)})/(?![A-Z]{{2}})[\w./-]*")


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_references(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link
    for code in re.findall(r"```.*?```|`[^`]+`", page.read_text(), re.S):
        yield from (path for path in PATH.findall(code) if not (ROOT / path).exists())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_file_and_link_exists(page):
    assert list(broken_references(page)) == []


def test_a_missing_file_page_or_heading_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A `b`\n[x](#a-b) [x](#c) [x](no.md) `gateway/app.py` `gateway/no.py`")
    assert list(broken_references(page)) == ["#c", "no.md", "gateway/no.py"]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []

"""Each page's Python blocks run in order, as one program. `<!-- not run -->` before a block leaves it out."""

import re
from pathlib import Path

import pytest

from support.documented import python

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"(<!-- not run -->\n)?```python\n(.*?)```", re.DOTALL)


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def program(page):
    return "\n".join(code for skipped, code in BLOCK.findall(page.read_text("utf-8")) if not skipped)


@pytest.mark.parametrize("page", [page for page in PAGES if program(page)], ids=name_of)
def test_the_examples_run(page, tmp_path):
    (tmp_path / "example.py").write_text(program(page), "utf-8")
    python("example.py", cwd=tmp_path)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor of each link within the repository."""
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
        yield ((page.parent / path).resolve() if path else page), anchor


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    assert [target for target, _ in links(page) if not target.exists()] == []
    assert [(target.name, anchor) for target, anchor in links(page) if anchor and anchor not in anchors(target)] == []


def test_the_index_leads_to_every_page():
    index = ROOT / "docs" / "README.md"
    listed = {index, ROOT / "README.md", *(target for target, _ in links(index))}
    assert [name_of(page) for page in PAGES if page not in listed] == []

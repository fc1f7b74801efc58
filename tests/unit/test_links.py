"""Every relative link of the manual leads to a file, and every anchor to a heading."""

import re
from collections import Counter

import pytest

from tests.processes import ROOT

MANUAL_PAGES = sorted((ROOT / "docs").glob("*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), ROOT / "benchmarks" / "README.md", *MANUAL_PAGES]


def read_prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def list_anchors(page):
    """Return the anchors that GitHub generates for the headings."""
    names = Counter(
        re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
        for heading in re.findall(r"^#+ (.+)", read_prose(page), re.MULTILINE)
    )
    return {f"{name}-{n}" if n else name for name, count in names.items() for n in range(count)}


def is_valid_link(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in list_anchors(target))


def find_broken_links(page):
    links = re.findall(r"\]\((?!\w+:)([^)\s]+)", read_prose(page))
    return [link for link in links if not is_valid_link(page, link)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_page_has_no_broken_link(page):
    assert find_broken_links(page) == []


def test_the_pages_that_messages_name_exist():
    code = "".join(path.read_text() for path in (ROOT / "midaz_streaming").rglob("*.py"))
    named = set(re.findall(r"docs/[\w-]+\.md(?:#[\w-]+)?", code))
    assert named
    assert [link for link in named if not is_valid_link(ROOT / "README.md", link)] == []


def test_overview_and_navigation_lead_to_every_page():
    overview = (ROOT / "docs" / "index.md").read_text()
    navigation = (ROOT / "zensical.toml").read_text()
    names = {page.name for page in MANUAL_PAGES} - {"index.md"}
    assert {name for name in names if f"({name})" not in overview} == set()
    assert {name for name in names if f'"{name}"' not in navigation} == set()
    assert "(docs/index.md)" in (ROOT / "README.md").read_text()


def test_a_broken_link_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "## Writes outside `atomic()`\n```\n# comment\n```\n"
        "[a](#writes-outside-atomic) [b](page.md#comment) [c](gone.md) [d](https://example.com)"
    )
    assert find_broken_links(page) == ["page.md#comment", "gone.md"]

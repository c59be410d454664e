"""The links of the manual."""

import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = sorted(
    [*ROOT.glob("*.md")]
    + [page for folder in ("docs", "examples", "tests") for page in (ROOT / folder).rglob("*.md")]
)


def as_html(page):
    return MarkdownIt().enable("table").render(page.read_text("utf-8"))


def anchors(page):
    """The names that GitHub gives to the page's headings."""
    headings = re.findall(r"<h\d>(.*?)</h\d>", as_html(page))
    return {re.sub(r"<.*?>|&\w+;|[^\w -]", "", text).lower().replace(" ", "-") for text in headings}


def links(page):
    """The file and the anchor of each relative link and picture."""
    urls = map(urlsplit, re.findall(r'<(?:a href|img src)="(.*?)"', as_html(page)))
    return [
        ((page.parent / unquote(url.path or page.name)).resolve(), unquote(url.fragment))
        for url in urls
        if not url.scheme
    ]


def broken_links(page):
    return [
        (file.name, anchor)
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_relative_link_and_anchor_resolves(page):
    assert broken_links(page) == []


def test_a_missing_file_or_heading_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The world's `edge`\n\n[good](#the-worlds-edge) [bad](#edge) [gone](gone.md)\n"
        '<img src="gone.png">\n\n```\n# edge\n[code](code.md)\n```\n'
    )
    assert broken_links(page) == [("page.md", "edge"), ("gone.md", ""), ("gone.png", "")]


def test_the_readme_lists_every_page():
    listed = {file for file, _ in links(ROOT / "README.md")}
    assert {page.resolve() for page in ROOT.glob("docs/*.md")} - listed == set()

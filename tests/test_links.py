"""The manual's relative links, and the headings that they name."""

import re
from collections import Counter
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]


@cache
def read_page(page):
    """Return a page's link targets, and the anchors that GitHub gives its headings."""
    tokens = MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))
    parts = [part for token in tokens for part in token.children or ()]
    links = [link for part in parts if (link := part.attrGet("href") or part.attrGet("src"))]
    headings = [tokens[at + 1] for at, token in enumerate(tokens) if token.type == "heading_open"]
    titles = ["".join(part.content for part in heading.children) for heading in headings]
    counts = Counter(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles)
    return links, {f"{name}-{n}" if n else name for name, count in counts.items() for n in range(count)}


def broken_links(page):
    broken = []
    for link in read_page(page)[0]:
        url = urlsplit(link)
        if url.scheme or url.netloc:
            continue
        target = (page.parent / unquote(url.path)).resolve() if url.path else page
        anchor = unquote(url.fragment) if target.suffix == ".md" else ""
        if not target.exists() or (anchor and anchor not in read_page(target)[1]):
            broken.append(link)
    return broken


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_resolves(page):
    assert broken_links(page) == []


def test_a_missing_file_or_heading_is_found(tmp_path):
    (page := tmp_path / "a.md").write_text(
        "# On AWS, with `ray up`\n## Twice\n## Twice\n\n    # code [no link](code.md)\n\n"
        "[a](#on-aws-with-ray-up) [b](a.md#twice-1) [c](#twice-2) [d](#code) ![e](b.png) [f](https://x.invalid)"
    )
    assert broken_links(page) == ["#twice-2", "#code", "b.png"]

"""The manual's pages, read as Markdown."""

import re
import shlex
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def _tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def blocks(page):
    """Each fenced block's language, text and first line's index."""
    return [(token.info, token.content, token.map[0] + 1) for token in _tokens(page) if token.type == "fence"]


def spans(page):
    return [span for token in _tokens(page) for span in token.children or ()]


def commands(language, text):
    """The words of each line of an sh block. In other blocks, of the lines that call meshattn."""
    lines = text.replace("\\\n", " ").splitlines()
    calls = (line for line in lines if language == "sh" or line.startswith("meshattn "))
    return [words for line in calls if (words := shlex.split(line, comments=True))]


def anchors(page):
    """As GitHub makes them from the headings."""
    tokens = _tokens(page)
    titles = [tokens[index + 1] for index, token in enumerate(tokens) if token.type == "heading_open"]
    texts = ("".join(span.content for span in title.children) for title in titles)
    return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in texts}

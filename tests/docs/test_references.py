import pkgutil
from urllib.parse import unquote, urlsplit

import pytest

from tests.docs.pages import ROOT, anchors, every_page, spans


@every_page
def test_relative_links_and_anchors_resolve(page):
    broken = []
    for link in filter(None, (span.attrGet("href") or span.attrGet("src") for span in spans(page))):
        address = urlsplit(link)
        if address.scheme:
            continue
        target = page.parent / unquote(address.path) if address.path else page
        if not target.exists() or (address.fragment and unquote(address.fragment) not in anchors(target)):
            broken.append(link)
    assert not broken


@pytest.mark.parametrize("name", ["architecture.md", "papers.md"])
def test_the_maps_of_the_code_name_what_exists(name):
    packages = tuple(f"{path.parent.name}." for path in ROOT.glob("meshattn/*/__init__.py"))
    quoted = {span.content for span in spans(ROOT / "docs" / name) if span.type == "code_inline"}
    dotted = [text for text in quoted if text.startswith(packages)]
    assert dotted
    for text in dotted:
        pkgutil.resolve_name(f"meshattn.{text}")

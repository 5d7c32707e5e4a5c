"""The docs' links, anchors and paths lead somewhere, and the API reference is complete."""

import re
from pathlib import Path

import pytest

import dvdp
import dvdp_kernels

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
LINK = re.compile(r'\]\((?!http)([^)]+)\)|src="([^"]+)"')
SOURCE_PATH = re.compile(r"(?<![\w/])(?:bench|csrc|dvdp_kernels|python|tests)/[\w/.-]*[\w/]")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links(page):
    for link in map("".join, LINK.findall(prose(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@each_page
def test_source_paths(page):
    paths = {path for path in SOURCE_PATH.findall(page.read_text("utf-8")) if "NAME" not in path}
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in readme] == []


@pytest.mark.parametrize("package", [dvdp, dvdp_kernels], ids=lambda package: package.__name__)
def test_the_api_reference_has_every_public_name(package):
    named = set(re.findall(r"`(\w+)[`(]", prose(ROOT / "docs" / "api.md")))
    assert set(package.__all__) <= named

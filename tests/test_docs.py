"""The docs' links lead somewhere, and their epilogues are those that are tested."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """As GitHub makes them of headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_names_a_file_and_a_heading_that_exist(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


def test_the_recipes_for_epilogues_are_those_that_the_tests_run():
    pytest.importorskip("torch", reason="needs PyTorch, an optional extra")
    from recipes import RECIPES

    section = (ROOT / "docs/epilogues.md").read_text(encoding="utf-8").partition("## Recipes")[2]
    shown = re.findall(r"^```text\n(.*?)\n```", section, re.MULTILINE | re.DOTALL)
    assert sorted(shown) == sorted(recipe.text for recipe in RECIPES.values())

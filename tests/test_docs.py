"""The manual: its links lead somewhere, and its commands and columns exist."""

import re

import click

from gputally.cli.reference import reference
from tests.manual import PAGES, README, ROOT, commands_in, parse, prose
from tests.promises.surface import PROMISED, config_keys

LINK = re.compile(r"\]\((?!\w+:)([^)\s#]*)(?:#([^)\s]*))?\)")


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings}


def test_every_relative_link_and_anchor_leads_somewhere():
    links = [(page, *found) for page in PAGES for found in LINK.findall(prose(page))]
    dead = []
    for page, path, anchor in links:
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            dead.append(f"{page.name}: {path}#{anchor}")
    assert (dead, len(links) > len(PAGES)) == ([], True)


def test_the_readme_links_every_page():
    linked = {ROOT / path for path, _ in LINK.findall(prose(README))}
    assert set(PAGES) - linked == {README}


def test_the_manual_does_not_grow():
    """As `wc -w` counts. To add a page, say something else only once."""
    words = sum(len(page.read_text().split()) for page in ROOT.glob("docs/**/*.md"))
    assert words <= 39_600


def test_the_page_of_commands_is_current():
    page = (ROOT / "docs/commands.md").read_text()
    assert page == reference(), "python -m gputally.cli.reference > docs/commands.md"


def test_every_number_that_is_explained_is_one_that_is_given():
    first_cells = re.findall(r"^\| ([^|]*)", prose(ROOT / "docs/numbers.md"), re.MULTILINE)
    explained = set(re.findall(r"`(\w+)`", " ".join(first_cells)))
    assert "util_pct" in explained
    assert explained - set(PROMISED.read_text().split()) == set()


def test_every_config_key_is_named_in_the_manual():
    code = (re.findall(r"```.*?```|`[^`]*`", page.read_text(), re.DOTALL) for page in PAGES)
    written = " ".join(each for found in code for each in found).replace("_", "-")
    named = {word.lstrip("-") for word in re.findall(r"[\w-]+", written)}
    keys = {line.split()[-1] for line in config_keys()}
    assert "smtp-port" in keys
    assert keys - named == set()


def test_nothing_says_to_install_it_by_name():
    """It is not on PyPI, so that would find nothing, or a stranger's package."""
    by_name = re.compile(r"(?:pipx?|uv tool) install (?:-U |--upgrade )?['\"]?gputally(?!\S* @)")
    files = [*PAGES, *ROOT.glob("src/**/*.py"), *ROOT.glob("src/**/*.html")]
    assert [file.name for file in files if by_name.search(file.read_text())] == []


def test_every_command_in_the_manual_is_understood():
    shown = [(page, w[1:]) for page in PAGES for w in commands_in(page) if w[0] == "gputally"]
    refused = []
    for page, words in shown:
        try:
            parse([each for each in words if each != "--help"])
        except (click.UsageError, KeyError) as error:
            refused.append(f"{page.name}: {' '.join(words)}: {error}")
    assert (refused, len(shown) > len(PAGES)) == ([], True)

"""The manual's pages, and the commands that they show."""

import re
import shlex
from pathlib import Path

from gputally.cli.program import program
from gputally.cli.reference import leaves

ROOT = Path(__file__).parent.parent
README = ROOT / "README.md"
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
# They show a real scheduler's answers, so tests/deploy/test_setup.py follows them, on the labs.
ON_THE_LABS = sorted(ROOT.glob("docs/guides/set-up-*.md"))
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
# In a `console` block: a command after its prompt, and then its output.
COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)


def commands_in(page):
    """The words of each line of shell, up to a pipe or a redirection."""
    scripts = (text for language, text in BLOCK.findall(page.read_text()) if language == "sh")
    for line in (line for text in scripts for line in text.replace("\\\n", " ").splitlines()):
        try:
            words = shlex.split(re.split(r" (?:[|>;&]|2>)", line)[0], comments=True)
        except ValueError:  # A quotation that goes on over several lines.
            continue
        if words:
            yield words


def prose(page):
    return BLOCK.sub("", page.read_text())


def parse(words):
    """Raises click's error for a command, option or argument that is not there."""
    commands = dict(leaves(program))
    name = " ".join(words[:2]) if " ".join(words[:2]) in commands else words[0]
    commands[name].make_context(name, words[len(name.split()) :])

import re

import click

from gputally.cli.program import program


def test_help_shows_every_command_once_under_who_asks(ask):
    sections = ask("--help", output=None).stdout.split("\n\nIf you ")[1:]
    shown = [re.findall(r"^  (\S+)", each, re.MULTILINE) for each in sections]
    assert sorted(name for names in shown for name in names) == program.list_commands(
        click.Context(program)
    ), "Name each command once under GROUPS in cli/program.py."
    assert (sections[0].partition("\n")[0], shown[0][0]) == ("run jobs:", "free")
    assert "..." not in "".join(sections)

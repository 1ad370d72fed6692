"""docs/commands.md, from the commands: `python -m gputally.cli.reference > docs/commands.md`."""

import inspect
import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator

import click

from gputally.cli.frame import COMMON_KEYS
from gputally.cli.program import program

_INTRODUCTION = """\
# Commands

<!-- Made by `python -m gputally.cli.reference`. Change the commands, not this page. -->

Options follow the command, and `gputally COMMAND --help` prints its part of this page."""
_SHARED_FROM = 3  # An option that this many commands have is explained once.

_Option = tuple[str, str]  # Its flags, and its help.


def reference() -> str:
    commands = dict(leaves(program))
    uses = Counter(option for each in commands.values() for option in _own_options(each))
    shared = [option for option, count in uses.items() if count >= _SHARED_FROM]
    parts = [
        _INTRODUCTION,
        "## Common options",
        "Each is also a [config](reference/configuration.md) key, and a `GPUTALLY_*` variable.",
        _listed(_options(each for each in commands["job"].params if each.name in COMMON_KEYS)),
        "## Options of several commands",
        _listed(shared),
    ]
    for name, command in commands.items():
        parts += [f"## {name}", *_section(name, command, shared)]
    return "\n\n".join(parts) + "\n"


def leaves(group: click.Group, path: str = "") -> Iterator[tuple[str, click.Command]]:
    """Every command that can be run, by the words that name it."""
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        if isinstance(command, click.Group):
            yield from leaves(command, f"{path}{name} ")
        elif command:
            yield path + name, command


def _section(name: str, command: click.Command, shared: list[_Option]) -> Iterator[str]:
    if not command.add_help_option:
        yield f"{command.help}\nSee [Drop-ins](reference/drop-ins.md)."
        return
    _, *arguments = command.collect_usage_pieces(click.Context(command))
    if arguments:
        yield f"`gputally {name} {' '.join(arguments)}`"
    for paragraph in inspect.cleandoc(command.help or "").split("\n\n"):
        if paragraph.startswith("\b\n"):
            language = "sh" if "gputally " in paragraph else ""
            yield f"```{language}\n{paragraph[2:]}\n```"
        else:
            yield textwrap.fill(paragraph, 100, break_on_hyphens=False)
    options = _own_options(command)
    if own := [each for each in options if each not in shared]:
        yield _listed(own)
    if flags := [re.findall(r"--[\w-]+", each[0])[0] for each in options if each in shared]:
        yield f"Also `{'`, `'.join(flags)}`."
    if command.params and not _takes_common(command):
        yield "It takes none of the common options."


def _takes_common(command: click.Command) -> bool:
    return {each.name for each in command.params}.issuperset(COMMON_KEYS)


def _own_options(command: click.Command) -> list[_Option]:
    common = COMMON_KEYS if _takes_common(command) else ()
    return _options(p for p in command.params if p.name not in common)


def _options(parameters: Iterable[click.Parameter]) -> list[_Option]:
    context = click.Context(program)
    options = (each for each in parameters if isinstance(each, click.Option))
    return [record for each in options if (record := each.get_help_record(context))]


def _listed(options: Iterable[_Option]) -> str:
    return "\n".join(f"- `{flags}`: {' '.join(text.split())}" for flags, text in options)


if __name__ == "__main__":
    print(reference(), end="")

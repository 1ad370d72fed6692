"""docs/commands.md, from the commands: `python -m gputally.cli.reference > docs/commands.md`."""

import inspect
import textwrap
from collections.abc import Iterable, Iterator

import click

from gputally.cli.frame import COMMON_KEYS
from gputally.cli.program import program

_INTRODUCTION = """\
# Commands

<!-- Made by `python -m gputally.cli.reference`. Change the commands, not this page. -->

Options follow the command, and `gputally COMMAND --help` prints its part of this page.
[Numbers](numbers.md) explains the figures."""


def reference() -> str:
    commands = dict(leaves(program))
    index = (
        (f"[`{name}`](#{name.replace(' ', '-')})", each.get_short_help_str(200))
        for name, each in commands.items()
    )
    parts = [
        _INTRODUCTION,
        _table("Command", index),
        "## Common options",
        "Each is also a [config](reference/configuration.md) key, and a `GPUTALLY_*` variable.",
        _options(each for each in commands["job"].params if each.name in COMMON_KEYS),
    ]
    for name, command in commands.items():
        parts += [f"## {name}", *_section(name, command)]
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


def _section(name: str, command: click.Command) -> Iterator[str]:
    if not command.add_help_option:
        yield f"{command.help}\nSee [Drop-ins](reference/drop-ins.md) and its `--help`."
        return
    arguments = command.collect_usage_pieces(click.Context(command))
    yield f"`gputally {name} {' '.join(arguments)}`"
    for paragraph in inspect.cleandoc(command.help or "").split("\n\n"):
        if paragraph.startswith("\b\n"):
            language = "sh" if "gputally " in paragraph else ""
            yield f"```{language}\n{paragraph[2:]}\n```"
        else:
            yield textwrap.fill(paragraph, 100, break_on_hyphens=False)
    names = {each.name for each in command.params}
    shared = COMMON_KEYS if names.issuperset(COMMON_KEYS) else ()
    own = [p for p in command.params if isinstance(p, click.Option) and p.name not in shared]
    if own:
        yield _options(own)
    if names and not shared:
        yield "It takes none of the common options."


def _options(options: Iterable[click.Parameter]) -> str:
    context = click.Context(program)
    records = (each.get_help_record(context) for each in options)
    return _table("Option", ((f"`{flags}`", text) for flags, text in filter(None, records)))


def _table(heading: str, rows: Iterable[tuple[str, str]]) -> str:
    lines = [(heading, "What it does"), ("---", "---"), *rows]
    cells = ([" ".join(cell.split()).replace("|", "\\|") for cell in line] for line in lines)
    return "\n".join(f"| {left} | {right} |" for left, right in cells)


if __name__ == "__main__":
    print(reference(), end="")

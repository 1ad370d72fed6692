"""The commands. Each is a drop-in, a module in commands/ or a registered request."""

from importlib import import_module
from pathlib import Path

import click

from gputally import __version__
from gputally.cli.drop_ins import DROP_INS, drop_in
from gputally.cli.frame import command_for
from gputally.config.decode import nearest
from gputally.reports.registry import REQUESTS, request_type

_FILES = Path(__file__).with_name("commands").iterdir()
_MODULES = {file.stem for file in _FILES if file.suffix == ".py"} - {"__init__"}

# The sections of --help, by who asks. A test fails for a command that is in none.
GROUPS = {
    "If you run jobs": "free waits job run gpus rightsize why",
    "If you lead a team, or pay": "overview workloads inference ledger statement budgets",
    "If you plan the fleet": "whatif mig-plan",
    "If you keep the nodes running": "nodes health card mark reliability",
    "If you set the rules": "alerts backtest exempt audit impact",
    "If you run gputally": "demo setup doctor config collect serve token store record",
    "If you come from another tool": " ".join(DROP_INS),
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted({*_MODULES, *DROP_INS, *(name.split()[0] for name in REQUESTS)})

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in DROP_INS:
            return drop_in(cmd_name)
        if cmd_name in _MODULES:
            command: click.Command = import_module(f"gputally.cli.commands.{cmd_name}").command
            return command
        known = cmd_name in self.list_commands(ctx)
        return command_for(cmd_name, request_type(cmd_name)) if known else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.list_commands(ctx)))  # The same in every section.
        for heading, names in GROUPS.items():
            commands = {name: self.get_command(ctx, name) for name in names.split()}
            rows = [
                (name.ljust(width), command.get_short_help_str(limit=200))
                for name, command in commands.items()
                if command
            ]
            with formatter.section(heading):
                formatter.write_dl(rows)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        names = self.list_commands(ctx)
        if args[0] == "help":
            args = [*args[1:], "--help"]
        if args[0] == "--help":
            click.echo(ctx.get_help())
            ctx.exit()
        if args[0] not in names and not args[0].startswith("-") and not ctx.resilient_parsing:
            ctx.fail(f"There is no command {args[0]!r}. {nearest(args[0], names)}")
        return super().resolve_command(ctx, args)


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="gputally", message="%(prog)s %(version)s")
def program() -> None:
    """Which GPUs are free, who holds the rest, and what each workload really uses.

    Start with `gputally free`, or with `gputally demo` if there is no cluster at hand.
    Options follow the command.
    """


def with_advice(error: click.NoSuchOption) -> click.UsageError:
    """For an option before the command, and for --json: click's own hints help with neither."""
    name = error.option_name
    if error.ctx and error.ctx.parent is None:
        advice = f"Options follow the command: gputally COMMAND {name} ..."
    elif name in ("--json", "--csv", "--html"):
        advice = f"Write -o {name[2:]}."
    else:
        return error
    return click.UsageError(f"{error.message} {advice}", error.ctx)

"""The options that commands share, and the command that is made from a request."""

import functools
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from gputally.cli.console import check_output, say, show, use_json_logs
from gputally.config.load import Config
from gputally.dispatch.answer import answer
from gputally.dispatch.config import read_config
from gputally.model.errors import SourceError, UnknownWorkload
from gputally.reports.request import Parameter, Request

_CLEAR_SCREEN = "\x1b[H\x1b[2J"

Body = Callable[..., Any]

# Each is named as its config key. The values stay text until the settings are decoded.
_COMMON: dict[str, dict[str, Any]] = {
    "--config": {"metavar": "FILE", "help": "YAML settings."},
    "--scheduler": {"metavar": "slurm|kubernetes|none", "help": "Read only this one."},
    "--cluster": {"metavar": "NAME", "multiple": True, "help": "A Slurm cluster or kube context."},
    "--kubeconfig": {"metavar": "FILE", "help": "In place of KUBECONFIG or ~/.kube/config."},
    "--prometheus": {"metavar": "URL", "help": "A server with Prometheus' query API."},
    "--scrape": {"metavar": "URL", "multiple": True, "help": "An exporter's /metrics, or auto."},
    "--from": {"metavar": "PATH", "multiple": True, "help": "Read saved output or a recording."},
    "--store": {"metavar": "PATH_OR_URL", "help": "An SQLite file, postgresql://..., or none."},
    "--server": {"metavar": "URL", "help": "Ask a running `gputally serve`."},
    "--fields": {"metavar": "LIST", "help": "The columns of saved output that has no header."},
    "--since": {"metavar": "T", "help": "7d, 90m, an ISO date or time, or epoch seconds."},
    "--until": {"metavar": "T", "help": "The same; now by default."},
    "--timeout": {"metavar": "SECONDS", "help": "How long to wait for each command or request."},
    "--output": {"metavar": "FORMAT", "help": "table (the default), json, csv, html or parquet."},
    "--table": {"metavar": "NAME", "help": "Show only this table, in full; picks the CSV."},
    "--sort": {"metavar": "COLUMN", "help": "Order rows by it; -COLUMN is descending."},
}
COMMON_KEYS = tuple(flag[2:] for flag in _COMMON)
_SPELLINGS = {"--output": ["-o", "--output"], "--cluster": ["--cluster", "--context"]}
_WATCH_OPTIONS = [
    click.Option(["--watch"], is_flag=True, help="Refresh until Ctrl-C, or a job's end."),
    click.Option(
        ["--interval"],
        type=click.FloatRange(1, 86400),
        default=10,
        metavar="SECONDS",
        help="Between refreshes; 10 by default.",
    ),
]


def common_options(body: Body) -> Body:
    """Adds the common options, and hands `body` a function that reads the Config from them."""

    @functools.wraps(body)
    def command(**arguments: Any) -> Any:
        options = {key: arguments.pop(key) for key in COMMON_KEYS}
        load = functools.partial(read_config, path=options.pop("config"), options=options)
        return body(load, **arguments)

    for flag, details in reversed(_COMMON.items()):
        click.option(*_SPELLINGS.get(flag, [flag]), **details)(command)
    return command


def start_service(config: Config) -> None:
    """Checks the whole config at the start, since a service may first use a part of it hours on."""
    from gputally.reports.config_check import require_valid

    if config.settings.log_format == "json":
        use_json_logs()
    require_valid(config)


def command_for(name: str, request_type: type[Request]) -> click.Command:
    """`name` is all of the words after `gputally`."""

    def run(
        load: Callable[[], Config], watch: bool = False, interval: float = 0, **values: Any
    ) -> int:
        request, config = request_type.parse(values), load()
        check_output(config.settings, sys.stdout)
        if watch:
            return _watch(name, request, config, interval)
        report = answer(name, request, config)
        show(report, config.settings)
        return request.exit_status(report)

    own = [*map(_click_parameter, request_type.parameters())]
    own += _WATCH_OPTIONS if request_type.watchable else []
    declare = click.command(name.split()[-1], params=own, help=request_type.help())
    return declare(common_options(run))


def _click_parameter(parameter: Parameter) -> click.Parameter:
    """click only gathers the words. The request checks them."""
    kind = click.Path(dir_okay=False) if parameter.kind is Path else None
    if parameter.positional:
        nargs = -1 if parameter.multiple else 1
        return click.Argument(
            [parameter.field], required=parameter.required, nargs=nargs, type=kind
        )
    choices = parameter.choices
    return click.Option(
        [parameter.field, *(f"-{n}" if len(n) == 1 else f"--{n}" for n in parameter.names)],
        type=kind,
        is_flag=parameter.flag or None,  # With False, click lets the value be left out.
        multiple=parameter.multiple,
        metavar=parameter.metavar or (f"[{'|'.join(choices)}]" if choices else None),
        help=parameter.help,
        shell_complete=lambda _, __, start: [each for each in choices if each.startswith(start)],
    )


def _watch(name: str, request: Request, config: Config, interval_seconds: float) -> int:
    """Until Ctrl-C, or until what it follows has ended."""
    was_seen = False
    while True:
        try:
            report = answer(name, request, config)
        except SourceError as error:  # A watch outlives a restart of the scheduler.
            if isinstance(error, UnknownWorkload) and not was_seen:
                raise
            if isinstance(error, UnknownWorkload) and error.is_certain:
                say("It is no longer known: it has ended, or was deleted.")
                return 0
            _clear_screen()
            say(str(error))
        else:
            _clear_screen()
            show(report, config.settings)
            if (following := request.next_in_watch(report)) is None:
                return request.exit_status(report)
            request, was_seen = following, True
        time.sleep(interval_seconds)


def _clear_screen() -> None:
    if sys.stdout.isatty():
        print(_CLEAR_SCREEN, end="", flush=True)

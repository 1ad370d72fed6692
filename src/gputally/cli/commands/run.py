import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import click

from gputally.actions.command import callers_environment, exit_like, run_command, shell_status
from gputally.cli.console import say, show
from gputally.cli.frame import common_options
from gputally.config.load import Config
from gputally.config.settings import Settings
from gputally.model.errors import GputallyError
from gputally.model.report import Report
from gputally.reports.run.report import Measurement

_OPTIONS_WITH_EFFECT = {"config", "output", "table", "sort", "interval", "report"}


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.argument("words", metavar="-- COMMAND...", nargs=-1, required=True, type=click.UNPROCESSED)
@click.option(
    "--interval",
    type=click.FloatRange(0.11, 3600),
    default=1,
    metavar="SECONDS",
    help="Between samples; 1 by default.",
)
@click.option("--report", metavar="FILE", help="Write the report there, not to standard error.")
@common_options
def command(
    load: Callable[[], Config], words: tuple[str, ...], interval: float, report: str | None
) -> int:
    """Run a command, then show its GPU use and peak memory.

    It needs only the NVIDIA driver. Input, output, signals and the exit status pass through, and
    the command runs whether or not it can be measured.

    \b
    gputally run -- python train.py --epochs 3
    """
    # Python has None for a stream that the caller closed, and print() then picks the other.
    nowhere = Path(os.devnull).open("w")  # noqa: SIM115
    sys.stdout, sys.stderr = sys.stdout or nowhere, sys.stderr or nowhere
    try:
        settings = load().settings
    except GputallyError as error:  # A job that has queued for days must not fail on this.
        with suppress(OSError):
            say(f"{error} The command runs all the same.")
        settings = Settings()
    measurement = Measurement(callers_environment(), interval)
    status = run_command(words, measurement.environment)
    try:
        _deliver(measurement.finish(words, shell_status(status)), settings, report)
    except OSError:  # Standard error is full or has no reader; a last flush would spoil the status.
        os.dup2(nowhere.fileno(), 2)
    return exit_like(status)


def _deliver(report: Report, settings: Settings, path: str | None) -> None:
    try:
        if path is None:
            show(report, settings, sys.stderr)
        else:
            with Path(path).open("w", errors="replace") as file:
                show(report, settings, file)
        return
    except GputallyError as error:
        say(str(error))
    except OSError as error:
        say(f"Cannot write the report to {path}: {error.strerror}. It follows here.")
    output = "table" if settings.output == "parquet" else settings.output
    show(report, Settings(output=output), sys.stderr)


for _option in command.params:
    if isinstance(_option, click.Option):
        _option.hidden = _option.name not in _OPTIONS_WITH_EFFECT

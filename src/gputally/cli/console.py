"""Standard output and standard error."""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, TextIO

from msgspec.structs import replace

from gputally.config.settings import Settings
from gputally.model.errors import UsageError
from gputally.model.report import Report
from gputally.model.units import counted
from gputally.render.arrange import chosen_table, sorted_by
from gputally.render.text import printable, printable_lines, wrapped_lines

if TYPE_CHECKING:
    from logging import Logger

_USUAL_WIDTH, _NARROWEST = 80, 20
_json_log: "Logger | None" = None


def use_json_logs() -> None:
    from gputally.cli.logs import log_as_json

    global _json_log
    _json_log = log_as_json()


def say(message: str, *, failure: bool = False) -> None:
    if _json_log:
        (_json_log.error if failure else _json_log.info)("%s", message)
    else:
        lines = f"gputally: {printable_lines(message)}".split("\n")
        if width := width_of(sys.stderr):
            lines = [part for line in lines for part in wrapped_lines(line, width) or [""]]
        print("\n".join(lines), file=sys.stderr)


def width_of(stream: TextIO) -> int | None:
    """COLUMNS, or else the terminal's. A pipe or a file has none, so scripts get whole lines."""
    with suppress(KeyError, ValueError):
        if (columns := int(os.environ["COLUMNS"])) > 0:
            return max(columns, _NARROWEST)
    if not (stream and stream.isatty()):
        return None
    with suppress(OSError):
        return max(os.get_terminal_size(stream.fileno()).columns or _USUAL_WIDTH, _NARROWEST)
    return _USUAL_WIDTH


def wants_colour(stream: TextIO | None = None) -> bool:
    return (
        (stream or sys.stdout).isatty()
        and not os.getenv("NO_COLOR")
        and os.getenv("TERM") != "dumb"
    )


def rendered(report: Report, settings: Settings, stream: TextIO) -> Iterable[str]:
    """In pieces, since a large fleet's JSON is hundreds of megabytes."""
    if settings.output == "csv":
        from gputally.render.data import csv_pieces

        return csv_pieces(chosen_table(report, settings.table))
    if settings.table:
        table = replace(chosen_table(report, settings.table), shown=True, brief=None)
        report = report if settings.output == "json" else replace(report, tables=[table])
    if settings.output == "json":
        from gputally.render.data import json_pieces

        return json_pieces(report)
    if settings.output == "html":
        from gputally.render.page import html_pieces

        return html_pieces(report)
    from gputally.render.terminal import Terminal

    if report.problems and not stream.isatty():  # Standard error may not be kept with it.
        gap = f"Incomplete: {counted(len(report.problems), 'problem')}, named on standard error."
        report = replace(report, notes=[*report.notes, gap])
    return [Terminal(width=width_of(stream), colour=wants_colour(stream)).render(report)]


def check_output(settings: Settings, stream: TextIO) -> None:
    if settings.output == "parquet" and stream.isatty():
        raise UsageError("Parquet is not text. Send it to a file: -o parquet > report.parquet")


def show(report: Report, settings: Settings, stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    check_output(settings, stream)
    if settings.sort:
        report = sorted_by(report, settings.sort)
    if settings.output == "parquet":
        from gputally.render.parquet import as_parquet

        stream.buffer.write(as_parquet(report, chosen_table(report, settings.table)))
    else:
        stream.writelines(rendered(report, settings, stream))
    stream.flush()
    if settings.output in ("csv", "parquet"):  # A single table has no place for notes.
        for note in [*(["The data is simulated."] if report.simulated else []), *report.notes]:
            say(note)
    for problem in report.problems:
        say(f"{problem.source}: {printable(problem.message)}", failure=True)

"""A report as JSON or CSV, for programs."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec

from gputally.model.report import Column, Kind, Report, Row, Table
from gputally.model.rows import FrameRows, in_slices
from gputally.model.window import iso_utc
from gputally.render.text import no_formula, printable_json, printable_lines

if TYPE_CHECKING:
    import polars as pl

SCHEMA = 1
_MAY_NEED_CARE = r"^[^0-9A-Za-z]|[^ -~]"  # All other text is printable, and no formula.


def as_json(report: Report) -> str:
    return "".join(json_pieces(report))


def json_pieces(report: Report) -> Iterator[str]:
    window = report.window
    head = {
        "schema": SCHEMA,
        "report": report.name,
        "as_of": iso_utc(report.as_of),
        "window": window and {"since": iso_utc(window.start), "until": iso_utc(window.end)},
    }
    tail = {
        "problems": [msgspec.structs.asdict(problem) for problem in report.problems],
        "notes": report.notes,
        "simulated": report.simulated,
    }
    yield _json(head)[:-1] + ',"tables":{'
    for number, table in enumerate(report.tables):
        columns = _data_columns(table)
        yield f'{"," if number else ""}{_json(table.name)}:{{"rows":['
        for place, rows in enumerate(in_slices(table.rows)):
            if isinstance(rows, FrameRows):
                listed = printable_json(_exact_frame(columns, rows).write_json())
            else:
                listed = _json(_exact_rows(columns, rows))
            yield ("," if place else "") + listed[1:-1]
        summed = [column for column in columns if column.name in (table.total or ())]
        total = table.total and _exact_rows(summed, [table.total])[0]
        yield f'],"total":{_json(total)}}}'
    yield "}," + _json(tail)[1:] + "\n"


def as_csv(table: Table) -> str:
    return "".join(csv_pieces(table))


def csv_pieces(table: Table) -> Iterator[str]:
    """Unknown is an empty cell. The total is left out, so that a column can be summed."""
    columns = sorted(_data_columns(table), key=lambda column: column.trailing)
    yield _csv_lines([[column.name for column in columns]])
    for rows in in_slices(table.rows):
        if isinstance(rows, FrameRows):
            frame = _exact_frame(columns, rows)
            frame = frame.with_columns(map(_csv_series, frame))
            yield frame.write_csv(include_header=False, line_terminator="\r\n")
        else:
            cell = partial(_csv_cell, decimals=table.csv_decimals)
            yield _csv_lines(map(cell, row.values()) for row in _exact_rows(columns, rows))


def _data_columns(table: Table) -> list[Column]:
    return [column for column in table.columns if column.kind is not Kind.BAR]


def _exact_rows(columns: list[Column], rows: Sequence[Row]) -> list[Row]:
    names = [column.name for column in columns]
    exact = [{name: row.get(name) for name in names} for row in rows]
    for name in (column.name for column in columns if column.kind is Kind.TIME):
        for row in exact:
            if (instant := row[name]) is not None:
                row[name] = iso_utc(instant)
    return exact


def _exact_frame(columns: list[Column], rows: FrameRows) -> "pl.DataFrame":
    from gputally.render.frames import as_datetimes

    frame = rows.frame([column.name for column in columns])
    times = (frame[column.name] for column in columns if column.kind is Kind.TIME)
    return frame.with_columns(as_datetimes(own).dt.to_string("%FT%TZ") for own in times)


def _csv_lines(rows: Iterable[Iterable[Any]]) -> str:
    out = io.StringIO()
    # With \r\n as the terminator, csv quotes a cell that holds either character.
    csv.writer(out).writerows(rows)
    return out.getvalue()


def _csv_series(series: "pl.Series") -> "pl.Series":
    import polars as pl

    if series.dtype.is_nested() or (
        series.dtype == pl.String and series.str.contains(_MAY_NEED_CARE).any()
    ):
        return pl.Series(series.name, map(_csv_cell, series.to_list()), pl.String)
    return series


def _csv_cell(value: Any, decimals: int | None = None) -> Any:
    if decimals is not None and isinstance(value, float):
        return round(value, decimals) + 0.0  # Never -0.0.
    if isinstance(value, bool | list | tuple | dict):
        return _json(value)
    if not isinstance(value, str):
        return value
    if not value.isprintable():  # CSV is read in terminals too.
        value = printable_lines(value)
    return no_formula(value)


def _json(value: Any) -> str:
    try:
        return printable_json(msgspec.json.encode(value).decode())
    except UnicodeEncodeError:  # A note may repeat an option that was not typed in UTF-8.
        import json

        return json.dumps(value)

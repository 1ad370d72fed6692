"""A report as JSON or CSV, for programs."""

import csv
import io
from typing import Any

import msgspec

from gputally.model.report import Column, Kind, Report, Row, Table
from gputally.model.window import iso_utc
from gputally.render.text import no_formula, printable_json, printable_lines

SCHEMA = 1


def as_document(report: Report) -> dict[str, Any]:
    window = report.window
    return {
        "schema": SCHEMA,
        "report": report.name,
        "as_of": iso_utc(report.as_of),
        "window": window and {"since": iso_utc(window.start), "until": iso_utc(window.end)},
        "tables": {table.name: _table(table) for table in report.tables},
        "problems": [msgspec.structs.asdict(problem) for problem in report.problems],
        "notes": report.notes,
        "simulated": report.simulated,
    }


def as_json(report: Report) -> str:
    return _json(as_document(report)) + "\n"


def as_csv(table: Table) -> str:
    """Unknown is an empty cell. The total is left out, so that a column can be summed."""
    out = io.StringIO()
    # With \r\n as the terminator, csv quotes a cell that holds either character.
    writer = csv.writer(out)
    writer.writerow(column.name for column in _data_columns(table))
    writer.writerows(map(_csv_cell, row.values()) for row in _table(table)["rows"])
    return out.getvalue()


def _data_columns(table: Table) -> list[Column]:
    return [column for column in table.columns if column.kind is not Kind.BAR]


def _table(table: Table) -> dict[str, Any]:
    columns = _data_columns(table)
    names = [column.name for column in columns]
    times = [column.name for column in columns if column.kind is Kind.TIME]

    def exact(row: Row, keys: list[str]) -> Row:
        values = {key: row.get(key) for key in keys}
        for key in times:
            if (instant := values.get(key)) is not None:
                values[key] = iso_utc(instant)
        return values

    total = table.total and exact(table.total, [name for name in names if name in table.total])
    return {"rows": [exact(row, names) for row in table.rows], "total": total}


def _csv_cell(value: Any) -> Any:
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

"""--table and --sort."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from msgspec.structs import replace

from gputally.model.errors import UsageError
from gputally.model.hostlist import natural_key
from gputally.model.report import Kind, Report, Row, Table
from gputally.model.rows import column_values, picked_rows
from gputally.render.cells import BAD, DOUBTFUL, GOOD, TONES

_GRAVITY = (BAD, DOUBTFUL, None, GOOD)  # The order of states, by their tone.


def chosen_table(report: Report, name: str | None) -> Table:
    tables = {table.name: table for table in report.tables}
    name = name or report.main_table or report.tables[0].name
    if name not in tables:
        raise UsageError(f"--table: there is no table {name!r}. Choose from: {', '.join(tables)}.")
    return tables[name]


def sorted_by(report: Report, order: str) -> Report:
    """`-gpu_hours` is descending. Every table with that column is sorted, unknown values last."""
    name = order.removeprefix("-").replace("-", "_").lower()
    sortable = {
        table.name: [
            each.name for each in table.columns if each.kind not in (Kind.BAR, Kind.SERIES)
        ]
        for table in report.tables
    }
    if not any(name in names for names in sortable.values()):
        choices = ", ".join(dict.fromkeys(each for names in sortable.values() for each in names))
        raise UsageError(f"--sort: there is no column {name!r}. Choose from: {choices}.")

    def ordered(rows: Sequence[Row], kind: Kind) -> Sequence[Row]:
        own, text_key = column_values(rows, name), cache(natural_key)

        def key(at: int) -> tuple[int, Any]:
            value = own[at]
            if kind is Kind.STATUS:
                return _GRAVITY.index(TONES.get(value)), value
            return (0, value) if isinstance(value, int | float) else (1, text_key(str(value)))

        known = [at for at, value in enumerate(own) if value is not None]
        known.sort(key=key, reverse=order.startswith("-"))
        return picked_rows(rows, known + [at for at, value in enumerate(own) if value is None])

    def sorted_table(table: Table) -> Table:
        kind = next(each.kind for each in table.columns if each.name == name)
        rows, brief = ordered(table.rows, kind), table.brief
        if brief:
            brief = rows[: len(brief)] if table.brief_is_start else ordered(brief, kind)
        return replace(table, rows=rows, brief=brief)

    tables = [sorted_table(t) if name in sortable[t.name] else t for t in report.tables]
    return replace(report, tables=tables)

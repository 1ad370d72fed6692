"""The parameters that choose how a report is shown, and not what it says."""

from collections.abc import Sequence
from itertools import compress, count
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from gputally.model.errors import UsageError
from gputally.model.report import Column, Kind, Report, Row, Table
from gputally.model.rows import column_values, in_slices, picked_rows
from gputally.render.arrange import chosen_table, sorted_by
from gputally.reports.request import parse_flag
from gputally.web.questions import LONGEST_VALUE, Pairs
from gputally.web.refusal import BAD_REQUEST, Refusal, checking

OUTPUTS = ("json", "csv", "html", "parquet")
HELP = {
    "output": "json by default; csv and parquet give one table.",
    "table": "The table for CSV, and for `search`.",
    "sort": "Order rows by this column; -COLUMN is descending.",
    "search": "Only the rows whose text holds each of these words.",
    "mine": "Only your own workloads.",
}
_SEARCHED = (Kind.TEXT, Kind.PROSE, Kind.STATUS, Kind.HOLDERS)


class Arrangement(Struct, frozen=True, kw_only=True):
    output: str = "json"
    table: str | None = None
    sort: str | None = None
    search: str | None = None
    mine: bool = False
    page: int = 1

    def chosen(self, report: Report) -> Table:
        try:
            return chosen_table(report, self.table)
        except UsageError as error:
            raise Refusal(BAD_REQUEST, str(error).removeprefix("--table: "), "table") from None

    def applied(self, report: Report) -> Report:
        chosen = self.chosen(report)
        if self.search:
            tables = [found_in(t, self.search) if t is chosen else t for t in report.tables]
            report = replace(report, tables=tables)
        try:
            return sorted_by(report, self.sort) if self.sort else report
        except UsageError as error:
            raise Refusal(BAD_REQUEST, str(error).removeprefix("--sort: "), "sort") from None


def split(pairs: Pairs, *, paged: bool = False) -> tuple[Arrangement, list[tuple[str, str]]]:
    """The arrangement, and the rest."""
    pairs = [("output" if key == "o" else key, value) for key, value in pairs]
    names = {*HELP, "page"} - {"output"} if paged else {*HELP}
    own = {key: value for key, value in pairs if key in names}
    for name, value in own.items():
        if len(value) > LONGEST_VALUE:
            raise Refusal(BAD_REQUEST, "it is too long.", name)
    output, page = own.get("output") or "json", own.get("page") or "1"
    if output not in OUTPUTS:
        raise Refusal(BAD_REQUEST, f"choose from: {', '.join(OUTPUTS)}.", "output")
    if not (page.isascii() and page.isdigit() and int(page) > 0):
        raise Refusal(BAD_REQUEST, "write a whole number from 1 on.", "page")
    with checking("mine"):
        mine = "mine" in own and parse_flag(own["mine"] or "true")
    arrangement = Arrangement(
        output=output,
        table=own.get("table") or None,
        sort=own.get("sort") or None,
        search=own.get("search", "").strip() or None,
        mine=mine,
        page=int(page),
    )
    return arrangement, [(key, value) for key, value in pairs if key not in names]


def found_in(table: Table, search: str) -> Table:
    words = search.casefold().split()
    columns = [column for column in table.columns if column.kind in _SEARCHED]

    def matches(*values: Any) -> bool:
        text = "\n".join(map(str, filter(None, values))).casefold()
        return all(word in text for word in words)

    found = (
        matches(*values)
        for rows in in_slices(table.rows)
        for values in zip(*(_searched(column, rows) for column in columns), strict=True)
    )
    # The total is of all rows, and would mislead under some of them.
    rows = picked_rows(table.rows, list(compress(count(), found)))
    return replace(table, rows=rows, total=None, brief=None, if_empty="No row matches.")


def _searched(column: Column, rows: Sequence[Row]) -> list[Any]:
    values = column_values(rows, column.name)
    if column.kind is not Kind.HOLDERS:
        return values
    return [
        "\n".join(
            str(each[key]) for each in holders or () for key in ("id", "owner") if each.get(key)
        )
        for holders in values
    ]

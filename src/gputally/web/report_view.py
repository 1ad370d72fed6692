"""A report as one request wants it shown: sorted, searched and in pages."""

from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from gputally.model.report import Report, Table
from gputally.model.rows import column_values
from gputally.render.arrange import chosen_table
from gputally.web.arrangement import Arrangement
from gputally.web.grid import ROWS, Grid
from gputally.web.links import Links, url
from gputally.web.refusal import Refusal
from gputally.web.sitemap import PAGES

_FEW_ROWS = 12  # For a table that is not what the page is about.
_ROWS_FOR_SUGGESTIONS = 1000


class ReportView:
    def __init__(
        self, report: Report, shown: Arrangement, links: Links, asked: list[tuple[str, str]]
    ) -> None:
        self._links, self._asked = links, asked
        self._name = PAGES[links.path].report
        self._tables = {table.name: table for table in report.tables}
        # A form keeps the table and the order, which its next report need not have.
        self.main = chosen_table(report, None).name
        self.chosen = shown.table if shown.table in self._tables else self.main
        alone = replace(report, tables=[self._tables[self.chosen]], main_table=self.chosen)
        for sort in (shown.sort, None):
            with suppress(Refusal):
                self._shown = replace(shown, table=None, sort=sort)
                [self._arranged] = self._shown.applied(alone).tables
                break
        self.search = shown.search

    def table(self, name: str) -> Table:
        """Whole, whatever is searched for: a page's figures are taken from it."""
        return self._tables.get(name) or Table(name=name, title="", columns=[], rows=[])

    def grid(
        self,
        name: str,
        size: int | None = None,
        *,
        of_now: bool = False,
        only: list[str] | None = None,
    ) -> Grid:
        """`only` names the columns to show, in place of a terminal's."""
        links = self._links.of_now() if of_now else self._links
        if name != self.chosen:
            table, size = self.table(name), size or _FEW_ROWS
            # A link to just a few more rows would only be in the way.
            whole = len(table.rows) <= 1.5 * size
            return Grid(_narrowed(table, only), links, size=2 * size if whole else size)
        shown = self._shown
        table = _narrowed(self._arranged, only)
        return Grid(table, links, page=shown.page, size=size or ROWS, sort=shown.sort)

    def suggestions(self, column: str) -> list[str]:
        """Some of a column's values, for a field that filters by it."""
        values = column_values(self.table(self.main).rows[:_ROWS_FOR_SUGGESTIONS], column)
        return sorted({name for each in filter(None, values) for name in each.split(",")})

    def csv(self, name: str) -> str:
        shown = self._shown
        own = [("sort", shown.sort), ("search", shown.search)] if name == self.chosen else []
        mine = [("mine", "true")] if shown.mine else []
        return self.api(("output", "csv"), ("table", name), *own, *mine)

    def api(self, *more: tuple[str, Any]) -> str:
        return url(f"api/v1/{self._name}", [*self._asked, *more])


def _narrowed(table: Table, names: list[str] | None) -> Table:
    columns = {each.name: each for each in table.columns}
    if names is None or not columns:
        return table
    return replace(table, columns=[replace(columns[name], shown=True) for name in names])

"""One page of a table, as the templates draw it."""

import math
import re
from collections.abc import Sequence
from typing import Any, Self

from markupsafe import Markup
from msgspec import Struct
from msgspec.structs import replace

from gputally.model.report import Column, Kind, Row, Table
from gputally.render import cells
from gputally.render.page import sparkline
from gputally.render.text import printable, printable_lines
from gputally.web import drawings
from gputally.web.links import Links

ROWS = 50
MOST_HOLDERS = 6
# Columns that are set beneath another, by table, so that the figures fit on a screen.
_OF_WORKLOADS = {
    "name": ("kind", "id", "container", "role"),
    "id": ("container", "role"),
    "owner": ("group", "cluster"),
    "scheduler": ("sharing",),
    "util_pct": ("figures_of",),
}
_OF_NODES = {"model": ("instance_type",), "mem_used_gib": ("mem_requested_gib",)}
_OF_OTHERS = {"id": ("name",)}
_BENEATH: dict[str, dict[str, tuple[str, ...]]] = {
    **dict.fromkeys(("workloads", "containers", "waiting"), _OF_WORKLOADS),
    "conditions": {"rule": ("id",)},
    "groups": {"group": ("cluster",), **_OF_NODES},
    "nodes": {"node": ("cluster",), **_OF_NODES},
    "advice": {"id": ("name", "owner"), "target": ("current",)},
    "lines": {"group": ("cluster",), "kind": ("corrects", "charge"), "rate": ("prices",)},
}
_MONEY = re.compile(r"(^|_)cost($|_per_)")
_OF_BUDGETS = ("limit", "spent", "forecast")  # In the row's unit.
_METERED = ("util_pct", "cpu_util_pct")
# In pixels: a table's room on a screen of 1280, and what its parts take in a wide font.
_ROOM, _LETTER, _PADDING, _PROSE, _DRAWING, _GAUGE = 970, 7.6, 19, 240, 150, 88
WRAPPED_LETTERS = 24  # A longer name takes several lines.
_UNSORTABLE = (Kind.BAR, Kind.SERIES, Kind.HOLDERS)


class Cell(Struct):
    text: str
    style: str = ""  # number, prose, code, status, holders, bar or drawing.
    href: str | None = None
    detail: Any = None  # A percentage's value, a status' tone, a bar's parts, or the holders.
    beneath: str = ""

    @property
    def width(self) -> float:
        letters = max(len(self.text), 0.88 * len(self.beneath))
        if self.style in ("prose", "code", "holders"):
            letters = max([letters, *(len(each.text) for each in self.detail or ())])
            return min(letters * _LETTER, _PROSE)
        fixed = {"bar": _DRAWING, "drawing": _DRAWING}
        return fixed.get(self.style) or _LETTER * (
            min(letters, WRAPPED_LETTERS) + 2 * (self.style == "status")
        )


class Heading(Struct):
    name: str
    text: str
    style: str
    href: str | None
    order: str | None  # ascending or descending, if the rows are sorted by it.
    beneath: list["Heading"] = []


class Grid:
    def __init__(
        self,
        table: Table,
        links: Links,
        *,
        page: int = 1,
        size: int = ROWS,
        sort: str | None = None,
        sortable: bool = True,
    ) -> None:
        self._sortable = sortable and len(table.rows) > 1
        self.table, self._links, self._sort = table, links, sort
        self.pages = max(1, math.ceil(len(table.rows) / size))
        self.page = min(page, self.pages)
        self.first = (self.page - 1) * size
        self.rows = table.rows[self.first : self.first + size]
        shown = {each.name: each for each in cells.shown_columns(table, self.rows)}
        if "id" in shown:  # A job's number alone says little, and a page has room for its name.
            shown |= {each.name: each for each in table.columns if each.name == "name"}
        self._beneath = {
            name: [shown.pop(each) for each in lesser if each in shown]
            for name, lesser in _BENEATH.get(table.name, _OF_OTHERS).items()
            if name in shown
        }
        self.columns = [each for each in shown.values() if each.kind is not Kind.CODE]
        # Each row has these on lines of their own: what is to be pasted, and what does not fit.
        self.pasted = [each for each in shown.values() if each.kind is Kind.CODE]
        self.folded: list[Column] = []

    def fold(self, gauged: Sequence[str] = ()) -> Self:
        """Takes out the columns that a terminal would, until the others fit.

        Each of the `gauged` stays, and has a bar before it.
        """
        rows = [self.cells(row) for row in (*self.rows, self.table.total or {})]
        widths = {
            heading.name: _PADDING + max(_width_of(heading), *(row[at].width for row in rows))
            for at, heading in enumerate(self.headings(self.columns))
        }
        spare = [each for each in self.columns[1:] if each.name not in gauged]
        spare.sort(key=lambda each: (each.spare, each.kind is not Kind.PROSE))
        while spare and sum(widths.values()) + _GAUGE * len(gauged) > _ROOM:
            del widths[spare.pop().name]
        out = [each for each in self.columns if each.name not in widths]
        self.folded = [c for each in out for c in (each, *self._beneath.pop(each.name, ()))]
        self.columns = [each for each in self.columns if each.name in widths]
        return self

    def headings(self, columns: Sequence[Column]) -> list[Heading]:
        return [
            replace(
                self._heading(each), beneath=[*map(self._heading, self._beneath.get(each.name, ()))]
            )
            for each in columns
        ]

    def cells(self, row: Row, columns: Sequence[Column] | None = None) -> list[Cell]:
        def beneath(column: Column) -> str:
            texts = {c.name: _text(c, row) for c in self._beneath.get(column.name, ())}
            if "/" in texts.get("id", ""):  # It only repeats the group, the kind and the name.
                del texts["id"]
            if "/" in (row.get("id") or "") and column.name == "id":
                texts.pop("name", None)
            if texts.get("figures_of") == "own":
                del texts["figures_of"]
            return " · ".join(filter(None, texts.values()))

        columns = self.columns if columns is None else columns
        return [replace(self._cell(each, row), beneath=beneath(each)) for each in columns]

    @property
    def total(self) -> list[Cell] | None:
        if not self.table.total or len(self.table.rows) < 2:
            return None
        row = self.table.total
        own = [
            Cell(_text(each, row), _style(each), beneath=cell.beneath)
            for each, cell in zip(self.columns[1:], self.cells(row)[1:], strict=True)
        ]
        return [Cell("Total"), *own]

    def link(self, **changes: Any) -> str:
        """Sorting, searching and paging are of one table at a time."""
        same = self._links.given.get("table") in (None, self.table.name)
        fresh = {} if same else {"sort": None, "search": None}
        return f"{self._links.here(**fresh | changes, table=self.table.name)}#{self.table.name}"

    def _heading(self, column: Column) -> Heading:
        name, text = column.name, cells.heading(column)
        if column.kind in _UNSORTABLE or not self._sortable:
            return Heading(name, text, _style(column), None, None)
        order = {name: "ascending", f"-{name}": "descending"}.get(self._sort or "")
        down = order == "ascending" or (order is None and column.kind in cells.NUMERIC)
        return Heading(
            name, text, _style(column), self.link(sort=f"-{name}" if down else name), order
        )

    def _cell(self, column: Column, row: Row) -> Cell:
        kind, value = column.kind, row.get(column.name)
        if kind is Kind.BAR:
            parts = [(part, row.get(part)) for part in column.parts]
            return Cell("", "bar", None, [each for each in parts if each[1]])
        if kind is Kind.SERIES:
            points = [None if each is None else round(each, 1) for each in value or ()]
            times = [row.get(each) for each in column.parts]
            return Cell(
                Markup(sparkline(column, row)), "drawing", None, drawings.steps(points, *times)
            )
        if kind is Kind.HOLDERS and isinstance(value, list):
            more = len(value) - MOST_HOLDERS
            holders = [self.holder(each, row) for each in value[:MOST_HOLDERS]]
            return Cell(f"and {more:,} more" if more > 0 else "", "holders", None, holders)
        if kind in (Kind.PROSE, Kind.CODE) and isinstance(value, str):
            return Cell(printable_lines(value), "code" if column.pasted else kind.name.lower())
        text = _text(column, row)
        if kind is Kind.STATUS:
            return Cell(text, "status", None, cells.TONES.get(text, "neutral"))
        href = self._links.of_row(row).of_cell(self.table, column.name, row)
        return Cell(text, _style(column), href, value if column.name in _METERED else None)

    def holder(self, holder: Row, row: Row) -> Cell:
        href = self._links.workload(holder.get("id"), row.get("cluster"))
        return Cell(printable(cells.holder_text(holder)), href=href)


def cents(value: float | None) -> str:
    if value is None:
        return cells.UNKNOWN
    return "<0.01" if 0 < value < 0.005 else f"{value:z,.2f}"


def _text(column: Column, row: Row) -> str:
    """Money is to the cent. A unit's price of a few cents keeps its further decimals."""
    text, value = cells.cell_text(column, row), row.get(column.name)
    if column.kind not in cells.NUMERIC or text in ("", cells.UNKNOWN):
        return text
    is_budget = column.name in _OF_BUDGETS and row.get("unit") not in (None, "GPU-hours")
    is_small_price = column.kind is Kind.MONEY and abs(value or 0) < 0.1
    return (
        cents(value) if (is_budget or _MONEY.search(column.name)) and not is_small_price else text
    )


def _width_of(heading: Heading) -> float:
    """It wraps between words."""
    words = [word for each in (heading, *heading.beneath) for word in each.text.split()]
    return _LETTER * max(map(len, words), default=0)


def _style(column: Column) -> str:
    return "number" if column.kind in cells.NUMERIC else ""

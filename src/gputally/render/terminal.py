"""A report as plain or coloured text.

rich's Table is not used: it takes seconds for a few thousand rows.
"""

import sys
import textwrap
from collections.abc import Sequence
from itertools import zip_longest

from gputally.model.report import Column, Kind, Report, Row, Table
from gputally.render import cells
from gputally.render.text import cut, display_width, printable

BAR_WIDTH = 20
SPARK_WIDTH = 40
MIN_WRAP_WIDTH = 22
MIN_CUT_WIDTH = 12
GAP = "  "

_SPARKS = "▁▂▃▄▅▆▇█"
_BAR_MARKS = "█░▒·▓"  # They differ in shape, so the bar reads without colour.
_STYLES = {"bold": "1", "dim": "2", cells.GOOD: "32", cells.DOUBTFUL: "33", cells.BAD: "31"}
_WRAPPED = (Kind.PROSE, Kind.HOLDERS)


class Terminal:
    def __init__(self, *, width: int | None = None, colour: bool = False) -> None:
        """Without a width nothing is wrapped or cut, as suits a file or a pipe."""
        self._width = width or sys.maxsize
        self._colour = colour
        self._met_unknown = False

    def render(self, report: Report) -> str:
        self._met_unknown = False
        title = self._paint(printable(report.title), "bold")
        top = [f"{title}  {self._paint(cells.period(report), 'dim')}"]
        if report.simulated:
            top.append(self._paint(cells.SIMULATED, cells.DOUBTFUL))
        top += self._wrap(report.headline or "")
        blocks = [top, *(self._table(table) for table in report.tables if table.shown)]
        notes = [*report.notes, *([cells.UNKNOWN_LEGEND] if self._met_unknown else [])]
        blocks.append([line for note in notes for line in self._wrap(note, "* ")])
        return "\n\n".join("\n".join(block) for block in blocks if block) + "\n"

    def _table(self, table: Table) -> list[str]:
        rows = table.rows if table.brief is None else table.brief
        title = self._paint(printable(table.title), "bold")
        caption = self._wrap(table.brief_caption or "") if table.brief is not None else []
        if not rows:
            said = caption or self._wrap(table.if_empty or "")
            return [title, *said] if said else []
        columns = cells.shown_columns(table, rows)
        texts = [[self._cell(column, row) for column in columns] for row in rows]
        # Under a few of the rows, the sum of them all would look wrong.
        if table.total and table.brief is None:
            total = [self._cell(column, table.total) for column in columns]
            texts.append([total[0] or "Total", *total[1:]])
        self._met_unknown |= any(cells.UNKNOWN in row for row in texts)
        headings = [cells.heading(column) for column in columns]
        widths = self._fit(columns, [headings, *texts])
        lines = [title, *self._row(columns, widths, headings, "dim")]
        for position, row in enumerate(texts):
            lines += self._row(columns, widths, row, "bold" if position == len(rows) else None)
        lines += [self._bar_legend(column) for column in columns if column.kind is Kind.BAR]
        return lines + [self._paint(line, "dim") for line in caption]

    def _cell(self, column: Column, row: Row) -> str:
        if column.kind is Kind.BAR:
            return _bar([row.get(part) for part in column.parts])
        if column.kind is Kind.SERIES:
            return _sparkline(row.get(column.name) or [], column.ceiling)
        return cells.cell_text(column, row)

    def _fit(self, columns: list[Column], texts: list[list[str]]) -> list[int]:
        """Narrow the wrapped columns first, then cut the widest names. Numbers stay whole."""
        widths = [max(map(display_width, column)) for column in zip(*texts, strict=True)]
        excess = sum(widths) + len(GAP) * (len(widths) - 1) - self._width
        for kinds, least in ((_WRAPPED, MIN_WRAP_WIDTH), ((Kind.TEXT,), MIN_CUT_WIDTH)):
            places = [place for place, column in enumerate(columns) if column.kind in kinds]
            while places and excess > 0:
                widest = max(places, key=widths.__getitem__)
                step = min(excess, widths[widest] - least, max(1, widths[widest] // 8))
                if step <= 0:
                    break
                widths[widest] -= step
                excess -= step
        return widths

    def _row(
        self, columns: list[Column], widths: list[int], texts: list[str], style: str | None
    ) -> list[str]:
        stacks = [
            [text]
            if display_width(text) <= width
            else textwrap.wrap(text, width, break_on_hyphens=False)
            if column.kind in _WRAPPED
            else [cut(text, width)]
            for column, width, text in zip(columns, widths, texts, strict=True)
        ]
        return [
            GAP.join(
                self._padded(column, width, text, style)
                for column, width, text in zip(columns, widths, line, strict=True)
            ).rstrip()
            for line in zip_longest(*stacks, fillvalue="")
        ]

    def _padded(self, column: Column, width: int, text: str, style: str | None) -> str:
        padding = " " * (width - display_width(text))
        if column.kind is Kind.BAR:
            for mark, part in zip(_BAR_MARKS, column.parts, strict=False):
                segment = mark * text.count(mark)
                text = text.replace(segment, self._paint(segment, cells.TONES.get(part)))
        else:
            tone = cells.TONES.get(text) if column.kind is Kind.STATUS else None
            text = self._paint(text, tone or style)
        return padding + text if column.kind in cells.NUMERIC else text + padding

    def _bar_legend(self, column: Column) -> str:
        return GAP.join(
            f"{self._paint(mark, cells.TONES.get(part))} {cells.heading(Column(part)).lower()}"
            for mark, part in zip(_BAR_MARKS, column.parts, strict=False)
        )

    def _wrap(self, text: str, bullet: str = "") -> list[str]:
        return [
            line
            for number, paragraph in enumerate(text.split("\n"))
            for line in textwrap.wrap(
                printable(paragraph),
                self._width,
                initial_indent=" " * len(bullet) if number else bullet,
                subsequent_indent=" " * len(bullet),
                break_on_hyphens=False,
                break_long_words=False,
            )
        ]

    def _paint(self, text: str, style: str | None) -> str:
        return f"\x1b[{_STYLES[style]}m{text}\x1b[0m" if self._colour and style and text else text


def _bar(amounts: Sequence[float | None]) -> str:
    known = [amount or 0 for amount in amounts]
    if None in amounts or sum(known) <= 0:
        return ""
    # One free GPU in a thousand still gets a mark.
    lengths = [max(1, round(BAR_WIDTH * each / sum(known))) if each > 0 else 0 for each in known]
    lengths[lengths.index(max(lengths))] += BAR_WIDTH - sum(lengths)
    return "".join(mark * length for mark, length in zip(_BAR_MARKS, lengths, strict=False))


def _sparkline(values: Sequence[float | None], ceiling: float | None) -> str:
    """A blank is a gap; the lowest mark is a reading of about zero."""
    top = ceiling or max((value for value in values if value is not None), default=0) or 1
    count = min(len(values), SPARK_WIDTH)
    marks = []
    for place in range(count):
        span = values[place * len(values) // count : (place + 1) * len(values) // count]
        known = [value for value in span if value is not None]
        level = round(sum(known) / len(known) / top * (len(_SPARKS) - 1)) if known else None
        marks.append(" " if level is None else _SPARKS[max(0, min(level, len(_SPARKS) - 1))])
    return "".join(marks)

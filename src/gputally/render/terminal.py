"""A report as plain or coloured text.

rich's Table is not used: it takes seconds for a few thousand rows.
"""

import re
import sys
from collections.abc import Iterable, Sequence
from functools import lru_cache, partial
from itertools import zip_longest
from operator import call

from gputally.model.report import Column, Kind, Report, Row, Table
from gputally.model.rows import column_values, in_slices
from gputally.render import cells
from gputally.render.fitting import DRAWN, GAP, Fit, Slot, fit_columns
from gputally.render.text import cut, display_width, printable, wrapped_lines

_SPARKS = "▁▂▃▄▅▆▇█"
_BAR_MARKS = "█░▒·▓"  # They differ in shape, so the bar reads without colour.
_STYLES = {"bold": "1", "dim": "2", cells.GOOD: "32", cells.DOUBTFUL: "33", cells.BAD: "31"}
_BENEATH = " " * 4


class Terminal:
    def __init__(self, *, width: int | None = None, colour: bool = False) -> None:
        """Without a width nothing is wrapped or cut, as suits a file or a pipe."""
        self._width = width or sys.maxsize
        self._colour = colour
        self._met_unknown = False

    def render(self, report: Report) -> str:
        self._met_unknown = False
        title, period = printable(report.title), cells.period(report)
        top = [*self._wrap(title, style="bold"), *self._wrap(period, style="dim")]
        if display_width(title + GAP + period) <= self._width:
            top = [GAP.join(top)]
        if report.simulated:
            top += self._wrap(cells.SIMULATED, style=cells.DOUBTFUL)
        top += self._wrap(report.headline or "")
        blocks = [top, *(self._table(table) for table in report.tables if table.shown)]
        notes = [*report.notes, *([cells.UNKNOWN_LEGEND] if self._met_unknown else [])]
        blocks.append([line for note in notes for line in self._wrap(note, "* ")])
        return "\n\n".join("\n".join(block) for block in blocks if block) + "\n"

    def _table(self, table: Table) -> list[str]:
        rows = table.rows if table.brief is None else table.brief
        title = self._wrap(printable(table.title), style="bold")
        caption = (table.brief_caption or "") if table.brief is not None else ""
        if not rows:
            said = self._wrap(caption or table.if_empty or "")
            return [*title, *said] if said else []
        shown = cells.shown_columns(table, rows)
        columns = [column for column in shown if column.kind is not Kind.CODE]
        codes = [column_values(rows, each.name) for each in shown if each.kind is Kind.CODE]
        pasted = list(map(_code, zip(*codes, strict=True)))
        if not columns:
            return [*title, *(line for lines in pasted for line in lines)][:-1] + self._wrap(
                caption
            )
        # Under a few of the rows, the sum of them all would look wrong.
        total = table.total if table.brief is None else None
        listed = [*in_slices(rows), *([[total]] if total else [])]
        slots = [Slot(each, [] if each.kind in DRAWN else _texts(each, listed)) for each in columns]
        fit = fit_columns(slots, self._width, has_total=bool(total))
        for slot in fit.beside:
            self._met_unknown |= cells.UNKNOWN in slot.texts
            if slot.column.kind in DRAWN:
                slot.texts += (
                    _drawing(slot.column, r, slot.width) for part in listed for r in part
                )
        lines = [*title, *self._headings(fit.beside), *self._rows(fit, len(rows), pasted)]
        lines = lines if lines[-1] else lines[:-1]
        for bar in (slot.column for slot in fit.beside if slot.column.kind is Kind.BAR):
            lines += self._bar_legend(bar)
        return lines + self._wrap(f"{caption}\n{_how_to_see(table, fit.left_out)}", style="dim")

    def _rows(self, fit: Fit, count: int, pasted: list[list[str]]) -> list[str]:
        """After `count` of them comes the total."""
        slots, lines = fit.beside, []
        # Nearly every row is one line, whose cells other rows have had before.
        fitted = [lru_cache(4096)(partial(self._fitted, slot)) for slot in slots]
        # Where it is the only sentence of a row, it needs no heading.
        labelled = sum(each.column.kind is Kind.PROSE for each in (*slots, *fit.beneath)) > 1
        for position, row in enumerate(zip(*(slot.texts for slot in slots), strict=True)):
            padded = list(map(call, fitted, row))
            if "\n" in padded or position == count:
                stacks = list(map(_stack, slots, row))
                lines += self._lines(slots, stacks, "bold" if position == count else None)
            else:
                lines.append(GAP.join(padded).rstrip())
            for slot in fit.beneath:
                if (text := slot.texts[position]) and slot.column.pasted:
                    lines.append(_BENEATH + text)
                elif text:
                    lines += self._wrap(f"{slot.heading}: {text}" if labelled else text, _BENEATH)
            lines += pasted[position] if position < len(pasted) else []
        return lines

    def _headings(self, slots: list[Slot]) -> list[str]:
        stacks = [wrapped_lines(slot.heading, slot.width) for slot in slots]
        height = max(map(len, stacks))
        return self._lines(slots, [[""] * (height - len(s)) + s for s in stacks], "dim")

    def _lines(self, slots: list[Slot], stacks: list[list[str]], style: str | None) -> list[str]:
        return [
            GAP.join(
                self._padded(slot.column, slot.width, text, style)
                for slot, text in zip(slots, line, strict=True)
            ).rstrip()
            for line in zip_longest(*stacks, fillvalue="")
        ]

    def _fitted(self, slot: Slot, text: str) -> str:
        """Just a line break if it takes several lines."""
        stack = _stack(slot, text)
        return self._padded(slot.column, slot.width, stack[0], None) if len(stack) == 1 else "\n"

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

    def _bar_legend(self, column: Column) -> list[str]:
        marks = dict(zip(_BAR_MARKS, column.parts, strict=False))
        keys = (f"{mark} {cells.heading(Column(part)).lower()}" for mark, part in marks.items())
        painted = {ord(m): self._paint(m, cells.TONES.get(part)) for m, part in marks.items()}
        return [line.translate(painted) for line in _wrapped_between(keys, GAP, self._width)]

    def _wrap(self, text: str, bullet: str = "", style: str | None = None) -> list[str]:
        width = self._width - len(bullet)
        lines = (
            line for each in text.split("\n") for line in wrapped_lines(printable(each), width)
        )
        return [
            (" " * len(bullet) if number else bullet) + self._paint(line, style)
            for number, line in enumerate(lines)
        ]

    def _paint(self, text: str, style: str | None) -> str:
        return f"\x1b[{_STYLES[style]}m{text}\x1b[0m" if self._colour and style and text else text


def _texts(column: Column, parts: Sequence[Sequence[Row]]) -> list[str]:
    return [text for rows in parts for text in cells.column_texts(column, rows)]


def _code(blocks: Sequence[str | None]) -> list[str]:
    return [printable(line) for block in blocks if block for line in [*block.split("\n"), ""]]


def _how_to_see(table: Table, left_out: list[Slot]) -> str:
    names = ", ".join(slot.heading.replace(",", "") for slot in left_out if slot.heading)
    return names and f"A wider terminal, or `--table {table.name} -o csv`, also shows: {names}."


def _stack(slot: Slot, text: str) -> list[str]:
    if display_width(text) <= slot.width:
        return [text]
    if slot.column.kind is Kind.HOLDERS:
        between = r"(?<=\),) " if "(" in text else r"(?<=,) "  # Brackets may hold commas too.
        return _wrapped_between(re.split(between, text), " ", slot.width)
    if slot.column.kind is Kind.PROSE:
        return wrapped_lines(text, slot.width)
    return [cut(text, slot.width)]


def _wrapped_between(items: Iterable[str], gap: str, width: int) -> list[str]:
    """Only an item that is too long for a line is broken."""
    tied = gap.join(item.replace(" ", "\0") for item in items)
    return [line.replace("\0", " ") for line in wrapped_lines(tied, width)]


def _drawing(column: Column, row: Row, width: int) -> str:
    if column.kind is Kind.BAR:
        return _bar([row.get(part) for part in column.parts], width)
    return _sparkline(row.get(column.name) or [], column.ceiling, width)


def _bar(amounts: Sequence[float | None], width: int) -> str:
    known = [amount or 0 for amount in amounts]
    if None in amounts or sum(known) <= 0:
        return ""
    # One free GPU in a thousand still gets a mark.
    lengths = [max(1, round(width * each / sum(known))) if each > 0 else 0 for each in known]
    lengths[lengths.index(max(lengths))] += width - sum(lengths)
    return "".join(mark * length for mark, length in zip(_BAR_MARKS, lengths, strict=False))


def _sparkline(values: Sequence[float | None], ceiling: float | None, width: int) -> str:
    """A blank is a gap; the lowest mark is a reading of about zero."""
    top = ceiling or max((value for value in values if value is not None), default=0) or 1
    count = min(len(values), width)
    marks = []
    for place in range(count):
        span = values[place * len(values) // count : (place + 1) * len(values) // count]
        known = [value for value in span if value is not None]
        level = round(sum(known) / len(known) / top * (len(_SPARKS) - 1)) if known else None
        marks.append(" " if level is None else _SPARKS[max(0, min(level, len(_SPARKS) - 1))])
    return "".join(marks)

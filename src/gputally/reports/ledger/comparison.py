"""A ledger beside that of the period before: what moved most."""

from gputally.model.report import Column, Kind, Row, Table
from gputally.model.window import iso_utc
from gputally.reports.ledger.tables import PERIOD, LedgerTables

_ROWS_SHOWN = 10
_COMPARED = ("cost", "held_hours", "unused_hours")
_COLUMNS = [
    Column("change_cost", Kind.DECIMAL, "Change in cost"),
    Column("change_pct", Kind.PERCENT, "Change", spare=2),
    Column("cost", Kind.DECIMAL),
    Column("previous_cost", Kind.DECIMAL, "Before", spare=1),
    Column("change_held_hours", Kind.DECIMAL, "Change in hours"),
    Column("held_hours", Kind.DECIMAL, "Held", spare=3),
    Column("previous_held_hours", Kind.DECIMAL, "Held before", spare=4),
    *(Column(f"{n}unused_hours", Kind.DECIMAL, shown=False) for n in ("change_", "", "previous_")),
]


class Comparison:
    def __init__(self, now: LedgerTables, before: LedgerTables | None, doubt: str | None) -> None:
        """With a `doubt`, missing time would pass for a change, so none is given."""
        self._now, self._before, self._doubt = now, before, doubt
        self._total = self._compared(now.total, before.total if before else None)

    def table(self) -> Table:
        own, earlier = self._now.named_rows, self._before.named_rows if self._before else {}
        rows = [
            self._now.grouping.row(names)
            | self._now.period
            | self._compared(own.get(names), earlier.get(names))
            for names in own | earlier
        ]
        rows.sort(key=lambda row: [-abs(row[f"change_{name}"] or 0) for name in _COMPARED])
        columns = [
            *self._now.name_columns,
            *_COLUMNS,
            *PERIOD,
            *self._now.grouping.filter_columns(),
        ]
        return Table(
            name="changes", title="What moved most", columns=columns, rows=rows, total=self._total
        ).shortened(_ROWS_SHOWN)

    def headline(self) -> str:
        name = "cost" if self._total["change_cost"] is not None else "held_hours"
        if (change := self._total[f"change_{name}"]) is None:
            return ""
        unit = self._now.total["currency"] if name == "cost" else "GPU-hours"
        moved = f"{'cost' if name == 'cost' else 'held time'} {'rose' if change >= 0 else 'fell'}"
        return f" Against the period before, {moved} by {abs(change):,.0f} {unit}."

    def note(self) -> str:
        if self._doubt or not self._before:
            return f"No change is given: {self._doubt}."
        window = self._before.account.window
        return f"The period before is {iso_utc(window.start)} to {iso_utc(window.end)}."

    def _compared(self, own: Row | None, earlier: Row | None) -> Row:
        """A row that a whole period lacks had no hours in it."""
        row: Row = {}
        absent = None if self._doubt else 0.0
        for name in _COMPARED:
            now, before = (_value(each, name) if each else absent for each in (own, earlier))
            change = (
                None if self._doubt or now is None or before is None else round(now - before, 9)
            )
            row |= {name: now, f"previous_{name}": before, f"change_{name}": change}
        name = "held_hours" if row["change_cost"] is None else "cost"
        change, before = row[f"change_{name}"], row[f"previous_{name}"]
        known = before and change is not None
        return row | {"change_pct": round(100 * change / before, 9) if known else None}


def _value(row: Row, name: str) -> float | None:
    """Where nothing was measured, nothing is known of the unused hours."""
    unmeasured = row["unmeasured_hours"] and not (row["used_hours"] or row["unused_hours"])
    value: float | None = row[name] if row["held_hours"] else 0.0
    return None if name == "unused_hours" and unmeasured else value

"""A statement's tables."""

from collections.abc import Iterable, Sequence
from decimal import Decimal
from itertools import groupby

from msgspec.structs import replace

from gputally.model.money import money_text
from gputally.model.report import Column, Kind, Row, Table
from gputally.model.statement import NO_GROUP, Charge, Statement, StatementLine
from gputally.model.units import SECONDS_PER_HOUR
from gputally.reports.statement.changes import best_changes
from gputally.reports.statement.focus import focus_table

CORRECTION = "correction"
_ROWS_SHOWN = 25
_HOURS = [
    Column("held_hours", Kind.DECIMAL, "GPU-hours"),
    Column("used_hours", Kind.DECIMAL, "Used", shown=False),
    Column("unused_hours", Kind.DECIMAL, "Unused", spare=2),
    Column("unmeasured_hours", Kind.DECIMAL, "Unmeasured", spare=3),
]
_PERIOD = [
    Column("month"),
    *(Column(name, Kind.TIME) for name in ("since", "until")),
    Column("status"),
    Column("collected_pct", Kind.PERCENT),
    Column("closed_at", Kind.TIME),
    Column("closed_by"),
    Column("issuer"),
    Column("currency"),
    Column("cost", Kind.MONEY),
    Column("unpriced_hours", Kind.DECIMAL),
    Column("indicative_hours", Kind.DECIMAL),
    Column("indicative_cost", Kind.MONEY),
    Column("doubts", Kind.PROSE),
]


def statement_tables(statement: Statement) -> list[Table]:
    lines, month = statement.lines, statement.month
    by_group = {name: list(own) for name, own in groupby(lines, lambda line: line.item.group)}
    several, total = len(by_group) > 1, sums(lines)
    costs = [
        Column("cost", Kind.MONEY, f"Cost, {statement.currency}", spare=-1),
        Column("unused_cost", Kind.MONEY, "Of it unused", spare=1),
    ]
    currency = {"currency": statement.currency}
    group = Column("group", shown=several)
    totals = Table(
        name="totals",
        title="By group",
        columns=[group, *_HOURS, *costs, Column("currency", shown=False)],
        rows=[{"group": name or NO_GROUP} | sums(own) | currency for name, own in by_group.items()],
        total=total | currency,
        shown=several,
    )
    items = [line.item for line in lines]
    has_kinds = any(item.charge is not Charge.USAGE or item.month != month for item in items)
    corrects_more_than_usage = any(i.charge is not Charge.USAGE and i.month != month for i in items)
    detailed = Table(
        name="lines",
        title="Lines",
        columns=[
            group,
            Column("owner"),
            Column("cluster", shown=len({item.cluster for item in items}) > 1, spare=4),
            Column("model"),
            Column("kind", shown=has_kinds),
            Column("corrects", optional=True),
            Column("charge", label="For", shown=corrects_more_than_usage),
            *_HOURS,
            Column("rate", Kind.MONEY),
            *costs,
            Column("prices", shown=any(each.indicative for each in items), spare=2),
            *(Column(name, shown=False) for name in ("currency", "month")),
        ],
        rows=[_line_row(line, statement) for line in lines],
        total=total | currency,
        if_empty="No GPU was held in this month by the groups shown.",
    )
    changes = Table(
        name="changes",
        title="Changes that would save most",
        columns=[
            group,
            Column("owner"),
            Column("model", spare=1),
            Column("used_pct", Kind.PERCENT, spare=3),
            Column("saved_hours", Kind.DECIMAL, "GPU-hours", spare=2),
            Column("saved_cost", Kind.MONEY, "Saves up to"),
            Column("change", Kind.PROSE),
        ],
        rows=[row for own in by_group.values() for row in best_changes(own, month)],
    )
    tables = [totals, detailed, changes]
    if several:
        caption = "--group NAME shows one group's statement; --table {} lists all."
        tables[1:] = [
            replace(table, brief=[], brief_caption=caption.format(table.name))
            if len(table.rows) > _ROWS_SHOWN
            else table
            for table in tables[1:]
        ]
    row = _period_row(statement) | {"cost": total["cost"]}
    period = Table(name="period", title="Period", columns=_PERIOD, rows=[row], shown=False)
    return [*tables, period, focus_table(statement)]


def doubts_of(statement: Statement) -> list[str]:
    """All that speaks against closing it."""
    listed, unpriced = _without_own_price(statement)

    def models(lines: Iterable[StatementLine]) -> str:
        return ", ".join(sorted({line.item.model or "GPUs of no stated model" for line in lines}))

    doubts = [f"At closing: {each}" if statement.closed_at else each for each in statement.doubts]
    if listed:
        cost = money_text(sums(listed)["cost"], statement.currency)
        doubts.append(f"{cost} rests on public clouds' list prices, for {models(listed)}.")
    if unpriced:
        hours = sums(unpriced)["held_hours"]
        doubts.append(f"{hours:,.1f} GPU-hours have no price and no cost: {models(unpriced)}.")
    return doubts


def _without_own_price(statement: Statement) -> tuple[list[StatementLine], list[StatementLine]]:
    """At a list price, and at none. Hours that a correction takes back are neither."""
    lines = [line for line in statement.lines if line.held_seconds >= 0]
    return [e for e in lines if e.item.indicative], [e for e in lines if e.cost is None]


def _period_row(statement: Statement) -> Row:
    listed, unpriced = _without_own_price(statement)
    return {
        "month": statement.month,
        "since": statement.window.start,
        "until": statement.window.end,
        "status": "open" if statement.closed_at is None else "closed",
        "collected_pct": round(statement.collected_pct, 6),
        "closed_at": statement.closed_at,
        "closed_by": statement.closed_by,
        "issuer": statement.issuer,
        "currency": statement.currency,
        "unpriced_hours": _hours(sum(line.held_seconds for line in unpriced)),
        "indicative_hours": _hours(sum(line.held_seconds for line in listed)),
        "indicative_cost": _money(line.cost for line in listed) or 0.0,
        "doubts": " ".join(doubts_of(statement)) or None,
    }


def sums(lines: Sequence[StatementLine]) -> Row:
    """Costs are of the lines that have a price, unless none has."""
    return {
        "held_hours": _hours(sum(line.held_seconds for line in lines)),
        "used_hours": _hours(sum(line.used_seconds for line in lines)),
        "unused_hours": _hours(sum(line.unused_seconds for line in lines)),
        "unmeasured_hours": _hours(sum(line.unmeasured_seconds for line in lines)),
        "cost": _money(line.cost for line in lines) if lines else 0.0,
        "unused_cost": _money(_unused_cost(line) for line in lines) if lines else 0.0,
    }


def _line_row(line: StatementLine, statement: Statement) -> Row:
    item, unused_cost = line.item, _unused_cost(line)
    corrects = None if item.month == statement.month else item.month
    row = {
        "group": item.group or NO_GROUP,
        "owner": item.owner,
        "cluster": item.cluster,
        "model": item.model,
        "kind": CORRECTION if corrects else item.charge.value,
        "corrects": corrects,
        "held_hours": _hours(line.held_seconds),
        "used_hours": _hours(line.used_seconds),
        "unused_hours": _hours(line.unused_seconds),
        "unmeasured_hours": _hours(line.unmeasured_seconds),
        "rate": item.rate,
        "cost": None if line.cost is None else float(line.cost) + 0.0,
        "unused_cost": None if unused_cost is None else float(unused_cost) + 0.0,
        "prices": "none"
        if line.cost is None
        else "indicative"
        if item.indicative
        else "configured",
        "charge": item.charge.value if corrects else None,
        "currency": statement.currency,
        "month": statement.month,
    }
    if item.charge is Charge.SPREAD:
        del row["rate"]  # It has none, which is not the same as an unknown one.
    return row


def _unused_cost(line: StatementLine) -> Decimal | None:
    return None if line.cost is None else line.unused_cost or Decimal()


def _hours(seconds: float) -> float:
    return round(seconds / SECONDS_PER_HOUR, 9) + 0.0  # Never -0.0.


def _money(amounts: Iterable[Decimal | None]) -> float | None:
    known = [each for each in amounts if each is not None]
    return float(sum(known)) + 0.0 if known else None

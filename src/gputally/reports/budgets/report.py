"""The budgets' standings, as tables."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise

from gputally.dataset.base import Dataset
from gputally.model.calendar import Calendar
from gputally.model.report import Column, Kind, Report, Row, Table
from gputally.model.units import counted
from gputally.reports.budgets.standing import Standing, as_of
from gputally.reports.ledger import CSV_DECIMALS

# The order of the rows. Among those that are over, an exceeded one is no longer news.
_URGENCY = ("exceeded", "at risk", "unknown", "on track", "upcoming", "ended")
_WHOSE = [Column(name, shown=False) for name in ("group", "owner")]
_COLUMNS = [
    Column("name"),
    Column("status", Kind.STATUS),
    Column("limit", Kind.DECIMAL),
    Column("unit", spare=1),
    Column("spent", Kind.DECIMAL),
    Column("spent_pct", Kind.PERCENT, "Share", spare=4),
    Column("forecast", Kind.DECIMAL),
    Column("runs_out_at", Kind.TIME, optional=True),
    Column("since", Kind.TIME, shown=False),
    Column("until", Kind.TIME, spare=2),
    Column("collected_pct", Kind.PERCENT, spare=3),
    *_WHOSE,
    *(Column(name, shown=False) for name in ("label", "cluster", "every")),
    *(Column(name, Kind.FLAG, shown=False) for name in ("ended", "indicative")),
    Column("unpriced_hours", Kind.DECIMAL, shown=False),
]
_EARLIER = {
    "forecast": Column("forecast", Kind.DECIMAL, shown=False),
    "runs_out_at": Column("runs_out_at", Kind.TIME, "Ran out", optional=True, spare=2),
    "until": Column("until", Kind.TIME),
}
_BURN_DOWN = [
    Column("name"),
    Column("day"),
    *(Column(name, Kind.DECIMAL) for name in ("spent", "left", "forecast_left")),
    *_WHOSE,
]


def unit_of(data: Dataset, standing: Standing) -> str:
    return "GPU-hours" if standing.budget.hours else data.settings.currency


def budgets_report(data: Dataset, standings: Sequence[Standing]) -> Report:
    ordered = sorted(
        (each for each in standings if each.is_latest),
        key=lambda each: (each.now >= each.period.end, _URGENCY.index(each.status)),
    )
    earlier = [_row(data, each) for each in standings if not each.is_latest]
    tables = [
        Table(
            name="budgets",
            title="Budgets",
            columns=_COLUMNS,
            rows=[_row(data, each) for each in ordered],
            if_empty="There is none. They are set in the config: "
            "`budgets: [{name: bio, group: bio, cost: 5000, every: month}]`",
            csv_decimals=CSV_DECIMALS,
        ),
        Table(
            name="earlier",
            title="Earlier periods",
            columns=[_EARLIER.get(each.name, each) for each in _COLUMNS],
            rows=earlier,
            shown=bool(earlier),
            csv_decimals=CSV_DECIMALS,
        ),
        Table(
            name="burn_down",
            title="At the end of each day",
            columns=_BURN_DOWN,
            rows=[row for each in ordered for row in _burn_down(each, data.calendar)],
            shown=False,
            csv_decimals=CSV_DECIMALS,
        ),
    ]
    if standings and (chosen := set(data.settings.cluster) - {"all"}):
        data.remarks.note(f"Only what was spent in {', '.join(sorted(chosen))} is counted.")
    for note in _notes(standings):
        data.remarks.note(note)
    return data.report(
        "budgets", "Budgets", tables, headline=_headline(standings), as_of=as_of(data)
    )


def _row(data: Dataset, standing: Standing) -> Row:
    budget, period, spent = standing.budget, standing.period, standing.spent
    names = ("name", "limit", "group", "owner", "label", "cluster", "every")
    return {name: getattr(budget, name) for name in names} | {
        "status": standing.status,
        "unit": unit_of(data, standing),
        "spent": _rounded(spent),
        "spent_pct": _rounded(spent and 100 * spent / budget.limit),
        "forecast": _rounded(standing.forecast),
        "runs_out_at": standing.runs_out_at and round(standing.runs_out_at),
        "since": period.start,
        "until": period.end,
        "collected_pct": standing.collected_pct,
        "ended": standing.now >= period.end,
        "indicative": standing.indicative,
        "unpriced_hours": _rounded(standing.unpriced_hours),
    }


def _burn_down(standing: Standing, calendar: Calendar) -> Iterator[Row]:
    """Days that were not read have no `spent`, and those that are over no forecast."""
    budget, trend, pieces, spent = standing.budget, standing.trend, standing.spending[::-1], 0.0
    for start, end in pairwise(calendar.edges(standing.period, "day") if pieces else ()):
        is_read = False
        while pieces and pieces[-1][0].start < end:
            spent, is_read = spent + pieces.pop()[1], True
        forecast = None
        if trend and end > standing.now:
            forecast = budget.limit - trend.so_far - trend.per_second * (end - standing.now)
        yield {
            "name": budget.name,
            "day": calendar.local(start).date().isoformat(),
            "spent": _rounded(spent) if is_read else None,
            "left": _rounded(budget.limit - spent) if is_read else None,
            "forecast_left": _rounded(forecast),
            "group": budget.group,
            "owner": budget.owner,
        }


def _headline(standings: Sequence[Standing]) -> str | None:
    counts = Counter(e.status for e in standings if e.period.start < e.now < e.period.end)
    parts = ", ".join(f"{counts[status]:,} {status}" for status in _URGENCY if counts[status])
    return f"{counted(counts.total(), 'budget')} under way: {parts}." if counts else None


def _notes(standings: Sequence[Standing]) -> Iterator[str]:
    """They name no budget, since not every reader of a page may see all of them."""
    if any(each.has_gaps for each in standings):
        yield (
            "Part of a period was not collected. `spent` has only what was seen; the forecast "
            "counts the missing time at the pace of the rest."
        )
    if any(each.unpriced_hours for each in standings):
        yield "Some hours have no price, and no budget of money counts them. Set `prices`."
    if any(each.indicative for each in standings):
        yield "Some costs rest on public clouds' list prices. Set your own under `prices`."


def _rounded(amount: float | None) -> float | None:
    return amount and round(amount, 9)

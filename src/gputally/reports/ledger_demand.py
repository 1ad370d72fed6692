"""Demand against capacity for each model: in all, by the hour of the week, and over time."""

from calendar import day_abbr
from functools import cache

from gputally.analysis.ledger import planning
from gputally.model.calendar import Period
from gputally.model.ledger import Account, Demand
from gputally.model.report import Column, Kind, Row, Table

_NAMES = [Column("cluster"), Column("model")]
_LEVELS = [
    Column(f"{name}_cards", Kind.DECIMAL, name.capitalize(), shown=name != "demand")
    for name in ("capacity", "held", "waiting", "demand")
]


def demand_tables(account: Account, every: Period) -> list[Table]:
    calendar, window = account.calendar, account.window
    hour_of = planning.hours_of_week(account.books.demand, calendar)
    period_of = cache(lambda start: calendar.around(start, every).start)
    models, weekly, trend = [], [], []
    by_model = planning.grouped(account.books.demand, lambda each: (each.cluster, each.model))
    # An hour in which a model had neither capacity nor demand has no row, yet is part of the time.
    seconds: dict[str | None, dict[float, float]] = {cluster: {} for cluster, _ in by_model}
    for each in account.books.demand:
        seconds[each.cluster][each.start] = each.end - each.start
    for (cluster, model), hours in sorted(by_model.items(), key=lambda pair: str(pair[0])):
        names: Row = {"cluster": cluster, "model": model}
        known = cluster not in account.without_nodes
        whole = sum(seconds[cluster].values())
        by_hour = sorted(planning.grouped(hours, lambda each: hour_of[each.start]).items())
        by_period = sorted(planning.grouped(hours, lambda each: period_of(each.start)).items())
        weekly += [
            names | {"weekday": day_abbr[hour // 24], "hour": hour % 24} | _levels(own, known)
            for hour, own in by_hour
        ]
        trend += [
            names | {"since": max(at, window.start)} | _levels(own, known) for at, own in by_period
        ]
        busiest = max(by_hour, key=lambda pair: round(planning.level(pair[1]).demand, 6))[0]
        change = planning.weekly_change(hours, min(seconds[cluster]), window.end)
        models.append(
            names
            | _levels(hours, known, whole)
            | {
                "peak_cards": round(planning.needed(hours, whole, share=1), 6),
                "cards_for_95_pct": planning.whole_cards(planning.needed(hours, whole)),
                "busiest": f"{day_abbr[busiest // 24]} {busiest % 24:02}:00",
                "trend_cards_per_week": change and round(change, 6),
            }
        )
    needs = [
        Column("peak_cards", Kind.DECIMAL, "Peak"),
        Column("cards_for_95_pct", Kind.COUNT, "Enough 95% of the time"),
        Column("busiest"),
        Column("trend_cards_per_week", Kind.DECIMAL, "Change a week", optional=True),
    ]
    week = [Column("weekday"), Column("hour", Kind.COUNT)]
    return [
        Table(
            name="demand",
            title="Demand in cards: held plus waiting",
            columns=[*_NAMES, *_LEVELS, *needs],
            rows=models,
        ),
        Table(
            name="demand_by_hour",
            title="Demand by the hour of the week",
            columns=[*_NAMES, *week, *_LEVELS],
            rows=weekly,
            shown=False,
        ),
        Table(
            name="demand_trend",
            title=f"Demand by {every}",
            columns=[*_NAMES, Column("since", Kind.TIME), *_LEVELS],
            rows=trend,
            shown=False,
        ),
    ]


def _levels(hours: list[Demand], capacity_known: bool, seconds: float | None = None) -> Row:
    mean = planning.level(hours, seconds)
    return {
        "capacity_cards": round(mean.capacity, 6) if capacity_known else None,
        "held_cards": round(mean.held, 6),
        "waiting_cards": round(mean.waiting, 6),
        "demand_cards": round(mean.demand, 6),
    }

"""The ledger's hours and money, as tables."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache, cached_property

from msgspec.structs import replace

from gputally.dataset.ledger_priced import PricedLedger
from gputally.model.calendar import Period
from gputally.model.ledger import Loss, PricedLine
from gputally.model.report import Column, Kind, Row, Table
from gputally.model.units import counted
from gputally.model.window import Window
from gputally.reports.ledger.figures import as_hours, as_money, figures
from gputally.reports.ledger.grouping import Grouping, Names
from gputally.reports.ledger.subtotals import Subtotal, subtotal, subtotals

_ROWS_SHOWN = 25
_WASTE_SHOWN = 10
_OF_CAPACITY = (
    "capacity_hours unavailable_hours free_hours stranded_hours "
    "free_cost stranded_cost unavailable_cost unheld_energy_kwh"
).split()
_HOURS = "capacity unavailable free stranded held borrowed used hung unused unmeasured".split()
_SPARE_HOURS = {"borrowed": 4, "stranded": 3, "unavailable": 2, "free": 1}
_COSTS = [
    Column("cost", Kind.DECIMAL, "Held"),
    *(
        Column(f"{name}_cost", Kind.DECIMAL, name.capitalize())
        for name in ("unused", "free", "stranded", "unavailable")
    ),
    Column("hung_cost", Kind.DECIMAL, "Hung", spare=1, trailing=True),
    Column("spread_cost", Kind.DECIMAL, "Spread", optional=True, trailing=True),
    Column("charged_cost", Kind.DECIMAL, "Charged", trailing=True),
    Column("currency", shown=False),
    Column("prices", spare=2),
    Column("unpriced_hours", Kind.DECIMAL, shown=False),
    Column("energy_kwh", Kind.DECIMAL, "kWh held", optional=True),
    Column("unheld_energy_kwh", Kind.DECIMAL, "kWh not held", optional=True),
    Column("co2_kg", Kind.DECIMAL, "kg CO2", optional=True),
]
PERIOD = [
    Column("since", Kind.TIME, shown=False, trailing=True),
    Column("until", Kind.TIME, shown=False, trailing=True),
    Column("partial", Kind.FLAG, shown=False, trailing=True),
]
_HURT = [
    Column("blocking_hours", Kind.DECIMAL, "While others waited"),
    Column("jobs_waiting", Kind.DECIMAL),
]
_LOST = Column("lost_hours", Kind.DECIMAL, "GPU-hours lost")


def _rough(hours: float) -> str:
    return f"{hours:.1g}" if 0.001 < hours < 1 else f"{hours:,.0f}"


def _worst_first(row: Row) -> tuple[object, ...]:
    sizes = (
        row[name] or 0 for name in ("blocking_hours", "jobs_waiting", "unused_hours", "held_hours")
    )
    return *(-size for size in sizes), row["key"]


class LedgerTables:
    def __init__(
        self, ledger: PricedLedger, grouping: Grouping, co2_kg_per_kwh: float | None
    ) -> None:
        self.account, self.grouping = ledger.account, grouping
        wanted = grouping.filters.test()
        self.lines = [line for line in ledger.lines if wanted(line.key)]
        self._losses = [loss for loss in ledger.account.entries.losses if wanted(loss.key)]
        self._currency = ledger.pricing.currency
        self._pricing = ledger.pricing
        self._co2_kg_per_kwh = co2_kg_per_kwh
        window = self.account.window
        self.period = {
            "since": window.start,
            "until": window.end,
            "partial": self.account.is_partial,
        }

    def all(self, every: Period | None) -> list[Table]:
        rows = sorted(self.named_rows.values(), key=_worst_first)
        names, (hours, costs) = self.name_columns, self._columns()
        whose = self.grouping.filter_columns()
        hidden = [replace(each, shown=False) for each in (*costs, *_HURT, _LOST)]
        tables = [
            Table(
                name="ledger",
                title="Hours of physical cards",
                columns=[*names, *hours, *hidden, *PERIOD, *whose],
                rows=rows,
                total=self.total,
                if_empty="No hours in this window match the filters."
                if self.grouping.filters.given()
                else "No GPU was there or held in this window.",
            ),
            Table(
                name="costs",
                title=f"Cost in {self._currency}, and energy",
                columns=[*names, *costs, *PERIOD, *whose],
                rows=rows,
                total=self.total,
                shown=any(self._tally.by_price) or self.total["energy_kwh"] is not None,
            ),
            self._waste(rows),
            self._faults(),
        ]
        tables[:2] = [table.shortened(_ROWS_SHOWN) for table in tables[:2]]
        if every:
            period = [
                Column("period"),
                Column("since", Kind.TIME, shown=False),
                Column("until", Kind.TIME, shown=False),
            ]
            money = [replace(each, shown=each.name == "cost", label=None) for each in hidden]
            columns = [*period, *names, *hours, *money, PERIOD[-1], *whose]
            tables.append(
                Table(name="series", title=f"By {every}", columns=columns, rows=self._series(every))
            )
        return tables

    def headline(self) -> str | None:
        total = self.total
        held, capacity = total["held_hours"], total["capacity_hours"]
        if not (held or capacity):
            return None
        text = f"{_rough(held)} GPU-hours were held"
        text += f", {held / capacity:.0%} of {capacity:,.0f}." if capacity else "."
        if total["used_hours"] or total["unused_hours"]:
            used, unused = _rough(total["used_hours"]), _rough(total["unused_hours"])
            text += f" {used} were used and {unused} were not"
            blocking = round(total["blocking_hours"])
            text += f", {blocking:,} of those while others waited." if blocking else "."
        if total["hung_hours"]:
            text += f" Of the used hours, {_rough(total['hung_hours'])} were hung."
        unmeasured = round(total["unmeasured_hours"])
        return f"{text} {unmeasured:,} are unmeasured." if unmeasured else text

    def notes(self) -> Iterable[str]:
        prices = self._tally.by_price
        if any(price and price.indicative for price in prices):
            yield (
                "Costs marked indicative rest on public clouds' list prices in USD. Set your own "
                "under `prices` in the config."
            )
        if None in prices:
            keys = {line.key for line in self.lines if not line.price}
            models = sorted({key.model or "GPUs of no stated model" for key in keys})
            yield f"No price is known for {', '.join(models)}: costs leave out their hours."
        if self._tally.amounts.borrowed > 1:
            yield "Borrowed hours are use beyond a share. A shared card's split is an estimate."

    @cached_property
    def _tally(self) -> Subtotal:
        return subtotal(self.lines)

    @cached_property
    def total(self) -> Row:
        row = self._figures(self._tally, sum(each.seconds for each in self._losses)) | self.period
        return row | dict.fromkeys(_OF_CAPACITY) if self.grouping.filters.people() else row

    @cached_property
    def named_rows(self) -> dict[Names, Row]:
        return self._rows(self.grouping, self.lines, self._losses, self.period)

    @property
    def name_columns(self) -> list[Column]:
        return self.grouping.columns(several_clusters=len(self._tally.clusters) > 1)

    def _columns(self) -> tuple[list[Column], list[Column]]:
        hours = [
            Column(
                f"{name}_hours",
                Kind.DECIMAL,
                name.capitalize(),
                shown=name not in ("borrowed", "hung") or bool(self.total[f"{name}_hours"]),
                spare=_SPARE_HOURS.get(name, 0),
                trailing=name == "hung",
            )
            for name in _HOURS
        ]
        unshown = {
            *_OF_CAPACITY * (not self.grouping.has_capacity),
            *["hung_cost"] * (not self.total["hung_cost"]),
            *["charged_cost"] * (self.total["spread_cost"] is None),
        }
        hours, costs = (
            [replace(each, shown=False) if each.name in unshown else each for each in columns]
            for columns in (hours, _COSTS)
        )
        return hours, costs

    def _rows(
        self, grouping: Grouping, lines: Sequence[PricedLine], losses: Sequence[Loss], period: Row
    ) -> dict[Names, Row]:
        capacity = grouping.has_capacity
        own = (each for each in lines if capacity or each.amounts.held > 1e-4 or each.amounts.hung)
        lost: defaultdict[Names, float] = defaultdict(float)
        for loss in losses:
            lost[grouping.names_of(loss)] += loss.seconds
        return {
            names: grouping.row(names)
            | self._figures(each, lost[names])
            | ({} if capacity else dict.fromkeys(_OF_CAPACITY))
            | period
            for names, each in subtotals(own, grouping.names_of).items()
        }

    def _figures(self, subtotal: Subtotal, lost_seconds: float) -> Row:
        row = figures(subtotal, self._currency, self._co2_kg_per_kwh)
        row["lost_hours"] = as_hours(lost_seconds) if self.account.has_readings else None
        unknown = not subtotal.clusters.isdisjoint(self.account.without_nodes)
        return row | dict.fromkeys(_OF_CAPACITY) if unknown else row

    def _waste(self, rows: list[Row]) -> Table:
        grouping = self.grouping
        if grouping.is_of_hardware:
            grouping = Grouping(("owner",), grouping.filters)
            rows = sorted(
                self._rows(grouping, self.lines, (), self.period).values(), key=_worst_first
            )
        rows = [row for row in rows if row["unused_hours"] > 0]
        return Table(
            name="waste",
            title="Waste that hurt",
            columns=[
                *grouping.columns(several_clusters=False),
                Column("unused_hours", Kind.DECIMAL, "Unused"),
                *_HURT,
                Column("unused_cost", Kind.DECIMAL, optional=True),
                *PERIOD,
                *grouping.filter_columns(),
            ],
            rows=rows,
        ).shortened(_WASTE_SHOWN)

    def _faults(self) -> Table:
        rows: list[Row] = []
        for loss in sorted(self._losses, key=lambda each: -each.seconds):
            price, key = self._pricing.of(loss.key, loss.ended_at), loss.key
            rows.append(
                {
                    name: getattr(loss, name)
                    for name in ("id", "node", "index", "check", "detail", "state", "ended_at")
                }
                | {"cluster": key.cluster, "group": key.group, "owner": key.owner}
                | {"lost_hours": as_hours(loss.seconds)}
                | {"cost": price and as_money(price.per_hour * as_hours(loss.seconds))}
            )
        return Table(
            name="faults",
            title=f"Lost to faults: {counted(len(rows), 'run')} that ended on a failing card",
            columns=[
                Column("id"),
                Column("cluster", shown=False),
                Column("group", shown=False),
                Column("owner"),
                Column("node"),
                Column("index", Kind.COUNT, "GPU"),
                Column("state", shown=False),
                Column("ended_at", Kind.TIME),
                _LOST,
                Column("cost", Kind.DECIMAL, optional=True),
                Column("check", shown=False),
                Column("detail", Kind.PROSE),
            ],
            rows=rows,
        ).shortened(_WASTE_SHOWN)

    def _series(self, every: Period) -> list[Row]:
        calendar, window = self.account.calendar, self.account.window
        period_of = cache(lambda at: calendar.around(at, every))
        by_period: dict[float, list[PricedLine]] = {}
        for line in self.lines:
            by_period.setdefault(line.start, []).append(line)
        rows = []
        for period in sorted({period_of(at) for at in by_period}, key=lambda each: each.start):
            lines = [
                line for at, own in by_period.items() if period_of(at) == period for line in own
            ]
            losses = [each for each in self._losses if period.start < each.ended_at <= period.end]
            name = calendar.local(period.start).strftime(
                "%Y-%m" if every == "month" else "%Y-%m-%d"
            )
            part = Window(max(period.start, window.start), min(period.end, window.end))
            partial = part != period or self.account.is_partial_in(part)
            times = {"period": name, "since": part.start, "until": part.end, "partial": partial}
            rows += sorted(
                self._rows(self.grouping, lines, losses, times).values(), key=_worst_first
            )
        return rows

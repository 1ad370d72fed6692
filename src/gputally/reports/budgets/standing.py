"""Where each budget stands in its period, from the priced ledger."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from itertools import islice, pairwise

from msgspec import Struct

from gputally.config.decode import nearest
from gputally.dataset.base import Dataset
from gputally.dataset.ledger_priced import priced_ledger
from gputally.model.budgets import Budget
from gputally.model.errors import UsageError
from gputally.model.ledger import Account, Detail, PricedLine
from gputally.model.units import SECONDS_PER_HOUR
from gputally.model.window import Window, joined
from gputally.reports.budgets.forecast import Spending, Trend, trend_of

_MOST_PERIODS = 60


class Standing(Struct, kw_only=True):
    budget: Budget
    period: Window
    now: float
    is_latest: bool  # Of that budget's periods.
    # What was seen, in order, in pieces of at most a day. Missing time may have added to it.
    spending: list[tuple[Window, float]] = []
    spent: float | None = None
    trend: Trend | None = None  # None where too little is known for a forecast.
    collected_pct: float | None = None  # Of the period so far.
    has_gaps: bool = False  # Time that is known to be missing.
    unpriced_hours: float = 0
    indicative: bool = False  # Some of the cost is at a cloud's list price.

    @property
    def forecast(self) -> float | None:
        if self.trend is None:
            return None
        return self.trend.so_far + self.trend.per_second * max(0, self.period.end - self.now)

    @property
    def is_exceeded(self) -> bool:
        return round(self.spent or 0, 6) >= self.budget.limit

    @property
    def is_at_risk(self) -> bool:
        return self.now < self.period.end and round(self.forecast or 0, 6) > self.budget.limit

    @property
    def status(self) -> str:
        if self.now <= self.period.start:
            return "upcoming"
        if self.is_exceeded:
            return "exceeded"
        if self.now >= self.period.end:
            return "ended"
        return "at risk" if self.is_at_risk else "unknown" if self.trend is None else "on track"

    @property
    def runs_out_at(self) -> float | None:
        """Within a day, spending is taken to be even. None if it lasts the period."""
        left = self.budget.limit
        for window, amount in self.spending if self.is_exceeded else ():
            if amount and amount >= left - 1e-6:
                return window.start + window.seconds * min(1, left / amount)
            left -= amount
        if self.trend and self.is_at_risk:
            return self.now + max(0, left - self.trend.so_far) / (self.trend.per_second or 1)
        return None


def as_of(data: Dataset) -> float:
    return min(data.now, data.window.end) if data.settings.until and data.window else data.now


def standings(data: Dataset, names: Sequence[str] = ()) -> list[Standing]:
    """In the config's order. Budgets with the same period share one reading of the ledger."""
    budgets, now = data.settings.budgets, as_of(data)
    known = [each.name for each in budgets]
    for name in names if not data.served else ():  # A viewer may not learn of others' budgets.
        if name not in known:
            hint = nearest(name, known) if known else "The config has none."
            raise UsageError(f"--name: there is no budget {name!r}. {hint}")
    chosen = [each for each in budgets if not names or each.name in names]
    periods = {each: _listed_periods(data, each, now) for each in chosen}
    alike = defaultdict(list)
    for budget, listed in periods.items():
        for period in listed:
            alike[period].append(budget)
    readers = {period: _Period(data, period, now, own) for period, own in alike.items()}
    return [
        readers[period].standing(budget, is_latest=period == listed[0])
        for budget, listed in periods.items()
        for period in listed
    ]


def _listed_periods(data: Dataset, budget: Budget, now: float) -> list[Window]:
    """The latest and the one before it, or those back to --since. Each is a reading of its own."""
    # At the very end of a period, it is the one that is asked about.
    latest, *earlier = islice(budget.periods_back(now - 1e-3, data.calendar), _MOST_PERIODS + 1)
    since = data.window.start if data.window and "since" in data.config.named else latest.start - 1
    since = max(since, data.collected.start) if data.collected else since
    listed = [latest, *(each for each in earlier if each.end > since)]
    if len(listed) > _MOST_PERIODS:
        data.remarks.note(
            f"At most {_MOST_PERIODS} periods are listed. --until shows earlier ones."
        )
    return listed[:_MOST_PERIODS]


class _Period:
    def __init__(self, data: Dataset, period: Window, now: float, budgets: list[Budget]) -> None:
        self._data, self._period, self._now = data, period, now
        self._labels = tuple({each.label_pair[0] for each in budgets if each.label})
        self._elapsed = Window(period.start, min(period.end, now))
        self._account: Account | None = None
        self._lines: list[PricedLine] = []
        # Saved input is asked for all of a running period, so that it says where it ends.
        asked = period if data.offline and now == data.now else self._elapsed
        if self._elapsed.seconds > 0 and (known := joined([asked], data.collected)):
            ledger = priced_ledger(data, known[0], detail=Detail(labels=self._labels), every="day")
            self._account = ledger.account
            for each in ledger.account.assumptions:
                data.remarks.note(each)
            self._lines = [line for line in ledger.lines if line.amounts.held > 1e-4]

    def standing(self, budget: Budget, *, is_latest: bool) -> Standing:
        standing = Standing(budget=budget, period=self._period, now=self._now, is_latest=is_latest)
        if self._elapsed.seconds <= 0:
            standing.spent = 0.0
        elif self._account is None:
            standing.collected_pct, standing.has_gaps = 0.0, True
        else:
            self._fill(standing, self._account)
        return standing

    def _fill(self, standing: Standing, account: Account) -> None:
        budget, pieces = standing.budget, [Window(*pair) for pair in pairwise(account.edges)]
        clusters = {
            name: Spending(defaultdict(float), list(gaps), account.beyond_input.get(name, []))
            for name, gaps in account.gaps.items()
            if budget.cluster in (None, name)
        }
        piece_at, has_price = {each.start: each for each in pieces}, False
        key, value = budget.label_pair
        for line in self._candidates(budget):
            own = clusters[line.key.cluster]
            if key and (label := self._label(line, key)) != value:
                own.gaps += [piece_at[line.start]] if label is None else []  # It may have had it.
            elif budget.hours:
                own.amounts[line.start] += line.amounts.held / SECONDS_PER_HOUR
            elif line.price:
                own.amounts[line.start] += (line.cost or 0) + (line.spread_cost or 0)
                standing.indicative |= line.price.indicative
                has_price = True
            else:
                standing.unpriced_hours += line.amounts.held / SECONDS_PER_HOUR
        if not clusters:
            standing.collected_pct = 0.0
            return
        counted = self._counted(clusters, account.window)
        collected = min(each.known_seconds(account.window) for each in counted)
        standing.has_gaps = round(collected / self._elapsed.seconds, 8) < 1
        shown = min(each.collected_seconds(account.window) for each in counted)
        standing.collected_pct = min(100.0, round(100 * shown / self._elapsed.seconds, 6))
        if (standing.unpriced_hours and not has_price) or not (shown or counted[0].amounts):
            return
        standing.spending = [
            (piece, sum(each.amounts.get(piece.start, 0) for each in counted)) for piece in pieces
        ]
        standing.spent = sum(amount for _, amount in standing.spending)
        if not account.hides_runs:
            standing.trend = trend_of(counted, pieces, self._elapsed.seconds)
        if standing.trend and standing.is_latest and shown < collected:
            self._data.remarks.note(
                "A forecast takes the days before and after the saved input's runs for quiet. If "
                "the input only lacks them, it is too low."
            )

    def _counted(self, clusters: dict[str | None, Spending], window: Window) -> list[Spending]:
        """Those in which it spends. An account or a namespace is seldom in all of them."""
        for name, each in clusters.items():
            if clusters.keys() - {name} and not (each.amounts or each.known_seconds(window)):
                self._data.remarks.note(
                    f"Too little is known of {name or 'a cluster'} to count it in every budget."
                )
        spending = [each for each in clusters.values() if each.amounts]
        return spending or [max(clusters.values(), key=lambda each: each.known_seconds(window))]

    def _candidates(self, budget: Budget) -> list[PricedLine]:
        lines = self._by_group.get(budget.group, []) if budget.group else self._lines
        return [
            line
            for line in lines
            if budget.owner in (None, line.key.owner) and budget.cluster in (None, line.key.cluster)
        ]

    def _label(self, line: PricedLine, key: str) -> str | None:
        return line.key.labels[self._labels.index(key)] if line.key.labels else None

    @cached_property
    def _by_group(self) -> dict[str | None, list[PricedLine]]:
        by_group = defaultdict(list)
        for line in self._lines:
            by_group[line.key.group].append(line)
        return by_group

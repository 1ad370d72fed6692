"""Gives each line its price, and its share of the cost of cards that nobody held."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import cache

from gputally.model.calendar import Calendar
from gputally.model.ledger import Key, Line, PricedLine
from gputally.model.prices import Price, PriceList, card_of
from gputally.model.units import SECONDS_PER_HOUR


class Pricing:
    def __init__(self, prices: PriceList) -> None:
        self.currency = prices.currency
        self._holder_terms = prices.holder_terms
        self._is_dated = bool(prices.changes)
        self._price = cache(prices.of)

    def of(self, key: Key, at: float) -> Price | None:
        holder = {name: getattr(key, name) for name in self._holder_terms}
        at = at if self._is_dated else 0
        return self._price(
            key.model, at=at, cluster=key.cluster, pool=key.pool, spot=key.spot, **holder
        )

    def priced(self, lines: Iterable[Line]) -> list[PricedLine]:
        of = cache(self.of)
        return [
            PricedLine(
                each.start,
                each.key,
                each.amounts,
                each.workload,
                each.run,
                of(each.key, each.start),
            )
            for each in lines
        ]


def spread(lines: Sequence[PricedLine], amounts: Collection[str], calendar: Calendar) -> float:
    """Sets each line's `spread_cost`, and returns the cost that found nobody to bear it.

    Within a month and a cluster, those who held a model bear the cost of its `amounts`, in
    proportion to their own cost. For a model that nobody paid for, all of the cluster's holders do.
    """
    month_of, card = cache(lambda at: calendar.around(at, "month").start), cache(card_of)
    unheld: defaultdict[tuple[float, str | None, str | None], float] = defaultdict(float)
    bearers: defaultdict[tuple[object, ...], list[PricedLine]] = defaultdict(list)
    for line in lines:
        line.spread_cost = 0.0
        if line.price:
            scope = month_of(line.start), line.key.cluster, card(line.key.model)
            seconds = sum(getattr(line.amounts, name) for name in amounts)
            unheld[scope] += line.price.per_hour * seconds / SECONDS_PER_HOUR
            if (line.cost or 0) > 1e-9:
                bearers[scope].append(line)
                bearers[scope[:2]].append(line)
    left = 0.0
    for scope, cost in unheld.items():
        own = bearers.get(scope) or bearers.get(scope[:2], [])
        whole = sum(line.cost or 0 for line in own)
        for line in own:
            line.spread_cost = (line.spread_cost or 0) + cost * (line.cost or 0) / whole
        left += 0 if own else cost
    return left

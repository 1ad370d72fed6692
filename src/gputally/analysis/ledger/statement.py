"""Lines summed by a key and priced."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from msgspec import Struct

from gputally.model.ledger import Amounts, Key, Line, added
from gputally.model.prices import Price, PriceList

K = TypeVar("K", bound=Hashable)


class Tally(Struct):
    """The lines of one row, kept apart by price."""

    by_price: dict[Price | None, Amounts]
    clusters: set[str | None]

    @property
    def amounts(self) -> Amounts:
        return added(self.by_price.values())

    def cost(self, seconds: Callable[[Amounts], float]) -> float | None:
        """Of the hours that have a price. None if there are such hours, and none has one."""
        priced = [(price, seconds(each)) for price, each in self.by_price.items() if price]
        unpriced = seconds(self.by_price.get(None, Amounts()))
        if not priced or (unpriced and not any(amount for _, amount in priced)):
            return None
        return sum(price.per_hour * amount for price, amount in priced) / 3600


class Pricing:
    def __init__(self, prices: PriceList) -> None:
        self._prices = prices
        self._changes = prices.changes
        self._known: dict[tuple[object, ...], Price | None] = {}

    def of(self, key: Key, at: float) -> Price | None:
        terms = key.cluster, key.pool, key.model, key.spot, at if self._changes else 0
        if terms not in self._known:
            self._known[terms] = self._prices.of(
                key.model, at=at, cluster=key.cluster, pool=key.pool, spot=key.spot
            )
        return self._known[terms]

    def tallies(self, lines: Iterable[Line], key_of: Callable[[Line], K]) -> dict[K, Tally]:
        groups: defaultdict[tuple[K, str | None, Price | None], list[Amounts]] = defaultdict(list)
        for line in lines:
            groups[key_of(line), line.key.cluster, self.of(line.key, line.start)].append(
                line.amounts
            )
        tallies: dict[K, Tally] = {}
        for (key, cluster, price), amounts in groups.items():
            if (tally := tallies.get(key)) is None:
                tally = tallies[key] = Tally({}, set())
            amounts += [tally.by_price[price]] if price in tally.by_price else []
            tally.by_price[price] = amounts[0] if len(amounts) == 1 else added(amounts)
            tally.clusters.add(cluster)
        return tallies

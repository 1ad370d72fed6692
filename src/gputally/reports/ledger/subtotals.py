"""Priced lines, summed by a key."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from msgspec import Struct

from gputally.model.catalogue import mig_profile
from gputally.model.ledger import Amounts, Key, PricedLine, added
from gputally.model.prices import Price

K = TypeVar("K", bound=Hashable)


class Subtotal(Struct):
    """The lines of one row, kept apart by price."""

    by_price: dict[Price | None, Amounts]
    clusters: set[str | None]
    spread_cost: float | None
    tells_hangs: bool  # Only the power of whole cards does.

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


def subtotals(lines: Iterable[PricedLine], key_of: Callable[[PricedLine], K]) -> dict[K, Subtotal]:
    groups: defaultdict[K, list[PricedLine]] = defaultdict(list)
    for line in lines:
        groups[key_of(line)].append(line)
    return {key: subtotal(own) for key, own in groups.items()}


def subtotal(lines: Sequence[PricedLine]) -> Subtotal:
    by_price: defaultdict[Price | None, list[Amounts]] = defaultdict(list)
    for line in lines:
        by_price[line.price].append(line.amounts)
    spread = [line.spread_cost for line in lines if line.spread_cost is not None]
    return Subtotal(
        {price: added(own) if own[1:] else own[0] for price, own in by_price.items()},
        {line.key.cluster for line in lines},
        sum(spread) if spread else None,
        any(line.amounts.hung or (line.amounts.joules and _is_whole(line.key)) for line in lines),
    )


def _is_whole(key: Key) -> bool:
    return not (key.shared or mig_profile(key.model))

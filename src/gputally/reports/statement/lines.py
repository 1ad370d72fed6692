"""A month's lines, from the priced ledger."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from decimal import Decimal
from functools import cache
from itertools import groupby

from msgspec.structs import replace

from gputally.dataset.interruptions import Interruption
from gputally.dataset.ledger_priced import PricedLedger
from gputally.dataset.statements import Books
from gputally.model.ledger import Amounts, Line
from gputally.model.money import apportioned, cost_of, rounded
from gputally.model.prices import Price
from gputally.model.statement import Charge, Item, StatementLine

NO_SECONDS = 1e-3
_ORDER = {charge: place for place, charge in enumerate(Charge)}


def month_lines(
    month: str, ledger: PricedLedger, interruptions: Iterable[Interruption], books: Books
) -> list[StatementLine]:
    """With their exact costs."""
    only_namespaces = cache(books.has_only_namespaces)

    def item_of(line: Line, price: Price | None) -> Item:
        key = line.key
        is_pod = key.owner_keys is not None or "/" in (line.workload or "")
        return Item(
            month,
            cluster=key.cluster,
            in_namespace=is_pod or only_namespaces(key.cluster),
            group=key.group,
            owner=key.owner,
            model=key.model,
            rate=round(price.per_hour, 9) if price else None,
            indicative=bool(price and price.indicative),
        )

    lines: dict[Item, StatementLine] = {}
    spread: defaultdict[Item, float] = defaultdict(float)
    for each in (each for each in ledger.lines if each.amounts.held or each.amounts.hung):
        item = item_of(each, each.price)
        _add(line_for(lines, item), each.amounts, 1)
        if each.spread_cost:
            spread[item] += each.spread_cost
    for charge, share, part in interruptions:
        item = item_of(part, ledger.pricing.of(part.key, part.start))
        if item in lines and part.amounts.held > NO_SECONDS:
            # In an hour that a new price cuts, a store has no more than the run's whole hour.
            moved = min(share, lines[item].held_seconds / part.amounts.held)
            _add(lines[item], part.amounts, -moved)
            _add(line_for(lines, replace(item, charge=charge)), part.amounts, moved)
    held = [line for line in lines.values() if line.held_seconds > NO_SECONDS]
    for line in held:
        if line.item.rate is not None:
            line.exact_cost = cost_of(line.held_seconds, line.item.rate)
    listed = {each.key.cluster for each in ledger.lines if each.price and each.price.indicative}
    shares: dict[Item, StatementLine] = {}
    for item, cost in spread.items():
        own = replace(item, charge=Charge.SPREAD, rate=None, indicative=item.cluster in listed)
        line = line_for(shares, own)
        line.exact_cost = (line.exact_cost or 0) + Decimal(f"{cost:.12f}")
    return [*held, *shares.values()]


def credits_for(lines: Iterable[StatementLine], charges: Collection[str]) -> list[StatementLine]:
    """Each takes back just what was charged, also once that is rounded."""
    found: dict[Item, StatementLine] = {}
    for line in lines:
        if line.item.charge in charges and line.exact_cost:
            own = line_for(found, replace(line.item, charge=Charge.CREDIT))
            own.exact_cost = (own.exact_cost or 0) - line.exact_cost
            own.cost = (own.cost or 0) - (line.exact_cost if line.cost is None else line.cost)
    return list(found.values())


def round_costs(lines: Iterable[StatementLine], unit: Decimal) -> None:
    """The total is rounded once. It is shared among the groups, and each one's among its lines.

    A line that has a `cost` already is rounded from that.
    """
    priced = [(line, line.exact_cost) for line in in_order(lines) if line.exact_cost is not None]
    groups = [line.item.group for line, _ in priced]
    costs = [exact if line.cost is None else line.cost for line, exact in priced]
    unused = [cost_of(line.unused_seconds, line.item.rate or 0) for line, _ in priced]
    for (line, _), cost, part in zip(
        priced, _rounded(groups, costs, unit), _rounded(groups, unused, unit), strict=True
    ):
        # Rounded apart, the unused part of a wholly idle line could be a cent above its cost.
        is_all = abs(line.held_seconds - line.unused_seconds) <= NO_SECONDS < abs(line.held_seconds)
        line.cost, line.unused_cost = cost, cost if is_all else part


def in_order(lines: Iterable[StatementLine]) -> list[StatementLine]:
    """By group: its own month first, and then the corrections."""

    def place(line: StatementLine) -> tuple[object, ...]:
        item = line.item
        whose = item.group or "", -int(item.month.replace("-", "")), item.owner or ""
        what = item.model or "", item.cluster or "", item.in_namespace, _ORDER[item.charge]
        return *whose, *what, line.held_seconds > 0, item.rate or 0

    return sorted(lines, key=place)


def line_for(lines: dict[Item, StatementLine], item: Item) -> StatementLine:
    return lines.get(item) or lines.setdefault(item, StatementLine(item))


def _rounded(
    groups: Sequence[str | None], costs: Sequence[Decimal], unit: Decimal
) -> list[Decimal]:
    pairs = groupby(zip(groups, costs, strict=True), lambda pair: pair[0])
    by_group = [[cost for _, cost in own] for _, own in pairs]
    sums = [sum(own, Decimal()) for own in by_group]
    totals = apportioned(sums, rounded(sum(sums, Decimal()), unit), unit)
    return [
        cost
        for own, total in zip(by_group, totals, strict=True)
        for cost in apportioned(own, total, unit)
    ]


def _add(line: StatementLine, amounts: Amounts, share: float) -> None:
    line.held_seconds += share * amounts.held
    line.used_seconds += share * amounts.all_used
    line.unused_seconds += share * amounts.all_unused
    line.unmeasured_seconds += share * amounts.unmeasured
    line.hung_seconds += share * amounts.hung

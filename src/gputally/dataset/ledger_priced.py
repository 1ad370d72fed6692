"""The ledger's lines with their prices: what `ledger`, statements and budgets all sum."""

from collections.abc import Collection

from msgspec import Struct
from msgspec.structs import replace

from gputally.dataset.base import Dataset
from gputally.model.calendar import Calendar, Period
from gputally.model.ledger import Account, Detail, Line, Loss, PricedLine
from gputally.model.window import Window
from gputally.pipeline.ledger.pricing import Pricing, spread


class PricedLedger(Struct):
    lines: list[PricedLine]  # Those of hours that nobody held are among them.
    account: Account  # The window, its gaps, demand and losses.
    pricing: Pricing  # For a loss: `pricing.of(loss.key, loss.ended_at)`.


def priced_ledger(
    data: Dataset,
    window: Window | None = None,
    *,
    detail: Detail | None = None,
    every: Period | None = None,
    cuts: Collection[float] = (),
) -> PricedLedger:
    """Of that window, or else the dataset's. No line spans two prices, two periods or a cut."""
    prices, settings, detail = data.prices, data.settings, detail or Detail()

    def edges_of(own: Window, calendar: Calendar) -> list[float]:
        edges = {own.start, own.end, *prices.changes, *cuts}
        edges.update(calendar.edges(own, every) if every else ())
        edges.update(calendar.edges(own, "month") if settings.spread_costs else ())
        return sorted(at for at in edges if own.start <= at <= own.end)

    detail = replace(detail, qos=detail.qos or "qos" in prices.holder_terms)
    account = (data.over(window) if window else data).account(edges_of, detail)
    _rename_pools(account, settings.partition_renamings)
    pricing = Pricing(prices)
    lines = pricing.priced(account.entries.lines)
    if "qos" in prices.holder_terms and any(e.amounts.held and not e.key.qos for e in lines):
        data.remarks.note("The QOS of some jobs is not known, so no QOS's price applies to them.")
    if settings.spread_costs:
        # Where runs or nodes are missing, so are the free hours.
        known = [line for line in lines if line.key.cluster not in account.without_nodes]
        if (left := spread(known, set(settings.spread_costs), account.calendar)) >= 0.005:
            data.remarks.note(
                f"{left:,.2f} {prices.currency} is not spread: in that month nobody paid for a "
                "card of its cluster."
            )
    return PricedLedger(lines, account, pricing)


def _rename_pools(account: Account, renamings: dict[str, str]) -> None:
    entries: list[Line | Loss] = (
        [*account.entries.lines, *account.entries.losses] if renamings else []
    )
    for each in entries:
        if each.key.pool in renamings:
            each.key = replace(each.key, pool=renamings[each.key.pool])

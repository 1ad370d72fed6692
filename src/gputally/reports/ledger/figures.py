"""One row of the ledger: its amounts in hours, money and energy."""

from gputally.model.ledger import Amounts
from gputally.model.report import Row
from gputally.model.units import SECONDS_PER_HOUR
from gputally.reports.ledger.subtotals import Subtotal

_JOULES_PER_KWH = 3.6e6


def figures(subtotal: Subtotal, currency: str, co2_kg_per_kwh: float | None) -> Row:
    each = subtotal.amounts
    blocking = each.blocking + each.summary_blocking
    kinds = {
        "indicative" if price.indicative else "configured" for price in subtotal.by_price if price
    }
    unpriced = subtotal.by_price.get(None, Amounts())
    cost = subtotal.cost(lambda part: part.held)
    energy_kwh, factor = _kwh(each.joules), co2_kg_per_kwh
    return {
        "capacity_hours": as_hours(_capacity(each)),
        "unavailable_hours": as_hours(each.unavailable),
        "free_hours": as_hours(each.free),
        "stranded_hours": as_hours(each.stranded),
        "held_hours": as_hours(each.held),
        "borrowed_hours": as_hours(each.borrowed),
        "used_hours": as_hours(each.used + each.summary_used),
        "hung_hours": as_hours(each.hung) if subtotal.tells_hangs else None,
        "unused_hours": as_hours(_unused(each)),
        "unmeasured_hours": as_hours(each.unsampled - each.summary_used - each.summary_unused),
        "cost": as_money(cost),
        "spread_cost": as_money(subtotal.spread_cost),
        "charged_cost": as_money(cost and cost + (subtotal.spread_cost or 0)),
        "unused_cost": as_money(subtotal.cost(_unused)),
        "hung_cost": as_money(subtotal.cost(lambda part: part.hung))
        if subtotal.tells_hangs
        else None,
        "free_cost": as_money(subtotal.cost(lambda part: part.free)),
        "stranded_cost": as_money(subtotal.cost(lambda part: part.stranded)),
        "unavailable_cost": as_money(subtotal.cost(lambda part: part.unavailable)),
        "currency": currency,
        "prices": ", ".join(sorted(kinds) + ["partial"] * bool(kinds and _capacity(unpriced)))
        or "none",
        "unpriced_hours": as_hours(unpriced.held),
        "energy_kwh": energy_kwh,
        "unheld_energy_kwh": _kwh(each.idle_joules),
        "co2_kg": None
        if None in (energy_kwh, factor)
        else round((energy_kwh or 0) * (factor or 0), 9),
        "blocking_hours": as_hours(blocking),
        "jobs_waiting": round((each.blocked_jobs + each.summary_blocked_jobs) / blocking, 9)
        if blocking > 1e-3
        else 0.0,
    }


def as_hours(seconds: float) -> float:
    return max(0.0, round(seconds / SECONDS_PER_HOUR, 9))


def as_money(amount: float | None) -> float | None:
    return amount and round(amount, 9)


def _kwh(joules: float) -> float | None:
    return round(joules / _JOULES_PER_KWH, 9) if joules > 1e-3 else None


def _unused(amounts: Amounts) -> float:
    return amounts.unused + amounts.summary_unused


def _capacity(amounts: Amounts) -> float:
    return amounts.unavailable + amounts.free + amounts.stranded + amounts.held

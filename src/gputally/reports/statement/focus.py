"""A statement as the Cost and Usage dataset of FOCUS 1.4 (focus.finops.org)."""

import re
from functools import cache

import msgspec

from gputally.model.report import Column, Kind, Row, Table
from gputally.model.statement import NO_GROUP, Charge, Statement, StatementLine
from gputally.model.units import SECONDS_PER_HOUR

_NUMBERS = (
    "BilledCost EffectiveCost ListCost ContractedCost ListUnitPrice ContractedUnitPrice "
    "PricingQuantity ConsumedQuantity"
)
_TIMES = "BillingPeriodStart BillingPeriodEnd ChargePeriodStart ChargePeriodEnd"
_TEXTS = (
    "BillingAccountId BillingAccountName SubAccountId SubAccountName BillingCurrency "
    "ChargeCategory ChargeClass ChargeDescription PricingUnit ConsumedUnit SkuId SkuPriceId "
    "SkuMeter SkuPriceDetails ServiceCategory ServiceName InvoiceIssuerName ServiceProviderName "
    "HostProviderName x_Cluster x_Charge x_Prices"
)
_COLUMNS = [
    Column(name, kind, name)
    for names, kind in ((_NUMBERS, Kind.MONEY), (_TIMES, Kind.TIME), (_TEXTS, Kind.TEXT))
    for name in names.split()
]
_DESCRIPTIONS = {
    Charge.USAGE: "{} GPUs held",
    Charge.SUSPENDED: "{} GPUs held while suspended",
    Charge.NODE_FAILURE: "{} GPUs held by runs that a node's failure ended",
    Charge.CREDIT: "Credit for {} GPUs held by suspended or lost runs",
    Charge.SPREAD: "Share of the cost of GPUs that nobody held, for the use of {} GPUs",
}
_UNIT = "GPU-Hours"


def focus_table(statement: Statement) -> Table:
    """A cost cannot be null there, and an unknown one is not 0: unpriced lines are left out."""
    issuer, currency = statement.issuer, statement.currency.upper()
    common = {
        "BillingCurrency": currency,
        "BillingPeriodStart": statement.window.start,
        "BillingPeriodEnd": statement.window.end,
        "ServiceCategory": "Compute",
        "ServiceName": "GPU computing",
        "InvoiceIssuerName": issuer,
        "ServiceProviderName": issuer,
        "HostProviderName": issuer,
    }
    lines = statement.lines if has_iso_currency(statement) else []
    rows = [common | _row(statement, line) for line in lines if line.cost is not None]
    return Table(name="focus", title="FOCUS", columns=_COLUMNS, rows=rows, shown=False)


def has_iso_currency(statement: Statement) -> bool:
    return re.fullmatch("[A-Za-z]{3}", statement.currency) is not None


def _row(statement: Statement, line: StatementLine) -> Row:
    item, cost = line.item, float(line.cost or 0)
    held, model = statement.windows[item.month], item.model or "untyped"
    row = {
        "BilledCost": cost,
        "EffectiveCost": cost,
        "ListCost": cost,
        "ContractedCost": cost,
        "BillingAccountId": item.group or NO_GROUP,
        "BillingAccountName": item.group or NO_GROUP,
        "SubAccountId": item.owner or None,
        "SubAccountName": item.owner or None,
        "ChargePeriodStart": held.start,
        "ChargePeriodEnd": held.end,
        "ChargeCategory": "Credit" if item.charge is Charge.CREDIT else "Adjustment",
        "ChargeClass": None if item.month == statement.month else "Correction",
        "ChargeDescription": _DESCRIPTIONS[item.charge].format(model),
        "x_Cluster": item.cluster,
        "x_Charge": item.charge.value,
        "x_Prices": "indicative" if item.indicative else "configured",
    }
    if item.rate is None or item.charge is Charge.CREDIT:
        return row
    hours = round(line.held_seconds / SECONDS_PER_HOUR, 6)
    product = round(hours * item.rate, 12) + 0.0  # Never -0.0.
    return row | {
        "ChargeCategory": "Usage",
        "PricingQuantity": hours,
        "ConsumedQuantity": hours,
        "ListCost": product,
        "ContractedCost": product,
        **_sku(model, item.rate),
    }


@cache
def _sku(model: str, rate: float) -> Row:
    return {
        "ListUnitPrice": rate,
        "ContractedUnitPrice": rate,
        "PricingUnit": _UNIT,
        "ConsumedUnit": _UNIT,
        "SkuId": model,
        "SkuPriceId": f"{model}@{rate:.12g}",
        "SkuMeter": "GPU time held",
        "SkuPriceDetails": msgspec.json.encode({"x_GpuModel": model}).decode(),
    }

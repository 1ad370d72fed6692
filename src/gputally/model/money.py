"""Money in decimals: summed exactly, and rounded so that the parts add up to the whole."""

from collections.abc import Sequence
from decimal import ROUND_FLOOR, ROUND_HALF_UP, Decimal

from gputally.model.units import SECONDS_PER_HOUR

# ISO 4217. All other currencies have hundredths.
_WITHOUT_DECIMALS = "BIF CLP DJF GNF ISK JPY KMF KRW PYG RWF UGX VND VUV XAF XOF XPF".split()
_WITH_THOUSANDTHS = "BHD IQD JOD KWD LYD OMR TND".split()
_KEPT, _TRUSTED = Decimal("1e-12"), Decimal("1e-8")


def minor_unit(currency: str) -> Decimal:
    code = currency.upper()
    return Decimal(
        "1" if code in _WITHOUT_DECIMALS else ".001" if code in _WITH_THOUSANDTHS else ".01"
    )


def cost_of(seconds: float, per_hour: float) -> Decimal:
    """Time counts to the millisecond, which drops the noise of adding floats."""
    return (Decimal(f"{seconds:.3f}") * Decimal(str(per_hour)) / int(SECONDS_PER_HOUR)).quantize(
        _KEPT
    )


def rounded(amount: Decimal, unit: Decimal) -> Decimal:
    """Half a cent goes up, also where it is the sum of thirds that no decimal can hold."""
    return amount.quantize(_TRUSTED).quantize(unit, ROUND_HALF_UP)


def apportioned(amounts: Sequence[Decimal], total: Decimal, unit: Decimal) -> list[Decimal]:
    """Each rounded down, and those with the largest remainders up, until they make `total`."""
    parts = [each.quantize(unit, ROUND_FLOOR) for each in amounts]
    by_remainder = sorted(range(len(parts)), key=lambda place: parts[place] - amounts[place])
    for place in by_remainder[: int((total - sum(parts)) / unit)]:
        parts[place] += unit
    return parts


def money_text(amount: float, currency: str) -> str:
    return f"{amount:z,.{-minor_unit(currency).adjusted()}f} {currency}"

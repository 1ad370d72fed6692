"""Kubernetes quantities: `3k`, `500m`, `1e3`, `80Gi`."""

import re
from decimal import Decimal
from functools import lru_cache

Quantity = str | int | float  # The API always sends text; a manifest may hold a number.

_QUANTITY = re.compile(r"\+?([0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE]([+-]?[0-9]{1,2})|([A-Za-z]{0,2}))")
_FACTORS = {
    **{suffix: Decimal(1000) ** power for power, suffix in enumerate(("n", "u", "m", ""), -3)},
    **{suffix: Decimal(1000) ** power for power, suffix in enumerate("kMGTPE", 1)},
    **{f"{suffix}i": Decimal(1024) ** power for power, suffix in enumerate("KMGTPE", 1)},
}
_LARGEST = 2**63  # Kubernetes' own limit.


@lru_cache(maxsize=4096)
def parse_quantity(quantity: Quantity) -> float:
    """Raise ValueError unless it is a quantity of zero or more."""
    text = str(quantity).strip()
    match = _QUANTITY.fullmatch(text)
    if match and (match[3] or "") in _FACTORS:
        number = (Decimal(match[1]) * _FACTORS[match[3] or ""]).scaleb(int(match[2] or 0))
        if number <= _LARGEST:
            return float(number)
    raise ValueError(f"{text[:40]!r} is not a quantity")


def quantity_or_none(quantity: Quantity | None) -> float | None:
    try:
        return None if quantity is None else parse_quantity(quantity)
    except ValueError:
        return None

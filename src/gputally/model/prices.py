"""What an hour of a card costs."""

import re
from collections.abc import Mapping, Sequence

from msgspec import Struct, field

from gputally.model.calendar import Calendar
from gputally.model.card_parts import part_of_card, vgpu_of
from gputally.model.catalogue import find_model, mig_profile, name_words
from gputally.model.units import Amount

# USD for a card-hour, from public clouds' lists (docs/reference/ledger.md). The first match counts.
_LIST_PRICES = {
    "t4": 0.59,
    "v100": 0.79,
    "a10": 1.10,
    "a100 80gb": 2.50,
    "a100": 2.10,
    "l4": 0.80,
    "l40s": 1.95,
    "h100 nvl": None,
    "h100 pcie": 2.86,
    "h100": 3.95,
    "h200 nvl": None,
    "h200": 4.54,
    "b200": 6.25,
    "b300": 7.10,
    "rtxpro6000": 3.03,
}
HOLDER_TERMS = ("qos", "owner", "group")  # A price that names an earlier one wins.
_INSTANCE = re.compile(r"[-_. ]*(mig[-_ ]*)?(\dc\.)?\dg\.\d+gb\S*", re.IGNORECASE)


class PriceOverride(Struct, frozen=True, kw_only=True, rename="kebab"):
    """A price that holds where all that it names matches."""

    per_hour: Amount
    model: str | None = None
    cluster: str | None = None
    pool: str | None = None
    spot: bool | None = None
    qos: str | None = None
    owner: str | None = None
    group: str | None = None
    since: str | None = field(default=None, name="from")

    def __post_init__(self) -> None:
        try:
            self.holds_from(Calendar())
        except (ValueError, OverflowError):
            raise ValueError(
                f"from: {self.since!r} is not a date; write one like 2026-07-01"
            ) from None

    def holds_from(self, calendar: Calendar) -> float:
        return calendar.instant(self.since) if self.since else 0.0


class Price(Struct, frozen=True):
    per_hour: float  # Of a whole card.
    indicative: bool = False  # A cloud's list price, not the site's own.


class PriceList:
    def __init__(
        self,
        prices: Mapping[str, float],
        overrides: Sequence[PriceOverride] = (),
        currency: str = "USD",
        *,
        list_prices: bool = True,
        calendar: Calendar | None = None,
    ) -> None:
        self.currency, calendar = currency, calendar or Calendar()
        plain = [PriceOverride(per_hour=price, model=model) for model, price in prices.items()]
        self._entries = [(each, each.holds_from(calendar)) for each in (*plain, *overrides)]
        self._list_prices = list_prices and currency.upper() == "USD"
        # Those of `qos`, `owner` and `group` that some price depends on.
        self.holder_terms = tuple(
            name for name in HOLDER_TERMS if any(getattr(each, name) for each in overrides)
        )

    @property
    def changes(self) -> list[float]:
        """The times from which some price holds."""
        return sorted({start for _, start in self._entries if start})

    def of(
        self,
        model: str | None,
        *,
        at: float,
        cluster: str | None = None,
        pool: str | None = None,
        spot: bool | None = None,
        qos: str | None = None,
        owner: str | None = None,
        group: str | None = None,
    ) -> Price | None:
        """Of the entries that match: by HOLDER_TERMS, then most places named, then the newest."""
        fitting = [
            (_rank(entry, start, number), entry)
            for number, (entry, start) in enumerate(self._entries)
            if entry.group in (None, group)
            and entry.owner in (None, owner)
            and entry.qos in (None, qos)
            and start <= at
            and entry.cluster in (None, cluster)
            and entry.pool in (None, pool)
            and entry.spot in (None, bool(spot))
            and (entry.model is None or names_model(entry.model, model))
        ]
        if fitting:
            entry = max(fitting, key=lambda pair: pair[0])[1]
            # A price that names a MIG profile, a vGPU or a partition is that of one of them.
            return Price(entry.per_hour / (part_of_card(entry.model, model) or 1))
        if not self._list_prices or not find_model(model):
            return None
        matching = (price for name, price in _LIST_PRICES.items() if names_model(name, model))
        listed = next(matching, None)
        return None if listed is None else Price(listed, indicative=True)


def card_of(model: str | None) -> str | None:
    """The model's name without any MIG profile."""
    return _INSTANCE.sub("", model) or None if model else None


def names_model(wanted: str, model: str | None) -> bool:
    """By whole words: `a100` names `NVIDIA-A100-SXM4-80GB`, and `a10` does not."""
    name = model if mig_profile(wanted) else card_of(model)
    if (vgpu := vgpu_of(model)) and vgpu.card:
        name = f"{name} {vgpu.card}"
    return name is not None and set(name_words(wanted)) <= set(name_words(name))


def _rank(entry: PriceOverride, start: float, number: int) -> tuple[float, ...]:
    places = sum(each is not None for each in (entry.cluster, entry.pool, entry.spot))
    holder = (getattr(entry, name) is not None for name in HOLDER_TERMS)
    return *holder, places, len(name_words(entry.model or "")), start, number

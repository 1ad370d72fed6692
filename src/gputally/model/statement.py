"""A month's statement. A closed one is stored as it stands here, so its fields must stay."""

import re
from datetime import date
from decimal import Decimal
from enum import StrEnum

from msgspec import Struct

from gputally.model.calendar import Calendar
from gputally.model.errors import UsageError
from gputally.model.window import Window

NO_GROUP = "(unknown)"


class Charge(StrEnum):
    """What a line is for. The first three share out the ledger's held hours."""

    USAGE = "usage"
    SUSPENDED = "suspended"
    NODE_FAILURE = "node-failure"
    CREDIT = "credit"  # Takes back the cost of the two above, where the site credits them.
    SPREAD = "spread"  # A share of the cost of cards that nobody held.


class Item(Struct, frozen=True, gc=False, omit_defaults=True):
    """What tells a statement's lines apart."""

    month: str  # In which the hours were held. An earlier one than the statement's: a correction.
    charge: Charge = Charge.USAGE
    cluster: str | None = None
    in_namespace: bool = False  # An account and a namespace can have the same name.
    group: str | None = None
    owner: str | None = None
    model: str | None = None
    rate: float | None = None  # For an hour of a whole card.
    indicative: bool = False  # It rests on a cloud's list price.


class StatementLine(Struct, gc=False, omit_defaults=True):
    item: Item
    held_seconds: float = 0.0  # Of physical cards, as are the next four.
    used_seconds: float = 0.0
    unused_seconds: float = 0.0
    unmeasured_seconds: float = 0.0
    hung_seconds: float = 0.0
    exact_cost: Decimal | None = None  # Before rounding. None without a price.
    cost: Decimal | None = None  # As billed.
    unused_cost: Decimal | None = None


class Statement(Struct, kw_only=True):
    month: str  # As 2026-11.
    windows: dict[str, Window]  # Of that month, and of each that it was checked against.
    currency: str
    issuer: str
    lines: list[StatementLine]
    collected_pct: float
    doubts: list[str] = []  # Why hours may be missing. Every group reads these, and the notes.
    notes: list[str] = []
    # Of all that each of those months' costs rested on. While one holds, nothing is to correct.
    checksums: dict[str, str | None] = {}
    closed_at: float | None = None
    closed_by: str | None = None

    @property
    def window(self) -> Window:
        return self.windows[self.month]


def checked_month(text: str) -> str:
    if not re.fullmatch(r"2[0-9]{3}-(0[1-9]|1[0-2])", text):
        raise UsageError(f"--month: {text!r} is not a month; write one like 2026-11.")
    return text


def month_at(calendar: Calendar, instant: float) -> str:
    return calendar.local(instant).strftime("%Y-%m")


def month_after(month: str, count: int = 1) -> str:
    year, number = divmod(int(month[:4]) * 12 + int(month[5:]) - 1 + count, 12)
    return f"{year}-{number + 1:02}"


def month_window(calendar: Calendar, month: str) -> Window:
    return calendar.around(calendar.midnight(date.fromisoformat(f"{month}-15")), "month")

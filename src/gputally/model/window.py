"""Instants and windows. Inside gputally a time is seconds since the epoch."""

import re
from datetime import UTC, datetime

from msgspec import Struct

from gputally.model.units import parse_seconds

_LAST_SECOND = 253_370_764_800  # The year 9999: datetime cannot show later ones.


class Window(Struct, frozen=True):
    start: float
    end: float

    @property
    def seconds(self) -> float:
        return self.end - self.start

    def overlap_seconds(self, start: float, end: float) -> float:
        return max(0.0, min(end, self.end) - max(start, self.start))


def parse_instant(text: str, *, counting_back_from: float) -> float:
    """Read `now`, epoch seconds, an ISO date or time (local without a zone), or a duration."""
    text = text.strip()
    duration = re.sub(r"^now ?-| ago$", "", text.lower())  # As sacct and git take it.
    try:
        if duration == "now":
            instant = counting_back_from
        elif re.fullmatch(r"0|\d{9,}(\.\d+)?", text):
            instant = float(text)
        elif text[-1:].isalpha() and not text.endswith("Z"):
            instant = max(0.0, counting_back_from - parse_seconds(duration))
        else:
            instant = datetime.fromisoformat(text).timestamp()
        return checked_instant(instant)
    except (ValueError, OverflowError):
        raise ValueError(
            f"{text!r} is not a time; write one like 7d, 90m, 2026-12-01, "
            "2026-12-01T08:00:00Z or epoch seconds"
        ) from None


def checked_instant(instant: float) -> float:
    if not 0 <= instant <= _LAST_SECOND:
        raise ValueError(f"{instant:g} is not a time in epoch seconds")
    return instant


def iso_utc(instant: float) -> str:
    return datetime.fromtimestamp(instant, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def local_time(instant: float) -> datetime:
    return datetime.fromtimestamp(instant, UTC).astimezone()

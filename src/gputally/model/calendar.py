"""Hours, days, weeks and months of one time zone. A day has 23 to 25 hours."""

import math
import os
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from pathlib import Path
from typing import Literal

from gputally.model.units import SECONDS_PER_HOUR
from gputally.model.window import Window, checked_length

Period = Literal["hour", "day", "week", "month"]


class Calendar:
    def __init__(self, zone: str | None = None) -> None:
        """Without a zone, this machine's. Raises ValueError for an unknown one."""
        self._zone = UTC if zone == "UTC" else _zone_named(zone) if zone else None

    def local(self, instant: float) -> datetime:
        return datetime.fromtimestamp(instant, UTC).astimezone(self._zone)

    def midnight(self, day: date) -> float:
        return datetime.combine(day, time(), self._zone).timestamp()

    def instant(self, text: str) -> float:
        """Of an ISO date or time, which is of this zone unless it names another."""
        moment = datetime.fromisoformat(text)
        return moment.replace(tzinfo=moment.tzinfo or self._zone).timestamp()

    def around(self, instant: float, period: Period) -> Window:
        """Hours are those of UTC, cut at midnight where a zone is off by half an hour."""
        day = self.local(instant).date()
        if period == "week":
            first = day - timedelta(day.weekday())
            return Window(self.midnight(first), self.midnight(first + timedelta(7)))
        if period == "month":
            following = (day.replace(day=1) + timedelta(31)).replace(day=1)
            return Window(self.midnight(day.replace(day=1)), self.midnight(following))
        start, end = self.midnight(day), self.midnight(day + timedelta(1))
        if period == "day":
            return Window(start, end)
        hour = math.floor(instant / SECONDS_PER_HOUR) * SECONDS_PER_HOUR
        return Window(max(start, float(hour)), min(end, float(hour + SECONDS_PER_HOUR)))

    def edges(self, window: Window, period: Period) -> list[float]:
        """The window's two ends, and the start of each period between them."""
        checked_length(window.seconds)  # Saved input may bring its own times.
        edges = [window.start]
        while (edge := self.around(edges[-1], period).end) < window.end:
            edges.append(edge)
        return [*edges, window.end]


def _zone_named(name: str) -> tzinfo:
    from zoneinfo import ZoneInfo, ZoneInfoNotFoundError  # `free` starts without it.

    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError(f"{name!r} is not a time zone; write one like Europe/Oslo") from None


def local_zone() -> str:
    """The name of this machine's time zone, or UTC where it has none."""
    name = os.environ.get("TZ", "").lstrip(":") or str(Path("/etc/localtime").resolve())
    name = name.rpartition("zoneinfo/")[2]
    with suppress(ValueError):
        Calendar(name)
        return name
    return "UTC"

"""A budget: how much somebody means to spend, and in which time."""

from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta, Struct, field

from gputally.model.calendar import Calendar
from gputally.model.periods import Span, period_around
from gputally.model.units import SECONDS_PER_DAY
from gputally.model.window import Window, checked_instant

Positive = Annotated[float, Meta(gt=0, le=1e15)]
Share = Annotated[float, Meta(gt=0, le=1000, extra={"unit": "percent"})]
_MOST_DAYS = 3660


class Budget(Struct, frozen=True, kw_only=True, rename="kebab"):
    """It counts the held hours that match all that it names. It never stops a job."""

    name: str
    group: str | None = None
    owner: str | None = None
    label: str | None = None  # KEY=VALUE, of a pod or its namespace.
    cluster: str | None = None
    cost: Positive | None = None
    hours: Positive | None = None
    since: str | None = field(default=None, name="from")
    until: str | None = None
    every: Span | None = None  # Counted from `from`, or else by the calendar.
    notify_at_pct: tuple[Share, ...] = (80, 100)
    contacts: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if fault := self._fault():
            raise ValueError(f"the budget {self.name!r} {fault}")

    @property
    def limit(self) -> float:
        return self.cost or self.hours or 0

    @property
    def label_pair(self) -> tuple[str, str]:
        key, _, value = (self.label or "").partition("=")
        return key.strip(), value.strip()

    def period_at(self, instant: float, calendar: Calendar) -> Window:
        """The one that is under way, or else the first or the last."""
        start = calendar.instant(self.since) if self.since else 0
        end = calendar.instant(self.until) if self.until else float("inf")
        if not self.every:
            return Window(start, end)
        anchor = calendar.local(start).date() if self.since else None
        own = period_around(max(start, min(instant, end - 1)), self.every, calendar, anchor)
        return Window(max(start, own.start), min(end, own.end))

    def periods_back(self, instant: float, calendar: Calendar) -> Iterator[Window]:
        """`period_at`, and then each before it."""
        period = self.period_at(instant, calendar)
        yield period
        while (before := self.period_at(period.start - 1, calendar)).end <= period.start:
            yield (period := before)

    def _fault(self) -> str | None:
        if (self.cost is None) == (self.hours is None):
            return "needs either `cost` or `hours`; give one of them"
        if self.label is not None and not all(self.label_pair):
            return f"has the label {self.label!r}; write it like team=vision"
        if not (self.every or (self.since and self.until)):
            return "has no period; give `from` and `until`, or `every: month`"
        times = []
        for text in filter(None, (self.since, self.until)):
            try:
                times.append(checked_instant(Calendar().instant(text)))
            except (ValueError, OverflowError):
                return f"has {text!r}, which is not a date; write one like 2026-07-01"
        if times[1:] and times[0] >= times[1]:
            return f"has `from` {self.since} not before `until` {self.until}; swap them"
        if not self.every and times[1] - times[0] > _MOST_DAYS * SECONDS_PER_DAY:
            return "lasts over ten years; shorten it, or add `every`"
        return None

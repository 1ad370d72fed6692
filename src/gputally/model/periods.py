"""Periods by name, such as last month, and the period before a window."""

import re
from calendar import monthrange
from datetime import date, timedelta
from typing import Literal

from gputally.model.calendar import Calendar
from gputally.model.window import Window

Span = Literal["day", "week", "month", "quarter", "year"]

_DAYS, _MONTHS = {"day": 1, "week": 7}, {"month": 1, "quarter": 3, "year": 12}
_A_NEW_YEARS_MONDAY = date(2001, 1, 1)
PRESETS = {"today": ("day", 0), "yesterday": ("day", -1)} | {
    f"{word}-{span}": (span, offset)
    for span in ("week", *_MONTHS)
    for word, offset in (("this", 0), ("last", -1))
}


def named_period(name: str, now: float, calendar: Calendar) -> Window:
    """One of PRESETS, a year, a month or a day. Raises ValueError for anything else."""
    if preset := PRESETS.get(name.lower().replace(" ", "-").replace("_", "-")):
        return period_around(now, preset[0], calendar, offset=preset[1])
    try:
        if not re.fullmatch(r"(19[7-9]\d|2\d{3})(-\d\d){0,2}", name):
            raise ValueError
        first = date.fromisoformat(f"{name}-01-01"[:10])
    except ValueError:
        raise ValueError(
            f"{name!r} is not a period; write one like 2026-11, or one of {', '.join(PRESETS)}"
        ) from None
    span = ("year", "month", "day")[name.count("-")]
    return period_around(calendar.midnight(first), span, calendar)


def period_around(
    instant: float, span: str, calendar: Calendar, anchor: date | None = None, offset: int = 0
) -> Window:
    """Periods are the calendar's, or else counted from `anchor`. `offset` -1 is the one before."""
    anchor, day = anchor or _A_NEW_YEARS_MONDAY, calendar.local(instant).date()
    if span in _DAYS:
        number = (day - anchor).days // _DAYS[span]
    else:
        number = _months_between(anchor, day) // _MONTHS[span]
        number -= _stepped(anchor, span, number) > day
    return Window(*(calendar.midnight(_stepped(anchor, span, number + offset + n)) for n in (0, 1)))


def period_before(window: Window, now: float, calendar: Calendar) -> Window:
    """As many months, days or seconds. For a window that is not over, only as far as it has got."""
    first, last = (calendar.local(at).date() for at in (window.start, window.end))
    if (calendar.midnight(first), calendar.midnight(last)) != (window.start, window.end):
        start = window.start - window.seconds
    elif first.day == last.day == 1:
        start = calendar.midnight(_stepped(first, "month", -_months_between(first, last)))
    else:
        start = calendar.midnight(first - (last - first))
    end = window.start if window.end <= now else min(window.start, start + now - window.start)
    return Window(max(0, start), end)


def _months_between(first: date, last: date) -> int:
    return (last.year - first.year) * 12 + last.month - first.month


def _stepped(day: date, span: str, steps: int) -> date:
    if span in _DAYS:
        return day + timedelta(steps * _DAYS[span])
    year, month = divmod(day.year * 12 + day.month - 1 + steps * _MONTHS[span], 12)
    return date(year, month + 1, min(day.day, monthrange(year, month + 1)[1]))

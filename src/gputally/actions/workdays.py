"""The days on which people may be mailed."""

import calendar
from datetime import date, timedelta
from pathlib import Path

from gputally.config.settings import Settings
from gputally.model.encoding import decode_text
from gputally.model.errors import UsageError

_US_FIXED = ((1, 1), (6, 19), (7, 4), (11, 11), (12, 25))
# Month, weekday, and which of them: 0 is the first and -1 the last.
_US_MOVING = (
    (1, calendar.MONDAY, 2),
    (2, calendar.MONDAY, 2),
    (5, calendar.MONDAY, -1),
    (9, calendar.MONDAY, 0),
    (10, calendar.MONDAY, 1),
    (11, calendar.THURSDAY, 3),
)


def is_workday(settings: Settings, day: date) -> bool:
    if settings.workday_method == "always":
        return True
    if settings.workday_method == "usa":
        holidays = _us_federal(day.year) | _us_federal(day.year + 1)
    elif settings.workday_method == "file" and settings.holidays_file:
        holidays = _listed(Path(settings.holidays_file).expanduser())
    else:
        raise UsageError("workday-method must be always, usa, or file with a holidays-file.")
    return day.weekday() < calendar.SATURDAY and day not in holidays


def _us_federal(year: int) -> set[date]:
    """As observed: one that falls on a weekend moves to the nearest weekday."""
    shift: dict[int, int] = {calendar.SATURDAY: -1, calendar.SUNDAY: 1}
    fixed = [date(year, month, day) for month, day in _US_FIXED]
    holidays = {day + timedelta(shift.get(day.weekday(), 0)) for day in fixed}
    for month, weekday, which in _US_MOVING:
        days = calendar.Calendar().itermonthdates(year, month)
        holidays.add([d for d in days if d.month == month and d.weekday() == weekday][which])
    return holidays


def _listed(file: Path) -> set[date]:
    try:
        lines = [
            line.partition("#")[0].strip() for line in decode_text(file.read_bytes()).split("\n")
        ]
        return {date.fromisoformat(line) for line in lines if line}
    except OSError as error:
        raise UsageError(f"holidays-file: cannot read {file}: {error.strerror}.") from None
    except ValueError as error:
        raise UsageError(f"{file}: {error}. Write one YYYY-MM-DD to a line.") from None

"""What saved input covers. A file does not say, so that is judged by its runs."""

from collections.abc import Sequence

from gputally.model.calendar import Calendar
from gputally.model.runs import Run
from gputally.model.window import Window


def span_of(runs: Sequence[Run]) -> Window | None:
    """From the first start to the last time that a run tells of. None if none has started."""
    starts = [run.started_at for run in runs if run.started_at]
    ends = (at for run in runs for at in (run.ended_at, run.known_until) if at)
    return Window(min(starts), max([*starts, *ends])) if starts else None


def saved_at(runs: Sequence[Run]) -> float | None:
    """Only a run that had not ended shows it."""
    is_known = any(run.known_until for run in runs)
    times = (run.known_until or run.ended_at or run.started_at or 0 for run in runs)
    return max(times) if is_known else None


def days_of(span: Window | None, calendar: Calendar) -> Window:
    """Accounting is asked by date, and a cluster may be quiet for the first or last hours."""
    if span is None:
        return Window(0, 0)
    first, last = (calendar.around(at, "day") for at in (span.start, max(span.start, span.end - 1)))
    return Window(first.start, last.end)


def span_text(span: Window | None, calendar: Calendar) -> str:
    if span is None:
        return "no run"
    return f"runs from {calendar.local(span.start):%F %R} to {calendar.local(span.end):%F %R}"

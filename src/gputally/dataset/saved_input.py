"""The time that a dataset's saved input covers."""

from collections.abc import Sequence
from contextlib import suppress

from gputally.dataset.base import Dataset
from gputally.model.errors import SourceError
from gputally.model.input_span import saved_at, span_of
from gputally.model.remarks import Remarks
from gputally.model.runs import Run
from gputally.model.scheduler import RunQuery, Scheduler
from gputally.model.window import Window


def every_saved_run(scheduler: Scheduler, remarks: Remarks) -> list[Run] | None:
    """None if they cannot be read. Why is told where the window's own runs are read."""
    with remarks.muted(), suppress(SourceError):
        return scheduler.history(RunQuery(window=None, detailed=False))
    return None


def input_spans(data: Dataset, in_window: Sequence[Run]) -> dict[str, Window | None]:
    """By scheduler. None is needed where a recording or the input itself sets the window."""
    if not data.offline or data.recorded_window or data.window is None:
        return {}
    spans = {}
    for scheduler in data.schedulers:
        if (runs := every_saved_run(scheduler, data.remarks)) is not None:
            own = (run for run in in_window if run.system == scheduler.system)
            spans[scheduler.system] = span_of([*runs, *own])
    return spans


def input_ends(runs: Sequence[Run], window: Window, now: float) -> float:
    """Saved input tells of nothing after it was made. A run that had not ended shows when that was.

    Without one, that is known only for a window that is not over yet.
    """
    span = span_of(runs)
    return saved_at(runs) or (now if window.end <= now else span.end if span else 0)


def extent_of(runs: Sequence[Run], window: Window | None, now: float) -> Window:
    """Of saved input: from its first run's start to the last time that it tells of."""
    runs = [run for run in runs if run.started_at]
    if not runs:
        raise SourceError(
            "The saved input holds no run that has started. Give --since and --until."
        )
    starts = [run.started_at or 0 for run in runs]
    ends = (
        run.ended_at or at + (run.elapsed_seconds or 0)
        for run, at in zip(runs, starts, strict=True)
    )
    return Window(min(starts), max(min(starts) + 1, min(window.end, now) if window else max(ends)))

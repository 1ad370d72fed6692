"""One workload's runs, measured over time. `job` and `rightsize` both judge it on these."""

from collections.abc import Sequence

import polars as pl

from gputally.dataset.base import Dataset
from gputally.model.allocations import allocation_of
from gputally.model.hostlist import natural_key
from gputally.model.runs import Phase, Run
from gputally.model.units import counted
from gputally.model.window import Window
from gputally.reports.workloads.figures import run_figures
from gputally.reports.workloads.timeline import timeline_table


class OneWorkload:
    def __init__(self, data: Dataset, every: Sequence[Run], *, in_detail: bool = True) -> None:
        """`every` are all its runs. Only a window that was asked for narrows them.

        Unless `in_detail`, the hosts' and the finer readings are not read.
        """
        self.window = window = data.window if data.window_given else None
        self.runs = runs = runs_in(data, every, window)
        allocations = [allocation_of(run, data.now, window) for run in runs]
        known = [allocation for allocation in allocations if allocation]
        span = Window(min(s.start for s in known), max(s.end for s in known)) if known else None
        facts = data.facts(
            window, runs, series_window=span, thorough=True, hosts=in_detail, finer=in_detail
        )
        self.span, self.facts, self.usages = span, facts, facts.usages
        has_held = pl.col("gpus").ne_missing(0), pl.col("phase") != Phase.WAITING.value
        held = facts.runs.filter(has_held)
        self.held = run_figures(held, facts.hours, window, data.now, averaged=False)
        gains = _card_gains(self.held, len(runs))
        self.timeline = timeline_table(allocations, self.usages, gains, span, data.collected)


def runs_in(data: Dataset, every: Sequence[Run], window: Window | None) -> list[Run]:
    """One whose times are not known may have been in the window, so it stays."""
    every = sorted(every, key=lambda run: (natural_key(run.id), run.started_at or 0))

    def is_inside(run: Run) -> bool:
        if window and run.phase is Phase.WAITING:
            return (run.submitted_at or 0) < window.end
        return bool(allocation_of(run, data.now, window) or not allocation_of(run, data.now))

    runs = list(filter(is_inside, every))
    if outside := len(every) - len(runs):
        data.remarks.note(
            f"{counted(outside, 'run')} outside the window {'is' if outside == 1 else 'are'} left "
            "out. Without a window, all are shown."
        )
    return runs


def _card_gains(held: pl.DataFrame, count: int) -> list[float]:
    """A shared card's use is split among those present, so a holder's part exceeds its share."""
    by_share = (pl.col("held_hours") - pl.col("unmeasured_hours")) * pl.col("util_pct") / 100
    shared = held.filter("whole_card", by_share > 0, pl.col("used_hours") > 0)
    gains = dict(shared.select("row", pl.col("used_hours") / by_share).iter_rows())
    return [gains.get(place, 1) for place in range(count)]

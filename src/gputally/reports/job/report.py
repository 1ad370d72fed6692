"""What did this job do with its GPUs?"""

import polars as pl

from gputally.dataset.base import Dataset
from gputally.model.allocations import allocation_of
from gputally.model.dating import handovers
from gputally.model.figures import figures_of
from gputally.model.hostlist import natural_key
from gputally.model.limits import BRIEF_RUNS
from gputally.model.report import Report
from gputally.model.runs import Phase, Run
from gputally.model.units import counted
from gputally.model.window import Window
from gputally.reports.job.hangs import hang_text, hangs_table
from gputally.reports.job.idle import idle_table, idle_text
from gputally.reports.job.notes import explain
from gputally.reports.job.outliers import outliers_table
from gputally.reports.job.summary import states_table
from gputally.reports.job.tables import RunTables, has_run, summed
from gputally.reports.job.timeline import is_partly_measured, timeline_table
from gputally.reports.workloads.efficiency import efficiency_table
from gputally.reports.workloads.figures import run_figures
from gputally.reports.workloads.hours import (
    explain_costs,
    hours_text,
)


def job_report(
    data: Dataset, run_id: str, *, with_advice: bool = True, every_run: bool = False
) -> Report:
    window = data.window if data.window_given else None
    runs = _runs_in(data, run_id, window)
    allocations = [allocation_of(run, data.now, window) for run in runs]
    known = [allocation for allocation in allocations if allocation]
    span = Window(min(s.start for s in known), max(s.end for s in known)) if known else None
    facts = data.facts(window, runs, series_window=span, thorough=True)
    usages = facts.usages
    figures = list(map(figures_of, runs, usages))
    held = facts.runs.filter(pl.col("gpus").ne_missing(0), pl.col("phase") != Phase.WAITING.value)
    held = run_figures(held, facts.hours, window, data.now, averaged=False)
    if span and any(handovers(run, span) for run in runs):
        data.remarks.note(
            "It had another owner or node group for part of this time. `workloads` and `ledger` "
            "give each its own hours."
        )
    for run, usage, own in zip(runs, usages, figures, strict=True):
        if has_run(run):
            explain(data, run, usage, own, several=len(runs) > 1)
    timeline = timeline_table(
        allocations, usages, _card_gains(held, len(runs)), span, data.collected
    )
    if is_partly_measured(timeline):
        data.remarks.note(
            "Where only some of its devices were measured, the timeline takes their mean for all."
        )
    listing = RunTables(data, runs, usages, figures, held, span)
    hangs = hangs_table(data, facts, runs)
    tables = [
        *listing.shortened(every_run=every_run),
        efficiency_table(data, summed(held)),
        timeline,
    ]
    idle = idle_table(data, runs, held, timeline)
    tables[1:1] = [idle, hangs]
    total, headline = tables[0].total, None
    if len(runs) > BRIEF_RUNS or (len(runs) > 1 and runs[0].kind == "array"):
        outliers = outliers_table(runs, usages, figures, every_run=every_run)
        tables[:0] = [states_table(runs, held), outliers]
    if with_advice and any(each.util_pct is not None for each in figures):
        from gputally.reports.rightsize.advice_text import advice_for_job  # Slow to import.

        tables.append(advice_for_job(data, runs))
    if total and total["held_hours"]:
        explain_costs(data, held)
        currency = data.prices.currency
        headline = "\n".join(
            filter(None, (idle_text(idle, currency), hang_text(hangs), hours_text(total, currency)))
        )
    if any(run.phase is Phase.WAITING for run in runs):
        from gputally.reports.job.waiting import explain_waiting

        tables, outlook = explain_waiting(data, runs, tables)
        headline = "\n".join(filter(None, (headline, outlook)))
    title = f"Job {run_id}"
    report = data.report("job", title, tables, window=window, headline=headline, main_table="job")
    report.ongoing_id = run_id if any(run.phase is not Phase.ENDED for run in runs) else None
    return report


def advice_report(data: Dataset, run_id: str) -> Report:
    from gputally.reports.rightsize.advice_text import advice_for_job

    window = data.window if data.window_given else None
    tables = [advice_for_job(data, _runs_in(data, run_id, window))]
    return data.report("job", f"Job {run_id}", tables, window=window)


def _runs_in(data: Dataset, run_id: str, window: Window | None) -> list[Run]:
    """One whose times are not known may have been in the window, so it stays."""
    every = sorted(data.find(run_id), key=lambda run: (natural_key(run.id), run.started_at or 0))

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

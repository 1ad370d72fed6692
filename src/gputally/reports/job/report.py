"""What did this job do with its GPUs?"""

from msgspec.structs import replace

from gputally.dataset.base import Dataset
from gputally.model.dating import handovers
from gputally.model.figures import figures_of
from gputally.model.limits import BRIEF_RUNS
from gputally.model.report import Report
from gputally.model.runs import Phase
from gputally.reports.job.hangs import hang_text, hangs_table
from gputally.reports.job.notes import explain
from gputally.reports.job.outliers import outliers_table
from gputally.reports.job.summary import states_table
from gputally.reports.job.tables import RunTables, has_run, summed
from gputally.reports.workloads.efficiency import efficiency_table
from gputally.reports.workloads.hours import (
    explain_costs,
    hours_text,
)
from gputally.reports.workloads.idle import idle_row_of, idle_table, idle_text
from gputally.reports.workloads.one import OneWorkload, runs_in
from gputally.reports.workloads.timeline import is_partly_measured


def job_report(
    data: Dataset, run_id: str, *, with_advice: bool = True, every_run: bool = False
) -> Report:
    one = OneWorkload(data, data.find(run_id))
    runs, usages, held, span, timeline = one.runs, one.usages, one.held, one.span, one.timeline
    figures = list(map(figures_of, runs, usages))
    if span and any(handovers(run, span) for run in runs):
        data.remarks.note(
            "It had another owner or node group for part of this time. `workloads` and `ledger` "
            "give each its own hours."
        )
    for run, usage, own in zip(runs, usages, figures, strict=True):
        if has_run(run):
            explain(data, run, usage, own, several=len(runs) > 1)
    if is_partly_measured(timeline):
        data.remarks.note(
            "Where only some of its devices were measured, the timeline takes their mean for all."
        )
    listing = RunTables(data, runs, usages, figures, held, span)
    hangs = hangs_table(data, one.facts, runs)
    tables = [
        *listing.shortened(every_run=every_run),
        efficiency_table(data, summed(held)),
        timeline,
    ]
    idle = idle_table(data, one)
    tables[1:1] = [idle, hangs]
    total, headline = tables[0].total, None
    if len(runs) > BRIEF_RUNS or (len(runs) > 1 and runs[0].kind == "array"):
        outliers = outliers_table(runs, usages, figures, every_run=every_run)
        tables[:0] = [states_table(runs, held), outliers]
    if with_advice and any(each.util_pct is not None for each in figures):
        from gputally.reports.rightsize.advice_text import advice_for_job  # Slow to import.

        advice = advice_for_job(data, runs, idle.rows[0] if idle.rows else None)
        tables.append(replace(advice, shown=not idle.rows))  # The headline has said it.
    if total and total["held_hours"]:
        explain_costs(data, held)
        currency = data.prices.currency
        headline = "\n".join(
            filter(
                None,
                (
                    *(idle_text(row, currency) for row in idle.rows),
                    hang_text(hangs),
                    hours_text(total, currency),
                ),
            )
        )
    if any(run.phase is Phase.WAITING for run in runs):
        from gputally.reports.job.waiting import explain_waiting

        tables, outlook = explain_waiting(data, runs, tables)
        headline = "\n".join(filter(None, (headline, outlook)))
    title = f"Job {run_id}"
    report = data.report(
        "job", title, tables, window=one.window, headline=headline, main_table="job"
    )
    report.ongoing_id = run_id if any(run.phase is not Phase.ENDED for run in runs) else None
    return report


def advice_report(data: Dataset, run_id: str) -> Report:
    from gputally.reports.rightsize.advice_text import advice_for_job

    window = data.window if data.window_given else None
    runs = runs_in(data, data.find(run_id), window)
    tables = [advice_for_job(data, runs, idle_row_of(data, runs))]
    return data.report("job", f"Job {run_id}", tables, window=window)

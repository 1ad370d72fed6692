"""The runs that rules judge, and where their figures come from."""

from collections.abc import Sequence
from functools import partial

import polars as pl

from gputally.dataset.base import Dataset
from gputally.dataset.run_rows import RunRows, unmeasured_rows
from gputally.model.idle import MIN_COVERAGE_TO_JUDGE_PCT
from gputally.model.run_table import run_table
from gputally.model.runs import Phase, Run
from gputally.model.scheduler import RunQuery
from gputally.model.units import counted
from gputally.model.usage import Usage
from gputally.model.window import Window
from gputally.reports.alerts.hangs import hang_frame
from gputally.rules.frame import IS_POD
from gputally.rules.history import History, RunsAt


def history_of(data: Dataset, runs: Sequence[Run]) -> History:
    return _history(data, unmeasured_rows(runs), clip_start=False, hosts=True)


def history_for(
    data: Dataset,
    query: RunQuery | None,
    pools: Sequence[str],
    *,
    clip_start: bool,
    hosts: bool,
    quiet: bool = False,
) -> History:
    """Of only the runs in `pools`, if any are named: a query may return more."""
    rows = data.run_rows(query) if query else unmeasured_rows([])
    if pools:
        in_pools = pl.format(",{},", "pool").str.contains_any([f",{pool}," for pool in pools])
        rows = rows.filtered(in_pools)
    if quiet and data.collected is None and data.telemetry:
        rows = rows._replace(table=_with_quiet_time(data, rows.table))
    if contradicted := rows.contradicted_summaries():
        data.remarks.note(
            f"The stored summaries of {counted(contradicted, 'job')} differ from the samples. The "
            "samples stand."
        )
    return _history(data, rows, clip_start=clip_start, hosts=hosts)


def _with_quiet_time(data: Dataset, table: pl.DataFrame) -> pl.DataFrame:
    """Accounting has a job's comment only once it has ended, if then. A store has the queue's."""
    running = (pl.col("phase") == Phase.HOLDING.value) & ~IS_POD
    if not table.select(running.any()).item():
        return table
    with data.remarks.muted():  # Rules need only the accounting.
        snapshots = data.snapshots(required=False)
    declared = [run for each in snapshots for run in each.runs or () if run.quiet]
    keys = ["id", "started_at", "owner"]
    told = run_table(declared).select(*keys, "quiet_seconds", "quiet_reason").unique(keys)
    return table.update(told, on=keys)


def _history(data: Dataset, rows: RunRows, *, clip_start: bool, hosts: bool) -> History:
    return History(
        rows.table,
        rows.runs_at,
        partial(usages, data, hosts=hosts),
        renamed_pools=data.settings.partition_renamings,
        window=data.window,
        clip=clip_start,
        has_samples=data.telemetry is not None,
        hangs=partial(hang_frame, data),
        pauses=partial(pauses, data),
    )


def pauses(data: Dataset, rows: pl.Series, runs_at: RunsAt, seconds: float) -> pl.DataFrame | None:
    """Over the window, or far enough back to find that many measured seconds."""
    from gputally.reports.inference.servers import servers_among  # Only one rule needs it.

    window = data.window or Window(0, data.now)
    end = min(window.end, data.now)
    start = max(0, min(window.start, end - 100 * seconds / MIN_COVERAGE_TO_JUDGE_PCT))
    servers = servers_among(data, Window(start, end), rows, runs_at)
    return servers.pauses if servers else None


def usages(
    data: Dataset,
    runs: Sequence[Run],
    last_seconds: float | None,
    *,
    samples: bool = False,
    hosts: bool = True,
) -> list[Usage]:
    window, read = data.window, partial(data.measure, samples=samples, hosts=hosts, finer=False)
    if last_seconds is not None:
        end = min(data.now, window.end) if window else data.now
        return read(runs, window=Window(end - last_seconds, end), hosts=False)
    pods = [run for run in runs if run.container]
    if not pods:
        return read(runs)
    # A pod may be older than the telemetry, so it is judged on the window alone.
    of_pods = iter(read(pods, window=window))
    of_jobs = iter(read([run for run in runs if not run.container]))
    return [next(of_pods if run.container else of_jobs) for run in runs]

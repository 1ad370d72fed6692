"""What does each workload ask for, and what does it use?"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import polars as pl

from gputally.dataset.base import Dataset
from gputally.dataset.facts import Facts
from gputally.model.amounts import total_of_known
from gputally.model.catalogue import names_match
from gputally.model.figures import devices_held
from gputally.model.report import Column, Kind, Report, Row, Table
from gputally.model.rows import FrameRows
from gputally.model.runs import Phase, Run
from gputally.model.units import SECONDS_PER_DAY, SECONDS_PER_HOUR, counted, duration_text
from gputally.model.window import Window
from gputally.model.workload_table import WORKLOAD_SCHEMA, runs_where
from gputally.reports.workloads.efficiency import activities_table, gains_table
from gputally.reports.workloads.figures import CARD, run_figures
from gputally.reports.workloads.handovers import has_changed, split_at_handovers
from gputally.reports.workloads.hours import explain_costs, hung_text, known_window, rough
from gputally.reports.workloads.tables import WELL_COVERED_PCT, is_partly_sized, workload_tables

if TYPE_CHECKING:
    from gputally.reports.workloads.request import WorkloadsRequest

BRIEF_ROWS = 40
WANTS_GPUS = pl.col("gpu_units").ne_missing(0) & pl.col("sharings").is_not_null()
RUN_COLUMNS = (
    *"cluster id container owner group name state pool cards missing".split(),
    *"util_pct coverage whole_card mem_peak_gib mem_whole_card".split(),
    *WORKLOAD_SCHEMA,
)
# Without a window, figures go back as far as this many device-hours of samples allow.
LOOK_BACK_BUDGET_HOURS = 20_000
_LOOK_BACKS = (SECONDS_PER_DAY, 6 * SECONDS_PER_HOUR, SECONDS_PER_HOUR)


def workloads_report(data: Dataset, request: "WorkloadsRequest") -> Report:
    current = _current_runs(data)
    of_window = current is None
    figures, waiting, window = _measured(data, request, current)
    workloads, containers = workload_tables(
        data, figures, per_container=request.containers, of_window=of_window
    )
    nothing = not (len(figures) or waiting)
    unseen = not current and (data.remarks.problems or (data.offline and not request.narrows))
    for each in (workloads, containers):
        _shorten(data, each)
        if nothing and unseen:  # Unseen is not none.
            each.total = dict.fromkeys(each.total or ())
    if of_window:
        explain_costs(data, figures)
    elif len(figures):
        data.remarks.note(_look_back_note(window, figures))
    if nothing and request.narrows and not unseen:
        data.remarks.note("No workload matches. Leave out the filters to see the names in use.")
    assert isinstance(workloads.rows, FrameRows)
    efficiency = [gains_table(data, workloads.rows), activities_table(workloads.rows)]
    return data.report(
        "workloads",
        "GPU workloads",
        [workloads, containers, waiting_table(waiting), *efficiency],
        headline=_headline(workloads, of_window=of_window)
        + hung_text(workloads.total or {}, data.prices.currency),
        window=window if of_window else None,
        main_table="containers" if request.containers else "workloads",
    )


def _measured(
    data: Dataset, request: "WorkloadsRequest", current: list[Run] | None
) -> tuple[pl.DataFrame, list[Run], Window | None]:
    """The chosen runs' figures, those that wait, and the window. The facts are large, and go."""
    chosen = _condition(request)
    if current is None:
        everything = data.facts(known_window(data), hosts=False, columns=RUN_COLUMNS)
        figures, facts, waiting = measured_in_window(data, everything, chosen, request.narrows)
        return figures, waiting, facts.window
    runs = runs_where(current, chosen)
    waiting = [run for run in runs if run.phase is Phase.WAITING]
    held = [run for run in runs if run.phase is not Phase.WAITING and (run.nodes or run.hours)]
    facts = data.facts(_look_back(data, held), held, hosts=False)
    table = facts.runs.filter(chosen)
    figures = run_figures(table, facts.hours, facts.window, data.now, averaged=False)
    explain_figures(data, figures, facts.runs_at)
    return figures, waiting, facts.window


def measured_in_window(
    data: Dataset, everything: Facts, chosen: pl.Expr, narrows: bool = True
) -> tuple[pl.DataFrame, Facts, list[Run]]:
    """The chosen runs' figures, the facts that their `row` is of, and those that wait."""
    waiting = runs_where(everything.waiting(), chosen)
    facts = everything.where(chosen | has_changed(everything.window)) if narrows else everything
    table, hours = split_at_handovers(data, facts)
    figures = run_figures(table.filter(chosen), hours, facts.window, data.now, averaged=True)
    explain_figures(data, figures, facts.runs_at)
    return figures, facts, waiting


def _condition(request: "WorkloadsRequest") -> pl.Expr:
    """Over the table of runs. Only runs that have or want GPUs pass."""

    def matching(models: pl.Series) -> pl.Series:
        fitting = [
            own
            for own in models.drop_nulls().unique()
            if any(names_match(name, each) for name in request.model for each in own.split(","))
        ]
        return models.is_in(fitting)

    tests = (
        (request.group, pl.col("group").is_in(request.group)),
        (request.owner, pl.col("owner").is_in(request.owner)),
        (request.pool, _has_any("pool", request.pool)),
        (request.sharing, _has_any("sharings", request.sharing)),
        (request.scheduled_by, pl.col("scheduler").is_in(request.scheduled_by)),
        (request.model, pl.col("models").map_batches(matching, pl.Boolean)),
    )
    return pl.all_horizontal(WANTS_GPUS, *(test for given, test in tests if given))


def _has_any(column: str, names: Sequence[str]) -> pl.Expr:
    return pl.format(",{},", column).str.contains_any([f",{name}," for name in names])


def _current_runs(data: Dataset) -> list[Run] | None:
    """None where a window's are meant. Saved accounting has no "now", so it is all shown."""
    if data.window_given:
        return None
    snapshots = data.snapshots()
    if data.offline and all(each.runs is None for each in snapshots):
        return None
    return [run for each in snapshots for run in each.runs or ()]


def _look_back(data: Dataset, runs: Sequence[Run]) -> Window | None:
    if reads_saved_telemetry(data):
        return data.window
    return look_back(runs, data.now, data.settings.days * SECONDS_PER_DAY)


def _look_back_note(window: Window | None, figures: pl.DataFrame) -> str:
    if window and (figures["started_at"] < window.start).any():
        return (
            f"Figures cover the last {duration_text(window.seconds)}, though some workloads "
            "are older. So do the hours and costs in JSON and CSV. --since chooses another window."
        )
    return "Figures, and the hours and costs in JSON and CSV, cover each run's time so far."


def look_back(runs: Sequence[Run], now: float, longest_seconds: float) -> Window:
    """As long as the runs have held their GPUs, unless that is too much to read for one look."""
    ages = [(devices_held(run) or 1, now - (run.started_at or now)) for run in runs]
    choices = [longest_seconds, *(each for each in _LOOK_BACKS if each < longest_seconds)]
    for seconds in choices:
        hours = sum(devices * min(age, seconds) for devices, age in ages) / SECONDS_PER_HOUR
        if hours <= LOOK_BACK_BUDGET_HOURS:
            break
    return Window(now - seconds, now)


def reads_saved_telemetry(data: Dataset) -> bool:
    """Saved samples are of any age, and few enough to take whole."""
    return bool(data.saved("telemetry"))


def explain_figures(
    data: Dataset, figures: pl.DataFrame, runs_at: Callable[[list[int]], list[Run]]
) -> None:
    """Of the rows of `run_figures`."""
    if (figures["figures_of"] == CARD).any():
        data.remarks.note(
            'Figures marked "card" are those of a shared card, for all its holders together: no '
            "exporter tells their use apart."
        )
    unsized = figures.filter(pl.col("gpus").is_null())
    if is_partly_sized(figures):
        data.remarks.note(
            f"GPUs, hours and costs leave out {counted(len(unsized), 'run')} of unknown size. "
            "`unsized_runs` counts each workload's."
        )
    elif unknown := unsized.n_unique(["cluster", "workload"]):
        data.remarks.note(f"The total leaves out {counted(unknown, 'workload')} of unknown size.")
    looping = figures.filter(pl.col("state").str.ends_with("CrashLoopBackOff"))
    if crashing := looping.n_unique(["cluster", "workload"]):
        data.remarks.note(
            f"A crash loop keeps the GPUs of {counted(crashing, 'workload')} from doing any work. "
            "`kubectl logs --previous POD` says why."
        )
    unmeasured = figures.select("row", "id", "missing", "remedy").filter(
        figures["seen_devices"].is_null() & figures["role"].ne_missing("init")
    )
    for row, which, missing, remedy in unmeasured.drop_nulls("missing").head(1).iter_rows():
        data.on_read(runs_at([row]), False)  # So that it is named only to those who may see it.
        count = f"{counted(len(unmeasured), 'run')}, such as " if len(unmeasured) > 1 else ""
        data.remarks.note(f"No GPU figures for {count}{which}: {missing}. {remedy or ''}".strip())


def _shorten(data: Dataset, table: Table) -> None:
    """A sorted table is never cut, since its first rows are not yet known."""
    if len(table.rows) > BRIEF_ROWS and not data.settings.sort:
        table.brief = table.rows[:BRIEF_ROWS]
        table.brief_caption = (
            f"{len(table.rows) - BRIEF_ROWS:,} smaller ones are not shown. "
            f"--table {table.name} or --sort lists all."
        )


def waiting_table(runs: Sequence[Run]) -> Table:
    by_workload: defaultdict[tuple[str | None, str], list[Run]] = defaultdict(list)
    for run in runs:
        by_workload[run.cluster, run.workload].append(run)
    rows = sorted(map(_waiting_row, by_workload.values()), key=lambda row: -(row["gpus"] or 0))
    with_ids = any(run.workload != f"{run.group}/{run.kind}/{run.name}" for run in runs)
    partly = any(row["gpus"] and row["unsized_runs"] for row in rows)
    table = Table(
        name="waiting",
        title="Waiting for GPUs",
        columns=[
            Column("cluster", shown=len({cluster for cluster, _ in by_workload}) > 1, spare=2),
            Column("id", shown=with_ids),
            Column("group", spare=6 if with_ids else 0),
            Column("kind", spare=7),
            Column("name"),
            Column("owner", shown=any(row["owner"] != row["group"] for row in rows), spare=3),
            Column("queue", optional=True, spare=4),
            Column("model", optional=True, spare=1),
            Column("gpus", Kind.COUNT),
            Column("unsized_runs", Kind.COUNT, "Unsized", shown=partly, trailing=True),
            Column("submitted_at", Kind.TIME, "Since", optional=True, spare=5),
            Column("reason", Kind.PROSE),
        ],
        rows=rows,
        total={"gpus": total_of_known(row["gpus"] for row in rows)} if rows else None,
    )
    return table.shortened(BRIEF_ROWS // 4)


def _waiting_row(runs: list[Run]) -> Row:
    first = runs[0]
    cards = [run.cards and run.cards * run.copies for run in runs]
    models = sorted({grant.model for run in runs for grant in run.grants if grant.model})
    return {
        "cluster": first.cluster,
        "id": first.workload,
        "group": first.group,
        "kind": first.kind,
        "name": first.name,
        "owner": first.owner,
        "queue": first.queue,
        "model": ",".join(models) or None,
        "gpus": total_of_known(cards),
        "unsized_runs": cards.count(None),
        "submitted_at": min(filter(None, (run.submitted_at for run in runs)), default=None),
        "reason": first.reason,
    }


def _headline(workloads: Table, *, of_window: bool) -> str:
    total, count = workloads.total or {}, counted(len(workloads.rows), "workload")
    if not workloads.rows:
        return f"No workload that could be seen {'held' if of_window else 'holds'} a GPU."
    amount = total["held_hours"] or total["gpu_hours"] if of_window else total["gpus"]
    if amount is None:
        return f"{count} with GPUs."
    if of_window:
        line = f"{count} held {counted(rough(amount), 'GPU-hour')}"
    else:
        line = f"{count} {'holds' if len(workloads.rows) == 1 else 'hold'} {counted(amount, 'GPU')}"
    if total["util_pct"] is None:
        return f"{line}."
    covered = total["coverage_pct"]
    doubt = (
        f" in the {covered:.0f}% of their time that was measured"
        if covered < WELL_COVERED_PCT
        else ""
    )
    return f"{line}, {total['util_pct']:.0f}% busy{doubt}."

"""What would the same work have waited, and cost, on another fleet?"""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from gputally.dataset.base import Dataset
from gputally.model.errors import SourceError
from gputally.model.report import Report, Row
from gputally.model.runs import Phase, Run
from gputally.model.units import counted, duration_text, some_of
from gputally.model.waits import gave_up, wait_span
from gputally.model.window import Window
from gputally.reports.waits.history import PERHAPS_HIDDEN, asks_for_gpus, read_runs
from gputally.reports.whatif import tables
from gputally.reports.whatif.changes import UNTYPED, FleetChange
from gputally.reports.whatif.clusters import Cluster, clusters_of
from gputally.reports.whatif.curve import curve_rows
from gputally.reports.whatif.jobs import handover_seconds, jobs_of, whole_pods
from gputally.reports.whatif.scenarios import Outcome, Work

FAR_APART_PCT = 15
_NEGLIGIBLE_SECONDS = 60
LEFT_OUT = (
    "The replay is first come, first served, with backfill where the scheduler has it. It leaves "
    "out fair share and other priorities, limits and quotas, reservations, preemption and outages, "
    "and the demand that more cards would attract."
)
_PERCENTILES = {"wait_p50_seconds": "median", "wait_p90_seconds": "90th percentile"}


def whatif_report(
    data: Dataset, change: FleetChange, *, stop_idle: bool, follow_advice: bool, curve: bool
) -> Report:
    runs, window = _read(data)
    clusters = clusters_of(data, runs, window)
    today = [node for each in clusters for node in each.nodes]
    fleet, of_fleet = change.applied(today)
    work, handovers = _work(data, clusters, window)
    outcomes = {"recorded": work.recorded(n for each in clusters for n in each.past_nodes)}
    outcomes["replayed"] = work.replayed(today)

    saved, of_work = _savings(data, runs, window, stop_idle, follow_advice)
    changed_work = _work(data, clusters, window, saved, handovers)[0] if saved else work
    if of_fleet or of_work:
        outcomes["changed"] = changed_work.replayed(fleet)
    apart = []
    if of_fleet and of_work:
        apart = [(of_fleet, work.replayed(fleet)), (of_work, changed_work.replayed(today))]

    said = {"recorded": "as it happened", "replayed": "on today's nodes"}
    said["changed"] = _with(of_fleet + of_work)
    rows = {
        name: each.row | {"scenario": name, "change": said[name]} for name, each in outcomes.items()
    }
    for note in _notes(outcomes, max(handovers)):
        data.remarks.note(note)
    if follow_advice and _is_worse(changed_work.replayed(today).row, rows["replayed"]):
        data.remarks.note(
            "The advice sends more jobs to some kind of GPU than it has room for. --curve shows "
            "which, and `gputally mig-plan` whether more slices would help."
        )
    currency = data.prices.currency
    points = list(curve_rows(changed_work, today, window, data.prices)) if curve else []
    listed = [
        tables.scenarios_table(list(rows.values()), currency),
        tables.apart_table([o.row | {"change": _with(words)} for words, o in apart], currency),
        tables.unplaced_table({name: each.unplaced for name, each in outcomes.items()}),
        tables.curve_table(points, currency),
    ]
    headline = " ".join(_headline(rows, currency, curve=curve))
    if PERHAPS_HIDDEN in data.remarks.notes:
        headline += " Only one person's jobs are seen; if others are hidden, none of this holds."
    return data.report("whatif", "What if", listed, window=window, headline=headline)


def _read(data: Dataset) -> tuple[list[Run], Window]:
    """The runs that started by the window's end, and the window."""
    window = data.known_part(data.window or Window(0, data.now))
    if window.start >= data.now:
        raise SourceError("The window lies in the future. Check --since and --until.")
    window = Window(window.start, min(window.end, data.now))
    started, unstarted, unsized = [], 0, 0
    for run in read_runs(data, window):
        if run.role == "init":
            continue
        if not run.started_at or run.started_at > window.end or gave_up(run):
            unstarted += run.copies if asks_for_gpus(run) and wait_span(run, data.now) else 0
        elif run.gpus is None:
            unsized += bool(run.grants)
        elif run.elapsed_seconds is None and run.phase is Phase.HOLDING:
            started.append(replace(run, elapsed_seconds=run.last_seen(window.end) - run.started_at))
        else:
            started.append(run)
    with_gpus = [run for run in started if run.gpus]
    if not with_gpus:
        raise SourceError(
            "No job is known to have held a GPU in this window, so there is nothing to replay. "
            "Widen it with --since, or give --from the output of sacct with AllocTRES."
            + (f" {PERHAPS_HIDDEN}" if PERHAPS_HIDDEN in data.remarks.notes else "")
        )
    for count, why in (
        (unstarted, "still waiting or given up, and so without a run time"),
        (unsized, "with an unknown number of GPUs"),
    ):
        if count:
            data.remarks.note(f"Not replayed: {counted(count, 'job')} {why}.")
    return started, window if window.start else _extent(data, with_gpus, window)


def _extent(data: Dataset, runs: Sequence[Run], window: Window) -> Window:
    """Of saved input: from its first arrival to its last end."""
    start = min(min(r.eligible_at or r.submitted_at or window.end, r.started_at or 0) for r in runs)
    last = max((run.started_at or 0) + (run.elapsed_seconds or 0) for run in runs)
    return Window(start, max(start + 1, window.end if data.window_given else min(last, window.end)))


def _work(
    data: Dataset,
    clusters: Sequence[Cluster],
    window: Window,
    changed: dict[object, Run] | None = None,
    handovers: Sequence[float] = (),
) -> tuple[Work, list[float]]:
    """With each cluster's time between jobs, which only the unchanged runs can tell."""
    work, found = Work(window, data.prices), list(handovers)
    for place, cluster in enumerate(clusters):
        runs = [changed.get(run.key, run) for run in cluster.runs] if changed else cluster.runs
        runs = whole_pods(runs) if runs and runs[0].is_pod else runs
        jobs = jobs_of(runs, cluster.nodes, window)
        found += [] if handovers else [handover_seconds(jobs)]
        work.add(jobs, cluster.nodes, found[place])
    return work, found


def _savings(
    data: Dataset, runs: Sequence[Run], window: Window, stop_idle: bool, follow_advice: bool
) -> tuple[dict[object, Run], list[str]]:
    """The runs that would have been different, by key, and the changes in words."""
    if not (stop_idle or follow_advice):
        return {}, []
    from gputally.reports.whatif.savings import following_advice, stopped_when_idle

    changed, said = {}, []
    if stop_idle:
        changed = stopped_when_idle(data, runs, window)
        said.append("idle jobs stopped")
    if follow_advice:
        changed |= following_advice(data, [changed.get(run.key, run) for run in runs])
        said.append("the advice followed")
    return changed, said


def _headline(rows: dict[str, Row], currency: str, *, curve: bool) -> Iterator[str]:
    recorded, replayed, changed = rows["recorded"], rows["replayed"], rows.get("changed")
    if changed and (lost := changed["unplaced_runs"] - replayed["unplaced_runs"]) > 0:
        yield (
            f"{counted(lost, 'job')} could never start, as no node of the changed fleet could take "
            f"{'it' if lost == 1 else 'them'}."
            + (" The waits are those of the others." if changed["runs"] else "")
        )
    if not replayed["runs"]:
        yield "No job's wait is known in this window."
    elif not changed:
        waits = (
            f"a {word} of {duration_text(replayed[key])}" for key, word in _PERCENTILES.items()
        )
        yield f"On today's nodes the replay gives waits with {' and '.join(waits)}."
        if not curve:
            yield "Try --add MODEL=CARDS, --remove MODEL=CARDS or --curve."
    elif changed["runs"]:
        median, p90 = (_from_to(replayed[key], changed[key]) for key in _PERCENTILES)
        said = f"{changed['change']}, the median wait {median} and the 90th percentile {p90}."
        yield said[0].upper() + said[1:]
    if changed and (late := changed["late_runs"] - replayed["late_runs"]) > 0:
        yield f"{counted(late, 'more job')} would still be waiting at the window's end."
    costs = replayed["capacity_cost"], changed and changed["capacity_cost"]
    if changed and None not in costs and abs(more := costs[1] - costs[0]) >= 0.5:
        which = "more" if more > 0 else "less"
        yield f"It costs {abs(more):,.0f} {currency} {which} over the window."
    if _far_apart(recorded, replayed):
        yield "The replay is far from the recorded waits, so take this as a rough guide."


def _with(changes: Sequence[str]) -> str:
    return "with " + " and ".join(filter(None, (", ".join(changes[:-1]), *changes[-1:])))


def _from_to(before: float, after: float) -> str:
    old, new = duration_text(before), duration_text(after)
    return f"stays at {old}" if old == new else f"goes from {old} to {new}"


def _is_worse(row: Row, today: Row) -> bool:
    return any((row[key] or 0) > (today[key] or 0) + _NEGLIGIBLE_SECONDS for key in _PERCENTILES)


def _far_apart(recorded: Row, replayed: Row) -> list[str]:
    return [
        f"the {word} is {duration_text(replayed[key])} against {duration_text(recorded[key])}"
        for key, word in _PERCENTILES.items()
        if replayed[key] is not None
        and abs(replayed[key] - recorded[key])
        > max(_NEGLIGIBLE_SECONDS, recorded[key] * FAR_APART_PCT / 100)
    ]


def _notes(outcomes: dict[str, Outcome], handover: float) -> Iterator[str]:
    recorded, replayed = outcomes["recorded"], outcomes["replayed"]
    if gaps := _far_apart(recorded.row, replayed.row):
        yield (
            f"The replayed and the recorded waits are far apart: {', and '.join(gaps)}. Something "
            "that the replay leaves out shapes this queue, so compare `changed` with `replayed`, "
            "and do not trust its waits as they stand."
        )
    if not recorded.row["runs"]:
        yield (
            "Only jobs that started in the window have a wait, and sacct must give Submit and "
            "Eligible for them."
        )
    if replayed.unplaced:
        yield (
            f"No node of today could take {counted(len(replayed.unplaced), 'job')} that ran. They "
            "are in `recorded` only."
        )
    if (changed := outcomes.get("changed")) and changed.displaced:
        yield (
            f"{counted(changed.displaced, 'job')} that ran when the window began would have found "
            "no room then. The percentiles leave those waits out."
        )
    yield LEFT_OUT
    if handover:
        yield f"GPUs are taken to lie idle for {handover:g}s between jobs, as they usually did."
    capacities = [each.capacity for each in outcomes.values()]
    if any(each.indicative for each in capacities):
        yield "Costs rest on public clouds' list prices, and are indicative. Set your own `prices`."
    if unpriced := sorted({name or UNTYPED for each in capacities for name in each.unpriced}):
        yield f"Costs leave out {some_of(unpriced)}, which has no price. Give it one in `prices`."

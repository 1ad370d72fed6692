"""A workload that has long held its GPUs without using them: how to end that, and the saving."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile

import polars as pl

from gputally.dataset.base import Dataset
from gputally.model.actions import MEANS_OF, Means
from gputally.model.figures import figures_of
from gputally.model.idle import FULL_COVERAGE_PCT
from gputally.model.purpose import Purpose, purpose_of
from gputally.model.report import Column, Kind, Row, Table
from gputally.model.runs import Phase, Run
from gputally.model.units import SECONDS_PER_DAY, SECONDS_PER_HOUR, counted, duration_text
from gputally.model.window import Window
from gputally.reports.workloads.hours import rough
from gputally.reports.workloads.one import OneWorkload
from gputally.sources.schedulers import SYSTEMS

_IDLE_CARDS = 0.01  # All its GPUs together do at most this much of one card's work.
# The most utilisation over so many seconds. The hour is cheap, and rules out most workloads.
_QUIET = ((SECONDS_PER_HOUR, 5), (SECONDS_PER_DAY, 100 * _IDLE_CARDS))
_FRESH_SECONDS = 900
_HOURS_PER_DAY = 24


def idle_row(data: Dataset, one: OneWorkload) -> Row | None:
    """If it holds GPUs now and they have been measured idle for a day or more."""
    holding = [run for run in one.runs if run.phase is Phase.HOLDING]
    line = next((row for row in one.timeline.rows if row["resource"] == "GPU"), None)
    if holding and line and line["until"] >= data.now - _FRESH_SECONDS:
        # A server that answers a request now and then is not to be switched off.
        serves = any(purpose_of(run) is Purpose.SERVING for run in holding)
        seconds = _idle_seconds(line, 0 if serves else _IDLE_CARDS)
        if seconds >= SECONDS_PER_DAY and all(run.cards for run in holding):
            name = _id_to_stop(data, one.runs, holding)
            return _row(data, name, holding, one.held, seconds) if name else None
    return None


def idle_row_of(data: Dataset, runs: Sequence[Run]) -> Row | None:
    """For a report that has not measured the workload over time."""
    if not (data.telemetry and any(run.phase is Phase.HOLDING for run in runs)):
        return None
    with data.remarks.muted():  # That measuring is for `job` to explain.
        return idle_row(data, OneWorkload(data, runs, in_detail=False))


def _id_to_stop(data: Dataset, runs: Sequence[Run], holding: Sequence[Run]) -> str | None:
    """One idle task must not stop its whole array, nor one idle pod its Deployment."""
    run, known = holding[0], {(each.cluster, each.id) for each in runs}
    whole = runs if run.id == run.workload else data.find(run.workload)
    if all((each.cluster, each.id) in known for each in whole if each.phase is not Phase.ENDED):
        return run.workload
    return run.id if len(holding) == 1 and not run.is_pod else None


def may_be_idle(
    data: Dataset, holding: Sequence[Run], window: Window | None
) -> list[tuple[str | None, str]]:
    """The cluster and id of each workload whose last day was quiet, the largest first."""
    if window and window.end < data.now - _FRESH_SECONDS:
        return []
    for seconds, most_pct in _QUIET:
        past = Window(data.now - seconds, data.now)
        usages = data.measure(holding, window=past, hosts=False, finer=False) if holding else []
        busy = {
            (run.cluster, run.workload)
            for run, usage in zip(holding, usages, strict=True)
            if (pct := figures_of(run, usage).util_pct) is None or pct > most_pct
        }
        holding = [run for run in holding if (run.cluster, run.workload) not in busy]
    cards = defaultdict[tuple[str | None, str], float](float)
    for run in holding:
        cards[run.cluster, run.workload] += run.cards or 0
    return sorted(cards, key=lambda key: -cards[key])


def idle_table(data: Dataset, one: OneWorkload) -> Table:
    rows = [row] if (row := idle_row(data, one)) else []
    columns = [
        Column("action"),
        Column("idle_seconds", Kind.SECONDS),
        Column("saved_hours_per_day", Kind.DECIMAL, "GPU-hours saved a day"),
        Column("saved_cost_per_day", Kind.DECIMAL, f"{data.prices.currency} saved a day"),
        Column("command", Kind.CODE, ""),
    ]
    return Table(name="idle", title="Idle now", columns=columns, rows=rows)


def idle_text(row: Row, currency: str) -> str:
    cost = row["saved_cost_per_day"]
    return (
        f"{row['action'].capitalize()}: its GPUs have done nothing for "
        f"{duration_text(row['idle_seconds'])}. That saves "
        f"{counted(rough(row['saved_hours_per_day']), 'GPU-hour')}"
        + (f" ({cost:,.2f} {currency}) a day." if cost else " a day.")
    )


def _idle_seconds(line: Row, most_cards: float) -> float:
    """Back from the timeline's end. Its last step must be measured, and nearly all the rest."""
    steps = zip(
        line["used_series"], line["allocated_series"], line["measured_pct_series"], strict=True
    )
    quiet = takewhile(
        lambda step: step[1] and (step[0] or 0) <= most_cards * min(1, step[1]),
        reversed(list(steps)),
    )
    measured = [pct for _, _, pct in quiet]
    while measured and measured[-1] < FULL_COVERAGE_PCT:  # It may have worked until readings began.
        measured.pop()
    if not measured or min(measured[0], sum(measured) / len(measured)) < FULL_COVERAGE_PCT:
        return 0
    steps_sure = len(measured) - 1  # The oldest may be idle, or measured, only in part.
    return float(steps_sure * (line["until"] - line["from"]) / len(line["used_series"]))


def _row(
    data: Dataset, name: str, holding: Sequence[Run], held: pl.DataFrame, seconds: float
) -> Row:
    run, hours = holding[0], _HOURS_PER_DAY * sum(each.cards or 0 for each in holding)
    own = held.filter(pl.col("phase") == Phase.HOLDING.value)
    priced = own["held_hours"].sum() and not own["cost"].has_nulls()
    workload = {
        "id": name,
        "group": run.group or "",
        "kind": run.kind,
        "name": run.name or "",
    }
    return {
        "action": "scale it to 0" if MEANS_OF.get(run.kind) is Means.SCALE_TO_ZERO else "stop it",
        "idle_seconds": seconds,
        "saved_hours_per_day": hours,
        "saved_cost_per_day": hours * float(own["cost"].sum()) / float(own["held_hours"].sum())
        if priced
        else None,
        "command": shlex.join(
            SYSTEMS[run.system].how_to_release(
                data.cluster_to_name(run.system, run.cluster), workload
            )
        ),
    }

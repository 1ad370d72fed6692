"""A workload that has sat idle for days is to be stopped, as `job` says, and not resized."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from math import inf

import polars as pl
from msgspec.structs import replace

from gputally.dataset.base import Dataset
from gputally.model.errors import UnknownWorkload
from gputally.model.report import Row
from gputally.model.runs import Phase, Run
from gputally.model.units import SECONDS_PER_DAY, counted
from gputally.model.window import Window
from gputally.pipeline.advice_table import family_of
from gputally.reports.rightsize.advisor import Advice, Advisor
from gputally.reports.rightsize.choice import Recommendation
from gputally.reports.rightsize.scaling import ServerAdvice
from gputally.reports.workloads.idle import idle_row_of, idle_text, may_be_idle

_MOST_LOOKED_AT = 10  # Each takes nearly as long as `job` does.
_NEARLY_A_DAY_SECONDS = 0.9 * SECONDS_PER_DAY  # A new pod may take a while to start.

Idle = list[tuple[Run, Row]]  # A run that an idle workload holds, and its row in `job`.


def idle_one(data: Dataset, runs: Sequence[Run]) -> Idle:
    return as_idle(runs, idle_row_of(data, runs))


def as_idle(runs: Sequence[Run], row: Row | None) -> Idle:
    return [(next(run for run in runs if run.phase is Phase.HOLDING), row)] if row else []


def idle_among(advisor: Advisor, wanted: pl.Expr) -> Idle:
    data, source = advisor.data, advisor.everybodys
    if not data.telemetry:
        return []
    began = pl.col("started_at")
    today = (began + pl.col("seconds") - began.clip(data.now - SECONDS_PER_DAY)).clip(0)
    is_old = today.sum().over("cluster", "workload") >= _NEARLY_A_DAY_SECONDS
    rows = source.table.filter(wanted, is_old, ~pl.col("ended"), ~pl.col("waiting"))
    return _idle_workloads(data, source.runs_at(rows["row"].to_list()), advisor.window)


def idle_of(data: Dataset, runs: Sequence[Run]) -> Idle:
    """Of the workloads that these runs are part of. A young pod may have had predecessors."""
    old = data.now - _NEARLY_A_DAY_SECONDS
    holding = (run for run in runs if run.phase is Phase.HOLDING and run.cards)
    candidates = [run for run in holding if run.is_pod or (run.started_at or inf) <= old]
    with data.remarks.muted():  # Its notes are for `rightsize` to give.
        return _idle_workloads(data, candidates, data.window) if data.telemetry else []


def _idle_workloads(data: Dataset, holding: Sequence[Run], window: Window | None) -> Idle:
    with data.remarks.muted():
        quiet = may_be_idle(data, holding, window)
    if len(quiet) > _MOST_LOOKED_AT:
        data.remarks.note(
            f"Of {counted(len(quiet), 'workload')} that are quiet now, only the {_MOST_LOOKED_AT} "
            "largest were checked for days of idleness. Narrow it with --owner or --group."
        )
    idle = []
    for cluster, workload in quiet[:_MOST_LOOKED_AT]:
        with suppress(UnknownWorkload):  # It may have been deleted since it was listed.
            idle += idle_one(data, [run for run in data.find(workload) if run.cluster == cluster])
    return idle


def with_stops(advices: Sequence[Advice], idle: Idle, advisor: Advisor) -> list[Advice]:
    """Each idle workload's advice gives way to one that stops it."""
    stops = list(_stops(advices, idle, advisor))
    stopped = {(each.need.cluster, each.need.id) for each in stops}
    return [*stops, *(each for each in advices if (each.need.cluster, each.need.id) not in stopped)]


def _stops(advices: Sequence[Advice], idle: Idle, advisor: Advisor) -> Iterator[Advice]:
    for run, row in idle:
        key = run.cluster, family_of(run)
        own = [each for each in advices if (each.need.cluster, each.need.family) == key]
        # A model server's own advice to go down to none also knows of its autoscaler.
        scalings = [each.server.scaling for each in own if each.server and each.server.scaling]
        if not own or any(not each.replicas for each in scalings):
            continue
        latest = max(own, key=lambda each: (each.need.id == run.workload, each.need.asked_at or 0))
        seconds = min(row["idle_seconds"], advisor.window.seconds if advisor.window else inf)
        days, cost = seconds / SECONDS_PER_DAY, row["saved_cost_per_day"]
        stop = ServerAdvice(
            said=idle_text(row, advisor.data.prices.currency),
            action=row["action"],
            saved_gpu_hours=days * row["saved_hours_per_day"],
            saved_cost=cost and days * cost,
        )
        yield Advice(
            need=replace(latest.need, id=run.workload),
            choice=Recommendation(cards=0),
            current=latest.current,
            target="no GPU",
            actions=(stop.action,),
            change=row["command"],
            server=stop,
        )

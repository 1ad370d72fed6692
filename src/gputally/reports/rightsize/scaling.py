"""Advice for a model server: how many replicas, and when."""

from collections.abc import Sequence

import polars as pl
from msgspec import Struct

from gputally.model.autoscalers import Autoscaler, Scaling, Schedule
from gputally.model.report import Row
from gputally.model.units import SECONDS_PER_DAY, SECONDS_PER_HOUR, counted
from gputally.reports.inference import sizing

_DAYS_FOR_A_SCHEDULE, _BUSY_DAYS_FOR_A_SCHEDULE = 3, 2
_LEAST_QUIET_HOURS = 6
_RESIZES_OF_AN_AUTOSCALER = 4  # People seldom change a count this often within a window.

_replicas, _needed = pl.col("replicas"), pl.col("needed")


class ServerAdvice(Struct, kw_only=True):
    said: str  # What to do, or why nothing, and what that rests on.
    scaling: Scaling | None = None
    current: str = ""
    target: str = ""
    action: str = ""
    why_kept: str | None = None  # Why its GPUs stay as they are.
    caveat: str | None = None
    saved_gpu_hours: float = 0
    saved_cost: float | None = None


def advise_server(
    server: Row,
    hours: pl.DataFrame,
    scaler: Autoscaler | None,
    min_saving_pct: float,
    *,
    knows_scalers: bool,
) -> ServerAdvice:
    """`server` is a row of Servers.table with its costs, and `hours` are its own."""
    basis = sizing.basis(server)
    if server["status"] == sizing.UNUSED:
        recent = pl.col("start") > pl.col("start").filter("is_active").max().fill_null(-1)
        hours = hours.filter(recent)
        advice, after = _to_zero(server, scaler)
    elif server["replicas_needed"] is None:
        return ServerAdvice(said=basis)
    elif hours["role"].n_unique() > 1:
        both = f"Its prefill and decode sides need {server['replicas_needed']} replicas together"
        return ServerAdvice(said=f"{both}, and have {server['replicas']}. {basis}")
    elif scaler:
        advice, after = _bounds(server, hours, scaler)
    else:
        advice, after = _count(server, hours, min_saving_pct)
    # Hours that already had the new count, or went beyond it, would have been as they were.
    fewer = _replicas - after
    fewer = fewer.clip(upper_bound=0) if server["status"] == sizing.SATURATED else fewer.clip(0)
    seconds = hours.select((fewer * pl.col("held_seconds")).sum()).item()
    share = seconds / (server["replica_seconds"] or 1)
    advice.saved_gpu_hours = share * (server["held_hours"] or 0)
    advice.saved_cost = server["cost"] and share * server["cost"]
    resizes = hours.sort("start").select((_replicas.diff() != 0).sum()).item()
    caveats = {
        "That is less than a day, so check that it includes the busiest time.": (
            server["status"] == sizing.OVERSIZED
            and server["judged_seconds"] < 0.95 * SECONDS_PER_DAY
        ),
        "Some of its pods export nothing: if a replica spans several, add whole replicas.": (
            server["status"] == sizing.SATURATED and not hours["is_covered"].any()
        ),
        "Its replicas come and go, so make the change in whatever scales it.": (
            not scaler and resizes >= _RESIZES_OF_AN_AUTOSCALER
        ),
        "Autoscalers were not read: if it has one, make the change there.": (
            not scaler and not knows_scalers
        ),
    }
    if advice.scaling:
        advice.caveat = " ".join(text for text, holds in caveats.items() if holds) or None
    advice.said = " ".join(filter(None, (advice.said, basis, advice.caveat)))
    return advice


def _to_zero(server: Row, scaler: Autoscaler | None) -> tuple[ServerAdvice, pl.Expr]:
    """Each of these gives the advice, and the replicas that each hour would then have had."""
    workload, least = server["id"], 0
    scaling, said = Scaling(workload=workload, replicas=0), "Scale it to zero, or delete it."
    if scaler and (scaler.reaches_zero or (scaler.least or 1) > 1):
        least = 0 if scaler.reaches_zero else 1
        scaling = Scaling(workload=workload, autoscaler=scaler, least=least)
        said = f"Let its {scaler.kind} go down to {least}, or delete it."
    elif scaler:
        said += f" Its {scaler.kind} rests while it has no replica."
    advice = ServerAdvice(
        said=said,
        scaling=scaling,
        current=counted(server["replicas"], "replica"),
        target=counted(least, "replica"),
        action="autoscaler" if least else "scale to zero",
    )
    return advice, pl.lit(least)


def _count(server: Row, hours: pl.DataFrame, min_saving_pct: float) -> tuple[ServerAdvice, pl.Expr]:
    now, needed, workload = int(server["replicas"]), int(server["replicas_needed"]), server["id"]
    if needed > now and server["status"] != sizing.SATURATED:
        return ServerAdvice(said=f"It needs {needed} replicas when busy, and had them."), _replicas
    advice = ServerAdvice(
        said="", current=counted(now, "replica"), target=counted(needed, "replica")
    )
    quiet = None
    if needed <= now and server["judged_seconds"] >= 0.95 * _DAYS_FOR_A_SCHEDULE * SECONDS_PER_DAY:
        most = hours.group_by(hour=_hour_of_day()).agg(_needed.max().clip((now + 1) // 2))
        by_hour: dict[int, float] = dict(most.drop_nulls().iter_rows())
        least_saving = 24 * now * min_saving_pct / 100
        quiet = _schedule([by_hour.get(hour, needed) for hour in range(24)], needed, least_saving)
    if quiet and _busy_days(hours, quiet.replicas) < _BUSY_DAYS_FOR_A_SCHEDULE:
        quiet = None  # One burst is no daily cycle: the next may come at any hour.
    if quiet:
        times = f"from {quiet.from_hour:02}:00 to {quiet.until_hour:02}:00 UTC"
        advice.target += f"; {quiet.replicas} {times}"
        advice.said = f"Run {counted(needed, 'replica')}, and {quiet.replicas} {times}."
        advice.scaling = Scaling(workload=workload, replicas=needed, schedule=quiet)
        advice.action, length = "schedule", (quiet.until_hour - quiet.from_hour) % 24
        is_quiet = (_hour_of_day() - quiet.from_hour) % 24 < length
        return advice, pl.when(is_quiet).then(quiet.replicas).otherwise(needed)
    if needed == now:
        advice.said = f"Keep its {advice.current}."
        return advice, _replicas
    advice.said = f"Run {advice.target} in place of {now}."
    advice.scaling = Scaling(workload=workload, replicas=needed)
    advice.action = "more replicas" if needed > now else "fewer replicas"
    return advice, pl.lit(needed)


def _busy_days(hours: pl.DataFrame, quiet_replicas: int) -> int:
    """On how many days, at the most, the same hour needed more than the quiet count."""
    busy = hours.filter(_needed > quiet_replicas).group_by(_hour_of_day()).len()
    return max(busy["len"], default=0)


def _hour_of_day() -> pl.Expr:
    return (pl.col("start") % SECONDS_PER_DAY // SECONDS_PER_HOUR).cast(pl.Int64)


def _schedule(needs: Sequence[float], busy: int, least_saving: float) -> Schedule | None:
    """The daily stretch that saves most replica-hours, given the most that each hour needed.

    It leaves an hour at each end, for loading the model and for summer time.
    """
    best, found = least_saving, None
    for first in range(24):
        for length in range(_LEAST_QUIET_HOURS, 22):
            count = int(max(needs[hour % 24] for hour in range(first - 1, first + length + 1)))
            if count < busy and (saving := (busy - count) * length) > best:
                best, found = saving, Schedule(first, (first + length) % 24, count)
    return found


def _bounds(server: Row, hours: pl.DataFrame, scaler: Autoscaler) -> tuple[ServerAdvice, pl.Expr]:
    """The autoscaler goes on choosing the count. Only the bound that it runs into is moved."""
    lowest, highest = hours.select(_replicas.min(), highest=_replicas.max()).row(0)
    floor, needed = scaler.least or int(lowest), server["replicas_needed"]
    advice = ServerAdvice(
        said=f"Keep the bounds of its {scaler.kind}.",
        current=f"{floor} to {scaler.most or int(highest)} replicas",
    )
    least = most = None
    after = _replicas
    if server["status"] == sizing.SATURATED:
        if scaler.most and highest < scaler.most:
            advice.said = (
                f"It needs {needed} replicas, and its {scaler.kind} stopped at {highest:g} of "
                f"{scaler.most}. Have that follow the queue or the cache, and not utilisation."
            )
        elif needed > (scaler.most or highest):
            most, after = (
                needed,
                pl.when("is_saturated").then(_needed.clip(_replicas, needed)).otherwise(_replicas),
            )
    else:
        at_floor = hours.select(_needed.filter(_replicas <= floor).max()).item()
        if (count := min(needed, int(at_floor or floor))) < floor:
            least, after = count, pl.when(_replicas <= floor).then(count).otherwise(_replicas)
        # It holds more than the busiest hour needed, so what it follows is not the load.
        if server["status"] == sizing.OVERSIZED and server["replicas"] > floor:
            most, after = needed, after.clip(upper_bound=needed)
    if least or most:
        advice.scaling = Scaling(workload=server["id"], autoscaler=scaler, least=least, most=most)
        advice.target = f"{least or floor} to {most or scaler.most or int(highest)} replicas"
        advice.said = f"Let its {scaler.kind} {scaler.name} run {advice.target}."
        advice.action = "autoscaler"
    return advice, after

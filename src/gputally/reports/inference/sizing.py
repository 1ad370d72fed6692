"""How many replicas a server needs, from its cache, its batch and its queue. Never utilisation."""

import polars as pl

from gputally.model.idle import MIN_COVERAGE_TO_JUDGE_PCT
from gputally.model.report import Row
from gputally.model.units import SECONDS_PER_DAY, counted, duration_text

SATURATED, OVERSIZED, UNUSED, FITTING = "saturated", "oversized", "no requests", "ok"
UNUSED_SECONDS = 2 * SECONDS_PER_DAY  # Without a request for this long, a server counts as unused.
LEAST_MEASURED_SECONDS = 600
# Beyond either, llm-d's autoscaler adds a replica.
FULL_CACHE_PCT, LONG_QUEUE = 70, 2
BUSY_QUANTILE = 0.98  # More than three hours of a week must ask for a further replica.
# Measured on vLLM and SGLang, throughput levels off at batches from about this size, long before
# the cache is full. Where the batch is not known, this much of the cache stands for it.
_LARGE_BATCH, _LARGE_BATCH_CACHE_PCT = 48, 20
_SMALL_BATCH = 4  # llama.cpp's default. No engine takes fewer, unless a queue shows it.
_SHORT_QUEUE, _ANY_QUEUE = 1, 0.1

_cache, _running, _waiting = map(pl.col, ("cache_pct_peak", "running_peak", "waiting_peak"))
_replicas = pl.col("replicas")
_PART = ("server", "role")


def with_needs(hours: pl.DataFrame) -> pl.DataFrame:
    """Each hour with `is_saturated`, its `load` in replicas, and the whole replicas `needed`.

    A replica with more requests takes longer over each, so its gauges are taken to grow with the
    square of its load. `load` is the count at which the first of them would reach its limit.
    """
    never_queued = pl.col("longest_queue").max().over(_PART) < _ANY_QUEUE
    seen = pl.col("most_running").max().over(_PART)
    least = pl.when(never_queued).then(_SMALL_BATCH).otherwise(1)
    # Without a cache gauge nothing says what would fit, but for the largest batch that was seen.
    batch = pl.when(_cache.is_null()).then(pl.max_horizontal(seen, least).clip(1, _LARGE_BATCH))
    cache_limit = pl.when(_running.is_null()).then(_LARGE_BATCH_CACHE_PCT).otherwise(FULL_CACHE_PCT)
    fullness = pl.max_horizontal(
        _cache / cache_limit,
        _running / batch.otherwise(_LARGE_BATCH),
        pl.col("longest_queue") / _SHORT_QUEUE,
        # A router that follows prefixes or sessions can fill one replica alone.
        pl.col("fullest_cache_pct") / FULL_CACHE_PCT,
    )
    queued = pl.when(_waiting > LONG_QUEUE).then(1 + _waiting / _running.fill_null(0).clip(1))
    demand = pl.max_horizontal(_cache / FULL_CACHE_PCT, queued).round(6)
    is_saturated = (demand > 1).fill_null(False)
    can_tell = pl.col("is_covered") & (_cache.is_not_null() | _running.is_not_null())
    share = (
        pl.when(is_saturated)
        .then(demand.clip(1, 2))
        .when(can_tell)
        .then(fullness.sqrt().clip(0, 1))
    )
    return hours.with_columns(
        is_saturated=is_saturated, load=(_replicas * share).round(6)
    ).with_columns(needed=pl.col("load").clip(_replicas / 2).ceil())


def sized(hours: pl.DataFrame, replicas: pl.DataFrame) -> pl.DataFrame:
    """By server. `replicas` has today's count for each server and role."""
    needed, held = pl.col("needed"), pl.col("held_seconds")
    # Once today's count has served for a day, it is no guess, however many there were before.
    resized_at = pl.col("start").filter(_replicas != pl.col("today")).max()
    is_settled = pl.col("start").max() - resized_at >= SECONDS_PER_DAY
    hours = hours.join(replicas.rename({"replicas": "today"}), on=_PART, how="left")
    parts = hours.group_by(_PART).agg(
        busy=pl.when(is_settled)
        .then(pl.col("load").ceil().quantile(BUSY_QUANTILE, "higher"))
        .otherwise(needed.quantile(BUSY_QUANTILE, "higher")),
        most=needed.max(),
        saturated_share=pl.col("is_saturated").mean(),
        judged_seconds=pl.col("measured_seconds").filter(needed.is_not_null()).sum(),
        judged_pct=100 * held.filter(needed.is_not_null()).sum() / held.sum(),
    )
    # One busy hour is no reason for more replicas, but is reason enough to keep them.
    count = pl.max_horizontal("busy", pl.min_horizontal(_replicas, "most"), (_replicas / 2).ceil())
    is_short = (count > _replicas) & (pl.col("saturated_share") > 1 - BUSY_QUANTILE)
    is_long = pl.col("judged_seconds") >= LEAST_MEASURED_SECONDS
    is_known = (is_long & (is_short | (pl.col("judged_pct") >= MIN_COVERAGE_TO_JUDGE_PCT))) | (
        (pl.col("most") == 1)
        & (_replicas == 1)
        & (pl.col("judged_pct") >= MIN_COVERAGE_TO_JUDGE_PCT)
    )
    parts = replicas.join(parts, on=_PART, how="left").with_columns(
        needed=pl.when(is_known).then(count), is_short=is_known & is_short
    )
    return parts.group_by("server").agg(
        _replicas.sum().cast(pl.Int64),
        pl.col("is_short").any(),
        pl.col("judged_seconds").min(),
        replicas_needed=pl.when(needed.null_count() == 0).then(needed.sum().cast(pl.Int64)),
    )


def status() -> pl.Expr:
    needed = pl.col("replicas_needed")
    return (
        pl.when(pl.col("idle_seconds") >= UNUSED_SECONDS)
        .then(pl.lit(UNUSED))
        .when("is_short")
        .then(pl.lit(SATURATED))
        .when(needed < _replicas)
        .then(pl.lit(OVERSIZED))
        .when(needed.is_not_null())
        .then(pl.lit(FITTING))
    )


def basis(server: Row) -> str:
    """What `replicas_needed` rests on, or why it is not known."""
    if server["status"] == UNUSED:
        return f"No request in the last {duration_text(server['idle_seconds'])} measured."
    cache, running, waiting = (server[f"{n}_peak"] for n in ("cache_pct", "running", "waiting"))
    if server["replicas_needed"] is None:
        if cache is None and running is None:
            return "It has no gauge of its cache or of its running requests."
        return "Too little of its time, or too few of its replicas, were measured."
    figures = [
        "no cache gauge" if cache is None else f"{cache:.0f}% of its cache in use",
        *([] if running is None else [f"{counted(round(running, 1), 'request')} running"]),
        *([] if waiting is None else [f"{round(waiting, 1):g} waiting"]),
    ]
    said = (
        f"At the busiest in {duration_text(server['judged_seconds'])} measured, a replica had "
        f"{', '.join(figures)}."
    )
    if cache is not None and cache <= FULL_CACHE_PCT < (fullest := server["fullest_cache_pct"]):
        said += f" That is a mean: one had {fullest:.0f}% of its cache in use."
    if server["status"] == FITTING and server["replicas_needed"] > server["replicas"]:
        return f"{said} It had more replicas then."
    if server["status"] == SATURATED:
        return f"{said} It may need still more: demand beyond its throughput cannot be seen."
    if server["status"] == OVERSIZED and server["replicas_needed"] <= (server["replicas"] + 1) // 2:
        return f"{said} At most half go at a time."
    return said

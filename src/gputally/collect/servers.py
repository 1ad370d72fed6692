"""Keeps the model servers' facts up to the latest collection."""

import time
from collections.abc import Collection, Iterator
from typing import cast

import polars as pl

from gputally.collect.writer import ClusterWriter
from gputally.dataset.facts import ALL_TIME
from gputally.model.autoscalers import KnowsAutoscalers
from gputally.model.serving import ADDRESS, JOB, POD, ServerFeed, ServerSamples
from gputally.model.units import SECONDS_PER_DAY, SECONDS_PER_HOUR
from gputally.model.window import Window, steps
from gputally.pipeline.serving import NOTHING_COUNTED, SLOT_SECONDS, combined, count
from gputally.store.servers import COUNTED, HOURS, SLOTS, ServerBlocks
from gputally.store.store import Cluster

_BACKWARD_STEP_SECONDS = 6 * SECONDS_PER_HOUR  # Each is held in memory whole.


def refresh(
    writer: ClusterWriter,
    feed: ServerFeed,
    others: Collection[str],
    again_from: float,
    deadline: float | None,
) -> None:
    """`others` are the other clusters' names. Samples that were counted before change nothing."""
    state, collected = writer.state, writer.cluster.collected
    if collected is None:
        return
    span = state.servers_span or Window(collected.start, collected.start)
    # Which samples were counted is forgotten with the five-minute facts.
    start = max(span.start, min(span.end, max(again_from, state.hourly_before)))
    ahead = Window(start, collected.end)
    for samples in feed.server_samples(ahead):
        newest = min(ahead.end, cast(float, samples.frame["time"].max()))
        span = Window(span.start, max(span.end, newest))
        _add(writer, _own(writer, samples, others), ahead, span)
        if deadline is not None and time.monotonic() > deadline:
            return
    for step, samples in _backward(feed, Window(collected.start, span.start)):
        _add(writer, _own(writer, samples, others), step, Window(step.start, collected.end))
    state.servers_span = collected


def note_autoscalers(writer: ClusterWriter) -> None:
    seen = writer.cluster_state
    is_due = writer.state.has_servers and not writer.is_behind
    if is_due and seen and seen.snapshot and isinstance(seen.scheduler, KnowsAutoscalers):
        writer.state.autoscalers = seen.scheduler.autoscalers(seen.name)


def take_over(writer: ClusterWriter, source: Cluster) -> None:
    """For a merge of two records of one cluster. Of an hour that both have, the fuller stands."""
    state, other = writer.state, source.state.servers_span
    if not (source.state.has_servers and other):
        return
    ours, theirs = (ServerBlocks(writer.store, each) for each in (writer.cluster, source))
    rows = pl.concat(each.facts(HOURS, ALL_TIME) for each in (ours, theirs))
    rows = rows.sort("seconds").unique(["kind", "holder", "start"], keep="last")
    own = state.servers_span if state.has_servers else None
    with writer.writing():
        if own is None or own.end < other.end:  # Counting goes on from the later one's samples.
            ours.replace_with(source)
        _put_hours(ours, rows, replaced=rows["start"].unique().to_list())
        own = own or other
        state.servers_span = Window(min(own.start, other.start), max(own.end, other.end))
        state.has_servers = True


def _backward(feed: ServerFeed, window: Window) -> Iterator[tuple[Window, ServerSamples]]:
    if window.seconds > 0 and next(feed.server_samples(window), None):
        for step in reversed(steps(window, _BACKWARD_STEP_SECONDS)):
            yield from ((step, each) for each in feed.server_samples(step, whole=True))


def _own(writer: ClusterWriter, samples: ServerSamples, others: Collection[str]) -> ServerSamples:
    """Without another cluster's series. A doubtful one is kept, and a report looks for its run."""
    label, name = pl.col("cluster").str.to_lowercase(), (writer.cluster.name or "").lower()
    is_labelled = samples.series.select((label == name).any()).item()
    own = label == name if is_labelled else ~label.is_in([each.lower() for each in others])
    if seen := writer.cluster_state:
        kinds = [POD if seen.traits.has_namespaces else JOB, ADDRESS]
        own = own.fill_null(True) & pl.col("kind").is_in(kinds)
    places = samples.series.select(own.fill_null(True).arg_true()).to_series()
    series = samples.series.with_columns(cluster=pl.lit(None, pl.String))
    return ServerSamples(series, samples.frame.filter(pl.col("series").is_in(places.implode())))


def _add(writer: ClusterWriter, samples: ServerSamples, window: Window, span: Window) -> None:
    if samples.frame.is_empty():
        return
    blocks, state = ServerBlocks(writer.store, writer.cluster), writer.state
    counted = pl.concat([NOTHING_COUNTED, *blocks.read(COUNTED, ALL_TIME)])
    # A series that has been silent for that long is gone.
    counted = counted.filter(pl.col("last_at") >= min(state.hourly_before, window.start))
    new, counted = count(samples, window, counted)
    hour = pl.col("start") // SECONDS_PER_HOUR * SECONDS_PER_HOUR
    is_fine = hour >= state.hourly_before
    touched = new.filter(is_fine).select(hour.unique()).to_series().to_list()
    with writer.writing():
        extent = Window(min(touched, default=0), max(touched, default=-1) + 1)
        stored = blocks.facts(SLOTS, extent).filter(hour.is_in(touched))
        slots = combined(pl.concat([stored, new]), SLOT_SECONDS)
        for period, rows in _by_period(slots.filter(is_fine), SECONDS_PER_HOUR):
            blocks.put(SLOTS, period, rows)
        _put_hours(blocks, slots, replaced=touched)
        blocks.put(COUNTED, ALL_TIME, counted)
        blocks.forget_slots(state.hourly_before)
        state.servers_span, state.has_servers = span, True


def _put_hours(blocks: ServerBlocks, facts: pl.DataFrame, replaced: list[float]) -> None:
    """They add to the stored hours, except those that start at one of `replaced`."""
    for day, rows in _by_period(facts, SECONDS_PER_DAY):
        kept = blocks.facts(HOURS, day).filter(~pl.col("start").is_in(replaced))
        hours = combined(pl.concat([kept, rows]), SECONDS_PER_HOUR)
        blocks.put(HOURS, day, hours.sort("holder", "start"))


def _by_period(rows: pl.DataFrame, seconds: float) -> Iterator[tuple[Window, pl.DataFrame]]:
    for (start,), own in rows.group_by((pl.col("start") // seconds * seconds).alias("period")):
        yield Window(cast(float, start), cast(float, start) + seconds), own

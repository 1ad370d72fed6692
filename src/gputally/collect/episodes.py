"""Keeps the episodes of each settled hour, and the ledger's losses, which follow from them."""

import time
from collections.abc import Iterator

from gputally.collect.usage import SETTLED_SECONDS
from gputally.collect.writer import ClusterWriter
from gputally.dataset.episodes_stored import ClusterEpisodes
from gputally.model.allocations import allocation_of
from gputally.model.episodes import SERIES, EpisodeTables
from gputally.model.ledger import Loss
from gputally.model.telemetry import Query
from gputally.model.window import Window, joined, steps, without
from gputally.pipeline.health.detectors import READINGS
from gputally.pipeline.health.limits import Limits
from gputally.pipeline.health.merge import merged
from gputally.pipeline.ledger.losses import around_end, failed_in, losses_in
from gputally.pipeline.ledger.parts import NodeModels
from gputally.store.capacity import capacity_in
from gputally.store.lines import Lines

_FLEET = Query(readings=READINGS)

Periods = list[tuple[Window, EpisodeTables]]


def refresh(
    writer: ClusterWriter, limits: Limits, deadline: float | None, *, to_the_end: bool
) -> None:
    """Oldest first, until that monotonic time. Call it before retention coarsens the buckets.

    `to_the_end` also finds the losses of the unsettled time, for which no pass may follow.
    """
    state, calendar = writer.state, writer.store.calendar
    if not (state.has_buckets and (collected := writer.cluster.collected)):
        return
    start = calendar.around(collected.start, "day").start
    end = max(start, calendar.around(collected.end - SETTLED_SECONDS, "hour").start)
    known = state.episodes_span if state.episodes_key == limits.detection_key else None
    if Window(start, end) == known and not (state.episodes_due or to_the_end):
        return
    detection = _EpisodeWriter(writer, limits)
    with writer.writing():
        if known is None:
            detection.blocks.forget_other_limits(since=state.hourly_before)
        detection.blocks.forget_hours(before=state.daily_before)
        new = without([Window(start, end)], known or Window(0, 0))
        state.episodes_due = joined([*state.episodes_due, *new])
        state.episodes_key, state.episodes_span = limits.detection_key, Window(start, end)
    while state.episodes_due:
        detection.step(steps(state.episodes_due[0], writer.step_seconds)[0])
        if deadline is not None and time.monotonic() > deadline:
            return
    if to_the_end:
        detection.find_last_losses(Window(end, collected.end))


def find_losses(writer: ClusterWriter, limits: Limits, window: Window) -> None:
    """Of that time, without storing the episodes. A report cannot work these out."""
    for own in joined([window], writer.cluster.collected):
        _EpisodeWriter(writer, limits).find_last_losses(own)


class _EpisodeWriter:
    def __init__(self, writer: ClusterWriter, limits: Limits) -> None:
        self._writer, self._state, self._limits = writer, writer.state, limits
        self._calendar = writer.store.calendar
        self._episodes = ClusterEpisodes(writer.reader, limits)
        self.blocks = self._episodes.blocks()
        self._lines = Lines(writer.store, writer.cluster)

    def step(self, due: Window) -> None:
        """One transaction, which also takes its periods off the list."""
        state, edges = self._state, self._edges(due)
        window = Window(edges[0], edges[-1])
        found = self._episodes.detect(edges, _FLEET, self._episodes.state_at(window.start))
        periods = list(zip(map(Window, edges, edges[1:]), found, strict=True))
        losses = list(self._losses(periods))
        with self._writer.writing():
            assert state.episodes_span
            # The next period was detected from the series state that this one ended with.
            if state.hourly_before <= window.end < state.episodes_span.end and self._moved(periods):
                following = Window(window.end, window.end + 1)
                state.episodes_due = joined([*state.episodes_due, following])
            self.blocks.put(periods)
            self._lines.add_losses(losses)
            state.episodes_due = without(state.episodes_due, window)
            self._put_days(window, state.episodes_span)

    def find_last_losses(self, unsettled: Window) -> None:
        [tables] = self._episodes.read([unsettled.start, unsettled.end + 1], _FLEET)
        after = around_end(unsettled.end, self._limits).end
        losses = list(self._losses([(Window(unsettled.start, after), tables)]))
        with self._writer.writing():
            self._lines.add_losses(losses)

    def _period(self, instant: float) -> Window:
        return self._calendar.around(
            instant, "day" if instant < self._state.daily_before else "hour"
        )

    def _edges(self, window: Window) -> list[float]:
        edges = [self._period(window.start).start]
        while edges[-1] < window.end:
            edges.append(self._period(edges[-1]).end)
        return edges

    def _moved(self, periods: Periods) -> bool:
        last, tables = periods[-1]
        old = self.blocks.get([last], ["series"])["series"]
        return not old.sort(*SERIES).equals(tables["series"].sort(*SERIES))

    def _put_days(self, window: Window, span: Window) -> None:
        for edge in self._calendar.edges(window, "day")[:-1]:
            day = self._calendar.around(edge, "day")
            complete = day.end <= span.end and not joined(self._state.episodes_due, day)
            if complete and day not in (hours := self.blocks.periods(day)):
                self.blocks.put(
                    [(day, merged([self.blocks.get(hours)], self._limits, compact=True))]
                )

    def _losses(self, periods: Periods) -> Iterator[Loss]:
        """A run is judged with the period in which the time that bears on it ends."""
        around = around_end(0, self._limits)
        whole = Window(periods[0][0].start, periods[-1][0].end)
        ends = Window(whole.start - around.end, whole.end - around.end)
        reader = self._writer.reader
        allocations = (allocation_of(run, reader.now) for run in reader.runs.overlapping(ends))
        failed = [each for each in allocations if each and failed_in(ends, each)]
        if kept := self._state.format_1_span:
            failed = [each for each in failed if not kept.start < each.end < kept.end - around.end]
        if not failed:
            return
        earlier = self._edges(Window(whole.start - around.seconds, whole.start))
        found = self._episodes.read(earlier, _FLEET)
        known = [*zip(map(Window, earlier, earlier[1:]), found, strict=True), *periods]
        node_models = NodeModels(
            reader.cluster.name, capacity_in(reader.store, reader.cluster, ends)
        )
        holdings = reader.holdings(ends, {node for each in failed for node in each.run.nodes})
        keys = {each.run.key for each in failed}
        holdings = [each for each in holdings if each.allocation.run.key in keys]
        for period, _ in periods:
            own = Window(period.start - around.end, period.end - around.end)
            if any(failed_in(own, each) for each in failed):
                since = period.start - around.seconds
                near = [tables for each, tables in known if each.overlap_seconds(since, period.end)]
                tables = merged(near, self._limits)
                yield from losses_in(own, holdings, tables, node_models, self._limits)

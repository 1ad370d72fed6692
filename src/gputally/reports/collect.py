"""`collect`: opens the live sources for each pass, and says what it did."""

import threading
import time
from collections.abc import Callable, Iterator
from functools import partial

from gputally.collect.collector import Collector, PassOutcome, Sources
from gputally.collect.scrapes import Scrapes
from gputally.collect.settings import CollectSettings
from gputally.dataset.connect.telemetry import cleaned
from gputally.dataset.live import NO_SCHEDULER, LiveDataset
from gputally.dataset.open import store_location
from gputally.model.errors import SourceError, UsageError
from gputally.model.report import Column, Kind, Report, Row, Table
from gputally.model.runs import Run
from gputally.model.scheduler import RunQuery
from gputally.model.units import SECONDS_PER_DAY
from gputally.model.window import Window
from gputally.pipeline.health.limits import Limits
from gputally.reports.store.report import COLLECTED_COLUMNS
from gputally.sources.schedulers import SYSTEMS
from gputally.sources.telemetry.settings import TelemetrySettings
from gputally.store.store import Store

MAX_EMPTY_DAYS = 400
_ASKED_WHOLE_DAYS = 30
_PROMETHEUS_INTERVAL_SECONDS = 300
_SCRAPE_INTERVAL_SECONDS = 60
_COLUMNS = [
    *COLLECTED_COLUMNS,
    Column("added_seconds", Kind.SECONDS),
    Column("buckets", Kind.COUNT),
    Column("detail", Kind.PROSE, optional=True),
]


class Collecting:
    """One collector. Each pass takes a new dataset, since a dataset has one `now`."""

    def __init__(self, data: LiveDataset) -> None:
        if (location := store_location(data.config)) is None:
            raise UsageError("There is nowhere to collect to: --store is none. Name a store.")
        settings = data.settings
        if not (data.schedulers or settings.prometheus or settings.scrape or data.offline):
            raise UsageError(
                "There is nothing to collect. Give --prometheus or --scrape, or leave out "
                "--scheduler none."
                if settings.scheduler == "none"
                else NO_SCHEDULER
            )
        self.settings = data.config.section("collect", CollectSettings)
        limits = data.config.section("health", Limits)
        store = Store.for_writing(location, simulated=data.simulated, zone=self.settings.time_zone)
        self.collector = Collector(store, self.settings, limits=limits, progress=data.progress)
        stale_after = data.config.section("telemetry", TelemetrySettings).stale_after
        only_scrapes = settings.scrape and not settings.prometheus
        self._scrapes = Scrapes(stale_after) if only_scrapes else None
        self._since_done = False

    @property
    def interval_seconds(self) -> float:
        usual = _SCRAPE_INTERVAL_SECONDS if self._scrapes else _PROMETHEUS_INTERVAL_SECONDS
        return self.settings.interval or usual

    def run_pass(self, data: LiveDataset) -> Report:
        settings, window = data.settings, data.window
        telemetry = None
        if feed := data.feed:
            feed.expects_samples = False
            if self._scrapes:
                self._scrapes.add(feed, data.now)
            telemetry = cleaned(self._scrapes or feed, data)
        name = settings.cluster[0] if settings.cluster else None
        sources = Sources(data.schedulers, telemetry, data.remarks, self._scrapes, name)
        sources.saved, sources.servers = data.offline, feed
        if stated := window if data.offline else None:
            sources.states_start = bool(stated.start)
            sources.states_end = bool(settings.since or settings.until or data.recorded_window)
        if settings.use_external_db:
            from gputally.dataset.connect.jobstats import add_external_summaries

            sources.add_summaries = partial(add_external_summaries, data)
        outcomes = self.collector.run_pass(
            sources,
            data.now,
            since=None if self._since_done else _since(data),
            until=window.end if window else None,
            days=settings.days,
        )
        if all(each.status == "failed" for each in outcomes):
            raise SourceError(
                "\n".join(each.message for each in data.remarks.problems)
                or "The scheduler shows no cluster. `gputally doctor` checks each link."
            )
        self._since_done |= all(each.status == "ok" for each in outcomes)
        table = Table(
            name="clusters", title="Clusters", columns=_COLUMNS, rows=[*map(_row, outcomes)]
        )
        headline = f"The store is {self.collector.store.place}."
        return data.report("collect", "Collection", [table], headline=headline)


def collect_once(data: LiveDataset) -> Report:
    collecting = Collecting(data)
    with collecting.collector.holding_leases():
        return collecting.run_pass(data)


def collect_until(
    stop: threading.Event,
    new_dataset: Callable[[], LiveDataset],
    tell: Callable[[Report | SourceError], None],
) -> None:
    """`tell` gets each pass's report or failure. The next pass makes up for one that failed."""
    data: LiveDataset | None = new_dataset()
    assert data
    collecting = Collecting(data)
    settings = collecting.settings
    collecting.collector.fill_seconds = collecting.interval_seconds / 2
    with collecting.collector.holding_leases():
        while not stop.is_set():
            waiting = True
            try:
                report = collecting.run_pass(data or new_dataset())
                waiting = any(row["status"] != "ok" for row in report.tables[0].rows)
                tell(report)
            except SourceError as error:
                tell(error)
            data, interval = None, collecting.interval_seconds
            # Just after the late samples of a bucket are in, so that it is read only once more.
            pause = interval - (time.time() - settings.late_samples - 5) % interval
            stop.wait(min(pause, settings.lease / 2) if waiting else pause)


def _since(data: LiveDataset) -> float | None:
    """As it was asked for. Saved input is taken whole."""
    window = data.window
    if window and (data.settings.since or (window.start and data.offline)):
        window = Window(window.start, min(window.end, data.now))
        return data.without_empty_start(window, _oldest_runs(data, window), MAX_EMPTY_DAYS).start
    runs = data.history(RunQuery(window=None), required=False) if data.offline else []
    return min((run.started_at for run in runs if run.started_at), default=None)


def _oldest_runs(data: LiveDataset, window: Window) -> Iterator[Run]:
    """Asked for in halves, oldest first, since a site's whole history is too much to hold."""
    for scheduler in data.schedulers:
        in_halves = SYSTEMS[scheduler.system].TRAITS.has_accounting and not data.offline
        start, runs = window.start, list[Run]()
        while start < window.end and not any(run.started_at for run in runs):
            is_long = window.end - start > _ASKED_WHOLE_DAYS * SECONDS_PER_DAY
            end = (start + window.end) / 2 if in_halves and is_long else window.end
            with data.remarks.muted():  # The pass reads them again, and says what is wrong.
                runs = scheduler.history(RunQuery(window=Window(start, end), detailed=False))
            yield from runs
            start = end


def _row(outcome: PassOutcome) -> Row:
    collected = outcome.collected
    return {
        "cluster": outcome.cluster,
        "scheduler": outcome.system,
        "status": outcome.status,
        "first_at": collected and collected.start,
        "reached_at": collected and collected.end,
        "added_seconds": outcome.added_seconds,
        "buckets": outcome.buckets,
        "detail": outcome.detail,
    }

"""Opens telemetry, as the settings describe it, and cleans what it gives."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from gputally.dataset.base import Dataset, PrometheusSearch
from gputally.model.errors import SourceError, UsageError
from gputally.model.pseudonyms import Pseudonyms
from gputally.model.remarks import Remarks
from gputally.model.scheduler import Reply, RunQuery
from gputally.model.telemetry import (
    Chunk,
    Feed,
    FeedEndpoint,
    Latest,
    Query,
    RawSeries,
    Samples,
    Telemetry,
)
from gputally.model.window import Window

if TYPE_CHECKING:
    from gputally.sources.telemetry.feed import ExporterFeed

NO_TELEMETRY = (
    "Name a Prometheus server with --prometheus URL, an exporter with --scrape URL, or a saved "
    "scrape with --from FILE. On Kubernetes, `gputally doctor` looks for the server."
)


def open_feed(data: Dataset) -> "ExporterFeed | None":
    settings, saved = data.settings, data.saved("telemetry")
    if not (settings.prometheus or settings.scrape or saved or data.prometheus_search.found):
        return None
    from gputally.dataset.connect.exporters import exporter_urls
    from gputally.dataset.connect.prometheus import prometheus_of
    from gputally.sources.telemetry.feed import ExporterFeed
    from gputally.sources.telemetry.saved import RECORDED
    from gputally.sources.telemetry.settings import TelemetrySettings

    # A recording is whole. The config's servers would add other holders, or another site's cards.
    named = not data.config.named.isdisjoint({"prometheus", "scrape"})
    live = named or all(reply.origin != RECORDED for reply in saved)
    return ExporterFeed(
        data.config.section("telemetry", TelemetrySettings),
        data.remarks,
        data.now,
        prometheus=prometheus_of(data) if live else None,
        exporters=exporter_urls(data) if live else (),
        saved=saved,
        timeout=settings.timeout or data.telemetry_timeout,
        progress=data.progress,
        only_node=lambda: _only_saved_node(data),
    )


def own_cards(data: Dataset) -> Feed | None:
    from gputally.sources.telemetry.nvml import open_local

    return open_local(data.remarks, data.settings.timeout, data.now)


def prometheus_to_suggest(data: Dataset) -> str | None:
    """For a comment in a new config. The dataset does not come to read from it."""
    return search_prometheus(data).found


def search_prometheus(data: Dataset) -> PrometheusSearch:
    """Imports nothing unless Kubernetes is read."""
    if data.settings.prometheus or data.settings.scrape or data.offline:
        return PrometheusSearch()
    try:
        systems = {each.system for each in data.schedulers}
    except UsageError:  # Whoever needs the scheduler says so.
        return PrometheusSearch()
    is_named = not data.config.named.isdisjoint({"scheduler", "cluster", "kubeconfig"})
    if "kubernetes" not in systems or (
        data.own_cards_first and not is_named and data.once(own_cards)
    ):
        return PrometheusSearch()
    from gputally.dataset.connect.prometheus import search

    return search(data)


def _only_saved_node(data: Dataset) -> str | None:
    names: set[str] = set()
    for scheduler in data.schedulers:
        kinds = {reply.kind for reply in data.saved(scheduler.system)}
        if not kinds:
            return None  # A live cluster has nothing to do with a saved scrape.
        try:
            snapshots = scheduler.snapshots() if kinds != {"history"} else []
            runs = [run for snapshot in snapshots for run in snapshot.runs or ()]
            if "history" in kinds:
                runs += scheduler.history(RunQuery(window=None, detailed=False))
        except SourceError:
            return None
        names.update(node.name for each in snapshots for node in each.nodes if node.stocks)
        names.update(name for run in runs if run.gpus != 0 for name in run.nodes)
    return names.pop() if len(names) == 1 else None


def cleaned(feed: Feed, data: Dataset) -> Telemetry:
    from gputally.sources.telemetry.settings import TelemetrySettings

    settings = data.config.section("telemetry", TelemetrySettings)
    return CleanedFeed(feed, data.remarks, settings.stale_after)


class CleanedFeed:
    def __init__(self, feed: Feed, remarks: Remarks, stale_after_seconds: float) -> None:
        self._feed = feed
        self._remarks = remarks
        self._stale_after = stale_after_seconds

    def latest(self, query: Query) -> Latest:
        from gputally.pipeline.cleaning import latest, needed_for

        samples = self._feed.recent(replace(query, readings=needed_for(query.readings)))
        return latest(samples, self._remarks, query.readings, self._stale_after)

    def history(self, query: Query, windows: Sequence[Window] | None) -> Iterator[Chunk]:
        from gputally.pipeline.cleaning import clean, needed_for

        def cleaned(samples: Samples) -> Chunk:
            return clean(samples, self._remarks, query.readings, self._stale_after)

        # A loop's variable would keep the raw samples in memory while their chunk is worked on.
        needed = replace(query, readings=needed_for(query.readings))
        yield from map(cleaned, self._feed.samples(needed, windows))

    def select(
        self, metric: str, window: Window | None = None, matching: Mapping[str, str] | None = None
    ) -> Iterator[RawSeries]:
        return self._feed.select(metric, window, matching)

    def evaluate(self, expression: str, at: float | None = None) -> list[RawSeries] | None:
        return self._feed.evaluate(expression, at)

    def endpoints(self) -> list[FeedEndpoint]:
        return self._feed.endpoints()

    def record(self, window: Window, pseudonyms: Pseudonyms | None) -> list[Reply]:
        return self._feed.record(window, pseudonyms)

"""Opens telemetry, as the settings describe it, and cleans what it gives."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from gputally.model.errors import SourceError
from gputally.model.pseudonyms import Pseudonyms
from gputally.model.remarks import Remarks
from gputally.model.scheduler import Reply, RunQuery
from gputally.model.telemetry import Chunk, Endpoint, Feed, Latest, Query, RawSeries, Telemetry
from gputally.model.window import Window
from gputally.reports.site import Site

if TYPE_CHECKING:
    from gputally.sources.telemetry.feed import ExporterFeed

NO_TELEMETRY = (
    "Name a Prometheus server with --prometheus URL, an exporter with --scrape URL, or a saved "
    "scrape with --from FILE. A server inside Kubernetes needs `kubectl port-forward` first."
)


def connect(site: Site) -> Telemetry | None:
    """What the settings name. Use `site.source(connect)`, so that it is opened once."""
    if site.stored:
        return site.stored.telemetry()
    feed = site.source(open_feed)
    return cleaned(feed, site) if feed else None


def open_feed(site: Site) -> "ExporterFeed | None":
    settings, saved = site.settings, site.saved("telemetry")
    if not (settings.prometheus or settings.scrape or saved):
        return None
    from gputally.reports.connect.exporters import exporter_urls
    from gputally.sources.telemetry.feed import ExporterFeed
    from gputally.sources.telemetry.saved import RECORDED
    from gputally.sources.telemetry.settings import TelemetrySettings

    # A recording is whole. The config's servers would add other holders, or another site's cards.
    named = not site.config.named.isdisjoint({"prometheus", "scrape"})
    live = named or all(reply.origin != RECORDED for reply in saved)
    return ExporterFeed(
        site.config.section("telemetry", TelemetrySettings),
        site.remarks,
        site.now,
        prometheus=settings.prometheus if live else None,
        exporters=exporter_urls(site) if live else (),
        saved=saved,
        timeout=settings.timeout,
        progress=site.progress,
        only_node=lambda: _only_saved_node(site),
    )


def _only_saved_node(site: Site) -> str | None:
    names: set[str] = set()
    for scheduler in site.schedulers:
        kinds = {reply.kind for reply in site.saved(scheduler.system)}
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


def connect_or_local(site: Site) -> Telemetry | None:
    """With nothing named, this machine's own cards. They have no history, so runs never use it."""
    if (named := site.source(connect)) or site.offline or site.stored:
        return named
    from gputally.sources.telemetry.nvml import open_local

    feed = open_local(site.remarks, site.settings.timeout, site.now)
    return cleaned(feed, site) if feed else None


def cleaned(feed: Feed, site: Site) -> Telemetry:
    from gputally.sources.telemetry.settings import TelemetrySettings

    settings = site.config.section("telemetry", TelemetrySettings)
    return CleanedFeed(feed, site.remarks, settings.stale_after)


class CleanedFeed:
    def __init__(self, feed: Feed, remarks: Remarks, stale_after_seconds: float) -> None:
        self._feed = feed
        self._remarks = remarks
        self._stale_after = stale_after_seconds

    def latest(self, query: Query) -> Latest:
        from gputally.analysis.cleaning import latest, needed_for

        samples = self._feed.recent(replace(query, readings=needed_for(query.readings)))
        return latest(samples, self._remarks, query.readings, self._stale_after)

    def history(self, query: Query, windows: Sequence[Window] | None) -> Iterator[Chunk]:
        from gputally.analysis.cleaning import clean, needed_for

        for samples in self._feed.samples(
            replace(query, readings=needed_for(query.readings)), windows
        ):
            yield clean(samples, self._remarks, query.readings, self._stale_after)

    def select(
        self, metric: str, window: Window | None = None, matching: Mapping[str, str] | None = None
    ) -> Iterator[RawSeries]:
        return self._feed.select(metric, window, matching)

    def evaluate(self, expression: str, at: float | None = None) -> list[RawSeries] | None:
        return self._feed.evaluate(expression, at)

    def endpoints(self) -> list[Endpoint]:
        return self._feed.endpoints()

    def record(self, window: Window, pseudonyms: Pseudonyms | None) -> list[Reply]:
        return self._feed.record(window, pseudonyms)

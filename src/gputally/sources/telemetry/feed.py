"""Samples from every way in at once: Prometheus, scrapes and saved files."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property

import polars as pl

from gputally.model.errors import SourceError
from gputally.model.progress import Progress, silent
from gputally.model.pseudonyms import Pseudonyms
from gputally.model.readings import HOST, Holder, Reading
from gputally.model.remarks import Remarks
from gputally.model.runs import Run
from gputally.model.scheduler import Reply
from gputally.model.serving import ServerSamples
from gputally.model.telemetry import FeedEndpoint, Query, RawSeries, Samples
from gputally.model.units import SECONDS_PER_DAY
from gputally.model.window import Window, iso_utc, joined
from gputally.sources.promql import any_of
from gputally.sources.telemetry import engines
from gputally.sources.telemetry.client import Client, parse_url
from gputally.sources.telemetry.exporters import Tables, readings_of
from gputally.sources.telemetry.history import HistoryReader, make_plan
from gputally.sources.telemetry.labels import NODE_LABELS, LabelReader
from gputally.sources.telemetry.prometheus import Prometheus
from gputally.sources.telemetry.redact import anonymize
from gputally.sources.telemetry.saved import QUERY, RECORDED
from gputally.sources.telemetry.settings import TelemetrySettings
from gputally.sources.telemetry.texts import Text, scrape
from gputally.sources.telemetry.translate import Translator
from gputally.sources.telemetry.wire import Batch, encode_reply, end_to_end, side_by_side

RECENT_SECONDS = 300  # As far as Prometheus itself looks back.
MOST_RECORDED_SAMPLES = 5_000_000
MAX_UNLISTED_DAYS = 400
_LONG_READ_SECONDS = 100 * SECONDS_PER_DAY
_RECORDED_SECONDS_AT_A_GO = 600
QUERY_TIMEOUT_SECONDS = 130  # Prometheus gives up after 120, and says why.
_SCRAPE_TIMEOUT_SECONDS = 10
_NO_GPU_METRICS = "Run `gputally doctor`, or map another exporter under telemetry.metrics."


class ExporterFeed:
    def __init__(
        self,
        settings: TelemetrySettings,
        remarks: Remarks,
        now: float,
        *,
        prometheus: str | Prometheus | None = None,
        exporters: Sequence[str] = (),
        saved: Sequence[Reply] = (),
        timeout: float | None = None,
        progress: Progress = silent,
        only_node: Callable[[], str | None] = lambda: None,
    ) -> None:
        """`only_node` is where saved series are taken to be from, if none of them says."""
        self._only_node = only_node
        self._settings = settings
        self._remarks = remarks
        self._now = now
        self._parsed: dict[str, Batch] = {}  # By metric: `select` is asked for each day in turn.
        self._saved = saved
        self._timeout = timeout
        self._progress = progress
        self._tables = Tables(settings)
        self._translator = Translator(settings, self._tables, remarks)
        self._exporters = [parse_url(each, "--scrape") for each in exporters]
        self.expects_samples = True  # Whether a window without samples is reported as a problem.
        self._server = prometheus if isinstance(prometheus, Prometheus) else None
        if prometheus and isinstance(prometheus, str):
            url = parse_url(prometheus, "--prometheus")
            client = Client(settings, [url], timeout or QUERY_TIMEOUT_SECONDS)
            self._server = Prometheus(url, client, settings)

    def recent(self, query: Query) -> Samples:
        whole = self._whole_for(query)
        seconds = max(RECENT_SECONDS, self._settings.stale_after + 120)
        window = Window(self._now - seconds, self._now)
        batches = [batch for _, batch in self._read(query, [window], margin=0, progress=silent)]
        batch = side_by_side([*batches, whole])
        return self._translator.translate(batch, _extent(batch), query.readings)

    def samples(self, query: Query, windows: Sequence[Window] | None) -> Iterator[Samples]:
        whole = self._whole_for(query)
        if windows is None:
            windows = [_extent(whole)] if whole.labels else []
        elif self._server and windows:
            windows = self._without_empty_ends(windows)
        margin = self._settings.stale_after
        reached = 0.0
        for window, batch in self._read(query, windows, margin, self._progress):
            reached = window.end
            yield self._translate(batch, whole, window, query)
        for window in windows if whole.labels else ():
            if window.end > reached:
                rest = Window(max(window.start, reached), window.end)
                yield self._translate(side_by_side([]), whole, rest, query)

    def server_samples(self, window: Window, *, whole: bool = False) -> Iterator[ServerSamples]:
        batches = self._server_batches(window)
        for batch in [end_to_end(list(batches))] if whole else batches:
            if (samples := engines.translate(batch, self._settings.labels)).frame.height:
                yield samples

    def may_serve(self, runs: Sequence[Run], window: Window) -> bool:
        if not self._server or self._of_servers.labels:
            return True
        naming = engines.naming(runs, self._settings.labels)
        with suppress(SourceError):  # The reading itself says so.
            if not (names := self._server.present(list(engines.BY_NAME), window)):
                return False
            patterns = ({"__name__": any_of(names), label: each} for label, each in naming.items())
            return (
                self._server.series([self._server.selector("", e) for e in patterns], window) != []
            )
        return True

    def _server_batches(self, window: Window) -> Iterator[Batch]:
        margin = self._settings.stale_after
        yield self._of_servers.within(Window(window.start - margin, window.end))
        if not (self._server and (names := self._server.present(list(engines.BY_NAME), window))):
            return
        if window.seconds > _LONG_READ_SECONDS:
            first = self._server.first_day(names, window)
            earliest = window.end - MAX_UNLISTED_DAYS * SECONDS_PER_DAY
            window = Window(first or max(window.start, earliest), window.end)
        failures = Remarks()
        reader = HistoryReader(self._server, {name: {} for name in names}, failures, margin)
        for _, batch in reader.chunks([window], self._progress):
            if failures.problems:
                raise SourceError(failures.problems[0].message)
            yield batch

    @cached_property
    def _of_servers(self) -> Batch:
        texts = [text for text in self._texts if text.error or text.may_be_of_server]
        return self._parse_texts(engines.BY_NAME.__contains__, texts=texts)

    def first_sample_at(self, window: Window) -> float | None:
        """Up to a day early. None if there is none."""
        saved = self._whole.within(window)
        firsts = [_extent(saved).start] if saved.frame.height else []
        if server := self._server:
            first = None
            with suppress(SourceError):  # The reading itself says so.
                first = server.first_day(list(self._tables.by_name), window)
            if first is None:
                first = max(window.start, window.end - MAX_UNLISTED_DAYS * SECONDS_PER_DAY)
                if first > window.start:
                    self._remarks.note(
                        f"{server.origin} does not say how far back it reaches, so only "
                        f"{MAX_UNLISTED_DAYS} days are read."
                    )
            firsts.append(first)
        return min(firsts, default=None)

    def _without_empty_ends(self, windows: Sequence[Window]) -> Sequence[Window]:
        """A server is read a day at a time, which over decades would take minutes."""
        if sum(each.seconds for each in windows) < _LONG_READ_SECONDS:
            return windows
        whole = Window(windows[0].start, min(windows[-1].end, self._now + SECONDS_PER_DAY))
        return joined(windows, Window(self.first_sample_at(whole) or whole.start, whole.end))

    def select(
        self, metric: str, window: Window | None = None, matching: Mapping[str, str] | None = None
    ) -> Iterator[RawSeries]:
        matching = matching or {}
        if metric not in self._parsed:
            self._parsed[metric] = self._parse_texts(lambda name: name == metric)
        whole = self._parsed[metric].named(
            lambda labels: all(
                re.fullmatch(pattern, labels.get(label, "")) for label, pattern in matching.items()
            )
        )
        newest = pl.col("time") == pl.col("time").max().over("series")
        yield from (whole.within(window) if window else whole.where(newest)).series()
        if self._server and window is None:
            yield from self.evaluate(self._server.selector(metric, matching)) or ()
        elif self._server and window:
            failures = Remarks()
            reader = HistoryReader(self._server, {metric: matching}, failures, margin=0)
            answered = False
            for part, batch in reader.chunks([window], silent):
                time = pl.col("time")
                inside = (time >= part.start) & ((time < part.end) | (part.end == window.end))
                answered |= bool(batch.labels)
                yield from batch.where(inside).series()
            for problem in failures.problems:
                if not answered:
                    raise SourceError(problem.message)
                self._remarks.problem(problem.source, problem.message)

    def evaluate(self, expression: str, at: float | None = None) -> list[RawSeries] | None:
        if self._server is None:
            return None
        batch = self._server.evaluate(expression, self._now if at is None else at)
        for doubt in batch.doubts:
            self._remarks.problem(
                "prometheus", f"{self._server.origin} gave a partial answer: {doubt}"
            )
        return list(batch.series())

    def endpoints(self) -> list[FeedEndpoint]:
        found = []
        if server := self._server:
            endpoint = FeedEndpoint(kind="prometheus", origin=server.url)
            window = Window(self._now - RECENT_SECONDS, self._now)
            try:
                # The list of names is coarse in time, and ignores the site's selector.
                names = server.present(list(self._tables.by_name), window)
                counts = {name: f"count({server.selector(name, {})})" for name in names}
                current = [n for n in names if server.evaluate(counts[n], self._now).labels]
                endpoint.metrics = self._meanings(current)
            except SourceError as error:
                endpoint.error = str(error)
            endpoint.clock_ahead_seconds = server.clock_ahead_seconds
            found.append(endpoint)
        for text in self._texts:
            endpoint = FeedEndpoint(
                kind=text.kind, origin=text.origin, clock_ahead_seconds=text.clock_ahead_seconds
            )
            try:
                labels = text.parse(self._tables.by_name.__contains__).labels
                endpoint.metrics = self._meanings([each["__name__"] for each in labels])
            except SourceError as error:
                endpoint.error = str(error)
            found.append(endpoint)
        return found

    def record(self, window: Window, pseudonyms: Pseudonyms | None) -> list[Reply]:
        """Newest first, up to a size that can still be sent to somebody."""
        batches, count, end = [self._whole], 0, window.end
        of_servers = [self._of_servers]
        while self._server and end > window.start and count < MOST_RECORDED_SAMPLES:
            # Growing steps get through a quiet month quickly.
            seconds = max(_RECORDED_SECONDS_AT_A_GO, (window.end - end) / 2)
            part = Window(max(window.start, end - seconds), end)
            failures = len(self._remarks.problems)
            read = self._read_for_recording(part)
            batches += read
            with self._remarks.tolerating("prometheus"):
                of_servers.append(end_to_end(list(self._server_batches(part))))
                read = [*read, of_servers[-1]]
            count, end = count + sum(batch.frame.height for batch in read), part.start
            if len(self._remarks.problems) > failures and not any(each.labels for each in read):
                break
        if count >= MOST_RECORDED_SAMPLES and end > window.start:
            self._remarks.note(
                f"Telemetry is recorded from {iso_utc(end)} on: more would be too large. Use "
                "--until or telemetry.selector to choose another part."
            )
        batch, served = end_to_end(batches), end_to_end(of_servers)
        if pseudonyms:
            batch = anonymize(batch, self._tables, self._settings, pseudonyms)
            served = engines.anonymized(served, self._settings.labels, pseudonyms)
        batch = side_by_side([batch, served])
        text = encode_reply(batch)
        reply = Reply(source="telemetry", kind=QUERY, text=text, origin=RECORDED)
        return [reply] if batch.labels else []

    def _read_for_recording(self, window: Window) -> list[Batch]:
        """CPU and memory series are read only for containers that a GPU's labels name."""

        def read(query: Query) -> list[Batch]:
            return [batch for _, batch in self._read(query, [window], 0, silent, quiet=True)]

        batches = read(Query(readings=frozenset(Reading) - set(HOST)))
        labels = [each for batch in batches for each in batch.labels]
        reader = LabelReader(self._settings, labels)
        found = (reader.identify(e, self._tables.by_name[e["__name__"]][0]) for e in labels)
        holders = {identity.holder or Holder() for identity in found if identity}
        if not holders:
            return batches
        return batches + read(Query(readings=frozenset(HOST), holders=tuple(holders)))

    def _read(
        self,
        query: Query,
        windows: Sequence[Window],
        margin: float,
        progress: Progress,
        *,
        quiet: bool = False,
    ) -> Iterator[tuple[Window, Batch]]:
        if not (self._server and windows):
            return
        extent = Window(windows[0].start - margin, windows[-1].end)
        names = self._tables.names_for(query.readings)
        try:
            plan = make_plan(self._server, self._tables, names, query, extent)
        except SourceError as error:
            self._remarks.problem("prometheus", str(error))
            return
        failures, empty = len(self._remarks.problems), True
        reader = HistoryReader(self._server, plan, self._remarks, margin)
        for window, batch in reader.chunks(windows, progress) if plan else ():
            empty &= not batch.labels
            yield window, batch
        expected = self.expects_samples and not quiet and Reading.UTIL_PCT in query.readings
        if empty and expected and len(self._remarks.problems) == failures:
            selected = " that match telemetry.selector" if self._settings.matchers else ""
            self._remarks.problem(
                "prometheus",
                f"{self._server.origin} has no GPU samples{selected} "
                f"from {iso_utc(windows[0].start)} to {iso_utc(windows[-1].end)}. "
                "Check its retention, or run `gputally doctor`.",
            )

    def _translate(self, batch: Batch, whole: Batch, window: Window, query: Query) -> Samples:
        if whole.labels:
            margin = self._settings.stale_after
            near = whole.within(Window(window.start - margin, window.end + margin))
            batch = side_by_side([batch, near])
        return self._translator.translate(batch, window, query.readings)

    def _meanings(self, names: list[str]) -> dict[str, Reading]:
        return {n: r for n in names for r in readings_of(self._tables.by_name[n][1])[:1]}

    @cached_property
    def _texts(self) -> list[Text]:
        texts = [Text("saved", reply.origin, reply) for reply in self._saved]
        if self._exporters:
            timeout = self._timeout or _SCRAPE_TIMEOUT_SECONDS
            client = Client(self._settings, self._exporters, timeout)
            texts += scrape(client, self._exporters, self._now)
        return texts

    @cached_property
    def _whole(self) -> Batch:
        batch = self._parse_texts(self._tables.by_name.__contains__, expected=True)
        batch = batch.named(lambda labels: labels["__name__"] in self._tables.by_name)
        node_labels = {*NODE_LABELS, self._settings.labels.get("node")}
        unplaced = batch.labels and all(map(node_labels.isdisjoint, batch.labels))
        if unplaced and (node := self._only_node()):
            batch.labels = [labels | {"node": node} for labels in batch.labels]
            self._remarks.note(
                f"The saved readings name no node. They are taken to be from {node}, the only one "
                "with GPUs in the saved input."
            )
        return batch

    def _whole_for(self, query: Query) -> Batch:
        """Keeps GPU metrics that were not asked for, since they show that a card exists."""
        if query.readings.isdisjoint(HOST):
            tables = self._tables.by_name
            return self._whole.named(lambda labels: not tables[labels["__name__"]][0].about_hosts)
        return self._whole

    def _parse_texts(
        self,
        wanted: Callable[[str], bool],
        *,
        expected: bool = False,
        texts: Sequence[Text] | None = None,
    ) -> Batch:
        batches = []
        for text in self._texts if texts is None else texts:
            source = "exporter" if text.kind == "scrape" else "file"
            with self._remarks.tolerating(source):
                batch = text.parse(wanted)
                batches.append(batch)
                for doubt in batch.doubts:
                    self._remarks.problem(source, f"{text.origin} is incomplete: {doubt}.")
                if expected and not (batch.labels or text.is_about_kubernetes or text.is_of_server):
                    raise SourceError(f"{text.origin} holds no GPU metrics. {_NO_GPU_METRICS}")
        return end_to_end(batches)


def _extent(batch: Batch) -> Window:
    times = batch.frame.select(start=pl.col("time").min(), end=pl.col("time").max() + 1)
    return Window(*times.fill_null(0).row(0))

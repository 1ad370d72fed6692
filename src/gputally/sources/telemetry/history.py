"""A long read from Prometheus: the whole fleet, one metric and one stretch of time at a go."""

import math
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate

import polars as pl

from gputally.model.errors import SourceError, TooLargeError
from gputally.model.node_names import short_name
from gputally.model.progress import Progress
from gputally.model.remarks import Remarks
from gputally.model.telemetry import Query
from gputally.model.units import SECONDS_PER_DAY
from gputally.model.window import Window, iso_utc
from gputally.sources.promql import any_of, fits
from gputally.sources.telemetry.client import ServerFailedError
from gputally.sources.telemetry.exporters import Tables
from gputally.sources.telemetry.labels import NODE_LABELS
from gputally.sources.telemetry.prometheus import Prometheus
from gputally.sources.telemetry.wire import Batch, side_by_side

SAMPLES_PER_CHUNK = 1_200_000  # Bounds memory, however long the window.
_FIRST_CHUNK_SECONDS = 600
_SHORTEST_LATER_SECONDS = 900  # Shorter chunks would mostly repeat labels and overlaps.
_LONGEST_CHUNK_SECONDS = SECONDS_PER_DAY
_LONGEST_GROWTH = 8
_USUAL_BEAT_SECONDS = 30
_REQUESTS_AT_ONCE = 2
_MOST_NAMES = 100  # For more nodes, jobs or pods than this, the whole fleet is read.
_MOST_FAILURES = 3
_PROGRESS_STEPS = 100
_OF_CONTAINERS = "container_"

Plan = Mapping[str, Mapping[str, str]]  # For each metric, regular expressions for its labels.


def make_plan(
    server: Prometheus, tables: Tables, names: list[str], query: Query, window: Window
) -> Plan:
    if query.holders and not any(holder.pod for holder in query.holders):
        names = [name for name in names if not name.startswith(_OF_CONTAINERS)]
    names = server.present(names, window)
    on_gpus = [name for name in names if not tables.by_name[name][0].about_hosts]
    targets = _targets(server, tables, on_gpus, query, window) if on_gpus else None
    narrow = {"instance": any_of(targets)} if targets and fits(any_of(targets)) else {}
    return {name: narrow if name in on_gpus else _of_holders(name, query) for name in names}


def _targets(
    server: Prometheus, tables: Tables, names: list[str], query: Query, window: Window
) -> set[str] | None:
    """The scrape targets whose series name the query's nodes, holders or cards, in any label."""
    if not query.nodes or max(map(len, (query.nodes, query.holders, query.uuids))) > _MOST_NAMES:
        return None
    nodes = f"(?i)({any_of({short_name(node) for node in query.nodes})})([.:].*)?"
    patterns = dict.fromkeys((*tables.node_labels, *NODE_LABELS), nodes)
    exporters = {tables.by_name[name][0]: name for name in reversed(names)}
    for labels in (exporter.labels for exporter in exporters):
        patterns |= dict.fromkeys(labels.job, any_of({h.job for h in query.holders if h.job}))
        patterns |= dict.fromkeys(labels.pod, any_of({h.pod for h in query.holders if h.pod}))
        uuids = {form for uuid in query.uuids for form in (uuid, uuid.removeprefix("GPU-"))}
        patterns |= dict.fromkeys(labels.uuid, any_of(uuids))
    selectors = [
        server.selector("", {"__name__": any_of(names), label: pattern})
        for label, pattern in patterns.items()
        if pattern
    ]
    return server.targets(selectors, window)


def _of_holders(name: str, query: Query) -> dict[str, str]:
    """Most containers of a cluster hold no GPU, so these are narrowed where that can be done."""
    if not name.startswith(_OF_CONTAINERS):
        return {}
    facts = {
        "namespace": {each.namespace for each in query.holders if each.namespace},
        "pod": {each.pod for each in query.holders if each.pod},
    }
    return {"container": ".+"} | {
        label: any_of(values)
        for label, values in facts.items()
        if 0 < len(values) <= _MOST_NAMES and fits(any_of(values))
    }


class HistoryReader:
    """While the caller works on one chunk, the next is being fetched."""

    def __init__(self, server: Prometheus, plan: Plan, remarks: Remarks, margin: float) -> None:
        self._server = server
        self._plan = plan
        self._remarks = remarks
        self._margin = margin
        self._failures = 0

    def chunks(
        self, windows: Sequence[Window], progress: Progress
    ) -> Iterator[tuple[Window, Batch]]:
        total = sum(window.seconds for window in windows)
        pool = ThreadPoolExecutor(_REQUESTS_AT_ONCE)
        seconds, done, shown = float(_FIRST_CHUNK_SECONDS), 0.0, 0
        try:
            with progress("Reading samples", _PROGRESS_STEPS) as advance:
                window = _next(windows, -math.inf, seconds)
                pending = self._request(pool, window)
                while window:
                    batch = self._gather(pending)
                    seconds = self._next_length(seconds, batch)
                    if not batch.labels and self._is_crowded(_next(windows, window.end, seconds)):
                        seconds = _SHORTEST_LATER_SECONDS
                    going_on = self._failures < _MOST_FAILURES
                    following = _next(windows, window.end, seconds) if going_on else None
                    pending = self._request(pool, following)
                    yield window, batch
                    done += window.seconds
                    while shown < round(_PROGRESS_STEPS * done / total):
                        advance()
                        shown += 1
                    if not going_on and window.end < windows[-1].end:
                        self._problem(f"Nothing after {iso_utc(window.end)} could be read.")
                    window = following
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _request(self, pool: ThreadPoolExecutor, window: Window | None) -> list[Future[Batch]]:
        if window is None:
            return []
        wider = Window(window.start - self._margin, window.end + self._margin)
        return [pool.submit(self._server.samples, *metric, wider) for metric in self._plan.items()]

    def _gather(self, pending: list[Future[Batch]]) -> Batch:
        batches = []
        for future in pending:
            try:
                batches.append(future.result())
            except SourceError as error:
                self._problem(str(error))
                self._failures += _MOST_FAILURES if isinstance(error, ServerFailedError) else 1
                for other in pending:
                    other.cancel()
                # Without one of its signals, a busy card could pass for idle.
                return side_by_side([])
        self._failures = 0
        whole = side_by_side(batches)
        for doubt in whole.doubts:
            self._problem(f"{self._server.origin} gave a partial answer: {doubt}")
        return whole

    def _next_length(self, seconds: float, batch: Batch) -> float:
        # The samples may have begun only at the chunk's end.
        sampled_seconds = batch.frame.select(pl.max("time") - pl.min("time")).item() or 0
        rate = max(1, batch.frame.height) / (sampled_seconds + _USUAL_BEAT_SECONDS)
        fitting: float = SAMPLES_PER_CHUNK / rate - 2 * self._margin
        longest = min(_LONGEST_GROWTH * seconds, _LONGEST_CHUNK_SECONDS)
        return max(_SHORTEST_LATER_SECONDS, min(fitting, longest)) // 60 * 60

    def _is_crowded(self, window: Window | None) -> bool:
        """An empty chunk may be an outage, or older than the retention, with a whole fleet next."""
        if window is None or window.seconds <= _SHORTEST_LATER_SECONDS or self._failures:
            return False
        counts = (self._server.count_samples(*metric, window) for metric in self._plan.items())
        try:
            return any(total > SAMPLES_PER_CHUNK for total in accumulate(counts))
        except SourceError as error:  # Any other failure is for the reading itself to tell.
            return isinstance(error, TooLargeError)

    def _problem(self, message: str) -> None:
        self._remarks.problem("prometheus", message)


def _next(windows: Sequence[Window], after: float, seconds: float) -> Window | None:
    for window in windows:
        if window.end > after and window.seconds > 0:
            start = max(window.start, after)
            return Window(start, min(start + seconds, window.end))
    return None

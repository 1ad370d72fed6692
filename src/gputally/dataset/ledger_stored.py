"""The ledger from a store: sums of its lines. Only the hours that a window cuts are computed."""

from collections.abc import Callable
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING

from gputally.dataset.ledger_doubts import gaps_in, without_capacity
from gputally.model.calendar import Calendar
from gputally.model.errors import SourceError
from gputally.model.hangs import Hang
from gputally.model.input_span import span_text
from gputally.model.ledger import Account, Detail, LedgerEntries, Line
from gputally.model.line_details import add_labels
from gputally.model.window import Window, iso_utc, joined
from gputally.pipeline.ledger.hung import hung_lines
from gputally.sources.schedulers import SYSTEMS
from gputally.store.capacity import capacity_in
from gputally.store.hangs import hangs_in
from gputally.store.lines import Lines
from gputally.store.runs import Runs
from gputally.store.store import NO_SCHEDULER, Cluster, Store

if TYPE_CHECKING:
    from gputally.dataset.stored import StoredDataset
    from gputally.dataset.stored_cluster import StoredCluster


def stored_account(
    data: "StoredDataset", edges_of: Callable[[Window, Calendar], list[float]], detail: Detail
) -> Account:
    assert data.window
    store, chosen = data.store, {each.id for each in data.clusters}
    with store.database.reading():
        # Read again, so that how far they reach is of the same moment as their lines.
        clusters = [c for c in store.clusters() if c.id in chosen and c.system != NO_SCHEDULER]
        if not clusters:
            raise SourceError(
                "The store holds only telemetry, and a ledger needs a scheduler's runs."
            )
        window = _answerable(data, clusters, data.window)
        inner = (
            data.rounded_up(at) if at in data.prices.changes else data.rounded(at)
            for at in edges_of(window, store.calendar)[1:-1]
        )
        edges = sorted(
            {window.start, window.end, *(t for t in inner if window.start < t < window.end)}
        )
        entries = LedgerEntries()
        for cluster in clusters:
            _note_uncollected(data, cluster, window)
            entries.extend(_Reader(data, store, cluster, detail).entries(edges))
        without_nodes = {each.name for each in clusters if not Runs(store, each).has_snapshot()}
        unseen = {each.name: each.state.unseen for each in clusters}
        as_given = {each.name for each in clusters if each.state.saved_accounting}
        return Account(
            entries=entries,
            window=window,
            edges=edges,
            calendar=store.calendar,
            without_nodes=without_capacity(without_nodes, unseen, as_given, data.remarks),
            has_readings=any(each.state.has_buckets for each in clusters),
            asked=data.window,
            gaps={each.name: _gaps(data, each, data.window) for each in clusters},
            hides_runs=any(why for name, why in unseen.items() if name not in as_given),
            assumptions=[
                _from_files(each, store.calendar)
                for each in clusters
                if (each.state.files_from or data.window.end) < data.window.end
            ],
        )


def _from_files(cluster: Cluster, calendar: Calendar) -> str:
    text = f"Runs on {cluster.label} come from saved input, which is assumed to be complete."
    if span := cluster.state.files_span:
        text += f" It has {span_text(span, calendar)}."
    if any(each.source == cluster.system for each in cluster.state.problems):
        text += " Part of the latest file could not be read."
    if not SYSTEMS[cluster.system].TRAITS.has_accounting:
        text += " Those deleted before it was saved are missing."
    return text


def _gaps(data: "StoredDataset", cluster: Cluster, asked: Window) -> list[Window]:
    own = cluster.collected
    assert own
    # Collectors do not keep step, and one that is minutes behind the others leaves no gap.
    end = data.now if own.end > data.now - data.behind_seconds else own.end
    known = Window(own.start, cluster.state.unlisted_from or end)
    capacity = []
    if not SYSTEMS[cluster.system].TRAITS.has_accounting:
        # Saved input is assumed to be complete for the time that it covers.
        watched = joined([asked], Window(0, cluster.state.files_from or asked.end))
        capacity = [each for own in watched for each in capacity_in(data.store, cluster, own)]
    return joined([*gaps_in(asked, known, capacity), *cluster.state.between_files], asked)


def _answerable(data: "StoredDataset", clusters: list[Cluster], asked: Window) -> Window:
    collected = [window for each in clusters if (window := each.collected)]
    first, last = min(each.start for each in collected), max(each.end for each in collected)
    inside = Window(max(asked.start, first), min(asked.end, last))
    if inside.seconds <= 0:
        data.remarks.note(
            f"Nothing was collected in this window. The store covers {iso_utc(first)} to "
            f"{iso_utc(last)}; `gputally collect --since` goes further back."
        )
        return asked
    if inside != asked:
        data.remarks.note(
            f"The window is cut to what was collected, {iso_utc(first)} to {iso_utc(last)}."
        )
    return data.rounded_window(inside)


def _note_uncollected(data: "StoredDataset", cluster: Cluster, window: Window) -> None:
    own, state = cluster.collected, cluster.state
    if own and window.start < own.start < window.end:
        data.remarks.note(
            f"{cluster.label} is counted from {iso_utc(own.start)}, its first collection."
        )
    if state.unlisted_from and state.unlisted_from < window.end:
        data.remarks.note(
            f"Since {iso_utc(state.unlisted_from)} the history of {cluster.label} could not be "
            "read, so runs that came and went between two passes are missing."
        )


class _Reader:
    def __init__(
        self, data: "StoredDataset", store: Store, cluster: Cluster, detail: Detail
    ) -> None:
        self._data = data
        self._store = store
        self._cluster = cluster
        self._detail = detail
        self._lines = Lines(store, cluster, detail)

    def entries(self, edges: list[float]) -> LedgerEntries:
        entries = LedgerEntries(losses=self._lines.losses(Window(edges[0], edges[-1])))
        hangs = self._hangs(Window(edges[0], edges[-1]))
        for start, end in pairwise(edges):
            during = [each for each in hangs if each.start < end and each.end > start]
            own = self._segment(Window(start, end), during)
            for line in own.lines:
                line.start = start
            entries.extend(own)
        return entries

    def _segment(self, window: Window, hangs: list[Hang]) -> LedgerEntries:
        collected, around = self._cluster.collected, self._store.calendar.around
        entries = LedgerEntries()
        if collected is None or not collected.overlap_seconds(window.start, window.end):
            return entries
        start, end = max(window.start, collected.start), min(window.end, collected.end)
        first, last = around(start, "hour"), around(end, "hour")
        # Nothing lies beyond what is collected, so there a whole day's total will do.
        whole = Window(
            around(start, "day").start
            if start == collected.start
            else start
            if start == first.start
            else first.end,
            around(end, "day").end if end == collected.end else last.start,
        )
        if whole.seconds <= 0:
            return self._computed(Window(start, end), hangs)
        entries.lines = self._lines.sums(whole)
        if hangs:
            runs = Runs(self._store, self._cluster).known({each.identity for each in hangs})
            used = self._lines.of_runs(runs, whole)
            entries.lines += hung_lines(hangs, used, [whole.start, whole.end])
        entries.demand = self._lines.demand(whole)
        if self._detail.node:
            entries.lines = self._on_nodes(entries.lines, joined([whole], collected)[0])
        for cut in (Window(start, whole.start), Window(whole.end, end)):
            if cut.seconds > 0:
                entries.extend(self._computed(cut, hangs))
        return entries

    def _on_nodes(self, lines: list[Line], window: Window) -> list[Line]:
        from gputally.pipeline.cluster_facts import Wanted
        from gputally.pipeline.ledger.nodes import on_nodes

        [hours], _ = self._facts.sums(["hours"], window, Wanted(hours=True))
        return on_nodes(lines, hours)

    @cached_property
    def _facts(self) -> "StoredCluster":
        from gputally.dataset.stored_cluster import StoredCluster

        return StoredCluster(self._store, self._cluster, self._data.remarks)

    def _hangs(self, window: Window) -> list[Hang]:
        state = self._cluster.state
        if not state.has_buckets or state.hangs_until >= (state.reached_at or 0):
            return hangs_in(self._store, self._cluster, window)
        from gputally.dataset.hangs_stored import stored_hangs

        return stored_hangs(self._facts, window)

    def _computed(self, window: Window, hangs: list[Hang]) -> LedgerEntries:
        inputs = self._facts.inputs(window)
        entries = self._facts.ledger(inputs, window, self._data.remarks)
        entries.lines += hung_lines(hangs, entries.lines, [window.start, window.end])
        if self._detail.labels:
            add_labels(entries.lines, inputs.runs, self._detail.labels)
        if self._detail.node:
            entries.lines = self._on_nodes(entries.lines, window)
        return entries

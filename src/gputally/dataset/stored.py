"""A store in the place of the schedulers and of telemetry. `now` is its latest collection."""

import time
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from gputally.config.load import Config
from gputally.dataset.base import Dataset, FactQuery
from gputally.dataset.connect.schedulers import owner_keys
from gputally.dataset.live import LiveDataset
from gputally.model.calendar import Calendar
from gputally.model.capacity import PastNode
from gputally.model.errors import SourceError, UsageError
from gputally.model.ledger import Account, Detail
from gputally.model.progress import Progress, silent
from gputally.model.remarks import Problem
from gputally.model.runs import Run
from gputally.model.scheduler import RunQuery, Scheduler
from gputally.model.shifts import Shift, note_shifts
from gputally.model.telemetry import Telemetry
from gputally.model.units import SECONDS_PER_DAY, SECONDS_PER_HOUR, duration_text
from gputally.model.window import Window, iso_utc
from gputally.pipeline.capacity import past_nodes_of
from gputally.store.capacity import capacity_in
from gputally.store.doubles import doubles
from gputally.store.scheduler import StoredScheduler
from gputally.store.shifts import shifts_in
from gputally.store.store import NO_SCHEDULER, Cluster, Store

if TYPE_CHECKING:
    import polars as pl

    from gputally.dataset.episodes import Episodes
    from gputally.dataset.facts import Facts
    from gputally.dataset.run_rows import RunRows
    from gputally.dataset.stored_cluster import StoredCluster


class StoredDataset(Dataset):
    """The clusters of a store that the settings choose."""

    origin = "the store"
    every_cluster = ("all",)
    collected: Window
    behind_seconds = 900  # A cluster that is further behind the others is said to be so.

    def __init__(self, config: Config, location: str, progress: Progress = silent) -> None:
        super().__init__(config, progress)
        self.store = Store.for_reading(location)
        with self.store.database.closed_on_failure():
            self.clusters = _chosen(self, self.store)
        self.store.owner_keys = owner_keys(config)
        windows = [window for each in self.clusters if (window := each.collected)]
        self.collected = Window(min(w.start for w in windows), max(w.end for w in windows))
        self.now = self.collected.end
        self.simulated = self.store.simulated
        self._has_summed_samples = self.store.has_facts
        self._say_how_old()
        for note in (note for each in self.clusters for note in each.state.node_notes):
            self.remarks.note(note)
        if len(self.clusters) > 1 and not all(each.name for each in self.clusters):
            for double in doubles(self.store, named_too=False):
                self.remarks.note(double.advice)
        if ignored := sorted({"prometheus", "scrape"} & config.named):
            self.remarks.note(f"--{ignored[0]} is not read beside a store. Add --store none.")

    @property
    def has_sample_history(self) -> bool:
        return True

    @property
    def known_until(self) -> float:
        return self.collected.end

    @property
    def calendar(self) -> Calendar:
        return self.store.calendar

    def known_part(self, window: Window) -> Window:
        own = self.collected
        if not own.overlap_seconds(window.start, window.end):
            raise SourceError(
                f"The store holds {iso_utc(own.start)} to {iso_utc(own.end)}, and nothing of this "
                "window."
            )
        return Window(max(window.start, own.start), min(window.end, own.end))

    def live(self) -> Dataset:
        data = LiveDataset(self.config)
        data.remarks = self.remarks
        return data

    def collected_until(self) -> dict[str, float]:
        return {each.name or "": each.state.reached_at or 0 for each in self.clusters}

    def collector_problems(self) -> dict[str, list[Problem]]:
        return {each.name or "": each.state.problems for each in self.clusters}

    def stored_bytes(self) -> int:
        return self.store.database.size_bytes()

    def close(self) -> None:
        self.store.database.close()

    def run_rows(
        self,
        query: RunQuery,
        *,
        for_advice: bool = False,
        columns: Collection[str] = (),
        required: bool = True,
    ) -> "RunRows":
        from gputally.dataset.stored_history import stored_history

        self._note_shifts(query.window)
        stored = stored_history(self, query, with_advice=for_advice, columns=columns)
        return stored or super().run_rows(query, for_advice=for_advice, required=required)

    def ready_rows(self, cluster: str | None, window: Window) -> "pl.LazyFrame | None":
        from gputally.dataset.stored_history import digested

        own = (digested(self, each, window) for each in self.clusters if each.name == cluster)
        return next(own, None)

    def bucket_seconds(self, at: float) -> float:
        """The length of the coarsest buckets at that time."""
        states = [each.state for each in self.clusters]
        if any(at < each.daily_before for each in states):
            return SECONDS_PER_DAY
        return SECONDS_PER_HOUR if any(at < each.hourly_before for each in states) else 300

    def past_nodes(self, window: Window) -> dict[str | None, list[PastNode]]:
        """Only over the time that was collected."""
        today = {(each.system, each.cluster): each.nodes for each in self.snapshots(required=False)}
        return {
            each.name: past_nodes_of(
                capacity_in(self.store, each, window),
                today.get((each.system, each.name), ()),
                window,
            )
            for each in self.clusters
            if each.system != NO_SCHEDULER
        }

    @cached_property
    def readers(self) -> list["StoredCluster"]:
        from gputally.dataset.stored_cluster import StoredCluster

        return [StoredCluster(self.store, each, self.remarks) for each in self.clusters]

    def account(
        self, edges_of: Callable[[Window, Calendar], list[float]], detail: Detail | None = None
    ) -> Account:
        from gputally.dataset.ledger_stored import stored_account

        self._note_shifts(self.window)
        return stored_account(self, edges_of, detail or Detail())

    def rounded(self, at: float) -> float:
        """To the nearest edge of a coarse bucket, so that adjoining windows still adjoin."""
        around = self._coarse_bucket(at)
        return min(around.start, around.end, key=lambda edge: abs(edge - at)) if around else at

    def rounded_up(self, at: float) -> float:
        """To the next edge of a coarse bucket. For prices: a bucket has the one at its start."""
        around = self._coarse_bucket(at)
        return around.end if around and around.start < at else at

    def rounded_window(self, asked: Window) -> Window:
        """Where only hourly or daily buckets are left, it is rounded to them, with a note."""
        first, last = self.collected.start, self.collected.end
        start, end = (
            min(last, max(first, self.rounded(at))) if first < at < last else at
            for at in (asked.start, asked.end)
        )
        if start >= end:
            around = self._coarse_bucket(asked.start) or asked
            start, end = max(first, around.start), min(last, self.rounded_up(asked.end))
        if Window(start, end) != asked:
            grain = "days" if self.bucket_seconds(asked.start) == SECONDS_PER_DAY else "hours"
            self.remarks.note(
                f"That far back the store keeps whole {grain}, so the window is rounded to "
                f"{iso_utc(start)} to {iso_utc(end)}."
            )
        return Window(start, end)

    def _coarse_bucket(self, at: float) -> Window | None:
        if (seconds := self.bucket_seconds(at)) < SECONDS_PER_HOUR:
            return None
        return self.store.calendar.around(at, "day" if seconds == SECONDS_PER_DAY else "hour")

    def episodes(
        self, window: Window | None, nodes: Sequence[str] = (), *, critical_only: bool = False
    ) -> "Episodes":
        from gputally.dataset.episodes import Episodes
        from gputally.dataset.episodes_stored import StoredEpisodes

        return Episodes(
            self, window, nodes, lambda _, limits: StoredEpisodes(self, limits), critical_only
        )

    def server_hours(self, window: Window) -> "pl.DataFrame | None":
        if not (clusters := [each for each in self.clusters if each.state.has_servers]):
            return None
        from gputally.dataset.servers import stored_server_hours

        return stored_server_hours(self.store, clusters, self.rounded_window(window), self.remarks)

    def _facts(self, query: FactQuery) -> "Facts":
        from gputally.dataset.stored_facts import StoredFacts

        self._note_shifts(query.window, query.runs)
        return StoredFacts(self, query)

    def _note_shifts(self, window: Window | None, runs: Sequence[Run] | None = None) -> None:
        found: dict[int, Shift] = {}
        for each in self.clusters:
            found |= shifts_in(self.store, each, window or self.collected)
        if found and runs is not None:
            from gputally.model.facts import run_number

            found = {number: found[number] for number in map(run_number, runs) if number in found}
        note_shifts(found.values(), self.remarks)

    def _open_schedulers(self) -> list[Scheduler]:
        return [
            StoredScheduler(self.store, [each for each in self.clusters if each.system == system])
            for system in dict.fromkeys(each.system for each in self.clusters)
            if system != NO_SCHEDULER
        ]

    def _open_telemetry(self) -> Telemetry | None:
        if not any(each.state.has_buckets for each in self.clusters):
            return None
        from gputally.store.telemetry import StoredTelemetry

        blocks = [each.blocks for each in self.readers if each.cluster.state.has_buckets]
        return StoredTelemetry(self.store, blocks, self.remarks)

    def _why_no_scheduler(self) -> str:
        return "The store holds only telemetry. Run `gputally collect` where a scheduler is."

    def _why_cluster_is_unread(self) -> str:
        return "It is not in the store."

    def _say_how_old(self) -> None:
        end, age = self.now, duration_text(max(0.0, time.time() - self.now))
        self.remarks.note(f"From the store, collected up to {iso_utc(end)} ({age} ago).")
        for each in self.clusters:
            if (reached_at := each.state.reached_at or 0) < end - self.behind_seconds:
                self.remarks.note(f"{each.label} was last collected at {iso_utc(reached_at)}.")


def _chosen(data: Dataset, store: Store) -> list[Cluster]:
    clusters = [each for each in store.clusters() if each.collected]
    if not clusters:
        raise SourceError(f"Nothing has been collected into {store.place}. Run `gputally collect`.")
    system, names = data.settings.scheduler, data.settings.cluster
    held = ", ".join(f"{each.label} ({each.system})" for each in clusters)
    chosen = [each for each in clusters if system in (None, "none", each.system)]
    if names and "all" not in names:
        chosen = [each for each in chosen if each.name in names]
        if missing := set(names) - {each.name for each in chosen}:
            raise UsageError(f"--cluster: the store has no {min(missing)!r}. It has: {held}.")
    if not chosen:
        raise UsageError(f"--scheduler: the store has no {system} cluster. It has: {held}.")
    return chosen

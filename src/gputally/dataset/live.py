"""The schedulers and the telemetry themselves, or their saved replies."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from threading import Thread
from typing import TYPE_CHECKING

from gputally.config.load import Config
from gputally.dataset.base import Dataset, FactQuery, PrometheusSearch
from gputally.dataset.connect.schedulers import open_schedulers
from gputally.model.progress import Progress, silent
from gputally.model.runs import Run
from gputally.model.scheduler import Reply, RunQuery, Scheduler
from gputally.model.window import Window
from gputally.sources.schedulers import SYSTEMS

if TYPE_CHECKING:
    from concurrent.futures import Future

    import polars as pl

    from gputally.dataset.episodes import Episodes
    from gputally.dataset.facts import Facts
    from gputally.model.calendar import Calendar
    from gputally.model.ledger import Account, Detail
    from gputally.model.telemetry import Telemetry
    from gputally.model.usage import Usage
    from gputally.sources.telemetry.feed import ExporterFeed

NO_SCHEDULER = (
    "No scheduler was found: Slurm's scontrol and sacct are not on PATH, and there is no "
    "kubeconfig. Run gputally on a login node, set slurm-path in the config, give --kubeconfig, "
    "or read saved output with --from. To see it work without a cluster, run `gputally demo`."
)


class LiveDataset(Dataset):
    def __init__(self, config: Config, progress: Progress = silent) -> None:
        super().__init__(config, progress)
        self.offline = bool(self.settings.saved)
        self.current = not self.offline
        self.origin = "the saved input" if self.offline else "the scheduler"
        self._replies: list[Reply] = []
        self._prefetched: dict[RunQuery, Future[list[Run]]] = {}
        if self.offline:
            self._load_saved()

    @cached_property
    def window(self) -> Window | None:
        return self.recorded_window if self.offline and not self.window_given else super().window

    @cached_property
    def feed(self) -> ExporterFeed | None:
        """The samples before they are cleaned."""
        from gputally.dataset.connect.telemetry import open_feed

        return open_feed(self)

    @property
    def telemetry_or_local(self) -> Telemetry | None:
        if self.telemetry or self.offline:
            return self.telemetry
        from gputally.dataset.connect.telemetry import cleaned, own_cards

        feed = self.once(own_cards)
        return cleaned(feed, self) if feed else None

    @property
    def prometheus_search(self) -> PrometheusSearch:
        from gputally.dataset.connect.telemetry import search_prometheus

        return self.once(search_prometheus) if self.may_find_prometheus else PrometheusSearch()

    @property
    def has_sample_history(self) -> bool:
        return bool(self.settings.prometheus or self.prometheus_search.found)

    def first_sample_at(self, window: Window) -> float | None:
        return self.feed.first_sample_at(window) if self.feed else None

    def saved(self, source: str) -> list[Reply]:
        return [reply for reply in self._replies if reply.source == source]

    def prefetch(self, query: RunQuery) -> None:
        from concurrent.futures import Future

        future: Future[list[Run]] = Future()

        def fetch() -> None:
            try:
                future.set_result(Dataset.history(self, query))
            except BaseException as error:
                future.set_exception(error)

        self._prefetched[query] = future
        Thread(target=fetch, daemon=True).start()  # A pool's thread would hold up Ctrl-C.

    def history(self, query: RunQuery, *, required: bool = True) -> list[Run]:
        future = self._prefetched.pop(query, None)
        return future.result() if future else super().history(query, required=required)

    def live(self) -> Dataset:
        return self

    def account(
        self, edges_of: Callable[[Window, Calendar], list[float]], detail: Detail | None = None
    ) -> Account:
        from gputally.dataset.ledger_live import live_account

        return live_account(self, edges_of, detail)

    def stored_usage(self, runs: Sequence[Run], *, thorough: bool = False) -> list[Usage]:
        if self.settings.use_external_db:
            from gputally.dataset.connect.jobstats import add_external_summaries

            add_external_summaries(self, runs)
        return super().stored_usage(runs, thorough=thorough)

    def episodes(
        self, window: Window | None, nodes: Sequence[str] = (), *, critical_only: bool = False
    ) -> Episodes:
        from gputally.dataset.episodes import Detected, Episodes

        return Episodes(self, window, nodes, Detected, critical_only)

    def server_hours(self, window: Window) -> pl.DataFrame | None:
        from gputally.dataset.servers import live_server_hours

        return live_server_hours(self.feed, window, self.remarks) if self.feed else None

    def may_serve(self, runs: Sequence[Run], window: Window) -> bool:
        return bool(self.feed and self.feed.may_serve(runs, window))

    def _facts(self, query: FactQuery) -> Facts:
        from gputally.dataset.live_facts import LiveFacts

        return LiveFacts(self, query)

    def _open_schedulers(self) -> list[Scheduler]:
        return open_schedulers(self)

    def _open_telemetry(self) -> Telemetry | None:
        from gputally.dataset.connect.telemetry import cleaned

        return cleaned(self.feed, self) if self.feed else None

    def _load_saved(self) -> None:
        from gputally.sources.saved import read_saved

        saved = read_saved(self.settings.saved, self.settings.fields, self.remarks)
        self._replies = saved.replies
        self.simulated = any(recording.simulated for recording in saved.recordings)
        self.anonymized = any(recording.anonymized for recording in saved.recordings)
        for problem in (each for recording in saved.recordings for each in recording.problems):
            self.remarks.problem(problem.source, f"When it was recorded: {problem.message}")
        if saved.recordings:
            latest = max(saved.recordings, key=lambda recording: recording.taken_at)
            self.now = latest.taken_at
            self.recorded_window = latest.window if len(self.settings.saved) == 1 else None

    def _why_no_scheduler(self) -> str:
        if self.settings.scheduler == "none":
            return "This report needs a scheduler, and --scheduler is none. Leave that option out."
        if self.offline:
            return (
                "The saved input holds nothing from a scheduler. Add --from with the output of "
                "scontrol, sacct or `kubectl get`, or name a live one with --scheduler."
            )
        return NO_SCHEDULER

    def _why_cluster_is_unread(self) -> str | None:
        reachable = self.offline or any(
            SYSTEMS[each.system].TRAITS.reaches_any_cluster for each in self.schedulers
        )
        return None if reachable else "Name its kubeconfig context with --cluster."

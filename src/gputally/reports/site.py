"""Everything that a report may ask: the settings, and the sources that they lead to."""

import os
import time
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from msgspec.structs import replace

from gputally.config.load import Config
from gputally.model.errors import SourceError, UsageError
from gputally.model.fleet import Snapshot
from gputally.model.progress import Progress, silent
from gputally.model.remarks import Remarks
from gputally.model.report import Report, Table
from gputally.model.runs import Run
from gputally.model.scheduler import Reply, RunQuery, Scheduler
from gputally.model.units import SECONDS_PER_DAY
from gputally.model.window import Window, parse_instant

if TYPE_CHECKING:
    from gputally.reports.connect.store import Stored

T = TypeVar("T")

NO_SCHEDULER = (
    "No scheduler was found: Slurm's scontrol and sacct are not on PATH, and there is no "
    "kubeconfig. Run gputally on a login node, set slurm-path in the config, give --kubeconfig, "
    "or read saved output with --from. To see it work without a cluster, run `gputally demo`."
)


class Site:
    """Made anew for each report: it has one `now`, and gathers that report's remarks."""

    def __init__(self, config: Config, *, progress: Progress = silent, live: bool = False) -> None:
        """With a store, every source is the store and `now` is its latest collection.

        `live` is for work on the systems themselves, such as collecting or cancelling.
        """
        self.config = config
        self.settings = config.settings
        self.progress = progress
        self.remarks = Remarks()
        self.now = time.time()
        self.simulated = False
        self.anonymized = False
        self.offline = bool(self.settings.saved)  # Live systems are then read only if named.
        self._replies: list[Reply] = []
        self._recorded_window: Window | None = None
        self._opened: dict[Callable[[Site], Any], Any] = {}
        self.stored: Stored | None = None
        if self.offline:
            self._load_saved()
        elif not live and self._wants_store():
            self.read_store()

    @property
    def store_location(self) -> str | None:
        """The store that the settings name, or else the default one, which may not exist."""
        if named := self.settings.store:
            return None if named.lower() == "none" else str(named)
        home = os.environ.get("XDG_DATA_HOME") or Path("~/.local/share").expanduser()
        return str(Path(home, "gputally/store.db"))

    @property
    def has_default_store(self) -> bool:
        """It exists, and no other source of history is named on the command line."""
        others = {"prometheus", "scrape", "kubeconfig"} & self.config.named
        unnamed = not (self.settings.store or self.offline or others)
        return unnamed and os.access(self.store_location or "", os.R_OK)

    @property
    def collected_at(self) -> float | None:
        return self.stored.collected.end if self.stored else None

    def read_store(self) -> None:
        """From here on the store stands in for the schedulers and for telemetry."""
        from gputally.reports.connect.store import Stored

        self.stored = Stored(self)
        self.now = self.stored.collected.end
        self.simulated = self.stored.store.simulated
        self.schedulers = self.stored.schedulers
        self._opened.clear()
        self.__dict__.pop("window", None)

    def saved(self, source: str) -> list[Reply]:
        """What --from holds for slurm, kubernetes or telemetry."""
        return [reply for reply in self._replies if reply.source == source]

    def source(self, connect: Callable[["Site"], T]) -> T:
        """`connect(self)`, called once."""
        if connect not in self._opened:
            self._opened[connect] = connect(self)
        return cast(T, self._opened[connect])

    @cached_property
    def schedulers(self) -> list[Scheduler]:
        from gputally.reports.connect import kubernetes, slurm

        wanted = self.settings.scheduler
        other = kubernetes.connect(self) if wanted in (None, "kubernetes") else None
        taken = other.clusters if other else ()
        # Slurm cannot list its clusters without a call, so it gets the names that are left.
        left = tuple(name for name in self.settings.cluster if name not in taken)
        use_slurm = wanted in (None, "slurm") and (left or not self.settings.cluster)
        return [each for each in (slurm.connect(self, left) if use_slurm else None, other) if each]

    def scheduler(self, system: str) -> Scheduler:
        return next(each for each in self.schedulers if each.system == system)

    def ask(self, question: Callable[[Scheduler], list[T]], *, required: bool = True) -> list[T]:
        """Ask every scheduler. One that fails is a problem; if all do and it is required, fail."""
        answers: list[T] = []
        failures: dict[str, str] = {}
        for scheduler in self.schedulers:
            try:
                answers += question(scheduler)
            except SourceError as error:
                failures[scheduler.system] = str(error)
        if required and len(failures) == len(self.schedulers):
            raise SourceError("\n".join(failures.values()) or self._why_no_scheduler())
        for system, message in failures.items():
            self.remarks.problem(system, message)
        return answers

    def snapshots(self, *, check_access: bool = False, required: bool = True) -> list[Snapshot]:
        return self.ask(lambda each: each.snapshots(check_access=check_access), required=required)

    def history(self, query: RunQuery, *, required: bool = True) -> list[Run]:
        claimed = {name for each in self.schedulers for name in each.clusters}
        unclaimed = [name for name in query.clusters if name not in claimed]
        claimed.add("all")

        def own_history(scheduler: Scheduler) -> list[Run]:
            # Saved input may not know its cluster's name, and Slurm can reach any by name.
            takes_any = self.offline or scheduler.system == "slurm"
            own = [name for name in query.clusters if name in scheduler.clusters]
            own += unclaimed if takes_any else []
            if query.clusters and not own and "all" not in query.clusters:
                return []
            return scheduler.history(replace(query, clusters=tuple(own)))

        systems = {each.system for each in self.schedulers}
        if systems and (self.stored or "slurm" not in systems) and not self.offline:
            remedy = "Name its kubeconfig context with --cluster."
            for name in sorted(set(unclaimed) - claimed):
                why = "It is not in the store." if self.stored else remedy
                self.remarks.problem("config", f"Cluster {name} was not read. {why}")
        return self.ask(own_history, required=required)

    def find(self, run_id: str) -> list[Run]:
        runs = self.ask(lambda each: each.find(run_id))
        if not runs:
            place = "the saved input" if self.offline else "the scheduler"
            place = "the store" if self.stored else place
            of_pods = "/" not in run_id and all(s.system == "kubernetes" for s in self.schedulers)
            doubt = "other people's jobs may be private"
            doubt = "write it as NAMESPACE/POD or NAMESPACE/KIND/NAME" if of_pods else doubt
            raise SourceError(
                "\n".join(
                    [
                        f"{run_id!r} is not known to {place}. Check the id and --cluster; "
                        f"{doubt}. `gputally workloads -u NAME --since 7d` lists ids.",
                        *(problem.message for problem in self.remarks.problems),
                    ]
                )
            )
        return runs

    @property
    def window_given(self) -> bool:
        return bool(self.settings.since or self.settings.until)

    @cached_property
    def window(self) -> Window | None:
        """What history reports cover. None: all that the saved input holds."""
        settings = self.settings
        if self.offline and not self.window_given:
            return self._recorded_window
        end = _instant("until", settings.until or "now", self.now)
        if settings.since:
            start = _instant("since", settings.since, end)
        else:
            start = 0 if self.offline else max(0, end - settings.days * SECONDS_PER_DAY)
        if start >= end:
            raise UsageError("--since is not before --until, so the window is empty. Swap them.")
        return Window(start, end)

    def report(self, name: str, title: str, tables: list[Table], **more: Any) -> Report:
        """`more` takes Report's other fields: headline, window, main_table, as_of."""
        return Report(
            name=name,
            title=title,
            tables=tables,
            problems=self.remarks.problems,
            notes=self.remarks.notes,
            simulated=self.simulated,
            **{"as_of": self.now, **more},
        )

    def _wants_store(self) -> bool:
        if self.settings.store:
            return self.store_location is not None
        telemetry = self.settings.prometheus or self.settings.scrape
        return self.has_default_store and not telemetry and not self.schedulers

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
            if len(self.settings.saved) == 1:
                self._recorded_window = latest.window

    def _why_no_scheduler(self) -> str:
        if self.stored:
            return "The store holds only telemetry. Run `gputally collect` where a scheduler is."
        if self.settings.scheduler == "none":
            return "This report needs a scheduler, and --scheduler is none. Leave that option out."
        if self.offline:
            return (
                "The saved input holds nothing from a scheduler. Add --from with the output of "
                "scontrol, sacct or `kubectl get`, or name a live one with --scheduler."
            )
        return NO_SCHEDULER


def _instant(option: str, text: str, counting_back_from: float) -> float:
    try:
        return parse_instant(text, counting_back_from=counting_back_from)
    except ValueError as error:
        raise UsageError(f"--{option}: {error}.") from None

"""What a report may ask, whether the facts are live, saved or stored."""

from __future__ import annotations

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

from msgspec import Struct
from msgspec.structs import replace

from gputally.config.load import Config
from gputally.model.asker import Asker, KnowsOwnNamespaces, login_name
from gputally.model.calendar import Calendar
from gputally.model.checks import Check
from gputally.model.errors import SourceError, UnknownWorkload, UsageError
from gputally.model.fleet import Snapshot
from gputally.model.prices import PriceList
from gputally.model.progress import Progress
from gputally.model.remarks import Problem, Remarks
from gputally.model.report import Report, Table
from gputally.model.runs import Run
from gputally.model.scheduler import Reply, RunQuery, Scheduler
from gputally.model.units import SECONDS_PER_DAY
from gputally.model.window import Window, checked_length, iso_utc, parse_instant
from gputally.sources.schedulers import SYSTEMS, leading

# `free` starts through this module, so what only other reports need is imported where it is used.
if TYPE_CHECKING:
    import polars as pl

    from gputally.dataset.episodes import Episodes
    from gputally.dataset.facts import Facts
    from gputally.dataset.run_rows import RunRows
    from gputally.model.capacity import PastNode
    from gputally.model.holdings import Holding
    from gputally.model.ledger import Account, Detail
    from gputally.model.telemetry import Telemetry
    from gputally.model.usage import Usage

T = TypeVar("T")


class FactQuery(Struct, frozen=True):
    window: Window | None  # None: each run's whole life.
    runs: Sequence[Run] | None = None  # None: all that held GPUs in the window.
    nodes: tuple[str, ...] = ()  # Empty: all.
    hosts: bool = True  # CPUs and host memory are read.
    finer: bool = True  # So are model.usage.FINER.
    series_window: Window | None = None  # Usages get series over it, for a chart.
    thorough: bool = False  # The scheduler is asked for all that it knows, which is slow per run.
    advice: bool = False  # The table of runs has pipeline.advice_table's columns too.
    columns: tuple[str, ...] = ()  # Of the table of runs: a store may leave out all others.
    owners: tuple[str, ...] = ()  # Others' runs may be left out. Only for use with `where`.
    hours: bool = True  # False spares their work where they will not be asked for.
    sampled: bool = True  # False where only held hours and costs matter: no sample need be read.


class PrometheusSearch(Struct, frozen=True):
    found: str | None = None  # A URL, as the setting `prometheus` takes it.
    check: Check | None = None  # What was chosen, or why nothing was.


class Dataset(ABC):
    """Opened anew for each report: it has one `now`, and gathers that report's remarks."""

    origin: str  # For messages: "the store".
    offline = False  # It is saved input. Live systems are then read only if they are named.
    current = False  # It shows the systems as they are now, so actions may rest on it.
    collected: Window | None = None  # The only time that it can tell of, where that is limited.
    every_cluster: tuple[str, ...] = ()  # The widest choice of clusters that costs nothing more.
    recorded_window: Window | None = None  # Of saved input, where it says what it covers.
    served = False  # It is read for others, so this process's own quotas say nothing of theirs.
    telemetry_timeout: float | None = None  # In seconds, for a report that must not wait long.
    # Any tenant can label a Service, so only `dispatch.answer` sets this, for read-only reports.
    may_find_prometheus = False
    own_cards_first = False  # This machine's cards go before a Prometheus that is only found.
    simulated = False
    anonymized = False
    _has_summed_samples = False  # So a run's samples cost hardly more than its summary.

    def __init__(self, config: Config, progress: Progress) -> None:
        self.config = config
        self.settings = config.settings
        self.progress = progress
        self.remarks = Remarks()
        self.now = time.time()
        # Called with the runs and snapshots that are read, and whether they were asked for by id.
        self.on_read: Callable[[Sequence[object], bool], None] = lambda found, by_id: None
        self._memo: dict[Callable[[Dataset], Any], Any] = {}

    @cached_property
    def schedulers(self) -> list[Scheduler]:
        return self._open_schedulers()

    @cached_property
    def telemetry(self) -> Telemetry | None:
        return self._open_telemetry()

    @property
    def prometheus_search(self) -> PrometheusSearch:
        """Empty unless `may_find_prometheus` is set and the settings name no telemetry."""
        return PrometheusSearch()

    @cached_property
    def asker(self) -> Asker:
        """Whoever runs this process. A server puts its viewer here."""
        knowing = (each for each in self.schedulers if isinstance(each, KnowsOwnNamespaces))
        return Asker(login_name(), frozenset(n for each in knowing for n in each.own_namespaces()))

    @property
    def telemetry_or_local(self) -> Telemetry | None:
        """Or else this machine's own cards. They have no history, so runs never use them."""
        return self.telemetry

    @property
    @abstractmethod
    def has_sample_history(self) -> bool:
        """Whether its telemetry reaches up to `now`, unlike a scrape or a saved file."""

    def bucket_seconds(self, at: float) -> float:
        """The length of the coarsest readings at that time; 0 where they are single samples."""
        return 0

    def collected_until(self) -> dict[str, float]:
        """By cluster: how far a collector has got. Empty where nothing is stored."""
        return {}

    def collector_problems(self) -> dict[str, list[Problem]]:
        """By cluster: what its collector could not read in its latest pass."""
        return {}

    @property
    def known_until(self) -> float:
        """It knows of nothing later, however long one waits."""
        return math.inf

    def known_part(self, window: Window) -> Window:
        """Raises SourceError if it can tell of none of the window."""
        return window

    def first_sample_at(self, window: Window) -> float | None:
        """Perhaps a little early. None if the window has no samples."""
        return None

    def without_empty_start(
        self, window: Window, runs: Iterable[Run], longest_days: float
    ) -> Window:
        """A window that is empty for longer than that begins with its first run or sample."""
        from gputally.model.allocations import allocation_of

        if window.seconds <= longest_days * SECONDS_PER_DAY:
            return window
        starts = [each.start for run in runs if (each := allocation_of(run, self.now, window))]
        starts += filter(None, [self.first_sample_at(window)])
        first = min(starts, default=window.end - self.settings.days * SECONDS_PER_DAY)
        if first - window.start <= longest_days * SECONDS_PER_DAY:
            return window
        self.remarks.note(f"Nothing is known before {iso_utc(first)}, so the window starts there.")
        return Window(first, window.end)

    def over(self, window: Window, now: float | None = None) -> Self:
        """The same sources and remarks for another window, and perhaps as of an earlier time."""
        from copy import copy

        other = copy(self)
        other.window, other.now = window, now or self.now
        return other

    def stored_bytes(self) -> int:
        return 0

    def saved(self, source: str) -> list[Reply]:
        """What --from holds for slurm, kubernetes or telemetry."""
        return []

    @abstractmethod
    def live(self) -> Dataset:
        """The systems themselves, for actions. Its remarks are this dataset's."""

    def close(self) -> None:  # noqa: B027 - only a store has anything to close
        pass

    def once(self, compute: Callable[[Dataset], T]) -> T:
        """`compute(self)`, called once."""
        if compute not in self._memo:
            self._memo[compute] = compute(self)
        return cast(T, self._memo[compute])

    @cached_property
    def prices(self) -> PriceList:
        own = self.settings
        return PriceList(
            own.prices,
            own.price_overrides,
            own.currency,
            list_prices=own.list_prices,
            calendar=self.calendar,
        )

    @property
    def calendar(self) -> Calendar:
        """By which days and months are counted."""
        return Calendar()

    def scheduler(self, system: str) -> Scheduler:
        return next(each for each in self.schedulers if each.system == system)

    def cluster_to_name(self, system: str, cluster: str | None) -> str | None:
        """For a command that is shown. None where it would reach that cluster anyway."""
        chosen = self.settings.cluster  # The default cluster may have such a name too.
        return cluster if chosen or len(self.scheduler(system).clusters) > 1 else None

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
        self.on_read(answers, False)
        return answers

    def ask_if_known(self, question: Callable[[Scheduler], list[T]]) -> list[T]:
        """Saved input may hold jobs without nodes, or nodes without jobs, and that is no fault."""

        def ask(scheduler: Scheduler) -> list[T]:
            try:
                return question(scheduler)
            except SourceError:
                if self.saved(scheduler.system):
                    return []
                raise

        return self.ask(ask, required=False)

    def snapshots(self, *, required: bool = True, **options: bool) -> list[Snapshot]:
        """`options` are those of `Scheduler.snapshots`."""
        return self.ask(lambda each: each.snapshots(**options), required=required)

    def past_nodes(self, window: Window) -> dict[str | None, list[PastNode]]:
        """By cluster: each GPU node over the parts of the window in which it existed, oldest first.

        It includes nodes that have left. A node has a new entry wherever its facts changed.
        """
        from gputally.dataset.clusters import ClusterState
        from gputally.pipeline.capacity import assumed_throughout

        found = {}
        for each in self.snapshots():
            state = ClusterState(self.scheduler(each.system), each.cluster, each)
            past = state.past_nodes(window, self.remarks)
            past = assumed_throughout(each.nodes, window) if past is None else past
            found[each.cluster] = sorted(past, key=lambda node: node.start)
        return found

    def history(self, query: RunQuery, *, required: bool = True) -> list[Run]:
        claimed = {name for each in self.schedulers for name in each.clusters}
        unclaimed = [name for name in query.clusters if name not in claimed]

        def own_history(scheduler: Scheduler) -> list[Run]:
            # Saved input may not know its cluster's name.
            takes_any = self.offline or SYSTEMS[scheduler.system].TRAITS.reaches_any_cluster
            own = [name for name in query.clusters if name in scheduler.clusters]
            own += unclaimed if takes_any else []
            if query.clusters and not own and "all" not in query.clusters:
                return []
            return scheduler.history(replace(query, clusters=tuple(own)))

        for name in sorted(set(unclaimed) - {"all"}) if self.schedulers else ():
            if why := self._why_cluster_is_unread():
                self.remarks.problem("config", f"Cluster {name} was not read. {why}")
        return self.ask(own_history, required=required)

    def prefetch(self, query: RunQuery) -> None:  # noqa: B027 - only a scheduler is slow to answer
        """Says that `history` or `run_rows` will be asked this."""

    def run_rows(
        self,
        query: RunQuery,
        *,
        for_advice: bool = False,
        columns: Collection[str] = (),
        required: bool = True,
    ) -> RunRows:
        """`history` as a table, with the figures that are known without reading anything more.

        `for_advice` adds pipeline/advice_table.py's columns, and may leave out runs without GPUs.
        With `columns`, the others may be left out.
        """
        from gputally.dataset.run_rows import unmeasured_rows

        return unmeasured_rows(self.history(query, required=required), for_advice=for_advice)

    def ready_rows(self, cluster: str | None, window: Window) -> pl.LazyFrame | None:
        """Those of a cluster's `run_rows` for advice that cost no more than a scan."""
        return None

    def everybodys_runs(self, systems: Iterable[str], window: Window) -> list[Run] | None:
        """None where other people's runs may be hidden."""
        query = RunQuery(window=window, detailed=False, everybodys=True)
        try:
            return [run for system in systems for run in self.scheduler(system).history(query)]
        except SourceError:
            return None

    def find(self, run_id: str, *, by_name: bool = True) -> list[Run]:
        from gputally.model.dating import as_it_was

        runs = self.ask(lambda each: each.find(run_id))
        if not runs and by_name and (named := self._id_named(run_id)):
            runs = self.ask(lambda each: each.find(named))
        if not runs:
            systems = set() if "/" in run_id else {each.system for each in self.schedulers}
            doubt = leading(systems).TRAITS.id_doubt
            raise UnknownWorkload(
                "\n".join(
                    [
                        f"{run_id!r} is not known to {self.origin}. Check the id and --cluster; "
                        f"{doubt}. `gputally workloads -u NAME --since 7d` lists ids.",
                        *(problem.message for problem in self.remarks.problems),
                    ]
                ),
                is_certain=not self.remarks.problems,
            )
        if self.window_given and self.window:
            runs = [as_it_was(run, self.window.end) for run in runs]
        self.on_read(runs, True)
        return runs

    def _id_named(self, name: str) -> str | None:
        from gputally.dataset.names import is_job_number, only_id_named

        def history(scheduler: Scheduler) -> list[Run]:
            # A mistyped job number is not worth reading all of the accounting.
            is_number = is_job_number(name) and SYSTEMS[scheduler.system].TRAITS.has_accounting
            return [] if is_number else scheduler.history(RunQuery(window=self.window))

        with self.remarks.muted():
            return only_id_named(name, self.ask(history, required=False))

    def facts(self, window: Window | None, runs: Sequence[Run] | None = None, **more: Any) -> Facts:
        """`more` takes FactQuery's other fields."""
        return self._facts(FactQuery(window, runs, **more))

    @abstractmethod
    def server_hours(self, window: Window) -> pl.DataFrame | None:
        """model.serving's facts by the hour. None where there are none."""

    def may_serve(self, runs: Sequence[Run], window: Window) -> bool:
        """False if it is quickly found that no model server's metrics are of these runs."""
        return True

    def holdings(self, window: Window, nodes: Sequence[str] = ()) -> list[Holding]:
        return self.facts(window, nodes=tuple(nodes), hours=False).holdings()

    @abstractmethod
    def episodes(
        self, window: Window | None, nodes: Sequence[str] = (), *, critical_only: bool = False
    ) -> Episodes:
        """The faults of those nodes' cards, or of all cards. `critical_only` spares work."""

    @abstractmethod
    def account(
        self, edges_of: Callable[[Window, Calendar], list[float]], detail: Detail | None = None
    ) -> Account:
        """The ledger of the window, with a line for each period between two edges."""

    def stored_usage(self, runs: Sequence[Run], *, thorough: bool = False) -> list[Usage]:
        """What the schedulers' side knows of each run's use: mostly its summary."""
        stored = {}
        for system in {run.system for run in runs}:
            own = [run for run in runs if run.system == system]
            stored[system] = iter(self.scheduler(system).stored_usage(own, thorough=thorough))
        return [next(stored[run.system]) for run in runs]

    def measure(
        self,
        runs: Sequence[Run],
        *,
        window: Window | None = None,
        samples: bool = False,
        thorough: bool = False,
        hosts: bool = True,
        **more: Any,
    ) -> list[Usage]:
        """As `facts(...).usages`, but a complete summary spares its run's samples, unless the
        window cuts the run or `samples` or `thorough` is set."""
        from gputally.model.allocations import is_cut
        from gputally.model.figures import figures_of

        usages = self.stored_usage(runs, thorough=thorough)
        if self.telemetry is None:
            return usages

        samples |= self._has_summed_samples

        def needs_samples(run: Run, stored: Usage) -> bool:
            if run.gpus == 0:
                return hosts and (samples or thorough or not stored.hosts)
            if samples or thorough or is_cut(run, window):
                return True
            figures = figures_of(run, stored)
            return not figures.util_devices or figures.util_devices < figures.devices

        if places := [n for n, run in enumerate(runs) if needs_samples(run, usages[n])]:
            facts = self.facts(window, [runs[n] for n in places], hosts=hosts, hours=False, **more)
            facts.summaries = [usages[n] for n in places]
            for place, usage in zip(places, facts.usages, strict=True):
                usages[place] = usage
        return usages

    @property
    def window_given(self) -> bool:
        return bool(self.settings.since or self.settings.until)

    @cached_property
    def window(self) -> Window | None:
        """What history reports cover. None: all that the saved input holds."""
        settings = self.settings
        with _option("until"):
            end = parse_instant(settings.until or "now", counting_back_from=self.now)
        if settings.since:
            with _option("since"):
                start = parse_instant(settings.since, counting_back_from=end)
                checked_length(end - start)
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

    @abstractmethod
    def _facts(self, query: FactQuery) -> Facts: ...

    @abstractmethod
    def _open_schedulers(self) -> list[Scheduler]: ...

    @abstractmethod
    def _open_telemetry(self) -> Telemetry | None: ...

    @abstractmethod
    def _why_no_scheduler(self) -> str: ...

    @abstractmethod
    def _why_cluster_is_unread(self) -> str | None:
        """Of a cluster that no scheduler answers to. None if one may yet reach it."""


@contextmanager
def _option(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise UsageError(f"--{name}: {error}.") from None

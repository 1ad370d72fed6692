"""A pass: from where each cluster was left, up to now."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial

from msgspec import Struct

from gputally.collect import digesting, episodes, hangs, interrupted, retention, servers, usage
from gputally.collect.admission import stored_as
from gputally.collect.readings import Readings
from gputally.collect.saved_files import SavedFiles
from gputally.collect.scrapes import Scrapes
from gputally.collect.settings import ACCOUNTING_LAG_SECONDS, CollectSettings
from gputally.collect.writer import ClusterWriter
from gputally.dataset.clusters import ClusterState, cluster_states_of, histories
from gputally.model.errors import SourceError
from gputally.model.progress import Progress, silent
from gputally.model.remarks import Remarks
from gputally.model.runs import Run
from gputally.model.scheduler import Scheduler
from gputally.model.serving import ServerFeed
from gputally.model.shifts import REACH_SECONDS, SAVED_REACH_SECONDS
from gputally.model.telemetry import Telemetry
from gputally.model.units import SECONDS_PER_DAY, SECONDS_PER_HOUR, duration_text
from gputally.model.window import Window, iso_utc, joined, steps, without
from gputally.pipeline.capacity import OBSERVED_SECONDS
from gputally.pipeline.cluster_facts import widened
from gputally.pipeline.health.limits import Limits
from gputally.store.blocks import SLOT_SECONDS, DamagedBlock
from gputally.store.doubles import doubles
from gputally.store.leases import Leases
from gputally.store.lines import Lines
from gputally.store.renaming import rename
from gputally.store.scrapes import StoredScrapes
from gputally.store.store import NO_SCHEDULER, Cluster, Store

# Looking back for what came late may take a hundredth of the time; a quick look is always had.
_REVIEW_SHARE = 1 / 100
_QUICK_REVIEW_SECONDS = 1.0


class Sources(Struct):
    schedulers: Sequence[Scheduler]
    telemetry: Telemetry | None
    remarks: Remarks  # Those that the sources were opened with.
    scrapes: Scrapes | None = None  # The telemetry is these, so the past cannot be read again.
    name: str | None = None  # For the cluster, where there is no scheduler to name it.
    saved: bool = False  # The schedulers read files.
    # The files are said to cover the pass from its start, or to its end. Otherwise their runs tell.
    states_start: bool = False
    states_end: bool = False
    add_summaries: Callable[[Sequence[Run]], None] | None = None  # From outside the scheduler.
    servers: ServerFeed | None = None


class PassOutcome(Struct, kw_only=True):
    cluster: str
    system: str
    status: str  # ok, standby or failed.
    detail: str | None = None
    collected: Window | None = None
    added_seconds: float = 0
    buckets: int = 0


class Collector:
    def __init__(
        self,
        store: Store,
        settings: CollectSettings | None = None,
        *,
        limits: Limits | None = None,
        clock: Callable[[], float] = time.time,
        progress: Progress = silent,
    ) -> None:
        self.store = store
        self.settings = settings or CollectSettings()
        self.limits = limits or Limits()
        self.leases = Leases(store, self.settings.lease)
        self.progress = progress
        # A collector that keeps running spreads a long migration over its passes.
        self.fill_seconds: float | None = None
        self._clock = clock

    def holding_leases(self) -> AbstractContextManager[None]:
        return self.leases.kept()

    def run_once(
        self, sources: Sources, *, since: float | None = None, until: float | None = None
    ) -> list[PassOutcome]:
        with self.holding_leases():
            return self.run_pass(sources, self._clock(), since=since, until=until)

    def run_pass(
        self,
        sources: Sources,
        now: float,
        *,
        since: float | None = None,
        until: float | None = None,
        days: float = 7,
    ) -> list[PassOutcome]:
        """Inside `holding_leases`. Without `since`, a new cluster is filled for the last `days`."""
        end = now if until is None else min(now, until)
        wanted = Window(max(0, end - days * SECONDS_PER_DAY) if since is None else since, end)
        return _Pass(self, sources, now, wanted, insists=since is not None).run()

    def derive(
        self, writer: ClusterWriter, remarks: Remarks, deadline: float | None, *, to_the_end: bool
    ) -> None:
        """All that follows from the runs, buckets and ledger lines, until that monotonic time."""
        interrupted.fill(writer)
        # What is derived from old buckets can wait for a restore, and collection cannot.
        tolerating_damage = partial(remarks.tolerating, "store", DamagedBlock)
        with tolerating_damage():
            usage.fill(writer, deadline)  # Before old buckets lose their five-minute means.
        with tolerating_damage():
            episodes.refresh(writer, self.limits, deadline, to_the_end=to_the_end)
        with tolerating_damage():
            hangs.refresh(writer, deadline)
        with tolerating_damage():
            retention.thin(writer, self.settings)
        with tolerating_damage():
            digesting.refresh(writer, usage.fill(writer, deadline), check=to_the_end)


class _Pass:
    def __init__(
        self, collector: Collector, sources: Sources, now: float, wanted: Window, *, insists: bool
    ) -> None:
        self._collector = collector
        self._settings = collector.settings
        self._sources = sources
        self._remarks = sources.remarks
        self._now = now
        self._wanted = wanted
        self._insists = insists  # Its start was asked for, and is not just the default.
        # A collector that keeps running must not read weeks again whenever it restarts.
        self._is_backfill = insists and collector.fill_seconds is None
        self._began = time.monotonic()
        self._writers: list[ClusterWriter] = []
        self._before: dict[ClusterWriter, Window | None] = {}
        self._covered: dict[ClusterWriter, Window] = {}  # By the files that it is read from.
        self._files = SavedFiles(wanted, sources.states_start, sources.states_end, self._remarks)
        self._resumes = False  # It goes on with a pass that was cut off.
        self._others: list[ClusterState] = []
        self._outcomes: list[PassOutcome] = []
        self._readings = sources.telemetry and Readings(
            sources.telemetry, self._remarks, self._others
        )

    def run(self) -> list[PassOutcome]:
        for scheduler in self._sources.schedulers:
            found = cluster_states_of(scheduler, self._remarks, quotas=True)
            # Saved nodes may be those of only one of the clusters in the saved accounting.
            several = self._sources.saved and all(e.name and e.traits.has_accounting for e in found)
            if not found or several or "all" in scheduler.clusters:
                found += self._in_accounting_only(scheduler, found)
            for cluster_state in found:
                self._admit(self._stored(cluster_state, found), cluster_state)
        if not self._sources.schedulers:
            self._admit(self._collector.store.cluster(NO_SCHEDULER, self._sources.name), None)
        forward, backward = self._plan()
        with self._collector.progress("Collecting", len(forward) + len(backward)) as advance:
            for step in forward:
                self._step(step, [(k, self._ahead(k, step)) for k in self._writers])
                advance()
            for step in backward:
                self._step(step, [(k, self._behind(k, step)) for k in self._writers])
                advance()
        self._review()
        seconds = self._collector.fill_seconds
        deadline = seconds and time.monotonic() + seconds
        for writer in self._writers:
            writer.recompute()
            regular = self._before[writer] and not self._insists and self._wanted.end == self._now
            self._collector.derive(writer, self._remarks, deadline, to_the_end=not regular)
            self._read_servers(writer, deadline)
            self._finish(writer)
        ours = [writer.cluster.id for writer in self._writers]
        for double in doubles(self._collector.store, ours) if ours else ():
            self._remarks.note(double.advice)
        return self._outcomes

    def _in_accounting_only(
        self, scheduler: Scheduler, found: list[ClusterState]
    ) -> list[ClusterState]:
        """Clusters without a controller that answers are known by their jobs."""
        names = {each.name for each in found}
        stored = [c for c in self._collector.store.clusters() if c.system == scheduler.system]
        start = max((each.state.reached_at or 0 for each in stored), default=0)
        recent = Window(
            max(self._wanted.start, min(start, self._wanted.end) - 3600), self._wanted.end
        )
        with self._remarks.tolerating(scheduler.system):
            listed = histories(scheduler, self._wanted if self._insists else recent, names)
            return [ClusterState(scheduler, name, None) for name in listed if name not in names]
        return []

    def _stored(self, seen: ClusterState, found: list[ClusterState]) -> Cluster:
        store = self._collector.store
        others = {each.name for each in found if each is not seen}
        others |= {
            writer.cluster.name
            for writer in self._writers
            if writer.cluster.system == seen.scheduler.system
        }
        cluster = stored_as(store, seen, others, self._now, saved=self._sources.saved)
        return cluster or store.cluster(seen.scheduler.system, seen.name)

    def _adopt(self, cluster: Cluster, name: str | None) -> None:
        """Where the scheduler calls it something else than the store does."""
        store, state = self._collector.store, cluster.state
        if not name:
            self._remarks.note(
                f"The input names no cluster. By its runs or nodes it is {cluster.name}; if not, "
                "name it with --cluster."
            )
        elif name not in state.other_names:
            with self._collector.leases.writing(cluster):
                if cluster.name:
                    state.other_names.append(name)
                    store.save_state(cluster)
                    self._remarks.note(
                        f"{name} has the pods of {cluster.name}, and is stored under that name. "
                        f"`gputally store repair --merge '{cluster.name}={name}'` renames it."
                    )
                else:
                    rename(store, cluster, name)
                    self._remarks.note(f"What was collected without a name is now part of {name}.")

    def _admit(self, cluster: Cluster, cluster_state: ClusterState | None) -> None:
        store, leases = self._collector.store, self._collector.leases
        if any(writer.cluster.id == cluster.id for writer in self._writers):
            return  # Two contexts of one cluster.
        holder = leases.take(cluster)
        cluster = store.cluster_at(cluster.id)  # Its last holder may have just got further.
        status, detail = "standby", f"It is being collected by {holder}."
        if self._is_backfill:
            detail += " Nothing was filled in: stop that collector, and run this again."
        if not holder and (ahead := (cluster.state.reached_at or 0) - self._now) > 0:
            status = "failed"
            detail = (
                f"This machine's clock is {duration_text(ahead)} behind the latest collection of "
                f"{cluster.label}, {iso_utc(self._now + ahead)}. Nothing is written until it has "
                "caught up; if it is wrong, set it."
            )
            self._remarks.problem("clock", detail)
        elif not holder:
            if cluster_state and cluster_state.name != cluster.name:
                self._adopt(cluster, cluster_state.name)
            reach = SAVED_REACH_SECONDS if self._sources.saved else REACH_SECONDS
            writer = ClusterWriter(
                store, leases, cluster, cluster_state, self._remarks, self._now, reach
            )
            if not writer.knew_nodes:
                writer.fill_capacity(writer.capacity)
            if self._sources.saved and not cluster.state.files_from:
                cluster.state.files_from = cluster.state.reached_at or max(1, self._wanted.start)
            if self._sources.saved and cluster_state:
                self._covered[writer] = self._files.covered(writer, cluster_state.scheduler)
            self._writers.append(writer)
            self._before[writer] = cluster.collected
            self._resumes |= (cluster.state.passed_at or 0) < (cluster.state.reached_at or 0)
            return
        self._others += [cluster_state] if cluster_state else []
        self._outcomes.append(
            PassOutcome(
                cluster=cluster.label,
                system=cluster.system,
                status=status,
                detail=detail,
                collected=cluster.collected,
            )
        )

    def _plan(self) -> tuple[list[Window], list[Window]]:
        """What is collected stays in one piece, so it grows only at its two ends."""
        if not self._writers:
            return [], []
        wanted, seconds = self._wanted, min(writer.step_seconds for writer in self._writers)
        reached = min(writer.state.reached_at or wanted.start for writer in self._writers)
        first = max(writer.state.first_at or 0 for writer in self._writers)
        earlier = self._insists and wanted.start < first
        return (
            steps(Window(reached, wanted.end), seconds) if reached < wanted.end else [],
            steps(Window(wanted.start, first), seconds)[::-1] if earlier else [],
        )

    def _ahead(self, writer: ClusterWriter, step: Window) -> Window:
        return Window(writer.state.reached_at or max(step.start, self._wanted.start), step.end)

    def _behind(self, writer: ClusterWriter, step: Window) -> Window:
        return Window(step.start, writer.state.first_at or 0)

    def _step(self, step: Window, parts: list[tuple[ClusterWriter, Window]]) -> None:
        due = {writer: own for writer, own in parts if own.seconds > 0 and not writer.stuck}
        if not due:
            return
        current = step.end == self._now
        first = any(writer.state.reached_at != own.start for writer, own in due.items())
        start = widened(step).start if first else step.start - ACCOUNTING_LAG_SECONDS
        start = min([start, *filter(None, (writer.state.unlisted_from for writer in due))])
        end = min(self._now, widened(step).end)
        for writer, runs in self._listed(list(due), Window(start, end)):
            self._take(writer, runs, due, current=current)
        going = [writer for writer in due if not writer.stuck]
        if not self._sources.scrapes:
            self._read(step, going)
        elif current:
            self._read_scrapes(self._sources.scrapes, list(due))
        for writer in going:
            if writer in self._covered:
                lacking = without([due[writer]], self._covered[writer])
                writer.state.between_files = joined([*writer.state.between_files, *lacking])
            writer.extend(due[writer])

    def _read(self, step: Window, writers: list[ClusterWriter]) -> None:
        if not (self._readings and writers):
            return
        late = self._settings.late_samples
        # A scrape is dated now, and a window leaves out its end.
        window, until = Window(step.start - late, step.end + (step.end == self._now)), self._now + 1
        if all(writer.state.first_at == step.end for writer in writers):
            until = (step.end - late) // SLOT_SECONDS * SLOT_SECONDS  # The rest was read before.
        self._readings.read(writers, [window], until)
        for writer in writers if self._readings.failed else ():
            writer.state.unread = joined([*writer.state.unread, window])

    def _read_scrapes(self, scrapes: Scrapes, writers: list[ClusterWriter]) -> None:
        assert self._readings
        first = min(writers, key=lambda writer: writer.cluster.id)
        with first.writing():
            scrapes.share(StoredScrapes(first.store, first.cluster))
        start = min(scrapes.unsettled_from, self._now - self._settings.late_samples)
        self._readings.read(writers, [Window(start, self._now + 1)], self._now + 1)

    def _listed(
        self, writers: list[ClusterWriter], window: Window
    ) -> Iterator[tuple[ClusterWriter, list[Run] | None]]:
        """One request for all clusters of a scheduler. None where it failed."""
        for scheduler in self._sources.schedulers:
            own = {
                seen.name: writer
                for writer in writers
                if (seen := writer.cluster_state) and seen.scheduler is scheduler
            }
            if not own:
                continue
            before, found = set(self._remarks.problems), None
            try:
                found = histories(scheduler, window, list(own))
            except SourceError as error:
                self._remarks.problem(scheduler.system, str(error))
            if found and self._sources.add_summaries:
                self._sources.add_summaries([run for runs in found.values() for run in runs])
            # One of several clusters can fail alone, and must not pass for having had no runs.
            doubts = [each.message for each in self._remarks.problems if each not in before]
            for name, writer in own.items():
                blamed = any(each.startswith(f"Cluster {name}:") for each in doubts)
                missing = found is None or (name not in found and blamed)
                yield writer, None if missing or found is None else found.get(name, [])

    def _take(
        self,
        writer: ClusterWriter,
        runs: list[Run] | None,
        due: dict[ClusterWriter, Window],
        *,
        current: bool,
    ) -> None:
        assert writer.cluster_state
        snapshot, state = writer.cluster_state.snapshot, writer.state
        seen_now = current and snapshot is not None and snapshot.runs is not None
        if runs is None:
            # Without accounting the queue still shows what runs; the rest is made up for later.
            if not (
                seen_now
                and (
                    due[writer].seconds <= OBSERVED_SECONDS
                    or not (writer.cluster.collected or self._insists)
                )
            ):
                writer.stuck = True
                return
            due[writer] = Window(state.reached_at or self._now - 1, self._now)
            state.unlisted_from = state.unlisted_from or due[writer].start
        else:
            state.unlisted_from = None
            writer.check_visibility(runs, saved=self._sources.saved)
        writer.take_runs(writer.cluster_state.runs(runs or []), all_open=seen_now)

    def _review(self) -> None:
        """Looks again at what was collected before, for what came late or could not be read."""
        began, writers = time.monotonic(), []
        look_back = self._wanted.end - self._settings.look_back * SECONDS_PER_DAY
        asked = self._insists and not self._resumes
        start = self._wanted.start if asked else look_back
        for writer in self._writers:
            state = writer.state
            # A file ends before the pass that read it, so the scheduler is asked for the rest.
            after_files = state.files_from and not self._sources.saved
            start = min(start, state.files_from) if state.files_from and after_files else start
            rested = (self._now - state.reviewed_at) * _REVIEW_SHARE >= state.review_seconds
            due = asked or after_files or rested or state.review_seconds < _QUICK_REVIEW_SECONDS
            writers += [writer] if due and self._before[writer] and not writer.stuck else []
        earlier = [own for writer in writers if (own := self._before[writer])]
        for window in joined(earlier, Window(start, self._wanted.end)):
            for step in steps(window, 4 * min(each.step_seconds for each in writers)):
                for writer, runs in self._listed(writers, step):
                    if runs and writer.cluster_state:
                        writer.take_runs(writer.cluster_state.runs(runs), all_open=False)
                    if runs is not None:
                        self._fill_between_files(writer, step)
            for writer in writers if self._readings else ():
                whole = self._is_backfill and not self._resumes
                due_again = [window] if whole else _gaps(writer, window)
                writer.state.unread = joined([*writer.state.unread, *due_again])
        self._read_again()
        for writer in self._writers:
            writer.recompute()
            state = writer.state
            state.incomplete = without(state.incomplete, Window(0, look_back))
            state.readings_seen_at = {
                name: at for name, at in state.readings_seen_at.items() if at > look_back
            }
        for writer in writers:
            writer.state.files_from = writer.state.files_from if self._sources.saved else None
            writer.state.reviewed_at = self._now
            writer.state.review_seconds = time.monotonic() - began

    def _fill_between_files(self, writer: ClusterWriter, listed: Window) -> None:
        covered = self._covered.get(writer, listed)
        if listed.start == self._wanted.start and not self._sources.states_start:
            listed = Window(covered.start, listed.end)  # The hours before the file's first run.
        for own in joined([listed], covered):
            writer.state.between_files = without(writer.state.between_files, own)

    def _read_again(self) -> None:
        for writer in self._writers:
            state = writer.state
            kept = Window(0 if self._insists else state.hourly_before, self._now + 1)
            state.unread = [] if self._sources.scrapes else joined(state.unread, kept)
        readings = self._readings
        unread = joined(each for writer in self._writers for each in writer.state.unread)
        for window in unread:
            for step in steps(window, min(each.step_seconds for each in self._writers)):
                if readings and not readings.failed:
                    readings.read(self._writers, [step], self._now + 1)
                for writer in self._writers if readings and not readings.failed else ():
                    writer.state.unread = without(writer.state.unread, step)

    def _read_servers(self, writer: ClusterWriter, deadline: float | None) -> None:
        if (feed := self._sources.servers) is None:
            return
        names = [each.cluster.name for each in self._writers] + [e.name for e in self._others]
        others = [name for name in names if name and name != writer.cluster.name]
        reached = writer.state.servers_span.end if writer.state.servers_span else 0
        since = self._wanted.start if self._is_backfill else reached - self._settings.late_samples
        with self._remarks.tolerating("prometheus"):
            servers.refresh(writer, feed, others, since, deadline)
        servers.note_autoscalers(writer)

    def _finish(self, writer: ClusterWriter) -> None:
        cluster, state, before = writer.cluster, writer.state, self._before[writer]
        with writer.writing():
            if writer.snapshot and writer.cluster_state and writer.cluster_state.snapshot:
                writer.keep_snapshot(writer.snapshot)
            state.passed_at, state.pass_seconds = self._now, time.monotonic() - self._began
            state.problems = self._remarks.problems
        after = cluster.collected
        self._outcomes.append(
            PassOutcome(
                cluster=cluster.label,
                system=cluster.system,
                status="failed" if writer.stuck else "ok",
                detail="Its runs could not be read; the next pass goes on."
                if writer.stuck
                else None,
                collected=after,
                added_seconds=(after.seconds if after else 0) - (before.seconds if before else 0),
                buckets=writer.new_buckets,
            )
        )


def _gaps(writer: ClusterWriter, window: Window) -> list[Window]:
    """The times in which held cards had no samples, or the fleet lacked a reading."""
    hours = Lines(writer.store, writer.cluster).unsampled_hours(window)
    unsampled = (Window(hour, hour + SECONDS_PER_HOUR) for hour in hours)
    return [*unsampled, *joined(writer.state.incomplete, window)]

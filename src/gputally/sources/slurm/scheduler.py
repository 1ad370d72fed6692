"""Slurm as a Scheduler."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import TYPE_CHECKING

from msgspec.structs import replace

from gputally.model.errors import SourceError
from gputally.model.fleet import Snapshot
from gputally.model.limits import MAX_GPUS_IN_JOB
from gputally.model.remarks import Remarks
from gputally.model.runs import Phase, Run
from gputally.model.scheduler import Reply, RunQuery
from gputally.model.window import Window
from gputally.sources.slurm import holdings
from gputally.sources.slurm.fetch import is_sliced
from gputally.sources.slurm.jobs import mark_known_until, matches, parse_jobs
from gputally.sources.slurm.records import Records
from gputally.sources.slurm.show import config_value
from gputally.sources.slurm.snapshot import parse_node_list, parse_snapshot
from gputally.sources.slurm.tabular import JOB_ID, read_table

# `free` needs only the present, so what reads the past is imported where it is used.
if TYPE_CHECKING:
    from gputally.model.capacity import PastNode
    from gputally.model.checks import Check
    from gputally.model.pseudonyms import Pseudonyms
    from gputally.model.site import Site, SitePlan
    from gputally.model.usage import Usage
    from gputally.sources.slurm.live import Fetcher
    from gputally.sources.slurm.steps import JobStep

HOW_TO_MEASURE = (
    "To get figures, give --prometheus, or start the job's command with `gputally run --`. An "
    "administrator can store a Jobstats summary with each job, or add gres/gpumem to "
    "AccountingStorageTRES (Slurm 23.02 or later, with AutoDetect=nvml)."
)
GPUS_NOT_RECORDED = (
    "GPUs are not recorded in this cluster's accounting. An administrator can add gres/gpu to "
    "AccountingStorageTRES in slurm.conf."
)
GPUS_PERHAPS_NOT_RECORDED = (
    "No job record here counts a GPU. Either none was used or GPUs are not recorded: that needs "
    "sacct's AllocTRES, and gres/gpu in AccountingStorageTRES."
)


class Slurm:
    system = "slurm"

    def __init__(self, fetcher: Fetcher, clusters: tuple[str, ...], remarks: Remarks) -> None:
        self.clusters = clusters or tuple(filter(None, [fetcher.local_name]))
        self._chosen = clusters
        self._fetcher = fetcher
        self._remarks = remarks
        self._steps: dict[str, list[JobStep]] = defaultdict(list)
        self._doubt: str | None = None

    def snapshots(self, *, check_access: bool = False, quotas: bool = False) -> list[Snapshot]:
        answers = self._now(check_access=check_access, quotas=quotas)
        snapshots = [parse_snapshot(replies, self._remarks) for replies in answers]
        snapshots = [
            each for each in snapshots if each.nodes or each.pools or each.runs is not None
        ]
        if not snapshots and self._fetcher.live:
            raise SourceError("scontrol listed no nodes. Check that `scontrol show node` works.")
        if not snapshots:
            self._remarks.note(
                "The saved input does not show Slurm's nodes or queue. Add --from with the output "
                "of `scontrol -a -d show node`."
            )
        return snapshots

    def history(self, query: RunQuery) -> list[Run]:
        from gputally.sources.unknown_ends import note_unknown_ends

        runs = self._accounted(self._fetcher.history(query), query.measured_from_seconds)
        if self._fetcher.live and is_sliced(query):
            runs.sort(key=lambda run: run.submitted_at or 0)  # As one call lists them.
        if not self._fetcher.has_whole_history:
            runs = _joined(runs, self._queued(""))
        if not self._fetcher.live:
            runs = self._of_clusters(runs, query.clusters or self._chosen)
        if query.everybodys and len({run.owner for run in runs}) < 2 and self._may_hide_jobs(runs):
            raise SourceError("Other people's jobs may be hidden, by PrivateData=jobs or sacct.")
        if query.window and not self._fetcher.live:
            note_unknown_ends(runs, query, self._remarks)
            runs = [run for run in runs if _overlaps(run, query.window)]
        if query.detailed:
            self._complete_from_nodes(runs)
        return self._with_doubt_noted(runs) if query.counts_gpus else runs

    def find(self, run_id: str) -> list[Run]:
        if not JOB_ID.fullmatch(run_id):
            return []
        wanted = run_id.partition(".")[0]  # A step's id stands for its job.
        number = wanted.partition("_")[0].partition("+")[0]
        runs: list[Run] = []
        failures = []
        try:
            # Before 23.02, sacct does not find a waiting task inside its array's one record.
            for asked in dict.fromkeys((wanted.partition("_[")[0], number)):
                accounted = self._accounted(self._fetcher.accounted_job(asked))
                if runs := [run for run in accounted if matches(run, wanted)]:
                    break
        except SourceError as error:
            failures.append(str(error))
        if not runs or not self._fetcher.live or any(run.phase is not Phase.ENDED for run in runs):
            runs = _joined(runs, [run for run in self._queued(number) if matches(run, wanted)])
        self._remarks.failures("slurm", failures, fatal=not runs)
        runs = self._latest_of_that_id(self._of_clusters(runs, self._chosen))
        self._complete_from_nodes(runs)
        return self._with_doubt_noted(runs)

    def stored_usage(self, runs: Sequence[Run], *, thorough: bool = False) -> list[Usage]:
        return [self._usage(run) for run in runs]

    def past_nodes(self, snapshot: Snapshot, window: Window) -> list[PastNode] | None:
        from gputally.sources.slurm.events import past_nodes

        if not (replies := self._fetcher.events(snapshot.cluster, window)):
            return None
        return past_nodes(snapshot.nodes, replies, window, snapshot.taken_at, self._remarks)

    def diagnose(self) -> list[Check]:
        from gputally.sources.slurm.diagnosis import diagnose

        return diagnose(self._fetcher)

    def site_plan(self, site: Site) -> SitePlan:
        from gputally.sources.slurm.site import SlurmSite

        snapshots, config = self.snapshots(), ""
        if self._fetcher.live:
            config = self._fetcher.config(self._fetcher.clusters()[0])[0].text
        return SlurmSite(site, snapshots, config, self._fetcher.folder).plan(self._chosen)

    def record(self, window: Window, pseudonyms: Pseudonyms | None) -> list[Reply]:
        from gputally.sources.slurm.redact import redacted

        if not self._fetcher.live:
            raise SourceError("Saved Slurm output cannot be recorded again. Leave out --from.")
        replies = []
        for each in self._now(check_access=True, quotas=True):
            replies += each
            with suppress(SourceError):  # Events may be private; the ledger then says so.
                replies += self._fetcher.events(each[0].cluster, window)
        with self._remarks.tolerating("slurm"):
            replies += list(self._fetcher.history(RunQuery(window=window)))
        return redacted(replies, pseudonyms)

    def _now(self, *, check_access: bool, quotas: bool) -> list[list[Reply]]:
        answers, failures = [], []
        for cluster in self._fetcher.clusters():
            try:
                replies = self._fetcher.snapshot(cluster, check_access=check_access)
                answers.append(replies + (self._fetcher.limits(cluster) if quotas else []))
            except SourceError as error:
                failures.append(f"Cluster {cluster}: {error}" if cluster else str(error))
        self._remarks.failures("slurm", failures, fatal=not answers)
        return answers

    def _queued(self, job_id: str) -> list[Run]:
        runs: list[Run] = []
        for cluster in self._fetcher.clusters():
            with self._remarks.tolerating("slurm"):
                replies = self._fetcher.queued_job(cluster, job_id)
                runs += parse_snapshot(replies, self._remarks, ended=True).runs or []
        return runs

    def _accounted(
        self, replies: Iterable[Reply], measured_from_seconds: float | None = None
    ) -> list[Run]:
        from gputally.sources.slurm.runaways import end_runaways

        self._steps.clear()
        runs = _each_once(chain.from_iterable(self._parsed(replies, measured_from_seconds)))
        end_runaways(runs, self._fetcher, self._remarks)
        if runs and not any(run.grants for run in runs):
            self._doubt_absent_gpus(runs)
        return runs

    def _parsed(
        self, replies: Iterable[Reply], measured_from_seconds: float | None
    ) -> Iterator[list[Run]]:
        from gputally.sources.slurm import summary
        from gputally.sources.slurm.json_forms import Document

        for reply in replies:
            if reply.kind == "history":
                records = read_table(reply, self._remarks)
            elif (document := Document(reply, self._remarks)).is_history:
                records = Records.from_dicts(document.jobs(), reply.origin)
            else:
                continue
            jobs = self._without_steps(records)
            runs = parse_jobs(jobs, reply.cluster, self._remarks, accounted=True)
            mark_known_until(runs, reply)
            if measured_from_seconds is not None and self._fetcher.live:
                for run in runs:  # While sacct prints the next rows.
                    if run.summary and (run.elapsed_seconds or 0) >= measured_from_seconds:
                        run.summary = summary.predecoded(run.summary)
            yield runs

    def _without_steps(self, records: Records) -> Records:
        """Steps repeat their job's TRES, so they must not be counted beside it."""
        from gputally.sources.slurm.steps import parse_steps

        ids = enumerate(records.job_ids)
        steps = {row for row, job_id in ids if "." in job_id and JOB_ID.fullmatch(job_id)}
        if not steps:
            return records
        for step in parse_steps(records.keeping(sorted(steps))):
            self._steps[step.job].append(step)
        return records.keeping(row for row in range(records.count) if row not in steps)

    def _doubt_absent_gpus(self, runs: list[Run]) -> None:
        """Where accounting does not track gres/gpu, a GPU job's record looks like a CPU job's."""
        from gputally.sources.slurm import summary

        tracked = None
        with suppress(SourceError):
            for reply in self._fetcher.config(runs[0].cluster):
                tracked = "gres/gpu" in (config_value(reply.text, "AccountingStorageTRES") or "")
        if tracked:
            return
        for run in runs:
            count = None
            with suppress(ValueError):
                count = summary.parse_summary(run.summary or "")[1]
            # A summary's own count comes from the same TRES, but stands in for a missing column.
            run.gpus = None if tracked is False or (count or 0) > MAX_GPUS_IN_JOB else count
        self._doubt = GPUS_NOT_RECORDED if tracked is False else GPUS_PERHAPS_NOT_RECORDED

    def _may_hide_jobs(self, runs: list[Run]) -> bool:
        """sacct obeys slurmdbd's setting, not the controller's."""
        try:
            replies = self._fetcher.accounting_config()
        except SourceError:
            return True
        if not replies:
            # Saved text of one person's jobs is what sacct gives without -a. A list of nodes
            # shows what the others hold, but only now.
            return not self._fetcher.clusters() or any(run.phase is Phase.ENDED for run in runs)
        # sacctmgr prints slurm.conf's value first, and then slurmdbd.conf's.
        texts = (each.text.rpartition("SlurmDBD configuration")[2] for each in replies)
        return any("jobs" in (config_value(text, "PrivateData") or "") for text in texts)

    def _with_doubt_noted(self, runs: list[Run]) -> list[Run]:
        if self._doubt and any(run.gpus is None for run in runs):
            self._remarks.note(self._doubt)
        return runs

    def _complete_from_nodes(self, runs: list[Run]) -> None:
        incomplete = [run for run in runs if holdings.needs_nodes(run)]
        for cluster in {run.cluster for run in incomplete}:
            with suppress(SourceError):  # The models then stay unknown.
                nodes = parse_node_list(self._fetcher.nodes(cluster), Remarks())
                own = (run for run in incomplete if run.cluster == cluster)
                holdings.name_and_size(own, {node.name: node for node in nodes})

    def _of_clusters(self, runs: list[Run], clusters: tuple[str, ...]) -> list[Run]:
        if not clusters or "all" in clusters:
            return runs
        return [run for run in runs if run.cluster is None or run.cluster in clusters]

    def _latest_of_that_id(self, runs: list[Run]) -> list[Run]:
        """Ids come round again. A requeued job keeps its owner and name; a stranger's does not."""
        runs.sort(key=lambda run: run.submitted_at or run.started_at or 0)
        latest = {(run.cluster, run.raw_id): (run.owner, run.name) for run in runs}
        kept = [run for run in runs if latest[run.cluster, run.raw_id] == (run.owner, run.name)]
        if len(kept) < len(runs):
            self._remarks.note("An older job had the same id. It is not shown.")
        return kept

    def _usage(self, run: Run) -> Usage:
        from gputally.sources.slurm import summary
        from gputally.sources.slurm.steps import usage_from_steps

        missing = summary.absence_of(run.summary)
        if run.summary and not missing:
            try:
                return summary.parse_summary(run.summary)[0]
            except ValueError as error:
                missing = "its summary is damaged"
                self._remarks.problem(
                    "slurm",
                    f"The JS1 summary of job {run.id} is damaged: {error}. The job counts as "
                    "unmeasured; check the epilog that writes AdminComment.",
                )
        elif run.phase is Phase.HOLDING:
            missing = "it is still running, and a summary is stored only when a job ends"
        usage = usage_from_steps(run, self._steps.get(run.id, ()))
        reasons = "; ".join(filter(None, (missing, usage.missing)))
        return replace(usage, missing=reasons, remedy=HOW_TO_MEASURE)


def _each_once(runs: Iterable[Run]) -> list[Run]:
    """Files may overlap, and so do the slices of a window. The later record counts."""
    from gputally.model.identity import brought_up_to_date, is_unnumbered, shown_identity

    distinct: dict[object, Run] = {}
    for run in runs:
        # Nearly every number comes once, and a longer key for each would be slow.
        key: object = run.raw_id
        if (first := distinct.get(key)) and not _same_attempt(first, run):
            key = run.raw_id, run.id, run.started_at, run.cluster
        distinct[key] = brought_up_to_date(run, distinct[key]) if key in distinct else run
    unnumbered = {
        (run.cluster, shown_identity(run)): key
        for key, run in distinct.items()
        if is_unnumbered(run)
    }
    for key, run in list(distinct.items()) if unnumbered else ():
        shown = run.cluster, shown_identity(run)
        if shown in unnumbered and not is_unnumbered(run):
            distinct[key] = brought_up_to_date(run, distinct.pop(unnumbered.pop(shown)))
    return list(distinct.values())


def _same_attempt(earlier: Run, later: Run) -> bool:
    if earlier.cluster != later.cluster:
        return False
    if earlier.phase is Phase.WAITING and earlier.submitted_at:  # It may have started meanwhile.
        return earlier.submitted_at == later.submitted_at
    return (earlier.id, earlier.started_at) == (later.id, later.started_at)


def _joined(accounted: list[Run], queued: list[Run]) -> list[Run]:
    """The controller is ahead of the database on jobs that wait or run, and knows their indexes."""
    from gputally.model.identity import brought_up_to_date

    # squeue's own layout has only 7_0, and not the number of that task.
    unnumbered = {(run.id, run.cluster): run for run in queued if not run.raw_id.isdecimal()}
    for run in accounted if unnumbered else ():
        if same := unnumbered.get((run.id, run.cluster)) or unnumbered.get((run.id, None)):
            same.raw_id = run.raw_id
    # A saved queue can be the older of the two.
    started = {(run.raw_id, run.started_at): run for run in accounted if run.started_at}
    queued = [brought_up_to_date(q, started.get((q.raw_id, q.started_at or 0), q)) for q in queued]
    running = {run.raw_id: run for run in accounted if run.phase is Phase.HOLDING}
    for run in queued:
        if run.phase is Phase.HOLDING and (same := running.get(run.raw_id)):
            _fill_blanks(run, same)
    current = {(run.raw_id, run.cluster) for run in queued if run.phase is not Phase.ENDED}
    kept = [
        run
        for run in accounted
        if run.phase is Phase.ENDED or not current & {(run.raw_id, run.cluster), (run.raw_id, None)}
    ]
    known = {(run.raw_id, run.started_at) for run in kept}
    return kept + [
        run
        for run in queued
        if run.phase is not Phase.ENDED or (run.raw_id, run.started_at) not in known
    ]


def _fill_blanks(queued: Run, accounted: Run) -> None:
    """The controller's record replaces sacct's, and may have fewer columns."""
    same_start = queued.started_at in (None, accounted.started_at)
    if not same_start or queued.cluster not in (None, accounted.cluster or queued.cluster):
        return
    queued.sluid = accounted.sluid or queued.sluid  # Only sacct has a resized job's first.
    for name in "name owner group qos started_at limit_seconds cpus host_mem_gib".split():
        if getattr(queued, name) is None:
            setattr(queued, name, getattr(accounted, name))
    if queued.gpus is None and accounted.gpus is not None:
        queued.gpus, queued.grants = accounted.gpus, accounted.grants


def _overlaps(run: Run, window: Window) -> bool:
    began = run.started_at or run.submitted_at or window.start
    return began <= window.end and (run.ended_at or run.last_seen(window.end)) >= window.start

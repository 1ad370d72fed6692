"""Which running jobs sit idle, and what is due for each?"""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from gputally.dataset.base import Dataset
from gputally.dataset.live import LiveDataset
from gputally.model.actions import Action, ActionStatus, Subject
from gputally.model.allocations import allocation_of
from gputally.model.errors import SourceError
from gputally.model.facts import run_number
from gputally.model.fleet import Snapshot
from gputally.model.hangs import Hang
from gputally.model.observations import IdleStretch, Observation
from gputally.model.runs import Phase, Run
from gputally.model.units import SECONDS_PER_DAY, SECONDS_PER_HOUR, duration_text
from gputally.model.window import CLOCK_WRONG_SECONDS, Window, iso_utc
from gputally.pipeline.cluster_facts import covering, query_for
from gputally.pipeline.observations import READINGS, observe, with_hang
from gputally.pipeline.surroundings import Surroundings
from gputally.reports.alerts.entries import Policy
from gputally.reports.alerts.exemptions import with_exemptions
from gputally.reports.alerts.hangs import hangs_at
from gputally.reports.alerts.idle_onsets import earlier_idleness
from gputally.reports.audit import journal_of
from gputally.rules.policies.cancel_zero_gpu_jobs import CancelZeroGpuJobs
from gputally.rules.screening import screen
from gputally.rules.stopping import Decision, Step, StopUnit, Warned, decide

MEMORY_SECONDS = 35 * SECONDS_PER_DAY  # How far back the audit log is read for warnings.
_WARNINGS = (Step.WARN, Step.REMIND, Step.SPARE)
_CLOCK_NOISE_SECONDS = 60


def rule_of(policy: Policy) -> CancelZeroGpuJobs:
    assert isinstance(policy.rule, CancelZeroGpuJobs)
    return policy.rule


def topic_of(policy: Policy) -> str:
    """Entries of one name in two configs may share the log, each for its own cluster."""
    scope = repr([policy.name, *map(sorted, (policy.rule.cluster, policy.rule.partitions))])
    return hashlib.sha256(scope.encode()).hexdigest()[:20]


def last_pass_file(data: Dataset, policy: Policy) -> Path:
    """Its time and owner tell `doctor` when the entry was last enforced, and by which account."""
    return journal_of(data).folder / f".{topic_of(policy)}.enforced"


def warnings_in(actions: Iterable[Action], policy: Policy) -> dict[str, list[Warned]]:
    warnings: defaultdict[str, list[Warned]] = defaultdict(list)
    for action in actions:
        if action.rule != policy.name or action.status is not ActionStatus.DONE:
            continue
        for subject in action.subjects:
            key, facts = subject.key or "", subject.evidence
            if action.action == Step.FORGIVE:
                warnings.pop(key, None)
            elif action.action in _WARNINGS and "stop_at" in facts:
                earlier = facts.get("earlier_idle_seconds")
                warnings[key].append(
                    Warned(
                        step=Step(action.action),
                        at=action.at,
                        sliding=facts["sliding"],
                        idle_since=facts.get("judged_since", facts["idle_since"]),
                        stop_at=facts["stop_at"],
                        earlier=None
                        if earlier is None
                        else IdleStretch(facts["idle_since"], earlier),
                    )
                )
    return warnings


class RunningJobs:
    """The running jobs at one moment, read anew. Saved input has its own moment."""

    def __init__(
        self, data: Dataset, policy: Policy, now: float, pools: Sequence[str] = ()
    ) -> None:
        self._outer = data
        self._clusters = policy.rule.cluster
        self._replayed = not (data.current or _stands_for_live_systems(data))
        self.now = data.now if self._replayed else now
        self.data = self._fresh_dataset()
        self.data.remarks = data.remarks
        self.rule = rule_of(with_exemptions(self.data, policy, self.now))
        self._snapshots = self._read_snapshots()
        runs, paused = [], {}
        for snapshot in self._snapshots:
            for run in snapshot.runs or ():
                if run.phase is Phase.HOLDING and run.gpus != 0 and run.started_at:
                    runs.append(run)
                    paused[run.key] = _paused_seconds(run, snapshot)
        self._runs = runs
        self._hangs: dict[int, Hang] | None = None
        self.screened = screen(
            self.rule,
            runs,
            renamed_pools=data.settings.partition_renamings,
            only_pools=pools,
            paused=lambda run: paused[run.key],
        )

    def decide(
        self, warnings: dict[str, list[Warned]], only: Collection[str] = ()
    ) -> list[Decision]:
        """`only` has the keys of the jobs to decide on, if not all."""
        jobs, others = self.screened.jobs, self.screened.others
        if only:
            others = others + [job for job in jobs if job.key not in only]
            jobs = [job for job in jobs if job.key in only]
        decisions = decide(self.rule, jobs, others, warnings, self._look, self.now)
        return decisions + ([] if only else self.screened.set_aside)

    def check_clock(self) -> None:
        """Were this machine's clock behind, a job's newest work would lie in our future."""
        telemetry = self.data.telemetry
        for endpoint in telemetry.endpoints() if telemetry else ():
            if (ahead := endpoint.clock_ahead_seconds or 0) > CLOCK_WRONG_SECONDS:
                raise SourceError(
                    f"The clock of {endpoint.origin} is {duration_text(ahead)} ahead of this "
                    "machine's. Keep both on NTP."
                )

    def earlier_idleness(
        self, decisions: Sequence[Decision], warnings: dict[str, list[Warned]]
    ) -> dict[StopUnit, IdleStretch]:
        """What a warning has told is not read again, so later mails tell the same."""
        idle = [each for each in decisions if each.seen and each.seen.offends]
        told = {
            each.job: warned.earlier
            for each in idle
            for warned in warnings.get(each.job.key, ())
            if warned.earlier and warned.idle_since == each.idle_since
        }
        look = partial(self._look, idle_pct=self.rule.util_thres)
        return told | earlier_idleness([each for each in idle if each.job not in told], look)

    def subject_of(self, decision: Decision, earlier: IdleStretch | None) -> Subject:
        """All that its notice says, and all that was read, so that the log stands on its own."""
        job, run, seen = decision.job, decision.job.first, decision.seen
        facts: dict[str, Any] = {"system": run.system, "kind": run.kind, "name": run.name}
        pool = run.pools[0] if run.pools else None
        facts["pool"] = self._outer.settings.partition_renamings.get(pool or "", pool)
        facts["runs"] = {each.id: each.raw_id for each in job.runs}
        facts["started_at"] = job.started_at
        facts["hours"] = (self.now - job.started_at - job.paused_seconds) / SECONDS_PER_HOUR
        facts["gpus"] = sum(each.gpus or 0 for each in job.runs)
        facts |= {"sliding": decision.sliding, "stop_at": decision.stop_at}
        facts["judged_since"] = decision.idle_since
        facts["idle_since"] = earlier.since if earlier else decision.idle_since
        facts["earlier_idle_seconds"] = earlier and earlier.seconds
        if seen and not seen.doubt:
            idle = seen.idle_gpus
            shown = idle or seen.gpus
            seconds = self.now - decision.idle_since + (earlier.seconds if earlier else 0)
            hours = seconds / SECONDS_PER_HOUR
            idle_hours = min(hours, facts["hours"]) * len(idle) / len(seen.gpus)
            facts["idle_gpus"] = facts["gpus"] * len(idle) / len(seen.gpus)
            facts["util_pct"] = sum(gpu.util_pct for gpu in shown) / len(shown)
            facts["idle_gpu_hours"] = idle_hours * facts["gpus"]
            facts["cost"] = self._cost(job, idle_hours, {gpu.model for gpu in seen.gpus})
            facts["util_thres"] = self.rule.util_thres
            facts["windows"] = [
                {
                    "start": iso_utc(window.start),
                    "end": iso_utc(window.end),
                    "gpus": [
                        msgspec.to_builtins(gpu)
                        for observation in observations
                        for gpu in observation.gpus
                    ],
                }
                for window, observations in dict(seen.looks).items()
            ]
        facts["reason"] = decision.reason
        facts |= {"hung": True} if self.rule.OF_HANGS else {}
        return Subject(id=job.id, cluster=run.cluster, group=run.group, key=job.key, evidence=facts)

    def _cost(self, job: StopUnit, hours: float, models_seen: set[str | None]) -> float | None:
        """Only at the site's own prices: nobody is told a guess."""
        untyped = models_seen.pop() if len(models_seen) == 1 else None
        prices, cost = self._outer.prices, 0.0
        for run in job.runs:
            for grant in run.grants:
                pool = run.pools[0] if run.pools else None
                model = grant.model or untyped
                holder = {name: getattr(run, name) for name in prices.holder_terms}
                price = prices.of(model, at=self.now, cluster=run.cluster, pool=pool, **holder)
                if price is None or price.indicative or grant.cards is None:
                    return None
                cost += price.per_hour * grant.cards * hours
        return cost

    def _fresh_dataset(self) -> Dataset:
        outer = self._outer
        if self._replayed:
            return outer
        chosen = () if "all" in outer.settings.cluster else outer.settings.cluster
        named = tuple("all" if name == "*" else name for name in self._clusters)
        settings = replace(outer.settings, cluster=chosen or named or outer.settings.cluster)
        data = LiveDataset(replace(outer.config, settings=settings))
        data.now = self.now
        return data

    def _read_snapshots(self) -> list[Snapshot]:
        snapshots = self.data.snapshots()
        for snapshot in snapshots:
            if snapshot.runs is None and not self._replayed:
                message = f"The running jobs of {snapshot.cluster} could not be listed."
                self._outer.remarks.problem(snapshot.system, message)
        return snapshots

    def _look(
        self, asked: Sequence[tuple[Run, Window]], idle_pct: float | None = None
    ) -> list[Observation]:
        data = self._fresh_dataset()  # Its remarks are then of this reading alone.
        telemetry = data.telemetry
        if telemetry is None:
            return [Observation(doubt="there is no telemetry: set `prometheus`")] * len(asked)
        allocations = [
            allocation
            for run, window in asked
            if (allocation := allocation_of(run, self.now, window))
        ]
        query = query_for([run for run, _ in asked], READINGS)
        surroundings = Surroundings(
            lambda: [node for each in self._snapshots for node in each.nodes], lambda: self._runs
        )
        earlier = len(data.remarks.problems)
        chunks = telemetry.history(query, covering(allocations))
        observations = observe(asked, chunks, self.now, surroundings, idle_pct)
        if self.rule.OF_HANGS:
            if self._hangs is None:
                self._hangs = hangs_at(data, self._runs, self.now)
            observations = [
                with_hang(seen, window, self._hangs.get(run_number(run)))
                for seen, (run, window) in zip(observations, asked, strict=True)
            ]
        problems = data.remarks.problems[earlier:]
        # An old job's first hours may be beyond the server's retention, which is no fault.
        for problem in problems if any(window.end == self.now for _, window in asked) else ():
            self._outer.remarks.problem(problem.source, problem.message)
        for note in data.remarks.notes:
            self._outer.remarks.note(note)
        # The part that is missing could be the one signal that shows work.
        return (
            [Observation(doubt="the telemetry could not be read in full")] * len(asked)
            if problems
            else observations
        )


def _stands_for_live_systems(data: Dataset) -> bool:
    """A store is minutes behind and keeps only means, so a dry run reads what a pass would."""
    if data.offline or data.simulated:
        return False
    if not (reachable := bool(data.live().schedulers)):
        data.remarks.note(
            "No scheduler can be asked here, so idle jobs are judged as of the store's last "
            "collection. A real pass reads the live systems, and may differ."
        )
    return reachable


def _paused_seconds(run: Run, snapshot: Snapshot) -> float:
    if run.elapsed_seconds is None or not snapshot.taken_at:
        return 0
    paused = snapshot.taken_at - (run.started_at or 0) - run.elapsed_seconds
    return paused if paused > _CLOCK_NOISE_SECONDS else 0

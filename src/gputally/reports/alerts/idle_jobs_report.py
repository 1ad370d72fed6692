"""The idle jobs of a pass, as their part of `alerts` and of `why`."""

import time
from collections import defaultdict
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from gputally.dataset.base import Dataset
from gputally.model.actions import MEANS_OF, Subject
from gputally.model.observations import IdleStretch
from gputally.model.report import Column, Kind, Report, Row, Table
from gputally.model.runs import Run
from gputally.model.units import counted
from gputally.model.window import iso_utc
from gputally.reports.alerts.entries import Policy
from gputally.reports.alerts.idle_jobs import MEMORY_SECONDS, RunningJobs, warnings_in
from gputally.reports.audit import journal_of, may_read_logs
from gputally.rules.stopping import SILENCED, Decision, Step, StopUnit, Warned

_DRY_RUN = "Idle jobs are warned with --send, and warned and stopped with --enforce."
_COLUMNS = [
    Column("cluster", shown=False),
    Column("owner"),
    Column("group", shown=False),
    Column("id"),
    Column("gpus", Kind.COUNT),
    Column("idle_gpus", Kind.COUNT, "Idle"),
    Column("idle_since", Kind.TIME),
    Column("gpu_hours", Kind.DECIMAL, "Idle GPU-hours"),
    Column("action", label="Step"),
    Column("status", Kind.STATUS),
    Column("stop_at", Kind.TIME, "Due to stop", optional=True),
    Column("detail", Kind.PROSE, optional=True),
]


class IdleJob(Struct):
    """A decision, and what came of it."""

    rule: str
    decision: Decision
    subject: Subject
    earlier: IdleStretch | None = None
    action: str | None = None  # None where nothing was due.
    status: str | None = None
    detail: str | None = None

    @property
    def owner(self) -> str:
        return self.decision.job.first.owner or ""

    @property
    def is_idle(self) -> bool:
        return self.decision.step not in (Step.NOT_JUDGED, Step.FORGIVE)

    @property
    def is_of_hang(self) -> bool:
        """Its entry has a finding for it besides."""
        return "hung" in self.subject.evidence

    @property
    def is_idle_and_running(self) -> bool:
        return self.is_idle and not self.is_stopped and bool(self.subject.evidence.get("idle_gpus"))

    @property
    def is_stopped(self) -> bool:
        return self.status == "done" and self.is_due_to_stop

    @property
    def is_due_a_mail(self) -> bool:
        return self.decision.step in (Step.WARN, Step.REMIND, Step.SPARE)

    @property
    def is_due_to_stop(self) -> bool:
        return self.decision.step in (Step.STOP, Step.DEFER)

    def mark_dry_run(self) -> None:
        """Says what would have been done."""
        step = self.decision.step
        if self.is_due_to_stop:
            self.action = str(MEANS_OF[self.decision.job.first.kind])
            self.status = "dry-run" if step is Step.STOP else "suppressed"
        elif self.is_due_a_mail:
            self.action, self.status = str(step), "dry-run"

    def row(self) -> Row:
        facts, subject = self.subject.evidence, self.subject
        row = {"rule": self.rule, "cluster": subject.cluster, "owner": self.owner}
        row |= {"group": subject.group, "id": subject.id}
        if self.decision.step is Step.NOT_JUDGED:
            return row | {"gpu_hours": facts["gpus"] * facts["hours"], "reason": facts["reason"]}
        shown = ("pool", "gpus", "idle_gpus", "util_pct", "idle_since", "stop_at")
        more = {name: facts[name] for name in shown if facts.get(name) is not None}
        more |= {"status": self.status} if self.status else {}
        more |= {"detail": detail} if (detail := self.detail or facts["reason"]) else {}
        step = self.action or str(self.decision.step)
        return row | more | {"gpu_hours": facts.get("idle_gpu_hours"), "action": step}


def idle_jobs_of(
    running: RunningJobs, policy: Policy, warnings: dict[str, list[Warned]]
) -> list[IdleJob]:
    """The decisions on the running jobs, with nothing done about them yet."""
    decisions = running.decide(warnings)
    for reason in {each.reason for each in decisions if SILENCED in (each.reason or "")}:
        running.data.remarks.problem(
            policy.name,
            f"No job is warned or stopped: {reason}. Run `gputally doctor`; if the jobs are "
            "truly idle, raise fleet_guard_jobs.",
        )
    by_job = {each.job: each for each in decisions}
    earlier = running.earlier_idleness([*by_job.values()], warnings)
    return [
        IdleJob(policy.name, each, running.subject_of(each, earlier.get(job)), earlier.get(job))
        for job, each in by_job.items()
    ]


def known_warnings(data: Dataset, policy: Policy, now: float) -> dict[str, list[Warned]] | None:
    """For a reader. None where the audit log is closed to them."""
    if not may_read_logs(data):
        return None
    return warnings_in(journal_of(data).read(now - MEMORY_SECONDS), policy)


def line_of(job: IdleJob) -> str:
    row = job.row()
    outcome = row.get("reason") or row.get("detail")
    step = ", ".join(filter(None, [row.get("action", "not judged"), row.get("status")]))
    return f"{job.rule}: job {row['id']} of {job.owner}: {step}" + (
        f" ({outcome})" if outcome else ""
    )


def with_idle_jobs(report: Report, jobs: Sequence[IdleJob], *, alone: bool) -> Report:
    """`report` is that of the other rules or, if this one ran `alone`, an empty one."""
    unjudged = [job.row() for job in jobs if job.decision.step is Step.NOT_JUDGED]
    idle = [job.row() for job in jobs if job.is_idle]
    noun = "idle or hung job" if any(job.is_of_hang for job in jobs) else "idle job"
    added = {
        "findings": [job.row() for job in jobs if job.is_idle and not job.is_of_hang],
        "not_judged": unjudged,
        "reasons": _reasons(unjudged),
        "outcomes": [job.row() for job in jobs if job.status],
    }
    tables = [
        replace(each, rows=[*each.rows, *added[each.name]] if added.get(each.name) else each.rows)
        for each in report.tables
    ]
    for table in (each for each in tables if each.name == "outcomes"):
        if all(column.name != "id" for column in table.columns):
            table.columns = [*table.columns, Column("id", optional=True)]
    own = Table(
        name="idle_jobs",
        title=f"{noun.capitalize()}s",
        columns=[Column("rule", shown=len({job.rule for job in jobs}) > 1), *_COLUMNS],
        rows=[job.row() for job in jobs if job.decision.step is not Step.NOT_JUDGED],
    )
    stopped = sum(job.is_stopped for job in jobs)
    headline = f"{counted(len(idle), noun)}, {stopped:,} stopped"
    headline += f"; {len(unjudged):,} could not be judged." if unjudged else "."
    notes = [*report.notes, *([_DRY_RUN] if any(job.status == "dry-run" for job in jobs) else [])]
    report = replace(report, tables=[own, *tables], notes=notes)
    if alone:
        return replace(report, headline=headline, window=None)
    return replace(report, headline=f"{report.headline} {headline}")


def explain(data: Dataset, policy: Policy, runs: Sequence[Run]) -> list[list[Row]]:
    """What a pass would find of each run now, beyond the conditions that pick its candidates."""
    running = RunningJobs(data, policy, time.time())
    known = known_warnings(data, policy, running.now)
    decisions = {each.job: each for each in running.screened.set_aside}
    job_of = {
        (run.cluster, run.raw_id): job
        for job in (*running.screened.jobs, *decisions)
        for run in job.runs
    }
    jobs = [job_of.get((run.cluster, run.raw_id)) for run in runs]
    if keys := {job.key for job in jobs if job and job not in decisions}:
        decisions = {each.job: each for each in running.decide(known or {}, keys)} | decisions
    rows = {
        job: [
            {"rule": policy.name, "id": job.id, **row}
            for row in _tests(running, job, decisions.get(job), known)
        ]
        for job in set(filter(None, jobs))
    }
    # A store may still list a job that has ended.
    ended = {"condition": "is_running_now", "value": "no", "threshold": "yes", "holds": False}
    ended["sentence"] = "it is not running now"
    return [rows[job] if job else [ended] for job in jobs]


def _tests(
    running: RunningJobs,
    job: StopUnit,
    decision: Decision | None,
    known: dict[str, list[Warned]] | None,
) -> list[Row]:
    warnings = known or {}
    warned = [iso_utc(each.at) for each in warnings.get(job.key, ())]
    tests: list[tuple[str, object, str, bool | None]] = [
        ("idle_for_its_window", *_idleness(running, decision, warnings)),
        ("owner_was_warned", ", ".join(warned) or "never", "delivered", bool(warned))
        if known is not None
        else ("owner_was_warned", "you may not read the audit log", "delivered", None),
    ]
    if decision and decision.stop_at and known is not None:
        over = decision.stop_at <= running.now
        tests.append(("grace_is_over", iso_utc(running.now), iso_utc(decision.stop_at), over))
    spared = running.rule.spared_because(job.first)
    tests.append(("may_be_stopped", spared or "yes", "yes", not spared))
    names = ("condition", "value", "threshold", "holds")
    rows = [dict(zip(names, each, strict=True)) for each in tests]
    return [row | {"sentence": _in_words(row)} for row in rows]


def _in_words(row: Row) -> str:
    if row["holds"] is None:
        return str(row["value"])
    if_not, if_so = {
        "idle_for_its_window": (
            "it has not been idle for long enough",
            "it has been idle for long enough",
        ),
        "owner_was_warned": ("its owner has not been warned", "its owner was warned"),
        "grace_is_over": (f"its grace lasts until {row['threshold']}", "its grace is over"),
        "may_be_stopped": (f"it is spared: {row['value']}", "it may be stopped"),
    }[row["condition"]]
    return if_so if row["holds"] else if_not


def _idleness(
    running: RunningJobs, decision: Decision | None, warnings: dict[str, list[Warned]]
) -> tuple[object, str, bool | None]:
    threshold = f"<= {running.rule.util_thres:g}%"
    if decision is None or decision.step is Step.FORGIVE:
        return "it is too young, or has worked", threshold, False
    if decision.step is Step.NOT_JUDGED:
        return decision.reason, threshold, None
    earlier = running.earlier_idleness([decision], warnings).get(decision.job)
    since = earlier.since if earlier else decision.idle_since
    return f"idle since {iso_utc(since)}", threshold, True


def _reasons(unjudged: list[Row]) -> list[Row]:
    groups: defaultdict[tuple[str, str], list[float]] = defaultdict(list)
    for row in unjudged:
        groups[row["rule"], row["reason"]].append(row["gpu_hours"])
    return [
        {"rule": rule, "jobs": len(hours), "gpu_hours": sum(hours), "reason": reason}
        for (rule, reason), hours in groups.items()
    ]

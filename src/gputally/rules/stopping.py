"""Whom to warn and whom to stop, at one moment. Live passes and replays both come through here."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from enum import StrEnum

from msgspec import Struct
from msgspec.structs import replace

from gputally.model.observations import NAMED_LATE, IdleStretch, Observation
from gputally.model.runs import Run
from gputally.model.shifts import REACH_SECONDS
from gputally.model.units import SECONDS_PER_DAY, SECONDS_PER_MINUTE
from gputally.model.window import Window
from gputally.rules.idleness import Idleness, idleness_of
from gputally.rules.policies.cancel_zero_gpu_jobs import CancelZeroGpuJobs, Schedule

LATELY_SECONDS = 300  # Whatever its mean, a job that worked in this long is left alone.
LAPSES_AFTER_SECONDS = SECONDS_PER_DAY  # A warning that was not acted on is then given again.
FLEET_IDLE_SHARE = 0.9
SILENCED = "so the exporters may be at fault"

Look = Callable[[Sequence[tuple[Run, Window]]], Sequence[Observation]]


class Step(StrEnum):
    WARN = "warning"
    REMIND = "second-warning"
    STOP = "stop"
    DEFER = "deferred"  # It is due to be stopped, but the pass has reached its cap.
    SPARE = "would-stop"  # It is due, and do_not_cancel is set. Its owner is told once.
    WAIT = "waiting"  # It is idle and warned, and nothing is due.
    FORGIVE = "resumed"  # It has worked since its warning, which no longer counts.
    NOT_JUDGED = "not-judged"


class StopUnit(Struct, frozen=True, eq=False):
    """Runs that can only be stopped together: a job, an array task, the pods of a workload."""

    id: str
    key: str  # The same while its owner and its runs are the same.
    runs: tuple[Run, ...]
    started_at: float  # Of its newest run.
    paused_seconds: float = 0  # Time that the scheduler kept it suspended.

    @property
    def first(self) -> Run:
        return self.runs[0]


class Warned(Struct, frozen=True, kw_only=True):
    """A mail that the server accepted for the owner."""

    step: Step
    at: float
    sliding: bool
    idle_since: float
    stop_at: float | None  # What it announced. None: that the job would be left running.
    earlier: IdleStretch | None = None  # What it told of the time before `idle_since`.


class Decision(Struct, frozen=True, kw_only=True):
    job: StopUnit
    step: Step
    sliding: bool = False
    idle_since: float = 0  # From when on it was judged.
    stop_at: float | None = None
    seen: Idleness | None = None
    reason: str | None = None

    def as_warning(self, at: float) -> Warned:
        return Warned(
            step=self.step,
            at=at,
            sliding=self.sliding,
            idle_since=self.idle_since,
            stop_at=self.stop_at,
        )


_Course = Generator[Window, Idleness, Decision | None]


def jobs_of(runs: Iterable[Run], paused: Callable[[Run], float] = lambda run: 0) -> list[StopUnit]:
    """Of runs that hold GPUs."""
    groups: defaultdict[tuple[str | None, str], list[Run]] = defaultdict(list)
    for run in runs:
        groups[run.cluster, run.id if run.kind == "array" else run.workload].append(run)
    jobs = []
    for (_, job_id), own in groups.items():
        own.sort(key=lambda run: (run.id, run.container or ""))
        identity = repr([(run.owner, *run.key[:3], round(run.started_at or 0)) for run in own])
        key = hashlib.sha256(identity.encode()).hexdigest()[:20]
        started_at = max(run.started_at or 0 for run in own)
        jobs.append(StopUnit(job_id, key, tuple(own), started_at, max(map(paused, own))))
    return jobs


def decide(
    rule: CancelZeroGpuJobs,
    jobs: Sequence[StopUnit],
    others: Sequence[StopUnit],
    warnings: Mapping[str, Sequence[Warned]],
    look: Look,
    now: float,
) -> list[Decision]:
    """A decision for each of `jobs` that is idle, warned or unmeasured; stops come oldest first.

    `others` also hold GPUs, and only show whether the exporters work. `warnings` are by `key`,
    oldest first: add one for each WARN, REMIND and SPARE, and drop them all on FORGIVE.
    """

    def see(asked: Sequence[tuple[StopUnit, Window]]) -> list[Idleness]:
        pairs = [(run, window) for job, window in asked for run in job.runs]
        observations = iter(look(pairs) if pairs else ())
        return [
            idleness_of(rule, window, [next(observations) for _ in job.runs], now)
            for job, window in asked
        ]

    seconds = min(LATELY_SECONDS, *(each.warn_seconds for each in rule.schedules()))
    due = [job for job in jobs if _schedules_due(rule, job, now) or warnings.get(job.key)]
    if not due:
        return []
    fleet = [job for job in (*jobs, *others) if now - job.started_at >= seconds]
    fleet = list(dict.fromkeys([*due, *fleet]))
    recent = Window(now - seconds, now)
    lately = dict(zip(fleet, see([(job, recent) for job in fleet]), strict=True))
    silenced = _silenced_clusters(rule, lately)
    decisions = []
    courses: dict[StopUnit, _Course] = {}
    for job in due:
        if reason := silenced.get(job.first.cluster) or lately[job].doubt:
            decisions.append(Decision(job=job, step=Step.NOT_JUDGED, reason=reason))
        else:
            courses[job] = _course(rule, job, warnings.get(job.key, ()), lately[job], now)
    return _capped(rule, decisions + _follow(courses, see))


def _follow(
    courses: dict[StopUnit, _Course], see: Callable[[list[tuple[StopUnit, Window]]], list[Idleness]]
) -> list[Decision]:
    """Each course asks for a window at a time, and all that are asked for are read together."""
    decisions = []
    answers: dict[StopUnit, Idleness | None] = dict.fromkeys(courses)
    while answers:
        asked = []
        for job, answer in answers.items():
            try:
                asked.append((job, courses[job].send(answer) if answer else next(courses[job])))
            except StopIteration as end:
                decisions += [end.value] if end.value else []
        answers = dict(zip((job for job, _ in asked), see(asked), strict=True))
    return decisions


def _course(
    rule: CancelZeroGpuJobs, job: StopUnit, warnings: Sequence[Warned], lately: Idleness, now: float
) -> _Course:
    stoppable = rule.spared_because(job.first) is None
    for place in reversed(range(len(warnings))):
        first = warnings[place]
        if first.step is Step.WARN:
            schedules = rule.schedules_for(job.runs)
            schedule = next((s for s in schedules if s.sliding == first.sliding), None)
            stands = first.stop_at is not None and now < first.stop_at + LAPSES_AFTER_SECONDS
            if schedule and (stands or not stoppable):
                return (yield from _once_warned(rule, job, schedule, warnings[place:], lately, now))
            break
    return (yield from _unwarned(rule, job, lately, now)) if lately.offends_still else None


def _unwarned(rule: CancelZeroGpuJobs, job: StopUnit, lately: Idleness, now: float) -> _Course:
    doubt = None
    for schedule in _schedules_due(rule, job, now):
        since = job.started_at
        if schedule.sliding:
            since = max(since, now - schedule.warn_seconds - job.paused_seconds)
        # The opening comes first, so that an old job that once worked costs one short reading.
        opening = [] if schedule.sliding else [since + schedule.stop_seconds]
        seen = lately
        for end in [*(each for each in opening if each < now), now]:
            if (seen := seen.joined((yield Window(since, end)))).offends is not True:
                break
        if seen.offends:
            spared = rule.spared_because(job.first)
            return Decision(
                job=job,
                step=Step.WARN,
                sliding=schedule.sliding,
                idle_since=since,
                stop_at=None if spared else now + schedule.grace_seconds,
                seen=seen,
                reason=spared,
            )
        doubt = seen.doubt
    return Decision(job=job, step=Step.NOT_JUDGED, reason=doubt) if doubt else None


def _once_warned(
    rule: CancelZeroGpuJobs,
    job: StopUnit,
    schedule: Schedule,
    warnings: Sequence[Warned],
    lately: Idleness,
    now: float,
) -> _Course:
    first, spared = warnings[0], rule.spared_because(job.first)
    given = {each.step for each in warnings}
    # Nothing more is due to a job that is left running, so its reading need not grow for ever.
    settled = spared and (Step.SPARE in given or not rule.do_not_cancel)
    since = max(first.idle_since, now - schedule.stop_seconds) if settled else first.idle_since
    due_at = max(
        first.stop_at or 0,
        first.at + schedule.grace_seconds,
        first.idle_since + schedule.stop_seconds + job.paused_seconds,
    )
    seen = yield Window(since, now)
    if seen.offends and schedule.sliding and now >= due_at and not settled:
        seen = (yield Window(now - schedule.stop_seconds, now)).joined(seen)
    decision = Decision(
        job=job,
        step=Step.WAIT,
        sliding=schedule.sliding,
        idle_since=first.idle_since,
        stop_at=None if spared else due_at,
        seen=lately.joined(seen),
        reason=spared,
    )
    if seen.doubt:
        return replace(decision, step=Step.NOT_JUDGED, reason=seen.doubt)
    if not seen.offends:
        return replace(decision, step=Step.FORGIVE, stop_at=None)
    if not lately.joined(seen).offends_still:
        return replace(decision, reason="it has used its GPUs in the last minutes")
    if settled:
        return decision
    if now >= due_at and since > job.started_at:
        # Only a job's first samples show whether they all are dated late.
        opening = yield Window(job.started_at, min(now - 1, job.started_at + REACH_SECONDS))
        if opening.doubt == NAMED_LATE:
            return replace(decision, step=Step.NOT_JUDGED, reason=NAMED_LATE)
    if now >= due_at:
        return replace(decision, step=Step.SPARE if spared else Step.STOP)
    remind_in = schedule.remind_seconds and schedule.remind_seconds - schedule.warn_seconds
    if remind_in and Step.REMIND not in given and now >= first.at + remind_in:
        return replace(decision, step=Step.REMIND)
    return decision


def _schedules_due(rule: CancelZeroGpuJobs, job: StopUnit, now: float) -> list[Schedule]:
    """With both windows on, a young job is the fixed window's alone."""
    due, least = [], rule.least_age_seconds()
    for schedule in rule.schedules_for(job.runs):
        if now - job.started_at - job.paused_seconds >= max(least, schedule.warn_seconds):
            due += [schedule] if schedule.sliding or rule.fixed_applies(job.first) else []
        least = schedule.stop_seconds + rule.sampling_period_minutes * SECONDS_PER_MINUTE
    return due


def _silenced_clusters(
    rule: CancelZeroGpuJobs, lately: Mapping[StopUnit, Idleness]
) -> dict[str | None, str]:
    """People do not all stop work at once, but a fleet's exporters can all break at once."""
    measured = Counter(job.first.cluster for job, seen in lately.items() if not seen.doubt)
    blank = Counter(job.first.cluster for job, seen in lately.items() if seen.reads_zero)
    return {
        cluster: f"{count} of the {measured[cluster]} measured jobs on its cluster "
        f"{rule.BLANK} at once, {SILENCED}"
        for cluster, count in blank.items()
        if 0 < rule.fleet_guard_jobs <= count and count >= FLEET_IDLE_SHARE * measured[cluster]
    }


def _capped(rule: CancelZeroGpuJobs, decisions: list[Decision]) -> list[Decision]:
    decisions.sort(key=lambda each: (each.stop_at or 0, each.idle_since, each.job.id))
    surplus = [n for n, each in enumerate(decisions) if each.step is Step.STOP]
    for place in surplus[rule.max_stops_per_pass :]:
        reason = f"max_stops_per_pass ({rule.max_stops_per_pass}) is reached"
        decisions[place] = replace(decisions[place], step=Step.DEFER, reason=reason)
    return decisions

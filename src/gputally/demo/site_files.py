"""The simulated site's config, and the audit log of the notices that it has sent."""

from collections import defaultdict
from collections.abc import Iterator

import msgspec

from gputally.demo import stories
from gputally.demo.fleet import Fleet
from gputally.demo.habits import OWNERS
from gputally.demo.hardware import SLURM
from gputally.demo.jobs import Job, morning_before
from gputally.model.actions import Action, ActionStatus, Subject
from gputally.model.units import SECONDS_PER_DAY, SECONDS_PER_HOUR
from gputally.model.window import iso_utc

HEADING = "# The simulated site of `gputally demo`, which writes this file anew each time.\n"
_DOMAIN = "example.invalid"
_WEEK_SECONDS = 7 * SECONDS_PER_DAY
_SETTINGS = f"""\
email-domain-name: {_DOMAIN}
sender: gpu-ops@{_DOMAIN}
report-emails: [gpu-ops@{_DOMAIN}]

# Made up: USD for an hour of a whole card.
prices: {{h100: 2.60, a100: 1.45, l40s: 0.95, v100: 0.40, a10g: 0.85, l4: 0.70, t4: 0.45}}
price-overrides:
  - {{cluster: cloud, model: h100, per-hour: 4.90}}
  - {{cluster: cloud, model: a100, per-hour: 3.10}}
  - {{cluster: cloud, model: l40s, per-hour: 1.85}}
  - {{cluster: cloud, model: l4, spot: true, per-hour: 0.32}}
co2-kg-per-kwh: 0.3

budgets:
  - {{name: nlp, group: nlp, cost: 36000, every: month}}
  - {{name: speech, group: speech, cost: 28000, every: month}}
  - {{name: teaching, group: teaching, hours: 400, every: week}}

gpu-model-too-powerful:
  partitions: [gpu, large, mixed, training]
  gpu_util_threshold: 20
  gpu_mem_usage_max: 10
  gpu_hours_threshold: 24
  min_run_time: 1h
  serving_min_run_time: 24h

zero-util-gpu-hours:
  excluded_groups: [notebooks]
  gpu_hours_threshold_user: 24
  gpu_hours_threshold_admin: 24
  min_run_time: 30m
  serving_min_run_time: 24h

low-gpu-efficiency:
  cluster: {SLURM}
  partitions: [gpu]
  eff_thres_pct: 25
  absolute_thres_hours: 50
  num_top_users: 50
  min_run_time: 30m

idle-interactive-job:
  idle_minutes: 6h
  gpu_hours_threshold: 12

gpu-memory-without-compute:
  excluded_groups: [notebooks]
  idle_minutes: 6h
  serving_idle_minutes: 24h
  gpu_hours_threshold: 5

unused-model-server:
  idle_days: 2

hung-job:
  hung_minutes: 30m

critical-gpu-health:
  tell_owners: true

# Not in force yet. See what it would have done: gputally backtest cancel-zero-gpu-jobs
cancel-zero-gpu-jobs:
  enabled: false
  cluster: {SLURM}
  sliding_warning_minutes: 30
  sliding_cancel_minutes: 120
  all_gpus_idle: true
"""


def config_text(store: str, logs_folder: str) -> str:
    places = {"store": store, "violation-logs-path": logs_folder}
    lines = (f"{key}: {msgspec.json.encode(path).decode()}\n" for key, path in places.items())
    return HEADING + "".join(lines) + _SETTINGS


def audit_files(fleet: Fleet) -> dict[str, bytes]:
    """By name: one for each month."""
    files: defaultdict[str, bytes] = defaultdict(bytes)
    for number, (at, rule, jobs) in enumerate(past_mails(fleet), 1):
        action = Action(
            number=f"{number:016x}",
            at=at,
            rule=rule,
            kind=rule,
            action="mail",
            status=ActionStatus.DONE,
            owner=jobs[0].owner,
            subjects=tuple(map(_subject, jobs)),
            to=f"{jobs[0].owner}@{_DOMAIN}",
            by="gputally@simulated",
        )
        files[f"{iso_utc(at)[:7]}.jsonl"] += msgspec.json.encode(action) + b"\n"
    return files


def past_mails(fleet: Fleet) -> list[tuple[float, str, list[Job]]]:
    """When, by which rule and about which jobs. Oldest first."""
    return sorted(_mails(fleet), key=lambda mail: mail[0])


def _mails(fleet: Fleet) -> Iterator[tuple[float, str, list[Job]]]:
    """Whoever does not change is told again every week."""
    weekly = [("low-gpu-efficiency", *each) for each in stories.FIRST_NOTICES.items()]
    for rule, name, hours in (*weekly, *stories.OTHER_NOTICES):
        own = [job for job in fleet.jobs_of(SLURM) if job.owner == OWNERS[name] and job.started_at]
        first = morning_before(fleet.ago(hours), fleet.utc_offset)
        for at in range(first, fleet.now, _WEEK_SECONDS):
            if jobs := [j for j in own if j.is_over(at) and not j.is_over(at - _WEEK_SECONDS)]:
                yield at, rule, sorted(jobs, key=lambda job: -job.seconds)[:3]
            if name in stories.HEEDING:
                break
    hoarder, victim = fleet.planted[stories.HOARDER], fleet.planted[stories.VICTIM]
    yield fleet.ago(stories.HOARDER.began - 20), "idle-interactive-job", [hoarder]
    yield fleet.ago(stories.FAILING_CARD.began - 0.5), "critical-gpu-health", [victim]


def _subject(job: Job) -> Subject:
    evidence = {"gpus": job.ask.gpus, "limit_hours": (job.limit_seconds or 0) / SECONDS_PER_HOUR}
    return Subject(id=job.slurm_id, cluster=SLURM, group=job.group, evidence=evidence)

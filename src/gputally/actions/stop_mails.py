"""What a warning and the notice of a stop say. They are written from the audit log's facts."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from importlib.resources import files
from typing import Any

from msgspec.structs import replace

from gputally.actions.notice import prompted, read_template
from gputally.dataset.base import Dataset
from gputally.model.actions import MEANS_OF, Means, Subject
from gputally.model.units import SECONDS_PER_MINUTE, counted, whole_if_exact
from gputally.model.window import local_time
from gputally.render.mail import Mail, centred_table, fill
from gputally.render.text import name_text
from gputally.reports.alerts.entries import Policy
from gputally.reports.alerts.idle_jobs import rule_of
from gputally.reports.alerts.violations import partitions_key
from gputally.rules.columns import MAIL_ROWS, wrapped
from gputally.rules.stopping import Step
from gputally.sources.schedulers import SYSTEMS

_INDENT = "    "
_OURS = files("gputally.rules.policies")
DONE_WORDS = {
    Means.CANCEL: "cancelled",
    Means.SUSPEND: "suspended",
    Means.STOP_NOTEBOOK: "stopped",
    Means.SCALE_TO_ZERO: "scaled to zero",
    Means.EVICT: "evicted",
}
_STAGES = {Step.WARN: "Warning", Step.REMIND: "Second warning", Step.SPARE: "Left running"}
# By step, and by whether the window slides. The columns are Job Defense Shield's.
_WARNING = "JobID Cluster Partition GPUs-Allocated GPUs-Unused GPU-Util Hours"
_SLIDING = "JobID Cluster Partition State GPUs GPUs-Unused GPU-Util Hours"
_STOPPED = "JobID Cluster Partition State GPUs-Allocated GPU-Util Hours"
_FORMS = {
    (Step.WARN, False): ("email_file_first_warning", _WARNING),
    (Step.REMIND, False): ("email_file_second_warning", _WARNING),
    (Step.STOP, False): ("email_file_cancel", _STOPPED),
    (Step.WARN, True): ("email_file_sliding_warning", _SLIDING),
    (Step.STOP, True): ("email_file_sliding_cancel", _SLIDING),
    # A site's own text would say that the job was cancelled.
    (Step.SPARE, False): (None, _STOPPED),
    (Step.SPARE, True): (None, _SLIDING),
}
_LOGGED = "JobID Partition GPUs-Allocated GPUs-Unused Hours"
_CELLS: dict[str, Callable[[dict[str, Any]], object]] = {
    "JobID": lambda job: job["id"],
    "Cluster": lambda job: job["cluster"] or "--",
    "Partition": lambda job: job["pool"] or "--",
    "State": lambda job: job.get("done", "running").upper(),
    "GPUs": lambda job: f"{job['gpus']:.4g}",
    "GPUs-Allocated": lambda job: f"{job['gpus']:.4g}",
    "GPUs-Unused": lambda job: f"{job['idle_gpus']:.4g}",
    "GPU-Util": lambda job: f"{job['util_pct']:.3g}%",
    "Hours": lambda job: round(job["hours"], 1),
    "Idle-Since": lambda job: f"{local_time(job['idle_since']):%Y-%m-%d %H:%M}",
    "GPU-Hours-Unused": lambda job: round(job["idle_gpu_hours"], 1),
}
_CELLS |= {"Hung-Since": _CELLS["Idle-Since"], "GPU-Hours-Held": _CELLS["GPU-Hours-Unused"]}


class StopMailWriter:
    def __init__(self, data: Dataset, policy: Policy) -> None:
        """Reads every template now: no job is warned or stopped if one is missing."""
        self._data = data
        self._rule = rule = rule_of(policy)
        self._templates = {}
        windows = {each.sliding for each in rule.schedules()}
        for (step, sliding), (key, _) in _FORMS.items():
            name = getattr(rule, key) if key and sliding in windows else None
            own = rule.WARNING_TEXT if step in (Step.WARN, Step.REMIND) else rule.STOPPED_TEXT
            if name or not own:
                named = replace(policy, rule=replace(rule, email_file=name or rule.email_file))
                self._templates[step, sliding] = read_template(data.config, named)
            else:
                self._templates[step, sliding] = (_OURS / own).read_text()

    def mail(self, step: Step, subjects: Sequence[Subject], greeting: str) -> Mail:
        """The subjects are one owner's, in one window."""
        rule, jobs = self._rule, list(map(_facts, subjects))
        first, sliding = jobs[0], jobs[0]["sliding"]
        largest = sorted(jobs, key=lambda job: -job["idle_gpu_hours"])[:MAIL_ROWS]
        more = f"\n{_INDENT}... and {len(jobs) - MAIL_ROWS:,} more" if jobs[MAIL_ROWS:] else ""
        listed = "all partitions" if "*" in rule.partitions else ",".join(rule.partitions)
        aim = ["--cluster", first["cluster"]] if first["cluster"] else []
        values = {
            "GREETING": greeting,
            "CLUSTER": _distinct(jobs, "cluster") or "the cluster",
            "PARTITIONS": (not sliding and listed) or _distinct(jobs, "pool"),
            "NUM-JOBS": str(len(jobs)),
            "TABLE": _table(_FORMS[step, sliding][1], jobs),
            "SHORT-TABLE": _table(rule.JOB_COLUMNS, largest) + more,
            "COST": self._cost(jobs),
            "CONSEQUENCE": _consequences(step, jobs),
            "JOBSTATS": _command("jobstats", first["id"]),
            "JOB-COMMAND": _command("gputally", "job", first["id"], *aim),
            "SCANCEL": _ending(first, named=False),
            "STOP-COMMAND": _ending(first, named=True),
            **{
                name: str(whole_if_exact(round(n, 6))) for name, n in self._numbers(sliding).items()
            },
        }
        return fill(self._subject(step, jobs), self._templates[step, sliding], values)

    def _subject(self, step: Step, jobs: list[dict[str, Any]]) -> str:
        """It begins with the step, but for a first warning whose subject the site has set."""
        rule = self._rule
        if step is Step.WARN and rule.email_subject:
            return rule.email_subject
        stage = _STAGES.get(step) or _distinct(jobs, "done").replace(",", ", ").capitalize()
        return f"{stage}: {rule.email_subject or rule.SUBJECT}"

    def summary(self, step: Step, subject: Subject) -> str:
        job = _facts(subject)
        seen = self._rule.SAW_JOB.format_map(job | {"gpus": counted(job["gpus"], "GPU")})
        # What lies ahead depends on the owner's mail, of which other channels know nothing.
        outcome = [_consequences(step, [job])] if step is Step.STOP else []
        return " ".join(" ".join([seen, self._cost([job]), *outcome]).split())

    def log_row(self, owner: str, subject: Subject) -> dict[str, str]:
        return {
            "User": owner,
            "Cluster": subject.cluster or "",
            "Alert-Partitions": partitions_key(self._rule.partitions),
            **{name: str(_CELLS[name](_facts(subject))) for name in _LOGGED.split()},
        }

    def _cost(self, jobs: list[dict[str, Any]]) -> str:
        hours = counted(round(sum(job["idle_gpu_hours"] for job in jobs), 2), "GPU-hour")
        costs = [job["cost"] for job in jobs]
        money = "" if None in costs else f", worth {sum(costs):,.2f} {self._data.settings.currency}"
        return f"That is {hours} {self._rule.WASTED}{money}."

    def _numbers(self, sliding: bool) -> dict[str, float]:
        rule = self._rule
        schedules = rule.schedules()
        # A stop that is told late may be of a window that the config no longer has.
        schedule = next((each for each in schedules if each.sliding == sliding), schedules[0])
        warn, stop = (
            s / SECONDS_PER_MINUTE for s in (schedule.warn_seconds, schedule.stop_seconds)
        )
        return {
            "UTIL-THRES": rule.util_thres,
            "SAMPLING": rule.sampling_period_minutes,
            "CANCEL-MIN": stop,
            "CANCEL-HRS": round(stop / 60),
            **dict.fromkeys(("MINUTES-1ST", "WARNING-MIN"), warn),
            **dict.fromkeys(("HOURS-1ST", "WARNING-HRS"), round(warn / 60)),
            "MINUTES-2ND": rule.second_warning_minutes or warn,
        }


def _facts(subject: Subject) -> dict[str, Any]:
    return subject.evidence | {"id": subject.id, "cluster": subject.cluster, "group": subject.group}


def _distinct(jobs: list[dict[str, Any]], name: str) -> str:
    return ",".join(sorted({job[name] for job in jobs if job[name]}))


def _table(form: str, jobs: list[dict[str, Any]]) -> str:
    headings = form.split()
    rows = [[str(_CELLS[heading](job)) for heading in headings] for job in jobs]
    numeric = [heading.startswith(("GPUs", "Hours")) for heading in headings]
    return "\n".join(_INDENT + line for line in centred_table(headings, rows, numeric))


def _consequences(step: Step, jobs: list[dict[str, Any]]) -> str:
    """Every job is named, however many there are: none is stopped unwarned."""
    alike: defaultdict[str, list[str]] = defaultdict(list)
    for job in jobs:
        alike[_consequence(step, job)].append(name_text(job["id"]))
    title, said = SYSTEMS[jobs[0]["system"]].TRAITS.run_title, []
    for consequence, ids in alike.items():
        if len(ids) > MAIL_ROWS:
            said.append(
                wrapped(f"Each of these {len(ids):,} {consequence[:-1]}: {', '.join(ids)}.")
            )
        else:
            said += [f"{title.format(each)} {consequence}" for each in ids]
    return "\n".join(said)


def _consequence(step: Step, job: dict[str, Any]) -> str:
    means = MEANS_OF.get(job["kind"])
    if step is Step.STOP:
        undo = job["plan"]["undo"]
        again = f" To start it again:\n{_INDENT}$ {undo}" if undo else ""
        return f"has been {job['done']}.{again}"
    if step is Step.SPARE and means:
        return f"would be {DONE_WORDS[means]} now, but is left running."
    if job["stop_at"] is None or means is None:
        return "will be left running."
    when = f"{local_time(job['stop_at']):%Y-%m-%d %H:%M %Z}"
    sign = "works again" if job.get("hung") else "uses its GPUs"
    return f"will be {DONE_WORDS[means]} unless it {sign} by {when}."


def _ending(job: dict[str, Any], *, named: bool) -> str:
    return _command(*SYSTEMS[job["system"]].how_to_end(job["cluster"] if named else None, job))


def _command(*words: str) -> str:
    return _INDENT + prompted(*words)
